from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bidders import Lin, Logged, Mcpc, Ortb1, Pid, Planner, Rlb
from rtbcore import Budget, Campaign, InputError, Live, as_bid_log, make_protocol, replay, sweep
from rtbcore.agents.preparation import prepare_run
from rtbcore.backtest.metrics import MAX_RANKED_OVERRUN
from rtbcore.data import import_campaign, load_campaign
from rtbcore.studies import Study, compare
from tests import reference

MONEY_COLUMNS = {"value": "expected", "revenue": "earned"}
FOUR_AUCTIONS = pd.DataFrame(
    {"click": [1, 0, 1, 0], "price": [100, 400, 300, 50], "expected": [2, 0.5, 3, 0.01], "earned": [7, None, 4.5, 0]}
)


def build_shop_frame(value_scale=1.0, rows=6000):
    """Return synthetic auctions whose monetary columns are multiplied by `value_scale`."""
    rng = np.random.default_rng(1)
    pctr = rng.beta(1, 30, rows)
    basket = rng.lognormal(3, 0.8, rows) * value_scale
    click = rng.random(rows) < pctr
    price = rng.integers(1, 300, rows)
    return pd.DataFrame(
        {"click": click * 1, "price": price, "pctr": pctr, "expected": pctr * basket, "earned": click * basket}
    )


def load_with_values(frame, **columns):
    return load_campaign(log=frame, columns=MONEY_COLUMNS | columns)


def test_replay_on_values_matches_manual_calculation():
    """At λ = 0.005 the bids are 400, 100, 600 and 2, which win the first and the third auction."""
    campaign = load_campaign(train=FOUR_AUCTIONS, test=FOUR_AUCTIONS, columns=MONEY_COLUMNS)
    result = replay(campaign, Mcpc(cpc=200), money=0.45, trace=True)
    expected = {"value": 5, "optimum": 5.0625, "spend": 0.4, "expected_roas": 12.5, "revenue": 11.5, "roas": 28.75}
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["params"] == pytest.approx({"cpc": 200})
    assert result["calibration"] is result["cpc"] is None
    assert result.to_frame()["lam"][0] == pytest.approx(0.005)
    trace = result.trace.to_frame()
    assert trace["value"].tolist() == [2, 0, 3, 0]
    assert trace["revenue"].tolist() == [7, 0, 4.5, 0]
    assert "pctr" not in trace


def test_sweep_on_values_uses_money_for_input_and_output():
    campaign = load_campaign(test=FOUR_AUCTIONS, columns=MONEY_COLUMNS)
    frame = sweep(campaign, [0.005, 0.015], [Budget.money(1)], protocol=make_protocol(min_roas=15))
    assert frame["value"].tolist() == pytest.approx([5, 2])
    assert frame["expected_roas"].tolist() == pytest.approx([12.5, 20])
    assert frame["cpc_overrun"].tolist() == pytest.approx([15 / 12.5 - 1, 0])


@pytest.mark.parametrize("agent", [Lin(), Mcpc(), Ortb1(), Planner(), Pid(kp=1, ki=0.1), Rlb(horizon=50)])
@pytest.mark.parametrize("value_scale", [0.001, 137])
def test_replay_with_scaled_currency_has_same_cost(agent, value_scale):
    baseline = replay(load_with_values(build_shop_frame()), agent, "1/8")
    scaled = replay(load_with_values(build_shop_frame(value_scale)), agent, "1/8")
    assert scaled["cost"] == baseline["cost"] > 0
    for key in ("value", "optimum", "revenue", "roas"):
        assert scaled[key] == pytest.approx(baseline[key] * value_scale)


def test_replay_with_fitted_parameters_reproduces_cost():
    campaign = load_with_values(build_shop_frame())
    for agent_class in (Lin, Mcpc, Ortb1):
        fitted = replay(campaign, agent_class(), "1/8")
        assert replay(campaign, agent_class(**fitted["params"]), "1/8")["cost"] == fitted["cost"]


def test_value_unit_with_scaled_test_values_is_unchanged():
    frame = build_shop_frame()
    scaled_frame = frame.assign(expected=frame["expected"] * np.where(frame.index >= 3000, 50, 1))
    one, other = (prepare_run(load_with_values(log), make_protocol()).task for log in (frame, scaled_frame))
    assert one.value_unit == other.value_unit


def test_planner_with_binding_min_roas_meets_it():
    campaign = load_with_values(build_shop_frame())
    min_roas = 1.5 * replay(campaign, Planner(), "1/2")["expected_roas"]
    capped = replay(campaign, Planner(), "1/2", make_protocol(min_roas=min_roas))
    assert capped["expected_roas"] == pytest.approx(min_roas, rel=MAX_RANKED_OVERRUN)
    assert capped["share_of_optimum"] == pytest.approx(1, abs=0.05)


def test_replay_with_only_revenue_column_bids_on_pctr():
    frame = build_shop_frame()
    result = replay(load_with_values(frame, value=""), Lin(), trace=True)
    assert result["value"] == replay(load_campaign(log=frame), Lin())["value"]
    assert result["revenue"] == pytest.approx(frame["earned"][3000:] @ result.trace.to_frame()["won"].to_numpy())


def test_load_campaign_without_mapping_ignores_money_columns():
    test = load_campaign(log=build_shop_frame().rename(columns={"expected": "value", "earned": "revenue"})).test
    assert test.value is test.revenue is None


