"""95% intervals, for a mean over runs and for a click rate. SciPy is slow to load, so it is imported where used."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

# The quantiles at which a 95% interval ends.
LOWER_QUANTILE = 0.025
UPPER_QUANTILE = 0.975
Z_CRITICAL = 1.959963984540054  # the standard normal's quantile at UPPER
NEGLIGIBLE_SKEW = 1e-6  # Hall's correction divides by the skew, and near zero it would give only rounding error
MIN_SIGN_FLIP_COUNT = 6  # n values of one sign have a two-sided p-value of 2 / 2**n, which is below 5% from here on
MAX_EXACT_COUNT = 12  # up to this many values all subsets are enumerated; above it, as many subsets are sampled


def compute_t_critical(degrees_of_freedom: float) -> float:
    """Return the half-width of Student's 95% interval with `degrees_of_freedom`, in standard errors."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, UPPER_QUANTILE))


def compute_mean_interval(values: np.ndarray, lowest: float = -math.inf) -> list[float] | None:
    """Return Student's 95% interval for the mean of independent runs, corrected for skew by Hall's transformation.

    Args:
        values: One measurement per run.
        lowest: The minimum possible value, at which the interval is clipped.

    Returns:
        The lower and the upper bound, or None for a single run.
    """
    count = len(values)
    if count < 2:
        return None
    mean = float(values.mean())
    standard_deviation = float(values.std(ddof=1))
    skew = float(np.mean(((values - mean) / standard_deviation) ** 3)) if standard_deviation else 0.0

    # The upper and the lower bound of (sample mean - true mean), in standard deviations.
    errors = np.array([1, -1]) * compute_t_critical(count - 1) / math.sqrt(count)
    if abs(skew) > NEGLIGIBLE_SKEW:
        errors = 3 / skew * (np.cbrt(1 + skew * (errors - skew / (6 * count))) - 1)
    return np.maximum(mean - standard_deviation * errors, lowest).tolist()


def compute_sign_flip_interval(values: np.ndarray) -> list[float]:
    """Return the centres of `values` that a two-sided sign-flip test does not reject at the 5% level.

    The p-value changes only at the means of subsets of `values`, so the bounds are order statistics of those means
    (Hartigan 1969). Below `MIN_SIGN_FLIP_COUNT` values the test rejects nothing, and their range is returned.
    """
    values = np.sort(values)  # so that sampled subsets do not depend on the input order
    subset_means = np.sort(_build_subset_weights(len(values)) @ values)
    rank = max(int(LOWER_QUANTILE * (len(subset_means) + 1)), 1)
    return np.clip(subset_means[[rank - 1, -rank]], values[0], values[-1]).tolist()  # clips rounding error only


@lru_cache(maxsize=1)
def _build_subset_weights(count: int) -> np.ndarray:
    """Return the weights that average each non-empty subset of `count` values: shape (subsets, `count`)."""
    if count <= MAX_EXACT_COUNT:
        masks = np.arange(1, 2**count)[:, None] >> np.arange(count) & 1
    else:
        masks = np.random.default_rng(0).integers(2, size=(2**MAX_EXACT_COUNT - 1, count), dtype=np.int8)
        masks = masks[masks.any(axis=1)]
    return masks / masks.sum(axis=1, keepdims=True)


def compute_jeffreys_intervals(clicks: np.ndarray, impressions: np.ndarray) -> list[list[float]]:
    """Return the bounds of a 95% credible interval for each rate `clicks / impressions`.

    The Jeffreys prior, Beta(1/2, 1/2), biases a rate near 0.1% less than the uniform prior does.
    """
    from scipy.special import betaincinv

    non_clicks = impressions - clicks
    low = betaincinv(clicks + 0.5, non_clicks + 0.5, LOWER_QUANTILE)
    high = betaincinv(clicks + 0.5, non_clicks + 0.5, UPPER_QUANTILE)
    # An interval must contain the observed rate, even if that is 0 or 1.
    low[clicks == 0] = 0
    high[non_clicks == 0] = 1
    return np.column_stack([low, high]).tolist()


def estimate_weighted_ctr(click: np.ndarray, weights: np.ndarray, design_effect: float = 1.0) -> dict[str, Any]:
    """Estimate the rate of `click` with importance `weights`. `design_effect` multiplies the variance.

    Returns:
        "ctr", which is None if all weights are 0; the effective sample size "rows"; and the Wilson "interval".
    """
    if not weights.any():
        return {"ctr": None, "interval": [0.0, 1.0], "rows": 0.0}
    normalized_weights = weights / weights.sum()
    rate = min(float(normalized_weights @ click), 1.0)  # Rounding can take the sum above 1.

    effective_size = 1 / float(normalized_weights @ normalized_weights)  # Kish's effective sample size
    if 0 < rate < 1:
        # If clicks concentrate on rows with large weights, the variance exceeds Kish's estimate.
        variance = float(normalized_weights**2 @ (click - rate) ** 2)
        effective_size = min(effective_size, rate * (1 - rate) / variance)
    effective_size /= design_effect
    return {"ctr": rate, "interval": _compute_wilson_interval(rate, effective_size), "rows": effective_size}


def _compute_wilson_interval(rate: float, effective_size: float) -> list[float]:
    centre = rate + Z_CRITICAL**2 / (2 * effective_size)
    half_width = Z_CRITICAL * math.sqrt(rate * (1 - rate) / effective_size + Z_CRITICAL**2 / (4 * effective_size**2))
    scale = 1 + Z_CRITICAL**2 / effective_size
    low = (centre - half_width) / scale
    high = (centre + half_width) / scale
    return [max(low, 0), high]
