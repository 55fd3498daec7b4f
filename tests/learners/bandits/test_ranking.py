import numpy as np
import pytest
from scipy import stats

from learners.bandits import rank_ads, simulate_onward
from learners.bandits.posteriors import compare_posteriors


def integrate_reference(alpha, beta):
    """Return each ad's probability of being best and its loss, from its PDF times the other CDFs on a uniform grid."""
    rates = np.linspace(0, stats.beta.ppf(1 - 1e-9, alpha, beta).max(), 10_001)[1:]
    cdfs = stats.beta.cdf(rates[:, None], alpha, beta)
    other_cdfs = np.column_stack([np.delete(cdfs, ad, axis=1).prod(axis=1) for ad in range(len(alpha))])
    joint_mass = stats.beta.pdf(rates[:, None], alpha, beta) * other_cdfs * rates[0]
    return joint_mass.sum(axis=0), rates @ joint_mass.sum(axis=1) - alpha / (alpha + beta)


def make_ad_counts(ad_count):
    rng = np.random.default_rng(0)
    rates = rng.beta(8, 392, ad_count)
    impressions = rng.lognormal(4, 1.5, ad_count).astype(int)
    return rates, dict(enumerate(zip(impressions, rng.binomial(impressions, rates), strict=True)))


@pytest.mark.parametrize(
    ("alpha", "beta"),
    [
        ([91, 61, 15], [8911, 3941, 687]),
        ([2, 20_000], [60, 980_000]),
        ([5, 5, 5, 9, 1], [95, 95, 95, 150, 900]),
        (np.arange(20, 30), np.full(10, 1000)),
    ],
)
def test_compare_posteriors_matches_reference_integration(alpha, beta):
    alpha = np.array(alpha, float)
    beta = np.array(beta, float)
    expected_probability, expected_loss = integrate_reference(alpha, beta)
    probability, loss = compare_posteriors(alpha, beta)
    assert probability == pytest.approx(expected_probability, abs=0.001)
    assert loss == pytest.approx(expected_loss, rel=0.01, abs=1e-5)


def test_rank_ads_with_many_ads_recovers_prior():
    rates, counts = make_ad_counts(1000)
    ranking = rank_ads(counts | {"outlier": (2, 2)})
    assert ranking.prior.alpha / (ranking.prior.alpha + ranking.prior.beta) == pytest.approx(0.02, rel=0.1)
    assert 4 < ranking.prior.alpha < 16
    assert ranking.chance_best[ranking.ads.index("outlier")] < 0.05
    assert ranking.chance_best.sum() == pytest.approx(1)

    ads = rank_ads(counts).to_dict()["ads"]
    assert np.mean([ad["interval"][0] < rates[int(ad["ad"])] < ad["interval"][1] for ad in ads]) > 0.9


@pytest.mark.parametrize("new_counts", [(0, 0), (3, 0), (2, 1)])
def test_rank_ads_with_barely_shown_ad_is_undecided(new_counts):
    ranking = rank_ads({"x": (9000, 90), "y": (4000, 60), "new": new_counts})
    assert not ranking.decided
    assert ranking.ads[0] == "y" or ranking.chance_best[0] < 0.6


@pytest.mark.parametrize("counts", [(100, 0), (100, 100), (10**12, 10**10)])
@pytest.mark.parametrize("ad_count", [1, 2, 40])
def test_rank_ads_with_equal_counts_gives_equal_probabilities(counts, ad_count):
    ranking = rank_ads(dict.fromkeys(range(ad_count), counts))
    assert ranking.chance_best == pytest.approx(1 / ad_count)
    assert not ranking.decided


def test_simulate_onward_with_clear_leader_exploits_existing_counts():
    ranking = rank_ads({"x": (10**6, 10_000), "y": (10**6, 30_000)})
    thompson = simulate_onward("thompson", ranking, impressions=1000, runs=20)
    assert thompson["regret"] == 0
    assert thompson["gain"] == pytest.approx(1000 * (0.03 - 0.02), rel=0.05)
    assert simulate_onward("random", ranking, impressions=1000, runs=20)["gain"] == 0
