from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from rtbcore import Campaign, InputError, Log, make_protocol, replay
from rtbcore.agents.loading import load_agent
from rtbcore.agents.preparation import prepare_run
from rtbcore.envs import EnvLearner, as_agent
from rtbcore.studies import compare
from rtbcore.training.report import REPORT
from tests import EXAMPLES, reference

ENV_ID = "rtbcore.envs:Bidding-v0"
ROW_COUNT = 20_000
LAST_OVERSPEND_INDEX = 7


@pytest.fixture(scope="module")
def campaigns():
    return [replace(reference.make_random_campaign(seed, ROW_COUNT), name=f"c{seed}") for seed in range(3)]


def choose_pacing_action(observation):
    return 0.1 * observation[LAST_OVERSPEND_INDEX]


class InfoAsState(gymnasium.Wrapper):
    observation_space = gymnasium.spaces.Box(0, np.inf, (len(REPORT),), float)

    def reset(self, **options):
        _, info = self.env.reset(**options)
        return np.array([info[key] for key in REPORT.names]), info

    def step(self, action):
        _, *rest, info = self.env.step(action)
        return np.array([info[key] for key in REPORT.names]), *rest, info


def collect_replay_observations(env, log, actions, protocol="whole"):
    first_row = ROW_COUNT // 100 * env.unwrapped.core.flights.schedule["first_chunk"][0, 0]
    rows = np.roll(np.arange(len(log)), -first_row)
    observations = []

    def repeat_actions(observation):
        observations.append(observation)
        return actions[len(observations) - 1]

    agent = as_agent(env, repeat_actions)
    agent.policy = agent.policy._replace(row_hashes=())  # only the same rows can give the same observations
    replay(Campaign("x", log, Log(log.pctr[rows], log.price[rows], log.click[rows])), agent, protocol=protocol)
    return observations


@pytest.mark.parametrize(
    "wrap",
    [
        InfoAsState,
        lambda env: wrappers.FrameStackObservation(InfoAsState(env), 3),
        lambda env: wrappers.TransformAction(env, lambda action: 10 - action, None),
    ],
)
def test_as_agent_with_wrappers_reproduces_training_observations(campaigns, wrap):
    log = campaigns[0].train
    env = wrap(gymnasium.make(ENV_ID, campaign=Campaign("x", log, log)))
    actions = np.random.default_rng(0).integers(3, 8, 100)
    env_observations = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions[:-1])]
    np.testing.assert_allclose(collect_replay_observations(env, log, actions), env_observations, rtol=1e-5, atol=1e-5)


def test_info_with_delay_matches_replay(campaigns):
    log = campaigns[0].train
    env = InfoAsState(gymnasium.make(ENV_ID, campaign=Campaign("x", log, log), delay=3))
    actions = np.random.default_rng(0).integers(3, 8, 100)
    env_observations = [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions[:-1])]
    costs = np.array(env_observations)[:, REPORT.names.index("episode_cost")]
    assert np.flatnonzero(costs)[0] == 4
    replay_observations = collect_replay_observations(env, log, actions, make_protocol(delay=3))
    np.testing.assert_allclose(replay_observations, env_observations, rtol=1e-5)


