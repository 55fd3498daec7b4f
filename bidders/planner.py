"""Our own pacer: before each episode it solves for the λ that spends the remaining budget on the remaining traffic."""

import math
from statistics import NormalDist
from typing import ClassVar

from rtbcore import ORTB1, EpisodeAgent, Formula, State, Task
from rtbcore.agents.parameters import switch
from rtbcore.pacing.forecast import PredictedCurves, SpendForecast
from rtbcore.pacing.soft_target import TargetForecast

FORECAST_ERROR = 0.06  # the relative standard deviation of an episode's spend, beyond its sampling error
# Bounds on the target probability of exhausting the budget: the reserve is from zero to two standard deviations.
MIN_EXHAUSTION_PROBABILITY = 0.02
MAX_EXHAUSTION_PROBABILITY = 0.5
HEAVY_TAIL_FACTOR = 1.5  # on the reserve that a normally distributed spend would need
MAX_RESERVE_SHARE = 0.5  # of the remaining budget, so that the last episode still bids
STANDARD_NORMAL = NormalDist()


class Planner(EpisodeAgent):
    """Solves again each episode for the λ that spends what is left. Needs no tuning."""

    SAVED_FIELDS: ClassVar = {"forecast": "forecast"}
    name = "planner"
    random = False
    has_ceiling = True
    under_cap = "guard"
    shade: bool | None = switch("under first price, false bids the linear formula and not the shaded bid")

    def fit(self, task: Task) -> None:
        if task.rules.first_price and (self.formula == "linear" if self.shade is None else self.shade):
            self.shading = task.shading()
        elif task.slots > 1 and self.formula == "linear" and not task.rules.first_price:
            # A higher bid may only buy a more expensive slot, so high valuations are best underbid.
            self.set_formula(Formula(ORTB1, c=max(task.log.cost / len(task.log), 1)))
        bids = self.shading or self.resolve_formula(task)
        self.forecast: SpendForecast | TargetForecast
        if task.protocol.has_soft_cap:
            self.forecast = TargetForecast(task, bids)
            self.under_cap = "free"  # a guard would only repeat that forecast
        else:
            self.forecast = SpendForecast(task, bids)

    def act(self, state: State) -> float:
        if isinstance(self.forecast, TargetForecast):
            return self.forecast.find_best_lambda(state)
        curves = self.forecast.predict(state)
        budget_left = max(state.budget_left - curves.sum_over_episodes(curves.cost, state.pending), 0)
        auctions = max(state.auctions_left, 1)
        reserve = _compute_reserve(curves, curves.find_lambda(budget_left / auctions), state)
        return curves.find_lambda((budget_left - min(reserve, MAX_RESERVE_SHARE * budget_left)) / auctions)


def _compute_reserve(curves: PredictedCurves, lam: float, state: State) -> float:
    """Return the ticks to reserve against exhausting the budget, which `lam` would spend exactly.

    Unspent budget loses the value of marginal auctions, and exhaustion loses that of average ones, which is far more.
    As in the newsvendor problem, their ratio is the target probability of exhaustion.
    """
    cost = curves.interpolate(curves.cost, lam)
    critical_ratio = lam * cost / (curves.interpolate(curves.value, lam) or 1)
    probability = min(max(critical_ratio, MIN_EXHAUSTION_PROBABILITY), MAX_EXHAUSTION_PROBABILITY)

    # The auctions that are bid on before an outcome can correct the plan. The forecast error grows meanwhile.
    auctions = max(state.auctions_left, 1) / state.episodes_left + sum(episode.auctions for episode in state.pending)
    sampling_variance = auctions * curves.interpolate(curves.squared_cost, lam)
    forecast_error = FORECAST_ERROR * math.sqrt(1 + len(state.pending)) * auctions * cost
    return -HEAVY_TAIL_FACTOR * STANDARD_NORMAL.inv_cdf(probability) * math.sqrt(sampling_variance + forecast_error**2)
