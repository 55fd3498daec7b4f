"""What a policy observes in a market with a soft target. The simulator and the controller share these functions.

A day's record, DAY_STATS, is updated by `observe_requests` and `observe_outcome`. Its `forecast` is a separate array:
the expected normal score of each episode's pCTR level. Saved policies depend on every entry of the observation.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.training.market_model import (
    CURVE_STEP,
    DAY_PRICE_SIGMA,
    NORMAL_SCORES,
    PRICE_WALK_SIGMA,
    MarketModel,
)
from rtbcore.utils.jit import jit, jit_inner

ACTION_RANGE = 1.2  # An action of ±1 changes log λ by this much from λ₀.
OBSERVATION_LIMIT = 4.0
NEAR_SHARE = 1 / 8  # of a day's episodes: the horizon of `near_level`
MEASUREMENT_VARIANCE = 0.03**2  # of an episode's log value, beyond its sampling error
PRIOR_SHARE = 0.02  # of a day's baseline totals, which is added to a ratio's terms so that it starts at its baseline
EPSILON = 1e-30


class MarketObservation(NamedTuple):
    """Ratios, each scaled to a magnitude of about 1. The baseline is a mean training day at λ₀."""

    target_margin: float  # log of the target over the baseline's cost per conversion
    market_share: float  # log of the baseline's cost over that of all auctions
    traffic_left: float  # from 1 at the start of the day to −1 at its end
    next_share: float  # the next episode's share of the auctions left
    traffic_surplus: float  # log of the auctions so far over the expected number
    log_pace: float  # the budget left per auction left, over the baseline's cost per auction
    budget_left: float
    next_spend: float  # log of the next episode's predicted cost at λ₀, over the budget left
    slack: float  # target × value − cost
    overrun: float  # log of the cost per conversion so far, over the target
    value: float
    level: float  # the next episode's pCTR level, against the training days' mean
    level_error: float  # the standard deviation of that prediction; 0 if the requests are known
    persistence: float  # the share of the auctions left for which the last observed level should persist
    near_level: float  # the mean forecast for the next few episodes
    later_level: float  # the mean forecast for the rest of the day
    later_peaks: float  # the same, counting only levels above the median
    premium: float  # the estimated log price of the next episode, over that expected at its pCTR level
    premium_error: float
    day_premium: float


DAY_STATS = np.dtype(
    [
        # Fixed when the day starts. Costs are in ticks.
        ("end", np.int64),  # the index after the flight's last episode
        ("auctions", float),  # expected
        ("budget", float),
        ("target", float),
        ("log_scale0", float),  # −log λ₀
        ("baseline_cost", float),
        ("baseline_value", float),
        # Of the last observed episode.
        ("episode", np.int64),  # −1 before the first
        ("episode_auctions", float),
        ("level", float),
        ("premium", float),
        ("premium_variance", float),
        # Sums over the observed episodes.
        ("observed_auctions", float),
        ("expected_auctions", float),
        ("weighted_premiums", float),
        ("premium_weights", float),
    ],
    align=True,
)
DayStats: TypeAlias = Any  # one record of DAY_STATS; compiled code reads its fields as attributes


def create_day_stats(
    model: MarketModel, episodes: range, budgets: np.ndarray, targets: np.ndarray, lam0_factor: float
) -> np.ndarray:
    """Return a DAY_STATS for each entry of `budgets` and `targets`, in ticks, for a flight over the day's `episodes`.

    λ₀ is `lam0_factor` times the fixed λ with the best score on a mean training day.
    """
    auctions = model.traffic[episodes.start : episodes.stop].sum()
    budgets = np.maximum(budgets, 1)
    affordable_auctions = np.minimum(auctions, budgets[:, None] / (model.day_cost + EPSILON))
    best = (affordable_auctions * compute_soft_score(model.day_value, model.day_cost, targets[:, None])).argmax(axis=1)

    stats = np.zeros(len(budgets), DAY_STATS)
    stats["end"] = episodes.stop
    stats["auctions"] = auctions
    stats["budget"] = budgets
    stats["target"] = targets
    stats["log_scale0"] = model.day_log_scales[best] - math.log(lam0_factor)
    stats["baseline_cost"] = np.maximum(auctions * model.day_cost[best], 1)
    stats["baseline_value"] = np.maximum(auctions * model.day_value[best], EPSILON)
    stats["episode"] = -1
    stats["level"] = model.mean_level
    stats["premium_weights"] = 1 / DAY_PRICE_SIGMA**2
    return stats


@jit(_nrt=False, forceinline=True)
def get_log_scale(stats: DayStats, action: float) -> float:
    """Return the −log λ that `action`, from −1 to 1, sets in the day of `stats`."""
    return stats.log_scale0 - ACTION_RANGE * action


@jit(_nrt=False, forceinline=True)
def predict_price_level(model: MarketModel, level: float, premium: float) -> float:
    """Return the price level at the pCTR `level`, with `premium`."""
    return model.mean_price_level + model.price_slope * (level - model.mean_level) + premium


@jit(_nrt=False, forceinline=True)
def predict_outcome(model: MarketModel, log_scale: float, level: float, price_level: float) -> tuple[float, float]:
    """Return the cost in ticks and the value per auction of `log_scale`, at the pCTR `level` and `price_level`."""
    cost, value = interpolate_response(model, log_scale + level - price_level)
    return compute_mean_price(model, price_level) * cost, math.exp(level) * value


@jit_inner(_nrt=False, forceinline=True)
def compute_mean_price(model: MarketModel, price_level: float) -> float:
    """Return the mean price in ticks at `price_level`."""
    return math.exp(model.mean_price_level + model.cost_exponent * (price_level - model.mean_price_level))


@jit_inner(_nrt=False, forceinline=True)
def interpolate_response(model: MarketModel, position: float) -> tuple[float, float]:
    """Return the cost and the value of the response curve of `model` at `position`."""
    offset = min(max((position - model.positions[0]) / CURVE_STEP, 0), len(model.positions) - 1.001)
    index = int(offset)
    cost = model.cost[index] + (offset - index) * (model.cost[index + 1] - model.cost[index])
    return cost, model.value[index] + (offset - index) * (model.value[index + 1] - model.value[index])


@jit_inner(_nrt=False)
def _interpolate(x: float, xs: np.ndarray, ys: np.ndarray) -> tuple[float, float]:
    """Return `np.interp(x, xs, ys)`, which allocates when compiled, and dx/dy there."""
    low, high = 0, len(xs) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if xs[middle] < x else (low, middle)
    width, height = xs[high] - xs[low], ys[high] - ys[low]
    return ys[low] + min(max((x - xs[low]) / (width + EPSILON), 0), 1) * height, width / height


@jit_inner(_nrt=False, forceinline=True)
def _predict_premium(model: MarketModel, stats: DayStats, episode: int) -> tuple[float, float]:
    """Return the mean and the variance of the premium in `episode`: the prediction step of a Kalman filter."""
    correlation = 0.0 if stats.episode < 0 else min(model.premium_correlation[stats.episode, episode], 1.0)
    mean = correlation * stats.premium + (1 - correlation) * stats.weighted_premiums / stats.premium_weights
    stationary_variance = model.premium_variance + 1 / stats.premium_weights
    variance = correlation**2 * stats.premium_variance + (1 - correlation**2) * stationary_variance
    return mean, variance + PRICE_WALK_SIGMA**2 / len(model.traffic)


@jit(_nrt=False)
def observe_requests(
    model: MarketModel, stats: DayStats, forecast: np.ndarray, episode: int, auctions: float, mean_pctr: float
) -> None:
    """Update `stats` and `forecast` with the number of `auctions` in `episode` and their `mean_pctr`."""
    stats.premium, stats.premium_variance = _predict_premium(model, stats, episode)
    stats.episode = episode
    stats.episode_auctions = auctions if mean_pctr > 0 else 0.0
    stats.observed_auctions += auctions
    stats.expected_auctions += model.traffic[episode]
    if mean_pctr > 0:
        stats.level = math.log(mean_pctr)
        score, _ = _interpolate(stats.level, model.level_quantiles, NORMAL_SCORES)
        effects = model.level_factor[episode]
        innovation = (score - forecast[episode]) / effects[episode]
        for later in range(len(forecast)):
            forecast[later] += innovation * effects[later]


@jit(_nrt=False)
def observe_outcome(model: MarketModel, stats: DayStats, log_scale: float, impressions: float, value: float) -> None:
    """Update the premium in `stats` from the `impressions` and `value` that `log_scale` won in the last episode."""
    if stats.episode_auctions <= 0:
        return
    share_won = max(value / math.exp(stats.level), 0.5) / stats.episode_auctions  # No win counts as half of one.
    position, slope = _interpolate(share_won, model.value, model.positions)
    premium = log_scale + stats.level - position - predict_price_level(model, stats.level, 0.0)
    if impressions < 1 and premium < stats.premium:  # No win was expected.
        return
    variance = (1 / max(impressions, 1) + MEASUREMENT_VARIANCE) * (share_won / (slope + EPSILON)) ** 2
    gain = stats.premium_variance / (stats.premium_variance + variance)
    stats.premium += gain * (premium - stats.premium)
    stats.premium_variance *= 1 - gain
    # Consecutive premiums are correlated, so each counts as a fraction of an independent one.
    weight = 1 / (variance + NEAR_SHARE * len(model.traffic) * (model.premium_variance + PRICE_WALK_SIGMA**2 / 4))
    stats.weighted_premiums += weight * premium
    stats.premium_weights += weight


@jit(_nrt=False, fastmath=True)
def write_market_observation(
    out: np.ndarray,
    model: MarketModel,
    stats: DayStats,
    forecast: np.ndarray,
    episode: int,
    budget_left: float,
    cost: float,
    value: float,
) -> None:
    """Write to `out` the observation before `episode`, given `budget_left` and the day's `cost` and `value`."""
    correlation = model.level_correlation[max(stats.episode, 0)]
    is_known = stats.episode == episode
    auctions = stats.episode_auctions if is_known else model.traffic[episode]
    level = stats.level if is_known else _interpolate(forecast[episode], NORMAL_SCORES, model.level_quantiles)[0]
    later_auctions = persistent_auctions = later_sum = peak_sum = near_sum = 0.0
    for later in range(episode + 1, stats.end):
        later_auctions += model.traffic[later]
        persistent_auctions += model.traffic[later] * correlation[later] ** 2
        later_sum += model.traffic[later] * forecast[later]
        peak_sum += model.traffic[later] * max(forecast[later], 0.0)
    near_end = min(episode + 2 + int(NEAR_SHARE * len(forecast)), stats.end)
    for later in range(episode + 1, near_end):
        near_sum += forecast[later]

    auctions_left = auctions + later_auctions + EPSILON
    premium, premium_variance = (
        (stats.premium, stats.premium_variance) if is_known else _predict_premium(model, stats, episode)
    )
    next_cost, _ = predict_outcome(model, stats.log_scale0, level, predict_price_level(model, level, premium))
    budget_share = max(budget_left / stats.baseline_cost, 1e-3)
    prior_auctions = PRIOR_SHARE * stats.auctions
    traffic_ratio = (stats.observed_auctions + prior_auctions) / (stats.expected_auctions + prior_auctions)
    prior_cost = PRIOR_SHARE * stats.baseline_cost
    observation = MarketObservation(
        target_margin=2 * math.log(stats.target * stats.baseline_value / stats.baseline_cost),
        market_share=math.log(16 * stats.baseline_cost / stats.auctions) - model.mean_price_level,
        traffic_left=2 * auctions_left / stats.auctions - 1,
        next_share=3 * math.sqrt(auctions / auctions_left) - 1,
        traffic_surplus=3 * math.log(traffic_ratio),
        log_pace=math.log(budget_share * stats.auctions / auctions_left),
        budget_left=2 * budget_share - 1,
        next_spend=math.log(auctions * next_cost / stats.baseline_cost / budget_share + 1e-3) / 2 + 1.5,
        slack=4 * (stats.target * value - cost) / stats.baseline_cost,
        overrun=4 * math.log((cost + prior_cost) / (stats.target * value + prior_cost)),
        value=2 * value / stats.baseline_value - 1,
        level=2 * (level - model.mean_level),
        level_error=math.sqrt(max(1 - correlation[episode] ** 2 * (stats.episode >= 0), 0.0)),
        persistence=3 * math.sqrt((auctions + persistent_auctions) / auctions_left) - 1.5,
        near_level=near_sum / max(near_end - episode - 1, 1),
        later_level=2 * later_sum / (later_auctions + EPSILON),
        later_peaks=3 * peak_sum / (later_auctions + EPSILON),
        premium=5 * premium,
        premium_error=10 * math.sqrt(premium_variance) - 1,
        day_premium=5 * stats.weighted_premiums / stats.premium_weights,
    )
    for index in range(len(observation)):
        out[index] = min(max(observation[index], -OBSERVATION_LIMIT), OBSERVATION_LIMIT)
