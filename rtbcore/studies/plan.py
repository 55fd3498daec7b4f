"""A study's plan: its runs, their cache keys (hashes of data, agents and code), and their grouping into jobs."""

import functools
import hashlib
import itertools
import json
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.loading import is_built_in
from rtbcore.data.store.entry import get_stored_columns
from rtbcore.data.store.manifest import encode_facts
from rtbcore.model.log import Campaign, Log, Tags
from rtbcore.protocols.budget import Budget
from rtbcore.protocols.protocol import Protocol
from rtbcore.studies.jobs import Failure, Job, Outcomes, serialize_agent
from rtbcore.studies.records import Record
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import normalize_json

HASH_HEX_DIGITS = 32  # 128 bits: collision-free in practice, and short enough for a file name


class PlannedRun(NamedTuple):
    """One agent on one campaign, at one budget and with one seed."""

    campaign: int  # index in `Plan.campaigns`
    agent: str  # its label
    budget: Budget
    seed: int
    made_by: dict[str, Any]  # all inputs that determine the result
    key: str  # the hash of `made_by`

    def get_identifiers(self) -> dict[str, Any]:
        """Return the fields that identify this run within its study, under the keys of a result."""
        return {name: self.made_by[name] for name in ("campaign", "agent", "budget_label", "seed")}


class JobGroup(NamedTuple):
    """A job and the runs that it produces."""

    job: Job
    runs: list[PlannedRun]  # one for each of the job's budgets
    trains: bool

    def pair_outcomes(self, outcomes: Outcomes) -> Iterator[tuple[PlannedRun, Record | Failure]]:
        """Pair each run with its entry in `outcomes`."""
        return zip(self.runs, outcomes, strict=True)


class _GroupKey(NamedTuple):
    """The fields common to all runs of one job."""

    campaign: int
    agent: str
    seed: int
    budget: Budget | None  # None for all budgets


@dataclass(frozen=True)
class Plan:
    """Campaigns × agents × budgets × seeds. `Study.run` explains the fields."""

    campaigns: Sequence[Campaign]
    agents: dict[str, Agent]
    budgets: Sequence[Budget]
    seeds: Sequence[int]
    protocol: Protocol
    train_on_others: bool

    def __post_init__(self) -> None:
        for campaign in self.campaigns:  # fail once here, instead of in every run
            campaign.test.require_prices(f"campaign {campaign.name}")
            self.protocol.resolve_defaults(campaign).validate_value_kind(is_money=campaign.test.value is not None)
        by_kind = {campaign.test.value is not None: campaign.name for campaign in self.campaigns}
        if len(by_kind) > 1:
            raise InputError(
                f"campaign {by_kind[True]} has a value column and {by_kind[False]} has none, so the means would add "
                "revenue to clicks; compare them in separate studies"
            )

    @property
    def size(self) -> int:
        """The number of runs if every agent is stochastic."""
        return len(self.campaigns) * len(self.agents) * len(self.budgets) * len(self.seeds)

    def list_runs(self, hash_contents: bool) -> list[PlannedRun]:
        """List all runs, by campaign, agent, budget and seed. A deterministic agent gets only the first seed.

        Args:
            hash_contents: Whether keys must hash the data and the code, which is slow. Within one study, names suffice.
        """
        data = [hash_campaign(campaign) if hash_contents else campaign.name for campaign in self.campaigns]
        code = {label: hash_agent(agent) if hash_contents else label for label, agent in self.agents.items()}

        def describe_campaign(campaign_index: int) -> dict[str, Any]:
            campaign = self.campaigns[campaign_index]
            return {"campaign": campaign.name, "source": campaign.source, "data": data[campaign_index]}

        distinct_seeds = list(dict.fromkeys(self.seeds))
        runs = []
        for campaign_index, (label, agent) in itertools.product(range(len(self.campaigns)), self.agents.items()):
            protocol = self.protocol.resolve_defaults(self.campaigns[campaign_index])
            setup = {
                **describe_campaign(campaign_index),
                "agent": label,
                "params": agent.resolve_defaults(protocol).params(),
                "code": code[label],
                "protocol": _encode_protocol(self.protocol),
            }
            if others := self._get_training_indices(campaign_index, agent):
                setup["trained_on"] = [describe_campaign(other) for other in others]
            budgets = dict.fromkeys(
                budget.resolve_default(self.campaigns[campaign_index], self.protocol) for budget in self.budgets
            )
            seeds = distinct_seeds if agent.draws() else distinct_seeds[:1]
            for budget, seed in itertools.product(budgets, seeds):
                made_by = normalize_json(
                    {**setup, "budget_label": budget.label, "money": budget.is_money, "seed": seed}
                )
                runs.append(PlannedRun(campaign_index, label, budget, seed, made_by, key=compute_hash(made_by)))
        return runs

    def group_runs(self, runs: Iterable[PlannedRun]) -> list[JobGroup]:
        """Group `runs` into the fewest jobs. Training jobs come first, so that no worker starts a long job last."""
        grouped: dict[_GroupKey, list[PlannedRun]] = defaultdict(list)
        for run in runs:
            agent = self.agents[run.agent]
            budget = None if agent.trains else run.budget  # one training serves all budgets
            grouped[_GroupKey(run.campaign, run.agent, run.seed, budget)].append(run)

        serialized = {label: serialize_agent(agent) for label, agent in self.agents.items()}
        groups = []
        for key, job_runs in grouped.items():
            agent = self.agents[key.agent]
            job = Job(
                agent=serialized[key.agent],
                campaign=key.campaign,
                others=self._get_training_indices(key.campaign, agent),
                protocol=self.protocol,
                budgets=tuple(run.budget for run in job_runs),
                seed=key.seed,
            )
            groups.append(JobGroup(job, job_runs, agent.trains))
        return sorted(groups, key=lambda group: not group.trains)

    def _get_training_indices(self, campaign_index: int, agent: Agent) -> tuple[int, ...]:
        """Return the indices of the campaigns on which `agent` trains instead of campaign `campaign_index`."""
        if not (self.train_on_others and agent.trains):
            return ()
        return tuple(other for other in range(len(self.campaigns)) if other != campaign_index)


