from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from learners import with_lookalike, with_pctr, with_recalibrated_pctr
from learners.ctr.scores import quality, score_stored_campaign
from rtbcore import Campaign, InputError, Log
from rtbcore.data import load_campaign, save_campaign
from rtbcore.model.log import Tags


def make_featured_campaign(rows=40_000, seed=0, signal=1.0):
    """Return a campaign whose clicks depend on a site, a size and one tag, and the true rates of its test split."""
    rng = np.random.default_rng(seed)
    site = rng.integers(1, 30, rows).astype(np.uint32)
    size = rng.random(rows).astype(np.float32)
    tags_in_row = rng.integers(0, 3, rows)
    tags = Tags(offsets=np.append(0, np.cumsum(tags_in_row)), values=rng.integers(1, 9, tags_in_row.sum(), np.uint32))
    row_of_tag = np.repeat(np.arange(rows), tags_in_row)
    predictive_tags = np.bincount(row_of_tag, weights=tags.values == 1, minlength=rows)
    site_effect = rng.normal(size=30)[site]
    true_rates = 1 / (1 + np.exp(3.5 - signal * (site_effect + size + 1.5 * predictive_tags)))
    noise = rng.integers(1, rows // 4, rows).astype(np.uint32)

    log = Log.of(np.zeros(rows), rng.integers(1, 99, rows), rng.random(rows) < true_rates)
    log = replace(log, features={"site": site, "size": size, "usertag": tags, "url": noise})
    half = rows // 2
    return Campaign("x", log[:half], log[half:]), true_rates[half:]


@pytest.mark.slow
@pytest.mark.parametrize("max_rows_per_class", [150_000, 3000], ids=["all rows", "sampled"])
def test_with_pctr_on_informative_features_recovers_true_rates(monkeypatch, max_rows_per_class):
    monkeypatch.setattr("learners.ctr.click_model.MAX_ROWS_PER_CLASS", max_rows_per_class)
    monkeypatch.setattr("learners.ctr.click_model.CHUNK_ROWS", 7000)
    campaign, true_rates = make_featured_campaign()
    scored = with_pctr(campaign)
    assert np.corrcoef(np.log(scored.test.pctr), np.log(true_rates))[0, 1] > 0.93
    assert scored.test.pctr.sum() / true_rates.sum() == pytest.approx(1, abs=0.07)
    assert quality(with_pctr(campaign, tags=False).test)["auc"] < quality(scored.test)["auc"] - 0.02


@pytest.mark.slow
def test_training_scores_on_noise_features_have_chance_level_auc():
    campaign, _ = make_featured_campaign(signal=0)
    assert quality(with_pctr(campaign).train)["auc"] == pytest.approx(0.5, abs=0.04)
    assert roc_auc_score(campaign.train.click, with_lookalike(campaign).train.lookalike) < 0.54


def test_with_pctr_with_changed_test_outcomes_gives_same_scores():
    campaign, _ = make_featured_campaign(8000)
    test = campaign.test
    modified = replace(campaign, test=replace(test, click=1 - test.click, price=test.price[::-1]))
    np.testing.assert_array_equal(with_pctr(campaign).test.pctr, with_pctr(modified).test.pctr)


def test_with_pctr_with_sampling_rate_corrects_scores_and_metrics():
    campaign, _ = make_featured_campaign(8000)
    uncorrected, corrected = (with_pctr(campaign, kept=kept).test for kept in (1, 0.01))
    np.testing.assert_allclose(
        corrected.pctr, uncorrected.pctr / (uncorrected.pctr + (1 - uncorrected.pctr) / 0.01), rtol=1e-4
    )
    weights = np.where(uncorrected.click, 1, 100)
    report = quality(corrected, 0.01)
    assert report["auc"] == pytest.approx(roc_auc_score(uncorrected.click, corrected.pctr))
    assert report["log_loss"] == pytest.approx(
        log_loss(uncorrected.click, corrected.pctr, sample_weight=weights), rel=1e-4
    )
    assert report["calibration"] == pytest.approx(weights @ corrected.pctr / uncorrected.clicks)


def test_with_pctr_with_too_few_clicks_raises():
    campaign, _ = make_featured_campaign(40, signal=0)
    with pytest.raises(InputError, match="at least 5 clicks"):
        with_pctr(campaign)


@pytest.mark.slow
def test_ctr_command_on_featured_csv_enables_replay(rtb, real_data, tmp_path):
    rtb("data", "import", real_data / "featured.csv", "--name", "f")
    replay = "replay", "--campaign", "f", "--advertiser", "all", "--agent", "planner", "--json"
    assert "rtb ctr f" in rtb(*replay, fails=True).err
    report = rtb("ctr", "f", "--split", "0.5", "--json", "--plot", tmp_path / "c.png").json
    assert report["auc"] >= 0.84
    assert report["calibration"] == pytest.approx(1, abs=0.1)
    assert rtb(*replay).json["share_of_optimum"] > 0.95
    assert rtb(*replay, "--set", "lookalike=zscore").json["params"] == {"lookalike": "zscore"}
    assert "seen those rows" in rtb(*replay, "--split", "0.4", fails=True).err


def test_ctr_command_without_force_keeps_imported_pctrs(rtb, tmp_path):
    log = make_featured_campaign(4000)[0].train
    columns = {"click": log.click, "price": log.price, "pctr": 0.25, "region": log.features["site"]}
    pd.DataFrame(columns).to_csv(tmp_path / "own.csv", index=False)
    rtb("data", "import", tmp_path / "own.csv")
    with pytest.raises(InputError, match="`force=True` replaces them"):
        score_stored_campaign("own")
    assert "--force replaces them, and --only-lookalike keeps" in rtb("ctr", "own", fails=True).err
    assert rtb("ctr", "own", "--only-lookalike", "--json").json["auc"] == 0.5
    assert rtb("ctr", "own", "--force", "--json").json["auc"] > 0.6
    assert "AUC" in rtb("ctr", "own").out


def make_distorted_campaign(distort, rows=40_000):
    """Return a featureless campaign whose pCTRs are `distort(true_rates)`, and the true rates of its test split."""
    rng = np.random.default_rng(1)
    true_rates = rng.beta(2, 30, rows)
    log = Log.of(distort(true_rates), rng.integers(1, 99, rows), rng.random(rows) < true_rates)
    return Campaign("x", log[: rows // 2], log[rows // 2 :]), true_rates[rows // 2 :]


@pytest.mark.parametrize("distort", [lambda p: p / (p + (1 - p) / 9), lambda p: p / 20, np.sqrt])
def test_recalibration_of_distorted_pctrs_recovers_true_rates_from_training_split(distort):
    campaign, true_rates = make_distorted_campaign(distort)
    pctr = with_recalibrated_pctr(campaign).test.pctr
    assert np.abs(pctr / true_rates - 1).mean() < 0.1
    modified = replace(campaign, test=replace(campaign.test, click=1 - campaign.test.click))
    np.testing.assert_array_equal(with_recalibrated_pctr(modified).test.pctr, pctr)


@pytest.mark.slow
@pytest.mark.parametrize("stored_as_one_log", [True, False])
def test_ctr_command_with_imported_pctrs_measures_recalibrates_and_restores(rtb, stored_as_one_log):
    campaign, _ = make_distorted_campaign(np.sqrt)
    save_campaign("own", campaign.train, None if stored_as_one_log else campaign.test)
    imported = load_campaign("own").test.pctr.copy()
    replay = "replay", "--campaign", "own", "--agent", "lin"
    assert "--recalibrate" in rtb("ctr", "own").err
    assert rtb(*replay, "--json").json["calibration"] == pytest.approx(
        imported.sum() / load_campaign("own").test.clicks
    )
    table = rtb(*replay).out
    assert "rtb ctr" in table and "rank agents by expected clicks" not in table

    for _ in range(2):
        assert rtb("ctr", "own", "--recalibrate", "--json").json["calibration"] == pytest.approx(1, abs=0.1)
    assert "rank agents by expected clicks" in rtb(*replay).out
    rtb("ctr", "own", "--restore")
    np.testing.assert_array_equal(load_campaign("own").test.pctr, imported)
