"""Beta posteriors of ads' rates: their fitted prior, each ad's probability of being best, and its expected loss."""

from typing import NamedTuple

import numpy as np

# The hyperprior: pseudo-ads around the pooled rate. They determine the prior where the ads are too few to do so.
PSEUDO_AD_COUNT = 4
PSEUDO_AD_VARIANCE = 0.25  # of the log odds
PRIOR_VARIANCE_BOUNDS = (0.01, 10.0)  # of the log odds. Rates may differ by 10%, however similar the counts are
PRIOR_SEARCH_TOLERANCE = 0.01  # in the mean log odds and the log variance

MAX_CELL_MASS = 1 / 256  # the probability mass of a grid cell; it bounds the integration error
INITIAL_GRID_SIZE = 64  # evenly spaced, so that the tails are covered too
MAX_BISECTIONS = 60  # the limit of float64 precision
TAIL_MASS = 1e-9  # the mass of each posterior's tails that the grid omits
MIN_POSITIVE = 1e-300  # replaces zero in a logarithm or a divisor

MAX_IGNORED_VARIANCE_RATIO = 0.02  # of shared to independent variance; it changes a probability by less than 0.005
MAX_CANDIDATE_Z_SCORE = 4.5  # an ad that is further below the leader is not sampled
SAMPLE_COUNT_BOUNDS = (4000, 20_000)  # per ad
TARGET_DRAW_COUNT = 500_000  # over all ads, which is also the size of a batch


class Prior(NamedTuple):
    """The beta distribution of an ad's click rate before its first impression."""

    alpha: float
    beta: float
    fitted: bool


UNIFORM_PRIOR = Prior(1.0, 1.0, fitted=False)


def compute_pooled_log_odds(impressions: np.ndarray, clicks: np.ndarray) -> float:
    """Return the log odds of all `clicks` in all `impressions`, smoothed so that they are finite."""
    return float(np.log((clicks.sum() + 0.5) / ((impressions - clicks).sum() + 0.5)))


def build_prior(log_odds: float, variance: float = PSEUDO_AD_VARIANCE) -> Prior:
    """Return the beta prior whose mean has `log_odds`, and whose log odds have approximately `variance`."""
    return Prior(float(1 + np.exp(log_odds)) / variance, float(1 + np.exp(-log_odds)) / variance, fitted=True)


def estimate_prior(impressions: np.ndarray, clicks: np.ndarray) -> Prior:
    """Return the prior that maximizes the marginal likelihood of the ads' counts and of the pseudo-ads' rates."""
    from scipy.special import betaln, digamma

    pooled_log_odds = compute_pooled_log_odds(impressions, clicks)
    default = build_prior(pooled_log_odds)
    if len(clicks) == 1 or not clicks.any() or (clicks == impressions).all():
        return default
    mean_logs = digamma(default[:2]) - digamma(default.alpha + default.beta)  # of a pseudo-ad's rate and complement

    # A pattern search, since importing scipy.optimize takes longer than a ranking.
    offsets = np.array([(row, column) for row in (0, -1, 1) for column in (0, -1, 1)])
    lower, upper = np.column_stack([pooled_log_odds + np.array([-10, 10]), np.log(PRIOR_VARIANCE_BOUNDS)])
    point = np.array([pooled_log_odds, np.log(PSEUDO_AD_VARIANCE)])
    step = 0.5
    while step > PRIOR_SEARCH_TOLERANCE:
        points = np.clip(point + step * offsets, lower, upper)
        parameters = (1 + np.exp(points[:, :1] * [1, -1])) / np.exp(points[:, 1:])
        alpha, beta = parameters.T
        log_likelihood = (
            betaln(alpha[:, None] + clicks, beta[:, None] + (impressions - clicks)).sum(axis=1)
            + PSEUDO_AD_COUNT * (parameters * mean_logs).sum(axis=1)
            - (len(clicks) + PSEUDO_AD_COUNT) * betaln(alpha, beta)
        )
        best_index = log_likelihood.argmax()
        point = points[best_index]
        if best_index == 0:
            step /= 2
    return build_prior(point[0], float(np.exp(point[1])))


