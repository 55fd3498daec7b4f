import itertools
import shutil

import numpy as np
import pytest

from cli.agent_factory import AGENTS
from rtbcore import PROTOCOLS, AuctionAgent, EpisodeAgent, InputError, check_agent, replay
from rtbcore.agents.loading import load_agent
from tests import EXAMPLES, reference


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_check_agent_built_in_agent_passes(name):
    agent_class = AGENTS[name]
    check_agent(agent_class(updates=3) if agent_class.__module__.startswith("learners") else agent_class())


class ReadsAhead(EpisodeAgent):
    def act(self, state):
        return float(state.pctr.base[-1]) / 50 if state.t else 1.0


class IgnoresSeed(EpisodeAgent):
    counter = itertools.count(1)

    def fit(self, task):
        self.lam = 1e-4 * next(self.counter)

    def act(self, state):
        return self.lam


@pytest.mark.parametrize(
    ("agent", "expected_message"), [(ReadsAhead(), "later auctions"), (IgnoresSeed(), "same seed")]
)
def test_check_agent_lookahead_or_unseeded_agent_raises(agent, expected_message):
    with pytest.raises(InputError, match=f"{agent.name} breaks.*{expected_message}"):
        check_agent(agent)


def test_check_agent_leaked_censored_prices_raises(monkeypatch):
    from rtbcore.auction.kernel import run_kernel_on_log

    def run_leaky_episode(log, rows, *args):
        return run_kernel_on_log(log, rows, *args)._replace(value=float(log.price[rows].sum()))

    class ReadsValue(EpisodeAgent):
        def act(self, state):
            return 1e-4 + 1e-9 * state.value

    monkeypatch.setattr("rtbcore.engine.bidding.run_kernel_on_log", run_leaky_episode)
    with pytest.raises(InputError, match="lost auctions"):
        check_agent(ReadsValue())


@pytest.mark.parametrize("spec", ["my_pacer.py:MyPacer", "my_bidder.py:MyBidder"])
def test_load_agent_example_named_bidders_py_replays(rtb, spec, log_file, tmp_path, monkeypatch):
    file, name = spec.split(":")
    shutil.copy(EXAMPLES / file, tmp_path / "bidders.py")
    monkeypatch.chdir(tmp_path)
    result = rtb("replay", "--log", log_file, "--agent", f"bidders.py:{name}", "--budget", "1/8", "--json").json
    assert result["agent"] == name
    assert result["share_of_optimum"] > 0.9
    assert "satisfies the contract" in rtb("agents", "--check", f"bidders.py:{name}").out


def test_replay_command_set_option_overrides_user_parameter(rtb, log_file):
    args = "replay", "--log", log_file, "--agent", f"{EXAMPLES}/my_pacer.py:MyPacer", "--set", "gain=1/2", "--json"
    assert rtb(*args).json["params"] == {"gain": 0.5}


@pytest.mark.parametrize("protocol", [name for name in PROTOCOLS if not PROTOCOLS[name].daily])
def test_auction_agent_compiled_loop_matches_reference(protocol):
    campaign, agent_class = reference.make_random_campaign(rows=2500), load_agent(f"{EXAMPLES}/my_bidder.py:MyBidder")
    result, test, totals = replay(campaign, agent_class(), "1/8", protocol), campaign.test, np.zeros(4)
    flight_auctions = 1000 if protocol == "rlb" else len(test)
    for row, (pctr, price) in enumerate(zip(test.pctr.tolist(), test.price.tolist(), strict=True)):
        if row % flight_auctions == 0:
            budget_left = result.flight_budget
        bid = agent_class.bid(pctr, flight_auctions - row % flight_auctions, budget_left, result.agent.table)
        if (paid := reference.settle_auction(bid, price, budget_left, PROTOCOLS[protocol].rules)) is not None:
            totals, budget_left = totals + (1, test.click[row], paid, pctr), budget_left - paid
    assert [result[key] for key in ("impressions", "clicks", "cost", "value")] == pytest.approx(totals, rel=1e-9)


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [("1 / 0", r"ZeroDivisionError.*mine.py, line 4"), ("float('nan')", "nan"), ("-1", "-1"), ("None", "None")],
)
def test_replay_failing_act_error_names_agent_and_episode(tmp_path, expression, expected_message):
    lines = (
        "from rtbcore import *",
        "class Mine(EpisodeAgent):",
        " def act(self, s):",
        f"  return {expression} if s.t > 5 else 1",
    )
    (tmp_path / "mine.py").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"agent Mine failed in episode 7: .*{expected_message}"):
        replay(reference.make_random_campaign(rows=1000), load_agent(f"{tmp_path}/mine.py:Mine")())


@pytest.mark.parametrize(
    ("bid", "message"),
    [
        (lambda pctr, n, budget_left, table: np.nan if n < 940 else 1.0, "episode 7: the bid function returned NaN"),
        (lambda pctr, n, budget_left, table: n - 940.0, "episode 7: the bid function returned NaN or a negative"),
        (lambda pctr, n, budget_left, table: table[1000 - n], "episode 7: IndexError"),
        (lambda pctr, n, budget_left, table: 1 / (n - 940), "episode 7: ZeroDivisionError"),
        (lambda pctr, n, budget_left, table: table.nothing, "Numba cannot compile"),
    ],
)
def test_replay_failing_bid_function_error_names_agent_and_episode(bid, message):
    agent_class = type("Mine", (AuctionAgent,), {"bid": staticmethod(bid), "table": np.ones(65)})
    with pytest.raises(InputError, match=f"agent Mine failed .*{message}"):
        replay(reference.make_random_campaign(rows=1000), agent_class())


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [(None, ":A", "no file"), ("x = (", ":A", "SyntaxError"), ("A = 3", ":A", "has none"), ("", "", "FILE.py:NAME")],
)
def test_replay_command_file_without_agent_fails(rtb, log_file, tmp_path, source, name, message):
    if source is not None:
        (tmp_path / "a.py").write_text(source)
    assert message in rtb("replay", "--log", log_file, "--agent", f"{tmp_path}/a.py{name}", fails=True).err


def test_agents_command_lists_parameter_defaults(rtb):
    params_by_agent = {agent["name"]: agent["params"] for agent in rtb("agents", "--json").json}
    assert len(params_by_agent) == 16
    assert (params_by_agent["lin"]["b0"]["default"], params_by_agent["sac"]["formula"]["default"]) == (None, "ortb1")
    assert "b0=fitted" in rtb("agents").out
