"""The core of the single and batched `Bidding-v0`: options, tasks, spaces, flights and `info` dictionaries."""

import inspect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from rtbcore.agents.fitting import fit_formula_by_win_curve
from rtbcore.agents.preparation import prepare_run
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.auction.rules import Rules
from rtbcore.data import load_campaign
from rtbcore.model.log import Campaign
from rtbcore.protocols.budget import DEFAULT_BUDGET, Budget
from rtbcore.protocols.protocol import Amount, Protocol, make_protocol
from rtbcore.training.actions import ACTION_FACTORS, ActionKind, get_default_lam0_factor
from rtbcore.training.observation import OBSERVATION_LIMIT, ObservationKind
from rtbcore.training.report import REPORT
from rtbcore.training.simulator import FlightBatch, RewardKind, Simulator, SimulatorOptions
from rtbcore.utils.errors import InputError

Campaigns = str | Campaign | Sequence[str | Campaign] | None
MARKET_OPTIONS = ("auction", "floors", "max_cpc", "min_roas", "max_bid", "delay", "carry_over")

Info = dict[str, Any]
REPORT_KEYS = tuple(REPORT.names or ())
MASK_KEYS = {key: f"_{key}" for key in (*REPORT_KEYS, "source", "value", "share_of_optimum", "final_obs", "final_info")}


class BiddingCore:
    """Simulates training flights on one or several training logs.

    Args:
        campaign: A name or a `Campaign`, or a list of them, from which each flight samples one.
        task: Instead of `campaign`, a `Task` or a list of them. It determines the log, the protocol and the budget.
        budget: The budget per flight, by default as in a replay. None samples a budget and episode length per
            flight, as does a task with no budget.
        protocol: Determines the flight length and the rules. By default "whole".
        rules: Auction rules that override the protocol's.
        formula: "linear", "ortb1" or "ortb2".
        c: The constant of an ORTB formula, in the log's own unit. None fits it to the win curve.
        state: The kind of observation.
        reward: "regret" for an episode's negative regret, or "paper" for its value.
        actions: The kind of action.
        drift: Whether pCTRs have an initial bias, a random walk and jumps.
        keywords: Options of `make_protocol`, such as `delay=`, and of `load_campaign`, such as `log=`.
    """

    def __init__(
        self,
        campaign: Campaigns = None,
        *,
        task: Task | Sequence[Task] | None = None,
        budget: Budget | Amount | None = DEFAULT_BUDGET,
        protocol: str | Protocol | None = None,
        rules: Rules | None = None,
        formula: str = "linear",
        c: float | None = None,
        state: ObservationKind = "scale-free",
        reward: RewardKind = "regret",
        actions: ActionKind = "wide",
        drift: bool = False,
        **keywords: Any,
    ) -> None:
        _validate_choice("state", state, get_args(ObservationKind))
        _validate_choice("reward", reward, get_args(RewardKind))
        _validate_choice("actions", actions, get_args(ActionKind))
        self.sources: list[str] | None = None  # a task does not say whether its log is real
        if task is None:
            self.tasks, self.sources = build_campaign_tasks(campaign, budget, protocol, rules, keywords)
        else:
            self.tasks = validate_tasks(
                task, budget, {"campaign": campaign, "protocol": protocol, "rules": rules} | keywords
            )

        self.explicit_c = c
        self.simulators = []
        for campaign_task in self.tasks:
            options = SimulatorOptions(
                formula=build_formula(campaign_task, formula, c),
                observation=state,
                actions=actions,
                reward=reward,
                is_randomized=budget is None or (task is not None and campaign_task.budget == 0),
                drift=drift,
                lam0_factor=get_default_lam0_factor(actions),
            )
            auctions = campaign_task.auctions or len(
                campaign_task.log
            )  # with no test log, a flight is all of the training log
            self.simulators.append(Simulator(replace(campaign_task, auctions=auctions), options))
        self.flights: FlightBatch | MultiCampaignBatch | None = None

        self.observation_names = self.simulators[0].observation_names
        size = len(self.observation_names)
        self.observation_space = spaces.Box(-OBSERVATION_LIMIT, OBSERVATION_LIMIT, (size,), np.float32)
        self.action_space: spaces.Space[Any]
        if actions == "continuous":
            self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        else:
            self.action_space = spaces.Discrete(len(ACTION_FACTORS[actions]))

    def reset(self, generators: Sequence[np.random.Generator]) -> tuple[np.ndarray, Info]:
        """Start one flight for each of `generators`. Return the observations and the info columns."""
        if len(self.simulators) == 1:
            self.flights = FlightBatch(self.simulators[0], generators)
            campaigns = np.zeros(len(generators), int)
        else:
            self.flights = MultiCampaignBatch(self.simulators, generators)
            campaigns = self.flights.campaigns
        info = get_report_columns(self.flights.reports)
        if self.sources is not None:
            info["source"] = np.array(self.sources, object)[campaigns]
        return self.flights.observations, info

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, bool, Info]:
        """Run an episode of each flight with `actions`. Return observations, rewards, `terminated` and info columns."""
        flights = self.flights
        if flights is None or flights.done:
            raise ResetNeeded("no flight is in progress: call reset()")
        rewards = flights.step(validate_actions(actions, len(flights.observations), self.action_space))
        info = get_report_columns(flights.reports)
        if flights.done:
            info["value"] = flights.accounts["value_won"].copy()
            info["share_of_optimum"] = flights.compute_shares_of_optimum()
        return flights.observations, rewards, flights.done, info


