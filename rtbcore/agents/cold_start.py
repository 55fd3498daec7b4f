"""Cold start: online estimation of the factor by which a new campaign's pCTR is miscalibrated in each segment."""

import math
from typing import ClassVar

import numpy as np

from rtbcore.model.requests import Requests
from rtbcore.stats.random_streams import create_stream, sample_gamma, sample_uniform
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

# The dispersion of the factors is unknown too, so the prior is a uniform mixture of gamma priors with these strengths
# in pseudo-clicks. Their standard deviations, 1 / √strength, range from 1 to 0.06.
PRIOR_STRENGTHS = np.array([1.0, 4, 16, 64, 256])


def get_segment_codes(requests: Requests, feature: str) -> np.ndarray:
    """Return the segment of each of `requests`: its code in the categorical feature named `feature`."""
    categorical_features = {
        name: column
        for name, column in requests.features.items()
        if isinstance(column, np.ndarray) and column.dtype.kind == "u"
    }
    if feature.lower() not in categorical_features:
        names = ", ".join(categorical_features) or "none"
        raise InputError(
            f"cold_start={feature!r} must name the feature that holds the segment; the requests have {names}"
        )
    return np.asarray(categorical_features[feature.lower()])


class ColdStart:
    """Thompson sampling of the factors. Clicks are Poisson in factor × pCTR, so a factor's posterior is a gamma."""

    SAVED_FIELDS: ClassVar = {
        "random_stream": "random_stream",
        "segment_indices": "index_by_code",
        "clicks": "clicks",
        "value": "value",
    }

    def __init__(self, seed: int) -> None:
        self.random_stream = create_stream(seed)
        self.index_by_code: dict[int, int] = {}  # segment indices, in order of first occurrence
        # The clicks and expected clicks won so far, by segment index.
        self.clicks = np.zeros(0)
        self.value = np.zeros(0)

    def assign_indices(self, segment_codes: np.ndarray) -> np.ndarray:
        """Return the segment index of each of `segment_codes`. A new code gets the next free index."""
        codes, inverse = np.unique(segment_codes, return_inverse=True)
        indices = [self.index_by_code.setdefault(code, len(self.index_by_code)) for code in codes.tolist()]
        if new_segment_count := len(self.index_by_code) - len(self.clicks):
            self.clicks = np.append(self.clicks, np.zeros(new_segment_count))
            self.value = np.append(self.value, np.zeros(new_segment_count))
        return np.array(indices, int)[inverse]

    def sample_factors(self, segment_indices: np.ndarray) -> np.ndarray:
        """Sample a pCTR factor for each of `segment_indices`. Sampling per request smooths the spend."""
        # λ compensates for a bias common to all segments, so each factor is relative to the overall one.
        expected_clicks = self.value * (1 + self.clicks.sum()) / (1 + self.value.sum())
        return _sample_factors(self.random_stream, self.clicks, expected_clicks, segment_indices)

    def observe_wins(self, segment_indices: np.ndarray, clicks: np.ndarray, pctr: np.ndarray) -> None:
        """Update the posteriors with the `segment_indices`, `clicks` and `pctr` of won auctions."""
        np.add.at(self.clicks, segment_indices, clicks)
        np.add.at(self.value, segment_indices, pctr)


@jit()
def _sample_factors(
    random_stream: np.ndarray, clicks: np.ndarray, expected_clicks: np.ndarray, segment_indices: np.ndarray
) -> np.ndarray:
    """For each of `segment_indices`, sample a prior by its marginal likelihood, then a factor from its posterior."""
    log_evidence = _compute_log_evidence(clicks, expected_clicks)
    cumulative_weights = np.exp(log_evidence - log_evidence.max()).cumsum()
    factors = np.empty(len(segment_indices))
    for i, segment in enumerate(segment_indices):
        threshold = sample_uniform(random_stream) * cumulative_weights[-1]
        prior = 0
        while cumulative_weights[prior] < threshold:
            prior += 1
        strength = PRIOR_STRENGTHS[prior]
        factors[i] = sample_gamma(random_stream, strength + clicks[segment]) / (strength + expected_clicks[segment])
    return factors


@jit()
def _compute_log_evidence(clicks: np.ndarray, expected_clicks: np.ndarray) -> np.ndarray:
    """Return the negative binomial log marginal likelihood of `clicks` under each prior, up to a constant."""
    log_evidence = np.zeros(len(PRIOR_STRENGTHS))
    for prior, strength in enumerate(PRIOR_STRENGTHS):
        for segment in range(len(clicks)):
            shape = strength + clicks[segment]
            rate = strength + expected_clicks[segment]
            log_evidence[prior] += (
                math.lgamma(shape) - math.lgamma(strength) + strength * math.log(strength) - shape * math.log(rate)
            )
    return log_evidence
