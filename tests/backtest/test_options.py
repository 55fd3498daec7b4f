"""Validation of market options, budgets and bid caps against the log."""

from dataclasses import replace

import numpy as np
import pytest

from bidders import Const, Planner
from rtbcore import Campaign, InputError, Log, Rules, make_protocol, replay
from tests import reference


@pytest.fixture(scope="module")
def campaign():
    return reference.make_random_campaign(rows=4000)


def test_make_protocol_disables_each_market_option():
    on = {"auction": "first", "floors": True, "max_cpc": 3, "delay": 2, "timezone": "+08:00", "carry_over": True}
    off = {"auction": "second", "floors": False, "max_cpc": None, "delay": 0, "timezone": None, "carry_over": False}
    all_on = make_protocol("daily", **on)
    assert make_protocol(all_on) == all_on
    assert make_protocol(all_on, **off).market() == make_protocol("daily").market()
    for name in on:
        others = {other: value for other, value in on.items() if other != name}
        assert make_protocol(all_on, **{name: off[name]}).market() == make_protocol("daily", **others).market()


@pytest.mark.parametrize("off", [False, 0, np.False_])
def test_planner_with_falsy_shade_has_no_shading(campaign, off):
    result = replay(campaign, Planner(shade=off), protocol=make_protocol(auction="first"))
    assert result.agent.shading is None


def test_planner_with_string_shade_raises():
    with pytest.raises(InputError, match="True or False"):
        Planner(shade="false")


def test_result_supports_membership_and_dict_conversion(campaign):
    result = replay(campaign, Const())
    assert "value" in result
    assert "unknown_key" not in result
    assert dict(result) == result.to_dict()


@pytest.mark.parametrize(
    "command", ["replay --agent lin --budget 500", "sweep --budget 1/2,32", "compare --agent lin --budget 1e3"]
)
def test_budget_share_far_above_market_fails(rtb, log_file, command):
    assert "--budget-money" in rtb(*command.split(), "--log", log_file, fails=True).err


def test_budget_share_slightly_above_market_is_accepted(campaign):
    assert replay(campaign, Const(), budget=4)["budget"] == 4 * campaign.train.cost


@pytest.mark.parametrize("factor", [20, 1000, 10**6])
def test_published_bid_cap_below_market_prices_raises(campaign, factor):
    log = Log.of(campaign.test.pctr, campaign.test.price.astype(int) * factor, campaign.test.click)
    with pytest.raises(InputError, match="cap of 300"):
        replay(Campaign("micros", log, log), Const(), protocol="rlb")


def test_custom_bid_cap_limits_cost(campaign):
    protocol = replace(make_protocol("rlb"), rules=Rules(cap=10))
    result = replay(campaign, Const(), protocol=protocol)
    assert 0 < result["cost"] <= 10 * result["impressions"]
