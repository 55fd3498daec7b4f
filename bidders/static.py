"""Agents that bid one formula at a constant λ."""

from rtbcore import EpisodeAgent, Formula, State, Task, param
from rtbcore.agents.fitting import fit_formula_by_win_curve


class FixedLambda(EpisodeAgent):
    """Bids at the λ that a subclass's `fit` stores in `_lam`."""

    under_cap = "guard"
    _lam = 0.0

    def act(self, state: State) -> float:
        return self._lam


class Lin(FixedLambda):
    """Bids b0 × pCTR / training CTR."""

    name = "lin"
    random = False
    b0: float | None = param(None, "the bid at the training CTR", unit="price")

    def fit(self, task: Task) -> None:
        if self.b0 is None:
            self.b0 = task.ctr / task.best_lambda()
        # If all training pCTRs are zero, there is no scale and no auction has value.
        self._lam = task.ctr / self.b0 if task.ctr else float("inf")


class Mcpc(FixedLambda):
    """Bids pCTR × the training cost per click, whatever the budget."""

    name = "mcpc"
    random = False
    cpc: float | None = param(None, "training cost / clicks", unit="price per value")

    def fit(self, task: Task) -> None:
        if self.cpc is None:
            self.cpc = task.cost_per_click
        self._lam = 1 / self.cpc


class Ortb1(FixedLambda):
    """Bids √(c·pCTR/λ + c²) − c (Zhang et al. 2014)."""

    name = formula = "ortb1"
    random = False
    c: float | None = param(None, "the price scale of the win curve", unit="price")
    lam: float | None = param(None, "λ", unit="lambda")

    def resolve_formula(self, task: Task) -> Formula:
        return fit_formula_by_win_curve(task, self.formula, self.c)

    def fit(self, task: Task) -> None:
        formula = self.resolve_formula(task)
        self.set_formula(formula)
        self.lam = self.lam or task.best_lambda(formula)
        self._lam = self.lam


class Ortb2(Ortb1):
    """Bids 2c·sinh(asinh(pCTR/(cλ))/3) (Zhang et al. 2014)."""

    name = formula = "ortb2"
    random = False
