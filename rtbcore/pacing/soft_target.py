"""`TargetForecast`: the λ with the best expected score, where the cap on cost per click is a soft target."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np

from rtbcore.agents.levels import Levels, compute_levels
from rtbcore.agents.state import Flight, State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.hindsight.spend_curve import SpendCurve
from rtbcore.model.log import Log, downcast_ticks
from rtbcore.pacing.scenarios import LevelForecast, Scenarios
from rtbcore.pacing.score_search import POINT_COUNT, STEP, FlightTotals, ResponseCurves, find_best_log_scale
from rtbcore.prices.shading import Shading
from rtbcore.stats.row_sampling import sample_row_indices
from rtbcore.utils.time_zones import DAY

CURVE_ROWS = 100_000  # sampled training rows that are enough for the spend curve
TABLE_MARGIN = 160  # entries beyond the candidates, on each side: a factor of 256, for levels far from the baseline
VALUE_NOISE = 0.03  # the relative error of an episode's predicted value, beyond its sampling error
SLOPE_RANGE = 0.1  # of log λ, on each side, over which the slope of the value curve is taken
MIN_ELASTICITY = 1e-6  # where the curve is flat, an outcome says nothing of prices


class TargetForecast:
    """Call `find_best_lambda` with each state in turn. `bids` is how λ becomes a bid.

    It keeps one spend curve, of the training rows of `task` normalized to common levels. An episode at other levels is
    modelled as that curve at another λ.
    """

    SAVED_FIELDS: ClassVar = {
        "scenarios": "_scenarios",
        "first_episode": "_first_episode",
        "cost_before": "_cost_before",
        "value_before": "_value_before",
        "budget": "_budget",
        "mean_pctr": "_mean_pctr",
    }

    def __init__(self, task: Task, bids: Formula | Shading) -> None:
        log = task.log
        assert task.traffic is not None  # A soft target implies daily flights.
        self._traffic = task.traffic
        self._target = task.cpc_cap
        self._mean_price = max(log.cost / len(log), 1)
        curve, baseline, own_levels = compute_baseline_curve(task, bids)
        self._scenarios = Scenarios(own_levels, task.peers, task.protocol.episodes)

        affordable = task.rate / np.maximum(curve.cost, max(task.rate, 1e-300))
        scores = compute_soft_score(affordable * curve.value, affordable * curve.cost, self._target)
        baseline_log_scale = -math.log(curve.lam[scores.argmax()])
        self._min_log_scale = baseline_log_scale - STEP * POINT_COUNT / 2

        # As in `ResponseCurves`, but in ticks and in pCTR.
        log_scales = self._min_log_scale + STEP * np.arange(-TABLE_MARGIN, POINT_COUNT + TABLE_MARGIN)
        self._entries = log_scales + baseline.pctr - baseline.price
        self._cost = np.interp(log_scales, -np.log(curve.lam), curve.cost) / math.exp(baseline.price)
        self._value = np.interp(log_scales, -np.log(curve.lam), curve.value) / math.exp(baseline.pctr)

    def find_best_lambda(self, state: State) -> float:
        """Observe the requests and the outcome in `state`, and return the next episode's λ."""
        if state.t == 0:
            self._start_day(state)
        next_episode = self._first_episode + state.t
        if state.next_pctr is None:
            self._observe_requests(state.pctr, next_episode - 1 - len(state.pending))
            self._observe_outcome(state)
        else:
            self._observe_outcome(state)
            self._observe_requests(state.next_pctr, next_episode)

        episodes = slice(next_episode, next_episode + state.episodes_left)
        expected_auctions = self._traffic[episodes] + 1e-9  # the episodes left may have had no training row
        auctions = expected_auctions * (max(state.auctions_left, 1) / expected_auctions.sum())
        levels = self._scenarios.predict_levels(episodes)
        totals = self._predict_totals(state, levels)
        response = ResponseCurves(
            start=float(self._entries[0]),
            cost=(self._cost / self._budget).astype(np.float32),
            value=(self._value * self._target / self._budget).astype(np.float32),
        )
        return math.exp(-find_best_log_scale(response, self._min_log_scale, totals, auctions, levels))

    def _start_day(self, state: State) -> None:
        """Reset the totals, since each day is scored separately."""
        self._first_episode = find_first_episode(state.flight, len(self._traffic))
        self._cost_before = state.total_cost
        self._value_before = state.total_value
        self._budget = max(state.flight.budget, 1)
        self._scenarios.start_day()

    def _observe_requests(self, pctr: np.ndarray, episode: int) -> None:
        self._mean_pctr = float(pctr.sum()) / max(len(pctr), 1)
        if self._mean_pctr:
            self._scenarios.observe_pctr(episode, math.log(self._mean_pctr))

    def _observe_outcome(self, state: State) -> None:
        """Estimate the price level from the value that the last observed requests won, according to `state`."""
        budget_exhausted = state.budget_left <= self._mean_price  # The budget censors the value won.
        has_bid = state.auctions and self._mean_pctr and state.reported.lam < math.inf
        if budget_exhausted or not has_bid:
            return
        value = state.value or self._mean_pctr  # With no win, use the value of one request.
        share_won = value / (self._mean_pctr * state.auctions)
        entry = float(np.interp(share_won, self._value, self._entries))
        price_level = math.log(self._mean_pctr / state.reported.lam) - entry
        if not state.value and price_level < self._scenarios.price:  # No win was expected.
            return
        lower, higher = np.interp([entry - SLOPE_RANGE, entry + SLOPE_RANGE], self._entries, self._value)
        elasticity = max((higher - lower) / (2 * SLOPE_RANGE * share_won), MIN_ELASTICITY)
        relative_variance = 1 / max(state.impressions, 1) + VALUE_NOISE**2
        self._scenarios.observe_price(price_level, variance=relative_variance / elasticity**2)

    def _predict_totals(self, state: State, levels: LevelForecast) -> FlightTotals:
        """Return the day's totals in `state`, plus the predicted cost and value of its pending episodes."""
        pending_cost = pending_value = 0.0
        for pending in state.pending:
            entry = levels.current_pctr - levels.current_price - math.log(pending.lam)
            pending_cost += (
                pending.auctions * math.exp(levels.current_price) * np.interp(entry, self._entries, self._cost)
            )
            pending_value += (
                pending.auctions * math.exp(levels.current_pctr) * np.interp(entry, self._entries, self._value)
            )
        return FlightTotals(
            cost=(state.total_cost - self._cost_before + pending_cost) / self._budget,
            value=(state.total_value - self._value_before + pending_value) * self._target / self._budget,
            budget_left=max(state.budget_left - pending_cost, 0) / self._budget,
        )


