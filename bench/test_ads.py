"""The speed of Thompson sampling, on one core with ten ads, and of computing each ad's probability of being best."""

import csv
import time

import numpy as np
import pytest

from bench.timing import Baseline, TimedResult
from learners.bandits import evaluate_logged, rank_ads, read_ads, run_ads
from rtbcore.data.datasets.ad_scenarios import resolve_click_rates

RATES = resolve_click_rates("normal")
AD_COUNT = len(RATES)
LEARNED_CTR = 0.185  # just below the best ad's rate. Each candidate must approach it, to show equal work


def run_numpy(impressions):
    rng = np.random.default_rng(0)
    clicks = np.ones(AD_COUNT)  # both start at the uniform prior
    non_clicks = np.ones(AD_COUNT)
    for uniform in rng.random(impressions).tolist():
        ad = rng.beta(clicks, non_clicks).argmax()
        if uniform < RATES[ad]:
            clicks[ad] += 1
        else:
            non_clicks[ad] += 1
    return clicks.sum() - AD_COUNT


def run_mabwiser(impressions):
    from mabwiser.mab import MAB, LearningPolicy

    bandit = MAB(list(range(AD_COUNT)), LearningPolicy.ThompsonSampling())
    bandit.fit([0], [0])  # MABWiser requires a fit before the first prediction.
    clicks = 0
    for uniform in np.random.default_rng(0).random(impressions).tolist():
        ad = bandit.predict()
        click = int(uniform < RATES[ad])
        bandit.partial_fit([ad], [click])
        clicks += click
    return clicks


def run_ours(impressions):
    return run_ads("thompson", "normal", impressions, runs=1).clicks[0, -1]


def time_per_decision(loop, impressions):
    """Return the CTR of `loop` over `impressions`, and its mean time per decision."""
    start = time.process_time()
    clicks = loop(impressions)
    return TimedResult(clicks / impressions, (time.process_time() - start) / impressions)


def test_thompson_decision_is_faster_than_numpy_and_mabwiser(compare_speed, full_size):
    pytest.importorskip("mabwiser")
    impressions = 50_000 if full_size else 2000
    run_ours(10)  # Load the compiled code before timing.
    ctrs = compare_speed(
        "a decision of Thompson sampling",
        lambda: time_per_decision(run_ours, impressions),
        Baseline("a NumPy loop", lambda: time_per_decision(run_numpy, impressions), speedup=22, goal=30),
        Baseline("MABWiser", lambda: time_per_decision(run_mabwiser, min(impressions, 5000)), speedup=200),
        rounds=2,
    )
    assert ctrs == pytest.approx([LEARNED_CTR] * 3, rel=0.25)


@pytest.mark.long
def test_logged_rows_are_evaluated_faster_than_they_are_decided(compare_speed, full_size):
    """Evaluating a row needs only to know whether Thompson sampling would show the logged ad."""
    ad_count, row_count = 80, 200_000 if full_size else 8000  # as many ads as the Open Bandit Dataset has
    run_count = 10 if full_size else 1
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.002, 0.02, ad_count)
    item = rng.integers(ad_count, size=row_count)
    traffic = item, rng.random(row_count) < rates[item], np.full(row_count, 1 / ad_count)
    estimates, _ = compare_speed(
        "off-policy evaluation of 80 ads",
        lambda: evaluate_logged("thompson", *traffic, runs=run_count),
        Baseline("a decision for each row", lambda: run_ads("thompson", rates, row_count, run_count), speedup=3),
        rounds=2,
    )
    assert estimates["matched"] == pytest.approx(row_count / ad_count, rel=0.3)


def sample_best_probabilities(alpha, beta, sample_count):
    rng = np.random.default_rng(0)
    batch_size = 10**6 // len(alpha)
    winners = [
        rng.beta(alpha, beta, (batch_size, len(alpha))).argmax(axis=1) for _ in range(sample_count // batch_size)
    ]
    return np.bincount(np.concatenate(winners), minlength=len(alpha)) / sample_count


# 100,000 samples per ad give a probability to 0.005. With 10,000 ads that takes a minute, so NumPy draws fewer.
@pytest.mark.parametrize(
    ("ad_count", "sample_count"), [(10, 100_000), pytest.param(10_000, 2000, marks=pytest.mark.long)]
)
def test_rank_ads_matches_monte_carlo_within_time_ratio(compare_speed, full_size, ad_count, sample_count):
    if not full_size and ad_count > 10:
        ad_count = 500
    rng = np.random.default_rng(0)
    impressions = rng.lognormal(5, 1.5, ad_count).astype(int)
    counts = dict(enumerate(zip(impressions, rng.binomial(impressions, rng.beta(8, 392, ad_count)), strict=True)))
    ranking = rank_ads(counts)
    ours, numpy_result = compare_speed(
        f"each of {ad_count:,} ads' probability of being best",
        lambda: rank_ads(counts).chance_best,
        Baseline(
            f"{sample_count:,} beta draws each",
            lambda: sample_best_probabilities(ranking.alpha, ranking.beta, sample_count),
            at_most=0.16 if ad_count == 10 else 1.5,
        ),
        rounds=2,
    )
    assert ours == pytest.approx(numpy_result, abs=1.6 / sample_count**0.5)  # at most three standard errors


def rank_plain_totals(path):
    """Rank the ads of the report `path` by their sums, as read by Python's `csv`, with no check and no adjustment."""
    counts = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            impressions, clicks = counts.get(row["Ad"], (0, 0))
            counts[row["Ad"]] = (impressions + int(row["Impressions"]), clicks + int(row["Clicks"]))
    return rank_ads(counts)


@pytest.mark.long
def test_daily_report_is_read_and_adjusted_within_time_ratio_of_plain_totals(compare_speed, full_size, tmp_path):
    ad_count, day_count = (1000, 90) if full_size else (30, 10)
    rng = np.random.default_rng(0)
    impressions = rng.lognormal(7, 1, (day_count, ad_count)).astype(int)
    clicks = rng.binomial(impressions, rng.uniform(0.5, 1.5, (day_count, 1)) * rng.beta(8, 392, ad_count))
    days = np.datetime64("2025-01-01") + np.arange(day_count)
    lines = [f"{days[day]},ad {ad},{count},{clicks[day, ad]}\n" for (day, ad), count in np.ndenumerate(impressions)]
    path = tmp_path / "report.csv"
    path.write_text("Day,Ad,Impressions,Clicks\n" + "".join(lines))
    ours, plain = compare_speed(
        f"reading and ranking {ad_count:,} ads within {day_count} days",
        lambda: rank_ads(read_ads(path)),
        Baseline("ranking their plain totals", lambda: rank_plain_totals(path), at_most=3, goal=2),
        rounds=3,
    )
    assert dict(zip(ours.ads, ours.clicks, strict=True)) == dict(zip(plain.ads, plain.clicks, strict=True))
