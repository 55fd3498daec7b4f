"""Adapters that let an agent, or a strategy written for AuctionNet's interface, bid as a `Participant`."""

import contextlib
import copy
import inspect
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.errors import AGENT_ERRORS, describe_error, wrap_agent_errors
from rtbcore.agents.fitting import fit_agent
from rtbcore.agents.loading import restore_sibling_imports
from rtbcore.agents.preparation import prepare_run
from rtbcore.agents.state import Outcomes
from rtbcore.competition.day import StepOutcome, compute_step_times
from rtbcore.competition.rules import RESERVE, TICKS_PER_MONEY, convert_to_ticks
from rtbcore.competition.warm_up import WarmUp
from rtbcore.engine.bidding import BatchBidding, CompiledBidding
from rtbcore.engine.runner import EpisodeRunner
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.model.market_day import Advertiser, MarketDay
from rtbcore.model.requests import Requests
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.errors import InputError

MIN_BUDGET = 0.1  # money; below it AuctionNet requests no bids, and some strategies rely on that
DEFAULT_SIGMA_RATIO = 0.14  # times the pCTR, if the market has none: about the mean of AuctionNet's `pValueSigma`


def fit_runner(agent: Agent, advertiser: Advertiser, warm_up: WarmUp, protocol: Protocol, seed: int) -> EpisodeRunner:
    """Fit `agent` on the warm-up log of `advertiser`. `protocol` holds the cost target if the agent is given one."""
    train = warm_up.get_training_log(advertiser)
    prepared = prepare_run(
        train, protocol, convert_to_ticks(advertiser.budget), agent, auction_count=len(train), seed=seed
    )
    task = replace(prepared.task, peers=warm_up.levels)
    try:
        return EpisodeRunner(fit_agent(agent, task), task)
    except InputError as error:
        raise InputError(f"advertiser {advertiser.number}, period {warm_up.day.number}: {error}") from error


class AgentParticipant:
    """Bids for `day.advertisers[advertiser_index]` with a copy of `run`, so that days are independent.

    The agent observes only its own outcomes.
    """

    def __init__(self, run: EpisodeRunner, day: MarketDay, advertiser_index: int) -> None:
        task = run.ledger.task
        memo = {id(task): task, id(task.train): task.train}  # large and immutable, so not copied
        with wrap_agent_errors(run.agent, "while being copied for a new day"):
            self._run = copy.deepcopy(run, memo)
        self._day = day
        self._advertiser_index = advertiser_index
        self._step_times = compute_step_times(day)
        self._requests = self._build_requests(0)  # the next step's requests
        self._run.start_flight(
            range(day.steps), self._step_times, first_time=None, last_time=None, next_pctr=self._requests.pctr
        )

    def _build_requests(self, t: int) -> Requests:
        """Build the requests of step `t`. The pCTRs are copied, so the agent cannot modify the day or look ahead."""
        pctr = self._day.pctr[self._advertiser_index, self._day.step(t)].copy()
        pctr.flags.writeable = False
        return Requests(pctr, time=np.full(len(pctr), self._step_times[t], np.int64))

    def write_bids(self, t: int, out: np.ndarray) -> None:
        self._bids = self._compute_bids(self._requests)
        np.minimum(self._bids, self._run.bidding.rules.cap, out=out)

    def _compute_bids(self, requests: Requests) -> np.ndarray:
        bidding = self._run.bidding
        if isinstance(bidding, CompiledBidding):  # the compiled loop is much faster than one call per bid
            unwinnable_log = Log(requests.pctr, np.full(len(requests), MAX_TICKS), np.zeros(len(requests), np.uint8))
            bids = np.empty(len(requests))
            self._run.replay_rows(unwinnable_log, slice(None), bids)
            return bids
        bidding.check(requests)
        return bidding.bids(requests, answered=0, budget_left=self._run.ledger.budget_left)

    def observe_step(self, t: int, outcome: StepOutcome) -> None:
        if isinstance(self._run.bidding, BatchBidding) and len(self._requests):
            slots = outcome.get_slot_outcomes(self._advertiser_index)
            outcomes = Outcomes(
                self._requests,
                self._bids,
                won=slots.shown,
                paid=slots.price * slots.shown,
                clicks=slots.converted,
                click_known=slots.shown,
            )
            self._run.bidding.record(outcomes)
        pctr = self._requests.pctr
        next_pctr = None
        if t + 1 < self._day.steps:
            self._requests = self._build_requests(t + 1)
            next_pctr = self._requests.pctr
        self._run.end_episode(pctr, outcome.get_totals(self._advertiser_index), last_time=None, next_pctr=next_pctr)


class _Histories(NamedTuple):
    """The trailing arguments of `bidding`, in order. Each holds an array per past step, with a row per auction."""

    pctrs: list[np.ndarray]  # columns: the pCTR and its sigma
    bids: list[np.ndarray]
    auctions: list[np.ndarray]  # columns: whether a slot was won, its number, and its price
    impressions: list[np.ndarray]  # columns: whether the ad was shown, and whether it converted
    min_winning_costs: list[np.ndarray]  # the highest bid that won no slot, including in lost auctions


