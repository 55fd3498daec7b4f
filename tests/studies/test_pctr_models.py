import numpy as np
import pandas as pd
import pytest

from bidders import Mcpc, Planner
from rtbcore import Budget, Campaign, as_bid_log, make_protocol
from rtbcore.data import import_campaign, load_pctr_models
from rtbcore.intervals import Z_CRITICAL
from rtbcore.studies import compare_pctrs


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(2)
    rows = 8000
    true = rng.beta(0.5, 12, rows) / 2
    click = (rng.random(rows) < true) * 1
    models = {"true": true, "same": true, "high": 3 * true, "shuffled": rng.permutation(true)}
    return pd.DataFrame({"click": click, "price": rng.integers(50, 150, rows), "earned": 20 * click, **models})


def get_verdicts(comparison):
    return {(row["agent"], row["pctr"]): row["versus"]["verdict"] for row in comparison.summary if row["versus"]}


@pytest.mark.parametrize("max_cpc", [None, 2])
def test_compare_pctrs_finds_shuffled_model_worse_and_scaled_model_unclear(frame, max_cpc):
    models = load_pctr_models(["true", "same", "high", "shuffled"], log=frame)
    comparison = compare_pctrs(models, [Planner(), Mcpc()], ["1/4"], protocol=make_protocol(max_cpc=max_cpc))
    expected = {"same": "unclear", "high": "unclear", "shuffled": "worse"}
    for agent in ("planner", "mcpc"):
        assert {model: get_verdicts(comparison)[agent, model] for model in expected} == expected
    test = frame[4000:]
    assert comparison.calibration == pytest.approx({name: test[name].sum() / test["click"].sum() for name in models})


def compare_on_small_log(second_half_price, **columns):
    """Compare two models that each favour half of the auctions. The first half has 2 clicks, and the second 16."""
    halves = np.repeat([0, 1], 20)
    click = np.concatenate([np.arange(20) < 2, np.arange(20) < 16]) * 1
    log = pd.DataFrame(
        {
            "click": click,
            "price": np.where(halves, second_half_price, 10),
            "a": np.where(halves, 1e-6, 0.5),
            "b": np.where(halves, 0.5, 1e-6),
            "earned": click * np.where(halves, 0.1, 30),
        }
    )
    models = load_pctr_models(["a", "b"], train=log, test=log, columns=columns)
    return compare_pctrs(models, [Mcpc(cpc=1000)], [Budget.money(100)]).summary[1]["versus"]


def test_compare_pctrs_by_clicks_matches_hand_calculation():
    versus = compare_on_small_log(second_half_price=10)
    assert (versus["difference"], versus["verdict"]) == (14, "better")
    assert versus["interval"] == pytest.approx([14 - Z_CRITICAL * 18**0.5, 14 + Z_CRITICAL * 18**0.5], rel=1e-4)


def test_compare_pctrs_with_revenue_column_decides_by_revenue():
    versus = compare_on_small_log(second_half_price=10, revenue="earned")
    margin = Z_CRITICAL * (2 * 30**2 + 16 * 0.1**2) ** 0.5
    assert versus["interval"] == pytest.approx([-58.4 - margin, -58.4 + margin], rel=1e-4)
    assert versus["verdict"] == "unclear"


def test_compare_pctrs_with_lead_due_to_spend_is_unclear():
    versus = compare_on_small_log(second_half_price=80)
    assert (versus["difference"], versus["verdict"], versus["lead_is_bought"]) == (14, "unclear", True)


@pytest.mark.slow
@pytest.mark.parametrize("auction", ["second", "first"])
def test_compare_pctrs_on_bid_log_does_not_favour_logging_model(frame, auction):
    models = load_pctr_models(["shuffled", "true"], log=frame)
    logging_model = models["shuffled"]

    def make_bid_log_campaign(campaign):
        splits = [(campaign.train, logging_model.train), (campaign.test, logging_model.test)]
        return Campaign("kept", *(as_bid_log(log, 60 + bidder.pctr * 3000, auction) for log, bidder in splits))

    comparison = compare_pctrs(
        {name: make_bid_log_campaign(campaign) for name, campaign in models.items()}, [Planner()], ["1/4"]
    )
    assert get_verdicts(comparison) == {("planner", "true"): "better"}
    assert comparison.runs[0]["auction"] == auction


def test_load_pctr_models_excludes_model_columns_from_features(frame):
    import_campaign(frame, name="shop", drop=["earned"])
    for source in ({"name": "shop"}, {"log": frame, "features": True, "drop": ["earned"]}):
        for campaign in load_pctr_models(["True", "shuffled"], **source).values():
            assert list(campaign.train.features) == list(campaign.test.features) == ["high", "same"]


def test_compare_command_with_pctrs_agrees_on_file_and_store(rtb, frame, tmp_path):
    file = tmp_path / "shop.csv"
    frame.to_csv(file, index=False)
    options = ["--pctr", "true,shuffled", "--budget", "1/4"]
    from_file = rtb("compare", "--log", file, "--column", "revenue=earned", *options, "--json").json
    assert from_file["decided_by"] == "revenue"
    assert from_file["summary"][1]["revenue"] == 20 * from_file["summary"][1]["clicks"]

    rtb("data", "import", file, "--column", "revenue=earned")
    assert rtb("compare", "--campaign", "shop", *options, "--json").json["summary"] == from_file["summary"]
    printed = rtb("compare", "--campaign", "shop", *options).out
    assert "planner at 1/4: shuffled is worse than true, revenue -" in printed

    assert "two different columns" in rtb("compare", "--log", file, "--pctr", "true", fails=True).err
    for data in (["--log", file], ["--campaign", "shop"]):
        assert "no column 'nope'" in rtb("compare", *data, "--pctr", "true,nope", fails=True).err
