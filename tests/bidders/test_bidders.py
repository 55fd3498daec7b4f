from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bidders import Bslb, Cmdp, Const, Lin, Pid, Planner, Rand, Rlb, SsMdp
from bidders.rlb import TILE_SIZE, ValueTable, compute_value_table
from cli.agent_factory import AGENTS
from rtbcore import Budget, Campaign, Log, replay
from rtbcore.data import load_campaign
from tests import reference
from tests.reference import make_random_campaign

BIDDERS = [agent for agent in AGENTS.values() if agent.__module__.startswith("bidders") and agent.name != "logged"]


@pytest.mark.parametrize(
    ("agent", "row", "tolerance"), [(SsMdp(), (40_395, 80, 306_637), 5), (Rlb(), (39_680, 78, 304_375), 0)]
)
def test_rlb_on_published_log_reproduces_published_results(real_data, agent, row, tolerance):
    campaign = load_campaign(train=real_data / "rlb/2997/info.json", test=real_data / "rlb/2997/test.theta.txt")
    result = replay(campaign, agent, "1/32", "rlb")
    assert (result["impressions"], result["clicks"]) == row[:2]
    assert abs(result["cost"] - row[2]) <= tolerance


@pytest.mark.slow
def test_planner_on_pacing_suite_has_highest_score(suite):
    pacers = Planner, Pid, Bslb  # The other bidders are at least ten points behind.
    runs = {pacer: [replay(campaign, pacer(), share) for campaign, share in suite] for pacer in pacers}
    scores = {agent_class: np.mean([run["share_of_optimum"] for run in runs[agent_class]]) for agent_class in runs}
    assert len(runs[Planner]) == 36
    assert scores[Planner] == max(scores.values()) >= 0.985
    assert min(run["share_of_budget"] for run in runs[Planner]) >= 0.99


@settings(max_examples=12)
@given(
    seed=reference.SEEDS,
    price_count=st.integers(1, 79),
    horizon=st.integers(1, 29),
    width=st.integers(0, 3 * TILE_SIZE),
)
@example(seed=0, price_count=79, horizon=20, width=2 * TILE_SIZE + 9)
def test_rlb_value_table_random_prices_matches_reference(seed, price_count, horizon, width):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(price_count))
    expected = reference.compute_rlb_table(probabilities.tolist(), 0.01, horizon, width)
    np.testing.assert_allclose(compute_value_table(probabilities, 0.01, horizon, width), expected, rtol=1e-12)


@pytest.mark.parametrize("protocol", ["whole", "rlb"])
def test_rlb_prices_finer_than_table_keeps_score(protocol):
    coarse, rng = reference.make_random_campaign(), np.random.default_rng(0)
    fine = Campaign(
        "fine",
        *(
            replace(log, price=np.maximum(log.price * np.int64(1000) - rng.integers(900, size=len(log)), 0), scale=1000)
            for log in (coarse.train, coarse.test)
        ),
    )
    coarse_result, fine_result = (replay(campaign, Rlb(), "1/8", protocol) for campaign in (coarse, fine))
    assert fine_result["share_of_optimum"] == pytest.approx(coarse_result["share_of_optimum"], abs=0.02)
    assert min(coarse_result["share_of_budget"], fine_result["share_of_budget"]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["whole", "paper", "rlb", "zhang"])
def test_bidders_in_stationary_market_rank_as_expected(protocol):
    campaign = reference.make_random_campaign()
    score = {
        agent_class: replay(campaign, agent_class(), "1/8", protocol)["share_of_optimum"] for agent_class in BIDDERS
    }
    assert 0.3 < score[Rand] < score[Const] < score[Rlb]
    assert score[Const] - 0.02 < score[SsMdp] < score[Rlb]
    assert min(score[agent_class] for agent_class in (Lin, Cmdp, Bslb, Pid, Planner)) > 0.9


@pytest.mark.parametrize("price_factor", [0.4, 2])
@pytest.mark.parametrize(("agent", "min_share"), [(Bslb(), 0.9), (Pid(), 0.98), (Planner(), 0.99)])
def test_pacing_agent_after_price_shift_beats_lin(agent, min_share, price_factor):
    campaign = reference.make_random_campaign(rows=100_000, price_factor=price_factor)
    assert replay(campaign, agent)["share_of_optimum"] > min_share > replay(campaign, Lin())["share_of_optimum"]


