"""`SpendForecast`: what each λ will cost and win in the rest of a flight."""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from rtbcore.agents.state import Episode, State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.auction.kernel import run_kernel_on_log
from rtbcore.auction.rules import LOST, settle_auctions
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.model.requests import Requests
from rtbcore.pacing.cost_table import (
    COST,
    GRID_STEP,
    POINT_COUNT,
    SQUARED_COST,
    build_cost_table,
    interpolate_curve,
    predict_curves,
)
from rtbcore.pacing.smoothing import (
    COST_GROWTH,
    DECAYS,
    LONG,
    MEDIUM,
    PRICE_WINDOW,
    PRIOR_REQUESTS,
    SHORT,
    WHOLE,
    compute_window_weights,
    create_forecasts,
    update_prices,
    update_traffic,
)
from rtbcore.pacing.time_of_day import NO_SEASONALITY, Factors, TimeOfDay
from rtbcore.prices.shading import Shading
from rtbcore.utils.jit import jit

GRID_RATIO = math.exp(-GRID_STEP)  # of consecutive λs
SHRINKAGE_WINS = 10  # With this many recent wins at the mean price, the recent and the overall price shift count alike.


class PredictedCurves(NamedTuple):
    """The expected cost and value of one auction, at each λ of a decreasing grid."""

    log_lam: np.ndarray
    cost: np.ndarray  # ticks
    squared_cost: np.ndarray
    value: np.ndarray

    def find_lambda(self, rate: float) -> float:
        """Return the λ that spends `rate` ticks per auction, or else the nearer end of the grid."""
        return math.exp(np.interp(rate, self.cost, self.log_lam))

    def interpolate(self, curve: np.ndarray, lam: float) -> float:
        """Return `curve`, which is on this grid, at `lam`."""
        return float(interpolate_curve(curve, (self.log_lam.item(0) - math.log(lam)) / GRID_STEP))

    def sum_over_episodes(self, curve: np.ndarray, episodes: tuple[Episode, ...]) -> float:
        """Sum `curve` over the auctions of `episodes`, each at its own λ."""
        return sum(episode.auctions * self.interpolate(curve, episode.lam) for episode in episodes)


class SpendForecast:
    """The forecast of one bidder. It carries over from flight to flight, until `reset`.

    `planner` and the cap guard call `predict` with each state in turn. A policy calls `observe` and reads `records`,
    as the training simulator does with a batch of such records.

    Args:
        task: It gives the training log, the rules and the budget.
        bids: How λ becomes a bid.
        is_seasonal: Whether `predict` adjusts for the time of day.
        curve_log: The training rows whose spend curve positions the grid of λ; by default all.

    Attributes:
        records: An array of one FORECAST.
    """

    SAVED_FIELDS: ClassVar = {"records": "records", "curve_sums": "_curve_sums"}

    def __init__(
        self, task: Task, bids: Formula | Shading, is_seasonal: bool = True, curve_log: Log | None = None
    ) -> None:
        self.training_curve = curve = task.curve(bids, curve_log)
        self._table = build_cost_table(task.log, bids, task.rules, curve)
        self._mean_price = max(task.log.cost / len(task.log), 1.0)
        self._bids = bids
        self._rules = task.rules
        rate = min(task.rate, curve.get_max_rate(task.cpc_cap))
        self._baseline_lam = curve.lam_for(rate)
        self.reset(rate * task.auctions / task.protocol.episodes, self._baseline_lam)
        self._time_of_day = TimeOfDay(task.log if is_seasonal else None, self._compute_baseline_costs)

    def reset(self, episode_budget: float, lam0: float) -> None:
        """Return to the training log's traffic and prices, for episodes of `episode_budget` ticks from `lam0` on."""
        mean_price = self.training_curve.price or 1
        self.records = create_forecasts(self._table, mean_price, np.array([episode_budget]), np.array([lam0]))
        # [window, metric, point]: the metrics after COST, which training does not need and a record therefore lacks.
        prior_sums = PRIOR_REQUESTS * self._table.training_curves[SQUARED_COST:].astype(np.float64)
        self._curve_sums = np.tile(prior_sums, (len(DECAYS), 1, 1))
        self._cached: tuple[State, PredictedCurves] | None = None

    def observe(
        self,
        pctr: np.ndarray,
        lam: float,
        cost: float | None,
        factors: Factors = NO_SEASONALITY,
        request_count: int | None = None,
    ) -> None:
        """Add an episode's requests `pctr` and its `cost` in ticks at `lam`, divided by its seasonal `factors`.

        `cost` is None if the budget censored it. With `request_count`, `pctr` is a sample of that many requests.
        """
        request_count = request_count or len(pctr)
        sampling_rate = len(pctr) / request_count if request_count else 1
        curves = predict_curves(self._table, pctr)
        curves /= np.float32(factors.requests * sampling_rate)
        adjusted_cost = math.nan if cost is None else cost / factors.requests / factors.prices
        _add_episode(self.records, self._curve_sums, curves, request_count, float(lam), adjusted_cost)

    def predict(self, state: State) -> PredictedCurves:
        """Observe the outcome in `state`, and return the curves for the rest of the flight."""
        if self._cached and self._cached[0] is state:  # Both `planner` and its cap guard ask.
            return self._cached[1]
        if state.auctions:
            episode = state.reported
            cost = state.cost if state.budget_left > self._mean_price else None
            factors = self._time_of_day.compute_factors(episode.start, episode.end)
            self.observe(state.pctr, episode.lam, cost, factors, state.auctions)

        factors = self._time_of_day.compute_factors(state.time, state.flight.end or state.time)
        curves = PredictedCurves(*np.zeros((len(PredictedCurves._fields), POINT_COUNT)))
        _write_predictions(self.records, self._curve_sums, self._mean_price, factors.requests * factors.prices, *curves)
        self._cached = state, curves
        return curves

    def _compute_baseline_costs(self, log: Log) -> tuple[float, float]:
        """Return the predicted and the actual ticks that the rows of `log` cost at the baseline λ, with no budget."""
        lam = self._baseline_lam
        position = (self._table.max_log_lam - math.log(lam)) / GRID_STEP
        predicted = float(interpolate_curve(predict_curves(self._table, log.pctr)[COST], position))
        if isinstance(self._bids, Formula):
            return predicted, run_kernel_on_log(log, slice(None), lam, MAX_TICKS, self._bids, self._rules).cost
        bids = self._bids.shade_bids(Requests.of(log), log.pctr / lam)
        paid = settle_auctions(bids, log.price, MAX_TICKS, self._rules, log.first_price)
        return predicted, float(paid[paid != LOST].sum())


