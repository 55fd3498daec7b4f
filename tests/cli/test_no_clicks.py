"""Logs with no click column: clicks are unknown and never 0, and operations that need them raise."""

import re
from dataclasses import replace

import numpy as np
import pytest

from bidders import Lin, Mcpc, Planner
from learners import with_lookalike
from rtbcore import Campaign, InputError, Log, as_bid_log, figures, replay, sweep
from rtbcore.data import save_campaign

ROW_COUNT = 6000
DAY_MS = 86_400_000


def build_log(seed, has_clicks):
    """Two days of auctions whose pCTRs predict about 300 clicks."""
    rng = np.random.default_rng(seed)
    pctr = rng.uniform(0, 0.1, ROW_COUNT)
    click = (rng.random(ROW_COUNT) < pctr) & has_clicks
    time = 2 * DAY_MS * seed + np.arange(ROW_COUNT) * (2 * DAY_MS // ROW_COUNT)
    log = Log.of(pctr, rng.integers(1, 200, ROW_COUNT), click, time)
    features = {"site": rng.integers(1, 4, ROW_COUNT, np.uint32)}
    return replace(log, features=features, facts=replace(log.facts, has_clicks=has_clicks))


def build_campaign(name="none", train_has_clicks=False, test_has_clicks=False):
    return Campaign(name, build_log(0, train_has_clicks), build_log(1, test_has_clicks))


@pytest.fixture(autouse=True)
def stored_campaigns(home):
    for campaign in build_campaign(), build_campaign("train", True, False), build_campaign("test", False, True):
        save_campaign(campaign.name, campaign.train, campaign.test)


@pytest.mark.parametrize("name", ["none", "train"])
def test_replay_reports_unknown_clicks(rtb, tmp_path, name):
    args = ("replay", "--campaign", name, "--agent", "planner", "--by", "day", "--protocol", "daily")
    result = rtb(*args, "--json").json
    assert [result[key] for key in ("clicks", "ctr", "ecpc", "calibration")] == [None] * 4
    assert {(row["clicks"], row["ecpc"]) for row in result["breakdown"]} == {(None, None)}
    output = rtb(*args, "--report", tmp_path / "a.html").out
    assert re.search(r"^ *clicks( +–)+ *$", output, re.MULTILINE)
    assert "no click column" in output and "recalibrate" not in output and "sampling error" not in output


def test_replay_without_training_clicks_counts_test_clicks():
    result = replay(build_campaign(test_has_clicks=True), Planner())
    assert result["clicks"] > 0 and result["calibration"] == pytest.approx(1, abs=0.2)


def test_frames_and_figures_show_unknown_clicks():
    result = replay(build_campaign(), Lin(), trace=True)
    sweep_frame = sweep(build_campaign())
    assert result.to_frame()["clicks"].isna().all() and sweep_frame["clicks"].isna().all()
    assert "click" not in result.trace.to_frame() and "clicks unknown" in repr(result)
    for figure in figures.episodes(result), figures.sweep(sweep_frame):
        assert [text.get_text() for axes in figure.axes for text in axes.texts] == ["clicks unknown"]


def test_bid_log_has_no_note_on_counted_clicks(rtb):
    save_campaign("bids", as_bid_log(build_log(0, False), np.full(ROW_COUNT, 100)))
    for command in ("replay", "--agent", "planner"), ("sweep",):
        assert "count only" not in rtb(*command, "--campaign", "bids").out


@pytest.mark.parametrize("budgets", ["1/8", "1/8,1/4"])
def test_compare_reports_clicks_only_for_campaigns_that_have_them(rtb, tmp_path, budgets):
    args = ("compare", "--campaign", "none,test", "--agent", "lin,pid", "--budget", budgets, "--out", tmp_path / "runs")
    row = next(row for row in rtb(*args, "--json").json["summary"] if row["versus_next"])
    assert (row["clicks"], row["ecpc"], row["by_budget"]["1/8"]["clicks"]) == (None, None, None)
    assert row["versus_next"]["clicks_verdict"] is None
    assert row["by_campaign"]["none"]["clicks"] is None and row["by_campaign"]["test"]["clicks"] > 0
    assert "no click column" in rtb(*args, "--report", tmp_path / "a.html").out


def test_data_list_reports_clicks_per_split(rtb):
    entry = next(entry for entry in rtb("data", "list", "--json").json if entry["name"] == "train")
    assert entry["train"]["clicks"] > 0 and entry["test"]["clicks"] is None
    assert rtb("data", "list").out.count("unknown") == 4


def test_mcpc_without_training_clicks_uses_summed_pctr():
    campaign = build_campaign()
    assert replay(campaign, Mcpc()).agent.cpc == pytest.approx(campaign.train.cost / campaign.train.pctr_sum)


def test_ctr_needs_training_clicks_only(rtb):
    assert "--column click=NAME" in rtb("ctr", "test", "--force", fails=True).err
    assert rtb("ctr", "train", "--force", "--json").json["auc"] is None


def test_cold_start_and_lookalike_without_clicks_raise():
    with pytest.raises(InputError, match=r'cold_start needs clicks.*columns=\{"click": NAME\}'):
        replay(build_campaign(train_has_clicks=True), Planner(cold_start="site"))
    with pytest.raises(InputError, match="lookalike model needs clicks"):
        with_lookalike(build_campaign())
