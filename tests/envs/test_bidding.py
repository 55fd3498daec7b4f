import re
import runpy

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rtbcore import Campaign, InputError, Log, Rules, replay
from tests import EXAMPLES, reference

ENV_ID = "rtbcore.envs:Bidding-v0"
OPTIONS = [
    {},
    {"state": "paper", "reward": "paper", "actions": "paper", "formula": "ortb1", "protocol": "paper"},
    {"actions": "continuous", "drift": True, "budget": None, "formula": "ortb2", "c": 30},
    {"auction": "first", "max_bid": 60, "delay": 2, "max_cpc": 1},
    {"actions": "multipliers", "protocol": "rlb", "rules": Rules(cap=50)},
]


@pytest.fixture(scope="module")
def campaign():
    return reference.make_random_campaign(rows=90_000)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", OPTIONS)
def test_bidding_env_passes_gymnasium_checker(campaign, options):
    check_env(gymnasium.make(ENV_ID, campaign=campaign, **options).unwrapped)


def test_reset_on_synthetic_campaign_reports_simulated_source():
    assert gymnasium.make(ENV_ID, campaign="2997").reset()[1]["source"] == "simulated"


@pytest.mark.parametrize("options", OPTIONS)
def test_vector_env_matches_single_envs_at_every_step(campaign, options):
    batched = gymnasium.make_vec(ENV_ID, 3, campaign=campaign, **options)
    singles = gymnasium.make_vec(
        ENV_ID, 3, "sync", {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}, campaign=campaign, **options
    )
    assert type(batched).__name__ == "BiddingVectorEnv"
    np.testing.assert_array_equal(batched.reset(seed=5)[0], singles.reset(seed=5)[0])
    batched.action_space.seed(0)
    termination_count = 0
    for _ in range(210):
        actions = batched.action_space.sample()
        actual, expected = batched.step(actions), singles.step(actions)
        for a, b in zip(actual[:4], expected[:4], strict=True):
            np.testing.assert_array_equal(a, b)
        if actual[2].all():
            termination_count += 1
            np.testing.assert_array_equal(actual[4]["final_obs"], np.stack(expected[4]["final_obs"]))
            np.testing.assert_array_equal(actual[4]["final_info"]["value"], expected[4]["final_info"]["value"])
    assert termination_count >= 2


def test_step_info_matches_flight_state(campaign):
    env = gymnasium.make(ENV_ID, campaign=campaign).unwrapped
    env.reset(seed=0)
    flights = env.core.flights
    for t in range(100):
        _, _, terminated, _, info = env.step(t % 11)
        assert terminated == (t == 99)
        assert info["lam"] == flights.stats["lam"][0]
        assert info["budget_left"] == flights.accounts["budget_left"][0]
    assert info["value"] == flights.accounts["value_won"][0]
    assert info["share_of_optimum"] == info["value"] / flights.compute_optima()[0]


@pytest.mark.parametrize("state", ["scale-free", "level-aware", "forecast", "paper"])
def test_observation_names_match_documented_order(campaign, state):
    env = gymnasium.make(ENV_ID, campaign=campaign, state=state).unwrapped
    page = (EXAMPLES.parent / "docs" / "learners.md").read_text(encoding="utf-8")
    observation, _ = env.reset()
    assert len(env.observation_names) == len(observation)
    documented = set()
    for index_cell, name_cell in re.findall(r"^\| ([\d, –]+) \| (`.*?`) \|", page, re.M):
        indices = [int(index) for index in re.findall(r"\d+", index_cell)]
        if "–" in index_cell:
            indices = range(indices[0], indices[1] + 1)
        documented.update(zip(indices, re.findall(r"\w+", name_cell), strict=True))
    assert set(enumerate(env.observation_names)) <= documented


@pytest.mark.parametrize("options", OPTIONS[:2])
def test_policy_in_replay_receives_environment_observations(campaign, options):
    log = campaign.train
    env = gymnasium.make(ENV_ID, campaign=Campaign("x", log, log), **options).unwrapped
    env_observations = [env.reset(seed=0)[0]]
    env_observations += [env.step(t % 7)[0] for t in range(99)]
    rows = np.roll(np.arange(len(log)), -900 * env.core.flights.schedule["first_chunk"][0, 0])
    window = Log(log.pctr[rows], log.price[rows], log.click[rows])
    replay_observations = []

    def repeat_actions(observation):
        replay_observations.append(observation)
        return (len(replay_observations) - 1) % 7

    agent = env.agent(repeat_actions)
    agent.policy = agent.policy._replace(row_hashes=())  # only the same rows can give the same observations
    replay(Campaign("x", log, window), agent, protocol=options.get("protocol", "whole"))
    np.testing.assert_allclose(replay_observations, env_observations, atol=1e-5)


def test_invalid_options_seeds_or_actions_raise(campaign):
    with pytest.raises(InputError, match="reward must be one of"):
        gymnasium.make(ENV_ID, campaign=campaign, reward="clicks")
    with pytest.raises(InputError, match="unknown option 'dely'"):
        gymnasium.make(ENV_ID, campaign="2997", dely=2)
    with pytest.raises(InputError, match='protocol="daily"'):
        gymnasium.make(ENV_ID, campaign=campaign, daily=True)
    env = gymnasium.make_vec(ENV_ID, 2, campaign=campaign)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0, 0])
    with pytest.raises(InputError, match="2 seeds"):
        env.reset(seed=[1, 2, 3])
    env.reset()
    for actions in ([0], [0, 0, 0], [0, 11], [-1, 0], [0.5, 1]):
        with pytest.raises(InputError, match="actions"):
            env.step(actions)


@pytest.mark.slow
def test_stable_baselines_example_runs(monkeypatch, capsys):
    pytest.importorskip("stable_baselines3")
    script = str(EXAMPLES / "stable_baselines.py")
    monkeypatch.setattr("sys.argv", [script, "100"])
    runpy.run_path(script, run_name="__main__")
    assert "(simulated)" in capsys.readouterr().out
