"""The mutable state of a `Live`, and its two operations: bidding and booking notices. It is not thread-safe."""

import math
from typing import Any

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.fitting import fit_agent
from rtbcore.agents.state import Outcomes
from rtbcore.auction.formulas import Formula
from rtbcore.auction.rules import LOST
from rtbcore.auction.totals import Totals
from rtbcore.engine.bidding import BatchBidding, sum_outcomes
from rtbcore.engine.per_request import PerRequestAgent
from rtbcore.live.bid_kernels import compute_bid, specialize, submit_batch, submit_bid
from rtbcore.live.clock import MAX_STEP, Clock
from rtbcore.live.config import LiveConfig, Train, prepare_task
from rtbcore.live.inputs import INVALID_PCTR, NUMBERS, BidId, broadcast_outcomes, parse_cost, parse_outcomes
from rtbcore.live.pending_bids import NOT_WON, OUTSTANDING, TIMED_OUT, WON, Bid, PendingBids
from rtbcore.live.scheduler import EpisodeScheduler, SchedulerState
from rtbcore.live.snapshot import Snapshot
from rtbcore.live.unreported import MAX_OVERDUE_SHARE, UnreportedSpend
from rtbcore.model.requests import Requests
from rtbcore.utils.errors import InputError

NOT_QUERIED = -1.0  # the offer on a request after the end, which the agent is never shown
FLUSH_INTERVAL = 1024  # bids
RESERVE_TOLERANCE = 8  # the reserve is estimated again once it may be off by the free budget divided by this
UNOBSERVED_BIDS = "call observe() for the last bids before asking for more, or give each bid an `id=`"