def validate_actions(actions: Any, count: int, space: spaces.Space[Any]) -> np.ndarray:
    """Return `actions` as a flat array. Raise `InputError` unless they are `count` valid actions of `space`."""
    actions = np.ravel(actions)
    if len(actions) != count or not _are_valid_actions(actions, space):
        raise InputError(f"expected {count} of {space} as actions, not {actions}")
    return actions


def build_formula(task: Task, name: str, c: float | None) -> Formula:
    """Build the bid formula `name` for `task`. `c` is in the log's own unit; None fits it to the win curve."""
    return fit_formula_by_win_curve(task, name, None if c is None else c * task.scale)


def _are_valid_actions(actions: np.ndarray, space: spaces.Space[Any]) -> bool:
    if not isinstance(space, spaces.Discrete):
        return bool(np.isfinite(actions).all())
    are_integers = actions.dtype.kind in "iu"
    # Negative integers wrap around when cast to unsigned, so one pass checks both bounds.
    return are_integers and actions.astype(np.uint64).max(initial=0) < space.n


def _validate_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


class MultiCampaignBatch:
    """A `FlightBatch` over several campaigns. Each flight's generator first samples its campaign.

    Attributes:
        campaigns: For each flight, the index of its simulator.
    """

    def __init__(self, simulators: Sequence[Simulator], generators: Sequence[np.random.Generator]) -> None:
        self.campaigns = np.array([generator.integers(len(simulators)) for generator in generators])
        self._batches = []
        self._rows = []  # the flight indices of each batch
        for campaign in np.unique(self.campaigns):
            rows = np.flatnonzero(self.campaigns == campaign)
            self._rows.append(rows)
            self._batches.append(FlightBatch(simulators[campaign], [generators[row] for row in rows.tolist()]))
        self._order = np.argsort(np.concatenate(self._rows))
        self._collect_outputs()

    @property
    def done(self) -> bool:
        return self._batches[0].done

    @property
    def accounts(self) -> np.ndarray:
        return self._merge_batches(batch.accounts for batch in self._batches)

    def step(self, actions: np.ndarray) -> np.ndarray:
        rewards = [batch.step(actions[rows]) for batch, rows in zip(self._batches, self._rows, strict=True)]
        self._collect_outputs()
        return self._merge_batches(rewards)

    def compute_shares_of_optimum(self) -> np.ndarray:
        return self._merge_batches(batch.compute_shares_of_optimum() for batch in self._batches)

    def _collect_outputs(self) -> None:
        self.observations = self._merge_batches(batch.observations for batch in self._batches)
        self.reports = self._merge_batches(batch.reports for batch in self._batches)

    def _merge_batches(self, by_batch: Iterable[np.ndarray]) -> np.ndarray:
        return np.concatenate(list(by_batch))[self._order]


