"""Construction of agents from `--agent`, `--policy` and `--set`."""

import dataclasses
import itertools
import os
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import click

import bidders
import learners
from cli.inputs import split_lists
from cli.process import redirect_stdout_to_stderr
from rtbcore import Agent, Campaign, InputError, Protocol
from rtbcore.agents.errors import AGENT_ERRORS, describe_error
from rtbcore.agents.loading import get_source_file, is_built_in, is_strategy, load_agent, load_class
from rtbcore.agents.parameters import get_parameter
from rtbcore.data.datasets.synthetic import add_user_features
from rtbcore.utils.display import Progress
from rtbcore.utils.files import expand_home

_BUILT_IN_AGENTS: list[type[Agent]] = [
    bidders.Const,
    bidders.Rand,
    bidders.Mcpc,
    bidders.Lin,
    bidders.Ortb1,
    bidders.Ortb2,
    bidders.Bslb,
    bidders.Pid,
    bidders.SsMdp,
    bidders.Rlb,
    bidders.Cmdp,
    bidders.Planner,
    bidders.Logged,
    learners.Dqn,
    learners.Drlb,
    learners.Sac,
]
AGENTS = {agent_class.name: agent_class for agent_class in _BUILT_IN_AGENTS}


class AgentSpec(NamedTuple):
    """An agent class and its parameters, before `--set` is applied."""

    agent_class: type[Agent]
    params: Mapping[str, Any] = {}


def find_agent(name: str) -> type[Agent]:
    """Return the agent class for `name`, which is a built-in name or FILE.py:NAME."""
    if ".py" in name:
        with redirect_stdout_to_stderr():
            return load_agent(name)
    if name.lower() not in AGENTS:
        raise InputError(f"unknown agent {name!r}: choose from {', '.join(AGENTS)}, or give FILE.py:NAME")
    return AGENTS[name.lower()]


def find_strategy(name: str) -> type | None:
    """Return the class for `name` (FILE.py:NAME) if it implements AuctionNet's interface, or else None."""
    if ".py" not in name:
        return None
    with redirect_stdout_to_stderr():
        loaded_class = load_class(name)
    return loaded_class if is_strategy(loaded_class) else None


def make_agent(name: str, settings: Sequence[str] = ()) -> Agent:
    """Create the agent `name` with `settings`, each of the form KEY=VALUE."""
    (agent,) = make_labeled_agents(_find_specs([name]), settings).values()
    return agent


def make_variants(names: Sequence[str], settings: Sequence[str]) -> dict[str, Agent]:
    """Create the agents `names`, once for each combination of the values that `settings` list, as in b0=20,40.

    Returns:
        The agents by label, such as "lin b0=20". A label shows only the settings that vary.
    """
    specs = _find_specs(names)
    fields = {name: _get_fields(spec) for name, spec in specs.items()}
    agents = {}
    for name, raw_values in assign_settings(settings, fields).items():
        choices = {key: _split_values(fields[name][key], text) for key, text in raw_values.items()}
        for values in itertools.product(*choices.values()):
            chosen = dict(zip(choices, values, strict=True))
            varied = [f"{key}={text}" for key, text in chosen.items() if len(choices[key]) > 1]
            label = " ".join([name, *varied])
            agents[label] = _instantiate(label, specs[name], chosen)
    return agents


def _split_values(field: dataclasses.Field[Any], text: str) -> list[str]:
    """Split `text` into values of `field`. Free text, such as a path, is one value even if it contains commas."""
    parameter = get_parameter(field)
    is_free_text = _get_value_type(field) is str and not (parameter and parameter.choices)
    return [text] if is_free_text else split_lists(text) or [text]


def _find_specs(names: Sequence[str]) -> dict[str, AgentSpec]:
    classes = dict.fromkeys(map(find_agent, names))
    specs = {agent_class.name: AgentSpec(agent_class) for agent_class in classes}
    if len(specs) < len(classes):
        raise InputError(f"two of the agents {', '.join(names)} have the same name; set `name` in one of their classes")
    return specs


def make_labeled_agents(specs: Mapping[str, AgentSpec], settings: Sequence[str]) -> dict[str, Agent]:
    """Create an agent for each label in `specs`. `settings` (see `assign_settings`) override a spec's parameters."""
    fields = {label: _get_fields(spec) for label, spec in specs.items()}
    assigned = assign_settings(settings, fields)
    return {label: _instantiate(label, spec, assigned[label]) for label, spec in specs.items()}


def _get_fields(spec: AgentSpec) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(spec.agent_class)}


def _instantiate(label: str, spec: AgentSpec, raw_values: Mapping[str, str]) -> Agent:
    """Instantiate `spec`, with the unparsed parameter values `raw_values`. `label` names the agent in errors."""
    fields = _get_fields(spec)
    params = {**spec.params, **{key: _parse_field(fields[key], text) for key, text in raw_values.items()}}
    try:
        with redirect_stdout_to_stderr():
            return spec.agent_class(**params)
    except InputError:
        raise
    except AGENT_ERRORS as error:  # for example, a user's class with a required parameter
        raise InputError(f"cannot create agent {label}: {describe_error(error)}") from error


