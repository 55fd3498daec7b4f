"""Budget accounting for a run: the actual remaining budget, and the delayed feedback that the agent has received."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from rtbcore.agents.state import Episode, Flight, Outcomes, State
from rtbcore.agents.task import Task
from rtbcore.auction.totals import ZERO_TOTALS, Totals
from rtbcore.model.log import MAX_TICKS
from rtbcore.protocols.days import prorate_budget

NO_REQUESTS = np.empty(0, np.float32)


class EpisodeOutcome(NamedTuple):
    """The feedback that an agent receives for one episode."""

    lam: float  # NaN for an agent that computes each bid
    pctr: np.ndarray  # of all its requests, won or lost
    won: Totals
    batches: Sequence[Outcomes] = ()  # the outcome of each bid, for an agent that bids on batches
    # Inside a host: the estimated wins of this and earlier episodes whose notices had not arrived when it ended.
    unreported: Totals = ZERO_TOTALS


EMPTY_OUTCOME = EpisodeOutcome(lam=0.0, pctr=NO_REQUESTS, won=ZERO_TOTALS)


class FlightRemainder(NamedTuple):
    """The remaining budget (in ticks) and auctions of a flight in progress."""

    budget: int
    auctions: int  # ignored where episodes are time intervals


class Ledger:
    """Tracks the budget and the agent's state. Call `open_flight`, then `close_episode` for each episode.

    Args:
        on_report: Called with an episode's `batches` when its outcome is reported to the agent.

    Attributes:
        budget: The ticks that each whole flight gets.
        budget_left: This flight's actual remaining ticks, which limit each bid. Inside a host, a very late
            win or a lowered budget can make it negative.
        traffic: The forecast of the remaining auctions, where episodes are time intervals.
        state: The agent's view. Under a feedback delay it lags the actual spend.
    """

    SAVED_FIELDS: ClassVar = {
        "budget": "budget",
        "budget_left": "budget_left",
        "episodes": "_episodes",
        "clock": "_clock",
        "traffic": "traffic",
        "delayed_outcomes": "_delayed_outcomes",
        "reported_cost": "_reported_cost",
        "reported_value": "_reported_value",
        "expected": "_estimated_wins",
        "state": "state",
    }

    state: State

    def __init__(self, task: Task, on_report: Callable[[Sequence[Outcomes]], None] | None = None) -> None:
        self.task = task
        self.budget = task.budget
        self._on_report = on_report
        self.budget_left = 0
        self._episodes = range(0)
        self._clock: Sequence[int] | None = None
        self.traffic = None if task.traffic is None else TrafficForecast(task.traffic)
        self._delayed_outcomes: deque[EpisodeOutcome] = deque()
        # The totals reported to the agent, over all flights.
        self._reported_cost = 0
        self._reported_value = 0.0
        self._estimated_wins = ZERO_TOTALS  # the last outcome's `unreported`, which is reported as won

    def open_flight(
        self,
        episodes: range,
        clock: Sequence[int] | None,
        first_time: int | None,
        last_time: int | None,
        rest: FlightRemainder | None = None,
    ) -> None:
        """Start a flight, after reporting all delayed outcomes of the previous one.

        Args:
            episodes: The episode indices that this flight covers. The budget is prorated to their number.
            clock: Under `daily`, the episode boundaries of the whole day, in milliseconds. Otherwise None.
            first_time: The timestamp of the flight's first request, if any.
            last_time: The timestamp of the last request of all flights, if known.
            rest: The remaining budget and auctions, if the agent takes over a flight in progress.
        """
        protocol = self.task.protocol
        while self._delayed_outcomes:
            self._report_oldest()
        carried_over = self.budget_left if protocol.carry_over else 0
        budget = prorate_budget(self.budget, len(episodes), protocol.episodes)
        self.budget_left = rest.budget if rest else min(budget + carried_over, MAX_TICKS)
        if not (rest or protocol.carry_over):
            self._estimated_wins = ZERO_TOTALS
        known_budget = max(self.budget_left - self._estimated_wins.cost, 0)

        self._episodes = episodes
        self._clock = clock
        start = clock[episodes.start] if clock else first_time
        end = clock[episodes.stop] if clock else None
        if protocol.single_flight:
            end = last_time
        auctions = rest.auctions if rest else self.task.auctions
        if self.traffic:
            auctions = self.traffic.predict_auctions(episodes)
        self.state = State(
            flight=Flight(auctions, len(episodes), known_budget, start, end),
            t=0,
            budget_left=known_budget,
            auctions_left=auctions,
            time=start,
            lam=0.0,
            pctr=NO_REQUESTS,
            impressions=0,
            clicks=0,
            cost=0,
            value=0.0,
            total_cost=self._reported_cost + self._estimated_wins.cost,
            total_value=self._reported_value + self._estimated_wins.value,
            reported=Episode(lam=0.0, auctions=0, start=start, end=start),
        )

    def close_episode(self, outcome: EpisodeOutcome, last_time: int | None, request_count: int | None = None) -> None:
        """Record an episode's `outcome`, and update `state` with the outcome whose delay has elapsed.

        Args:
            last_time: The timestamp of the episode's last request; None if there is no request or no timestamp.
            request_count: The episode's requests, if `outcome.pctr` is only a sample of them.
        """
        previous = self.state
        auctions = len(outcome.pctr) if request_count is None else request_count
        self.budget_left -= outcome.won.cost
        self._delayed_outcomes.append(outcome)

        episode = self._episodes[previous.t]
        if self._clock:
            end: int | None = self._clock[episode + 1]
        else:
            end = last_time if auctions else previous.time
        if self.traffic:
            self.traffic.observe(episode, auctions)
            auctions_left = self.traffic.predict_auctions(self._episodes[previous.t + 1 :])
        else:
            auctions_left = max(previous.auctions_left - auctions, 0)

        pending = (*previous.pending, Episode(outcome.lam, auctions, previous.time, end))
        if len(pending) > self.task.protocol.delay:
            feedback = self._report_oldest()
            reported = pending[0]
            pending = pending[1:]
        else:
            feedback = EMPTY_OUTCOME
            reported = previous.reported

        delayed_cost = sum(delayed.won.cost for delayed in self._delayed_outcomes)
        self.state = State(
            flight=previous.flight,
            t=previous.t + 1,
            budget_left=max(self.budget_left + delayed_cost - self._estimated_wins.cost, 0),
            auctions_left=auctions_left,
            time=end,
            lam=outcome.lam,
            pctr=feedback.pctr,
            impressions=feedback.won.impressions,
            clicks=feedback.won.clicks,
            cost=feedback.won.cost,
            value=feedback.won.value,
            total_cost=self._reported_cost + self._estimated_wins.cost,
            total_value=self._reported_value + self._estimated_wins.value,
            reported=reported,
            pending=pending,
        )

    def adjust_flight_budget(self, ticks: int) -> None:
        """Add `ticks`, which may be negative, to this flight's budget. The agent sees it before its next episode."""
        self.budget_left = min(self.budget_left + ticks, MAX_TICKS)
        flight = self.state.flight
        self.state = self.state._replace(flight=flight._replace(budget=min(max(flight.budget + ticks, 0), MAX_TICKS)))

    def add_earlier_wins(self, won: Totals) -> None:
        """Add `won`, which was charged to an earlier flight's budget, to the reported totals."""
        self._reported_cost += won.cost
        self._reported_value += won.value

    def _report_oldest(self) -> EpisodeOutcome:
        """Add the oldest delayed outcome to the reported totals, and return it adjusted for estimated wins."""
        outcome = self._delayed_outcomes.popleft()
        self._reported_cost += outcome.won.cost
        self._reported_value += outcome.won.value
        if outcome.batches and self._on_report:
            self._on_report(outcome.batches)
        if outcome.unreported != self._estimated_wins:  # Report the notified wins plus the change in the estimate.
            components = zip(outcome.won, outcome.unreported, self._estimated_wins, strict=True)
            self._estimated_wins = outcome.unreported
            return outcome._replace(won=Totals._make(max(won + after - before, 0) for won, after, before in components))
        return outcome


