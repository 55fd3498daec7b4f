"""Runs copies of a user's Gymnasium wrappers in a replay, around a stub that returns the replay's reports."""

import copy
import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorActionWrapper, VectorEnv, VectorWrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from rtbcore.envs.core import Info, add_masks, convert_to_scalars, get_report_columns
from rtbcore.utils.errors import InputError

AnyEnv = gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]
CHECKER_WRAPPERS = OrderEnforcing | PassiveEnvChecker  # added by `gymnasium.make`; they transform nothing
UNKNOWN_REWARD = math.nan  # the regret needs hindsight, which a replay's agent never has


class StubEnv:
    """Replaces the environment inside the wrappers, and returns the observation and info that were last set."""

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "observation_names", "metadata"):
            setattr(self, name, getattr(env, name))
        self.observation: Any = None
        self.info: Info = {}
        self.actions_received: list[Any] = []

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        return self.observation, self.info


class SingleStubEnv(StubEnv, gymnasium.Env[Any, Any]):
    """The stub for a single environment."""

    def set_observation(self, observation: np.ndarray, reports: np.ndarray) -> None:
        self.observation = observation
        self.info = convert_to_scalars(get_report_columns(reports))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        self.actions_received.append(action)
        return self.observation, UNKNOWN_REWARD, False, False, self.info


class VectorStubEnv(StubEnv, VectorEnv[Any, Any, Any]):
    """The stub for a vector environment. It repeats one flight in every row, as wrappers have a fixed batch size."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.num_envs = env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space

    def set_observation(self, observation: np.ndarray, reports: np.ndarray) -> None:
        self.observation = np.tile(observation, (self.num_envs, 1))
        self.info = add_masks(get_report_columns(reports.repeat(self.num_envs)), np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        self.actions_received.append(actions)
        all_false = np.zeros(self.num_envs, bool)
        return self.observation, np.full(self.num_envs, UNKNOWN_REWARD), all_false, all_false, self.info


class WrapperStack:
    """A copy of the wrappers of `env`, with running statistics frozen and no reference to its logs."""

    def __init__(self, env: AnyEnv) -> None:
        self.is_vectorized = isinstance(env, VectorEnv)
        self.stub_env = VectorStubEnv(env.unwrapped) if self.is_vectorized else SingleStubEnv(env.unwrapped)
        layers = list_wrappers(env)
        memo: dict[int, Any] = {id(layers[-1].env): self.stub_env, id(env.unwrapped): self.stub_env}
        try:
            self.outermost: Any = copy.deepcopy(env, memo)
        except TypeError as error:
            raise InputError(f"a wrapper cannot be copied for the replay, so remove it first: {error}") from error
        self._action: Any = None  # the last action, as the policy returned it
        self._inner_action: Any = None  # the same action after the wrappers
        for wrapper in list_wrappers(self.outermost):
            if hasattr(wrapper, "update_running_mean"):
                wrapper.update_running_mean = False

    def transform_observation(self, observation: np.ndarray, reports: np.ndarray, is_first: bool) -> Any:
        """Apply the wrappers to `observation` and `reports`, by a reset if `is_first` and otherwise by a step."""
        self.stub_env.set_observation(observation, reports)
        if is_first:
            wrapped, _ = self.outermost.reset()
        else:
            self.stub_env.actions_received.clear()
            wrapped, *_ = self.outermost.step(self._action)
            self._validate_received_action()
        if isinstance(wrapped, np.ndarray) and np.isnan(wrapped).any():
            raise InputError(
                "a wrapper's observation contains NaN; a wrapper may use the info, but a replay has no reward"
            )
        return _get_first_row(wrapped) if self.is_vectorized else wrapped

    def transform_action(self, action: Any) -> Any:
        """Apply the action wrappers to the policy's `action`."""
        if isinstance(self.stub_env, VectorStubEnv):
            action = np.stack([np.asarray(action)] * self.stub_env.num_envs)
        self._action = action
        for wrapper in list_wrappers(self.outermost):
            if isinstance(wrapper, gymnasium.ActionWrapper):
                action = wrapper.action(action)
            elif isinstance(wrapper, VectorActionWrapper):
                action = wrapper.actions(action)
        self._inner_action = copy.copy(action)
        return action[0] if self.is_vectorized else action

    def _validate_received_action(self) -> None:
        """Reject actions changed outside an `ActionWrapper`: the replay bids an episode before the wrappers step."""
        received = self.stub_env.actions_received
        if len(received) != 1 or not np.array_equal(np.ravel(received[0]), np.ravel(self._inner_action)):
            raise InputError(
                "a wrapper changes or repeats actions in its `step`, which a replay cannot follow; "
                "change them in an ActionWrapper, or in the policy"
            )


def list_wrappers(env: Any) -> list[Any]:
    """Return the wrappers of `env`, outermost first, without the innermost checkers added by `gymnasium.make`."""
    layers = []
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        layers.append(env)
        env = env.env
    while layers and isinstance(layers[-1], CHECKER_WRAPPERS):
        layers.pop()
    return layers


def _get_first_row(observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: _get_first_row(item) for key, item in observations.items()}
    if isinstance(observations, tuple):
        return tuple(map(_get_first_row, observations))
    return observations[0]