@jit(_nrt=False)
def _add_episode(
    records: np.ndarray, curve_sums: np.ndarray, curves: np.ndarray, request_count: int, lam: float, cost: float
) -> None:
    """Update a `SpendForecast` with `request_count` requests, whose predictions are `curves`. `cost` may be NaN."""
    record = records[0]
    if not math.isnan(cost):
        update_prices(record, curves[COST], request_count, lam, cost)
    requests = record.requests
    previous_requests = (requests[SHORT], requests[MEDIUM], requests[LONG], requests[WHOLE])
    update_traffic(record, curves[COST], request_count)
    for window in range(SHORT, len(DECAYS)):
        decay = (requests[window] - request_count) / previous_requests[window - SHORT]  # with a change point's discount
        for metric in range(curve_sums.shape[1]):
            sums = curve_sums[window, metric]
            for point in range(POINT_COUNT):
                sums[point] = decay * sums[point] + curves[SQUARED_COST + metric, point]


@jit(_nrt=False)
def _write_predictions(
    records: np.ndarray,
    curve_sums: np.ndarray,
    mean_price: float,
    seasonal_factor: float,
    log_lam: np.ndarray,
    cost: np.ndarray,
    squared_cost: np.ndarray,
    value: np.ndarray,
) -> None:
    """Write the fields of `PredictedCurves`, from `log_lam` to `value`, which are zero on entry."""
    record = records[0]
    recent_wins = record.cost[PRICE_WINDOW] / mean_price
    overall_shift = record.shift[WHOLE]
    shift = overall_shift + recent_wins / (recent_wins + SHRINKAGE_WINS) * (record.shift[PRICE_WINDOW] - overall_shift)
    cost_growth = math.exp(COST_GROWTH * shift)

    weights = compute_window_weights(record)
    total_weight = weights[0] + weights[1] + weights[2] + weights[3]
    for window in range(SHORT, len(DECAYS)):
        weight = seasonal_factor * weights[window - SHORT] / (total_weight * record.requests[window])
        for point in range(POINT_COUNT):
            cost[point] += weight * cost_growth * record.cost_curves[window, point]
            squared_cost[point] += weight * cost_growth * curve_sums[window, 0, point]
            value[point] += weight * curve_sums[window, 1, point]

    lam = math.exp(record.max_log_lam)
    for point in range(POINT_COUNT):
        log_lam[point] = record.max_log_lam + GRID_STEP * (shift - point)
        value[point] *= lam  # from the valuation won
        lam *= GRID_RATIO