@pytest.mark.parametrize(("control", "setpoint"), [("win_rate", 0.05), ("ecpc", 1.5)])
def test_pid_with_setpoint_converges_to_it(control, setpoint):
    result = replay(
        reference.make_random_campaign(rows=100_000), Pid(control=control, reference=setpoint, ki=0.3, kp=0), 1
    )
    late_totals = result.to_frame()[30:].sum(numeric_only=True)
    measured = (
        late_totals.impressions / late_totals.auctions
        if control == "win_rate"
        else late_totals.cost / 1000 / late_totals.value
    )
    assert measured == pytest.approx(setpoint, rel=0.03)


def test_planner_with_timestamps_exploits_daily_price_cycle():
    rng = np.random.default_rng(0)
    time = np.arange(200_000) * (4 * 86_400_000 // 200_000)
    log = reference.make_random_log(rng, len(time))
    price = log.price * np.where(time % 86_400_000 < 43_200_000, 3, 1)
    timed = Log.of(log.pctr, price, log.click, time)
    with_times, without_times = (
        replay(Campaign("x", log[:150_000], log[150_000:]), Planner(), "1/16")["share_of_optimum"]
        for log in (timed, replace(timed, time=None))
    )
    assert 1 - with_times < (1 - without_times) / 3


def test_rand_different_seeds_gives_different_uniform_bids():
    log = Log.of(np.full(20_000, 0.01), np.full(20_000, 30), np.zeros(20_000))
    wins = [replay(Campaign("x", log, log), Rand(amount=120), 1, seed=seed)["win_rate"] for seed in (0, 1)]
    assert wins == pytest.approx([0.75, 0.75], abs=0.01)
    assert wins[0] != wins[1]


@pytest.mark.slow
@pytest.mark.parametrize("agent_class", BIDDERS)
@pytest.mark.parametrize(
    "columns",
    [
        ([0.5] * 2, [7] * 2, [1] * 2),
        ([0.01] * 300, [0] * 299 + [5], [1] * 300),
        ([0, 1] * 50, [2**40, 1] * 50, [1] * 100),
    ],
    ids=["two rows", "free", "wide"],
)
@pytest.mark.parametrize("share", ["1e-15", "1/2", Budget.money(10**12)])
def test_bidder_degenerate_log_stays_within_budget_and_optimum(agent_class, columns, share):
    log = Log.of(*columns)
    result = replay(Campaign("x", log, log), agent_class(), share)
    assert result["cost"] <= result["budget"]
    assert result["value"] <= result["optimum"]


@given(seed=reference.SEEDS, max_bid=st.integers(1, 60), pctr=st.floats(0, 0.1), auctions_left=st.integers(1, 40))
def test_rlb_bid_matches_linear_search(seed, max_bid, pctr, auctions_left):
    probabilities = np.random.default_rng(seed).dirichlet(np.full(max_bid + 1, 0.3))
    table = ValueTable(compute_value_table(probabilities, 0.01, 40, 200), 1, max_bid, 0, uses_pctr=True, ctr=0.01)
    values = table.values[auctions_left - 1]
    for budget in range(0, 201, 7):
        gains = pctr + values[budget::-1][: max_bid + 1] - values[budget]
        bid = int(Rlb.bid(pctr, auctions_left, budget, table))
        assert gains[bid] >= 0 and (gains[bid + 1 :] < 1e-15).all()


def test_rlb_unconstrained_budget_skips_table_with_same_bids(monkeypatch):
    campaign = make_random_campaign(rows=200)
    shortcut = replay(campaign, Rlb(), money=10**6, trace=True)
    monkeypatch.setattr("bidders.rlb.UNCONSTRAINED_BUDGET_FACTOR", float("inf"))
    full = replay(campaign, Rlb(), money=10**6, trace=True)
    assert len(shortcut.agent.table.values) == 1 < len(full.agent.table.values)
    assert np.array_equal(shortcut.trace.bids, full.trace.bids)
