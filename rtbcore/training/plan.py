"""The planned λ, from which a policy's actions deviate, and the observation of the spend forecast behind it.

The planned λ spends the remaining budget under a weighted mean of the forecast's windows. The observation tells how
each window alone would change it. Saved policies depend on the exact arithmetic here.
"""

import math

import numpy as np

from rtbcore.hindsight.spend_curve import SpendCurve
from rtbcore.pacing.cost_table import GRID_STEP, invert_curve
from rtbcore.pacing.smoothing import (
    COST_GROWTH,
    LAST,
    LONG,
    MEDIUM,
    PRICE_WINDOW,
    SHORT,
    WHOLE,
    Forecast,
    compute_position,
    compute_window_weights,
    predict_cost,
)
from rtbcore.training.observation import EXTRAS_START, ForecastObservation, write_clipped
from rtbcore.utils.jit import jit, jit_inner

# Reserves against exhausting the budget, as shares of the spend of the episodes that no outcome can still correct.
NEXT_RESERVE = 0.3  # of the next episode
# Of the pending ones. Unspent budget loses marginal auctions and exhaustion loses average ones. So the reserve is the
# first where marginal auctions have no value, and the second where they have MAX_YIELD_RATIO of the average or more.
PENDING_RESERVES = (1.1, 0.1)
MAX_YIELD_RATIO = 0.4
YIELD_RANGE = 1.2  # The marginal yield is a finite difference between spends this factor lower and higher.
REGULARIZER = 0.02  # added to sums of squares, so that a few small errors prove nothing
OBSERVATION_SCALE = 4 * GRID_STEP  # per grid point, so that an entry is about 1 for a change that matters


def initialize_plans(forecasts: np.ndarray, curve: SpendCurve, stats: np.ndarray) -> None:
    """Set the planned λ and the reserve in the `forecasts` of new flights, from their `stats` and training `curve`."""
    rates = stats["budget"] / stats["auctions"]
    lower, value, higher = np.interp([rates / YIELD_RANGE, rates, rates * YIELD_RANGE], curve.cost, curve.value)
    yield_ratios = (higher - lower) / (YIELD_RANGE - 1 / YIELD_RANGE) / np.maximum(value, 1e-300)
    forecasts["pending_reserve"] = np.interp(yield_ratios, (0, MAX_YIELD_RATIO), PENDING_RESERVES)
    forecasts["planned_lam"] = stats["lam0"]


@jit(_nrt=False)
def update_plan(
    out: np.ndarray,
    forecast: Forecast,
    lam: float,
    budget_left: int,
    auctions_left: int,
    episodes_left: int,
    pending_lams: np.ndarray,
    pending_auctions: np.ndarray,
    cap_slack: float,
) -> None:
    """Update the planned λ of `forecast`, and write the `ForecastObservation` to `out`, unless that is empty.

    Args:
        lam: That of the last reported episode.
        budget_left: In ticks, as reported.
        auctions_left: Those not yet bid on, like `episodes_left`.
        pending_lams: Of the episodes whose outcome has not arrived, like `pending_auctions`.
        cap_slack: From `compute_cap_slack`.
    """
    shift = forecast.shift[PRICE_WINDOW]
    pending_cost = 0.0
    reserved_auctions = NEXT_RESERVE * (auctions_left / max(episodes_left, 1))
    for index in range(len(pending_lams)):
        cost = predict_cost(forecast.cost_curves[LONG], compute_position(forecast, pending_lams[index]), shift)
        pending_cost += cost * pending_auctions[index] / forecast.requests[LONG]
        reserved_auctions += forecast.pending_reserve * pending_auctions[index]
    rate = max(budget_left - pending_cost, 0.0) / max(auctions_left + reserved_auctions, 1)

    position = total_weight = 0.0
    for index, weight in enumerate(compute_window_weights(forecast)):
        position += weight * _find_position(forecast, SHORT + index, rate)
        total_weight += weight
    position /= total_weight
    forecast.planned_lam = math.exp(forecast.max_log_lam - position * GRID_STEP)
    if len(out) == 0:
        return

    observation = ForecastObservation(
        plan_step=OBSERVATION_SCALE * (compute_position(forecast, lam) - position),
        traffic_last=OBSERVATION_SCALE * (position - _find_position(forecast, LAST, rate)),
        traffic_short=OBSERVATION_SCALE * (position - _find_position(forecast, SHORT, rate)),
        traffic_medium=OBSERVATION_SCALE * (position - _find_position(forecast, MEDIUM, rate)),
        traffic_whole=OBSERVATION_SCALE * (position - _find_position(forecast, WHOLE, rate)),
        traffic_trend=_compute_trend(forecast.traffic_errors),
        price_shift=OBSERVATION_SCALE * shift / 2,
        prices_last=OBSERVATION_SCALE * (forecast.shift[LAST] - shift),
        prices_short=OBSERVATION_SCALE * (forecast.shift[SHORT] - shift),
        prices_long=OBSERVATION_SCALE * (forecast.shift[LONG] - shift),
        prices_whole=OBSERVATION_SCALE * (forecast.shift[WHOLE] - shift),
        price_trend=_compute_trend(forecast.price_errors),
        price_noise=math.sqrt(forecast.price_errors[SHORT]),
        steepness=forecast.cross_products / (forecast.squared_deviations + REGULARIZER) / 2,
        pending_share=2 * pending_cost / max(budget_left, pending_cost, 1),
        cap_room=cap_slack,
    )
    write_clipped(out[EXTRAS_START:], observation)


@jit()
def compute_cap_slack(cpc_cap: float, cost: float, value: float) -> float:
    """Return how far `cost` is below `cpc_cap` × `value`, in ticks: about 1 for 10%, and 0 with no cap."""
    if cpc_cap == math.inf:
        return 0.0
    return 20 * (cpc_cap * value - cost) / max(cpc_cap * value + cost, 1)


@jit_inner(_nrt=False, forceinline=True)
def _find_position(forecast: Forecast, window: int, rate: float) -> float:
    """Return the grid position that spends `rate` ticks per auction on the traffic of `window`."""
    shift = forecast.shift[PRICE_WINDOW]
    cost = rate * forecast.requests[window] * math.exp(-COST_GROWTH * shift)
    return invert_curve(forecast.cost_curves[window], cost) - shift


@jit_inner(_nrt=False, forceinline=True)
def _compute_trend(errors: np.ndarray) -> float:
    """Return the log ratio of `errors`, which is positive if the short window predicts better than the long one."""
    return math.log((errors[LONG] + REGULARIZER) / (errors[SHORT] + REGULARIZER))
