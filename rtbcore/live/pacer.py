"""`Pacer`: an agent that sets λ for any number of hosts, from their cumulative totals."""

import math
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from rtbcore.agents.base import Agent, EpisodeAgent
from rtbcore.agents.fitting import fit_agent
from rtbcore.auction.totals import Totals
from rtbcore.live.config import Train, parse_config, prepare_task
from rtbcore.live.export import export_bid_function
from rtbcore.live.inputs import NUMBERS, parse_budget, parse_time
from rtbcore.live.scheduler import EpisodeScheduler
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.protocols.protocol import Protocol
from rtbcore.stats.row_sampling import sample_column
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File

MAX_SAMPLE_ROWS = 4096  # that are kept of one update's `pctr_sample`
MAX_SAMPLE_COUNT = 32  # An episode keeps the samples of this many of its latest updates.
REWIND_UPDATE_COUNT = 3  # This many consecutive updates for earlier days, in order, show that a `time` was wrong.


class FleetTotals(NamedTuple):
    """The sums over all hosts since the flight began."""

    request_count: int = 0
    impression_count: int = 0
    cost: int = 0  # ticks
    value: float = 0.0  # the sum of the won pCTRs, as the agent sees them

    def get_wins(self) -> Totals:
        """Return the totals of the won auctions. A pacer is told of no clicks."""
        return Totals(self.impression_count, 0, self.cost, self.value)


