"""Means with 95% confidence intervals: over seeds, over campaigns, and for the sampling error of clicks.

Within a fixed log, expected clicks depend only on the seed. Observed clicks also have sampling error, which is
correlated between two agents wherever they win the same auctions.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rtbcore.intervals import MIN_SIGN_FLIP_COUNT, compute_mean_interval, compute_sign_flip_interval, compute_t_critical

MAX_DEGREES_OF_FREEDOM = 1e6  # at this many degrees of freedom, Student's distribution is effectively normal
SEED_EFFECT_LEVEL = 0.05  # the significance level of the F-test for a seed effect
TOLERANCE = 1e-9  # absolute differences up to this count as zero
ZERO_COUNT_UPPER_BOUND = 3.69  # −ln 0.025: the upper 95% bound of a Poisson mean, given a count of 0


class Estimate(NamedTuple):
    """A mean and the half-width of its 95% confidence interval."""

    mean: float
    margin: float

    def get_interval(self) -> list[float]:
        """Return the lower and upper bounds."""
        return [self.mean - self.margin, self.mean + self.margin]

    def classify(self) -> str:
        """Classify this difference with `classify_difference`."""
        return classify_difference(self.get_interval())


def classify_difference(interval: list[float] | None) -> str:
    """Classify a difference as "better" or "worse", or "unclear" if `interval` contains zero or is None."""
    if interval is None:
        return "unclear"
    low, high = interval
    if low > TOLERANCE:
        return "better"
    return "worse" if high < -TOLERANCE else "unclear"


def estimate_seed_mean(values: np.ndarray, shared_variance: float = 0.0) -> Estimate:
    """Estimate the mean of `values`, one per seed.

    Args:
        shared_variance: The variance of any error common to all seeds, which more seeds would not reduce.
    """
    seed_count = len(values)
    seed_variance = 0.0
    if np.ptp(values):  # equal values must give exactly zero, without rounding error
        seed_variance = float(values.var(ddof=1)) / seed_count
    variance = seed_variance + shared_variance
    # Welch-Satterthwaite equation: only the seed variance is estimated from a small sample.
    degrees_of_freedom = variance**2 / seed_variance**2 * (seed_count - 1) if seed_variance else math.inf
    return Estimate(
        float(values.mean()), compute_t_critical(min(degrees_of_freedom, MAX_DEGREES_OF_FREEDOM)) * math.sqrt(variance)
    )


def estimate_clicks(weights: np.ndarray) -> Estimate:
    """Estimate a weighted click count. Clicks are rare and independent, so its variance is Σ weight².

    Args:
        weights: Of each click under each seed: shape (seeds, clicks).
    """
    seed_count = len(weights)
    click_variance = (weights.mean(axis=0) ** 2).sum()
    if seed_count > 1:  # the between-seed component is already in the seed variance
        click_variance -= weights.var(axis=0, ddof=1).sum() / seed_count
    return estimate_seed_mean(weights.sum(axis=1), max(float(click_variance), 0))


def compute_clicks_interval(clicks: Estimate, campaign_count: int) -> list[float]:
    """Return the interval of `clicks`, a mean over `campaign_count` campaigns from `estimate_clicks`.

    The interval is symmetric on the square-root scale, which stabilizes the variance of a Poisson count.
    """
    root = math.sqrt(clicks.mean)
    root_margin = clicks.margin / (2 * root) if root else math.sqrt(ZERO_COUNT_UPPER_BOUND / campaign_count)
    return [max(root - root_margin, 0) ** 2, (root + root_margin) ** 2]


def classify_regret(regret: np.ndarray, rival_regrets: Iterable[np.ndarray]) -> str:
    """Return "wins" if an agent beats all rivals, "loses" if one beats it, or "can't tell", by paired intervals.

    Args:
        regret: The agent's regret in each of at least two runs.
        rival_regrets: Each rival's regret in the same runs.
    """
    lower_bounds, upper_bounds = np.array([compute_mean_interval(rival - regret) for rival in rival_regrets]).T
    if (lower_bounds > 0).all():
        return "wins"
    return "loses" if (upper_bounds < 0).any() else "can't tell"


def compute_campaign_interval(values: np.ndarray) -> list[float]:
    """Return the interval of the mean of `values`, of shape (seeds, campaigns). Each campaign counts once.

    From `MIN_SIGN_FLIP_COUNT` campaigns on, it is a 95% interval for the population of campaigns, within the range of
    `values`. With fewer it applies to these campaigns only, and spans their means and the 95% interval over the seeds.
    """
    bounds = compute_sign_flip_interval(values.mean(axis=0))
    seed_bounds = estimate_seed_mean(values.mean(axis=1)).get_interval()
    if values.shape[1] < MIN_SIGN_FLIP_COUNT:
        bounds += seed_bounds
    elif _has_seed_effect(values):  # it shifts all campaigns together, so their spread does not show it
        bounds += np.clip(seed_bounds, values.min(), values.max()).tolist()
    return [min(bounds), max(bounds)]


def _has_seed_effect(values: np.ndarray) -> bool:
    """Return whether a two-way ANOVA of `values`, of shape (seeds, campaigns), finds a main effect of the seed."""
    from scipy.special import fdtri

    seed_count, campaign_count = values.shape
    if seed_count == 1:
        return False
    deviations = values - values.mean(axis=0)
    seed_effects = deviations.mean(axis=1, keepdims=True)
    f_critical = fdtri(seed_count - 1, (seed_count - 1) * (campaign_count - 1), 1 - SEED_EFFECT_LEVEL)
    return bool(np.mean(seed_effects**2) * (campaign_count - 1) > f_critical * np.var(deviations - seed_effects))