class Session:
    """A fitted agent with its spend, its pending bids and its clock.

    Attributes:
        reserve: The estimated ticks of the wins among the bids that timed out. No new bid may use them.
        timed_out_at_reserve: The value of `bids.timed_out` when `reserve` was estimated.
        open_pctr, open_bids: The pCTRs and offers of the last call if it had no id and awaits its outcome: two floats
            for a single request, or two arrays.
        open_hold: The ticks that they hold.
        open_requests: Their requests, if they are arrays.
    """

    def __init__(self, agent: Agent, train: Train, config: LiveConfig) -> None:
        self.config = config
        self.task = prepare_task(agent, train, config)
        self.agent = fit_agent(agent, self.task)
        self.scheduler = scheduler = EpisodeScheduler(self.agent, self.task, config)
        self.unreported = UnreportedSpend(self.task)
        self._initial_state = scheduler.get_state()
        self._initial_snapshot = Snapshot.capture(scheduler, self.agent)
        self._rules = tuple(self.task.rules)
        formula = scheduler.plain_formula or tuple(Formula())
        self._compute_bid = specialize(compute_bid, 0.0, 1.0, 0, formula, self._rules)
        self._submit_bid = specialize(submit_bid, 0.0, 0, self._rules)
        self._first_price = self.task.rules.first_price
        self._shows_outcomes = isinstance(scheduler.bidding, BatchBidding)
        self._on_timeout = self._report_outcome if self._shows_outcomes else None
        self._needs_time = config.by_clock or config.end is not None
        self._last_time = config.last_time
        self.clock = Clock()
        self.bids = PendingBids(config)
        self.reserve = 0
        self.timed_out_at_reserve = 0
        self.open_pctr: Any = None
        self.open_bids: Any = None
        self.open_hold = 0
        self.open_requests: Requests | None = None

    def reset_scheduler(self) -> None:
        """Return the scheduler and the agent to their state after fitting."""
        self.scheduler.restore_state(self._initial_state._replace(closed_days={}))
        self._initial_snapshot.restore(self.scheduler, self.agent)

    def resume_flight(self, state: SchedulerState) -> None:
        """Continue from `state` with the agent as it was fitted."""
        self.reset_scheduler()
        self.scheduler.restore_state(state)
        if state.edges:
            self.scheduler.ledger.add_earlier_wins(state.won)
            position = self.clock.now if self.config.by_clock else state.request_count
            self.scheduler.resume_flight(state.budget_left, min(position, state.edges[-1]))

    def estimate_unreported_cost(self, max_overdue: float = math.inf) -> float:
        """Estimate the ticks that this budget period has won and not been notified of, with at most `max_overdue`."""
        estimate = self.unreported.estimate(self.clock.elapsed, 0, self.bids.held + self.bids.timed_out)
        return estimate.in_transit + min(estimate.overdue, max_overdue)

    def bid_on_request(
        self, pctr: Any, time: int | None, id: BidId | None, features: dict[str, float] | None, floor: Any
    ) -> float:
        """Bid on a single request without arrays: by the formula, or by shading if `features` is not None."""
        if not 0 <= pctr <= 1:
            raise InputError(INVALID_PCTR)
        scheduler = self.scheduler
        bids = self.bids
        if id is not None and id in bids.by_id:
            raise _make_duplicate_id_error(id)
        if id is None and time is None and self.open_bids is None and not (bids.by_id or self._needs_time):
            if scheduler.request_count >= scheduler.next_stop:  # the fastest case, which needs no clock
                self._advance_scheduler(None)
        elif not self._advance(time, id is not None):
            self._add_bid_after_end(id)
            return math.nan

        episode = scheduler.episode
        free = scheduler.ledger.budget_left - episode.cost - bids.held - self.open_hold - self.reserve
        if free < 0:
            free = 0
        if features is None:
            pctr, offer = self._compute_bid(pctr, scheduler.bidding.lam, free, scheduler.plain_formula, self._rules)
        else:
            assert scheduler.single_shading is not None
            rounded = np.float32(pctr)
            offer = self._submit_bid(scheduler.single_shading.compute_bid(rounded, features, floor), free, self._rules)
            pctr = float(rounded)
        placed = math.nan if floor is not None and offer < floor else offer
        hold = int(placed) if placed > 0 else 0
        scheduler.request_count += 1
        episode.pctrs.append(pctr)
        episode.last_time = time
        if id is None:
            self.open_pctr = pctr
            self.open_bids = offer
            self.open_hold = hold
        else:
            bids.add(id, self.clock.elapsed, pctr, offer, hold, None)
            offers = self.unreported.offers
            offers.append(hold)
            if len(offers) >= FLUSH_INTERVAL:
                self._update_reserve()
        return placed

    def bid_on_batch(self, requests: Requests, ids: list[BidId] | None, exact: bool) -> np.ndarray:
        """Return bids that total at most the free budget. With `exact`, answer only the leading `requests`."""
        scheduler = self.scheduler
        scheduler.bidding.check(requests)
        if ids is not None:
            self._validate_new_ids(ids, len(requests))
        times = requests.time
        floors = np.zeros(len(requests)) if requests.floor is None else np.fmax(requests.floor, 0.0)
        is_asked = False
        if ids is None and self.open_bids is not None:
            raise InputError(UNOBSERVED_BIDS)
        if len(requests):  # The middle timestamp overrides a first one that is an outlier in the future.
            is_asked = self._advance(None if times is None else int(min(times[[0, len(times) // 2]])), ids is not None)
        if is_asked:
            if times is not None:
                floors[times > self._last_time] = math.inf
            if exact:
                requests = requests[: scheduler.count_independent_requests(times)]
            budget_left = max(scheduler.budget_left - self.reserve, 0)
            answered = scheduler.request_count - scheduler.episode.first_request
            offers = scheduler.bidding.bids(requests, answered, budget_left)
            free = max(budget_left - self.bids.held - self.open_hold, 0)
            exact_count = submit_batch(offers, floors, free, self._rules)
            if exact:
                requests = requests[:exact_count]
                offers = offers[:exact_count]
            scheduler.request_count += len(requests)
            scheduler.episode.pctrs += requests.pctr.tolist()
            scheduler.episode.last_time = None if times is None else int(times[len(requests) - 1])
        else:
            offers = np.full(len(requests), NOT_QUERIED)
        placed = np.where(offers >= floors[: len(offers)], offers, math.nan)
        holds = np.fmax(placed, 0).astype(np.int64)

        if ids is None:
            self.open_requests = requests if is_asked else None
            self.open_pctr = requests.pctr
            self.open_bids = offers
            self.open_hold = int(holds.sum())
            return placed
        offsets = np.zeros(len(offers), int) if times is None else (times - self.clock.now).clip(0, MAX_STEP)
        columns = (
            ids,
            (self.clock.elapsed + offsets).tolist(),
            requests.pctr.tolist(),
            offers.tolist(),
            holds.tolist(),
        )
        for index, (id, time, pctr, offer, hold) in enumerate(zip(*columns, strict=False)):
            request = requests[index : index + 1] if self._shows_outcomes and is_asked else None
            self.bids.add(id, time, pctr, offer, hold, request)
        self.unreported.offers += columns[-1]
        if len(self.unreported.offers) >= FLUSH_INTERVAL:
            self._update_reserve()
        return placed

    def observe_open_bids(self, won: Any, cost: Any, click: Any) -> None:
        """Book the outcomes of the bids that have no id."""
        offer = self.open_bids
        if offer is None:
            raise InputError("there is no bid to observe: call bid() first, or give the bid's `id=`")
        scheduler = self.scheduler
        is_single = type(offer) is float
        if is_single and not won:
            if scheduler.single_shading and offer != NOT_QUERIED:
                scheduler.single_shading.add_outcome(self.open_pctr, offer, LOST, click=False)
        elif is_single and type(won) is not list and (cost is None or isinstance(cost, NUMBERS)):
            paid = parse_cost(cost, self.open_hold, self._first_price)
            scheduler.episode.add_wins(1, bool(click), paid, self.open_pctr)
            if scheduler.single_shading:
                scheduler.single_shading.add_outcome(self.open_pctr, offer, paid, bool(click))
        else:
            requests = self.open_requests or Requests(np.atleast_1d(self.open_pctr))
            outcomes = parse_outcomes(requests, np.atleast_1d(offer), won, cost, click, self._first_price)
            scheduler.episode.add_wins(*sum_outcomes(outcomes))
            if self.open_requests or (is_single and scheduler.single_shading):
                scheduler.bidding.record(outcomes)
        self.open_bids = None
        self.open_hold = 0
        self.open_requests = None

    def observe_notice(self, id: BidId, won: Any, cost: Any, click: Any) -> None:
        """Book the notice for the bid `id`. A win overrides a loss, since the exchange bills it."""
        bids = self.bids
        bid = bids.by_id.get(id)
        if bid is None:
            if won:
                self._book_unknown_win(id, cost, bool(click))
            bids.counts.unknown += 1
        elif won and bid.status != WON:
            paid = parse_cost(cost, bid.hold, self._first_price)
            if bid.status != OUTSTANDING:
                bids.counts.late_wins += 1
            self._book_prompt_or_late_win(bid, paid, bool(click), 1)
            if self._shows_outcomes:
                self._report_outcome(bid, paid)
                if not self._get_click_learner():
                    bid.request = None  # A win is retained for long, and a request is large.
        elif bid.status == OUTSTANDING:
            bids.set_status(bid, NOT_WON)
            if self._shows_outcomes:
                self._report_outcome(bid)
        elif bid.status == TIMED_OUT:
            bids.set_status(bid, NOT_WON)
        elif won and click and not bid.clicked:
            self.observe_click(id)
        else:
            bids.counts.repeated += 1

    def observe_notices(self, ids: list[BidId], won: Any, cost: Any, click: Any) -> None:
        """Book a notice for each of `ids`: all of them, or none if one is invalid."""
        columns = (column.tolist() for column in broadcast_outcomes(len(ids), won, cost, click))
        notices = list(zip(ids, *columns, strict=True))
        for id, has_won, paid, _ in notices:
            bid = self.bids.by_id.get(id)
            if has_won and not (bid and bid.status == WON):
                parse_cost(paid, 0, self._first_price)
        for notice in notices:
            self.observe_notice(*notice)

    def observe_click(self, id: BidId) -> None:
        """Book a click on the bid `id`, or retain it until the win notice arrives."""
        bid = self.bids.by_id.get(id)
        if bid is None:
            self.bids.counts.unknown += 1
        elif bid.clicked:
            self.bids.counts.repeated += 1
        else:
            bid.clicked = True
            if bid.status == WON:
                self.scheduler.episode.clicks += 1
                if bid.request and (learner := self._get_click_learner()):
                    learner.observe_late_click(bid.request)

    def _book_prompt_or_late_win(self, bid: Bid, paid: int, click: bool, weight: int) -> None:
        """Charge `paid` ticks to the period of `bid`, for a prompt or a late win notice.

        Its delay represents `weight` wins, or none if it is unknown.
        """
        now = bid.win_time = self.clock.elapsed
        self.bids.set_status(bid, WON)
        self.bids.wins.append(bid)
        bid.clicked = bid.clicked or click
        if bid.period >= self.scheduler.period:
            self.scheduler.episode.add_wins(1, bid.clicked, paid, bid.pctr)
        else:
            self.scheduler.add_earlier_wins(Totals(1, int(bid.clicked), paid, bid.pctr))
        if weight:
            self.unreported.observe_win(now, now - bid.time, paid, bid.pctr, bid.hold, weight)

    def _book_unknown_win(self, id: BidId, cost: Any, click: bool) -> None:
        """Book a win whose bid has expired or was made by another process, and retain its `id` to detect repeats."""
        paid = parse_cost(cost, round(self.unreported.mean_cost), self._first_price)
        bid, weight = self.bids.take_sampled_bid(id)
        if bid is None:
            bid = Bid(id, self.clock.elapsed, 0.0, math.nan, 0, self.scheduler.period, NOT_WON)
            self.unreported.total_cost += paid
            self.scheduler.episode.imputed_value += self.unreported.impute_totals(
                paid, self.scheduler.bidding.lam
            ).value
        elif cost is None:
            paid = bid.hold
        self.bids.by_id[id] = bid
        self._book_prompt_or_late_win(bid, paid, click, weight)

    def _report_outcome(self, bid: Bid, paid: int = LOST) -> None:
        """Record the outcome of `bid` for an agent that observes each."""
        if bid.request is not None:
            won = np.array([paid != LOST])
            ticks = np.array([max(paid, 0)])
            outcomes = Outcomes(bid.request, np.array([bid.offer]), won, ticks, won & bid.clicked, click_known=won)
            self.scheduler.bidding.record(outcomes)
        elif self.scheduler.single_shading and bid.offer != NOT_QUERIED:
            self.scheduler.single_shading.add_outcome(bid.pctr, bid.offer, paid, bid.clicked)

    def _get_click_learner(self) -> PerRequestAgent | None:
        agent = getattr(self.scheduler.bidding, "agent", None)
        return agent if isinstance(agent, PerRequestAgent) and agent.cold_start else None

    def _add_bid_after_end(self, id: BidId | None) -> None:
        """Register a request that gets no bid, so that the host may report its outcome like any other."""
        if id is None:
            self.open_pctr = 0.0
            self.open_bids = NOT_QUERIED
        else:
            self.bids.add(id, self.clock.elapsed, 0.0, NOT_QUERIED, 0, None)

    def _validate_new_ids(self, ids: list[BidId], request_count: int) -> None:
        if not len(set(ids)) == len(ids) == request_count:
            raise InputError(f"each of the {request_count:,} requests needs an id of its own")
        for id in ids:
            if id in self.bids.by_id:
                raise _make_duplicate_id_error(id)

    def _advance(self, time: int | None, has_id: bool) -> bool:
        """Bring the clock, the episodes and the pending bids up to a request at `time`. Return whether to bid on it."""
        scheduler = self.scheduler
        bids = self.bids
        clock = self.clock
        if not has_id and self.open_bids is not None:
            raise InputError(UNOBSERVED_BIDS)
        timestamp = time
        if time is not None:
            clock.wall_offset = None
        elif self.config.protocol.daily and not (has_id or bids.by_id):
            raise InputError("the protocol daily needs each request's time")
        else:
            time = clock.read_wall_time()
        is_open = time <= self._last_time
        if clock.advance(time):
            scheduler.rewind(clock.now)
            self._update_period()

        if not is_open or clock.now > self._last_time:
            is_open = False
        elif (time if scheduler.by_clock else scheduler.request_count) >= scheduler.next_stop:
            self._advance_scheduler(clock.now if timestamp or scheduler.by_clock else None)
            # A timestamp that the clock has not followed may be right, so this day must not pay for a later one.
            is_open = not scheduler.is_after_flight(time)
        if clock.elapsed > bids.next_expiry:
            bids.expire(clock.elapsed, self._on_timeout)
            change = abs(bids.timed_out - self.timed_out_at_reserve)
            if change and RESERVE_TOLERANCE * change > scheduler.budget_left - self.reserve:
                self._update_reserve()
        return is_open

    def _advance_scheduler(self, time: int | None) -> None:
        scheduler = self.scheduler
        position = self.clock.now if scheduler.by_clock else scheduler.request_count
        if position < scheduler.next_stop:
            return
        cost = self.estimate_unreported_cost(MAX_OVERDUE_SHARE * scheduler.flight_budget)
        scheduler.unreported = self.unreported.impute_totals(cost, scheduler.bidding.lam)
        scheduler.advance(position, time)
        self._update_period()
        if self.unreported.offers or self.reserve:
            self._update_reserve()

    def _update_period(self) -> None:
        """Hold and reserve budget for the scheduler's period: a new one, or a day that the clock has returned to."""
        scheduler = self.scheduler
        if scheduler.period != self.bids.period:
            age = self.clock.now - scheduler.edges[0] if scheduler.period < self.bids.period else 0
            self.unreported.start_period(self.clock.elapsed, scheduler.ledger.budget, age)
            self.bids.set_period(scheduler.period)
            self._update_reserve()

    def _update_reserve(self) -> None:
        now = self.clock.elapsed
        self.bids.thin_samples()
        self.unreported.flush(now, self.scheduler.ledger.budget)
        self.timed_out_at_reserve = self.bids.timed_out
        self.reserve = math.ceil(sum(self.unreported.estimate(now, self.config.timeout, self.bids.timed_out)))


def _make_duplicate_id_error(id: BidId) -> InputError:
    return InputError(f"the id {id!r} belongs to an earlier bid, whose notices may still come")
