"""The guard that keeps an agent within a cap on cost per click (CPC), by a lower bound on its λ."""

import math
from typing import ClassVar

import numpy as np

from rtbcore.agents.state import State
from rtbcore.hindsight.spend_curve import find_limit_crossing
from rtbcore.pacing.forecast import SpendForecast

MAX_OVERRUN = 0.01  # that one episode may cause in the worst case: half of what a study tolerates
WORST_CASE_FACTOR = 1.3  # The worst case is this many times the predicted cost,
WORST_CASE_SIGMAS = 1.0  # plus this many standard deviations of its sampling error.


class CapGuard:
    """Enforces the CPC cap by bounding λ: in expectation for the flight, and in the worst case for the next outcome.

    The slack is cap × value − cost, in ticks. Auctions won at a high λ add slack, and expensive ones consume it.

    Args:
        forecast: The agent's own, if it has one.
        cpc_cap: The maximum ticks per expected click.
        min_yield: In any market, a tick spent at λ buys at least `min_yield` × λ in value.
    """

    SAVED_FIELDS: ClassVar = {"forecast": "forecast"}

    def __init__(self, forecast: SpendForecast, cpc_cap: float, min_yield: float) -> None:
        self.forecast = forecast
        self.cpc_cap = cpc_cap
        self.min_yield = min_yield

    def compute_planned_lambda(self, state: State) -> float:
        """Return the λ that consumes the slack of `state` evenly until the end of the flight."""
        curves = self.forecast.predict(state)
        consumed = curves.cost - self.cpc_cap * curves.value  # by one auction
        slack = self.cpc_cap * state.total_value - state.total_cost - curves.sum_over_episodes(consumed, state.pending)
        return math.exp(find_limit_crossing(consumed, slack / max(state.auctions_left, 1), curves.log_lam))

    def compute_safe_lambda(self, state: State) -> float:
        """Return the λ at which the next and the pending episodes consume the slack of `state` in the worst case."""
        curves = self.forecast.predict(state)
        share_at_risk = np.maximum(1 - self.cpc_cap * self.min_yield * np.exp(curves.log_lam), 0)

        def compute_worst_case(auctions: float) -> np.ndarray:
            sampling_error = np.sqrt(auctions * curves.squared_cost)
            return share_at_risk * (WORST_CASE_FACTOR * auctions * curves.cost + WORST_CASE_SIGMAS * sampling_error)

        pending = sum(
            curves.interpolate(compute_worst_case(episode.auctions), episode.lam) for episode in state.pending
        )
        slack = self.cpc_cap * state.total_value - (1 - MAX_OVERRUN) * state.total_cost - pending
        risk_free_lam = 1 / (self.cpc_cap * self.min_yield)
        if slack <= 0:
            return risk_free_lam
        consumed = compute_worst_case(max(state.auctions_left, 1) / state.episodes_left)
        return min(risk_free_lam, math.exp(np.interp(slack, np.maximum.accumulate(consumed), curves.log_lam)))