class TrafficForecast:
    """Under `daily`, predicts the remaining auctions: a mean training day's, times the recent observed ratio."""

    SAVED_FIELDS: ClassVar = {"baseline": "baseline_counts", "seen": "observed_count", "expected": "expected_count"}
    PRIOR_DAYS = 0.05  # the prior's weight in days of traffic, so that about an hour of observations outweighs it
    DECAY = 0.98  # of both counts, per episode: a time constant of about half a day

    def __init__(self, baseline_counts: np.ndarray, prior_days: float = PRIOR_DAYS) -> None:
        """Start from `baseline_counts`, the auctions per episode of a mean training day, weighted by `prior_days`."""
        self.baseline_counts = baseline_counts
        self.prior_days = prior_days
        self.observed_count = 0.0
        self.expected_count = 0.0

    def observe(self, episode: int, auctions: int) -> None:
        """Update the ratio with the number of `auctions` in the day's episode with the index `episode`."""
        if (
            self.observed_count or auctions
        ):  # A log may start in the middle of a day: ignore the empty episodes before it.
            self.observed_count = self.DECAY * self.observed_count + auctions
            self.expected_count = self.DECAY * self.expected_count + self.baseline_counts[episode]

    def restart(self, auctions: int, start: float, end: float) -> None:
        """Replace the observations by a total of `auctions` between `start` and `end`, in days from today's start."""
        days, day_fractions = np.divmod([start, end], 1)
        cumulative = np.append(0, self.baseline_counts.cumsum())
        baseline = np.ptp(
            days * cumulative[-1] + np.interp(day_fractions, np.linspace(0, 1, len(cumulative)), cumulative)
        )
        self.expected_count = float(min(baseline, self.baseline_counts.mean() / (1 - self.DECAY)))
        self.observed_count = float(auctions * self.expected_count / baseline) if baseline else 0.0

    def predict_auctions(self, episodes: range) -> int:
        """Return the expected number of auctions in the day's `episodes`; at least 1."""
        prior = self.prior_days * self.baseline_counts.sum()
        baseline = self.baseline_counts[episodes.start : episodes.stop].sum()
        return max(round(baseline * (self.observed_count + prior) / (self.expected_count + prior)), 1)