def find_first_episode(flight: Flight, episodes: int) -> int:
    """Return the index of the first episode of `flight` in its day, which has `episodes`."""
    since_midnight = (flight.start or 0) % DAY
    return min(round(since_midnight / DAY * episodes), episodes - flight.episodes)


def compute_baseline_curve(task: Task, bids: Formula | Shading) -> tuple[SpendCurve, Levels, Levels]:
    """Return the spend curve of `bids` on the training rows of `task`, with all episodes scaled to the mean levels.

    Returns:
        The curve, those mean levels, and the levels of each non-empty training episode.
    """
    edges = np.unique(task.protocol.compute_edges(task.log))
    levels = compute_levels(task.log, edges)
    baseline = Levels(levels.pctr.mean(), levels.price.mean())
    return task.curve(bids, _rescale_levels(baseline, task.log, edges, levels)), baseline, levels


def _rescale_levels(baseline: Levels, log: Log, edges: np.ndarray, levels: Levels) -> Log:
    """Return a sample of `log`, with each episode's pCTRs and prices scaled from its `levels` to the `baseline`."""
    rows = sample_row_indices(len(log), CURVE_ROWS)
    episode = np.repeat(np.arange(len(edges) - 1), np.diff(rows.searchsorted(edges)))
    sample = log.sample(CURVE_ROWS)
    pctr = np.minimum(sample.pctr * np.exp(baseline.pctr - levels.pctr)[episode], 1)
    price = np.rint(sample.price * np.exp(baseline.price - levels.price)[episode])
    return replace(sample, pctr=pctr.astype(np.float32), price=downcast_ticks(price))