def compare_correlated_posteriors(
    alpha: np.ndarray, beta: np.ndarray, loadings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each ad's probability of being best and its expected loss, by seeded Monte Carlo where that is needed.

    The ads' log odds are those of independent Beta(`alpha`, `beta`) rates, plus `loadings` @ z for a standard normal z.
    """
    from scipy.special import expit

    variance = 1 / alpha + 1 / beta
    log_odds = np.log(alpha / beta)
    top_index = log_odds.argmax()
    gap_variance = variance + variance[top_index] + ((loadings - loadings[top_index]) ** 2).sum(axis=1)
    (candidates,) = np.nonzero(log_odds[top_index] - log_odds < MAX_CANDIDATE_Z_SCORE * np.sqrt(gap_variance))
    is_correlated = (loadings**2).sum(axis=1) > MAX_IGNORED_VARIANCE_RATIO * variance
    if not is_correlated[candidates].any():
        return compare_posteriors(alpha, beta)

    factors = np.linalg.qr(loadings[candidates].T, mode="r")  # the same covariance, from at most one factor per ad
    batch_size = min(TARGET_DRAW_COUNT // len(candidates), SAMPLE_COUNT_BOUNDS[1])
    batch_count = -(-SAMPLE_COUNT_BOUNDS[0] // batch_size)

    rng = np.random.default_rng(0)
    probability = np.zeros(len(alpha))
    top_loss = 0.0
    for _ in range(batch_count):
        rates = rng.beta(alpha[candidates], beta[candidates], (batch_size, len(candidates)))
        with np.errstate(divide="ignore"):  # a rate of exactly 0 or 1
            samples = np.log(rates / (1 - rates)) + rng.standard_normal((batch_size, len(factors))) @ factors
        probability[candidates] += np.bincount(samples.argmax(axis=1), minlength=len(candidates))
        top_loss += np.mean(expit(samples.max(axis=1)) - expit(samples[:, candidates.searchsorted(top_index)]))
    mean = expit(log_odds)
    return probability / probability.sum(), top_loss / batch_count + mean[top_index] - mean


def compare_posteriors(alpha: np.ndarray, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each ad's probability of being best and its expected loss, for independent Beta(`alpha`, `beta`) rates.

    The maximum rate has the CDF M(x) = Π Fᵢ(x), which is integrated numerically on an adaptive grid. Within a cell,
    ad i is the maximum with a probability proportional to the increment of log Fᵢ.
    """
    from scipy.special import betainc, betaincinv

    # Ads with equal posteriors are computed once, and those that cannot be best are skipped.
    distinct, inverse, multiplicity = np.unique(
        np.column_stack([alpha, beta]), axis=0, return_inverse=True, return_counts=True
    )
    a, b = distinct.T
    low = betaincinv(a, b, TAIL_MASS).max()
    highs = betaincinv(a, b, 1 - TAIL_MASS)
    is_candidate = highs >= low
    grid, log_cdfs = _refine_grid(a[is_candidate], b[is_candidate], multiplicity[is_candidate], low, highs.max())

    log_best_cdf = log_cdfs @ multiplicity[is_candidate]
    best_cdf = np.exp(log_best_cdf)
    mass_per_increment = np.diff(best_cdf) / np.maximum(np.diff(log_best_cdf), MIN_POSITIVE)
    probability = np.zeros(len(distinct))
    probability[is_candidate] = np.maximum(mass_per_increment @ np.diff(log_cdfs, axis=0), MIN_POSITIVE)
    probability /= probability @ multiplicity

    # The loss of the ad with the highest mean is the area between its F and M. This form is precise for tiny losses.
    mean = a / (a + b)
    top_index = mean.argmax()
    gap = betainc(a[top_index], b[top_index], grid) - best_cdf
    area_on_grid = np.diff(grid) @ (gap[1:] + gap[:-1]) / 2
    area_below_grid = low * betainc(a[top_index], b[top_index], low) - mean[top_index] * betainc(
        a[top_index] + 1, b[top_index], low
    )
    loss = max(area_on_grid + area_below_grid, 0) + mean[top_index] - mean
    return probability[inverse.ravel()], loss[inverse.ravel()]


def _refine_grid(
    a: np.ndarray, b: np.ndarray, multiplicity: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid on [`low`, `high`] with at most `MAX_CELL_MASS` of M per cell, and log Fᵢ by point and ad."""
    from scipy.special import betainc

    def compute_log_cdfs(rates: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(betainc(a, b, rates[:, None]), MIN_POSITIVE))

    grid = np.linspace(low, high, INITIAL_GRID_SIZE)
    log_cdfs = compute_log_cdfs(grid)
    for _ in range(MAX_BISECTIONS):
        cell_masses = np.diff(np.exp(log_cdfs @ multiplicity))
        (coarse_cells,) = np.nonzero(cell_masses > MAX_CELL_MASS)
        if not len(coarse_cells):
            break
        midpoints = (grid[coarse_cells] + grid[coarse_cells + 1]) / 2
        grid = np.insert(grid, coarse_cells + 1, midpoints)
        log_cdfs = np.insert(log_cdfs, coarse_cells + 1, compute_log_cdfs(midpoints), axis=0)
    return grid, log_cdfs