def test_env_applies_cpc_cap_and_daily_episodes(campaigns):
    def run_flight(**options):
        env = gymnasium.make(ENV_ID, campaign=timed, budget="1/4", **options)
        _, info = env.reset(seed=0)
        infos = [env.step(5)[-1] for _ in range(info["episodes_left"])]
        return infos[-1], [info["episode_auctions"] for info in infos]

    log = replace(campaigns[0].train, time=np.arange(ROW_COUNT) * (2 * 86_400_000 // ROW_COUNT))
    timed = Campaign("x", log[: ROW_COUNT // 2], log[ROW_COUNT // 2 :])
    uncapped, lengths = run_flight()
    assert len(set(lengths)) == 1
    cost_per_click = (uncapped["budget"] - uncapped["budget_left"]) / uncapped["value"] / 1000
    capped, _ = run_flight(max_cpc=cost_per_click / 2)
    assert (capped["budget"] - capped["budget_left"]) / capped["value"] / 1000 < 1.1 * cost_per_click / 2
    assert capped["value"] < 0.7 * uncapped["value"]
    assert capped["share_of_optimum"] > 0.9
    _, lengths = run_flight(protocol="daily")
    assert len(lengths) == 96
    assert len(set(lengths)) > 1
    with pytest.raises(InputError, match="carry_over"):
        run_flight(protocol="daily", carry_over=True)


def test_as_agent_with_vector_wrappers_reproduces_observations_with_frozen_statistics(campaigns):
    log = campaigns[0].train
    unwrapped_envs = gymnasium.make_vec(ENV_ID, 4, campaign=Campaign("x", log, log), autoreset_mode="NextStep")
    envs = wrappers.vector.NormalizeObservation(unwrapped_envs)
    actions = np.random.default_rng(0).integers(3, 8, (100, 4))
    envs.reset(seed=9)
    for row in actions[:50]:
        envs.step(row)
    envs.update_running_mean = False
    env_observations = [envs.reset(seed=0)[0][0], *(envs.step(row)[0][0] for row in actions[:-1])]
    envs.update_running_mean = True
    unwrapped_envs.core.flights = unwrapped_envs.cohorts[0].core.flights
    np.testing.assert_allclose(collect_replay_observations(envs, log, actions[:, 0]), env_observations, atol=1e-3)
    assert envs.update_running_mean


class NegateAction(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(-action)


class RewardInObservation(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation + reward, reward, *rest


@pytest.mark.parametrize(("wrap", "message"), [(NegateAction, "ActionWrapper"), (RewardInObservation, "has no reward")])
def test_replay_with_unsupported_wrapper_raises(campaigns, wrap, message):
    env = wrap(gymnasium.make(ENV_ID, campaign=campaigns[0], actions="continuous"))
    with pytest.raises(InputError, match=message):
        replay(campaigns[0], as_agent(env, lambda observation: 0.1))


def test_vector_env_agent_matches_single_env_agent(campaigns):
    single = gymnasium.make(ENV_ID, campaign=campaigns[0], actions="continuous").unwrapped
    batched = gymnasium.make_vec(ENV_ID, 2, campaign=campaigns[0], actions="continuous")
    result = replay(campaigns[1], batched.agent(choose_pacing_action), "1/8")
    assert result["value"] == replay(campaigns[1], single.agent(choose_pacing_action), "1/8")["value"]
    assert result["share_of_optimum"] > 0.9


def test_replay_on_training_rows_of_any_campaign_raises(campaigns):
    env = gymnasium.make(ENV_ID, campaign=campaigns[:2], actions="continuous").unwrapped
    for campaign in campaigns[:2]:
        earlier_split = Campaign("again", campaign.train[:5000], campaign.train[5000:])
        with pytest.raises(InputError, match="trained on rows of this test log"):
            replay(earlier_split, env.agent(choose_pacing_action))


def test_env_with_several_campaigns_samples_one_per_flight(campaigns):
    mixed_campaigns = [campaigns[0], replace(campaigns[1], source="real")]
    batched = gymnasium.make_vec(ENV_ID, 6, campaign=mixed_campaigns)
    singles = gymnasium.make_vec(ENV_ID, 6, "sync", {"autoreset_mode": "SameStep"}, campaign=mixed_campaigns)
    _, info = batched.reset(seed=0)
    assert info["source"].tolist() == singles.reset(seed=0)[1]["source"].tolist()
    assert set(info["source"]) == {"real", "simulated"}
    for actions in np.random.default_rng(0).integers(11, size=(101, 6)):
        *actual, actual_info = batched.step(actions)
        *expected, expected_info = singles.step(actions)
        np.testing.assert_equal(actual, expected)
        for key in REPORT.names:
            np.testing.assert_array_equal(actual_info[key], expected_info[key])


def test_env_from_task_matches_env_from_campaign(campaigns):
    by_campaign = gymnasium.make(ENV_ID, campaign=campaigns[0], auction="first")
    observation, info = by_campaign.reset(seed=1)
    task = prepare_run(campaigns[0], make_protocol(auction="first"), info["budget"]).task
    by_task = gymnasium.make(ENV_ID, task=task)
    np.testing.assert_array_equal(by_task.reset(seed=1)[0], observation)
    np.testing.assert_equal(by_task.step(5), by_campaign.step(5))
    for option in ({"budget": "1/8"}, {"protocol": "rlb"}, {"delay": 2}, {"campaign": "2997"}):
        with pytest.raises(InputError, match="a task has its own"):
            gymnasium.make(ENV_ID, task=task, **option)


class PacingLearner(EnvLearner):
    def learn(self, tasks, seed):
        print("learning from", len(tasks), "with budget", tasks[0].budget)
        env = gymnasium.make(ENV_ID, task=tasks, actions="continuous")
        return as_agent(env, lambda observation: (1 + seed) * choose_pacing_action(observation))


@pytest.mark.parametrize(("train_on_others", "tasks"), [(False, 1), (True, 2)])
def test_study_trains_env_learner_once_for_all_budgets(campaigns, capsys, train_on_others, tasks):
    runs = compare(
        campaigns, {"mine": PacingLearner()}, ["1/32", "1/8"], seeds=2, jobs=1, train_on_others=train_on_others
    )
    assert capsys.readouterr().out.splitlines() == [f"learning from {tasks} with budget 0"] * 6
    assert replay(campaigns[2], PacingLearner(), "1/8", seed=1)["value"] == runs["value"].iloc[-1]


def test_invalid_learner_env_or_action_raises(campaigns):
    class InvalidLearner(EnvLearner):
        def learn(self, tasks, seed):
            return choose_pacing_action

    with pytest.raises(InputError, match="must return `as_agent"):
        replay(campaigns[0], InvalidLearner())
    with pytest.raises(InputError, match="is not Bidding-v0"):
        as_agent(gymnasium.make("CartPole-v1"), choose_pacing_action)
    with pytest.raises(InputError, match=r"Discrete\(11\) as actions"):
        replay(campaigns[0], as_agent(gymnasium.make(ENV_ID, campaign=campaigns[0]), lambda observation: -1))


@pytest.mark.slow
def test_example_ppo_learner_improves_with_training():
    ppo = load_agent(f"{EXAMPLES / 'my_learner.py'}:Ppo")
    campaign = reference.make_random_campaign(3, 50_000, price_factor=0.5)
    assert replay(campaign, ppo(rollouts=1, learning_rate=1e-9), "1/8")["share_of_optimum"] < 0.8
    assert replay(campaign, ppo(), "1/8")["share_of_optimum"] > 0.95
