"""`compete`: fit the agents on a warm-up day, run the other days, and score each advertiser against its optimum."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.competition.day import DayAccounts, run_market_day
from rtbcore.competition.entrants import Bidder, Entrant, assign_advertisers, label_bidders
from rtbcore.competition.rules import (
    EXPOSURE,
    TICKS_PER_MONEY,
    CompetitionProtocol,
    compute_slot_prices,
    convert_to_ticks,
)
from rtbcore.competition.standings import DayResult, Standings
from rtbcore.competition.traffic import simulated_market
from rtbcore.competition.warm_up import WarmUp
from rtbcore.hindsight.frontier import compute_best_score
from rtbcore.model.market_day import MarketDay
from rtbcore.protocols.protocol import AUCTIONNET, make_protocol
from rtbcore.utils.cores import count_cpu_cores
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

MAX_SEEDS = 10_000
MAX_THREADS = 8  # for the optima; each thread holds day-long arrays, and more threads would be memory-bound
OUTCOMES_STREAM = 2


def compete(
    agents: Sequence[Bidder] | Mapping[str, Bidder],
    market: Sequence[MarketDay] | None = None,
    *,
    days: int | None = None,
    seeds: int | None = None,
    auction: str = "second",
    uncapped: Collection[str] = (),
    progress: Progress = ignore_progress,
) -> Standings:
    """Assign a market's advertisers to `agents`, and run them against each other.

    Args:
        agents: Our agents, or classes that were written for AuctionNet's interface. A dict gives them labels.
        market: From `simulated_market`, which is the default, or from `rtbcore.data.read_market_days`. Its first day
            is the warm-up day, on which the agents are fitted.
        days: How many of the other days to play; by default all.
        seeds: How often each day is played, rotating the agents among the advertisers. By default once per
            agent, so that each bids for every advertiser.
        auction: "second", where a slot costs the next bid down, or "first", where it costs the winner's own bid.
        uncapped: The labels of agents that should pace by spend only, although they support a cost target.
        progress: A callback that receives the progress of training and of the days.

    Example:
        >>> compete([Planner(), Pid()], simulated_market(days=2, auctions=50_000)).summary()
    """
    uncapped = [uncapped] if isinstance(uncapped, str) else uncapped
    bidders = label_bidders(agents, uncapped)
    if market is None:
        market = simulated_market() if days is None else simulated_market(days)
    days = _resolve_day_count(market, days)
    seeds = len(bidders) if seeds is None else seeds
    if not (isinstance(seeds, Integral) and 1 <= seeds <= MAX_SEEDS):
        raise InputError(f"`seeds=` must be a whole number from 1 to {MAX_SEEDS:,}, not {seeds!r}")
    if auction == "mixed":
        raise InputError("a competition has one auction type; `auction=` must be first or second, not 'mixed'")
    first_price = make_protocol(AUCTIONNET, auction=auction).rules.first_price

    warm_up = WarmUp(market[0], first_price)
    protocol = make_protocol(CompetitionProtocol(AUCTIONNET, daily=True), auction=auction, episodes=warm_up.day.steps)
    entrants = {
        label: Entrant(bidder, label in uncapped, warm_up, protocol, progress) for label, bidder in bidders.items()
    }
    day_results = []
    for day_index in range(days):
        day = market[1 + day_index]
        if day.steps != warm_up.day.steps:
            raise InputError(f"period {day.number} has {day.steps} steps, and the warm-up day {warm_up.day.steps}")
        for seed in range(seeds):
            assignment = assign_advertisers(day.advertisers, len(entrants), day_index, seed)
            labels = [list(entrants)[index] for index in assignment]
            participants = [
                entrants[label].create_participant(day, index, seed, rotation=seed // len(entrants))
                for index, label in enumerate(labels)
            ]
            rng = np.random.default_rng([seed, OUTCOMES_STREAM, day_index])
            accounts = run_market_day(day, participants, first_price, rng)
            day_results.append(_build_day_result(day, seed, labels, accounts, first_price))
            progress("Playing the days", len(day_results), days * seeds)
    return Standings(
        day_results,
        agents=list(entrants),
        auction=auction,
        without_target=[label for label, entrant in entrants.items() if not entrant.has_target],
        strategies=[label for label, bidder in bidders.items() if not isinstance(bidder, Agent)],
        dynamics=day.dynamics,
    )


def _resolve_day_count(market: Sequence[MarketDay], days: int | None) -> int:
    available = len(market) - 1
    if available < 1:
        raise InputError("a competition needs at least two periods, since agents are fitted on the first")
    if days is not None and not (isinstance(days, Integral) and 1 <= days <= available):
        raise InputError(f"`days=` must be from 1 to {available:,}, the days after the warm-up day, and not {days!r}")
    return available if days is None else days


def _build_day_result(
    day: MarketDay, seed: int, labels: list[str], accounts: DayAccounts, first_price: bool
) -> DayResult:
    """Convert `accounts` from ticks to money, and add each advertiser's optimum."""
    return DayResult(
        day=day.number,
        seed=seed,
        auctions=day.auctions,
        advertisers=day.advertisers,
        agents=labels,
        spend=accounts.cost / TICKS_PER_MONEY,
        total_spend=accounts.cost.sum(axis=1) / TICKS_PER_MONEY,
        value=accounts.value,
        optimum=_compute_optima(day, accounts, first_price),
        mean_price=accounts.mean_price / TICKS_PER_MONEY,
    )


def _compute_optima(day: MarketDay, accounts: DayAccounts, first_price: bool) -> np.ndarray:
    """Return each advertiser's hindsight-optimal score on `day`, given its rivals' bids in `accounts`."""

    def compute_advertiser_optimum(advertiser_index: int) -> float:
        advertiser = day.advertisers[advertiser_index]
        prices = compute_slot_prices(accounts.top_bidders, accounts.top_bids, advertiser_index, first_price)
        target = advertiser.max_cpc * TICKS_PER_MONEY
        return compute_best_score(
            day.pctr[advertiser_index], prices, EXPOSURE, convert_to_ticks(advertiser.budget), target
        )

    with ThreadPoolExecutor(min(count_cpu_cores(), MAX_THREADS)) as executor:
        return np.array(list(executor.map(compute_advertiser_optimum, range(len(day.advertisers)))))
