"""The sweep, RLB's table, `planner`'s cost per episode and a user's compiled bidder."""

import time

import numba
import numpy as np
import pytest

from bench.timing import Baseline
from bidders import Lin, Planner
from bidders.rlb import compute_value_table
from rtbcore import PROTOCOLS, AuctionAgent, Campaign, Formula, Task, replay, run_episode, spend_curve, sweep
from rtbcore.backtest.replay import run_agent_on_log
from rtbcore.data import load_campaign
from tests import reference


@pytest.mark.long
def test_sweep_is_faster_than_kernel_calls(compare_speed, all_rows, full_size):
    """Time the sweep including the construction of its index."""
    log = all_rows
    divisors = (2, 3, 4, 6, 8, 12, 16, 32, 48, 64)
    shares = [f"1/{divisor}" for divisor in divisors]
    curve = spend_curve(log, Formula())
    lambdas = np.geomspace(
        curve.lam_for(0.7 * curve.cost[-1]), curve.lam_for(curve.cost[-1] / 128), 1000 if full_size else 5
    )
    pairs = [(lam, log.cost // divisor) for divisor in divisors for lam in lambdas]

    def run_kernel_calls(pairs):
        return [run_episode(log.pctr, log.price, log.click, lam, budget, checked=True).cost for lam, budget in pairs]

    # Load the compiled code of both before timing.
    sweep(Campaign("warm", log[:99], log[:99]), lambdas, shares)
    run_kernel_calls(pairs[:1])
    swept, costs = compare_speed(
        "a sweep of 10,000 pairs, 15M rows",
        lambda: sweep(Campaign("all", log, log), lambdas, shares),
        Baseline("10,000 kernel calls", lambda: run_kernel_calls(pairs), speedup=10),
        rounds=1,
        clock=time.perf_counter,
    )
    assert swept["cost"].tolist() == costs


@pytest.mark.long
def test_rlb_table_is_faster_than_reference(compare_speed, full_size):
    train = load_campaign("2997").train
    price_probabilities = (np.bincount(train.price, minlength=301) + 1) / (len(train) + 301)
    ctr = train.clicks / len(train)
    auctions, budget = (1000, 1969) if full_size else (20, 200)
    compute_value_table(price_probabilities, 0.1, 2, 2)  # Load the compiled code before timing.
    ours, expected = compare_speed(
        "rlb's table for campaign 2997",
        lambda: compute_value_table(price_probabilities, ctr, auctions, budget),
        Baseline(
            "plain Python",
            lambda: reference.compute_rlb_table(price_probabilities.tolist(), ctr, auctions, budget),
            speedup=200,
            goal=400,
        ),
        rounds=2,
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-9)


def test_planner_with_short_episodes_stays_within_time_ratio(compare_speed, all_rows):
    campaign = Campaign("all", all_rows[:10_000], all_rows[10_000:510_000])
    planner, lin = compare_speed(
        "planner, in episodes of 100 auctions",
        lambda: replay(campaign, Planner(), protocol="rlb"),
        Baseline("a fixed λ", lambda: replay(campaign, Lin(), protocol="rlb"), at_most=7, goal=4),
        rounds=3,
    )
    assert planner["value"] > 0.9 * lin["value"]


class CustomBidder(AuctionAgent):
    @staticmethod
    def bid(pctr, auctions_left, budget_left, table):
        return pctr * table[0] * budget_left / auctions_left


@numba.njit
def run_handwritten_loop(pctr, price, click, budget_left, table):
    wins, clicks, value = 0, 0, 0.0
    for i in range(len(price)):
        bid = np.float64(pctr[i]) * table[0] * budget_left / (len(price) - i)
        if min(bid, budget_left) >= price[i]:
            budget_left, wins, clicks, value = budget_left - price[i], wins + 1, clicks + click[i], value + pctr[i]
    return wins, clicks, value


@pytest.mark.parametrize("share", [64, 4])
def test_custom_bidder_matches_handwritten_loop_within_time_ratio(compare_speed, all_rows, share):
    log = all_rows
    task = Task(log, PROTOCOLS["whole"], len(log), log.cost // share)
    agent = CustomBidder()
    agent.table = np.array([1 / spend_curve(log, Formula()).lam_for(task.rate) / task.rate])
    episodes, totals = compare_speed(
        f"your own per-auction bidder, budget 1/{share}",
        lambda: run_agent_on_log(agent, log, task),
        Baseline(
            "a loop by hand",
            lambda: run_handwritten_loop(log.pctr, log.price, log.click, task.budget, agent.table),
            at_most=2,
            goal=1.5,
        ),
        rounds=3,
    )
    assert [episodes[name].sum() for name in ("impressions", "clicks", "value")] == pytest.approx(totals, rel=1e-9)