def assign_settings(
    settings: Sequence[str], parameter_names: Mapping[str, Collection[str]]
) -> dict[str, dict[str, str]]:
    """Distribute `settings`: KEY=VALUE to each agent that has the parameter, and AGENT.KEY=VALUE to that agent.

    `parameter_names` lists each agent's parameters. Return each agent's unparsed values by parameter name.
    """
    assigned: dict[str, dict[str, str]] = {name: {} for name in parameter_names}
    for setting in settings:
        target, separator, text = (part.strip() for part in setting.partition("="))
        if not separator:
            raise InputError(f"--set {setting}: expected KEY=VALUE")
        agent_name, _, key = target.rpartition(".")
        recipients = [name for name in parameter_names if key in parameter_names[name] and agent_name in ("", name)]
        if not recipients:
            descriptions = [
                f"the parameters of {name} are {', '.join(keys) or 'none'}" for name, keys in parameter_names.items()
            ]
            raise InputError(f"--set {target}: {'; '.join(descriptions)}")
        for name in recipients:
            assigned[name][key] = text
    return assigned


def load_policy_agent(file: str, name: str | None, settings: Sequence[str]) -> Agent:
    """Load the policy in `file`. Raise InputError if `name` is another agent's, or if there are any `settings`."""
    agent = learners.from_policy(file)
    if name is not None and name.lower() != agent.name:
        raise InputError(f"{file} holds a policy of {agent.name}, not of {name}; omit --agent")
    if settings:
        raise InputError("--set cannot change a saved policy; give it to `rtb train`")
    return agent


def load_policy_agents(files: Sequence[str], settings: Sequence[str], used_labels: Collection[str]) -> dict[str, Agent]:
    """Load the policy `files`, labeled by file name, or by path if the name repeats or is in `used_labels`."""
    files = list(dict.fromkeys(files))
    names = [*used_labels, *(Path(file).name for file in files)]
    agents = {}
    for file in files:
        name = Path(file).name
        label = name if names.count(name) == 1 else f"policy {file}"
        agents[label] = load_policy_agent(file, None, settings)
    return agents


def needs_features(agents: Iterable[Agent], protocol: Protocol) -> bool:
    """Return whether any of `agents` may use features, which are slow to read, under `protocol`. A user's may."""
    return any(
        (protocol.rules.first_price and hasattr(agent, "shade"))
        or not is_built_in(agent)
        or getattr(agent, "lookalike", None)
        or getattr(agent, "cold_start", None)
        for agent in agents
    )


def list_agent_files(agents: Iterable[Agent]) -> list[Path]:
    """List the files that user-defined `agents` are known to read: their source, and paths in their parameters."""
    files: list[Path] = []
    for agent in agents:
        if not is_built_in(agent):
            candidates = [get_source_file(agent), *vars(agent).values()]
            paths = [expand_home(candidate) for candidate in candidates if isinstance(candidate, str | os.PathLike)]
            files += filter(os.path.isfile, paths)
    return files


def add_required_columns(campaign: Campaign, agents: Collection[Agent], progress: Progress) -> Campaign:
    """Return `campaign` with the columns that `agents` need and it lacks: synthetic features or lookalike scores."""
    if campaign.is_synthetic and any(getattr(agent, "cold_start", None) for agent in agents):
        campaign = add_user_features(campaign)
    if campaign.test.lookalike is None and any(getattr(agent, "lookalike", None) for agent in agents):
        return learners.with_lookalike(campaign, progress=progress)
    return campaign


def parse_value(key: str, text: str, value_type: type) -> Any:
    """Parse `text` from `--set key=text` as `value_type`: str, bool, int or float. Numbers may be 1/32 or 1e3."""
    if value_type is str:
        return text
    try:
        if value_type is bool:
            return click.BOOL(text)
        value = float(Fraction(text)) if "/" in text else float(text)
        if value_type is int and not value.is_integer():
            raise ValueError(text)
        return value_type(value)
    except (ValueError, ZeroDivisionError, OverflowError, click.BadParameter) as error:
        raise InputError(f"--set {key}: {text!r} is not a valid {value_type.__name__}") from error


def _parse_field(field: dataclasses.Field[Any], text: str) -> Any:
    parameter = get_parameter(field)
    if parameter and parameter.choices:
        text = text.lower()
    return parse_value(field.name, text, _get_value_type(field))


def _get_value_type(field: dataclasses.Field[Any]) -> type:
    """Return the type to parse `field` as: float for `float | None`, for example, and str for unsupported types."""
    if isinstance(field.type, str):  # under `from __future__ import annotations`
        alternatives: Sequence[Any] = field.type.replace(" ", "").split("|")
    else:
        alternatives = typing.get_args(field.type) or [field.type]
    for value_type in (bool, float, int):
        if value_type in alternatives or value_type.__name__ in alternatives:
            return value_type
    return str
