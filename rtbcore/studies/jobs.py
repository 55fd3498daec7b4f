"""Jobs, a worker's unit of work: one agent on one campaign with one seed, at one or more budgets."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cloudpickle

from rtbcore.agents.base import Agent
from rtbcore.agents.errors import AGENT_ERRORS, describe_error, wrap_agent_errors
from rtbcore.agents.loading import USER_MODULE_PREFIX
from rtbcore.backtest.replay import replay
from rtbcore.model.log import Campaign, Log
from rtbcore.protocols.budget import Budget
from rtbcore.protocols.protocol import Protocol
from rtbcore.studies.records import Record, build_record
from rtbcore.utils.errors import InputError

AGENT_CACHE_SIZE = 64  # per worker; more than a typical study compares


@dataclass(frozen=True)
class Job:
    """A unit of work. Campaigns are referenced by index, since each is sent to the workers only once."""

    agent: bytes  # from `serialize_agent`
    campaign: int
    others: tuple[int, ...]  # the campaigns to train on instead, if any
    protocol: Protocol
    budgets: tuple[Budget, ...]
    seed: int


class Failure(NamedTuple):
    """The outcome of a run that did not finish."""

    cause: str


Outcomes = Sequence[Record | Failure]  # one per budget of a job


def serialize_agent(agent: Agent) -> bytes:
    """Pickle `agent`, with user-defined classes by value, since workers may not share our file system."""
    for agent_class in type(agent).__mro__:
        module = sys.modules.get(agent_class.__module__)
        if module and module.__name__.startswith(USER_MODULE_PREFIX):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(agent)


@functools.lru_cache(AGENT_CACHE_SIZE)  # so that a bid function is compiled once in each worker
def _deserialize_agent(serialized: bytes) -> Agent:
    return cloudpickle.loads(serialized)


def run_job(job: Job, campaign: Campaign, others: Sequence[Campaign]) -> Outcomes:
    """Train the agent of `job` once and replay it at each budget. Exceptions are returned as `Failure`s."""
    try:
        agent = _deserialize_agent(job.agent)
    except AGENT_ERRORS as error:
        return [Failure(f"the worker cannot load the agent: {describe_error(error)}")] * len(job.budgets)

    try:
        campaign = _make_read_only(campaign)
        others = [_make_read_only(other) for other in others]
        with wrap_agent_errors(agent, "in training"):
            agent = agent.trained(campaign, job.protocol, job.seed, others)
    except Exception as error:
        return [_make_failure(error)] * len(job.budgets)

    outcomes: list[Record | Failure] = []
    for budget in job.budgets:
        try:
            result = replay(campaign, agent, budget, job.protocol, seed=job.seed, trace=True, saving=False)
            outcomes.append(build_record(result, campaign.test))
        except Exception as error:
            outcomes.append(_make_failure(error))
    return outcomes


def _make_failure(error: Exception) -> Failure:
    """Convert `error` to a `Failure`. Exceptions from agent code are already wrapped in `InputError`."""
    if isinstance(error, InputError | MemoryError):
        return Failure(describe_error(error))
    return Failure(f"internal error in rtb: {describe_error(error)}")


def _make_read_only(campaign: Campaign) -> Campaign:
    """Rebuild the logs of `campaign` as read-only: unpickled arrays are writable, which makes Numba recompile."""
    train = replace(campaign.train) if isinstance(campaign.train, Log) else campaign.train
    return replace(campaign, train=train, test=replace(campaign.test))