def test_calibration_with_value_column_uses_pctr():
    frame = build_shop_frame()
    assert (
        replay(load_with_values(frame), Lin())["calibration"] == replay(load_campaign(log=frame), Lin())["calibration"]
    )


def test_study_on_stored_values_without_pctr_matches_file_replay():
    frame = build_shop_frame().drop(columns="pctr")
    import_campaign(frame, name="shop", columns=MONEY_COLUMNS)
    stored = load_campaign("shop")
    assert not stored.test.features
    (run,) = Study.run(stored, [Planner()], seeds=1).runs
    from_file = replay(load_with_values(frame), Planner())
    assert (run["value"], run["revenue"]) == (from_file["value"], from_file["revenue"])


def test_bid_log_revenue_covers_only_wins():
    full = load_with_values(build_shop_frame())
    campaign = Campaign("kept", as_bid_log(full.train, 100), as_bid_log(full.test, 100))
    won = full.test.price <= 100
    logged = replay(campaign, Logged())
    assert logged["revenue"] == pytest.approx(full.test.revenue[won].sum())
    assert logged["value_range"] == pytest.approx([full.test.value[won].sum()] * 2)

    result = replay(campaign, Lin(), trace=True)
    known = result.trace.to_frame()[won]
    assert result["roas"] == pytest.approx(known["revenue"].sum() / (known["cost"].sum() / 1000))


def test_live_on_values_matches_replay():
    campaign = load_with_values(build_shop_frame(rows=1000))
    protocol = make_protocol(min_roas=20)
    result = replay(campaign, Planner(), "1/8", protocol)
    live = Live(Planner(), campaign.train, result.flight_budget, len(campaign.test), protocol)
    for value, price in zip(campaign.test.value, campaign.test.price, strict=True):
        live.observe(live.bid(value) >= price, price)
    assert live.totals.cost == result["cost"]
    assert live.totals.value == pytest.approx(result["value"])


def test_negative_sampling_scales_values_like_pctrs():
    frame = build_shop_frame().assign(expected=lambda frame: 40 * frame["pctr"])
    test = load_with_values(frame).test
    test = replace(test, facts=replace(test.facts, non_clicks_kept=0.1))
    value_result = replay(Campaign("a", test, test), Lin())
    pctr_result = replay(Campaign("a", *[replace(test, value=None)] * 2), Lin())
    assert value_result["optimum"] == pytest.approx(40 * pctr_result["optimum"], rel=1e-5)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (
            lambda: replay(load_with_values(build_shop_frame(), value=""), Lin(), protocol=make_protocol(min_roas=2)),
            "needs a column",
        ),
        (lambda: replay(load_with_values(build_shop_frame()), Lin(), protocol=make_protocol(max_cpc=2)), "min_roas"),
        (lambda: make_protocol(max_cpc=2, min_roas=2), "not both"),
        (lambda: replay(load_with_values(build_shop_frame()), Planner(cold_start="site")), "bid on money"),
        (lambda: load_with_values(build_shop_frame(), value="earned", revenue=""), "the outcome and no prediction"),
        (lambda: load_with_values(build_shop_frame(-1)), "between 0 and"),
        (
            lambda: replay(
                load_campaign(train=build_shop_frame(), test=build_shop_frame(1e6), columns=MONEY_COLUMNS), Lin()
            ),
            "same unit",
        ),
    ],
)
def test_invalid_value_options_raise_input_error(run, message):
    with pytest.raises(InputError, match=message):
        run()


def test_breakdown_on_values_reports_money():
    log = FOUR_AUCTIONS.assign(site=["a", "a", "b", "b"])
    campaign = load_campaign(train=log, test=log, columns=MONEY_COLUMNS, features=True)
    by_site = replay(campaign, Mcpc(cpc=200), money=1, trace=True).by("site")
    assert by_site["value"].tolist() == [3, 2]
    assert by_site["expected_roas"].tolist() == pytest.approx([10, 20])
    assert by_site["roas"].tolist() == pytest.approx([15, 70])


def test_commands_with_min_roas_report_roas(rtb, tmp_path, monkeypatch):
    monkeypatch.setattr("bidders.Mcpc.under_cap", "free")  # Unguarded, like a user's agent, so that it overruns.
    file = tmp_path / "four.csv"
    FOUR_AUCTIONS.to_csv(file, index=False)
    data = ["--train", file, "--test", file, "--column", "value=expected", "--column", "revenue=earned"]
    options = [*data, "--agent", "mcpc", "--set", "cpc=200", "--budget-money", "1", "--min-roas", "25"]

    (row,) = rtb("compare", *options, "--json").json["summary"]
    expected = {"value": 5, "expected_roas": 12.5, "revenue": 11.5, "roas": 28.75, "worst_cpc_overrun": 1}
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    for command in ("replay", "compare"):
        printed = rtb(command, *options).out
        assert "min ROAS 25" in printed and "the spend that min ROAS allows" in printed and "28.75" in printed
        assert "cost per click" not in printed


def test_study_mixing_revenue_and_clicks_raises():
    clicks = reference.make_random_campaign(rows=500)
    train, test = (replace(log, value=log.pctr.astype(float)) for log in (clicks.train, clicks.test))
    with pytest.raises(InputError, match="money has a value column and .* has none"):
        compare([clicks, replace(clicks, name="money", train=train, test=test)], [Planner()])
