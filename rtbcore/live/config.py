"""The validated arguments of `Live` and `Pacer`, their task, and the traffic that they expect."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.preparation import prepare_run
from rtbcore.agents.task import Task
from rtbcore.live.inputs import MAX_TIME, parse_budget, parse_span, parse_time, validate_train
from rtbcore.model.log import Log, Summary
from rtbcore.protocols.days import Span
from rtbcore.protocols.protocol import Protocol, make_protocol
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY, HOUR, SECOND

Train = Log | Summary | None

HOURS_PER_DAY = DAY // HOUR
# Where a flight's traffic is unknown, its budget is assumed to be within these shares of the cost of all its auctions.
# An agent that is fitted to such a share can adjust its bids far in both directions.
MIN_BUDGET_SHARE = 1 / 32
MAX_BUDGET_SHARE = 1 / 8


@dataclass(frozen=True)
class LiveConfig:
    """Times and durations are milliseconds."""

    budget: int  # the ticks that the agent is fitted to
    auctions: int  # in a single flight; an estimate if `until_end` is set
    protocol: Protocol
    until_end: bool  # whether it is a single flight that is paced by the clock
    end: int | None
    span: Span | None
    seed: int
    timeout: int = 0  # Only `Live` uses these three.
    remember_wins: int = 0
    remember_losses: int = 0

    @property
    def by_clock(self) -> bool:
        """Whether episodes are intervals of time, as opposed to counts of requests."""
        return self.protocol.daily or self.until_end

    @property
    def last_time(self) -> int:
        """The latest time of a bid. A flight that is paced by the clock excludes `end`, and any other includes it."""
        return MAX_TIME if self.end is None else self.end - self.until_end


def parse_config(
    train: Train,
    budget: int,
    auctions: int | None,
    protocol: str | Protocol,
    end: Any,
    span: tuple[Any, Any] | None,
    seed: int,
) -> LiveConfig:
    """Validate the arguments that `Live` and `Pacer` share, which `Live` documents."""
    protocol = make_protocol(protocol)
    validate_train(train)
    budget = parse_budget(budget)
    end = None if end is None else parse_time(end)
    until_end = protocol.single_flight and auctions is None and end is not None
    if until_end:
        auctions = estimate_auction_count(train, budget, end)
    if protocol.single_flight and not (auctions is not None and auctions >= 1):
        raise InputError(f"the protocol {protocol.name} needs the number of auctions to expect, or `end=`")
    return LiveConfig(budget, int(auctions or 0), protocol, until_end, end, parse_span(span, protocol), seed)


def prepare_task(agent: Agent, train: Train, config: LiveConfig) -> Task:
    """Return the task that `agent` is fitted to, from `train` and `config`."""
    task = prepare_run(
        train, config.protocol, config.budget, agent, auction_count=config.auctions, seed=config.seed
    ).task
    if task.protocol.is_mixed:
        raise InputError(
            "Live supports one auction type, but auction is 'mixed'; create one Live or Pacer for each type, with "
            'protocol=make_protocol(auction="first") or "second"'
        )
    return task


def estimate_auction_count(train: Train, budget: int, end: int) -> int:
    """Estimate the auctions of a flight from now until `end`, or from the end of `train` if `end` is in the past."""
    if isinstance(train, Log) and train.time is not None and len(train):
        now = round(time.time() * SECOND)
        start = now if now < end else int(train.time[-1])
        if start < end:
            return max(round(estimate_traffic(train, np.array([start, end]), len(train)).sum()), 1)
    if train is None or not train.cost:
        return 1
    affordable = budget * train.auctions / train.cost
    return max(round(min(max(train.auctions, affordable / MAX_BUDGET_SHARE), affordable / MIN_BUDGET_SHARE)), 1)


def estimate_traffic(train: Train, edges: np.ndarray, default_count: int) -> np.ndarray:
    """Estimate the auctions between each two consecutive times of `edges`.

    They arrive at the rate of `train`, by hour of the day if it covers a day. If it has no times, `default_count`
    auctions are divided evenly.
    """
    times = train.time if isinstance(train, Log) else None
    if times is None or len(times) == 0 or times[-1] <= times[0]:
        return np.full(len(edges) - 1, default_count / (len(edges) - 1))
    duration = int(times[-1] - times[0])
    if duration < DAY - HOUR:
        return np.maximum(np.diff(edges), 1) * (len(times) / duration)
    hours_logged = np.arange(times[0] // HOUR, times[-1] // HOUR + 1)
    auctions = np.bincount(times // HOUR % HOURS_PER_DAY, minlength=HOURS_PER_DAY) + 1  # No hour has a rate of zero.
    by_hour = auctions / np.bincount(hours_logged % HOURS_PER_DAY, minlength=HOURS_PER_DAY)
    since_midnight = np.append(0, by_hour.cumsum())
    days, time_of_day = np.divmod(edges, DAY)
    partial_day = np.interp(time_of_day / HOUR, np.arange(HOURS_PER_DAY + 1), since_midnight)
    return np.maximum(np.diff(days * since_midnight[-1] + partial_day), np.finfo(float).eps)
