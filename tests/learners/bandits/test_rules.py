import numpy as np
import pytest

from learners.bandits import AD_AGENTS, AdAgent, rules, run_ads
from rtbcore.data.datasets.ad_scenarios import resolve_click_rates


def select_reference(name, trials, clicks, rng, impressions):
    """Select an ad by the textbook definition of the agent `name`."""
    rates = clicks / np.maximum(trials, 1)
    trial_count = trials.sum()
    if name == "random" or (name == "epsilon-greedy" and rng.random() < 0.1):
        return rng.integers(len(trials))
    if name == "softmax":
        odds = np.exp(rates / (1 - trial_count / impressions) ** 2)
        return rng.choice(len(trials), p=odds / odds.sum())
    sample = rng.beta(1 + clicks, 1 + trials - clicks)
    scores = {
        "thompson": sample,
        "thompson-thesis": rates + sample,
        "ucb": rates + 2 * np.sqrt(np.log(trial_count) / trials),
        "epsilon-greedy": rates,
    }
    return scores[name].argmax()


@pytest.mark.parametrize("name", [name for name in AD_AGENTS if name != "thompson-discounted"])
def test_select_matches_reference_in_distribution(name):
    trials = np.array([20, 30, 8, 40])
    clicks = np.array([4, 9, 1, 11])
    agent = AdAgent(name, 4, impressions=150)
    for ad in range(4):
        for trial in range(trials[ad]):
            agent.select()
            agent.update(ad, trial < clicks[ad])

    settings = agent.settings.copy()
    actual = []
    for _ in range(10_000):
        agent.settings[:] = settings  # Reset the selection count.
        actual.append(agent.select())
    rng = np.random.default_rng(0)
    expected = [select_reference(name, trials, clicks, rng, 150) for _ in range(10_000)]
    assert np.bincount(actual, minlength=4) == pytest.approx(np.bincount(expected, minlength=4), abs=250)


@pytest.mark.parametrize("first_ad", range(4))
def test_select_or_reject_matches_thompson_reference_in_probability(first_ad):
    trials, clicks = np.array([20, 30, 8, 40]), np.array([4, 9, 1, 11])
    agent = AdAgent.from_counts("thompson", dict(enumerate(zip(trials, clicks, strict=True))), fit_prior=False)
    samples = np.random.default_rng(0).beta(1 + clicks, 1 + trials - clicks, (100_000, 4))
    for ad, expected in enumerate(np.bincount(samples.argmax(axis=1)) / len(samples)):
        selected = [
            rules.select_or_reject(agent.settings, agent.counts, agent.rng, ad, first_ad) for _ in range(10_000)
        ]
        assert selected.count(ad) / 10_000 == pytest.approx(expected, abs=0.02)


def compute_mean_regret(*args, **options):
    return run_ads(*args, **options).regret[:, -1].mean()


@pytest.mark.slow
def test_thompson_on_normal_scenario_has_far_lower_regret_than_ucb():
    thompson = compute_mean_regret("thompson", "normal", 100_000, 100)
    assert 150 < thompson < 280
    assert thompson < compute_mean_regret("ucb", "normal", 100_000, 100) / 5


@pytest.mark.parametrize("name", [name for name in AD_AGENTS if name != "random"])
def test_agent_on_weibull_scenario_has_lower_regret_than_random(name):
    assert compute_mean_regret(name, "weibull", 20_000, 10) < 0.75 * compute_mean_regret(
        "random", "weibull", 20_000, 10
    )


@pytest.mark.slow
def test_fitted_prior_with_rare_clicks_lowers_regret():
    rare_rates = resolve_click_rates("rare")[:100]
    assert compute_mean_regret("thompson", rare_rates, 100_000, 8, fit_prior=True) < 0.95 * compute_mean_regret(
        "thompson", rare_rates, 100_000, 8
    )


@pytest.mark.slow
def test_discounting_with_drift_lowers_regret():
    discounted = compute_mean_regret("thompson-discounted", "normal", 50_000, 20, drift=1)
    assert discounted < 0.7 * compute_mean_regret("thompson", "normal", 50_000, 20, drift=1)