class Pacer:
    """An agent that sets λ from the totals of all hosts, which compute the bids. Any thread may call it.

    It stores nothing: a new `Pacer` with the same arguments continues from the totals of its first update.
    The arguments are those of `Live`, and `agent` must be an `EpisodeAgent`.

    Example:
        >>> pacer = Pacer(Planner(), campaign.train, budget=20_000, end=end)
        >>> lam = pacer.update(now, request_count=9000, impression_count=40, cost=1500, value=0.11)
    """

    def __init__(
        self,
        agent: Agent,
        train: Train,
        budget: int,
        auctions: int | None = None,
        protocol: str | Protocol = "whole",
        *,
        end: Any = None,
        span: tuple[Any, Any] | None = None,
        seed: int = 0,
    ) -> None:
        self._config = config = parse_config(train, budget, auctions, protocol, end, span, seed)
        _validate_agent(agent)
        _validate_protocol(config.protocol)
        self._task = prepare_task(agent, train, config)
        self._agent = fit_agent(agent, self._task)
        self._scheduler = EpisodeScheduler(self._agent, self._task, config)
        self._value_unit = self._task.value_unit or 1
        self._lock = threading.Lock()
        self._time = 0  # the latest of any update
        self._totals = FleetTotals()  # those that the scheduler has booked
        self._previous_day: FleetTotals | None = None  # its last totals, while updates may still repeat them
        self._unconfirmed_cost = 0  # of totals that may be the previous day's
        self._earlier_day_times: list[int] = []  # of the latest consecutive updates
        self._samples: deque[np.ndarray] = deque(maxlen=MAX_SAMPLE_COUNT)  # of the open episode
        log = self._task.train
        self._sample = np.zeros(1, np.float32)
        if isinstance(log, Log) and len(log):
            self._sample = sample_column(log.pctr, MAX_SAMPLE_ROWS)

    @property
    def agent(self) -> Agent:
        """The fitted copy of the agent. Its `formula` and `c`, or its `shading`, convert a request and λ to a bid."""
        return self._agent

    def update(
        self, time: Any, *, request_count: int, impression_count: int, cost: int, value: float, pctr_sample: Any = None
    ) -> float:
        """Return the λ at which all hosts bid until the next update. Infinity means no bids.

        The totals are cumulative since the flight began: under `daily`, since the start of the day that contains
        `time`. A total below an earlier one of the same flight is ignored.

        Args:
            time: The current time: milliseconds since 1970, or a `datetime64`.
            request_count: The requests received, whether or not they were bid on.
            impression_count: The auctions won.
            cost: The whole ticks billed for them.
            value: The sum of their pCTRs; or of their expected money, if the training log has a value column.
            pctr_sample: A random sample of the pCTRs (or that money) of the requests since the last update, won or
                lost. By default the requests resemble the last sample, or else the training log.
        """
        time = parse_time(time)
        totals = FleetTotals(
            int(_parse_total("request_count", request_count)),
            int(_parse_total("impression_count", impression_count)),
            int(_parse_total("cost", cost)),
            float(_parse_total("value", value, is_integer=False)) / self._value_unit,
        )
        sample = _parse_sample(pctr_sample, self._task.value_unit)
        with self._lock:
            if self._select_flight(time, totals):
                self._advance(max(time, self._time), totals, sample)
            return self._get_lambda()

    def set_budget(self, ticks: int) -> None:
        """Change the budget of each whole flight, this one included, to `ticks`.

        The next update keeps to it, and the agent paces by it from its next episode.
        """
        budget = parse_budget(ticks)
        with self._lock:
            self._scheduler.set_budget(budget)

    def get_status(self) -> dict[str, Any]:
        """Return figures for monitoring, as a dictionary that JSON can hold.

        Returns:
            `lam`, the current λ, or None for no bids; the latest `time` in milliseconds, or None; and the current
            flight's `budget`, `request_count`, `impression_count`, `cost` and `value`.
        """
        with self._lock:
            lam = self._get_lambda()
            return {
                "lam": lam if math.isfinite(lam) else None,
                "time": self._time or None,
                "budget": self._scheduler.flight_budget,
                **self._totals._replace(value=self._totals.value * self._value_unit)._asdict(),
            }

    def export(self, path: File) -> None:
        """Write to `path` one JSON file with all that a host needs to turn a request and λ into a bid."""
        assert isinstance(self._agent, EpisodeAgent)
        export_bid_function(path, self._agent, self._task)

    def _is_in_schedule(self, time: int) -> bool:
        span = self._config.span
        return time <= self._config.last_time and (span is None or span.first <= time <= span.last)

    def _get_lambda(self) -> float:
        scheduler = self._scheduler
        has_budget = max(self._totals.cost, self._unconfirmed_cost) < scheduler.flight_budget
        is_bidding = has_budget and scheduler.edges and self._is_in_schedule(self._time)
        return scheduler.bidding.lam * self._value_unit if is_bidding else math.inf

    def _select_flight(self, time: int, totals: FleetTotals) -> bool:
        """Open the flight of `time` unless it is open, and return whether `totals` are to be booked in it."""
        scheduler = self._scheduler
        is_daily = self._task.protocol.daily
        if is_daily and scheduler.edges and time < scheduler.edges[0]:
            self._earlier_day_times = [*(earlier for earlier in self._earlier_day_times if earlier < time), time]
            may_rewind = self._is_in_schedule(time) and self._get_lambda() < math.inf  # Late updates undo no stop.
            if len(self._earlier_day_times) < REWIND_UPDATE_COUNT or not may_rewind:
                return False
            self._join_flight(time, totals)
        self._earlier_day_times = []
        is_new_flight = not scheduler.edges or (is_daily and time >= scheduler.edges[-1])
        if is_new_flight and not self._is_in_schedule(max(time, self._time)):
            self._time = max(time, self._time)
            return False
        if not scheduler.edges:
            self._join_flight(time, totals)
        elif is_new_flight:
            self._start_day(time, totals)

        # In a day's first episode, lagging totals may still be the previous day's. They can stop the bids, but no more.
        previous = self._previous_day
        if previous and time < scheduler.edges[1] and totals.request_count >= previous.request_count > 0:
            self._unconfirmed_cost = totals.cost
            self._time = max(time, self._time)
            return False
        self._unconfirmed_cost = 0
        return True

    def _join_flight(self, time: int, totals: FleetTotals) -> None:
        """Open the flight of `time`, of which nothing is known but `totals`."""
        scheduler = self._scheduler
        position = time if scheduler.by_clock else totals.request_count
        if scheduler.edges or any(totals):
            scheduler.join_flight(position, totals.request_count, totals.get_wins())
        else:
            scheduler.advance(position, time)
        self._time, self._totals, self._previous_day = time, totals, None

    def _start_day(self, time: int, totals: FleetTotals) -> None:
        """Open the day of `time`. If the updates have missed a whole episode, its traffic is measured by `totals`."""
        scheduler = self._scheduler
        last_start, midnight = scheduler.edges[-2:]
        if self._time < last_start or time - midnight >= midnight - last_start:
            self._join_flight(time, totals)
            return
        if not scheduler.run.is_flight_finished:
            scheduler.end_episode(self._collect_sample())
        scheduler.advance(midnight, midnight)
        self._time, self._previous_day, self._totals = midnight, self._totals, FleetTotals()

    def _advance(self, time: int, totals: FleetTotals, sample: np.ndarray) -> None:
        """Book `totals`, and end the episodes before `time`. Several episodes divide the increase by their lengths."""
        scheduler = self._scheduler
        before = self._totals
        totals = FleetTotals._make(map(max, totals, before))
        if len(sample) and totals.request_count > before.request_count:
            self._samples.append(sample)
        start, stop = (self._time, time) if scheduler.by_clock else (before.request_count, totals.request_count)
        edges = scheduler.list_passed_edges(stop) if self._is_in_schedule(time) else []
        self._time = scheduler.episode.last_time = time
        lam = scheduler.bidding.lam
        for edge in edges:
            # The hosts bid at `lam` until now, so the last of these episodes also takes the requests after its edge.
            share = 1 if edge == edges[-1] else max(edge - start, 0) / max(stop - start, 1)
            self._book(FleetTotals._make(a + type(a)((b - a) * share) for a, b in zip(before, totals, strict=True)))
            scheduler.bidding.lam = lam
            scheduler.episode.last_time = time
            scheduler.end_episode(self._collect_sample())
        self._book(totals)

    def _book(self, totals: FleetTotals) -> None:
        """Add the increase from the booked totals to `totals` to the open episode."""
        increase = FleetTotals._make(new - old for new, old in zip(totals, self._totals, strict=True))
        self._scheduler.request_count += increase.request_count
        self._scheduler.episode.add_wins(*increase.get_wins())
        self._totals = totals

    def _collect_sample(self) -> np.ndarray:
        """Return the pCTRs that represent the open episode, and start the next one's sample."""
        if self._samples:
            self._sample = np.concatenate(self._samples)
            self._samples.clear()
        return self._sample


