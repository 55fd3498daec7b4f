"""The compiled selection and update rules of the ad agents.

Single steps from Python and compiled runs both call `select` and `update`. These take bare arrays, because passing a
named tuple to Numba takes longer than a step. The constants below are indices into those arrays. They are part of the
saved state, so changing them requires a new `STATE_VERSION`.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.stats.random_streams import sample_beta, sample_uniform
from rtbcore.utils.jit import jit

# Selection rules.
THOMPSON = 0
THESIS = 1
UCB = 2
EPSILON_GREEDY = 3
SOFTMAX = 4
RANDOM = 5

# Indices into `settings`. These are constant, given the agent's name and parameters:
RULE = 0
EXPLORATION = 1  # UCB's c, epsilon-greedy's ε, or softmax's power
HORIZON = 2  # the total number of impressions, or 0 if unknown
DECAY = 3  # the discount factor of the counts, per update
FITS_PRIOR = 4
# These change during a run:
ALPHA = 5  # the beta prior's pseudo-count of clicks
BETA = 6  # its pseudo-count of non-clicks
SELECTIONS = 7
UPDATES = 8
SETTINGS_SIZE = 9

# The rows of `counts`, which has a column for each ad.
SHOWN = 0
TRIALS = 1  # impressions whose outcome is known
CLICKS = 2
SCRATCH = 3  # softmax's cumulative weights, so that a step allocates nothing
COUNTS_ROW_COUNT = 4

UNTRIED_SCORE = 1e15  # above any real score, but small enough that subtracting 1 is exact
MIN_DIVISOR = 1e-300  # the lower bound of a divisor
MIN_DISCOUNTED_COUNT = 1e-12  # smaller counts are flushed to zero, since denormal arithmetic is very slow
REFIT_INTERVAL = 64  # in updates. A refit iterates over all ads, and one outcome barely changes it
# Bounds on a fitted prior's strength, in clicks. The estimate is noisy, and too strong a prior stops exploration.
MIN_PRIOR_CLICKS = 1.0
MAX_PRIOR_CLICKS = 4.0
DOMINANCE_Z_SCORE = 2.0  # from here, Thompson sampling may give one ad all impressions of a period


class AgentArrays(NamedTuple):
    """The state of an agent, as passed to a compiled run."""

    settings: np.ndarray
    counts: np.ndarray
    rng: np.ndarray  # a stream of `rtbcore.stats.random_streams`


@jit(_nrt=False, forceinline=True)
def select(settings: np.ndarray, counts: np.ndarray, rng: np.ndarray) -> int:
    """Return the index of the ad that the rule in `settings` selects, and count it as shown in `counts`."""
    is_thompson = int(settings[RULE]) == THOMPSON
    ad = _select_by_thompson(settings, counts, rng) if is_thompson else _select_by_other_rule(settings, counts, rng)
    record_selection(settings, counts, ad)
    return ad


@jit(_nrt=False, forceinline=True)
def update(settings: np.ndarray, counts: np.ndarray, ad: int, click: bool) -> None:
    """Record the outcome `click` of one impression of `ad`."""
    if settings[DECAY] < 1:
        _discount_counts(counts, settings[DECAY])
    counts[TRIALS, ad] += 1
    counts[CLICKS, ad] += click
    settings[UPDATES] += 1
    if settings[FITS_PRIOR] and int(settings[UPDATES]) % REFIT_INTERVAL == 0:
        _fit_prior(settings, counts)


@jit(_nrt=False, forceinline=True)
def select_or_reject(settings: np.ndarray, counts: np.ndarray, rng: np.ndarray, ad: int, first_ad: int) -> int:
    """Return `ad` with the probability that `select` does, and otherwise another ad. Count none as shown.

    Thompson sampling stops at the first sample that exceeds that of `ad`, and starts at `first_ad`, a likely winner.
    """
    if int(settings[RULE]) != THOMPSON:
        return _select_by_other_rule(settings, counts, rng)
    ad_count = counts.shape[1]
    sample = _sample_posterior(settings, counts, ad, rng)
    for other in range(first_ad, first_ad + ad_count):
        other -= ad_count * (other >= ad_count)
        if other != ad:
            other_sample = _sample_posterior(settings, counts, other, rng)
            if other_sample > sample or (other_sample == sample and other < ad):
                return other
    return ad


@jit(_nrt=False, forceinline=True)
def record_selection(settings: np.ndarray, counts: np.ndarray, ad: int) -> None:
    """Count `ad` as shown."""
    counts[SHOWN, ad] += 1
    settings[SELECTIONS] += 1


def update_totals(
    settings: np.ndarray, counts: np.ndarray, impressions: np.ndarray, clicks: np.ndarray, adjust: bool = True
) -> None:
    """Record a period's `impressions` and `clicks` by ad, as if the outcomes had arrived evenly interleaved.

    With `adjust`, the period's effect on the odds of all ads is removed first. A period with a single ad cannot
    separate that effect from the ad's own, so it is summed; unless the ad is dominant, which explains why it was alone.
    """
    odds_ratio = 1.0
    if adjust and (np.count_nonzero(impressions) > 1 or _is_dominant(settings, counts, int(impressions.argmax()))):
        odds_ratio = _estimate_odds_ratio(counts, impressions, clicks)
    outcome_count = impressions.sum()
    decay = settings[DECAY]
    weight = 1.0  # the mean discount of these outcomes after the last one
    if decay < 1 and outcome_count:
        _discount_counts(counts, decay**outcome_count)
        weight = -math.expm1(outcome_count * math.log(decay)) / (outcome_count * (1 - decay))
    if odds_ratio != 1:
        # Put both periods' non-clicks on one scale, which preserves their sum over the ads.
        earlier, latest = np.maximum(counts[TRIALS] - counts[CLICKS], 0), weight * (impressions - clicks)
        adjusted = earlier + odds_ratio * latest
        counts[TRIALS] += adjusted * ((earlier + latest).sum() / max(adjusted.sum(), MIN_DIVISOR)) - earlier - latest
    counts[TRIALS] += weight * impressions
    counts[CLICKS] += weight * clicks
    np.maximum(counts[TRIALS], counts[CLICKS], out=counts[TRIALS])  # against rounding errors
    counts[SHOWN] = np.maximum(counts[SHOWN], np.ceil(counts[TRIALS]))  # Another policy may have selected the ads.
    settings[UPDATES] += outcome_count
    if settings[FITS_PRIOR] and outcome_count:
        _fit_prior(settings, counts)


def _is_dominant(settings: np.ndarray, counts: np.ndarray, ad: int) -> bool:
    """Return whether the posterior mean of `ad` exceeds every other by `DOMINANCE_Z_SCORE` standard deviations."""
    sizes = settings[ALPHA] + settings[BETA] + counts[TRIALS]
    means = (settings[ALPHA] + counts[CLICKS]) / sizes
    variances = means * (1 - means) / sizes
    is_exceeded = means[ad] - means > DOMINANCE_Z_SCORE * np.sqrt(variances[ad] + variances)
    return bool(np.delete(is_exceeded, ad).all())


def _estimate_odds_ratio(counts: np.ndarray, impressions: np.ndarray, clicks: np.ndarray) -> float:
    """Return the Mantel-Haenszel odds ratio of a period to the earlier `counts`, within ads and smoothed towards 1."""
    sizes = np.maximum(counts[TRIALS] + impressions, 1)
    numerator = (clicks * (counts[TRIALS] - counts[CLICKS]) / sizes).sum()
    denominator = (counts[CLICKS] * (impressions - clicks) / sizes).sum()
    return float((numerator + 0.5) / (denominator + 0.5))


@jit(_nrt=False, forceinline=True)
def _compute_observed_ctr(counts: np.ndarray, ad: int) -> float:
    return counts[CLICKS, ad] / max(counts[TRIALS, ad], 1.0)


@jit(_nrt=False, forceinline=True)
def _sample_posterior(settings: np.ndarray, counts: np.ndarray, ad: int, rng: np.ndarray) -> float:
    """Sample the click rate of `ad` from its beta posterior."""
    clicks = counts[CLICKS, ad]
    non_clicks = max(counts[TRIALS, ad] - clicks, 0.0)
    return sample_beta(rng, settings[ALPHA] + clicks, settings[BETA] + non_clicks)


@jit(_nrt=False, forceinline=True)
def _select_by_thompson(settings: np.ndarray, counts: np.ndarray, rng: np.ndarray) -> int:
    """Select by Thompson sampling: return the ad with the highest posterior sample."""
    best_ad = 0
    best_sample = -1.0
    for ad in range(counts.shape[1]):
        sample = _sample_posterior(settings, counts, ad, rng)
        if sample > best_sample:
            best_ad = ad
            best_sample = sample
    return best_ad


@jit(_nrt=False, forceinline=True)
def _select_by_other_rule(settings: np.ndarray, counts: np.ndarray, rng: np.ndarray) -> int:
    """Return the ad that the rule in `settings` selects, which is not Thompson sampling."""
    rule = int(settings[RULE])
    ad_count = counts.shape[1]
    if rule == RANDOM or (rule == EPSILON_GREEDY and sample_uniform(rng) < settings[EXPLORATION]):
        return min(int(sample_uniform(rng) * ad_count), ad_count - 1)
    if rule == SOFTMAX:
        return _select_by_softmax(settings, counts, rng)
    return _select_by_score(settings, counts, rng)


@jit(_nrt=False)
def _select_by_score(settings: np.ndarray, counts: np.ndarray, rng: np.ndarray) -> int:
    """Return the ad with the highest observed CTR plus bonus: UCB's, the thesis's posterior sample, or 0 if greedy."""
    rule = int(settings[RULE])
    log_updates = math.log(max(settings[UPDATES], 1.0))
    best_ad = 0
    best_score = -math.inf
    tie_count = 0
    for ad in range(counts.shape[1]):
        score = _compute_observed_ctr(counts, ad)
        if rule != EPSILON_GREEDY and counts[TRIALS, ad] == 0:
            # Untried ads have priority, in round-robin order while their outcomes are pending.
            score = UNTRIED_SCORE - counts[SHOWN, ad]
        elif rule == UCB:
            score += settings[EXPLORATION] * math.sqrt(log_updates / counts[TRIALS, ad])
        elif rule == THESIS:
            score += _sample_posterior(settings, counts, ad, rng)

        if score > best_score:
            best_ad = ad
            best_score = score
            tie_count = 1
        elif score == best_score:
            # Reservoir sampling breaks ties uniformly: the nth tied ad wins with probability 1/n.
            tie_count += 1
            if sample_uniform(rng) * tie_count < 1:
                best_ad = ad
    return best_ad


@jit(_nrt=False)
def _select_by_softmax(settings: np.ndarray, counts: np.ndarray, rng: np.ndarray) -> int:
    """Sample an ad with probability proportional to exp(CTR / temperature), annealed over the horizon."""
    ad_count = counts.shape[1]
    remaining_fraction = max(1 - settings[SELECTIONS] / settings[HORIZON], 1 / settings[HORIZON])
    temperature = max(remaining_fraction ** settings[EXPLORATION], MIN_DIVISOR)

    best_ctr = 0.0  # subtracted from each CTR, so that exp cannot overflow
    for ad in range(ad_count):
        best_ctr = max(best_ctr, _compute_observed_ctr(counts, ad))
    total_weight = 0.0
    for ad in range(ad_count):
        total_weight += math.exp((_compute_observed_ctr(counts, ad) - best_ctr) / temperature)
        counts[SCRATCH, ad] = total_weight

    threshold = sample_uniform(rng) * total_weight
    ad = 0
    while ad < ad_count - 1 and counts[SCRATCH, ad] <= threshold:
        ad += 1
    return ad


@jit(_nrt=False, forceinline=True)
def _discount_counts(counts: np.ndarray, decay: float) -> None:
    """Multiply the trials and clicks in `counts` by `decay`, so that the agent tracks drifting rates."""
    for ad in range(counts.shape[1]):
        factor = decay if counts[TRIALS, ad] > MIN_DISCOUNTED_COUNT else 0.0
        counts[TRIALS, ad] *= factor
        counts[CLICKS, ad] *= factor if counts[CLICKS, ad] > MIN_DISCOUNTED_COUNT else 0.0


@jit(_nrt=False)
def _fit_prior(settings: np.ndarray, counts: np.ndarray) -> None:
    """Fit the prior in `settings` to `counts` by empirical Bayes (method of moments), centred on the pooled CTR."""
    ad_count = counts.shape[1]
    trials = 0.0
    clicks = 0.0
    for ad in range(ad_count):
        trials += counts[TRIALS, ad]
        clicks += counts[CLICKS, ad]
    pooled_ctr = (clicks + 1) / (trials + 2)  # Laplace smoothing keeps it strictly between 0 and 1.

    excess_variance = 0.0  # the variance of the ads' clicks beyond the binomial sampling variance
    expected_squared = 0.0
    for ad in range(ad_count):
        expected = counts[TRIALS, ad] * pooled_ctr
        sampling_variance = expected * (1 - pooled_ctr)
        excess_variance += (counts[CLICKS, ad] - expected) ** 2 - sampling_variance
        expected_squared += expected**2

    # A prior with a strength of n clicks has a variance of about mean² / n.
    prior_clicks = expected_squared / max(excess_variance, MIN_DIVISOR)
    prior_clicks = min(max(prior_clicks, MIN_PRIOR_CLICKS), MAX_PRIOR_CLICKS)
    settings[ALPHA] = prior_clicks * (1 - pooled_ctr)
    settings[BETA] = settings[ALPHA] * (1 - pooled_ctr) / pooled_ctr
