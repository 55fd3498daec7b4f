import numba
import numpy as np
import pytest
from scipy import stats

from rtbcore.stats import random_streams


@numba.njit
def sample_betas(rng, a, b, count):
    return np.array([random_streams.sample_beta(rng, a, b) for _ in range(count)])


@numba.njit
def sample_normals(rng, count):
    return np.array([random_streams.sample_normal(rng) for _ in range(count)])


@pytest.mark.parametrize(("a", "b"), [(1, 1), (1, 30), (2, 5), (0.3, 400), (19, 81), (1000, 10**6), (5, 0.5)])
def test_beta_sampler_matches_beta_distribution(a, b):
    sample = sample_betas(random_streams.create_stream(1), float(a), float(b), 400_000)
    assert stats.kstest(sample, stats.beta(a, b).cdf).pvalue > 0.001
    assert (sample > stats.beta(a, b).ppf(0.999)).sum() == pytest.approx(400, abs=70)


def test_normal_sampler_matches_distribution_including_tails():
    sample = sample_normals(random_streams.create_stream(2), 5_000_000)
    edges = np.concatenate([[-np.inf], np.linspace(-4.2, 4.2, 169), [np.inf]])
    observed, _ = np.histogram(sample, edges)
    expected = len(sample) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(observed, expected).pvalue > 0.001
