"""A statistical model of a market with a soft target, fitted to training days.

A training day is one advertiser's warm-up day in a competition, or one period of a single advertiser's log. A level is
the log mean pCTR or price of an episode, and a log scale is −log λ. The model has three parts:

- The pCTR levels of a day are a Gaussian process on their normal scores: autoregressive, and restarted at each episode
  where most days' levels jump.
- The price level is linear in the pCTR level, plus a premium that is another such process.
- An episode's cost and value follow one response curve, at the position log scale + pCTR level − price level.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula, invert_formula
from rtbcore.pacing.soft_target import compute_baseline_curve
from rtbcore.prices.shading import Shading

CURVE_STEP = 1 / 32  # between the positions of the response curve
CURVE_OFFSETS = CURVE_STEP * np.arange(-256, 257)  # about the position that wins a quarter of the value
NORMAL_SCORES = np.linspace(-4, 4, 33)  # at which the quantiles of the pCTR levels are stored
NORMAL_PRIOR_DAYS = 8  # the weight of a normal distribution in those quantiles, so that few days still have tails
MIN_LEVEL_SIGMA = 0.01
# With several slots, a bid pays for the best one that it wins, and a training row has the price of the last one. This
# is the relative extra cost per share of the value won.
SLOT_PREMIUM = 0.25
MEAN_DAY_SAMPLES = 32  # equally likely pCTR levels that make up a mean day

# A jump is an episode whose median change of normal score exceeds both limits. Independent scores change by 0.95.
MIN_JUMP = 0.4
MIN_JUMP_RATIO = 3  # to the lower quartile over the episodes
MAX_ORDER = 16  # of the autoregression
ORDER_PRIOR = 10  # pairs of episodes per lag, with no partial autocorrelation, that are added to the estimate
MIN_DAY_CORRELATION = 0.04  # between any two episodes of a day
MAX_DAY_CORRELATION = 0.9
JITTER = 1e-4  # added to the diagonal of a correlation matrix, so that it is positive definite

# Rivals bid differently from the training days: the standard deviations of the log price that this adds.
DAY_PRICE_SIGMA = 0.12  # for a whole day
PRICE_WALK_SIGMA = 0.14  # of a random walk, at the end of the day


class MarketModel(NamedTuple):
    """The fitted model. Matrices have a row and a column for each episode of a day, and costs are in ticks."""

    traffic: np.ndarray  # the expected auctions in each episode
    level_quantiles: np.ndarray  # the pCTR levels at NORMAL_SCORES
    level_correlation: np.ndarray  # of their normal scores
    level_factor: np.ndarray  # its Cholesky factor, transposed: a row is the effect of one episode's innovation
    mean_level: float
    mean_price_level: float
    price_slope: float  # of the price level on the pCTR level
    cost_exponent: float  # the elasticity of a price to its threshold: the valuation at which it is outbid
    premium_correlation: np.ndarray
    premium_variance: float
    # The response curve, per auction.
    positions: np.ndarray
    cost: np.ndarray  # at a price level of 0
    value: np.ndarray  # at a pCTR level of 0
    # The same for a fixed λ, averaged over the levels of a day.
    day_log_scales: np.ndarray
    day_cost: np.ndarray
    day_value: np.ndarray


def fit_market_model(task: Task, bids: Formula | Shading) -> MarketModel:
    """Fit the model to the peers of `task`, or else to its own training days. `bids` is how λ becomes a bid."""
    assert task.traffic is not None  # A soft target implies daily flights.
    curve, baseline, own_levels = compute_baseline_curve(task, bids)
    if task.peers is None:
        has_rows = np.diff(task.protocol.compute_edges(task.log)) > 0
        levels, price_levels = np.full((2, *has_rows.shape), np.nan)
        levels[has_rows], price_levels[has_rows] = own_levels
    else:
        levels, price_levels = task.peers

    mean_level = float(np.nanmean(levels))
    mean_price_level = float(np.nanmean(price_levels))
    cost_exponent = _compute_cost_exponent(bids, math.exp(mean_price_level))
    price_deviations = (price_levels - mean_price_level) / cost_exponent
    level_sigma = max(float(np.nanstd(levels)), MIN_LEVEL_SIGMA)
    quantiles = _compute_quantiles(levels, mean_level, level_sigma)
    scores = np.interp(levels, quantiles, NORMAL_SCORES)
    is_jump = find_jumps(scores)
    level_correlation = fit_correlation(scores, is_jump)
    price_slope = float(np.nanmean((levels - mean_level) * price_deviations)) / level_sigma**2
    premiums = price_deviations - price_slope * (levels - mean_level)

    curve_positions = baseline.pctr - baseline.price - np.log(curve.lam)
    positions = np.interp(curve.value[-1] / 4, curve.value, curve_positions) + CURVE_OFFSETS
    cost = np.interp(positions, curve_positions, curve.cost) / math.exp(baseline.price)
    value = np.interp(positions, curve_positions, curve.value) / math.exp(baseline.pctr)

    if task.slots > 1 and not task.rules.first_price:
        cost *= 1 + SLOT_PREMIUM * value

    sample_scores = [NormalDist().inv_cdf((index + 0.5) / MEAN_DAY_SAMPLES) for index in range(MEAN_DAY_SAMPLES)]
    sample_levels = np.interp(sample_scores, NORMAL_SCORES, quantiles)[:, None]
    sample_deviations = price_slope * (sample_levels - mean_level)
    sample_prices = np.exp(mean_price_level + cost_exponent * sample_deviations)
    day_log_scales = positions - mean_level + mean_price_level
    sample_positions = day_log_scales + sample_levels - mean_price_level - sample_deviations
    return MarketModel(
        traffic=task.traffic + 1e-6,  # an episode may have had no training row
        level_quantiles=quantiles,
        level_correlation=level_correlation,
        level_factor=np.linalg.cholesky(level_correlation).T.copy(),
        mean_level=mean_level,
        mean_price_level=mean_price_level,
        price_slope=price_slope,
        cost_exponent=cost_exponent,
        premium_correlation=fit_correlation(premiums, is_jump),
        premium_variance=float(np.nanvar(premiums)),
        positions=positions,
        cost=cost,
        value=value,
        day_log_scales=day_log_scales,
        day_cost=(sample_prices * np.interp(sample_positions, positions, cost)).mean(axis=0),
        day_value=(np.exp(sample_levels) * np.interp(sample_positions, positions, value)).mean(axis=0),
    )


def _compute_cost_exponent(bids: Formula | Shading, price: float) -> float:
    """Return d log bid / d log valuation of `bids`, where the bid is `price` ticks. Shading counts as linear."""
    if isinstance(bids, Shading):
        return 1.0
    terms = np.array(invert_formula(bids)) * price ** np.arange(3)
    return float(terms.sum() / (terms @ np.arange(1, 4)))


def _compute_quantiles(levels: np.ndarray, mean: float, sigma: float) -> np.ndarray:
    """Return the quantiles of `levels` at NORMAL_SCORES, shrunk to those of a normal with `mean` and `sigma`."""
    empirical = np.nanquantile(levels, [NormalDist().cdf(score) for score in NORMAL_SCORES])
    return np.average([empirical, mean + sigma * NORMAL_SCORES], axis=0, weights=[len(levels), NORMAL_PRIOR_DAYS])


def find_jumps(scores: np.ndarray) -> np.ndarray:
    """Return for each episode whether it starts a new segment. `scores` has a row per day, and NaN where unknown."""
    changes = np.ma.median(np.ma.masked_invalid(np.abs(np.diff(scores))), axis=0)
    baseline = np.quantile(changes.compressed(), 0.25) if changes.count() else 0
    return np.append(True, changes.filled(0) > max(MIN_JUMP, MIN_JUMP_RATIO * baseline))


def fit_correlation(series: np.ndarray, is_jump: np.ndarray) -> np.ndarray:
    """Return the correlation between the episodes of `series`, which has a row per day, mean 0, and NaN where unknown.

    Within a segment it is that of an autoregression, fitted by Burg's method. Across `is_jump` it is one constant.
    """
    episodes = np.arange(len(is_jump))
    forward = backward = series  # the prediction errors of the current order
    autocorrelation = np.ones(len(episodes))
    coefficients = np.empty(0)
    error_variance = 1.0
    for lag in episodes[1:]:
        reflection = 0.0
        if lag <= MAX_ORDER:
            backward = np.where(is_jump, np.nan, np.roll(backward, 1, axis=1))
            pair_count = np.isfinite(forward * backward).sum()
            reflection = 2 * np.nansum(forward * backward) / (np.nansum(forward**2 + backward**2) + 1e-30)
            reflection *= (pair_count + 1e-30) / (pair_count + 1e-3 + ORDER_PRIOR * (lag - 1))
            forward, backward = forward - reflection * backward, backward - reflection * forward
        # The Levinson-Durbin recursion.
        autocorrelation[lag] = reflection * error_variance + coefficients @ autocorrelation[lag - 1 : 0 : -1]
        coefficients = np.append(coefficients - reflection * coefficients[::-1], reflection)
        error_variance *= 1 - reflection**2

    segments = is_jump.cumsum()
    is_same_segment = segments[:, None] == segments
    known = np.nan_to_num(series)
    is_known = np.isfinite(series).astype(float)
    covariance = (known.T @ known)[~is_same_segment].sum() / max((is_known.T @ is_known)[~is_same_segment].sum(), 1)
    day_correlation = np.clip(covariance / (np.nanmean(series**2) + 1e-30), MIN_DAY_CORRELATION, MAX_DAY_CORRELATION)
    within_segments = is_same_segment * autocorrelation[np.abs(episodes[:, None] - episodes)]
    return day_correlation + (1 - day_correlation) * within_segments + JITTER * np.eye(len(episodes))
