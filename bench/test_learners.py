"""The environment against one in NumPy, and DQN's updates against Stable-Baselines3's. All on one thread."""

import time

import gymnasium
import numpy as np
import pytest

from bench.timing import Baseline, TimedResult
from learners import Dqn
from learners.rl.experience import ReplayBuffer
from learners.rl.training import ALGORITHMS, ROUND_UPDATES, use_one_thread
from rtbcore import Formula, spend_curve
from rtbcore.data import load_campaign
from rtbcore.training.actions import ACTION_FACTORS
from tests import reference

ENV_ID = "rtbcore.envs:Bidding-v0"
PAPER = {"state": "paper", "reward": "paper", "actions": "paper"}
# Our time is the mean over this many batches. A single one would include refilling the CPU caches after NumPy.
BATCH_COUNT = 5


class NumpyEnv(gymnasium.Env):
    """The paper's environment with one mask for each episode."""

    def __init__(self, campaign):
        self.log = campaign.train
        self.size = len(campaign.test) // 100
        self.budget = self.log.cost * 100 * self.size // len(self.log) // 32
        self.lam0 = spend_curve(self.log, Formula()).lam_for(self.budget / 100 / self.size)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.np_random.integers(len(self.log) - 100 * self.size)
        self.t = 0
        self.budget_left = self.budget
        self.lam = self.lam0
        return np.zeros(7, np.float32), {}

    def step(self, action):
        self.lam *= float(ACTION_FACTORS["paper"][action])
        rows = slice(self.start + self.t * self.size, self.start + (self.t + 1) * self.size)
        pctr, price = self.log.pctr[rows], self.log.price[rows]
        won = np.flatnonzero(pctr / self.lam >= price)
        if (cost := int(price[won].sum())) > self.budget_left:
            won = won[price[won].cumsum() <= self.budget_left]
            cost = int(price[won].sum())
        value = float(pctr[won].sum())
        beta = cost / max(self.budget_left, 1)
        self.t += 1
        self.budget_left -= cost
        state = self.t, self.budget_left, 100 - self.t, beta, cost / max(len(won), 1), len(won) / self.size, value
        return np.array(state, np.float32), value, self.t == 100, False, {}


@pytest.mark.parametrize(
    ("name", "options"), [("the paper's state and reward", PAPER), ("default state and reward", {})]
)
def test_vector_env_is_faster_than_numpy(compare_speed, full_size, name, options):
    """Time whole flights with resets. NumPy uses the paper's state and reward, which are cheaper than the default."""
    campaign = load_campaign("3358" if full_size else "2997")
    flight_count = 256 if full_size else 2
    vector_env = gymnasium.make_vec(ENV_ID, flight_count, campaign=campaign, **options)
    numpy_env = NumpyEnv(campaign)
    actions = vector_env.single_action_space.n // 2 + np.random.default_rng(0).integers(-2, 3, (100, flight_count))
    vector_env.reset(seed=0)

    def run_sequential():
        rewards = []
        for flight in actions.T - vector_env.single_action_space.n // 2 + 3:
            numpy_env.reset()
            rewards.append(sum(numpy_env.step(action)[1] for action in flight))
        return np.mean(rewards)

    def run_batched():
        start = time.process_time()
        for row in np.tile(actions, (BATCH_COUNT, 1)):
            *_, info = vector_env.step(row)
        return TimedResult(info["final_info"]["value"].mean(), (time.process_time() - start) / BATCH_COUNT)

    our_value, numpy_value = compare_speed(
        f"Bidding-v0, {name}", run_batched, Baseline("NumPy", run_sequential, speedup=14, goal=30), rounds=3
    )
    assert our_value == pytest.approx(numpy_value, rel=0.1 if full_size else 0.5)


@pytest.mark.slow
@pytest.mark.long
def test_dqn_updates_are_faster_than_stable_baselines3(compare_speed, full_size):
    """Time both DQNs, including sampling: the same transitions, two hidden layers of 64 and batches of 256.

    Stable-Baselines3's SAC has continuous actions only, so it is no baseline for ours.
    """
    sb3 = pytest.importorskip("stable_baselines3")
    update_count = 100 if full_size else 3
    rng = np.random.default_rng(0)
    env = gymnasium.make(ENV_ID, campaign=reference.make_random_campaign())
    model = sb3.DQN("MlpPolicy", env, learning_starts=2000, batch_size=256, policy_kwargs={"net_arch": [64, 64]})
    model.learn(1000)

    settings = Dqn(units=64, layers=2, reward="paper").make_training_settings()  # so that actions are not paired
    (observation_size,) = env.observation_space.shape
    algorithm = ALGORITHMS[settings.algorithm](settings, observation_size, int(env.action_space.n), rng)
    sb3_buffer = model.replay_buffer
    buffer = ReplayBuffer(capacity=1000, observation_size=observation_size)
    buffer.add(
        observations=sb3_buffer.observations[:1000, 0],
        actions=sb3_buffer.actions[:1000, 0],
        rewards=sb3_buffer.rewards[:1000],
        next_observations=sb3_buffer.next_observations[:1000, 0],
        discount=settings.gamma,
    )

    def run_our_updates():
        for start in range(0, update_count, ROUND_UPDATES):
            transitions = buffer.sample(256 * min(ROUND_UPDATES, update_count - start), rng)
            for batch in algorithm.make_batches(transitions, share_done=0.5):
                algorithm.update(batch, share_done=0.5)
            if start % settings.target_period == 0:
                algorithm.networks.update_target()

    def run_sb3_updates():
        model.train(gradient_steps=update_count, batch_size=256)

    with use_one_thread():
        compare_speed(
            f"{update_count} updates of DQN",
            run_our_updates,
            Baseline("Stable-Baselines3", run_sb3_updates, speedup=1.2, goal=2),
            rounds=45,
        )
    assert algorithm.networks.optimiser.steps == model._n_updates
