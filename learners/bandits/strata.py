"""The two-way model of a report: log odds = ad effect + stratum effect, with overdispersion."""

from typing import NamedTuple

import numpy as np

from learners.bandits.posteriors import UNIFORM_PRIOR, Prior, build_prior, compute_pooled_log_odds, estimate_prior

FIT_ROUND_COUNT = 3  # each fits the effects, and then the dispersion and the prior
MAX_NEWTON_STEPS = 50
MAX_STEP_SIZE = 1.0  # in log odds
STEP_TOLERANCE = 1e-3  # in log odds. The error after such a step is about its square
MAX_DENSE_SIZE = 10**7  # of the matrix of ads by strata; a larger one is sparse
MIN_EIGENVALUE = 1e-12

# The prior odds against overdispersion are 1 + this / degrees of freedom. Few rows cannot rule it out, so even odds
# would cost a small binomial test up to half of its power.
BINOMIAL_DEGREES_OF_FREEDOM = 20
DISPERSION_GRID = np.geomspace(1, 1e6, 1000)
DECISION_Z_SCORE = 1.645  # the 95% quantile of the standard normal distribution


class Cells(NamedTuple):
    """A report's counts. Each array has one element for each pair of an ad and a stratum that has impressions."""

    ad: np.ndarray
    stratum: np.ndarray
    impressions: np.ndarray
    clicks: np.ndarray

    def select(self, index: np.ndarray) -> "Cells":
        """Return the cells at `index`, a mask or indices, with their strata renumbered from 0."""
        stratum = np.unique(self.stratum[index], return_inverse=True)[1]
        return Cells(self.ad[index], stratum, self.impressions[index], self.clicks[index])


class AdEffects(NamedTuple):
    """The fitted model of a group of comparable ads.

    Attributes:
        impressions: By ad, the effective impressions: as many on average traffic would be equally informative.
        clicks: By ad, the effective clicks in those impressions.
        loadings: A matrix of ads by factors. `loadings @ loadings.T` is the covariance that the uncertainty of the
            stratum effects adds to the ads' log odds.
        prior: The prior of every ad's rate on average traffic.
        dispersion: The factor on the binomial variance, at least 1.
    """

    impressions: np.ndarray
    clicks: np.ndarray
    loadings: np.ndarray
    prior: Prior
    dispersion: float


def find_groups(cells: Cells, ad_count: int) -> np.ndarray:
    """Return each ad's connected component in the graph of ads and strata, numbered by descending impressions.

    An ad without `cells` is in group 0.
    """
    stratum_nodes = ad_count + cells.stratum
    roots = np.arange(stratum_nodes.max() + 1)
    while ((ad_roots := roots[cells.ad]) != (stratum_roots := roots[stratum_nodes])).any():
        np.minimum.at(roots, np.maximum(ad_roots, stratum_roots), np.minimum(ad_roots, stratum_roots))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    impressions = np.bincount(ad_roots, cells.impressions, ad_count)
    groups = np.argsort(np.argsort(-impressions, kind="stable"))[roots[:ad_count]]
    return np.where(impressions[roots[:ad_count]] > 0, groups, 0)


def fit_ad_effects(cells: Cells, ad_count: int, fit_prior: bool) -> AdEffects:
    """Fit the model to the `cells` of one group of `ad_count` ads. Without `fit_prior`, the prior is uniform."""
    pooled_log_odds = compute_pooled_log_odds(cells.impressions, cells.clicks)
    # A stratum with one ad, or with one outcome, says nothing about the differences between ads.
    is_shared = np.bincount(cells.stratum) > 1
    has_both_outcomes = (np.bincount(cells.stratum, cells.clicks) > 0) & (
        np.bincount(cells.stratum, cells.impressions - cells.clicks) > 0
    )
    is_informative = is_shared & has_both_outcomes
    if len(is_shared) > 1 and is_informative.any():
        return _fit_two_way_model(cells.select(is_informative[cells.stratum]), ad_count, pooled_log_odds, fit_prior)

    if is_shared.any():
        cells = cells.select(is_shared[cells.stratum])
    impressions = np.bincount(cells.ad, cells.impressions, ad_count)
    clicks = np.bincount(cells.ad, cells.clicks, ad_count)
    prior = estimate_prior(impressions, clicks) if fit_prior else UNIFORM_PRIOR
    return AdEffects(impressions, clicks, np.zeros((ad_count, 0)), prior, dispersion=1.0)


