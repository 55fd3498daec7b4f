"""The spend that has been billed but not yet reported, estimated from the delays of the win notices so far.

The method is additive loss reserving. A bid's exposure is its expected cost at the training log's prices. For each
range of delays, the cost reported with such a delay is divided by the exposure that was old enough to report it. That
rate, times the exposure that is still too recent, is the cost to come. Times are those of `Clock.elapsed`.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.agents.task import PriceCounts, Task
from rtbcore.auction.totals import ZERO_TOTALS, Totals
from rtbcore.utils.errors import InputError

BINS_PER_OCTAVE = 2
BIN_COUNT = 44 * BINS_PER_OCTAVE  # 2**44 ms exceeds the range of valid timestamps
BIN_CENTERS = 2 ** ((np.arange(BIN_COUNT) + 0.5) / BINS_PER_OCTAVE) - 1
MAX_CURVE_POINTS = 1024
RETAINED_AGES = 2 ** np.arange(0, 36, 1 / 8)  # a longer exposure curve keeps one point for each, in milliseconds
MIN_WIN_PROBABILITY = 0.01  # so that a bid below all training prices has some exposure
PRIOR_WINS = 20  # the weight of the prior that a bid costs its exposure
OVERDUE_WINS = 5  # this many expected notices may be missing by sampling error
# Overdue notices mean an outage, or that nothing is won. They always limit the bids, but the agent is told of at most
# this share of the budget, after which it may raise its bids to find out.
MAX_OVERDUE_SHARE = 0.5
# The statistics are halved after both this share of the budget and this many wins, so that they follow a change.
HALF_LIFE_SHARE = 0.1
HALF_LIFE_WINS = 1000


class Estimate(NamedTuple):
    """Unreported ticks."""

    in_transit: float  # of the wins whose notices are not yet due
    overdue: float  # of those whose notices were due after the last one that arrived


class UnreportedSpend:
    """Estimates the unreported cost of the current budget period.

    Attributes:
        offers: The ticks of the bids since the last `flush`. The caller appends to it.
        curve: Two rows: times, and the cumulative exposure at each.
        period_start: The cumulative exposure when the current budget period began.
        costs, weighted_delays: By delay bin, the decaying sums of the reported cost and of cost × delay.
        decayed_exposure: By delay bin, the exposure that the decay has removed from the rate's denominator.
        total_cost: The decaying cost of all wins, including those whose delay is unknown.
        identified_wins, identified_cost, identified_value, identified_offers: Sums over the wins whose bid is known.
        last_win_time: When the last of those was reported.
        last_decay: `identified_wins` and `total_cost` after the last decay.
    """

    def __init__(self, task: Task) -> None:
        self._first_price = task.rules.first_price
        try:
            prices, counts = task.price_counts()
            self._prior_rate = 1.0
        except InputError:  # With no training prices, exposure is the bid itself and only notices give it a rate.
            prices, counts = PriceCounts(np.zeros(1, np.int64), np.ones(1))
            self._prior_rate = 0.0
            self._first_price = True
        self._prices = prices
        self._win_probability = np.append(0, counts.cumsum()) / counts.sum()
        self._expected_price = np.append(0, (prices * (counts / counts.sum())).cumsum())

        self.offers: list[int] = []
        self.curve = np.zeros((2, 1))
        self.period_start = 0.0
        self.costs = [0.0] * BIN_COUNT
        self.weighted_delays = [0.0] * BIN_COUNT
        self.decayed_exposure = np.zeros(BIN_COUNT)
        self.total_cost = 0.0
        self.identified_wins = 0
        self.identified_cost = 0
        self.identified_value = 0.0
        self.identified_offers = 0
        self.last_win_time = 0
        self.last_decay = (0, 0.0)

    @property
    def mean_cost(self) -> float:
        """The mean ticks of a win, or before any is known the mean training price."""
        return self.identified_cost / self.identified_wins if self.identified_wins else float(self._expected_price[-1])

    def observe_win(self, now: int, delay: int, cost: int, value: float, offer: int, weight: int) -> None:
        """Record a win of `cost` ticks, reported `delay` ms after its bid, which represents `weight` such wins."""
        index = int(BINS_PER_OCTAVE * math.log2(delay + 1)) if delay > 0 else 0
        self.costs[index] += weight * cost
        self.weighted_delays[index] += weight * cost * delay
        self.total_cost += cost
        self.identified_wins += 1
        self.identified_cost += cost
        self.identified_value += value
        self.identified_offers += offer
        self.last_win_time = now

    def flush(self, now: int, budget: int) -> None:
        """Move `offers` to the exposure curve, and decay the statistics if a half-life of `budget` has passed."""
        self.curve = self._extend_curve(now)
        self.offers.clear()
        times, exposures = self.curve
        if len(times) > MAX_CURVE_POINTS:
            self.curve = self.curve[:, np.unique([0, *times.searchsorted(now - RETAINED_AGES), len(times) - 1])]

        wins, cost = self.last_decay
        if self.identified_wins - wins >= HALF_LIFE_WINS and self.total_cost - cost >= HALF_LIFE_SHARE * budget:
            matured = np.interp(self.last_win_time - self._compute_mean_delays(), times, exposures)
            self.decayed_exposure = (self.decayed_exposure + matured) / 2
            self.costs = [cost / 2 for cost in self.costs]
            self.weighted_delays = [delay / 2 for delay in self.weighted_delays]
            self.total_cost /= 2
            self.last_decay = (self.identified_wins, self.total_cost)

    def start_period(self, now: int, budget: int, age: int) -> None:
        """Limit later estimates to the bids of a budget period that began `age` ms before `now`."""
        self.flush(now, budget)
        self.period_start = float(np.interp(now - age, *self.curve))

    def estimate(self, now: int, min_age: int, unresolved: int) -> Estimate:
        """Estimate the unreported cost of the bids that are at least `min_age` ms old.

        Args:
            unresolved: The ticks offered by those of them that have no notice, which bounds the estimate.
        """
        if not unresolved:
            return Estimate(0.0, 0.0)
        times, exposures = self._extend_curve(now)
        exposure = max(np.interp(now - min_age, times, exposures), self.period_start)
        if self.identified_cost:
            costs = np.array(self.costs)
            shares = costs / max(costs.sum(), 1e-300)
            delays = self._compute_mean_delays()
            reported, due = np.interp([self.last_win_time - delays, now - delays], times, exposures)
            prior = PRIOR_WINS * self.mean_cost
            matured = np.maximum(reported - self.decayed_exposure, 0)
            rates = shares * (self.total_cost + self._prior_rate * prior) / (matured + prior)
            reported, due = np.clip([reported, due], self.period_start, exposure)
            in_transit, overdue = rates @ (exposure - due), rates @ (due - reported)
        else:
            in_transit, overdue = 0.0, self._prior_rate * (exposure - self.period_start)
        limit = unresolved * max(self.identified_cost / max(self.identified_offers, 1), 1)  # A fee can exceed a bid.
        in_transit = min(in_transit, limit)
        return Estimate(in_transit, min(max(overdue - OVERDUE_WINS * self.mean_cost, 0), limit - in_transit))

    def impute_totals(self, cost: float, lam: float) -> Totals:
        """Return the wins that `cost` ticks buy on average. Before any is known, each tick buys the value `lam`."""
        if not cost:
            return ZERO_TOTALS
        value_per_tick = lam if math.isfinite(lam) else 0.0
        if self.identified_cost:
            value_per_tick = self.identified_value / self.identified_cost
        return Totals(round(cost / max(self.mean_cost, 1)), 0, round(cost), float(cost * value_per_tick))

    def _compute_mean_delays(self) -> np.ndarray:
        costs = np.array(self.costs)
        return np.divide(self.weighted_delays, costs, out=BIN_CENTERS.copy(), where=costs > 0)

    def _extend_curve(self, now: int) -> np.ndarray:
        offers = np.array(self.offers, np.int64)
        beaten = self._prices.searchsorted(offers, "right")
        if self._first_price:
            exposures = offers * np.maximum(self._win_probability[beaten], MIN_WIN_PROBABILITY)
        else:
            min_exposures = MIN_WIN_PROBABILITY * np.minimum(offers, self._prices[-1] + 1)
            exposures = np.maximum(self._expected_price[beaten], min_exposures)
        return np.append(self.curve, [[now], [self.curve[1, -1] + exposures.sum()]], axis=1)
