import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from learners.bandits import AdAgent
from rtbcore import InputError
from rtbcore.utils.files import compute_checksum
from tests import STORED
from tests.learners.bandits.simulations import simulate_lost_clicks


def test_from_state_with_newer_version_raises():
    with pytest.raises(InputError, match="version 5"):
        AdAgent.from_state(AdAgent("thompson", 2).state() | {"version": 5})


@pytest.mark.parametrize(
    "change",
    [
        {"name": "random", "params": {}},
        {"settings": [0, 0, 0, 1, 0, 1]},
        {"settings": [0, 0, 0, 1, 0, 0, 1, 0, 0]},
        {"counts": [[1, 1], [1, 1], [2, 0]]},
        {"counts": [[1, 1]]},
        {"ads": ["a", "a"]},
        {"ads": ["a", "b", "c"]},
    ],
)
def test_from_state_with_inconsistent_state_raises(change):
    state = AdAgent("thompson", 2).state() | change
    with pytest.raises(InputError, match="not the saved state"):
        AdAgent.from_state(state | {"sha256": compute_checksum(state)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AdAgent("thompson", 3).update(3, 1), "from 0 to 2"),
        (lambda: AdAgent("softmax", 3), "number of impressions"),
        (lambda: AdAgent("thompson-discounted", 3), "or a half_life"),
        (lambda: AdAgent("ucb", ["a"]).update("b", 1), "no ad 'b'"),
        (lambda: AdAgent("ucb", ["a"]).add("a"), "already an ad named 'a'"),
        (lambda: AdAgent("ucb", ["a"]).retire("a"), "the last ad"),
        (lambda: AdAgent.from_counts("ucb", {"a": (5, 6)}), "no more clicks than impressions"),
        (lambda: AdAgent.from_counts("ucb", {"a": (-5, -6)}), "integers from 0"),
        (lambda: AdAgent.from_counts("ucb", {"a": 5}), r"each ad to \(impressions, clicks\)"),
    ],
)
def test_agent_with_invalid_argument_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_agent_from_version_1_state_keeps_ad_numbers_after_add_and_retire():
    agent = AdAgent.from_state(json.loads((STORED / "ad-agent-v1.json").read_text()))
    agent.retire(0)
    agent.add("new")
    assert agent.ads == (1, 2, "new")
    assert agent.state()["counts"][1:] == [[100, 100, 0], [0, 100, 0]]


def test_agent_after_add_and_retire_tracks_counts_by_name():
    agent = AdAgent.from_counts("ucb", {"red": (9000, 90), "blue": (4000, 600)}, c=0.1)
    assert agent.select() == "blue"
    agent.add("green")
    assert agent.select() == "green"
    agent.update_totals({"green": (5000, 5)})
    agent.retire("blue")

    agent = AdAgent.from_state(json.loads(json.dumps(agent.state())))
    agent.update("blue", 1)  # delayed outcomes of a retired ad
    agent.update_totals({"blue": (10, 1), "red": (1000, 10)})
    assert agent.select() == "red"
    assert agent.state()["counts"][1:] == [[10_000, 5000], [100, 5]]


def test_update_totals_with_unknown_ad_leaves_state_unchanged():
    agent = AdAgent("thompson", ["red"])
    before = agent.state()
    with pytest.raises(InputError, match="no ad 'rde'"):
        agent.update_totals({"red": (10, 1), "rde": (10, 1)})
    assert agent.state() == before


@pytest.mark.parametrize(
    ("name", "params"), [("ucb", {}), ("thompson", {"fit_prior": True}), ("thompson-discounted", {"half_life": 2000})]
)
def test_update_totals_matches_sequential_updates(name, params):
    batched = AdAgent(name, ["a", "b"], **params)
    sequential = AdAgent(name, ["a", "b"], **params)
    for _ in range(2):
        batched.update_totals({"a": (640, 64), "b": (640, 320)})
        for step in range(640):
            sequential.update("a", step % 10 == 5)
            sequential.update("b", step % 2)
    np.testing.assert_allclose(batched.state()["counts"][1:], sequential.state()["counts"][1:], rtol=1e-3)
    np.testing.assert_allclose(batched.settings, sequential.settings)


def test_update_totals_with_period_effect_preserves_odds_ratio_and_sums():
    agent = AdAgent.from_counts("thompson", {"old": (36_720, 720), "new": (4104, 104)})
    agent.update_totals({"old": (4040, 40), "new": (36_468, 468)})
    _, trials, clicks = np.array(agent.state()["counts"])
    odds = clicks / (trials - clicks)
    assert odds[1] / odds[0] == pytest.approx(1.3, abs=0.01)
    assert (trials.sum(), clicks.sum()) == pytest.approx((81_332, 1332))


def test_update_totals_from_version_3_state_sums_counts():
    state = AdAgent.from_counts("thompson", {"a": (9000, 90), "b": (1000, 20)}).state() | {"version": 3}
    del state["adjusts_totals"]
    agent = AdAgent.from_state(AdAgent.from_state(state | {"sha256": compute_checksum(state)}).state())
    agent.update_totals({"a": (1000, 50), "b": (9000, 900)})
    assert agent.state()["counts"][1:] == [[10_000, 10_000], [140, 920]]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([(0, 0), (7, 0), (7, 7), (10**9, 3)]), min_size=3, max_size=3), max_size=4))
def test_update_totals_with_extreme_periods_keeps_state_loadable(periods):
    agent = AdAgent("thompson-discounted", 3, half_life=50, fit_prior=True)
    for period in periods:
        agent.update_totals(dict(enumerate(period)))
    assert AdAgent.from_state(agent.state()).state() == agent.state()


@pytest.mark.parametrize(("day_effect", "max_ratio"), [(0.5, 0.5), (0, 1.2)])
def test_daily_thompson_sampling_loses_bounded_share_of_summing_agents_clicks(day_effect, max_ratio):
    adjusted, summed = (
        simulate_lost_clicks(adjusts, [0.02, 0.021, 0.022, 0.024, 0.026], 50_000, day_effect, 25)
        for adjusts in (True, False)
    )
    assert adjusted <= max_ratio * summed


def test_update_totals_with_one_call_per_ad_sums_counts():
    agent = AdAgent.from_counts("thompson", {"a": (1000, 12), "b": (1000, 10)})
    agent.update_totals({"a": (1000, 5)})
    agent.update_totals({"b": (1000, 30)})
    assert agent.state()["counts"][1:] == [[2000, 2000], [17, 40]]


def test_update_totals_with_only_dominant_ad_in_low_period_keeps_its_lead():
    agent = AdAgent.from_counts("thompson", {"a": (10_000, 300), "b": (10_000, 200)})
    agent.update_totals({"a": (100_000, 1000)})
    assert {agent.select() for _ in range(20)} == {"a"}
