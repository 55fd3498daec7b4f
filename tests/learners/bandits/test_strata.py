import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, logit
from scipy.stats import binom

from learners.bandits import rank_ad_rows, rank_ads, simulate_onward, strata
from learners.bandits.posteriors import compare_posteriors
from rtbcore import InputError
from tests.learners.bandits.simulations import convert_to_rows, simulate_report


def sample_reference(ranking, impressions, clicks):
    """Return the probabilities of being best by importance sampling of the exact joint posterior of all effects.

    The prior, the dispersion and the mean of the stratum effects are those of `ranking`.
    """
    impressions, clicks = impressions[:, ranking.ads], clicks[:, ranking.ads]
    stratum_count, ad_count = impressions.shape
    start = np.log(ranking.alpha / ranking.beta)
    offsets = np.array(
        [
            optimize.brentq(lambda offset, n=n, y=y: n @ expit(start + offset) - y.sum(), -20, 20)
            for n, y in zip(impressions, clicks, strict=True)
        ]
    )
    rates = clicks.sum(axis=1) / impressions.sum(axis=1)
    basis = linalg.null_space([clicks.sum(axis=1) * (1 - rates)])

    def compute_log_density(points):
        ad_effects = points[..., :ad_count]
        log_odds = ad_effects[..., None, :] + (offsets + points[..., ad_count:] @ basis.T)[..., None]
        log_likelihood = (clicks * log_odds - impressions * np.logaddexp(0, log_odds)).sum(axis=(-2, -1))
        alpha, beta, _ = ranking.prior
        log_prior = (alpha * ad_effects - (alpha + beta) * np.logaddexp(0, ad_effects)).sum(axis=-1)
        return log_likelihood / ranking.groups[0].dispersion + log_prior

    rng = np.random.default_rng(0)
    mean = np.concatenate([start, np.zeros(stratum_count - 1)])
    steps = 1e-3 * np.eye(len(mean))
    hessian = sum(
        first * second * compute_log_density(mean + first * steps[:, None] + second * steps) / 4e-6
        for first in (1, -1)
        for second in (1, -1)
    )
    normals = rng.standard_normal((40_000, len(mean)))
    points = mean + 1.1 * normals @ np.linalg.cholesky(np.linalg.inv(-hessian)).T
    log_weights = compute_log_density(points) + (normals**2).sum(axis=1) / 2
    weights = np.exp(log_weights - log_weights.max())
    return np.bincount(points[:, :ad_count].argmax(axis=1), weights, ad_count) / weights.sum()


DESIGNS = {  # impressions by stratum and ad
    "shifting split": [[9000, 1000], [5000, 5000], [1000, 9000]],
    "few clicks": [[200, 50, 100], [60, 300, 100], [100, 100, 0], [150, 0, 200]],
    "new ad": [[5000, 5000, 0], [5000, 5000, 0], [5000, 5000, 120]],
    "chain": [[4000, 4000, 0, 0], [0, 4000, 4000, 0], [0, 0, 4000, 4000]],
    "weakly linked pairs": [[20_000, 20_000, 0, 0], [0, 300, 300, 0], [0, 0, 20_000, 20_000]],
    "more ads than strata": [[3000, 500, 900, 100, 2000, 0], [200, 2500, 900, 3000, 0, 700]],
}


@pytest.mark.parametrize("rate", [0.02, 0.3])
@pytest.mark.parametrize("design", DESIGNS)
def test_rank_ad_rows_matches_reference_sampling(design, rate, seed=0):
    rng = np.random.default_rng(seed)
    impressions = np.array(DESIGNS[design])
    log_odds = logit(rate) + rng.uniform(-0.5, 0.5, (len(impressions), 1)) + rng.normal(0, 0.05, impressions.shape[1])
    clicks = rng.binomial(impressions, expit(log_odds))
    ranking = rank_ad_rows(*convert_to_rows(impressions, clicks))
    assert ranking.chance_best == pytest.approx(sample_reference(ranking, impressions, clicks), abs=0.02)


def compute_win_rates(run_count, rates, daily_impressions, **conditions):
    rng = np.random.default_rng(0)
    wins = np.zeros(len(rates))
    for _ in range(run_count):
        ranking = rank_ad_rows(*convert_to_rows(*simulate_report(rng, rates, daily_impressions, **conditions)))
        wins[ranking.ads[0]] += ranking.decided
    return wins / run_count


def test_rank_ad_rows_with_day_effects_rarely_decides_between_equal_ads():
    assert compute_win_rates(200, [0.02, 0.02], 10_000).mean() <= 0.06  # The design is symmetric in the ads.


def test_rank_ad_rows_with_day_effects_rarely_decides_for_worse_ad():
    assert compute_win_rates(50, [0.014, 0.02], 1000)[0] <= 0.01


def test_rank_ads_with_new_ad_of_equal_rate_rarely_decides_for_it():
    rankings = [rank_ads({"old": (100_000, 2000), "new": (120, clicks)}) for clicks in range(15)]
    is_won = [ranking.decided and ranking.ads[0] == "new" for ranking in rankings]
    assert is_won[-1]
    assert binom.pmf(range(15), 120, 0.02) @ is_won <= 0.02