def _fit_two_way_model(cells: Cells, ad_count: int, pooled_log_odds: float, fit_prior: bool) -> AdEffects:
    """Alternate between the posterior mode of the effects and the estimates of the dispersion and the prior."""
    from scipy.special import expit, logit

    ad_effects = np.full(ad_count, pooled_log_odds)
    stratum_rates = np.bincount(cells.stratum, cells.clicks) / np.bincount(cells.stratum, cells.impressions)
    stratum_effects = logit(stratum_rates) - pooled_log_odds
    degrees_of_freedom = len(cells.ad) - np.count_nonzero(np.bincount(cells.ad)) - len(stratum_effects) + 1
    prior = build_prior(pooled_log_odds) if fit_prior else UNIFORM_PRIOR
    dispersion = 1.0
    for round_index in range(FIT_ROUND_COUNT):
        loadings = _maximize_posterior(cells, ad_effects, stratum_effects, prior, dispersion)
        residuals, variances = _compute_residuals(cells, ad_effects, stratum_effects)
        ad_residuals = np.bincount(cells.ad, residuals, ad_count)
        ad_variances = np.bincount(cells.ad, variances, ad_count)
        if round_index == 0:  # An ad's total residual is due to the prior's shrinkage, so it is subtracted.
            excess = residuals - variances * ad_residuals[cells.ad] / ad_variances[cells.ad]
            dispersion = estimate_dispersion(float((excess**2 / variances).sum()), int(degrees_of_freedom))

        # Average traffic is that on which all ads together have the pooled rate.
        ad_rates = expit(ad_effects)
        impressions = ad_variances / (ad_rates * (1 - ad_rates))
        clicks = np.clip(impressions * ad_rates + ad_residuals, 0, impressions)
        shift = pooled_log_odds - compute_pooled_log_odds(impressions, clicks)
        ad_effects += shift
        stratum_effects -= shift

        # The effective counts have the same score and Fisher information as the ad's cells.
        ad_rates = expit(ad_effects)
        impressions = ad_variances / (ad_rates * (1 - ad_rates) * dispersion)
        clicks = np.clip(impressions * ad_rates + ad_residuals / dispersion, 0, impressions)
        if fit_prior and round_index < FIT_ROUND_COUNT - 1:
            prior = estimate_prior(impressions, clicks)
    return AdEffects(impressions, clicks, loadings, prior, dispersion)


