"""Bid logs outside a replay: click models, comparisons, training and live bidding."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from bidders import Logged, Planner
from cli.main import rtb
from cli.views.study import print_summary, render_page
from learners import with_pctr
from learners.ctr.scores import quality, with_recalibrated_pctr
from rtbcore import Budget, Live, replay
from rtbcore.data import load_campaign
from rtbcore.envs.bidding import BiddingEnv
from rtbcore.studies import Study

ROW_COUNT = 8000
CLICK_RATE = 0.2


@pytest.fixture
def bid_log_file(tmp_path):
    """A first-price log that wins a quarter of its bids."""
    rng = np.random.default_rng(0)
    bid = rng.integers(20, 80, ROW_COUNT)
    won = bid >= rng.integers(1, 200, ROW_COUNT)
    columns = {"bid": bid, "won": won, "click": won & (rng.random(ROW_COUNT) < CLICK_RATE)}
    columns |= {"pctr": rng.uniform(0.15, 0.25, ROW_COUNT), "site": rng.choice(["a", "b"], ROW_COUNT)}
    pd.DataFrame(columns).to_csv(tmp_path / "bids.csv", index=False)
    return str(tmp_path / "bids.csv")


def run_command(*args):
    result = CliRunner().invoke(rtb, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("fit", [with_pctr, with_recalibrated_pctr])
def test_click_model_on_bid_log_ignores_lost_rows(bid_log_file, fit):
    test = fit(load_campaign(log=bid_log_file)).test
    assert test.pctr.mean() == pytest.approx(CLICK_RATE, abs=0.03)
    assert np.mean([decile["actual"] for decile in quality(test)["bins"]]) == pytest.approx(CLICK_RATE, abs=0.03)


@pytest.mark.slow
def test_compare_on_bid_log_reports_bounds_and_unconfirmed_share(bid_log_file):
    args = ["compare", "--log", bid_log_file, "--agent", "planner,lin,logged", "--seeds", "1", "--jobs", "1"]
    row = next(row for row in json.loads(run_command(*args, "--json"))["summary"] if row["agent"] == "planner")
    expected = replay(load_campaign(log=bid_log_file), Planner())
    assert row["versus_baseline"]["agent"] == "logged"
    for key in ("value_range", "unconfirmed", "ecpc"):
        assert row[key] == pytest.approx(expected[key])
    tables = run_command(*args)
    assert "unconfirmed share" in tables and "Revenue and ROAS" not in tables
    assert re.search("The bounds of planner.* include the result of logged", tables)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["logged", "production"])
def test_study_with_several_budgets_compares_with_logged_at_own_budget_only(bid_log_file, label, capsys):
    campaign = load_campaign(log=bid_log_file)

    def run_study(*budgets):
        return Study.run(campaign, {"planner": Planner(), label: Logged()}, budgets, baseline=label, jobs=1)

    study = run_study("0.5", "1.0", "2")
    summary = study.summary_rows()
    for row, expected in zip(summary, run_study("1.0").summary_rows(), strict=True):
        assert list(row["by_budget"]) == (["1.0"] if row["agent"] == label else ["0.5", "1.0", "2"])
        assert row | {"by_budget": None} == expected | {"by_budget": None}
    assert "means at budget 1.0 only" in render_page(study)
    print_summary(study, summary)
    assert len(capsys.readouterr().out.partition("On this log only")[2].splitlines()[1:]) in (2, 3)

    study = run_study("2", Budget.money(1))
    (row,) = study.summary_rows()
    assert (row["agent"], row["versus_baseline"], row["versus_next"]) == ("planner", None, None)
    assert f"{label} is left out" in render_page(study)


@pytest.mark.slow
def test_compare_with_censored_clicks_gives_unclear_verdict(bid_log_file):
    document = json.loads(
        run_command("compare", "--log", bid_log_file, "--agent", "planner,logged", "--jobs", "1", "--json")
    )
    difference = next(row for row in document["summary"] if row["agent"] == "planner")["versus_baseline"]
    assert difference["clicks_interval"][1] < 0  # the logged bids win every known click
    assert difference["clicks_verdict"] == "unclear"


@pytest.mark.slow
def test_train_on_bid_log_uses_logged_auction_type(bid_log_file, tmp_path):
    args = ["--agent", "sac", "--set", "updates=2", "--out", str(tmp_path / "p.safetensors"), "--json"]
    record = json.loads(run_command("train", "--log", bid_log_file, *args))
    assert "first price" in record["protocol"]
    assert record["trained_on"][0]["cost"] == load_campaign(log=bid_log_file).train.logged_cost


@pytest.mark.slow
def test_bidding_env_on_bid_log_defaults_to_logged_spend(bid_log_file):
    campaign = load_campaign(log=bid_log_file)

    def get_first_step_info(**budget):
        env = BiddingEnv(campaign, **budget)
        env.reset(seed=0)
        return env.step(0)[-1]

    assert get_first_step_info() == get_first_step_info(budget=1) != get_first_step_info(budget="1/32")


@pytest.mark.slow
def test_live_on_bid_log_bids_at_most_twice_max_logged_bid(bid_log_file):
    train = load_campaign(log=bid_log_file).train
    bid = Live(Planner(), train, budget=10**9, auctions=100).bid(0.2)
    assert 0 < bid <= 2 * train.bid.max()
