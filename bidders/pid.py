"""Feedback control of the linear bid (Zhang et al. 2016)."""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from bidders.partial_day import PartialDayScaler
from rtbcore import EpisodeAgent, Formula, State, Task, param, rehearse
from rtbcore.auction.kernel import run_kernel_on_log
from rtbcore.model.log import MAX_TICKS
from rtbcore.model.money import to_money

# The gains that `fit` tries, chosen on the pacing suite.
PROPORTIONAL_GAINS = (0.0, 0.1)
INTEGRAL_GAINS = (0.05, 0.1, 0.2, 0.4)
# On the training log λ₀ is optimal by construction, so zero gains would be best. The gains are therefore also evaluated
# with λ₀ multiplied by these factors.
INITIAL_LAMBDA_FACTORS = (0.5, 1, 2)
MEASURED_ROWS = 500_000  # the latest training rows, which are enough to measure an eCPC or a win rate
MIN_ERROR = -3  # relative; keeps one episode's extreme overspend from causing integral windup
EPSILON = 1e-9  # replaces a zero divisor
MAX_PHI_LEAD = 0.3  # anti-windup: how far φ may exceed its applied value while a CPC cap limits the bids


class Gains(NamedTuple):
    proportional: float
    integral: float
    derivative: float


@dataclass
class PidController:
    """A PID controller whose output φ and integral term are both clipped to ± `bound`."""

    SAVED_FIELDS: ClassVar = {"error_sum": "error_sum", "last_error": "last_error"}

    gains: Gains
    bound: float
    error_sum: float = 0.0  # times the integral gain
    last_error: float = 0.0

    def update(self, error: float) -> float:
        """Return the next φ. `error` is relative, and positive if the agent should bid more."""
        error = max(error, MIN_ERROR)
        change = error - self.last_error
        self.last_error = error
        self.error_sum = self._clip(self.error_sum + self.gains.integral * error)
        return self._clip(self.gains.proportional * error + self.error_sum + self.gains.derivative * change)

    def _clip(self, phi: float) -> float:
        return min(max(phi, -self.bound), self.bound)


class Pid(EpisodeAgent):
    """The linear bid × exp(φ), with φ from a clipped PID controller (Zhang et al. 2016)."""

    SAVED_FIELDS: ClassVar = {"controller": "_controller", "phi": "_phi", "flight_lam": "_flight_lam"}
    name = "pid"
    random = False
    has_ceiling = True
    under_cap = "guard"
    control: str = param("spend", "the controlled variable", choices=("spend", "ecpc", "win_rate"))
    reference: float | None = param(None, "the target eCPC or win rate; by default its training value at λ₀")
    lam: float | None = param(None, "λ₀, the λ to start from", unit="lambda")
    kp: float | None = param(None, "the proportional gain, on the relative error", allow_zero=True)
    ki: float | None = param(None, "the integral gain", allow_zero=True)
    kd: float = param(0.0, "the derivative gain", allow_zero=True)
    bound: float = param(3.0, "φ stays within ± this", at_most=50)

    def fit(self, task: Task) -> None:
        self._scale = task.scale
        self._value_unit = task.value_unit or 1
        paces_daily_spend = task.protocol.daily and self.control == "spend" and not self.lam
        self._partial_day = PartialDayScaler(task) if paces_daily_spend else None
        self.lam = self.lam or self._fit_initial_lambda(task)
        self._initial_lam = self.lam
        if self.control != "spend" and self.reference is None:
            self.reference = self._compute_training_metric(task, self.lam) or EPSILON
        self._gains = self._fit_gains(task)
        self.kp = self._gains.proportional
        self.ki = self._gains.integral
        self._controller = PidController(self._gains, self.bound)

    def act(self, state: State) -> float:
        if state.t == 0:
            self._controller = PidController(self._gains, self.bound)
            self._phi = 0.0
            factor = self._partial_day.get_lambda_factor(state.flight) if self._partial_day else 1
            self._flight_lam = self._initial_lam * factor
        elif state.auctions:
            applied_phi = math.log(self._flight_lam / state.lam)
            if applied_phi < self._phi - MAX_PHI_LEAD:  # Prevent integral windup while the cap is binding.
                self._controller.error_sum = min(self._controller.error_sum, applied_phi + MAX_PHI_LEAD)
            self._phi = self._controller.update(self._compute_error(state))
        return self._flight_lam / math.exp(self._phi)

    def _fit_initial_lambda(self, task: Task) -> float:
        reference = self.reference
        if self.control == "spend" or not reference:
            return task.best_lambda()
        lambdas = task.curve().lam[::4].tolist()  # eight per doubling
        return min(lambdas, key=lambda lam: abs(self._compute_training_metric(task, lam) - reference))

    def _fit_gains(self, task: Task) -> Gains:
        """Return the gains, choosing the unspecified ones by grid search for the highest value on `task`."""

        def evaluate_gains(gains: Gains) -> float:
            trial = copy.copy(self)
            trial._gains = gains
            value = 0.0
            for factor in INITIAL_LAMBDA_FACTORS:
                trial._initial_lam = self._initial_lam * factor
                value += rehearse(trial, task)
            return value

        proportional = PROPORTIONAL_GAINS if self.kp is None else [self.kp]
        integral = INTEGRAL_GAINS if self.ki is None else [self.ki]
        candidates = [Gains(kp, ki, self.kd) for kp, ki in itertools.product(proportional, integral)]
        return max(candidates, key=evaluate_gains) if len(candidates) > 1 else candidates[0]

    def _compute_training_metric(self, task: Task, lam: float) -> float:
        log = task.log[-MEASURED_ROWS:]
        outcome = run_kernel_on_log(log, slice(None), float(lam), MAX_TICKS, Formula(), task.rules)
        return self._compute_metric(len(log), outcome.impressions, outcome.cost, outcome.value)

    def _compute_metric(self, auctions: int, impressions: int, cost: int, value: float) -> float:
        """Return the win rate or the eCPC. The eCPC is per expected click, since real clicks are too sparse."""
        if self.control == "win_rate":
            return impressions / auctions
        return to_money(cost, self._scale) / (value * self._value_unit) if value else 0.0

    def _compute_error(self, state: State) -> float:
        if self.control == "spend":
            target_rate = max(state.budget_left, 1) / max(state.auctions_unpaid, 1)
            return 1 - state.cost / state.auctions / target_rate
        measured = self._compute_metric(state.auctions, state.impressions, state.cost, state.value)
        return 1 - measured / (self.reference or 1)
