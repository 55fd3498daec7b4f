"""Grid search for the next episode's λ with the highest mean share of the best score, over scenarios.

In each scenario, one λ is bid while the current levels persist, and the best other one for the rest of the day.
A log scale is −log λ. Costs are shares of the flight's budget, and values are scaled so that the target is 1, which
lets the search run in float32.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.pacing.scenarios import LevelForecast
from rtbcore.utils.jit import jit, jit_inner

STEP = math.log(2) / 20  # between the candidate log scales; the best is refined between its neighbours
POINT_COUNT = 128  # The candidates reach a factor of 9 on each side of the baseline λ.
LATER_STRIDE = 2  # Every second one suffices for the rest of the day.
EPSILON = np.float32(1e-12)  # prevents division by zero


class ResponseCurves(NamedTuple):
    """The cost and value of a request, in float32, by steps of STEP in log scale + pCTR level − price level."""

    start: float  # that sum, at the first entry
    cost: np.ndarray  # at a price level of 0
    value: np.ndarray  # at a pCTR level of 0


class FlightTotals(NamedTuple):
    """The flight's totals so far, in the search's units."""

    cost: float
    value: float
    budget_left: float


@jit(fastmath=True)
def find_best_log_scale(
    response: ResponseCurves, min_log_scale: float, totals: FlightTotals, auctions: np.ndarray, levels: LevelForecast
) -> float:
    """Search POINT_COUNT log scales from `min_log_scale`. `auctions` is the expected count by episode of `levels`."""
    persistent_auctions = 0.0
    for episode in range(len(auctions)):
        persistent_auctions += auctions[episode] * levels.persistence[episode]

    now = np.empty((2, POINT_COUNT), np.float32)  # the cost and the value at each log scale
    later = np.empty((2, POINT_COUNT), np.float32)
    scores = np.empty(POINT_COUNT, np.float32)
    share_sums = np.zeros(POINT_COUNT)
    for scenario in range(len(levels.pctr)):
        for point in range(POINT_COUNT):
            now[0, point] = now[1, point] = later[0, point] = later[1, point] = 0
        _add_auctions(now, response, min_log_scale, persistent_auctions, levels.current_pctr, levels.current_price)
        for episode in range(len(auctions)):
            _add_auctions(
                later if episode else now,
                response,
                min_log_scale,
                auctions[episode] * (1 - levels.persistence[episode]),
                levels.pctr[scenario, episode],
                levels.price[scenario, episode],
            )
        _write_scores(now, later, totals, levels.discount, scores)
        best_score = EPSILON
        for point in range(POINT_COUNT):
            best_score = max(best_score, scores[point])
        for point in range(POINT_COUNT):
            share_sums[point] += scores[point] / best_score
    return min_log_scale + STEP * _interpolate_argmax(share_sums)


@jit_inner(fastmath=True, _nrt=False)
def _add_auctions(
    curves: np.ndarray,
    response: ResponseCurves,
    min_log_scale: float,
    auctions: float,
    pctr_level: float,
    price_level: float,
) -> None:
    """Add the cost of `auctions` requests at each log scale to row 0 of `curves`, and their value to row 1."""
    entry = (min_log_scale + pctr_level - price_level - response.start) / STEP
    first = int(min(max(entry + 0.5, 0), len(response.cost) - POINT_COUNT))
    cost = response.cost[first:]
    value = response.value[first:]
    cost_factor = np.float32(auctions * math.exp(price_level))
    value_factor = np.float32(auctions * math.exp(pctr_level))
    for point in range(POINT_COUNT):
        curves[0, point] += cost_factor * cost[point]
        curves[1, point] += value_factor * value[point]


@jit_inner(fastmath=True, _nrt=False)
def _write_scores(
    now: np.ndarray, later: np.ndarray, totals: FlightTotals, discount: float, scores: np.ndarray
) -> None:
    """Write to `scores` the final score of each log scale `now` with the best one `later`, within the budget."""
    one = np.float32(1)
    spent = np.float32(totals.cost) + EPSILON
    won = np.float32(totals.value)
    budget_left = np.float32(totals.budget_left)
    for point in range(POINT_COUNT):
        affordable = min(one, budget_left / (now[0, point] + EPSILON))
        now[0, point] *= affordable
        now[1, point] *= affordable
        scores[point] = 0
    # Each score is unimodal in the later log scale, so search outwards from the middle while any of them rises.
    for stride in (LATER_STRIDE, -LATER_STRIDE):
        previous_cost = later[0, POINT_COUNT // 2] + EPSILON
        for later_point in range(POINT_COUNT // 2 + min(stride, 0), POINT_COUNT if stride > 0 else -1, stride):
            later_cost = later[0, later_point] + EPSILON
            later_yield = later[1, later_point] * np.float32(discount) / later_cost
            rise_count = np.int32(0)
            for point in range(POINT_COUNT):
                added_cost = min(later_cost, budget_left - now[0, point])
                value = won + now[1, point] + added_cost * later_yield
                # `compute_soft_score`, with a target of 1.
                allowed_share = min(one, value / (spent + now[0, point] + added_cost))
                score = value * allowed_share * allowed_share
                rise_count = np.int32(rise_count + (score > scores[point]))
                scores[point] += max(score - scores[point], np.float32(0))  # `max` alone becomes a slow masked store.
            # The scores are flat where the curve is, and nearly so where the budget binds.
            is_flat = later_cost == previous_cost or (stride < 0 and later_cost > budget_left)
            if rise_count == 0 and not is_flat:
                break
            previous_cost = later_cost


@jit_inner()
def _interpolate_argmax(scores: np.ndarray) -> float:
    """Return the vertex of the parabola through the first maximum of `scores` and its neighbours."""
    best = 0
    for point in range(len(scores)):
        if scores[point] > scores[best]:
            best = point
    if best == 0 or best == len(scores) - 1:
        return float(best)
    rise = scores[best] - scores[best - 1]
    fall = scores[best] - scores[best + 1]
    return best + (rise - fall) / (rise + fall) / 2
