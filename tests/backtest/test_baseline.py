"""The logged baseline of a bid log, and `gain` and `saving` against it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidders import Bslb, Lin, Logged, Pid, Planner
from rtbcore import Budget, Campaign, InputError, as_bid_log, make_protocol, replay, sweep
from rtbcore.auction.totals import Totals
from rtbcore.backtest.baseline import MAX_SEARCH_REPLAYS, compute_saving
from rtbcore.utils.time_zones import DAY
from tests.backtest.test_bid_logs import PriceRecorder
from tests.prices.markets import make_noisy_bids, make_slot_log

DAY_ROWS = 600
DAY_LEVELS = [5000, 5000, 2000, 9000, 0, 5000]  # the logged bidder's, on two training days and four test days


def make_uneven_campaign(auction="second"):
    log = make_slot_log(rows=DAY_ROWS * len(DAY_LEVELS))
    log = replace(log, time=20_000 * DAY + np.arange(len(log)) * DAY // DAY_ROWS, features={})
    log = as_bid_log(log, make_noisy_bids(log, np.repeat(DAY_LEVELS, DAY_ROWS)), auction)
    return Campaign("uneven", log[: 2 * DAY_ROWS], log[2 * DAY_ROWS :])


@pytest.mark.parametrize("auction", ["second", "first"])
@pytest.mark.parametrize(
    "protocol", ["paper", "rlb", "zhang", "daily", make_protocol(max_bid=9, max_cpc=0.1, auction="second")]
)
def test_logged_agent_under_any_protocol_and_budget_has_log_totals(auction, protocol):
    campaign = make_uneven_campaign(auction)
    test = campaign.test
    result = replay(campaign, Logged(), "1/2", protocol, trace=True)
    cost = (test.bid if auction == "first" else test.price)[test.won == 1].sum()
    assert result.totals == pytest.approx((test.won.sum(), test.clicks, cost, test.pctr[test.won == 1].sum()))
    assert (result["budget"], result["gain"], result["saving"]) == (cost, 0, 0)
    assert result.trace.to_frame()["cost"].sum() == cost


@pytest.mark.parametrize("agent", [Planner(), Bslb(), Pid(kp=0.1, ki=0.4), Lin()], ids=lambda agent: agent.name)
def test_default_daily_budget_equals_each_days_logged_spend(agent):
    campaign = make_uneven_campaign()
    result = replay(campaign, agent, protocol="daily", saving=False)
    logged = replay(campaign, Logged(), protocol="daily")
    day_costs = (campaign.test.price * campaign.test.won).reshape(-1, DAY_ROWS).sum(axis=1)
    assert (result.episodes["cost"].sum(axis=1) + result.episodes["budget_left"][:, -1] == day_costs).all()
    assert result["gain"] == pytest.approx(result["value"] / logged["value"] - 1)
    assert max(result["value"], logged["value"]) <= result["optimum"]


@pytest.mark.parametrize("carry_over", [False, True])
def test_sweep_with_uneven_daily_budgets_matches_replay(carry_over):
    campaign, protocol = make_uneven_campaign(), make_protocol("daily", carry_over=carry_over)
    (row,) = sweep(campaign, [1e-4], ["2/3"], protocol=protocol).to_dict("records")
    result = replay(campaign, PriceRecorder(), "2/3", protocol)
    assert (row["cost"], row["budget"], row["optimum"]) == (result["cost"], result["budget"], result["optimum"])
    with pytest.raises(InputError, match="mixes money"):
        sweep(campaign, [1e-4], [1, Budget.money(5)], protocol=protocol)


def test_gain_and_saving_at_other_budget_are_none():
    campaign = make_uneven_campaign()
    same_total = Budget.money(f"{campaign.test.logged_cost}/4000")
    for result in (replay(campaign, Planner(), 2), replay(campaign, Planner(), same_total, "daily")):
        assert (result["gain"], result["saving"]) == (None, None)


def test_replay_at_budget_less_saving_wins_logged_value():
    campaign = make_uneven_campaign()
    saving = replay(campaign, Planner())["saving"]
    assert saving > 0.05
    assert replay(campaign, Planner(), 1 - saving)["value"] == pytest.approx(replay(campaign, Logged())["value"], 0.015)


@settings(derandomize=True, max_examples=50)
@given(elasticity=st.floats(0.2, 1), saving=st.floats(-1, 0.8))
def test_compute_saving_on_power_law_finds_exact_spend(elasticity, saving):
    factors = []

    def replay_at(factor):
        factors.append(factor)
        return Totals(1, 0, 1e6 * factor, factor**elasticity)

    found = compute_saving(replay_at, Totals(1, 0, 1e6, 1.0), (1 - saving) ** elasticity, 10**6)
    assert found == pytest.approx(saving, abs=0.01)
    assert len(factors) <= MAX_SEARCH_REPLAYS


def test_compute_saving_with_unreachable_value_returns_none():
    won = Totals(1, 0, 500, 1.0)
    assert compute_saving(lambda factor: won, won, 2.0, 1000) is None
