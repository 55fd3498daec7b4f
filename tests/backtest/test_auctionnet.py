"""Replays that follow AuctionNet's offline evaluation, from the files to the commands."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bidders import Lin, Logged, Rlb
from rtbcore import Budget, InputError, make_protocol, replay, sweep
from rtbcore.data import import_campaign, list_campaigns, load_campaign, read_log
from rtbcore.data.tables import sources
from rtbcore.studies import Study
from tests import STORED


def make_periods(numbers=(7, 8), advertisers=(3,), steps=range(48), per_step=10, budget=400, target=2):
    """Build an AuctionNet log. Bids are 3 × pValue, so they exceed the target CPA. Prices are exact in binary."""
    frames = []
    for number in numbers:
        for advertiser in advertisers:
            rng = np.random.default_rng([number, advertiser, 1])
            step = np.repeat(steps, per_step + number % 2)
            probability = rng.integers(0, 32, len(step)) / 64
            columns = {
                "deliveryPeriodIndex": float(number),
                "advertiserNumber": float(advertiser),
                "budget": budget + advertiser,
                "CPAConstraint": target,
                "timeStepIndex": step,
                "pValue": probability,
                "bid": 3 * probability,
                "conversionAction": 0,
                "leastWinningCost": rng.integers(32, 80, len(step)) / 64,
            }
            frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def compute_reference_score(conversions, spend, target):
    return conversions * min(1, (target * conversions / spend) ** 2) if conversions else 0


def test_replay_auctionnet_defaults_match_offline_evaluation_per_period():
    frame = make_periods(numbers=(5, 6, 8, 11))
    campaign = load_campaign(log=frame)
    result = replay(campaign, Logged())

    test = frame[frame.deliveryPeriodIndex >= 8].assign(click=campaign.test.click)
    assert (test.bid == test.leastWinningCost).any()
    won = test[test.bid >= test.leastWinningCost].groupby("deliveryPeriodIndex").sum()
    assert result.episodes["auctions"].tolist() == [[10] * 48, [11] * 48]
    assert (result["source"], result["protocol"], result["max_cpc"]) == ("simulated", "auctionnet", 2)
    assert (result["budget"], result["spend"]) == (2 * 403_000, won.leastWinningCost.sum())
    for key, conversions in (("score", won.click), ("expected_score", won.pValue)):
        assert result[key] == pytest.approx(
            sum(map(compute_reference_score, conversions, won.leastWinningCost, [2, 2]))
        )
    assert result["expected_score"] < result["value"]
    assert result["share_of_optimum"] == pytest.approx(result["expected_score"] / result["optimum"])


@pytest.mark.parametrize("target", [0.5, 1.5, 2, 2.5, 9])
@pytest.mark.parametrize("budget", [20, 400])
def test_optimum_under_soft_cap_equals_best_frontier_score(target, budget):
    frame = make_periods(numbers=[8], per_step=2, target=target)
    result = replay(load_campaign(test=frame), Logged(), money=budget)

    by_efficiency = frame.iloc[np.argsort(-frame.pValue / frame.leastWinningCost)]
    costs = np.append(0, by_efficiency.leastWinningCost.cumsum())
    values = np.append(0, by_efficiency.pValue.cumsum())
    spends = np.linspace(0, min(budget, costs[-1]), 20_001)
    best = max(map(compute_reference_score, np.interp(spends, costs, values), spends, [target] * len(spends)))
    assert best <= result["optimum"] * (1 + 1e-6)
    assert result["optimum"] == pytest.approx(best, rel=2e-3)


def test_replay_explicit_options_override_auctionnet_defaults():
    campaign = load_campaign(log=make_periods())
    result = replay(campaign, Logged(), protocol=make_protocol(max_cpc=5, episodes=100), money=7)
    assert [result[key] for key in ("protocol", "max_cpc", "episodes", "budget")] == ["auctionnet", 5, 100, 7000]
    assert replay(campaign, Logged(), "1/2")["budget"] == pytest.approx(campaign.train.cost / campaign.train.scale / 2)
    whole = replay(campaign, Logged(), protocol="whole").to_dict()
    assert (whole["source"], whole["episodes"], whole["max_cpc"], "score" in whole) == ("simulated", 100, None, False)


def test_period_budget_is_prorated_only_when_split():
    assert replay(load_campaign(log=make_periods(steps=[0])), Logged())["budget"] == 403_000
    assert replay(load_campaign(log=make_periods(steps=[5, 6])), Logged())["budget"] == 403_000
    half = replay(load_campaign(log=make_periods(numbers=[8])), Logged())
    assert (half["auctions"], half["budget"]) == (240, 403_000 / 2)


def test_replay_rejects_varying_constraints_and_allows_missing_ones():
    varying = load_campaign(test=pd.concat([make_periods([7]), make_periods([8], budget=10, target=3)]))
    with pytest.raises(InputError, match=r"target varies from 2 to 3 .* `max_cpc=`"):
        replay(varying, Logged(), money=1)
    with pytest.raises(InputError, match=r"budget varies from 13 to 403 .* `money=`"):
        replay(varying, Logged(), protocol=make_protocol(max_cpc=1))
    last_only = replace(varying, test=varying.test[528:])
    assert replay(last_only, Logged())["budget"] == 13_000

    without_constraints = load_campaign(
        log=make_periods().drop(columns=["budget", "CPAConstraint", "conversionAction"])
    )
    pooled = load_campaign(log=make_periods(advertisers=(1, 2)), advertiser="all")
    for campaign in (without_constraints, pooled):
        assert replay(campaign, Logged()).to_dict() == replay(campaign, Logged(), "1/32").to_dict()
        assert replay(campaign, Logged())["max_cpc"] is None


def test_conversions_sampled_from_pvalue_are_independent_of_reader(tmp_path, monkeypatch):
    frame = make_periods(advertisers=(3, 4))
    log = load_campaign(test=frame, advertiser=4).test
    assert not log.click[log.pctr == 0].any()
    assert abs(log.clicks - log.pctr_sum) < 3 * log.pctr_sum**0.5

    monkeypatch.setattr(sources, "BLOCK_BYTES", 2000)
    last_period = frame[(frame.advertiserNumber == 4) & (frame.deliveryPeriodIndex == 8)]
    last_period.drop(columns="conversionAction").to_csv(tmp_path / "a.csv", index=False)
    assert read_log(tmp_path / "a.csv").click.tolist() == log.click[-480:].tolist()
    assert load_campaign(test=frame, advertiser=4, columns={"pctr": "pValue"}).test.clicks == log.clicks
    assert load_campaign(test=frame, advertiser=4, columns={"click": "conversionAction"}).test.clicks == 0


@pytest.mark.slow
def test_replay_agent_without_cap_support_ignores_target_cpa():
    campaign = load_campaign(log=make_periods())
    agent = Rlb(horizon=100)
    result = replay(campaign, agent)
    assert result.totals == replay(campaign, agent, protocol=make_protocol("daily", episodes=48), money=403).totals
    assert result.agent.table.ctr == pytest.approx(campaign.train.pctr.mean())
    first, second = Study.run(campaign, [agent, Lin()], jobs=1).summary_rows()
    assert (first["agent"], second["over_cap"], second["score"]) == ("lin", False, result["score"])
    assert first["expected_score"] > second["expected_score"] and result["value"] > replay(campaign, Lin())["value"]


def test_sweep_under_soft_cap_matches_replay_scores():
    campaign = load_campaign(log=make_periods(numbers=(5, 6, 8, 11)))
    lambdas = 1 / (1000 * np.array([2.2, 3.001, 6]))
    frame = sweep(campaign, lambdas, [Budget.money(403)])
    logged = replay(campaign, Logged())
    for key in ("score", "expected_score", "optimum", "share_of_optimum"):
        assert frame[key][1] == pytest.approx(logged[key])
    assert frame["best"].idxmax() == frame["expected_score"].idxmax()


def test_import_auctionnet_keeps_constraints_and_simulated_source(home):
    frame = make_periods(advertisers=(3, 4))
    assert import_campaign(frame, name="all", advertiser="all").source == "simulated"
    assert json.loads((home / "campaigns/all/entry.json").read_text())["version"] == 5
    stored = replay(load_campaign("all", advertiser=4, source="simulated"), Logged()).to_dict()
    assert stored == replay(load_campaign(log=frame, advertiser=4), Logged()).to_dict() | {"campaign": "all"}
    with pytest.raises(InputError, match="simulated by AuctionNet"):
        load_campaign("all", advertiser=4, source="real")


def test_load_campaign_of_store_version_3_replays(home):
    shutil.copytree(STORED / "store-v3", home / "campaigns/a")
    result = replay(load_campaign("a"), Logged())
    assert list_campaigns()[0].source == result["source"] == "simulated"
    assert [result[key] for key in ("auctions", "budget", "max_cpc", "spend", "score")] == [2, 5000, 0.5, 1, 0.25]


@pytest.mark.slow
def test_commands_on_auctionnet_print_scores(rtb, tmp_path):
    make_periods().to_csv(tmp_path / "days.csv", index=False)
    assert "simulated data, by AuctionNet" in rtb("data", "import", tmp_path / "days.csv").err
    rlb = "rlb --set horizon=100"
    for command in (f"replay --agent {rlb}", f"compare --max-cpc 3 --agent lin,{rlb}", "sweep"):
        output = rtb(*command.split(), "--campaign", "days")
        assert "days (SIMULATED data), protocol auctionnet, target" in output.out and "expected score" in output.out
        assert "by AuctionNet" in output.err and "Using synthetic data" not in output.err
