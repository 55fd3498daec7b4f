"""Days, first price, floors, the cap on cost per click, delayed feedback and traces."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidders import Bslb, Lin, Pid, Planner, Rand, Rlb
from cli.agent_factory import AGENTS
from learners import Sac
from rtbcore import (
    PROTOCOLS,
    AuctionAgent,
    Budget,
    Campaign,
    EpisodeAgent,
    Formula,
    InputError,
    Rules,
    check_agent,
    make_protocol,
    optimum,
    replay,
    run_episode,
    spend_curve,
    sweep,
)
from rtbcore.protocols.days import compute_day_edges
from rtbcore.utils.time_zones import find_zone
from tests import reference

HOUR = 3_600_000


@st.composite
def protocols(draw):
    """Draw a protocol with market options."""
    name = draw(st.just("daily") | st.sampled_from(["whole", "paper", "rlb", "zhang"]))
    options = {
        "auction": st.sampled_from(["first", "second"]),
        "floors": st.booleans(),
        "delay": st.sampled_from([0, 1, 3]),
        "max_cpc": st.none() | st.sampled_from([0.6, 1.2]),
    }
    if name == "daily":
        options |= {"timezone": st.sampled_from(["UTC", "Europe/Berlin", "+05:45"]), "carry_over": st.booleans()}
    return make_protocol(name, **{option: draw(strategy) for option, strategy in options.items()})


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent", [Planner(), Pid(kp=0, ki=0.2), Rand(), Bslb(lookalike="bid")], ids=lambda agent: agent.name
)
@settings(max_examples=12)
@given(seed=reference.SEEDS, protocol=protocols(), share=st.sampled_from(["1/50", "1/6", "3"]))
def test_replay_optimum_and_trace_match_reference(agent, monkeypatch, seed, protocol, share):
    monkeypatch.setattr("rtbcore.backtest.trace.SETTLE_CHUNK_ROWS", 500)  # several chunks per flight
    campaign = reference.make_timed_campaign(seed, 2500)
    if agent.under_cap == "refuse":
        protocol = make_protocol(protocol, max_cpc=None)
    result = replay(campaign, agent, share, protocol, trace=True)
    test, trace, budget = campaign.test, result.trace.to_frame(), result.flight_budget
    max_price = max(reference.compute_effective_prices(campaign.train, protocol))
    ceiling = max_price + (not protocol.rules.ties_win) if protocol.rules.first_price else 2 * max_price
    bids = result.trace.bids if isinstance(agent, Rand) else np.minimum(result.trace.bids, ceiling)
    paid = reference.replay_bids(test, protocol, budget, bids.tolist())
    assert trace["won"].tolist() == [cost is not None for cost in paid]
    assert trace["cost"].tolist() == [cost or 0 for cost in paid]
    assert (trace["flight"] - 1).tolist() == reference.assign_flights(test, protocol)
    sums = trace[["won", "click", "cost", "value"]].sum().tolist()
    assert sums == pytest.approx([result[key] for key in ("impressions", "clicks", "cost", "value")], rel=1e-6)
    assert trace["budget_left"].min() >= 0 and result["cost"] <= result["budget"]
    assert not (trace["bid"] > trace["budget_left"] + trace["cost"]).any()
    assert result["optimum"] == pytest.approx(reference.solve_optimum_lp(protocol, test, budget), rel=1e-6, abs=1e-9)
    assert result["cpc_overrun"] or result["value"] <= result["optimum"]


class UnguardedLin(Lin):
    under_cap = "free"


@settings(max_examples=16)
@given(seed=reference.SEEDS, protocol=protocols())
def test_sweep_under_any_protocol_matches_replay(seed, protocol):
    campaign = reference.make_timed_campaign(seed, 2500)
    result = replay(campaign, UnguardedLin(b0=40), "1/8", protocol)
    row = sweep(campaign, [result.episodes["lam"][0, 0]], ["1/8"], protocol=protocol).iloc[0]
    for key in ("impressions", "clicks", "cost", "budget", "optimum"):
        assert row[key] == result[key]


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_built_in_agents_with_all_market_options_satisfy_contract(name):
    agent_class, protocol = AGENTS[name], make_protocol("daily", auction="first", delay=2, max_cpc=4, carry_over=True)
    if agent_class.under_cap == "refuse":
        protocol = make_protocol(protocol, max_cpc=None)
    check_agent(agent_class(updates=3) if agent_class.trains else agent_class(), [protocol])


def test_day_edges_follow_time_zone_and_dst():
    first, last = (int(np.datetime64(text, "ms").astype(int)) for text in ("2024-03-29T23:30", "2024-04-01T00:00"))
    edges = compute_day_edges(first, last, find_zone("europe/berlin"), 96)
    assert edges[0, 0] == first - HOUR // 2
    assert (edges[:, -1] - edges[:, 0]).tolist() == [24 * HOUR, 23 * HOUR, 24 * HOUR]
    assert len(compute_day_edges(first, last, find_zone("UTC"), 96)) == 4
    assert compute_day_edges(first, first, find_zone("utc-5"), 96)[0, 0] == first - 18.5 * HOUR


def test_daily_budget_is_share_of_mean_training_day():
    campaign = reference.make_timed_campaign()
    result = replay(campaign, Planner(), "1/8", "daily")
    assert result.flight_budget == campaign.train.cost // (
        8 * sum(reference.compute_budget_fractions(campaign.train, PROTOCOLS["daily"]))
    )
    assert (result.episodes["auctions"] == 0).sum() > 96
    carried = replay(campaign, Planner(), "1/8", make_protocol("daily", carry_over=True))
    assert carried["budget"] == result["budget"] and carried["value"] > result["value"]


def test_daily_budget_with_split_just_past_midnight_adds_no_day():
    log, daily = reference.make_timed_campaign().train, PROTOCOLS["daily"]
    log = replace(log, time=np.arange(len(log)) * (48 * HOUR // len(log)))
    budgets = [
        Budget.of("1/8").compute_ticks(Campaign("cut", log[:rows], log[rows:]), daily)
        for rows in (2999, 3000, 3001, 4500)
    ]
    assert budgets == pytest.approx([log.cost / 16] * 4, rel=0.03)


class StateRecorder(EpisodeAgent):
    def fit(self, task):
        self.states = []

    def act(self, state):
        self.states.append(state)
        return 1e-4 * (1 + state.t / 100)


def test_daily_state_does_not_leak_future_auction_count():
    campaign = reference.make_timed_campaign()
    test = campaign.test
    midnight = test.time[0] // (24 * HOUR) * 24 * HOUR
    on_day_two = np.searchsorted(test.time, midnight + 36 * HOUR)
    first_day_states = []
    for rows in (on_day_two, None):
        states = replay(replace(campaign, test=test[:rows]), StateRecorder(), "1/8", "daily").agent.states
        first_day_states.append(states[: states[0].flight.episodes])
    assert [(state.flight, state.auctions_left) for state in first_day_states[0]] == [
        (state.flight, state.auctions_left) for state in first_day_states[1]
    ]


def test_delay_postpones_feedback_and_keeps_budget():
    result = replay(reference.make_random_campaign(), StateRecorder(), "1/32", make_protocol(delay=3))
    episodes, states = result.episodes[0], result.agent.states
    assert [state.cost for state in states] == [0] * 4 + episodes["cost"][:-4].tolist()
    assert [state.budget_left for state in states[4:]] == episodes["budget_left"][:-4].tolist()
    assert [state.lam for state in states[50].pending] == episodes["lam"][47:50].tolist()
    assert states[50].reported.lam == episodes["lam"][46]
    assert result["budget"] - 5 < result["cost"] <= result["budget"]


def test_delay_applies_to_auction_agent():
    class BudgetEchoAgent(AuctionAgent):
        @staticmethod
        def bid(pctr, auctions_left, budget_left, table):
            return budget_left / 1000

    result = replay(reference.make_random_campaign(), BudgetEchoAgent(), "1/32", make_protocol(delay=2), trace=True)
    assert set(result.trace.bids[:600]) == {result["budget"] / 1000} != set(result.trace.bids[:601])


def test_first_price_spend_curve_matches_unbudgeted_kernel():
    log, formula, rules = reference.make_random_campaign().train, Formula.named("ortb1", 40), Rules(first_price=True)
    curve = spend_curve(log, formula, rules)
    for rate in (2, 10, 50):
        won = run_episode(log.pctr, log.price, log.click, curve.lam_for(rate), np.inf, formula, rules)
        assert (won.cost / len(log), won.value / len(log)) == pytest.approx(
            (rate, curve.interpolate_value(rate)), rel=0.03
        )


@pytest.mark.slow
def test_sac_under_first_price_beats_static_bidder():
    campaign, protocol = reference.make_random_campaign(rows=60_000, price_factor=1.5), make_protocol(auction="first")
    sac, fixed = (replay(campaign, agent, "1/16", protocol) for agent in (Sac(updates=600), AGENTS["ortb1"]()))
    assert sac.agent.learning_curve[-1][1] > sac.agent.learning_curve[0][1]
    assert sac["value"] > 1.03 * fixed["value"] and sac["share_of_budget"] > 0.95


def compute_mean_share(suite, agent, **market):
    return np.mean(
        [replay(campaign, agent, share, make_protocol(**market))["share_of_optimum"] for campaign, share in suite]
    )


@pytest.mark.slow
def test_shading_under_first_price_increases_value(suite):
    shaded, unshaded = (compute_mean_share(suite, Planner(shade=shade), auction="first") for shade in (True, False))
    assert shaded > max(0.83, unshaded + 0.02)


@pytest.mark.slow
def test_planner_with_delay_stays_near_optimum(suite):
    assert compute_mean_share(suite, Planner(), delay=3) >= 0.97


def test_rlb_with_delay_accounts_for_unreported_cost():
    campaign = reference.make_random_campaign()
    delayed, immediate = (
        replay(campaign, Rlb(), "1/8", make_protocol("rlb", delay=delay))["value"] for delay in (3, 0)
    )
    assert delayed > 0.88 * immediate


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "tightness"), [(Planner(), 0.5), (Planner(), 0.8), (Pid(), 0.8)])
def test_pacers_keep_binding_cpc_cap(suite, agent, tightness):
    results = []
    for campaign, share in suite:
        _, _, cost, value = optimum(campaign.test, Budget.of(share).compute_ticks(campaign, PROTOCOLS["whole"]))
        results.append(replay(campaign, agent, share, make_protocol(max_cpc=tightness * cost / value / 1000)))
    assert max(result["cpc_overrun"] for result in results) <= 0.02
    assert np.mean([result["share_of_optimum"] for result in results]) >= 0.95


@pytest.fixture
def timed_file(tmp_path):
    log, path = reference.make_timed_campaign().train, tmp_path / "timed.csv"
    money = {"price": log.price / 100, "floor": log.floor / 100}
    pd.DataFrame({"time": pd.to_datetime(log.time, unit="ms"), "click": log.click, "pctr": log.pctr} | money).to_csv(
        path, index=False
    )
    return path


@pytest.mark.parametrize(("name", "read"), [("trace.csv", pd.read_csv), ("trace.parquet", pd.read_parquet)])
def test_replay_command_writes_trace_in_log_unit(rtb, timed_file, tmp_path, name, read):
    market = [
        "--protocol",
        "daily",
        "--timezone",
        "Asia/Shanghai",
        "--carry-over",
        "--auction",
        "first",
        "--floors",
        "--delay",
        "1",
    ]
    result = rtb(
        "replay", "--log", timed_file, "--agent", "planner", *market, "--trace", tmp_path / name, "--json"
    ).json
    trace = read(tmp_path / name)
    assert (result["auction"], result["timezone"], result["delay"]) == ("first", "Asia/Shanghai", 1)
    assert result["tick"] == 0.01
    assert (len(trace), trace["won"].sum()) == (result["auctions"], result["impressions"])
    assert trace["cost"].sum() == pytest.approx(result["cost"])
    assert trace["budget_left"].iloc[-1] == pytest.approx(result["budget"] - result["cost"])
    assert (trace["cost"] == trace["bid"] * trace["won"]).all()


def test_commands_report_cpc_overrun(rtb, timed_file, monkeypatch):
    monkeypatch.setattr(AGENTS["mcpc"], "under_cap", "free")  # the default of a custom agent
    args = "--log", timed_file, "--max-cpc", "0.005"
    result = rtb("replay", *args, "--agent", "mcpc", "--json").json
    assert (
        result["cpc_overrun"] == pytest.approx(result["spend"] / result["value"] / 0.005 - 1) and result["cpc_overrun"]
    )
    assert "over the cap on cost per click" in rtb("replay", *args, "--agent", "mcpc").out
    study = rtb("compare", *args, "--agent", "mcpc,planner").out
    assert "mcpc exceeds the cap" in study and "beats" not in study
    assert study.rindex("planner  ") < study.rindex("mcpc (over the cap)")
    assert rtb("sweep", *args, "--lambdas", "1e-5:1e-5:1", "--json").json[0]["cpc_overrun"] > 1


@pytest.mark.parametrize("agent", [Planner(), Pid()], ids=["planner", "pid"])
@pytest.mark.parametrize("delay", [0, 3])
def test_pacers_with_delay_keep_tight_cpc_cap(suite, agent, delay):
    assert replay(suite[-1][0], agent, protocol=make_protocol(max_cpc=0.6, delay=delay))["cpc_overrun"] <= 0.02


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--protocol daily", "rows with times"),
        ("--floors", "no floor column"),
        ("--carry-over", "--protocol daily"),
        ("--protocol daily --timezone Mars/Olympus", "unknown time zone"),
        ("--protocol daily --timezone ../../etc/passwd", "unknown time zone"),
        ("--max-cpc 0", "positive number"),
        ("--trace trace.txt", ".csv or .parquet"),
    ],
)
def test_replay_command_invalid_market_option_fails(rtb, log_file, args, message):
    assert message in rtb("replay", "--log", log_file, "--agent", "lin", *args.split(), fails=True).err


def test_daily_with_unsorted_or_sparse_times_raises():
    campaign = reference.make_timed_campaign()
    for time, message in ((campaign.test.time[::-1], "order"), (np.arange(6000) * 30 * HOUR, "3,660 days")):
        with pytest.raises(InputError, match=message):
            replay(Campaign("odd", campaign.train, replace(campaign.test, time=time)), Rlb(), "1/8", "daily")
