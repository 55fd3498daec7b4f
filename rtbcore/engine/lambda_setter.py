"""From the action of an `EpisodeAgent` to the λ that is bid."""

import math
from dataclasses import replace
from numbers import Real
from typing import ClassVar

from rtbcore.agents.base import EpisodeAgent
from rtbcore.agents.lookalike import Lookalike
from rtbcore.agents.state import State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula, invert_formula
from rtbcore.pacing.cap_guard import CapGuard
from rtbcore.pacing.forecast import SpendForecast
from rtbcore.pacing.soft_target import TargetForecast
from rtbcore.utils.errors import InputError


class LambdaSetter:
    """Gets each episode's λ from a fitted agent and validates it. Under a cap on cost per click it may raise λ."""

    SAVED_FIELDS: ClassVar = {"guard": "guard", "safe_lambda": "safe_lambda"}

    def __init__(self, agent: EpisodeAgent, task: Task) -> None:
        self.agent = agent
        is_guarded = agent.under_cap == "guard" and task.cpc_cap < math.inf
        self.guard = _create_guard(agent, task) if is_guarded else None
        self.safe_lambda = 0.0  # below which this episode could break the cap

    def compute_next_lambda(self, state: State) -> float:
        """Return the agent's λ for `state`, or the guard's if that is higher."""
        lam = self.agent.act(state)
        if not (isinstance(lam, Real) and float(lam) > 0):
            raise InputError(f"act() returned {lam} for λ, which must be a positive number")
        if self.guard is None:
            return float(lam)
        if isinstance(self.guard, TargetForecast):
            return max(float(lam), self.guard.find_best_lambda(state))
        self.safe_lambda = self.guard.compute_safe_lambda(state)
        return max(float(lam), self.guard.compute_planned_lambda(state), self.safe_lambda)


def _create_guard(agent: EpisodeAgent, task: Task) -> CapGuard | TargetForecast:
    """Return the guard of a hard cap, or for a soft one the forecast whose best λ is the lower bound."""
    formula = agent.resolve_formula(task)
    if task.protocol.has_soft_cap:
        return TargetForecast(_fold_lookalike_weights(agent, task, formula), agent.shading or formula)
    forecast = getattr(agent, "forecast", None)
    if not isinstance(forecast, SpendForecast):
        forecast = SpendForecast(_fold_lookalike_weights(agent, task, formula), agent.shading or formula)
    min_yield = 1.0 if agent.shading else invert_formula(formula).linear
    return CapGuard(forecast, task.cpc_cap, min_yield)


def _fold_lookalike_weights(agent: EpisodeAgent, task: Task, formula: Formula) -> Task:
    """Return `task` with any lookalike weights of `agent` in its training pCTRs, as they are in the agent's states."""
    if agent.lookalike is None:
        return task
    return replace(task, train=Lookalike(agent.lookalike, task.log).fold_weights(task.log, formula))
