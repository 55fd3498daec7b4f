"""An agent that sets λ between episodes, in plain Python.

rtb replay --campaign 3358 --agent examples/my_pacer.py:MyPacer --set gain=2
"""

from rtbcore import EpisodeAgent


class MyPacer(EpisodeAgent):
    """Raises λ when the budget goes faster than the auctions, and lowers it when it goes slower."""

    gain: float = 3.0

    def fit(self, task):
        self.lam0 = task.best_lambda()

    def act(self, state):
        spend_ratio = (state.auctions_left / state.flight.auctions) / (
            (state.budget_left + 1) / (state.flight.budget + 1)
        )
        return self.lam0 * max(spend_ratio, 0.01) ** self.gain
