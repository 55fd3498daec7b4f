import numpy as np
import pytest

from learners.bandits import AdAgent, evaluate_logged, off_policy, run_ads
from rtbcore import InputError
from rtbcore.stats.random_streams import create_stream, sample_uniform

RATES = np.array([0.02, 0.05, 0.2])
PROPENSITIES = np.array([0.1, 0.2, 0.7])  # The logging policy favours the best ad.
FIVE_RATES = np.array([0.02, 0.03, 0.04, 0.05, 0.1])


def make_traffic(rng, rows=3000):
    item = rng.choice(3, rows, p=PROPENSITIES)
    return {"item": item, "click": rng.random(rows) < RATES[item], "propensity": PROPENSITIES[item]}


@pytest.mark.parametrize("method", ["replay", "snips"])
def test_evaluate_logged_with_biased_logging_policy_is_unbiased(method):
    rng = np.random.default_rng(0)
    covered = []
    for seed in range(300):
        low, high = evaluate_logged("random", **make_traffic(rng), runs=2, seed=seed)[method]["interval"]
        covered.append(low < RATES.mean() < high)
    assert np.mean(covered) > 0.92
    assert high - low < 0.07
    assert evaluate_logged("thompson", **make_traffic(rng))[method]["ctr"] == pytest.approx(
        run_ads("thompson", RATES, impressions=300).to_dict()["ctr"], abs=0.03
    )


def test_evaluate_logged_matches_reference_implementation():
    traffic = make_traffic(np.random.default_rng(0))
    agent = AdAgent("thompson-thesis", 3)
    agent.rng = create_stream(5, 0)
    matched_clicks = []
    weights = []
    kept_clicks = []
    for item, click, propensity in zip(*traffic.values(), strict=True):
        previous_counts = agent.counts.copy()
        is_kept = False
        if agent.select() == item:
            matched_clicks.append(click)
            weights.append(1 / propensity)
            is_kept = sample_uniform(agent.rng) < PROPENSITIES.min() / propensity
        if is_kept:
            agent.update(item, click)
            kept_clicks.append(click)
        else:
            agent.counts = previous_counts

    estimates = evaluate_logged("thompson-thesis", **traffic, runs=1, seed=5)
    assert estimates["matched"] == len(matched_clicks)
    assert estimates["kept"] == len(kept_clicks)
    assert estimates["replay"]["ctr"] == pytest.approx(np.mean(kept_clicks))
    assert estimates["snips"]["ctr"] == pytest.approx(np.average(matched_clicks, weights=weights))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate_logged("ucb", [1, 2], [0, 1], [0.5, 0]), "propensity of row 1"),
        (lambda: evaluate_logged("ucb", [1, 1, 1, 2] * 500, [0] * 2000, [0.5] * 2000), "it is 0.5 to 1.5"),
        (lambda: evaluate_logged("ucb", [1, 2] * 500, [0] * 1000, [0.5, 1] * 500), "it is 0.5 to 1"),
        (lambda: evaluate_logged("ucb", [1, 2], [0], [0.5, 0.5]), "columns of one length"),
    ],
)
def test_evaluate_logged_with_invalid_columns_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


def make_five_ad_traffic(rng, propensities, rows):
    item = rng.choice(5, rows, p=propensities)
    return {"item": item, "click": rng.random(rows) < FIVE_RATES[item], "propensity": np.array(propensities)[item]}


def test_evaluate_logged_with_skewed_propensities_keeps_ucb_at_or_above_random():
    traffic = make_five_ad_traffic(np.random.default_rng(0), [0.01, 0.01, 0.01, 0.01, 0.96], rows=100_000)
    ucb = evaluate_logged("ucb", **traffic, runs=5)
    assert ucb["kept"] == pytest.approx(1000, rel=0.1)
    assert 0.04 < ucb["replay"]["ctr"] < 0.07
    assert evaluate_logged("thompson", **traffic, runs=5)["replay"]["ctr"] > ucb["replay"]["ctr"]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["thompson", "ucb", "epsilon-greedy"])
@pytest.mark.parametrize("propensities", [[0.2] * 5, [0.1, 0.1, 0.1, 0.1, 0.6]])
def test_evaluate_logged_intervals_cover_online_ctr(agent, propensities):
    kept = 500
    online = run_ads(agent, FIVE_RATES, impressions=kept, runs=500).to_dict()["ctr"]
    rng = np.random.default_rng(0)
    covered = []
    for seed in range(60):
        traffic = make_five_ad_traffic(rng, propensities, rows=round(kept / min(propensities)))
        estimates = evaluate_logged(agent, **traffic, runs=4, seed=seed)
        intervals = [estimates[method]["interval"] for method in ("replay", "snips")]
        covered.append([low < online < high for low, high in intervals])
    assert np.mean(covered, axis=0).min() >= 0.9


def test_evaluate_logged_in_chunks_reports_progress_and_stops_on_interrupt(monkeypatch):
    traffic = make_traffic(np.random.default_rng(0))
    unchunked = evaluate_logged("ucb", **traffic, runs=2)
    monkeypatch.setattr(off_policy, "WORK_PER_CALL", 300)
    assert evaluate_logged("ucb", **traffic, runs=2) == unchunked
    reports = []

    def interrupt(label, done, total):
        reports.append((done, total))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate_logged("ucb", **traffic, runs=1, progress=interrupt)
    assert reports == [(100, 3000)]
