"""The state of a spend forecast, and its compiled updates: exponential smoothing of traffic and of prices.

Spend changes with the requests, which a bidder observes directly, and with the prices, which show in the residual
between actual and predicted cost. Each is smoothed over several windows. A price shift is in grid points: a bid at some
position costs what a bid that many points further cost in training.

Saved policies depend on the exact arithmetic here, and live states on the order of the fields of `FORECAST`.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from rtbcore.pacing.cost_table import COST, GRID_STEP, POINT_COUNT, CostTable, interpolate_curve, invert_curve
from rtbcore.utils.jit import jit_inner

LAST, SHORT, MEDIUM, LONG, WHOLE = range(5)  # the windows
DECAYS = (0.0, 0.6, 0.85, 0.96, 1.0)  # of each window's sums, per episode
PRICE_WINDOW = MEDIUM  # For traffic, the windows are weighted by their losses.
HORIZON = 10  # episodes over which a window's traffic forecast is scored, since λ should not follow a transient
LOSS_EXPONENT = 20  # A window whose loss is 5% above the minimum gets about a third of the best one's weight.

PRIOR_REQUESTS = 100  # the initial weight of the training log's requests
PRIOR_WINS = 2.0  # the permanent weight of its prices, in wins at the mean price
PRIOR_EPISODES = 1.0  # their extra initial weight, so that one episode without a win does not cause overspending
MAX_EPISODE_WEIGHT = 2.0  # in episode budgets; overspending at a far lower λ says little of the prices at this one
MAX_SHIFT = 12  # grid points in each direction: a factor of 8
SHIFTS = np.arange(-MAX_SHIFT, MAX_SHIFT + 1)
# A shift also scales the cost a little. Otherwise none could explain higher prices where every auction is won.
COST_GROWTH = 0.3 * GRID_STEP
GROWTH_BY_SHIFT = np.exp(COST_GROWTH * SHIFTS)
PRIOR_ELASTICITY = 1.5  # of cost to λ
PRIOR_COST_BY_SHIFT = np.exp(PRIOR_ELASTICITY * GRID_STEP * SHIFTS)
ERROR_DECAY = 0.95  # of the sums of squared errors, per episode
CHANGE_POINT_SIGMAS = 3.0  # A traffic error of this many standard deviations marks a change point,
CHANGE_POINT_WEIGHT = 0.2  # after which the history weighs this share of the episode that showed it.
MIN_PRIOR_VARIANCE = 0.02  # of that error, so that the detection starts conservatively
PRIOR_ERROR_COUNT = 5  # the weight of the prior variance, in episodes

FORECAST = np.dtype(
    [
        ("planned_lam", float),  # Only `rtbcore.training.plan` uses this and `pending_reserve`.
        ("max_log_lam", float),
        ("prior_cost", float),  # PRIOR_WINS in ticks
        ("max_episode_cost", float),  # ticks; a more expensive episode is scaled down to it
        ("pending_reserve", float),
        # Decayed sums, by window.
        ("requests", float, len(DECAYS)),
        ("cost_curves", np.float32, (len(DECAYS), POINT_COUNT)),
        ("cost", float, len(DECAYS)),
        ("cost_by_shift", float, (len(DECAYS), len(SHIFTS))),  # predicted, at the λs that were bid
        ("shift", float, len(DECAYS)),  # the one that explains the window's cost
        # Decayed sums of each window's squared one-step errors.
        ("traffic_errors", float, len(DECAYS)),
        ("price_errors", float, len(DECAYS)),
        # For change-point detection and the windows' weights.
        ("reference_position", float),
        ("reference_errors", float),
        ("error_count", float),
        ("episode_count", np.int64),
        ("episodes_since_change", np.int64),
        ("past_predictions", float, (HORIZON, len(DECAYS))),  # of a request's cost at `reference_position`
        ("losses", float, len(DECAYS)),  # of those predictions, as decayed sums
        # For the regression of an episode's cost residual on its deviation from the mean position.
        ("mean_position", float),
        ("squared_deviations", float),
        ("cross_products", float),
    ],
    align=True,
)
Forecast: TypeAlias = Any  # one record of FORECAST


def create_forecasts(table: CostTable, mean_price: float, episode_budgets: np.ndarray, lam0: np.ndarray) -> np.ndarray:
    """Return a FORECAST for each flight, given its entry of `episode_budgets` and `lam0`. Amounts are in ticks."""
    forecasts = np.zeros(len(lam0), FORECAST)
    forecasts["max_log_lam"] = table.max_log_lam
    forecasts["prior_cost"] = PRIOR_WINS * mean_price
    forecasts["requests"] = PRIOR_REQUESTS
    forecasts["cost_curves"] = PRIOR_REQUESTS * table.training_curves[COST]
    forecasts["max_episode_cost"] = MAX_EPISODE_WEIGHT * episode_budgets + forecasts["prior_cost"]
    initial_costs = forecasts["prior_cost"] + PRIOR_EPISODES * episode_budgets
    forecasts["cost"] = initial_costs[:, None]
    forecasts["cost_by_shift"] = initial_costs[:, None, None] * PRIOR_COST_BY_SHIFT
    forecasts["reference_position"] = table.reference_position
    forecasts["reference_errors"] = PRIOR_ERROR_COUNT * max(table.reference_variance, MIN_PRIOR_VARIANCE)
    forecasts["error_count"] = PRIOR_ERROR_COUNT
    forecasts["mean_position"] = (table.max_log_lam - np.log(lam0)) / GRID_STEP
    return forecasts


@jit_inner(_nrt=False)
def update_prices(forecast: Forecast, curve: np.ndarray, request_count: int, lam: float, cost: float) -> None:
    """Add an episode that was bid at `lam` and cost `cost` ticks. Call it before `update_traffic`.

    `curve` is the predicted cost of the episode's `request_count` requests.
    """
    position = compute_position(forecast, lam)
    _update_errors(forecast, curve, request_count, position, cost)
    weight = min(forecast.max_episode_cost / max(cost, 1), 1.0)
    for index in range(len(SHIFTS)):
        shifted_cost = weight * GROWTH_BY_SHIFT[index] * interpolate_curve(curve, position + SHIFTS[index])
        prior_cost = forecast.prior_cost * PRIOR_COST_BY_SHIFT[index]
        for window, decay in enumerate(DECAYS):
            decayed = decay * forecast.cost_by_shift[window, index] + (1 - decay) * prior_cost
            forecast.cost_by_shift[window, index] = decayed + shifted_cost
    for window, decay in enumerate(DECAYS):
        forecast.cost[window] = decay * forecast.cost[window] + (1 - decay) * forecast.prior_cost + weight * cost
        forecast.shift[window] = invert_curve(forecast.cost_by_shift[window], forecast.cost[window]) - MAX_SHIFT


@jit_inner(_nrt=False)
def update_traffic(forecast: Forecast, curve: np.ndarray, request_count: int) -> None:
    """Add an episode of `request_count` requests, whose predicted cost is `curve`."""
    _detect_change_point(forecast, curve, request_count)
    _update_losses(forecast, curve, request_count)
    for window, decay in enumerate(DECAYS):
        forecast.requests[window] = decay * forecast.requests[window] + request_count
        sums = forecast.cost_curves[window]
        for point in range(POINT_COUNT):
            sums[point] = np.float32(decay) * sums[point] + curve[point]


@jit_inner(_nrt=False, forceinline=True)
def _update_errors(forecast: Forecast, curve: np.ndarray, request_count: int, position: float, cost: float) -> None:
    """Add an episode to the one-step errors, and to the regression that tells whether cost is more elastic."""
    shift = forecast.shift[PRICE_WINDOW]
    predicted = predict_cost(curve, position, shift)
    for window in (SHORT, LONG):
        mean = predict_cost(forecast.cost_curves[window], position, shift) * request_count / forecast.requests[window]
        traffic_error = _compute_error(forecast, predicted, mean)
        price_error = _compute_error(forecast, cost, predict_cost(curve, position, forecast.shift[window]))
        forecast.traffic_errors[window] = ERROR_DECAY * forecast.traffic_errors[window] + traffic_error**2
        forecast.price_errors[window] = ERROR_DECAY * forecast.price_errors[window] + price_error**2

    deviation = (position - forecast.mean_position) * GRID_STEP
    residual = _compute_error(forecast, cost, predicted)
    forecast.squared_deviations = ERROR_DECAY * forecast.squared_deviations + deviation**2
    forecast.cross_products = ERROR_DECAY * forecast.cross_products + deviation * residual
    forecast.mean_position += (1 - DECAYS[PRICE_WINDOW]) * (position - forecast.mean_position)


@jit_inner(_nrt=False, forceinline=True)
def _detect_change_point(forecast: Forecast, curve: np.ndarray, request_count: int) -> None:
    """Discount the traffic history if `curve` is an outlier, as it is after a change of click model."""
    position = forecast.reference_position
    expected = interpolate_curve(forecast.cost_curves[LONG], position) * (request_count / forecast.requests[LONG])
    squared_error = _compute_error(forecast, interpolate_curve(curve, position), expected) ** 2
    is_change_point = squared_error > CHANGE_POINT_SIGMAS**2 * forecast.reference_errors / forecast.error_count
    if forecast.episode_count > 0:  # The difference from the training log is not a typical error.
        forecast.reference_errors = ERROR_DECAY * forecast.reference_errors + squared_error
        forecast.error_count = ERROR_DECAY * forecast.error_count + 1
    if not is_change_point:
        return
    forecast.episodes_since_change = 0
    for window in range(len(DECAYS)):
        discount = min(CHANGE_POINT_WEIGHT * request_count / forecast.requests[window], 1.0)
        forecast.requests[window] *= discount
        for point in range(POINT_COUNT):
            forecast.cost_curves[window, point] *= discount


@jit_inner(_nrt=False, forceinline=True)
def _update_losses(forecast: Forecast, curve: np.ndarray, request_count: int) -> None:
    """Add to each window's loss the mean squared error of its last HORIZON predictions against `curve`."""
    position = forecast.reference_position
    cost = interpolate_curve(curve, position)
    lag_count = min(forecast.episodes_since_change + 1, HORIZON)
    for window in range(len(DECAYS)):
        prediction = interpolate_curve(forecast.cost_curves[window], position) / forecast.requests[window]
        forecast.past_predictions[forecast.episodes_since_change % HORIZON, window] = prediction
        loss = 0.0
        for lag in range(lag_count):
            loss += _compute_error(forecast, cost, forecast.past_predictions[lag, window] * request_count) ** 2
        forecast.losses[window] = ERROR_DECAY * forecast.losses[window] + loss / lag_count
    forecast.episodes_since_change += 1
    forecast.episode_count += 1


