"""An agent's inputs before each episode. Costs and budgets are in ticks, and times in milliseconds since 1970."""

from typing import NamedTuple

import numpy as np

from rtbcore.model.requests import Requests


class Flight(NamedTuple):
    """The properties of a flight that are known before it starts."""

    auctions: int  # under `daily`, an estimate
    episodes: int  # fewer on a day that the log covers in part
    budget: int  # including any carry-over
    start: int | None = None  # None where the log has no times
    end: int | None = None  # also None where flights have a fixed auction count


class Episode(NamedTuple):
    """The properties of an episode that are known before its outcome is reported."""

    lam: float
    auctions: int
    start: int | None
    end: int | None


class Outcomes(NamedTuple):
    """The outcomes of a batch of bids, with one entry per request. The price of a lost auction is censored."""

    requests: Requests
    bids: np.ndarray
    won: np.ndarray  # booleans
    paid: np.ndarray  # whole ticks; 0 where it was lost
    clicks: np.ndarray  # booleans
    click_known: np.ndarray  # true where it was won; on a bid log, only where the logged bid won too


class PaperState(NamedTuple):
    """The state of Yakovleva et al. `State` explains the fields."""

    t: int
    budget_left: int
    episodes_left: int
    beta: float
    cpm: float
    win_rate: float
    value: float


class State(NamedTuple):
    """An agent's input before an episode: the flight's progress, and the outcome that has just been reported.

    That outcome is in `pctr`, `auctions`, `impressions`, `clicks`, `cost` and `value`. It is the last episode's, unless
    there is a delay, and it is zero if none has arrived. Money is in ticks, and times in milliseconds since 1970.
    """

    flight: Flight
    t: int  # the number of completed episodes; 0 at the start of a flight
    budget_left: int  # net of the reported spend only
    auctions_left: int  # under `daily`, an estimate
    time: int | None  # of the last auction so far, or the flight's start; under `daily`, the clock
    lam: float  # the last λ that the agent set

    pctr: np.ndarray  # of all that episode's requests, won or lost; in a `Pacer`, a sample of any size
    impressions: int
    clicks: int
    cost: int
    value: float

    total_cost: int  # reported so far, in all flights
    total_value: float  # reported so far, in all flights
    reported: Episode  # the `lam`, `auctions`, `start` and `end` of the latest episode whose outcome has arrived
    pending: tuple[Episode, ...] = ()  # the episodes whose outcome is not yet reported, oldest first
    lookalike: np.ndarray = np.empty(0)  # the weights of the auctions won, if the agent bids by lookalike
    # The pCTRs of the next episode, if the market sends all its requests at once, as a competition does.
    next_pctr: np.ndarray | None = None

    @property
    def auctions(self) -> int:
        """The number of auctions in the episode just reported."""
        return self.reported.auctions if len(self.pctr) else 0

    @property
    def auctions_unpaid(self) -> int:
        """The number of auctions that `budget_left` must cover: the remaining ones and the pending ones."""
        return self.auctions_left + sum(episode.auctions for episode in self.pending)

    @property
    def episodes_left(self) -> int:
        """The number of remaining episodes in the flight, including the next one."""
        return self.flight.episodes - self.t

    @property
    def beta(self) -> float:
        """The cost of the episode just reported, as a share of the budget left at its start."""
        return self.cost / max(self.budget_left + self.cost, 1)

    @property
    def cpm(self) -> float:
        """The mean price that the episode just reported paid."""
        return self.cost / max(self.impressions, 1)

    @property
    def win_rate(self) -> float:
        """The share of the auctions won in the episode just reported."""
        return self.impressions / max(self.auctions, 1)

    def paper(self) -> PaperState:
        """Return the seven-component state of Yakovleva et al."""
        return PaperState(self.t, self.budget_left, self.episodes_left, self.beta, self.cpm, self.win_rate, self.value)
