"""Inference with a trained policy in a replay or in `Live`, where an agent is given a `State`."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from rtbcore.agents.lookalike import summarize_weights
from rtbcore.agents.state import Flight, State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.auction.totals import Totals
from rtbcore.model.log import Log
from rtbcore.pacing.forecast import SpendForecast
from rtbcore.prices.shading import Shading
from rtbcore.training.actions import FROM_LAM0, decode_actions, set_lambda
from rtbcore.training.observation import (
    FLIGHT_STATS,
    OBSERVATION_LIMIT,
    create_flight_stats,
    get_observation_names,
    write_observation,
)
from rtbcore.training.pctr_level import LEVEL_STATS, compute_levels, compute_mean_root, write_level_observation
from rtbcore.training.plan import compute_cap_slack, initialize_plans, update_plan
from rtbcore.training.simulator import SimulatorOptions

ChooseAction = Callable[[np.ndarray], ArrayLike]  # a policy: from one observation to one action


class LambdaController:
    """Converts each `State` to the observation that a policy had in training, and the policy's action to λ.

    Args:
        bids: How λ becomes a bid.
        options: Those that the policy was trained with.
        lam0_log: The training rows on which λ₀ would have spent a flight's budget; by default all.
    """

    SAVED_FIELDS: ClassVar = {"stats": "_stats", "forecast": "_forecast", "level_stats": "_level_stats"}

    def __init__(
        self, task: Task, bids: Formula | Shading, options: SimulatorOptions, lam0_log: Log | None = None
    ) -> None:
        self._forecast = (
            SpendForecast(task, bids, is_seasonal=False, curve_log=lam0_log) if options.needs_plan else None
        )
        self.curve = self._forecast.training_curve if self._forecast else task.curve(bids, lam0_log)
        self._cpc_cap = task.cpc_cap
        self.options = options
        self._observation_size = len(get_observation_names(options.observation, options.lookalike))
        self._last_flight_key: tuple[int, int, int] | None = None
        self._stats = np.zeros(0, FLIGHT_STATS)
        self._is_level_aware = options.observation == "level-aware"
        if self._is_level_aware:
            self._level_stats = np.zeros(1, LEVEL_STATS)
            self._training_mean_root = compute_mean_root(task.log.pctr)

    def act(self, state: State, choose_action: ChooseAction) -> float:
        """Return the λ that the policy `choose_action` sets in `state`.

        Under a delay, the policy observes the flight as of the reported episode. Some entries tell of pending ones.
        """
        if state.t == 0:
            self._start_flight(state.flight)
        elif state.auctions == 0:  # no feedback
            return state.lam
        else:
            self._stats["lam"] = state.reported.lam

        t = state.t - len(state.pending)
        action = choose_action(self._build_observation(state, t))
        factor = decode_actions(self.options.actions, np.ravel(action)).item()
        if self._forecast and self.options.actions == "plan":
            factor *= self._forecast.records["planned_lam"].item() / self._stats["lam0"].item()
        return set_lambda(self._stats[0], t, factor, self.options.actions in FROM_LAM0)

    @property
    def lam0(self) -> float:
        """The λ₀ of the current flight."""
        return self._stats["lam0"].item()

    def _start_flight(self, flight: Flight) -> None:
        flight_key = flight.budget, flight.auctions, flight.episodes
        if flight_key != self._last_flight_key:  # Most flights repeat it, and interpolating the curve is slow.
            budgets = np.array([flight.budget])
            auctions = np.array([flight.auctions])
            self._initial_stats = create_flight_stats(self.curve, budgets, auctions, flight.episodes)
            self._initial_stats["lam0"] *= self.options.lam0_factor
            self._initial_stats["lam"] = self._initial_stats["lam0"]
            self._last_flight_key = flight_key
        self._stats = self._initial_stats.copy()
        if self._is_level_aware:
            self._level_stats = np.zeros(1, LEVEL_STATS)
        if self._forecast:
            self._forecast.reset(self._stats["budget"].item() / flight.episodes, self.lam0)
            initialize_plans(self._forecast.records, self.curve, self._stats)

    def _build_observation(self, state: State, t: int) -> np.ndarray:
        observation = np.zeros(self._observation_size, np.float32)
        is_paper = self.options.observation == "paper"
        won = Totals(state.impressions, state.clicks, state.cost, state.value)
        write_observation(
            observation, self._stats[0], is_paper, t, state.budget_left, state.auctions_unpaid, state.auctions, won
        )
        if self._forecast and state.t > 0:
            out = observation if self.options.observation == "forecast" else observation[:0]
            self._update_plan(self._forecast, out, state)
        if self._is_level_aware and state.t > 0:
            level = compute_levels(compute_mean_root(state.pctr), self._training_mean_root)
            pending_log_lam = fmean(math.log(episode.lam) for episode in state.pending or [state.reported])
            write_level_observation(
                observation,
                self._level_stats[0],
                self._stats[0],
                level,
                state.auctions,
                state.cost,
                state.value,
                pending_log_lam,
            )
        if self.options.lookalike:
            weight = summarize_weights(state.lookalike, self.options.lookalike == "p70")
            observation[-1] = min(weight, OBSERVATION_LIMIT)
        return observation

    def _update_plan(self, forecast: SpendForecast, observation: np.ndarray, state: State) -> None:
        forecast.observe(state.pctr, state.reported.lam, state.cost, request_count=state.auctions)
        update_plan(
            observation,
            forecast.records[0],
            state.reported.lam,
            state.budget_left,
            state.auctions_left,
            state.episodes_left,
            np.array([episode.lam for episode in state.pending], float),
            np.array([episode.auctions for episode in state.pending], np.int64),
            compute_cap_slack(self._cpc_cap, state.total_cost, state.total_value),
        )