def _compute_residuals(
    cells: Cells, ad_effects: np.ndarray, stratum_effects: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's observed minus expected clicks, and their binomial variance."""
    odds = np.exp(ad_effects[cells.ad] + stratum_effects[cells.stratum])
    expected_clicks = cells.impressions * odds / (1 + odds)
    return cells.clicks - expected_clicks, expected_clicks / (1 + odds)


def _maximize_posterior(
    cells: Cells, ad_effects: np.ndarray, stratum_effects: np.ndarray, prior: Prior, dispersion: float
) -> np.ndarray:
    """Update both effects in place to their posterior mode by Newton's method, and return the ads' loadings.

    The steps keep the information-weighted mean of `stratum_effects` constant, which identifies the model.
    """
    from scipy.special import expit

    ad_count = len(ad_effects)
    for _ in range(MAX_NEWTON_STEPS):
        residuals, variances = _compute_residuals(cells, ad_effects, stratum_effects)
        scores, weights = residuals / dispersion, variances / dispersion
        ad_rates = expit(ad_effects)
        prior_clicks = (prior.alpha + prior.beta) * ad_rates
        ad_precision = np.bincount(cells.ad, weights, ad_count) + prior_clicks * (1 - ad_rates)
        stratum_precision = np.bincount(cells.stratum, weights)
        loadings = _compute_loadings(cells, weights, ad_precision, stratum_precision)

        stratum_step = np.bincount(cells.stratum, scores) / stratum_precision - scores.sum() / weights.sum()
        gradient = np.bincount(cells.ad, scores - weights * stratum_step[cells.stratum], ad_count)
        gradient += prior.alpha - prior_clicks
        ad_step = gradient / ad_precision + loadings @ (gradient @ loadings)
        coupling = weights * ad_step[cells.ad]
        stratum_step -= np.bincount(cells.stratum, coupling) / stratum_precision - coupling.sum() / weights.sum()

        step_size = max(np.abs(ad_step).max(), np.abs(stratum_step).max())
        damping = MAX_STEP_SIZE / max(step_size, MAX_STEP_SIZE)
        ad_effects += damping * ad_step
        stratum_effects += damping * stratum_step
        if step_size < STEP_TOLERANCE:
            break
    return loadings


def _compute_loadings(
    cells: Cells, weights: np.ndarray, ad_precision: np.ndarray, stratum_precision: np.ndarray
) -> np.ndarray:
    """Return L such that the ad effects have the covariance diag(1 / `ad_precision`) + L Lᵀ.

    Both diagonal blocks of the Hessian are diagonal, and `weights` are its other elements. So only a Gram matrix of
    the ads or of the strata, whichever are fewer, is decomposed.
    """
    shape = (len(ad_precision), len(stratum_precision))
    values = weights / np.sqrt(ad_precision[cells.ad] * stratum_precision[cells.stratum])
    if shape[0] * shape[1] <= MAX_DENSE_SIZE:
        coupling = np.zeros(shape)
        coupling[cells.ad, cells.stratum] = values
    else:
        from scipy.sparse import csr_array

        coupling = csr_array((values, (cells.ad, cells.stratum)), shape)

    level = np.sqrt(stratum_precision / stratum_precision.sum())  # the constrained direction, which is projected out
    if shape[0] <= shape[1]:
        ad_level = coupling @ level
        eigenvalues, vectors = np.linalg.eigh(coupling @ coupling.T - np.outer(ad_level, ad_level))
        vectors *= np.sqrt(np.maximum(eigenvalues, 0))
    else:
        projection = np.eye(shape[1]) - np.outer(level, level)
        eigenvalues, vectors = np.linalg.eigh(projection @ (coupling.T @ coupling) @ projection)
        vectors = coupling @ (projection @ vectors)
    return vectors / np.sqrt(np.outer(ad_precision, np.maximum(1 - eigenvalues, MIN_EIGENVALUE)))


def estimate_dispersion(chi_square: float, degrees_of_freedom: int) -> float:
    """Return the factor on the binomial variance, given Pearson's `chi_square` with its `degrees_of_freedom`.

    The factor's prior is a point mass at 1 and a Pareto tail. The result gives a normal error the 95% quantile that it
    has over the factor's posterior, so it tends to `chi_square / degrees_of_freedom`, and allows for few rows.
    """
    from scipy.special import ndtr

    if degrees_of_freedom < 1:
        return 1.0
    prior = DISPERSION_GRID**-0.5
    prior[0] += prior.sum() * (1 + BINOMIAL_DEGREES_OF_FREEDOM / degrees_of_freedom)
    log_likelihood = -(degrees_of_freedom * np.log(DISPERSION_GRID) + chi_square / DISPERSION_GRID) / 2
    posterior = prior * np.exp(log_likelihood - log_likelihood.max())
    posterior /= posterior.sum()

    low, high = DISPERSION_GRID[[0, -1]]
    while high > 1.001 * low:  # bisection
        middle = np.sqrt(low * high)
        if posterior @ ndtr(DECISION_Z_SCORE * np.sqrt(middle / DISPERSION_GRID)) < ndtr(DECISION_Z_SCORE):
            low = middle
        else:
            high = middle
    return float(low)