def test_rank_ad_rows_on_clean_test_has_power_of_uniform_prior_on_totals():
    rng = np.random.default_rng(0)
    wins = np.zeros(2)
    for _ in range(100):
        impressions, clicks = simulate_report(rng, [0.02, 0.022], 4000, day_effect=0, shifting=False)
        ranking = rank_ad_rows(*convert_to_rows(impressions, clicks))
        probability, _ = compare_posteriors(1.0 + clicks.sum(axis=0), 1.0 + (impressions - clicks).sum(axis=0))
        wins += [ranking.decided and ranking.ads[0] == 1, probability[1] >= 0.95]
    assert wins[0] >= 0.9 * wins[1] > 0


def test_rank_ad_rows_with_repeated_counts_estimates_dispersion():
    impressions, clicks = simulate_report(np.random.default_rng(0), [0.02] * 10, 10_000, day_count=40)
    original, repeated = (rank_ad_rows(*convert_to_rows(factor * impressions, factor * clicks)) for factor in (1, 6))
    assert [original.groups[0].dispersion, repeated.groups[0].dispersion] == pytest.approx([1, 6], rel=0.15)
    assert repeated.chance_best == pytest.approx(original.chance_best, abs=0.05)


def test_rank_ad_rows_with_simpsons_paradox_ranks_and_continues_within_strata():
    ranking = rank_ad_rows(*convert_to_rows([[36_000, 4000], [4000, 36_000]], [[205, 14], [174, 1070]]))
    assert (ranking.ads, ranking.decided, ranking.clicks.tolist()) == ([0, 1], True, [379, 1084])
    assert simulate_onward("thompson", ranking, impressions=1000, runs=10)["regret"] < 0.1


def test_rank_ad_rows_without_shared_stratum_decides_only_within_groups():
    ranking = rank_ad_rows("abc", [0, 1, 2], ["x", "x", "y"], [9000, 9000, 2000], [90, 200, 900])
    summary = ranking.to_dict()
    assert (summary["leader"], summary["decided"]) == (None, False)
    assert [(group["leader"], group["decided"]) for group in summary["groups"]] == [("b", True), ("c", False)]
    assert [ad["next_share"] for ad in summary["ads"]] == pytest.approx([0.9, 0, 0.1], abs=1e-6)
    with pytest.raises(InputError, match="2 groups"):
        simulate_onward("thompson", ranking)


def test_rank_ad_rows_with_costs_finds_cheapest_within_strata():
    # "b" has half the rate, and costs less for each action in both strata, but more in total. "c" cost nothing.
    actions = [900, 50.5, 100, 450, 0]
    cost = [900, 35, 1000, 3150, 0]
    ranking = rank_ad_rows("abc", [0, 1, 0, 1, 2], [0, 0, 1, 1, 1], [9000, 1000, 1000, 9000, 500], actions, cost)
    summary = ranking.to_dict()
    assert (summary["leader"], summary["groups"][0]["cheapest"]) == ("a", "b")
    assert [ad["cost_per_action"] for ad in summary["ads"]] == [1.9, pytest.approx(3185 / 500.5), None]
    assert [ad["chance_cheapest"] for ad in summary["ads"]] == [
        pytest.approx(0, abs=0.01),
        pytest.approx(1, 0.01),
        None,
    ]


@pytest.mark.parametrize("shape", [(3, 8), (8, 3)])
def test_rank_ad_rows_with_sparse_matrix_matches_dense(monkeypatch, shape):
    rng = np.random.default_rng(0)
    impressions = rng.integers(100, 5000, shape)
    rows = convert_to_rows(impressions, rng.binomial(impressions, 0.02))
    expected = rank_ad_rows(*rows).alpha
    monkeypatch.setattr(strata, "MAX_DENSE_SIZE", 0)
    assert rank_ad_rows(*rows).alpha == pytest.approx(expected, rel=0.01)


ROWS = st.tuples(
    st.integers(0, 4), st.integers(0, 3), st.sampled_from([1, 30, 10**4, 10**12]), st.sampled_from([0, 0.01, 0.5, 1])
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=1, max_size=12), st.booleans())
def test_rank_ad_rows_with_extreme_rows_returns_connected_components_and_probabilities(rows, fit_prior):
    ad_index, stratum, impressions, rates = map(np.array, zip(*rows, strict=True))
    ads, ad_index = np.unique(ad_index, return_inverse=True)
    ranking = rank_ad_rows(range(len(ads)), ad_index, stratum, impressions, impressions * rates, fit_prior=fit_prior)

    incidence = np.zeros((len(ads), 4))
    incidence[ad_index, stratum] = 1
    group_count, labels = connected_components(incidence @ incidence.T)
    assert len(ranking.groups) == group_count
    for group in ranking.groups:
        assert len({labels[ranking.ads[index]] for index in group.indices}) == 1
        assert ranking.chance_best[group.indices].sum() == pytest.approx(1)
    assert all(0 <= ad["interval"][0] <= ad["interval"][1] <= 1 for ad in ranking.to_dict()["ads"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ad_index": [0, 2]}, "from 0 to 1"),
        ({"stratum": [0]}, "stratum has the shape"),
        ({"cost": [1, np.nan]}, "cost is"),
        ({"actions": [1, 11]}, "'b' has 11 actions in 10 impressions"),
    ],
)
def test_rank_ad_rows_with_invalid_argument_raises(change, message):
    arguments = {"ad_index": [0, 1], "stratum": [0, 0], "impressions": [10, 10], "actions": [1, 2]}
    with pytest.raises(InputError, match=message):
        rank_ad_rows("ab", **arguments | change)