@jit_inner(_nrt=False, forceinline=True)
def compute_window_weights(forecast: Forecast) -> tuple[float, float, float, float]:
    """Return the unnormalized weights of the traffic windows from SHORT to WHOLE."""
    losses = forecast.losses
    min_loss = min(losses[SHORT], losses[MEDIUM], losses[LONG], losses[WHOLE]) + 1e-12
    return (
        (min_loss / (losses[SHORT] + 1e-12)) ** LOSS_EXPONENT,
        (min_loss / (losses[MEDIUM] + 1e-12)) ** LOSS_EXPONENT,
        (min_loss / (losses[LONG] + 1e-12)) ** LOSS_EXPONENT,
        (min_loss / (losses[WHOLE] + 1e-12)) ** LOSS_EXPONENT,
    )


@jit_inner(forceinline=True)
def compute_position(forecast: Forecast, lam: float) -> float:
    """Return the grid position of `lam`."""
    return (forecast.max_log_lam - math.log(lam)) / GRID_STEP


@jit_inner(_nrt=False, forceinline=True)
def predict_cost(curve: np.ndarray, position: float, shift: float) -> float:
    """Return the ticks that requests with the cost `curve` cost at `position`, under a price `shift`."""
    return math.exp(COST_GROWTH * shift) * interpolate_curve(curve, position + shift)


@jit_inner(forceinline=True)
def _compute_error(forecast: Forecast, cost: float, expected: float) -> float:
    """Return about log(`cost` / `expected`), but bounded, and small where both amount to a few wins."""
    return 2 * (cost - expected) / (cost + expected + forecast.prior_cost)