def _encode_protocol(protocol: Protocol) -> dict[str, Any]:
    """Return every field of `protocol` under its stored key. A missing one would let a study reuse a wrong run."""
    rules = protocol.rules
    return {
        "name": protocol.name,
        "rules": [
            rules.ties_win,
            rules.cut,
            rules.truncate,
            rules.cap,
            "mixed" if protocol.is_mixed else rules.first_price,
        ],
        "episodes": protocol.episodes,
        "flight_auctions": protocol.flight_auctions,
        "budget_from_test": protocol.budget_from_test,
        "daily": protocol.daily,
        "timezone": protocol.timezone,
        "carry_over": protocol.carry_over,
        "floors": protocol.floors,
        "max_cpc": protocol.max_cpc,
        "delay": protocol.delay,
        "max_bid": protocol.max_bid,
        "min_roas": protocol.min_roas,
        "auction_is_chosen": protocol.auction_is_chosen,
        "name_is_open": protocol.name_is_open,
        "episodes_are_open": protocol.episodes_are_open,
    }


def compute_hash(*parts: Any) -> str:
    """Hash `parts`, which are arrays or JSON-serializable values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(json.dumps(normalize_json(part), sort_keys=True).encode())
    return hasher.hexdigest()[:HASH_HEX_DIGITS]


def hash_campaign(campaign: Campaign) -> str:
    """Hash every column and feature of both logs of `campaign`."""
    parts: list[Any] = []
    for log in (campaign.train, campaign.test):
        if isinstance(log, Log):
            parts += _get_log_contents(log)
        else:  # a log summary, or no training data
            parts.append(None if log is None else [log.auctions, log.clicks, log.cost, log.price_counts, log.scale])
    return compute_hash(*parts)


def _get_log_contents(log: Log) -> list[Any]:
    parts: list[Any] = [log.scale, encode_facts(log.facts), *get_stored_columns(log).values()]
    for name, feature in sorted(log.features.items()):
        if isinstance(feature, Tags):
            parts += [name, feature.offsets, feature.values]
        else:
            parts += [name, feature]
    return parts


def hash_agent(agent: Agent) -> str:
    """Hash the state of `agent`, and the source of each package or file that defines one of its classes."""
    packages = {agent_class.__module__.partition(".")[0] for agent_class in type(agent).__mro__}
    code = [_hash_package_source(package) for package in sorted(packages)]
    return compute_hash(type(agent).__qualname__, _get_agent_state(agent), *code)


def _get_agent_state(agent: Agent) -> Any:
    """Return the attributes of `agent` in a form that `compute_hash` can hash."""
    if is_built_in(agent):
        return {name: sorted(value) if isinstance(value, frozenset) else value for name, value in vars(agent).items()}

    import cloudpickle
    import joblib

    # A user-defined agent may hold any object, and a model's `repr` omits its fitted state.
    try:
        return joblib.hash(vars(agent), hash_name="sha1")  # stable across processes
    except (pickle.PicklingError, AttributeError, TypeError):  # an attribute is a lambda or a local class
        return hashlib.sha256(cloudpickle.dumps(vars(agent))).hexdigest()


@functools.cache
def _hash_package_source(package: str) -> str:
    if package == "builtins":
        return package
    module = sys.modules.get(package)
    file = getattr(module, "__file__", None)
    if file is None or not Path(file).is_file():
        # Defined in a REPL or notebook: changes are undetectable, so the hash is valid only in this process.
        return compute_hash(np.random.default_rng().random())
    is_package = hasattr(module, "__path__")
    files = sorted(Path(file).parent.rglob("*.py")) if is_package else [Path(file)]
    return compute_hash(*(np.frombuffer(path.read_bytes(), np.uint8) for path in files))
