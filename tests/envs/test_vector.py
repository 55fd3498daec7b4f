"""Compares the batched environment with Gymnasium's `SyncVectorEnv` over single environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics

from rtbcore import InputError
from tests import reference

ENV_ID = "rtbcore.envs:Bidding-v0"
EPISODES_PER_FLIGHT = 10  # in a flight of the protocol rlb


@pytest.fixture(scope="module")
def options():
    return {"campaign": reference.make_random_campaign(), "protocol": "rlb"}


def assert_same_info(actual, expected):
    for key in {"lam", "budget_left", "value", "final_obs", "final_info"} & {*actual, *expected}:
        mask = expected[f"_{key}"]
        np.testing.assert_array_equal(actual[f"_{key}"], mask)
        if key == "final_info":
            assert_same_info(actual[key], expected[key])
        else:
            np.testing.assert_array_equal(actual[key][mask], np.stack(expected[key][mask]))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_with_partial_resets_matches_single_envs(options, mode):
    batched = gymnasium.make_vec(ENV_ID, 4, autoreset_mode=mode, **options)
    singles = gymnasium.make_vec(ENV_ID, 4, "sync", {"autoreset_mode": mode}, **options)
    assert batched.metadata["autoreset_mode"] is mode

    def reset(mask, seed=None):
        actual, expected = (envs.reset(seed=seed, options={"reset_mask": mask}) for envs in (batched, singles))
        np.testing.assert_array_equal(actual[0], expected[0])
        np.testing.assert_array_equal(actual[1]["_source"], mask)

    reset(np.ones(4, bool), seed=5)
    rng = np.random.default_rng(0)
    for t in range(120):
        actions = rng.integers(0, 11, 4)
        *actual, actual_info = batched.step(actions)
        *expected, expected_info = singles.step(actions)
        for actual_column, expected_column in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(actual_column, expected_column)
        assert_same_info(actual_info, expected_info)
        mask = (rng.random(4) < 0.05) & (t > 25)
        if mode is AutoresetMode.DISABLED:
            mask |= expected[2]
        if mask.any():
            reset(mask, seed=t if t % 2 else None)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_record_episode_statistics_counts_full_flights(options, mode):
    envs = RecordEpisodeStatistics(gymnasium.make_vec(ENV_ID, 2, autoreset_mode=mode, **options))
    if mode == "NextStep":
        envs = NormalizeObservation(envs)
    envs.reset(seed=0)
    infos = [envs.step(np.array([5, 5]))[-1] for _ in range(35)]
    assert [info["episode"]["l"].tolist() for info in infos if "episode" in info] == [
        [EPISODES_PER_FLIGHT, EPISODES_PER_FLIGHT]
    ] * 3


def test_invalid_mode_mask_or_missing_reset_raises(options):
    with pytest.raises(InputError, match="NextStep"):
        gymnasium.make_vec(ENV_ID, 2, autoreset_mode="never", **options)
    envs = gymnasium.make_vec(ENV_ID, 2, autoreset_mode="Disabled", **options)
    envs.reset()
    with pytest.raises(InputError, match="2 booleans"):
        envs.reset(options={"reset_mask": np.array([0, 1])})
    for _ in range(EPISODES_PER_FLIGHT):
        envs.step([5, 5])
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step([5, 5])
