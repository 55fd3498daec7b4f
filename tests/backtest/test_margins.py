"""Marginal cost and inventory exhaustion on a log with a known answer: 100 clicks at 1 each, then 100 at 4 each."""

from dataclasses import replace

import numpy as np
import pytest

from bidders import Lin, Logged
from rtbcore import Budget, Campaign, EpisodeAgent, Log, as_bid_log, make_protocol, replay, sweep
from rtbcore.studies import Study

ROW_COUNT = 400
LOG = Log.of(pctr=np.full(ROW_COUNT, 0.5), price=np.tile([500, 2000], ROW_COUNT // 2), click=np.zeros(ROW_COUNT, int))
CAMPAIGN = Campaign("two prices", LOG, LOG)
LOW_PRICE_LAMBDA = 0.5 / 1000
WIN_ALL_LAMBDA = 0.5 / 3000
BUDGETS = [Budget.money(money) for money in (500, 50, 100, 1000, 2000)]  # not in order


class TwoLambdaAgent(EpisodeAgent):
    random = False

    def fit(self, task):
        self.lam = LOW_PRICE_LAMBDA if task.budget <= 100_000 else WIN_ALL_LAMBDA

    def act(self, state):
        return self.lam


def assert_margins(rows):
    assert list(rows["value"]) == pytest.approx([200, 50, 100, 200, 200])
    assert list(rows["marginal_cpc"]) == pytest.approx([4, np.nan, 1, np.nan, np.nan], nan_ok=True)
    assert list(rows["log_ran_out"]) == [False, False, False, True, True]


def test_sweep_best_rows_have_marginal_cpc():
    frame = sweep(CAMPAIGN, [LOW_PRICE_LAMBDA, WIN_ALL_LAMBDA], BUDGETS)
    assert_margins(frame[frame["best"]])
    assert frame["marginal_cpc"][~frame["best"]].isna().all()


def test_study_by_budget_has_marginal_cpc():
    rows = Study.run(CAMPAIGN, [TwoLambdaAgent()], BUDGETS, seeds=1).by_budget()
    assert_margins(rows)
    assert list(rows["cpc"]) == pytest.approx([2.5, 1, 1, 2.5, 2.5])
    assert list(rows["ran_out_on"]) == [[], [], [], ["two prices"], ["two prices"]]


def test_sweep_with_value_column_has_marginal_roas():
    log = replace(LOG, value=np.full(ROW_COUNT, 3.0))
    frame = sweep(Campaign("money", log, log), [3 / 1000, 3 / 3000], BUDGETS[:3])
    best = frame[frame["best"]]
    assert list(best["marginal_roas"]) == pytest.approx([1.5, np.nan, 6], nan_ok=True)
    assert best["marginal_cpc"].isna().all()


@pytest.mark.parametrize("cap", [{"max_cpc": 1}, {"max_bid": 1000}])
def test_unspendable_share_excludes_budget_withheld_by_cap(cap):
    protocol = make_protocol(**cap)
    assert not replay(CAMPAIGN, TwoLambdaAgent(), protocol=protocol, money=400)["log_ran_out"]
    assert replay(CAMPAIGN, TwoLambdaAgent(), protocol=protocol, money=1000).unspendable_share == 0.5


def test_sweep_beyond_logged_bids_reports_exhausted_inventory():
    log = Log.of(np.full(ROW_COUNT, 0.5), np.tile([500, 2000, 2000, 2000], ROW_COUNT // 4), np.zeros(ROW_COUNT, int))
    bid_log = as_bid_log(log, 1000)
    campaign = Campaign("bids", bid_log, bid_log)
    assert not replay(campaign, Logged())["log_ran_out"]

    frame = sweep(campaign, [LOW_PRICE_LAMBDA, 1e-7], ["1", "100"])
    logged_budget_row, large_budget_row = frame[frame["best"]].to_dict("records")
    assert (
        logged_budget_row["value_low"],
        logged_budget_row["value_high"],
        logged_budget_row["unconfirmed"],
        logged_budget_row["log_ran_out"],
    ) == (50, 50, 0, False)
    assert (large_budget_row["value_high"], large_budget_row["unconfirmed"], large_budget_row["log_ran_out"]) == (
        200,
        0.75,
        True,
    )


def test_replay_with_mostly_unconfirmed_value_reports_exhausted_inventory():
    log = Log.of(np.full(ROW_COUNT, 0.5), np.tile([500, 2000, 2000, 2000], ROW_COUNT // 4), np.zeros(ROW_COUNT, int))
    bid_log = as_bid_log(log, np.where(np.arange(ROW_COUNT) == 0, 10**6, 1000))  # one bid reaches every price
    result = replay(Campaign("bids", bid_log, bid_log), TwoLambdaAgent(), "6")
    assert result.unspendable_share == 0 and result["unconfirmed"] > 0.5 and result["log_ran_out"]


def test_unspendable_share_ignores_imputed_prices_far_above_logged_bids():
    log = Log.of(np.full(ROW_COUNT, 0.5), np.tile([500, 2000, 2000, 2000], ROW_COUNT // 4), np.zeros(ROW_COUNT, int))
    bid_log = as_bid_log(log, 1000)
    result = replay(Campaign("bids", bid_log, bid_log), Lin(b0=1000), "6")
    assert result.optimum.cost == result.flight_budget and result.unspendable_share > 0.2 and result["log_ran_out"]


@pytest.mark.parametrize(
    "command",
    [["replay", "--agent", "lin"], ["sweep"], ["compare", "--agent", "lin", "--seeds", 1]],
    ids=lambda c: c[0],
)
def test_commands_with_excess_budget_report_exhausted_inventory(rtb, log_file, command):
    assert "The log's inventory is exhausted" in rtb(*command, "--log", log_file, "--budget", "2").out
    assert "inventory is exhausted" not in rtb(*command, "--log", log_file, "--budget", "1/2").out


@pytest.mark.parametrize("command", [["sweep", "--lambdas", "1.6e-4:5e-4:2"], ["compare", "--agent", "planner"]])
def test_tables_with_several_budgets_show_marginal_cpc(rtb, tmp_path, command):
    (tmp_path / "log.txt").write_text("0 500 0.5\n" * 2 * ROW_COUNT)
    out = rtb(*command, "--log", tmp_path / "log.txt", "--budget-money", "400,50").out
    assert "marginal CPC" in out and "Observed clicks are too few" in out
    larger = next(line for line in out.splitlines() if line.endswith("log exhausted"))
    assert larger.removesuffix("log exhausted").split()[-6:] == ["400", "200.00", "200.0", "0", "1.00", "1.00"]
