import json

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from rtbcore import InputError

ENV_ID = "rtbcore.envs:AdServer-v0"


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_ad_env_passes_gymnasium_checker():
    check_env(gymnasium.make(ENV_ID, scenario="normal").unwrapped)


def test_step_updates_counts_and_applies_custom_reward():
    env = gymnasium.make(
        ENV_ID, ctr=[0, 1], impressions=3, reward=lambda ad, click, observation: 5 * click - 1, render_mode="json"
    )
    env.reset(seed=0)
    observations, rewards, _, truncated, infos = zip(*(env.step(ad) for ad in (1, 0, 1)), strict=True)
    assert rewards == (4, -1, 4)
    assert truncated == (False, False, True)
    assert observations[-1].tolist() == [[1, 2], [0, 2]]
    assert infos[-1]["regret"] == 1
    assert json.loads(env.render())["ads"][1] == {"ad": 1, "impressions": 2, "clicks": 2}


def test_render_rgb_array_changes_after_step():
    env = gymnasium.make(ENV_ID, render_mode="rgb_array")
    env.reset()
    empty = env.render()
    env.step(3)
    assert empty.shape == (400, 600, 3)
    assert (env.render() != empty).any()


def test_make_with_unknown_scenario_raises():
    with pytest.raises(InputError, match="unknown scenario"):
        gymnasium.make(ENV_ID, scenario="x")
