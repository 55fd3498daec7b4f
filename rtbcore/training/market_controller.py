"""Inference with a policy that was trained on a `MarketSimulator`."""

import math
from typing import ClassVar

import numpy as np

from rtbcore.agents.state import State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.pacing.soft_target import find_first_episode
from rtbcore.prices.shading import Shading
from rtbcore.training.controller import ChooseAction
from rtbcore.training.market_model import fit_market_model
from rtbcore.training.market_observation import (
    DAY_STATS,
    MarketObservation,
    create_day_stats,
    get_log_scale,
    observe_outcome,
    observe_requests,
    predict_outcome,
    predict_price_level,
    write_market_observation,
)


class MarketController:
    """Converts each `State` to the observation that a policy had in training, and the policy's action to λ.

    The arguments are those of `MarketSimulator`.
    """

    SAVED_FIELDS: ClassVar = {
        "stats": "_stats",
        "forecast": "_forecast",
        "cost_before": "_cost_before",
        "value_before": "_value_before",
    }

    def __init__(self, task: Task, bids: Formula | Shading, lam0_factor: float = 1.0) -> None:
        self._model = fit_market_model(task, bids)
        self._target = task.cpc_cap
        self._lam0_factor = lam0_factor
        self._stats = np.zeros(0, DAY_STATS)

    def act(self, state: State, choose_action: ChooseAction) -> float:
        """Return the λ that the policy `choose_action` sets in `state`. An action is a number from −1 to 1."""
        if state.t == 0:
            self._start_day(state)
        model, stats = self._model, self._stats[0]
        episode = int(stats["end"]) - state.episodes_left
        if state.t > len(state.pending):
            if state.next_pctr is None:
                self._observe_requests(state.pctr, state.auctions, episode - 1 - len(state.pending))
            # An exhausted budget censors the value won.
            if state.budget_left > math.exp(model.mean_price_level) and state.reported.lam < math.inf:
                observe_outcome(model, stats, -math.log(state.reported.lam), float(state.impressions), state.value)
        if state.next_pctr is not None:
            self._observe_requests(state.next_pctr, len(state.next_pctr), episode)

        pending_totals = np.zeros(2)
        for pending in state.pending:
            price_level = predict_price_level(model, stats["level"], stats["premium"])
            outcome = predict_outcome(model, -math.log(pending.lam), stats["level"], price_level)
            pending_totals += pending.auctions * np.array(outcome)
        budget_left = state.budget_left - pending_totals[0]
        cost, value = pending_totals + (state.total_cost - self._cost_before, state.total_value - self._value_before)
        observation = np.empty(len(MarketObservation._fields), np.float32)
        write_market_observation(observation, model, stats, self._forecast, episode, budget_left, cost, value)
        return math.exp(-get_log_scale(stats, np.ravel(choose_action(observation)).item()))

    def _start_day(self, state: State) -> None:
        """Reset the estimates and the totals, since each day is scored separately."""
        first_episode = find_first_episode(state.flight, len(self._model.traffic))
        episodes = range(first_episode, first_episode + state.flight.episodes)
        budgets, targets = np.array([[state.flight.budget], [self._target]], float)
        self._stats = create_day_stats(self._model, episodes, budgets, targets, self._lam0_factor)
        self._forecast = np.zeros(len(self._model.traffic))
        self._cost_before = state.total_cost
        self._value_before = state.total_value

    def _observe_requests(self, pctr: np.ndarray, request_count: int, episode: int) -> None:
        mean_pctr = float(pctr.sum(dtype=np.float64)) / max(len(pctr), 1)
        observe_requests(self._model, self._stats[0], self._forecast, episode, float(request_count), mean_pctr)
