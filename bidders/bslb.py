"""Budget-smoothed linear bidding (BSLB): λ follows the ratio of remaining auctions to remaining budget."""

from typing import ClassVar

from bidders.partial_day import PartialDayScaler
from rtbcore import EpisodeAgent, State, Task, param


class Bslb(EpisodeAgent):
    """Budget-smoothed linear bidding: λ₀ × the share of time left / the share of budget left."""

    SAVED_FIELDS: ClassVar = {"flight_lam": "_flight_lam"}
    name = "bslb"
    random = False
    has_ceiling = True
    under_cap = "guard"
    lam: float | None = param(None, "λ₀, the λ to start from", unit="lambda")

    def fit(self, task: Task) -> None:
        self._partial_day = PartialDayScaler(task) if task.protocol.daily and not self.lam else None
        self.lam = self.lam or task.best_lambda()
        self._initial_lam = self.lam

    def act(self, state: State) -> float:
        if state.t == 0:
            factor = self._partial_day.get_lambda_factor(state.flight) if self._partial_day else 1
            self._flight_lam = self._initial_lam * factor
        time_left = max(state.auctions_unpaid, 1) / state.flight.auctions
        return self._flight_lam * time_left * max(state.flight.budget, 1) / max(state.budget_left, 1)