class _EmptyStepArray(np.ndarray):
    """The history entry of a step with no auctions. AuctionNet has no such step, and its strategies average each."""

    def mean(self, *args: Any, **kwargs: Any) -> Any:
        """Return 0, not NaN, if the array is empty. `np.mean` calls this method too."""
        array = np.asarray(self)
        return array.mean(*args, **kwargs) if array.size else array.sum(*args, **kwargs)


def create_strategy(strategy_class: type, advertiser: Advertiser, seed: int) -> Any:
    """Instantiate `strategy_class` under `seed`, with those settings of `advertiser` that its constructor accepts."""
    _seed_global_generators(seed)
    with _wrap_strategy_errors(strategy_class, "while being created"):
        restore_sibling_imports(strategy_class)  # a pickled model refers to its classes by module name
        accepted = inspect.signature(strategy_class).parameters
        return strategy_class(**{name: value for name, value in _get_settings(advertiser).items() if name in accepted})


class StrategyParticipant:
    """Resets `strategy`, and bids with it for `day.advertisers[advertiser_index]`, in money, not ticks."""

    def __init__(self, strategy: Any, day: MarketDay, advertiser_index: int, seed: int) -> None:
        _seed_global_generators(seed)
        self._strategy = strategy
        self._day = day
        self._advertiser_index = advertiser_index
        self._histories = _Histories([], [], [], [], [])

        advertiser = day.advertisers[advertiser_index]
        self._budget_left = convert_to_ticks(advertiser.budget)
        with _wrap_strategy_errors(type(strategy), "while being reset"):
            restore_sibling_imports(type(strategy))
            for name, value in _get_settings(advertiser).items():
                setattr(strategy, name, value)
            strategy.remaining_budget = advertiser.budget
            strategy.reset()

    def write_bids(self, t: int, out: np.ndarray) -> None:
        auctions = self._day.step(t)
        pctr = self._day.pctr[self._advertiser_index, auctions].astype(np.float64)
        sigmas = self._day.pctr_sigma
        sigma = (
            DEFAULT_SIGMA_RATIO * pctr
            if sigmas is None
            else sigmas[self._advertiser_index, auctions].astype(np.float64)
        )
        self._pctrs = np.column_stack([pctr, sigma])

        money_left = self._budget_left / TICKS_PER_MONEY
        self._bids = np.zeros(len(pctr))
        if len(pctr) and money_left >= MIN_BUDGET:
            with _wrap_strategy_errors(type(self._strategy), f"in step {t}"):
                self._strategy.remaining_budget = money_left
                raw_bids = self._strategy.bidding(t, pctr, sigma, *map(list, self._histories))
                self._bids = _parse_bids(raw_bids, len(pctr))
        np.multiply(self._bids, TICKS_PER_MONEY, out=out)

    def observe_step(self, t: int, outcome: StepOutcome) -> None:
        self._budget_left -= int(outcome.cost[self._advertiser_index])
        slots = outcome.get_slot_outcomes(self._advertiser_index)
        entries = (
            self._pctrs,
            self._bids,
            np.column_stack([slots.slot > 0, slots.slot, slots.price / TICKS_PER_MONEY]),
            np.column_stack([slots.shown, slots.converted]).astype(np.float64),
            np.maximum(outcome.clearing.top_bids[-1], RESERVE) / TICKS_PER_MONEY,
        )
        for history, entry in zip(self._histories, entries, strict=True):
            history.append(entry if len(entry) else entry.view(_EmptyStepArray))


def _get_settings(advertiser: Advertiser) -> dict[str, float]:
    """Return the attributes that AuctionNet sets on the strategy of `advertiser`."""
    return {"budget": advertiser.budget, "cpa": advertiser.max_cpc, "category": advertiser.category}


@contextlib.contextmanager
def _wrap_strategy_errors(strategy_class: type, context: str) -> Iterator[None]:
    try:
        yield
    except AGENT_ERRORS as error:
        raise InputError(f"strategy {strategy_class.__name__} failed {context}: {describe_error(error)}") from error


def _seed_global_generators(seed: int) -> None:
    """Seed the global generators with `seed`, since AuctionNet's interface passes no seed to a strategy."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _parse_bids(raw_bids: Any, auction_count: int) -> np.ndarray:
    """Convert `raw_bids` to an array of `auction_count` bids. Negative bids count as zero, as in AuctionNet."""
    bids = np.asarray(raw_bids).astype(np.float64)
    if bids.shape not in ((auction_count,), (auction_count, 1)):
        raise InputError(f"bidding() returned shape {bids.shape}; expected ({auction_count},)")
    if np.isnan(bids).any():
        raise InputError(f"bidding() returned NaN at index {np.isnan(bids).argmax()}; expected a number")
    return np.maximum(bids.ravel(), 0)