def _validate_agent(agent: Agent) -> None:
    """Raise `InputError` unless λ is all that `agent` decides."""
    if isinstance(agent, EpisodeAgent):
        for option in ("lookalike", "cold_start"):
            if (setting := getattr(agent, option)) is not None:
                raise InputError(
                    f"Pacer cannot run {agent.name} with {option}={setting!r}, which needs each request's outcome; "
                    "remove that option, or use Live"
                )
    elif isinstance(agent, Agent):  # `fit_agent` rejects any other object.
        raise InputError(
            f"Pacer cannot run {agent.name}, which computes each bid and sets no λ; "
            "choose an EpisodeAgent such as planner, or use Live"
        )


def _validate_protocol(protocol: Protocol) -> None:
    """Raise `InputError` if a flight's totals do not determine its remaining budget under `protocol`."""
    if protocol.flight_auctions:
        raise InputError(
            f"Pacer cannot run the protocol {protocol.name}, whose flights have {protocol.flight_auctions:,} auctions "
            "each; choose whole or daily"
        )
    if protocol.carry_over:
        raise InputError(
            "Pacer cannot run `carry_over=True`, since a day's totals do not include the earlier days' spend; "
            "add the unspent ticks with set_budget() each day"
        )


def _parse_total(name: str, total: Any, is_integer: bool = True) -> Any:
    """Return the argument `name` of `Pacer.update`, after validating its `total`."""
    if not (isinstance(total, NUMBERS) and 0 <= total <= MAX_TICKS) or (is_integer and total != int(total)):
        kind = "a whole number" if is_integer else "a number"
        raise InputError(f"`{name}=` must be {kind} from 0 to 2**62, the total since the flight began, not {total!r}")
    return total


def _parse_sample(pctr_sample: Any, value_unit: float | None) -> np.ndarray:
    """Return a float32 copy of at most MAX_SAMPLE_ROWS of `pctr_sample`, divided by any `value_unit`."""
    try:
        sample = np.asarray(() if pctr_sample is None else pctr_sample)
    except ValueError:  # ragged
        sample = np.asarray(pctr_sample, object)
    if sample.ndim != 1 or sample.dtype.kind not in "iuf":
        raise InputError(
            f"`pctr_sample=` must be a one-dimensional array of numbers, not {sample.dtype} of shape {sample.shape}"
        )
    is_valid = (sample >= 0) & (sample <= (math.inf if value_unit else 1))
    if not is_valid.all():
        expected = "values of at least 0" if value_unit else "pCTRs from 0 to 1"
        raise InputError(f"`pctr_sample=` must hold {expected}, not {sample[is_valid.argmin()]}")
    return np.minimum(sample_column(sample, MAX_SAMPLE_ROWS) / (value_unit or 1), 1).astype(np.float32)