def build_campaign_tasks(
    campaigns: Campaigns,
    budget: Budget | Amount | None,
    protocol: str | Protocol | None,
    rules: Rules | None,
    keywords: dict[str, Any],
) -> tuple[list[Task], list[str]]:
    """Return the task of each of `campaigns`, and its source: "real" or "simulated". See `BiddingCore` for options."""
    market = make_protocol(protocol or "whole")
    if rules is not None:
        market = replace(market, rules=rules)
    market_options = (*MARKET_OPTIONS, "timezone") if market.daily else MARKET_OPTIONS
    market = make_protocol(market, **{name: keywords[name] for name in market_options if name in keywords})
    load_options = {name: value for name, value in keywords.items() if name not in market_options}
    if market.carry_over:
        raise InputError("each training flight has its own budget, so pass `carry_over=` to the replay only")

    if isinstance(campaigns, Sequence) and not isinstance(campaigns, str):
        loaded = [_resolve_campaign(campaign, load_options, market) for campaign in campaigns]
    else:
        loaded = [_resolve_campaign(campaigns, load_options, market)]
    if not loaded:
        raise InputError("`campaign=` is an empty list; give at least one campaign to train on")
    tasks = [prepare_run(campaign, market, Budget.of(budget)).task for campaign in loaded]
    return tasks, [campaign.source for campaign in loaded]


def validate_tasks(
    task: Task | Sequence[Task], budget: Budget | Amount | None, conflicting_options: dict[str, Any]
) -> list[Task]:
    """Return `task` as a list. Raise `InputError` if `budget` or any of `conflicting_options` (by name) is set."""
    tasks = list(task) if isinstance(task, Sequence) else [task]
    if not tasks or not all(isinstance(item, Task) for item in tasks):
        raise InputError("`task=` takes a Task or a list of them; give campaigns as `campaign=`")
    if budget is not None and budget != DEFAULT_BUDGET:
        raise InputError("a task has its own budget: omit `budget=`, or give None to sample one per flight")
    for name, value in conflicting_options.items():
        if value is not None:
            raise InputError(f"a task has its own log and protocol, so `{name}=` cannot be given with `task=`")
    if len(episode_counts := {item.protocol.episodes for item in tasks}) > 1:
        raise InputError(f"all tasks must have the same number of episodes per flight, not {sorted(episode_counts)}")
    return tasks


def _resolve_campaign(campaign: Any, load_options: dict[str, Any], market: Protocol) -> Campaign:
    if isinstance(campaign, Task):
        raise InputError("give a Task as `task=`, not as `campaign=`")
    if "daily" in load_options:
        raise InputError('unknown option "daily"; give `protocol="daily"`')
    if isinstance(campaign, Campaign):
        if load_options:
            raise InputError(f"unknown option {next(iter(load_options))!r} for a campaign that is already loaded")
        return campaign
    if unknown := load_options.keys() - inspect.signature(load_campaign).parameters.keys():
        raise InputError(f"unknown option {min(unknown)!r}")
    if market.daily:  # so that the split falls on a day boundary
        load_options = load_options | {"timezone": market.timezone}
    return load_campaign(campaign, **load_options)


def get_report_columns(reports: np.ndarray) -> Info:
    """Return one array per field of `reports`, with one entry per flight."""
    return {key: reports[key] for key in REPORT_KEYS}


def convert_to_scalars(columns: Info) -> Info:
    """Convert `columns` of length 1 to Python scalars."""
    return {key: column.item() for key, column in columns.items()}


def add_masks(columns: Info, mask: np.ndarray) -> Info:
    """Return `columns` with `mask` under "_key" for each key: Gymnasium's mask of the environments that have it."""
    return columns | {MASK_KEYS[key]: mask for key in columns}
