"""The entrants of a competition, and their assignment to advertisers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from rtbcore.agents.base import Agent, AuctionAgent
from rtbcore.agents.errors import wrap_agent_errors
from rtbcore.agents.loading import is_strategy
from rtbcore.competition.day import Participant
from rtbcore.competition.participants import AgentParticipant, StrategyParticipant, create_strategy, fit_runner
from rtbcore.competition.warm_up import WarmUp
from rtbcore.engine.runner import EpisodeRunner
from rtbcore.model.log import Campaign
from rtbcore.model.market_day import Advertiser, MarketDay
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.display import Progress
from rtbcore.utils.errors import InputError

Bidder: TypeAlias = Agent | type  # one of our agents, or a strategy's class for AuctionNet's interface

ASSIGNMENT_STREAM = 1
TRAINING_SEED = 0


def label_bidders(bidders: Sequence[Bidder] | Mapping[str, Bidder], uncapped: Collection[str]) -> dict[str, Bidder]:
    """Validate `bidders` and `uncapped`, and return the bidders by label, which defaults to the name."""
    for bidder in bidders.values() if isinstance(bidders, Mapping) else bidders:
        if not (isinstance(bidder, Agent) or is_strategy(bidder)):
            raise InputError(f"{bidder!r} is neither an agent nor a class with AuctionNet's `bidding` and `reset`")
    if isinstance(bidders, Mapping):
        labelled = dict(bidders)
    else:
        labelled = {bidder.name if isinstance(bidder, Agent) else bidder.__name__: bidder for bidder in bidders}
    if len(labelled) < len(bidders):
        raise InputError(f"some of the agents {list(labelled)} have the same name; give a dict from labels to agents")
    if not labelled:
        raise InputError("`agents` is empty; give at least one agent")
    agent_labels = [label for label, bidder in labelled.items() if isinstance(bidder, Agent)]
    for label in uncapped:
        if label not in agent_labels:
            listed = ", ".join(agent_labels) or "there are none"
            raise InputError(f"`uncapped=` names {label}, which is not among the competing rtb agents: {listed}")
    return labelled


def assign_advertisers(advertisers: Sequence[Advertiser], entrant_count: int, day: int, seed: int) -> np.ndarray:
    """Return each advertiser's entrant index, below `entrant_count`, for `seed` and the zero-based `day`.

    Assignment is round-robin within each category, and rotates by one per day and per seed. Over `entrant_count` seeds,
    each entrant thus bids for every advertiser on every day. Further seeds shuffle each category.
    """
    if entrant_count > len(advertisers):
        raise InputError(f"there are {entrant_count} agents, and only {len(advertisers)} advertisers to bid for")
    rotation_count = seed // entrant_count
    tie_breakers = np.random.default_rng([rotation_count, ASSIGNMENT_STREAM]).random(len(advertisers))
    categories = np.array([advertiser.category for advertiser in advertisers])
    order = np.lexsort((tie_breakers, categories))
    ranks = np.argsort(order)
    return (ranks + day + seed) % entrant_count


@dataclass
class Entrant:
    """One bidder, which is trained once, and fitted once for each advertiser that it gets.

    Attributes:
        uncapped: Whether its advertisers' cost targets are withheld from it.
    """

    bidder: Bidder
    uncapped: bool
    warm_up: WarmUp
    protocol: Protocol
    progress: Progress
    _runs: dict[tuple[Advertiser, int], EpisodeRunner] = field(default_factory=dict)  # by advertiser and seed
    _strategies: dict[tuple[int, int], Any] = field(default_factory=dict)  # by advertiser number and rotation

    @property
    def has_target(self) -> bool:
        """Whether the bidder is given its advertisers' cost targets."""
        refuses_cap = isinstance(self.bidder, Agent) and self.bidder.under_cap == "refuse"
        return not (self.uncapped or refuses_cap)

    def create_participant(self, day: MarketDay, advertiser_index: int, seed: int, rotation: int) -> Participant:
        """Create the participant that bids for `day.advertisers[advertiser_index]` with `seed`.

        A `rotation` is a range of seeds in which the entrant gets each advertiser once per day. One strategy instance
        serves an advertiser throughout it, and so never plays a day twice.
        """
        advertiser = day.advertisers[advertiser_index]
        if not isinstance(self.bidder, Agent):
            key, strategy_seed = (advertiser.number, rotation), _derive_seed(seed, advertiser)
            if key not in self._strategies:
                self._strategies[key] = create_strategy(self.bidder, advertiser, strategy_seed)
            return StrategyParticipant(self._strategies[key], day, advertiser_index, strategy_seed)
        agent = self._trained_agent
        if not agent.draws():
            seed = 0
        run = self._runs.get((advertiser, seed))
        if run is None:
            protocol = replace(self.protocol, max_cpc=advertiser.max_cpc if self.has_target else None)
            run = fit_runner(agent, advertiser, self.warm_up, protocol, _derive_seed(seed, advertiser))
            if not isinstance(agent, AuctionAgent):  # caching its tables for all advertisers would take gigabytes
                self._runs[advertiser, seed] = run
        return AgentParticipant(run, day, advertiser_index)

    @cached_property
    def _trained_agent(self) -> Agent:
        """The bidder, trained if it is a learner. One policy serves all advertisers and seeds."""
        agent = self.bidder
        assert isinstance(agent, Agent)
        if not agent.trains:
            return agent
        pooled = self.warm_up.build_pooled_log()
        campaign = Campaign("the warm-up day", train=pooled, test=pooled[:0])
        # Each advertiser has its own target, so training is told only that there is one.
        protocol = replace(self.protocol, max_cpc=math.inf if self.has_target else None)
        with wrap_agent_errors(agent, "in training"):
            return agent.trained(campaign, protocol, TRAINING_SEED, [campaign], self.progress)


def _derive_seed(seed: int, advertiser: Advertiser) -> int:
    """Derive a seed for `advertiser` from `seed`, so that a stochastic agent's bids differ between advertisers."""
    return int(np.random.SeedSequence([seed, advertiser.number]).generate_state(1)[0])
