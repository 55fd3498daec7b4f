import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from rtbcore.intervals import (
    compute_jeffreys_intervals,
    compute_mean_interval,
    compute_sign_flip_interval,
    estimate_weighted_ctr,
)


def test_mean_interval_of_skewed_sample_has_nominal_coverage():
    rng = np.random.default_rng(0)
    true_mean = math.exp(0.5)
    low, high = np.array([compute_mean_interval(rng.lognormal(0, 1, 100)) for _ in range(2000)]).T
    coverage = np.mean((low < true_mean) & (true_mean < high))
    assert 0.93 < coverage < 0.97


def compute_reference_p_value(values, centre):
    """Return the two-sided p-value of the sign-flip test of `values` about `centre`, from all sign vectors."""
    sums = np.array(list(itertools.product([1, -1], repeat=len(values)))) @ (values - centre)
    return np.mean(np.abs(sums) >= abs(sums[0]) - 1e-9)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(-50, 50), min_size=6, max_size=10).map(np.array))
def test_sign_flip_interval_ends_where_reference_test_starts_to_reject(values):
    low, high = compute_sign_flip_interval(values)
    assert values.min() <= low <= high <= values.max()
    for bound, step in ((low, -1e-4), (high, 1e-4)):
        assert compute_reference_p_value(values, bound) > 0.05 >= compute_reference_p_value(values, bound + step)


def test_sign_flip_interval_with_sampled_subsets_has_nominal_reference_p_value():
    values = np.random.default_rng(0).exponential(size=14)
    p_values = [compute_reference_p_value(values, bound) for bound in compute_sign_flip_interval(values)]
    assert p_values == pytest.approx([0.05, 0.05], abs=0.015)


def test_sign_flip_interval_of_large_sample_approximates_student_in_any_order():
    values = np.random.default_rng(0).normal(size=500)
    interval = compute_sign_flip_interval(values)
    assert interval == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), abs=0.006)
    assert interval == compute_sign_flip_interval(values[::-1])


def test_weighted_ctr_with_equal_weights_equals_wilson_interval():
    click = np.arange(200) < 7
    wilson = stats.binomtest(7, 200).proportion_ci(method="wilson")
    estimate = estimate_weighted_ctr(click, np.full(200, 0.3))
    assert estimate["rows"] == pytest.approx(200)
    assert estimate["interval"] == pytest.approx([wilson.low, wilson.high])


def test_jeffreys_interval_at_rate_0_or_1_contains_observed_rate():
    mixed, no_clicks, all_clicks = compute_jeffreys_intervals(clicks=np.array([3, 0, 10]), impressions=np.full(3, 10))
    assert mixed == pytest.approx(stats.beta(3.5, 7.5).interval(0.95))
    assert no_clicks[0] == 0 < no_clicks[1]
    assert all_clicks[0] < all_clicks[1] == 1
