"""The three bidding modes: a formula at the agent's λ, batches, and the agent's compiled bid function.

Each mode has `replay_rows`, which settles logged auctions for a replay, and `bids`, which bids on requests with unknown
outcomes for `Live`.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import numpy as np

from rtbcore.agents.base import Agent, AuctionAgent, BatchAgent, EpisodeAgent
from rtbcore.agents.state import Outcomes, State
from rtbcore.agents.task import Task
from rtbcore.auction.bid_loop import compile_auction_loop, compile_bid
from rtbcore.auction.formulas import write_bids
from rtbcore.auction.kernel import run_kernel_on_log
from rtbcore.auction.rules import LOST, settle_auctions
from rtbcore.auction.totals import Totals
from rtbcore.engine.lambda_setter import LambdaSetter
from rtbcore.engine.ledger import EpisodeOutcome
from rtbcore.engine.per_request import PerRequestAgent, needs_per_request_bids
from rtbcore.model.log import Log
from rtbcore.model.requests import Requests
from rtbcore.utils.errors import InputError


class Bidding:
    """A bidding mode. Each episode calls `start_episode`, `replay_rows` or `bids`, then `collect_outcome`.

    Args:
        error_context: Wraps each call of the agent's code, so that an exception in it names the agent.
    """

    lam = math.nan  # of this episode, if the agent sets one
    is_sequential = False  # whether a bid depends on the batching or the outcomes of earlier requests

    def __init__(self, task: Task, error_context: AbstractContextManager[None]) -> None:
        self.rules = task.rules
        self.error_context = error_context

    def start_episode(self, state: State) -> None:
        """Pass `state` to the agent at the start of an episode."""
        raise NotImplementedError

    def replay_rows(self, log: Log, rows: slice, budget_left: int, bids_out: np.ndarray) -> Totals:
        """Bid on and settle `rows` of `log` with `budget_left` ticks. Write the bids to `bids_out` unless empty."""
        raise NotImplementedError

    def check(self, requests: Requests) -> None:
        """Raise `InputError` if `requests` lacks a column that the agent needs."""

    def bids(self, requests: Requests, answered: int, budget_left: int) -> np.ndarray:
        """Return uncapped bids in ticks for `requests`, which follow `answered` requests in this episode."""
        raise NotImplementedError

    def record(self, outcomes: Outcomes) -> None:
        """Store the `outcomes` of one batch of this episode's bids."""

    def collect_outcome(self, pctr: np.ndarray, won: Totals) -> EpisodeOutcome:
        """Return the feedback of the episode, whose requests had `pctr` and whose wins sum to `won`."""
        return EpisodeOutcome(self.lam, pctr, won)

    def report(self, batches: Sequence[Outcomes]) -> None:
        """Pass to the agent the `batches` of an episode whose feedback delay has elapsed."""


def create_bidding(agent: Agent, task: Task, error_context: AbstractContextManager[None]) -> Bidding:
    """Return the bidding mode of the fitted `agent` on `task`."""
    if isinstance(agent, AuctionAgent):
        return CompiledBidding(agent, task, error_context)
    if isinstance(agent, BatchAgent):
        return BatchBidding(agent, task, error_context)
    assert isinstance(agent, EpisodeAgent)
    with error_context:
        if needs_per_request_bids(agent):
            return BatchBidding(PerRequestAgent(agent, task), task, error_context)
        return FormulaBidding(agent, task, error_context)


class FormulaBidding(Bidding):
    """The agent sets λ, and the kernel bids its formula at that λ."""

    SAVED_FIELDS: ClassVar = {"lam": "lam", "setter": "setter"}

    def __init__(self, agent: EpisodeAgent, task: Task, error_context: AbstractContextManager[None]) -> None:
        super().__init__(task, error_context)
        self.setter = LambdaSetter(agent, task)
        self.formula = agent.resolve_formula(task)

    def start_episode(self, state: State) -> None:
        with self.error_context:
            self.lam = self.setter.compute_next_lambda(state)

    def replay_rows(self, log: Log, rows: slice, budget_left: int, bids_out: np.ndarray) -> Totals:
        if len(bids_out):
            write_bids(log.pctr[rows], self.lam, self.formula, bids_out)
        return run_kernel_on_log(log, rows, self.lam, budget_left, self.formula, self.rules)

    def bids(self, requests: Requests, answered: int, budget_left: int) -> np.ndarray:
        bids = np.empty(len(requests))
        write_bids(requests.pctr, self.lam, self.formula, bids)
        return bids


