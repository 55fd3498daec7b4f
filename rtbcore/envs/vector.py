"""`Bidding-v0` for `gymnasium.make_vec`: many flights in one compiled step."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rtbcore.envs.agent import PolicyAgent, as_agent
from rtbcore.envs.core import BiddingCore, Campaigns, Info, add_masks, validate_actions
from rtbcore.training.controller import ChooseAction
from rtbcore.utils.display import inherit_keyword_signature
from rtbcore.utils.errors import InputError


class Cohort(NamedTuple):
    """Flights that start, step and end together. Only a `reset_mask` creates a second cohort."""

    core: BiddingCore  # a shallow copy that holds the cohort's flights
    env_indices: np.ndarray  # the environment of each flight
    active: np.ndarray  # False if the flight's environment has been reset; its outputs are then discarded

    @property
    def is_done(self) -> bool:
        return self.core.flights is None or self.core.flights.done


class StepResult(NamedTuple):
    """The outputs of a step, with one row per flight of a cohort."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: bool
    info: Info


class BiddingVectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` training flights in one compiled step. `BiddingCore` lists the options.

    Args:
        autoreset_mode: With SAME_STEP, the step that ends a flight also starts the next, so no step is a no-op.
            Some of Gymnasium's wrappers need NEXT_STEP. With DISABLED, call `reset` yourself.
    """

    @inherit_keyword_signature(BiddingCore)
    def __init__(
        self,
        num_envs: int = 1,
        campaign: Campaigns = None,
        render_mode: None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        **options: Any,
    ) -> None:
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            modes = ", ".join(mode.value for mode in AutoresetMode)
            raise InputError(f"autoreset_mode must be one of {modes}, not {autoreset_mode!r}") from None
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self.core = BiddingCore(campaign, **options)
        self.num_envs = num_envs
        self.observation_names = self.core.observation_names
        self.single_observation_space = self.core.observation_space
        self.single_action_space = self.core.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generators = [_create_generator(seed=None) for _ in range(num_envs)]
        self.cohorts: list[Cohort] = []

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Any = None) -> tuple[np.ndarray, Info]:
        """Start all flights, or those of `options["reset_mask"]`.

        Flight i equals the flight of a single environment that is reset with `seed` + i.
        """
        mask = self._parse_reset_mask(options)
        env_indices = np.flatnonzero(mask)
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            if len(seeds) != self.num_envs:
                raise InputError(f"expected {self.num_envs} seeds, not {len(seeds)}")
            for env_index in env_indices.tolist():
                if seeds[env_index] is not None:
                    self.generators[env_index] = _create_generator(seeds[env_index])
        _, columns = self._start_cohort(env_indices)

        observations = np.empty((self.num_envs, len(self.observation_names)), np.float32)
        for cohort in self.cohorts:
            assert cohort.core.flights is not None
            observations[cohort.env_indices[cohort.active]] = cohort.core.flights.observations[cohort.active]
        return observations, add_masks(_scatter_columns(columns, env_indices, self.num_envs), mask)

    def agent(self, choose: ChooseAction) -> PolicyAgent:
        """Return an agent whose policy is the unbatched `choose(observation)`. With wrappers, use `as_agent`."""
        return as_agent(self, choose)

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        """Run one episode of each flight with `actions`.

        Under SAME_STEP, a terminal step returns the first observations of the next flights. The terminal observations
        and info are in the info's `final_obs` and `final_info`.
        """
        manual_reset = self.autoreset_mode is AutoresetMode.DISABLED
        if not self.cohorts or (manual_reset and any(cohort.is_done for cohort in self.cohorts)):
            raise ResetNeeded("an environment has no flight in progress: call reset()")
        truncated = np.zeros(self.num_envs, bool)
        if len(self.cohorts) == 1:  # fast path: nothing to merge
            observations, rewards, done, info = self._step_cohort(self.cohorts[0], actions)
            return observations, rewards, np.full(self.num_envs, done), truncated, info

        actions = validate_actions(actions, self.num_envs, self.single_action_space)  # before any cohort steps
        observations = np.empty((self.num_envs, len(self.observation_names)), np.float32)
        rewards = np.empty(self.num_envs)
        terminated = np.empty(self.num_envs, bool)
        info = {}
        for cohort in list(self.cohorts):
            rows = cohort.active.copy()
            env_indices = cohort.env_indices[rows]
            step = self._step_cohort(cohort, actions[cohort.env_indices])
            observations[env_indices] = step.observations[rows]
            rewards[env_indices] = step.rewards[rows]
            terminated[env_indices] = step.terminated
            self._merge_info(info, step.info, rows, env_indices)
        return observations, rewards, terminated, truncated, info

    def _step_cohort(self, cohort: Cohort, actions: np.ndarray) -> StepResult:
        full_mask = np.ones(len(cohort.env_indices), bool)
        if cohort.is_done:  # under NEXT_STEP, this step only starts the next flights
            observations, info = self._restart_cohort(cohort)
            return StepResult(observations, np.zeros(len(cohort.env_indices)), False, add_masks(info, full_mask))
        observations, rewards, done, info = cohort.core.step(actions)
        if done and self.autoreset_mode is AutoresetMode.SAME_STEP:
            final = {"final_obs": observations, "final_info": add_masks(info, full_mask)}
            observations, info = self._restart_cohort(cohort)
            info |= final
        return StepResult(observations, rewards, done, add_masks(info, full_mask))

    def _restart_cohort(self, cohort: Cohort) -> tuple[np.ndarray, Info]:
        """Start the next flights of the finished `cohort`. Return their observations and info in its row order."""
        rows = cohort.active.copy()
        observations = np.zeros((len(rows), len(self.observation_names)), np.float32)
        observations[rows], columns = self._start_cohort(cohort.env_indices[rows])
        return observations, _scatter_columns(columns, rows, len(rows))

    def _start_cohort(self, env_indices: np.ndarray) -> tuple[np.ndarray, Info]:
        """Move the environments `env_indices` to a new cohort. Return their first observations and info."""
        starts = np.zeros(self.num_envs, bool)
        starts[env_indices] = True
        for cohort in self.cohorts:
            cohort.active[starts[cohort.env_indices]] = False
        new_cohort = Cohort(copy.copy(self.core), env_indices, active=np.ones(len(env_indices), bool))
        self.cohorts = [cohort for cohort in self.cohorts if cohort.active.any()] + [new_cohort]
        return new_cohort.core.reset([self.generators[env_index] for env_index in env_indices.tolist()])

    def _merge_info(self, info: Info, cohort_info: Info, rows: np.ndarray, env_indices: np.ndarray) -> None:
        """Copy `rows` of `cohort_info` into `info` at `env_indices`."""
        for key, column in cohort_info.items():
            if isinstance(column, dict):
                self._merge_info(info.setdefault(key, {}), column, rows, env_indices)
            else:
                zeros = np.zeros((self.num_envs, *column.shape[1:]), column.dtype)
                info.setdefault(key, zeros)[env_indices] = column[rows]

    def _parse_reset_mask(self, options: Info | None) -> np.ndarray:
        if not options or "reset_mask" not in options:
            return np.ones(self.num_envs, bool)
        mask = np.array(options["reset_mask"])
        if mask.shape != (self.num_envs,) or mask.dtype != bool or not mask.any():
            raise InputError(f"reset_mask must be {self.num_envs} booleans, at least one of them True, not {mask}")
        if not self.cohorts and not mask.all():
            raise ResetNeeded("the first reset must start every environment: omit reset_mask")
        return mask


def _scatter_columns(columns: Info, rows: np.ndarray, count: int) -> Info:
    """Scatter `columns` to `rows` of arrays of length `count`. Other entries are 0, or None in object arrays."""
    scattered = {}
    for key, column in columns.items():
        scattered[key] = np.full(count, None if column.dtype == object else 0, column.dtype)
        scattered[key][rows] = column
    return scattered


def _create_generator(seed: int | None) -> np.random.Generator:
    """Return the generator that a single environment creates from `seed`."""
    generator, _ = np_random(seed)
    return generator
