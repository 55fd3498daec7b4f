"""The forecast that `planner` and the guard use where the cap is a soft target."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidders import Lin, Planner
from rtbcore import Campaign, Live, Log, make_protocol, replay
from rtbcore.agents.levels import Levels, compute_levels
from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.pacing.scenarios import LevelForecast, Scenarios
from rtbcore.pacing.score_search import (
    LATER_STRIDE,
    POINT_COUNT,
    STEP,
    FlightTotals,
    ResponseCurves,
    find_best_log_scale,
)

DAY = 86_400_000


def compute_reference_shares(response, totals, auctions, forecast):
    """Return for each first log scale the mean over the scenarios of its best score, relative to the scenario's."""

    def compute_curves(count, pctr, price):
        first = round((pctr - price - response.start) / STEP)
        cost = math.exp(price) * response.cost[first : first + POINT_COUNT]
        return count * np.array([cost, math.exp(pctr) * response.value[first : first + POINT_COUNT]], float)

    shares = []
    for pctrs, prices in zip(forecast.pctr, forecast.price, strict=True):
        parts = list(map(compute_curves, auctions * (1 - forecast.persistence), pctrs, prices))
        now = compute_curves(auctions @ forecast.persistence, forecast.current_pctr, forecast.current_price) + parts[0]
        later_cost, later_value = sum(parts[1:])[:, ::LATER_STRIDE]
        scores = []
        for cost, value in now.T:
            bought_now = min(1, totals.budget_left / cost)
            bought_later = np.minimum(1, (totals.budget_left - bought_now * cost) / later_cost)
            all_value = totals.value + bought_now * value + bought_later * later_value * forecast.discount
            scores.append(
                compute_soft_score(all_value, totals.cost + bought_now * cost + bought_later * later_cost, 1).max()
            )
        shares.append(np.array(scores) / max(scores))
    return np.mean(shares, axis=0)


@given(
    totals=st.builds(FlightTotals, st.floats(0, 1), st.floats(0, 1), st.sampled_from([0.2, 1.0, 1e9])),
    seed=st.integers(0, 2**32),
)
def test_find_best_log_scale_matches_reference_search(totals, seed):
    rng = np.random.default_rng(seed)
    entries = STEP * np.arange(-100, 300)
    added_value = np.exp(-((entries - 2.5) ** 2)) / 50
    added_cost = added_value * np.exp(entries - 2)
    response = ResponseCurves(
        entries[0], added_cost.cumsum().astype(np.float32), added_value.cumsum().astype(np.float32)
    )
    forecast = LevelForecast(0.3, -0.1, np.array([0.9, 0.5, 0, 0]), *rng.normal(0, 0.4, (2, 5, 4)), discount=0.9)
    auctions = rng.random(4)

    shares = compute_reference_shares(response, totals, auctions, forecast)
    best_point = round(find_best_log_scale(response, 0.0, totals, auctions, forecast) / STEP)
    assert shares[best_point] == pytest.approx(shares.max(), rel=1e-5)
    assert shares.min() < 0.999 * shares.max()  # The choice matters.


def test_levels_with_empty_episodes_are_interpolated():
    log = Log.of([0.1, 0.3, 0.8], [1, 3, 0], [0, 0, 0])
    levels = compute_levels(log, np.array([0, 2, 2, 3, 3]))
    assert np.exp(levels.pctr) == pytest.approx([0.2, 0.4, 0.8, 0.8])
    assert np.isfinite(levels.price).all()


def test_scenarios_with_peers_estimate_level_persistence():
    levels = np.random.default_rng(0).normal(size=(48, 4)).repeat(6, axis=1)
    scenarios = Scenarios(Levels(levels[0], levels[0]), Levels(levels, levels / 4), episodes=24)
    scenarios.observe_pctr(7, pctr_level=2.0)
    forecast = scenarios.predict_levels(slice(8, 24))
    assert forecast.persistence[:4] == pytest.approx(1)
    assert forecast.persistence[4:].max() < 0.15
    assert forecast.current_price == pytest.approx(0.5)
    assert abs(forecast.pctr.mean()) < 0.3


def make_days(seed, count=1, first=0, pctr_factor=1.0, price_factor=1.0, rows=9600):
    """Return `count` days of a stationary market, in which a conversion costs 0.1 of money on average."""
    rng = np.random.default_rng(seed)
    pctr = pctr_factor * rng.lognormal(-7, 0.6, count * rows)
    price = price_factor * rng.lognormal(4.5, 0.3, count * rows) * 1000
    time = (20_000 + first) * DAY + np.arange(count * rows) * DAY // rows
    return replace(Log.of(pctr, price.astype(int), np.zeros(count * rows), time), scale=10**6)


@pytest.mark.parametrize("target", [0.02, 0.05, 1])
@pytest.mark.parametrize("shift", [{}, {"pctr_factor": 2.5}, {"price_factor": 0.5}, {"price_factor": 1.6}])
def test_planner_with_shifted_test_days_is_near_best_score(target, shift):
    campaign = Campaign("calm", make_days(0), make_days(1, count=2, first=1, **shift))
    result = replay(campaign, Planner(), "1/4", make_protocol("auctionnet", max_cpc=target))
    assert 0.9 < result["share_of_optimum"] <= 1


def test_planner_with_delayed_outcomes_is_near_best_score():
    campaign = Campaign("calm", make_days(0), make_days(1, first=1))
    assert (
        replay(campaign, Planner(), "1/4", make_protocol("auctionnet", max_cpc=1, delay=6))["share_of_optimum"] > 0.95
    )


def test_guard_with_overbidding_agent_restores_score():
    campaign = Campaign("calm", make_days(0), make_days(1, first=1))
    protocol = make_protocol("auctionnet", max_cpc=0.04)
    unguarded = Lin(b0=1)
    unguarded.under_cap = "free"
    assert replay(campaign, unguarded, 1, protocol)["share_of_optimum"] < 0.6
    assert replay(campaign, Lin(b0=1), 1, protocol)["share_of_optimum"] > 0.95


def test_guard_with_zero_training_value_spends_nothing():
    campaign = Campaign("worthless", make_days(0, pctr_factor=0), make_days(1, first=1))
    assert replay(campaign, Lin(), "1/4", make_protocol("auctionnet", max_cpc=0.05))["spend"] == 0


def test_target_forecast_after_save_and_load_bids_identically(tmp_path):
    train, test = make_days(0), make_days(1, first=1, rows=960)
    live = Live(Planner(), train, test.cost // 4, protocol=make_protocol("auctionnet", max_cpc=0.05))
    requests = list(zip(test.pctr.tolist(), test.price.tolist(), test.time.tolist(), strict=True))

    def run_requests(host, batch):
        bids = []
        for pctr, price, time in batch:
            bids.append(host.bid(pctr, time))
            host.observe(bids[-1] >= price, price)
        return bids

    run_requests(live, requests[:500])
    live.save(tmp_path / "state")
    assert run_requests(Live.load(tmp_path / "state", Planner(), train), requests[500:]) == run_requests(
        live, requests[500:]
    )
