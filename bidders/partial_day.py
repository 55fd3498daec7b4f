"""The initial λ of a pacing agent on a day that the log covers only partly."""

from rtbcore import Task
from rtbcore.agents.state import Flight


class PartialDayScaler:
    """Rescales λ₀ for a partial day, whose budget is prorated by time: quiet hours have more of it per auction."""

    def __init__(self, task: Task) -> None:
        self._curve = task.curve()
        self._whole_day_lam = self._curve.lam_for(task.rate)
        self._whole_day_episodes = task.protocol.episodes

    def get_lambda_factor(self, flight: Flight) -> float:
        """Return the multiplier of λ₀ for `flight`, from the training spend curve; 1 for a whole day."""
        if flight.episodes == self._whole_day_episodes:
            return 1.0
        return self._curve.lam_for(flight.budget / flight.auctions) / self._whole_day_lam
