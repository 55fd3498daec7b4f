"""The division of a host's requests into flights and episodes, and the spend of each."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.task import Task
from rtbcore.auction.totals import ZERO_TOTALS, Totals, add_totals
from rtbcore.engine.bidding import FormulaBidding
from rtbcore.engine.ledger import NO_REQUESTS, FlightRemainder, TrafficForecast
from rtbcore.engine.runner import EpisodeRunner
from rtbcore.live.bid_kernels import SingleShading
from rtbcore.live.config import LiveConfig, estimate_traffic
from rtbcore.protocols.days import compute_day_edges, find_covered_episodes, prorate_budget
from rtbcore.utils.time_zones import DAY

MAX_GAP = 31 * DAY  # the empty days of a longer gap are skipped, since running their episodes would take seconds
MAX_CLOSED_DAYS = 2048  # outliers also close the empty days before them, which must not evict the true day
# The final episode may never end, and no agent is told of it. Its requests are dropped at this interval, in requests
# or in milliseconds.
DROP_INTERVAL = 100_000
TRAFFIC_PRIOR = 1e-4  # the weight of the estimated traffic of a flight with only an end: one episode outweighs it


@dataclass
class OpenEpisode:
    """The current episode, which is credited with the wins whose notices arrive during it.

    Its sums are plain attributes, which are the fastest to update.
    """

    SAVED_FIELDS: ClassVar = {
        "first_request": "first_request",
        "pctrs": "pctrs",
        "last_time": "last_time",
        "impressions": "impressions",
        "clicks": "clicks",
        "cost": "cost",
        "value": "value",
        "imputed_value": "imputed_value",
        "follows_rewind": "follows_rewind",
    }

    first_request: int = 0  # the number of requests before it
    pctrs: list[float] = field(default_factory=list)
    last_time: int | None = None
    impressions: int = 0
    clicks: int = 0
    cost: int = 0
    value: float = 0.0
    imputed_value: float = 0.0  # of the wins whose bid is unknown; only the agent is told of it
    follows_rewind: bool = False

    def add_wins(self, impressions: int, clicks: int, cost: int, value: float) -> None:
        self.impressions += impressions
        self.clicks += clicks
        self.cost += cost
        self.value += value

    def get_totals(self) -> Totals:
        return Totals(self.impressions, self.clicks, self.cost, self.value)


class ClosedDay(NamedTuple):
    """The budget of a day that the clock has left, in case it returns. Amounts are ticks."""

    period: int
    carried_over: int
    cost: int
    total_cost: int  # of all flights until then


class SchedulerState(NamedTuple):
    """The progress and the spend of a campaign, which are independent of its agent. See `EpisodeScheduler`."""

    won: Totals
    budget: int
    budget_left: int
    carried_over: int
    period: int
    request_count: int
    start_time: int | None
    edges: list[int]
    episodes: range
    closed_days: dict[int, ClosedDay]


class EpisodeScheduler:
    """Runs a fitted agent through its episodes. Call `advance` before a bid whose position is at least `next_stop`.

    A position is a time if episodes are intervals of time, and otherwise a count of requests.

    Attributes:
        edges: The positions at which each episode of a whole flight starts and the last one ends. It is empty before
            the first request.
        episodes: The indices of the episodes that this flight has.
        period: The budget period that pays for a bid made now. It counts the flights, unless they carry money over.
        carried_over: The ticks that this flight received from the last.
        start_time: That of the first request, from which the traffic is measured, or None.
        closed_days: By the time at which each started.
        unreported: The estimated wins of this period whose notices have not arrived. The caller updates it.
    """

    SAVED_FIELDS: ClassVar = {
        "run": "run",
        "next_stop": "next_stop",
        "episode": "episode",
        "closed_episodes": "_closed_episodes",
        "single_shading": "single_shading",
    }

    edges: list[int]
    closed_days: dict[int, ClosedDay]
    episode: OpenEpisode
    next_stop: float
    _closed_episodes: Totals

    def __init__(self, agent: Agent, task: Task, config: LiveConfig) -> None:
        self.task = task
        self.config = config
        self.run = EpisodeRunner(agent, task)
        self.ledger = self.run.ledger
        self.bidding = self.run.bidding
        self.plain_formula = tuple(self.bidding.formula) if type(self.bidding) is FormulaBidding else None
        self.single_shading = SingleShading.create_if_supported(self.bidding, task)
        self.by_clock = config.by_clock
        if config.until_end:
            self.ledger.traffic = TrafficForecast(np.ones(task.protocol.episodes), TRAFFIC_PRIOR)
        self.restore_state(SchedulerState(ZERO_TOTALS, config.budget, 0, 0, 0, 0, None, [], range(0), {}))

    @property
    def won(self) -> Totals:
        """The totals of all flights."""
        return add_totals(self._closed_episodes, self.episode.get_totals())

    @property
    def flight_budget(self) -> int:
        """The ticks of this flight, or before any of the first."""
        return self._prorate(self.ledger.budget) + self.carried_over

    @property
    def budget_left(self) -> int:
        """`flight_budget` minus the flight's booked cost. It may be negative."""
        return (self.ledger.budget_left if self.edges else self.flight_budget) - self.episode.cost

    def set_budget(self, budget: int) -> None:
        """Set the `budget` of each whole flight, including this one, in ticks."""
        if self.edges:
            self.ledger.adjust_flight_budget(self._prorate(budget) - self._prorate(self.ledger.budget))
        self.ledger.budget = budget

    def add_earlier_wins(self, won: Totals) -> None:
        """Book the wins `won`, which an earlier budget period pays for."""
        self._closed_episodes = add_totals(self._closed_episodes, won)
        self.ledger.add_earlier_wins(won)

    def advance(self, position: int, time: int | None) -> None:
        """End the episodes and flights that precede `position`. `time` is that of the next request, if it has one."""
        span = self.config.span
        if not self.edges:
            self._start_first_flight(span.first if span else position, time)
            self.start_time = time if self.by_clock else None
        elif self.by_clock and not (span or self.run.is_flight_finished):
            self._skip_gap(position)
        while self.run.is_flight_finished or (position >= self._get_episode_end() and not self._is_final_episode()):
            if self.run.is_flight_finished:
                skips_empty_days = self.by_clock and not span and position > self.edges[-1] + MAX_GAP
                self._start_flight(position if skips_empty_days else self.edges[-1], time)
            else:
                self.end_episode()
        self.next_stop = self._get_episode_end()
        if self._is_final_episode():
            self.episode.pctrs.clear()
            if self.single_shading:
                self.single_shading.flush()
            self.bidding.collect_outcome(NO_REQUESTS, ZERO_TOTALS)
            self.next_stop = position + DROP_INTERVAL

    def rewind(self, time: int) -> None:
        """Reopen the flight that contains `time`, and charge it with all that was spent since the clock left it."""
        self.next_stop = -math.inf
        if span := self.config.span:
            time = max(time, span.first)
        if not (self.by_clock and self.edges and time < self.edges[self._get_episode_index()]):
            return
        cost = self.flight_budget - self.budget_left
        if time < self.edges[0]:
            self._record_closed_day()
            self._set_flight_edges(time)
            self.carried_over = 0
            if day := self.closed_days.get(self.edges[0]):
                self.period, self.carried_over = day.period, day.carried_over
                cost = day.cost + self.won.cost - day.total_cost
        if self.episode.first_request == 0:
            self.start_time = time
        self.ledger.add_earlier_wins(self._close_episode().get_totals())
        self.episode.follows_rewind = True
        self.resume_flight(self.flight_budget - cost, time)

    def is_after_flight(self, time: int) -> bool:
        """Return whether `time` belongs to a later flight. A request after the span joins its last episode."""
        span = self.config.span
        return self.by_clock and (min(time, span.last) if span else time) >= self.edges[-1]

    def end_episode(self, pctr_sample: np.ndarray | None = None) -> None:
        """Book the open episode, and let the agent decide on the flight's next one.

        `pctr_sample` represents the episode's requests, if only `request_count` has recorded them.
        """
        ended = self._close_episode()
        won = ended.get_totals()._replace(value=ended.value + ended.imputed_value)
        pctr = np.array(ended.pctrs, np.float32)
        request_count = len(pctr)
        if pctr_sample is not None and (request_count := self.request_count - ended.first_request):
            pctr = pctr_sample
        self.run.end_episode(pctr, won, ended.last_time, unreported=self.unreported, request_count=request_count)

    def list_passed_edges(self, position: int) -> list[int]:
        """Return the ends of this flight's episodes that `position` has reached, from the open episode on."""
        if self._is_final_episode():
            return []
        return self.edges[self._get_episode_index() + 1 : min(bisect_right(self.edges, position), self.episodes.stop)]

    def join_flight(self, position: int, request_count: int, won: Totals) -> None:
        """Open the rest of the flight at `position`, which has had `request_count` requests and the wins `won`."""
        self.request_count = request_count
        self.ledger.add_earlier_wins(self._close_episode().get_totals())
        self.add_earlier_wins(won)
        self._set_flight_edges(position if self.by_clock else 0)
        self.start_time = self.edges[self.episodes.start] if request_count else position
        self.resume_flight(self.flight_budget - won.cost, position)

    def count_independent_requests(self, times: np.ndarray | None) -> int | None:
        """Count the leading requests at `times` whose bids need no outcome, the budget apart. None means all."""
        if self.bidding.is_sequential:
            return 1
        if self._is_final_episode():
            return None
        if not self.by_clock:
            return self._get_episode_end() - self.request_count
        return None if times is None else max(int(np.searchsorted(times, self._get_episode_end())), 1)

    def get_state(self) -> SchedulerState:
        """Return a copy of the progress and the spend."""
        return SchedulerState(
            won=self.won,
            budget=self.ledger.budget,
            budget_left=self.budget_left,
            carried_over=self.carried_over,
            period=self.period,
            request_count=self.request_count,
            start_time=self.start_time,
            edges=self.edges,
            episodes=self.episodes,
            closed_days=dict(self.closed_days),
        )

    def restore_state(self, state: SchedulerState) -> None:
        """Set the progress to `state`. A flight in progress then needs its snapshot restored, or `resume_flight`."""
        self.ledger.budget = state.budget
        self.carried_over = state.carried_over
        self.period = state.period
        self.request_count = state.request_count
        self.start_time = state.start_time
        self.edges = state.edges
        if state.edges:
            self.episodes = state.episodes
        elif span := self.config.span:
            self.episodes = find_covered_episodes(self._get_day_edges(span.first), span)
        else:
            self.episodes = range(self.task.protocol.episodes)
        self.closed_days = state.closed_days
        self.episode = OpenEpisode(first_request=state.request_count)
        self._closed_episodes = ZERO_TOTALS
        if state.edges:
            self._closed_episodes = state.won
        else:  # Wins that precede the first request are charged to the first flight.
            self.episode.add_wins(*state.won)
        self.unreported = ZERO_TOTALS
        self.next_stop = -math.inf

    def resume_flight(self, budget_left: int, position: int) -> None:
        """Open the rest of the flight from `position` with `budget_left` ticks. The agent sees it as a whole flight."""
        # The remainder of an interval joins the next episode. As an episode of its own it would look like low traffic.
        first = bisect_right(self.edges, position) - (not self.by_clock)
        episodes = range(min(max(first, self.episodes.start), self.episodes.stop - 1), self.episodes.stop)
        if traffic := self.ledger.traffic:
            self._set_expected_traffic()
            times = np.array([min(self.start_time or position, position), position])
            traffic.restart(self.request_count, *(times - self.edges[0]) / np.ptp(self.edges))
        self._open_flight(episodes, None, FlightRemainder(budget_left, max(self.edges[-1] - self.request_count, 1)))
        self.next_stop = -math.inf

    def _skip_gap(self, time: int) -> None:
        """Keep the empty episodes before `time` out of the traffic forecast, if they suggest a wrong timestamp."""
        gap = time - self._get_episode_end()
        skips_episode = gap >= self.edges[1] - self.edges[0] > 0
        follows_first_requests = skips_episode and self.episode.first_request == 0
        if follows_first_requests:
            self.start_time = time
        if self.config.until_end and (follows_first_requests or (skips_episode and self.episode.follows_rewind)):
            budget_left = self.budget_left
            self.ledger.add_earlier_wins(self._close_episode().get_totals())
            self._set_flight_edges(time)
            self.resume_flight(budget_left, time)
        elif (follows_first_requests or gap > DAY) and self.task.protocol.daily and self.ledger.traffic:
            self.end_episode()
            self.ledger.traffic.restart(0, 0, 0)

    def _close_episode(self) -> OpenEpisode:
        if self.single_shading:
            self.single_shading.flush()
        ended = self.episode
        self.episode = OpenEpisode(first_request=self.request_count)
        self._closed_episodes = add_totals(self._closed_episodes, ended.get_totals())
        return ended

    def _get_episode_index(self) -> int:
        return self.episodes.stop - self.ledger.state.episodes_left

    def _get_episode_end(self) -> int:
        return self.edges[self._get_episode_index() + 1]

    def _is_final_episode(self) -> bool:
        """Return whether no episode follows, so that this one takes any requests beyond those expected."""
        if self.config.span:
            return self._get_episode_end() > self.config.span.last
        return self.task.protocol.single_flight and self.ledger.state.episodes_left == 1

    def _start_first_flight(self, position: int, first_time: int | None) -> None:
        try:
            self._start_flight(position, first_time)
        except BaseException:  # The agent has set no λ, so the next request must call it again.
            self.edges = []
            self.ledger.budget_left = 0
            raise

    def _start_flight(self, position: int, first_time: int | None) -> None:
        carries_over = self.task.protocol.carry_over
        if self.edges:
            self._record_closed_day()
            if carries_over:
                self.carried_over = self.ledger.budget_left
            else:
                self.period += 1
                self.unreported = ZERO_TOTALS
        self._set_flight_edges(position)
        self._set_expected_traffic()
        day = None if carries_over else self.closed_days.get(self.edges[0])
        self._open_flight(self.episodes, first_time, day and FlightRemainder(self.flight_budget - day.cost, auctions=1))

    def _record_closed_day(self) -> None:
        if self.task.protocol.daily:
            cost = self.flight_budget - self.budget_left
            self.closed_days.pop(self.edges[0], None)
            self.closed_days[self.edges[0]] = ClosedDay(self.period, self.carried_over, cost, self.won.cost)
            if len(self.closed_days) > MAX_CLOSED_DAYS:
                del self.closed_days[next(iter(self.closed_days))]

    def _set_flight_edges(self, position: int) -> None:
        protocol = self.task.protocol
        if protocol.daily:
            self.edges = self._get_day_edges(position)
        elif self.config.until_end and self.config.end:
            self.edges = (position + protocol.compute_episode_offsets(self.config.end - position)).tolist()
        else:
            self.edges = (position + protocol.compute_episode_offsets(self.task.auctions)).tolist()
        span = self.config.span
        self.episodes = find_covered_episodes(self.edges, span) if span else range(protocol.episodes)

    def _set_expected_traffic(self) -> None:
        if self.config.until_end and self.ledger.traffic:
            self.ledger.traffic.baseline_counts = estimate_traffic(
                self.task.train, np.array(self.edges), self.task.auctions
            )

    def _open_flight(self, episodes: range, first_time: int | None, rest: FlightRemainder | None) -> None:
        self.run.start_flight(episodes, self.edges if self.by_clock else None, first_time, self.config.end, rest)

    def _prorate(self, budget: int) -> int:
        return prorate_budget(budget, len(self.episodes), self.task.protocol.episodes)

    def _get_day_edges(self, time: int) -> list[int]:
        """Return the times at which each episode of the day of `time` starts, and at which the day ends."""
        protocol = self.task.protocol
        return compute_day_edges(time, time, protocol.zone, protocol.episodes)[0].tolist()
