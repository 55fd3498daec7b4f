"""The warm-up day, which gives each advertiser a training log.

No agent bids on it. Each advertiser bids its pCTRs times a fixed multiplier: the highest that satisfies its budget and
cost target, given that all others do the same. Prices thus approximate a pacing equilibrium, whichever agents compete.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rtbcore.agents.levels import Levels, compute_levels
from rtbcore.competition.day import DayAccounts, StepOutcome, compute_step_times, get_budget_ticks, run_market_day
from rtbcore.competition.rules import EXPOSURE, RESERVE, SCALE, TICKS_PER_MONEY, clear_step, compute_slot_prices
from rtbcore.model.log import MAX_TICKS, DeliveryPeriod, Log, LogFacts, downcast_ticks
from rtbcore.model.market_day import Advertiser, MarketDay
from rtbcore.stats.row_sampling import sample_column
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY

POOLED_ROWS = 2_000_000  # over all advertisers; more rows would only delay training

# The fixed-point iteration for the multipliers.
SAMPLED_AUCTIONS = 5000
ITERATION_COUNT = 50
SPEND_GAIN = 0.1  # change in log multiplier per unit of log overspend; low, since spend is steep in the multiplier
TARGET_GAIN = 0.3  # likewise for the cost per conversion, which grows at most linearly with the multiplier
MAX_LOG_STEP = 0.1  # in the log multiplier
MAX_MULTIPLIER = 4  # times the target; bounds the bids when no constraint binds


class WarmUp:
    """The warm-up day, played once.

    Attributes:
        levels: Each advertiser's pCTR and price levels by step. All agents receive them, just as a learner is
            trained on all advertisers' logs.
    """

    def __init__(self, day: MarketDay, first_price: bool) -> None:
        self.day = day
        rng = np.random.default_rng(0)  # all seeds get the same training logs, as they do in a study
        multipliers = _find_equilibrium_multipliers(day, first_price, rng)
        participants = [
            _LinearParticipant(day, advertiser_index, multiplier)
            for advertiser_index, multiplier in enumerate(multipliers)
        ]
        logs = list(_generate_training_logs(day, run_market_day(day, participants, first_price, rng), first_price, rng))
        self._logs = {advertiser.number: log for advertiser, log in zip(day.advertisers, logs, strict=True)}
        levels = [compute_levels(log, day.step_starts) for log in logs]
        self.levels = Levels(np.array([level.pctr for level in levels]), np.array([level.price for level in levels]))

    def get_training_log(self, advertiser: Advertiser) -> Log:
        """Return the log on which the agents of `advertiser` are fitted."""
        if advertiser.number not in self._logs:
            raise InputError(f"advertiser {advertiser.number} has no rows on the warm-up day, period {self.day.number}")
        return self._logs[advertiser.number]

    def build_pooled_log(self) -> Log:
        """Build a learner's training log: a sample of each advertiser's log, concatenated as consecutive days."""
        logs = [log.sample(math.ceil(POOLED_ROWS / len(self._logs))) for log in self._logs.values()]
        pctr, price, click, times = (
            np.concatenate([getattr(log, column) for log in logs]) for column in ("pctr", "price", "click", "time")
        )
        times += np.repeat(DAY * np.arange(len(logs)), len(logs[0]))
        return _build_log(pctr, price, click, times, self.day, advertiser="all")


def _generate_training_logs(
    day: MarketDay, accounts: DayAccounts, first_price: bool, rng: np.random.Generator
) -> Iterator[Log]:
    """Yield `day` as a single-price log for each advertiser.

    The number of slots shown is sampled, and the price is that of the last one. A bid thus has the same impression
    probability in the log as in the market.
    """
    slots_shown = (rng.random(day.auctions) < EXPOSURE[:, None]).sum(axis=0)
    last_shown = np.ravel_multi_index((slots_shown - 1, np.arange(day.auctions)), (len(EXPOSURE), day.auctions))
    conversion_draws = rng.random(day.auctions, np.float32)
    times = np.repeat(compute_step_times(day)[:-1], np.diff(day.step_starts))
    for advertiser_index, advertiser in enumerate(day.advertisers):
        price = compute_slot_prices(accounts.top_bidders, accounts.top_bids, advertiser_index, first_price).take(
            last_shown
        )
        price[price == math.inf] = RESERVE
        pctr = day.pctr[advertiser_index]
        converted = conversion_draws < pctr
        yield _build_log(pctr, downcast_ticks(price), converted.view(np.uint8), times, day, str(advertiser.number))


def _build_log(
    pctr: np.ndarray, price: np.ndarray, click: np.ndarray, times: np.ndarray, day: MarketDay, advertiser: str
) -> Log:
    """Build a log marked as AuctionNet's, so that it counts as simulated, and its days as complete."""
    period = DeliveryPeriod(advertiser, day.number, int(times[0]), int(times[-1]), budgets=(), targets=())
    return Log(pctr, price, click, times, scale=SCALE, facts=LogFacts(auctionnet=(period,)))


@dataclass(frozen=True)
class _LinearParticipant:
    """A participant that bids `multiplier` times each pCTR."""

    day: MarketDay
    advertiser_index: int
    multiplier: float

    def write_bids(self, t: int, out: np.ndarray) -> None:
        np.multiply(self.day.pctr[self.advertiser_index, self.day.step(t)], self.multiplier, out=out)

    def observe_step(self, t: int, outcome: StepOutcome) -> None:
        pass


def _find_equilibrium_multipliers(day: MarketDay, first_price: bool, rng: np.random.Generator) -> np.ndarray:
    """Return each advertiser's bid in ticks for a pCTR of 1, by damped fixed-point iteration on a sample of `day`."""
    pctr = sample_column(day.pctr, SAMPLED_AUCTIONS).copy()
    budgets = get_budget_ticks(day) * (pctr.shape[1] / day.auctions)
    targets = np.array([advertiser.max_cpc for advertiser in day.advertisers]) * TICKS_PER_MONEY
    unlimited_budgets = np.full(len(budgets), MAX_TICKS)

    multipliers = targets
    for _ in range(ITERATION_COUNT):
        clearing = clear_step(pctr * multipliers[:, None], unlimited_budgets, first_price)
        outcome = StepOutcome(pctr, unlimited_budgets, clearing, rng)
        with np.errstate(divide="ignore", invalid="ignore"):  # an advertiser that wins nothing takes the largest step
            budget_step = SPEND_GAIN * np.log(budgets / outcome.cost)
            target_step = TARGET_GAIN * np.log(targets * outcome.value / outcome.cost)
        step = np.fmin(np.fmin(budget_step, target_step), MAX_LOG_STEP)
        multipliers = np.minimum(multipliers * np.exp(np.maximum(step, -MAX_LOG_STEP)), MAX_MULTIPLIER * targets)
    return multipliers