class BatchBidding(Bidding):
    """The agent receives a batch of requests and returns their bids."""

    SAVED_FIELDS: ClassVar = {"lam": "lam", "state": "state", "agent": "agent", "outcomes": "_outcomes"}

    def __init__(self, agent: BatchAgent, task: Task, error_context: AbstractContextManager[None]) -> None:
        super().__init__(task, error_context)
        self.agent = agent
        self.is_sequential = isinstance(agent, PerRequestAgent) and agent.cold_start is not None  # samples per request
        self._outcomes: list[Outcomes] = []  # this episode's, one per batch

    def start_episode(self, state: State) -> None:
        self.state = state
        with self.error_context:
            lam = self.agent.start_episode(state)
            self.lam = math.nan if lam is None else float(lam)

    def replay_rows(self, log: Log, rows: slice, budget_left: int, bids_out: np.ndarray) -> Totals:
        requests = Requests.of(log)[rows]
        self.check(requests)
        bids = self.bids(requests, answered=0, budget_left=budget_left)
        if len(bids_out):
            bids_out[:] = bids
        paid = settle_auctions(bids, log.price[rows], budget_left, self.rules, requests.first_price)
        won = paid != LOST
        click_known = won if log.won is None else won & log.won[rows].view(bool)
        click_known = click_known & log.facts.has_clicks
        outcomes = Outcomes(requests, bids, won, paid.clip(0), log.click[rows].view(bool) & won, click_known)
        if len(requests):
            self.record(outcomes)
        return sum_outcomes(outcomes)

    def check(self, requests: Requests) -> None:
        self.agent.check(requests)

    def bids(self, requests: Requests, answered: int, budget_left: int) -> np.ndarray:
        if len(requests) == 0:  # Many models reject an empty batch.
            return np.empty(0)
        with self.error_context:
            returned_bids = self.agent.bids(requests, self.state)
            if hasattr(returned_bids, "detach"):  # a torch tensor, which may track gradients
                returned_bids = returned_bids.detach()
            bids = np.asarray(returned_bids).astype(np.float64)
            if bids.shape not in ((len(requests),), (len(requests), 1)):
                raise InputError(
                    f"bids() returned shape {bids.shape} for {len(requests):,} requests; expected one bid each"
                )
            _validate_bids(bids.ravel(), "bids")
        return bids.ravel()

    def record(self, outcomes: Outcomes) -> None:
        self._outcomes.append(outcomes)

    def collect_outcome(self, pctr: np.ndarray, won: Totals) -> EpisodeOutcome:
        batches = self._outcomes
        self._outcomes = []
        return EpisodeOutcome(self.lam, pctr, won, batches)

    def report(self, batches: Sequence[Outcomes]) -> None:
        with self.error_context:
            for outcomes in batches:
                self.agent.observe(outcomes)


class CompiledBidding(Bidding):
    """The agent's compiled `bid` is called for each auction."""

    SAVED_FIELDS: ClassVar = {"state": "state"}
    is_sequential = True  # `bid` receives the budget left after each auction.

    def __init__(self, agent: AuctionAgent, task: Task, error_context: AbstractContextManager[None]) -> None:
        super().__init__(task, error_context)
        self.agent = agent
        self.has_immediate_feedback = task.protocol.delay == 0
        with error_context:
            self.loop = compile_auction_loop(agent.bid)

    def start_episode(self, state: State) -> None:
        self.state = state

    def replay_rows(self, log: Log, rows: slice, budget_left: int, bids_out: np.ndarray) -> Totals:
        with self.error_context:
            return self.loop(
                log.pctr[rows],
                log.price[rows],
                log.click[rows],
                auctions_left=self.state.auctions_unpaid,
                reported_budget=self.state.budget_left,
                has_immediate_feedback=self.has_immediate_feedback,
                budget=budget_left,
                table=self.agent.table,
                rules=self.rules,
                first_price=None if log.first_price is None else log.first_price[rows],
                bids_out=bids_out,
            )

    def bids(self, requests: Requests, answered: int, budget_left: int) -> np.ndarray:
        bid = compile_bid(self.agent.bid)
        known_budget = budget_left if self.has_immediate_feedback else self.state.budget_left
        auctions_left = self.state.auctions_unpaid - answered
        bids = np.empty(len(requests))
        with self.error_context:
            for i, pctr in enumerate(requests.pctr.tolist()):
                bids[i] = bid(pctr, max(auctions_left - i, 1), known_budget, self.agent.table)
            _validate_bids(bids, "bid")
        return bids


def _validate_bids(bids: np.ndarray, method_name: str) -> None:
    """Raise `InputError` unless all `bids`, which the agent's method `method_name` returned, are at least 0."""
    if not (is_valid := bids >= 0).all():
        index = is_valid.argmin()
        raise InputError(f"{method_name}() returned {bids[index]} at index {index}; expected a number >= 0")


def sum_outcomes(outcomes: Outcomes) -> Totals:
    """Return the totals of the won auctions in `outcomes`."""
    return Totals(
        impressions=int(np.count_nonzero(outcomes.won)),
        clicks=int(np.count_nonzero(outcomes.clicks)),
        cost=int(outcomes.paid.sum()),
        value=float(outcomes.requests.pctr[outcomes.won].sum(dtype=np.float64)),
    )
