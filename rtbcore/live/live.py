"""`Live`: an agent inside a host that owns the loop. The host asks for bids and reports their outcomes."""

import dataclasses
import functools
import logging
import math
import threading
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.auction.run_episode import Outcome
from rtbcore.live import state_file
from rtbcore.live.bid_kernels import encode_features
from rtbcore.live.config import LiveConfig, Train, parse_config
from rtbcore.live.inputs import (
    FLOATS,
    MAX_TIME,
    MIN_TIME,
    NUMBERS,
    SCALAR_IDS,
    parse_budget,
    parse_duration,
    parse_ids,
    parse_requests,
    parse_time,
    validate_train,
)
from rtbcore.live.pending_bids import NoticeCounts
from rtbcore.live.session import Session
from rtbcore.live.snapshot import SnapshotMismatchError
from rtbcore.live.warm_up import warm_up
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File

BUILTIN_IDS = (str, int)
BOOLEANS = (bool, np.bool_)


class Live:
    """An agent that answers a host's requests. Any thread may call it.

    Budgets, bids and costs are ticks, and times UTC: milliseconds since 1970 or `datetime64`s. If each outcome
    is reported before the next request, it wins exactly what a replay does.

    Args:
        agent: A copy of it is fitted, and is kept as `agent`.
        train: The training log. Times in it that have no zone are local to the protocol's.
        budget: The budget of each whole flight.
        auctions: The number of auctions to expect, if the protocol has a single flight.
        protocol: A name in `PROTOCOLS`, or one from `make_protocol`.
        end: The time after which no bid is made. A single flight without `auctions` is paced by the clock until then.
        span: Under `daily`, when the bidding starts and ends, such as a replay's `protocol.span(campaign.test)`.
            The first and the last day then get only their part of the budget. Without it every day is a whole one.
        seed: Decides all that the agent draws.
        timeout: The seconds after which a bid with an id and no notice counts as lost.
        remember_wins: The seconds after its notice for which a win's id is retained, for its click and for repeats.
        remember_losses: The seconds past the timeout for which any other id is retained, for a late win's value.

    Example:
        >>> live = Live(Planner(), campaign.train, budget=20_000, auctions=100_000)
        >>> offer = live.bid(0.002, id="a81")
        >>> live.observe(won=offer >= 35, cost=35, id="a81")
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
        timeout: float = 60,
        remember_wins: float = 86_400,
        remember_losses: float = 300,
    ) -> None:
        config = dataclasses.replace(
            parse_config(train, budget, auctions, protocol, end, span, seed),
            timeout=parse_duration("timeout", timeout),
            remember_wins=parse_duration("remember_wins", remember_wins),
            remember_losses=parse_duration("remember_losses", remember_losses),
        )
        self._start(agent, train, config)

    def _start(self, agent: Agent, train: Train, config: LiveConfig) -> None:
        self._session = Session(agent, train, config)
        self.agent = self._session.agent
        self._agent_description = state_file.describe_agent(agent)
        self._train = train
        self._value_unit = self._session.task.value_unit
        self._lock = threading.RLock()  # a thread that Ctrl-C stopped while it held this can still save
        self._save_lock = threading.Lock()  # so that an older state never replaces a newer one
        warm_up(self._session)

    @property
    def totals(self) -> Outcome:
        """What has been won in all flights, and the budget that this one has not spent."""
        with self._lock:
            won = self._session.scheduler.won
            budget_left = max(self._session.scheduler.budget_left, 0)
        return Outcome(won.impressions, won.clicks, won.cost, won.value * (self._value_unit or 1), budget_left)

    @property
    def held(self) -> int:
        """The ticks of the budget left that outstanding bids may still cost."""
        with self._lock:
            return self._session.bids.held + self._session.open_hold

    @property
    def notices(self) -> NoticeCounts:
        """How many bids `timed_out`, and how many notices were `late_wins`, `repeated` or for an `unknown` id."""
        with self._lock:
            return dataclasses.replace(self._session.bids.counts)

    def get_status(self) -> dict[str, Any]:
        """Return figures for monitoring, as a dictionary that JSON can hold.

        Returns:
            `lam`, the current λ, or None if there is none; the current flight's `budget`, its booked `cost`, and its
            `expected_cost`, which adds the estimated wins whose notices are still to come; the ticks `held`; and the
            four counters of `notices`.
        """
        with self._lock:
            scheduler = self._session.scheduler
            lam = scheduler.bidding.lam * (self._value_unit or 1)
            cost = scheduler.flight_budget - scheduler.budget_left
            counts = self._session.bids.counts
            return {
                "lam": lam if math.isfinite(lam) else None,
                "budget": scheduler.flight_budget,
                "cost": cost,
                "expected_cost": cost + round(self._session.estimate_unreported_cost()),
                "held": self.held,
                "timed_out": counts.timed_out,
                "late_wins": counts.late_wins,
                "repeated": counts.repeated,
                "unknown": counts.unknown,
            }

    def bid(
        self,
        pctr: Any,
        time: Any = None,
        *,
        id: Any = None,
        features: Mapping[str, Any] | None = None,
        floor: Any = None,
        lookalike: Any = None,
        segment: Any = None,
        exact: bool = False,
    ) -> Any:
        """Return the bid for one request, or an array of bids for an array. NaN is no bid.

        An array is bid at one λ. All outstanding bids together stay within the budget left.

        Args:
            pctr: Each request's pCTR; or its expected money, if the training log has a value column.
            time: Each request's time. Without it the wall clock counts, which `daily` accepts only with an id.
            id: A text or a whole number for each request, by which its notices come. Without it, `observe` must
                follow before the next such call.
            features: Each request's features by name: a category as text or its code, a quantity as a float. Shading
                uses those that it is given.
            floor: Each request's floor, in ticks. No bid is made below it, and shading uses it.
            lookalike: Each request's score, for an agent with `lookalike`.
            segment: Each request's segment, for an agent with `cold_start`, unless it is among the features.
            exact: Answer only the leading requests: as many as would get the same bids one at a time.
        """
        session = self._session
        if self._value_unit:  # an outlier is bid as the highest that the kernel takes
            pctr = np.minimum(np.divide(pctr, self._value_unit), 1)
        if id is not None and type(id) not in BUILTIN_IDS and isinstance(id, SCALAR_IDS):
            (id,) = parse_ids(id)
        if (
            isinstance(pctr, FLOATS)
            and (id is None or type(id) in BUILTIN_IDS)
            and (floor is None or isinstance(floor, NUMBERS))
        ):
            if time is not None and not (type(time) is int and MIN_TIME < time < MAX_TIME):
                time = parse_time(time)
            if session.scheduler.plain_formula:
                self._lock.acquire()  # `with` takes twice as long, which shows in a call this short
                try:
                    return session.bid_on_request(pctr, time, id, None, floor)
                finally:
                    self._lock.release()
            if session.scheduler.single_shading:
                encoded = encode_features(features or {})
                if encoded is not None:
                    with self._lock:
                        return session.bid_on_request(pctr, time, id, encoded, floor)

        segment_name = getattr(self.agent, "cold_start", None)
        segments = {segment_name: segment} if segment_name and segment is not None else {}
        requests = parse_requests(pctr, time, features, floor, lookalike, segments)
        ids = None if id is None else parse_ids(id)
        with self._lock:
            bids = session.bid_on_batch(requests, ids, exact)
        return float(bids[0]) if np.ndim(pctr) == 0 else bids

    def observe(self, won: Any, cost: Any = None, click: Any = False, *, id: Any = None) -> None:
        """Report the outcomes of some bids. Every win is booked once, also if its id is unknown.

        Args:
            won: Whether each won.
            cost: The whole ticks billed for each, with any fee. Under first price the default is the bid.
            click: Whether each was clicked. Like `cost`, it is ignored where the auction was lost.
            id: Each bid's id. Without it, the outcomes are those of the last bids that had none.
        """
        self._lock.acquire()
        try:
            if id is None:
                self._session.observe_open_bids(won, cost, click)
            elif type(id) in BUILTIN_IDS and isinstance(won, BOOLEANS):
                self._session.observe_notice(id, won, cost, click)
            else:
                self._session.observe_notices(parse_ids(id), won, cost, click)
        finally:
            self._lock.release()

    def click(self, id: Any) -> None:
        """Report a click on the bid `id`, or on each of several. It counts once, when the bid is known to have won."""
        ids = parse_ids(id)
        with self._lock:
            for one in ids:
                self._session.observe_click(one)

    def set_budget(self, ticks: int) -> None:
        """Change the budget of each whole flight, this one included. What this one has spent counts against it.

        Bids keep to it at once, and the agent paces by it from its next episode.
        """
        budget = parse_budget(ticks)
        with self._lock:
            self._session.scheduler.set_budget(budget)

    def save(self, path: File) -> None:
        """Write all that `load` needs, outstanding bids included. Other threads wait only while it is copied."""
        with self._save_lock:
            train = self._train_description
            with self._lock:
                state = state_file.capture_state(self._session, self._agent_description, train)
            state_file.write_state(path, state)

    @classmethod
    def load(cls, path: File, agent: Agent, train: Train, *, refit: bool = False) -> Self:
        """Resume a saved `Live`.

        Args:
            path: Its file.
            agent: The agent that it was given, which is fitted again.
            train: The training log that it was given.
            refit: Accept another agent or training log, which then paces the rest of the flight. The spend and the
                pending bids are kept.

        Example:
            >>> live.save("campaign.live")
            >>> live = Live.load("campaign.live", Planner(), campaign.train)
        """
        validate_train(train)
        if not isinstance(agent, Agent):
            raise InputError(f"Live.load takes an agent, such as Planner(), not {agent!r}")
        state = state_file.read_state(path)
        if not refit:
            train = state_file.select_saved_features(state, train)
        live = cls.__new__(cls)
        live._train = train
        config = state_file.decode_config(state)
        change = state_file.find_model_change(state, state_file.describe_agent(agent), live._train_description)
        if change:
            if not refit:
                raise InputError(f"{path} was saved {change}; pass `refit=True` to keep its spend and pending bids")
            scale = state.record["train"].get("scale")
            if train and scale not in (None, train.scale):
                raise InputError(
                    f"the ticks in {path} have the scale {scale}, and those of `train` the scale {train.scale}; "
                    "give the training log's prices the same number of decimals"
                )
            config = dataclasses.replace(config, budget=state.record["scheduler"]["budget"])
        live._start(agent, train, config)

        session = live._session
        progress = state_file.restore_spend(state, session)
        if not change:
            try:
                session.scheduler.restore_state(progress)
                state_file.restore_agent(state, session)
                return live
            except SnapshotMismatchError as error:
                logging.getLogger("rtbcore.live").warning(
                    "%s: the spend and the bids are restored, but the agent starts as it was fitted: %s", path, error
                )
        session.resume_flight(progress)
        return live

    @functools.cached_property
    def _train_description(self) -> dict[str, Any]:
        return state_file.describe_train(self._train)
