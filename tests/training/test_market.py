"""The model, simulator and controller for a market with a soft target."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtbcore import Formula, Log, make_protocol
from rtbcore.agents.preparation import prepare_run
from rtbcore.agents.state import Episode, Flight, State
from rtbcore.competition.rules import CompetitionProtocol
from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.training.market_controller import MarketController
from rtbcore.training.market_model import NORMAL_SCORES, find_jumps, fit_correlation, fit_market_model
from rtbcore.training.market_observation import create_day_stats, observe_requests, predict_outcome
from rtbcore.training.market_simulator import MarketSimulator, find_best_score
from rtbcore.utils.time_zones import DAY

EPISODES = 12


def make_log(days=8, rows_per_episode=200, seed=0):
    """Return a log whose pCTR level is drawn anew every four episodes."""
    rng = np.random.default_rng(seed)
    row_count = days * EPISODES * rows_per_episode
    means = rng.uniform(0.01, 0.05, days * EPISODES // 4).repeat(4 * rows_per_episode)
    pctr = means * rng.uniform(0.2, 1.8, row_count)
    times = np.arange(row_count) * days * DAY // row_count
    return replace(Log.of(pctr, rng.integers(500, 1500, row_count), rng.random(row_count) < pctr), time=times)


def make_task(protocol="auctionnet"):
    return prepare_run(make_log(), make_protocol(protocol, episodes=EPISODES, max_cpc=15), 100_000).task


def test_fit_correlation_recovers_autoregression_and_jumps():
    episodes = np.arange(24)
    expected = 0.98 ** np.abs(episodes[:, None] - episodes) * (episodes[:, None] // 10 == episodes // 10)
    series = np.random.default_rng(0).multivariate_normal(np.zeros(24), expected, 1000)
    series[::7, 3::5] = np.nan
    is_jump = find_jumps(series)
    assert np.flatnonzero(is_jump).tolist() == [0, 10, 20]
    assert fit_correlation(series, is_jump) == pytest.approx(expected, abs=0.05)


def test_fit_correlation_of_periodic_series_is_negative_at_half_period():
    rng = np.random.default_rng(0)
    series = np.sin(2 * np.pi * (np.arange(48) / 24 + rng.random((48, 1)))) + rng.normal(0, 0.1, (48, 48))
    is_jump = find_jumps(series)
    assert is_jump.sum() == 1
    assert fit_correlation(series, is_jump)[0, 12] < -0.7


def test_predict_outcome_matches_training_rows():
    task = make_task()
    pctr, price = task.log.pctr[:800], task.log.price[:800]
    lam = pctr.mean() / 1000
    is_won = pctr / lam >= price
    model = fit_market_model(task, Formula())
    predicted = predict_outcome(model, -math.log(lam), math.log(pctr.mean()), math.log(price.mean()))
    assert predicted == pytest.approx(((price * is_won).mean(), (pctr * is_won).mean()), rel=0.05)


def test_observe_requests_gives_gaussian_conditional_mean():
    model = fit_market_model(make_task(), Formula())
    stats = create_day_stats(model, range(EPISODES), np.array([1e5]), np.array([1e4]), 1.0)
    scores = np.array([0.5, 0.6, 0.4, 0.5, -1.0, -0.9])
    forecast = np.zeros(EPISODES)
    for episode, level in enumerate(np.interp(scores, NORMAL_SCORES, model.level_quantiles)):
        observe_requests(model, stats[0], forecast, episode, 200.0, math.exp(level))
    correlation = model.level_correlation
    assert forecast == pytest.approx(correlation[:, :6] @ np.linalg.solve(correlation[:6, :6], scores), abs=1e-6)


@given(seed=st.integers(0, 2**32 - 1), budget=st.floats(1, 8), target=st.floats(0.3, 3))
def test_find_best_score_matches_dense_search(seed, budget, target):
    rng = np.random.default_rng(seed)
    values = rng.uniform(0.1, 1, 8)
    totals = np.array([values * np.sort(rng.uniform(0.1, 3, 8)), values]).cumsum(axis=1)
    cost, value = rng.random(2)
    added_costs = np.append(np.linspace(0, totals[0, -1], 20_000), totals[0]).clip(max=budget - cost)
    added_values = np.interp(added_costs, [0, *totals[0]], [0, *totals[1]])
    expected = compute_soft_score(value + added_values, cost + added_costs, target).max()
    assert find_best_score(totals, cost, value, budget, target) == pytest.approx(expected, rel=2e-3)


def test_sample_days_for_single_advertiser_includes_own_target_with_slack_budget():
    task = make_task()
    stats = MarketSimulator(task, Formula()).sample_days(200, np.random.default_rng(0)).stats
    has_own_target = np.abs(np.log(stats["target"] / task.cpc_cap)) < 0.4
    assert (has_own_target & (stats["budget"] > 3 * stats["baseline_cost"])).mean() > 0.1


def test_step_with_paired_actions_equals_separate_steps():
    simulator = MarketSimulator(make_task(), Formula())
    actions = np.random.default_rng(0).uniform(-1, 1, (EPISODES, 20, 2)).astype(np.float32)
    paired, first, second = (simulator.start_flights([np.random.default_rng(1)] * 20) for _ in range(3))
    returns = np.zeros(20)
    for t, pairs in enumerate(actions):
        rewards = paired.step(pairs)
        returns += rewards[:, 0]
        assert np.array_equal(rewards[:, :1], first.step(pairs[:, :1].copy()))
        assert np.array_equal(paired.observations, first.observations)
        if t < 5:
            second.step(pairs[:, :1].copy())
        elif t == 5:
            assert np.array_equal(rewards[:, 1:], second.step(pairs[:, 1:].copy()))
            assert np.array_equal(paired.next_observations[:, 1], second.observations)
    accounts, stats = paired.days.accounts, paired.days.stats
    assert paired.done and (accounts["cost"] <= stats["budget"]).all()
    shares = compute_soft_score(accounts["value"], accounts["cost"], stats["target"]) / accounts["optimum"]
    assert paired.compute_shares_of_optimum() == pytest.approx(shares)
    assert returns == pytest.approx(shares - 1, abs=1e-5)


@pytest.mark.parametrize("protocol", ["auctionnet", CompetitionProtocol("auctionnet", daily=True)])
def test_controller_observations_equal_simulator_observations(protocol):
    task = make_task(protocol)
    batch = MarketSimulator(task, Formula()).start_flights([np.random.default_rng(2)])
    (episodes,), (account,), (stats,) = batch.days[:3]
    controller = MarketController(
        replace(task, protocol=replace(task.protocol, max_cpc=stats["target"] / 1000)), Formula()
    )
    requests = [np.full(round(episode["auctions"]), math.exp(episode["level"])) for episode in episodes]
    observations, lam = [], 0.0
    for t in range(EPISODES):
        last = episodes[t - 1]
        state = State(
            Flight(0, EPISODES, stats["budget"]),
            t,
            budget_left=stats["budget"] - account["cost"],
            auctions_left=0,
            time=None,
            lam=lam,
            pctr=requests[t - 1],
            impressions=last["impressions"],
            clicks=0,
            cost=0,
            value=last["value"],
            total_cost=account["cost"],
            total_value=account["value"],
            reported=Episode(lam, len(requests[t - 1]), None, None),
            next_pctr=requests[t] if task.slots > 1 else None,
        )
        lam = controller.act(state, lambda observation: observations.append(observation) or 0.125)
        assert observations[-1] == pytest.approx(batch.observations[0], abs=0.02)  # whole requests round the traffic
        batch.step(np.full((1, 1), 0.125, np.float32))
        assert lam == pytest.approx(math.exp(-episodes[t]["log_scale"]))
