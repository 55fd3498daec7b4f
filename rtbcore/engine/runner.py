"""The episode runner. A replay and `Live` both use it, so their results agree."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.errors import AGENT_ERRORS, make_agent_error
from rtbcore.agents.task import Task
from rtbcore.auction.totals import ZERO_TOTALS, Totals
from rtbcore.engine.bidding import create_bidding
from rtbcore.engine.ledger import FlightRemainder, Ledger
from rtbcore.model.log import Log


class EpisodeRunner:
    """Steps a fitted agent through flights and episodes.

    Call `start_flight`, and `end_episode` after the auctions of each episode. Both leave the agent ready to bid
    on the next one, if the flight has another.
    """

    SAVED_FIELDS: ClassVar = {
        "agent": "agent",
        "flights_started": "flights_started",
        "bidding": "bidding",
        "ledger": "ledger",
    }

    def __init__(self, agent: Agent, task: Task) -> None:
        self.agent = agent
        self.protocol = task.protocol
        self.flights_started = 0
        self.bidding = create_bidding(agent, task, _AgentErrorContext(self))
        self.ledger = Ledger(task, self.bidding.report)

    @property
    def is_flight_finished(self) -> bool:
        return self.ledger.state.episodes_left == 0

    def start_flight(
        self,
        episodes: range,
        clock: Sequence[int] | None,
        first_time: int | None,
        last_time: int | None,
        rest: FlightRemainder | None = None,
        next_pctr: np.ndarray | None = None,
    ) -> None:
        """Start a flight. `next_pctr` is as in `State`, and the other arguments as in `Ledger.open_flight`."""
        self.flights_started += 1
        self.ledger.open_flight(episodes, clock, first_time, last_time, rest)
        self._start_episode(next_pctr)

    def replay_rows(self, log: Log, rows: slice, bids_out: np.ndarray) -> Totals:
        """Bid on and settle one episode's `rows` of `log`. Write the bids to `bids_out` unless it is empty."""
        return self.bidding.replay_rows(log, rows, self.ledger.budget_left, bids_out)

    def end_episode(
        self,
        pctr: np.ndarray,
        won: Totals,
        last_time: int | None,
        next_pctr: np.ndarray | None = None,
        unreported: Totals = ZERO_TOTALS,
        request_count: int | None = None,
    ) -> None:
        """Record an episode whose requests had `pctr` and whose wins sum to `won`, and start any next one.

        `last_time` is the timestamp of its last request, if any. `unreported` is as in `EpisodeOutcome`, and
        `request_count` as in `Ledger.close_episode`.
        """
        outcome = self.bidding.collect_outcome(pctr, won)
        if unreported.cost:
            outcome = outcome._replace(unreported=unreported)
        self.ledger.close_episode(outcome, last_time, request_count)
        if not self.is_flight_finished:
            self._start_episode(next_pctr)

    def _start_episode(self, next_pctr: np.ndarray | None) -> None:
        state = self.ledger.state
        self.bidding.start_episode(state if next_pctr is None else state._replace(next_pctr=next_pctr))

    def describe_phase(self) -> str:
        """Return the current position for an error message, such as "in episode 3 of flight 2"."""
        if not (self.flights_started and hasattr(self.ledger, "state")):
            return "before its first episode"
        state = self.ledger.state
        episode = f"in episode {min(state.t + 1, state.flight.episodes)}"
        return episode if self.protocol.single_flight else f"{episode} of flight {self.flights_started}"


class _AgentErrorContext:
    """A reusable context manager that wraps an agent's exception in an `InputError` naming the agent and the phase."""

    def __init__(self, runner: EpisodeRunner) -> None:
        self.runner = runner

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, AGENT_ERRORS):
            raise make_agent_error(self.runner.agent, self.runner.describe_phase(), error) from error
