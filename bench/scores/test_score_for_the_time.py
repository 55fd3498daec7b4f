"""`sac` against Stable-Baselines3's learners, which get five times as long to train."""

import time

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

from learners import Sac, from_policy, train
from learners.rl.experience import shape_rewards
from learners.rl.training import use_one_thread
from rtbcore import replay

ENV_ID = "rtbcore.envs:Bidding-v0"


@pytest.mark.slow
def test_sac_beats_stable_baselines_with_a_fifth_of_the_time(full, report, suite):
    """One policy from the six training halves of the pacing suite, scored on its 36 runs.

    Both sides have the same formula, state, actions, drift, discount and scaled regret. Time is CPU time, since `sac`
    uses a second core.
    """
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.vec_env import DummyVecEnv

    runs = suite[: None if full else 6]
    campaigns = [campaign for campaign, _ in runs[::6]]

    def compute_score(agent):
        return np.mean([replay(campaign, agent, share)["share_of_optimum"] for campaign, share in runs])

    learner = Sac(formula="linear") if full else Sac(formula="linear", updates=1)
    options = {name: getattr(learner, name) for name in ("formula", "state", "actions", "reward", "drift")}

    def make_env(campaign):
        env = gymnasium.make(ENV_ID, campaign=campaign, budget=None, **options)
        return TransformReward(env, lambda reward: float(shape_rewards(np.float64(reward), learner.reward)))

    train(Sac(updates=1), campaigns[0])  # compiling is not training
    start = time.process_time()
    policy = train(learner, campaigns)
    seconds = time.process_time() - start
    sac_score = compute_score(from_policy(policy))
    report(f"sac scores {sac_score:.4f} on the pacing suite after {seconds:.0f} s")
    baseline_scores = []
    for algorithm in (sb3.DQN, sb3.PPO):
        envs = [make_env(campaign) for campaign in campaigns]
        model = algorithm("MlpPolicy", DummyVecEnv([lambda env=env: env for env in envs]), gamma=learner.gamma, seed=0)
        label = f"Stable-Baselines3's {algorithm.__name__}"
        with use_one_thread():
            steps = _train_for_duration(model, 5 * seconds)
        baseline_score = compute_score(
            envs[0].unwrapped.agent(lambda observation, model=model: model.predict(observation, deterministic=True)[0])
        )
        report(f"{label} scores {baseline_score:.4f} after {5 * seconds:.0f} s, {steps:,} steps")
        baseline_scores.append(baseline_score)
    assert max(baseline_scores) < sac_score or not full


def _train_for_duration(model, seconds):
    """Train `model` for `seconds`. DQN explores for a share of the announced steps, so estimate their number."""
    end = time.process_time() + seconds
    model.learn(int(seconds * 8000) + 1, callback=lambda *_: time.process_time() < end)
    while time.process_time() < end:
        model.exploration_schedule = lambda _: 0.05
        model.learn(10**9, callback=lambda *_: time.process_time() < end, reset_num_timesteps=False)
    return model.num_timesteps
