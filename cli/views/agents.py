"""The output of `rtb agents`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from cli.views.text import escape_control_characters, print_lines
from rtbcore import Agent, EpisodeAgent
from rtbcore.agents.parameters import Parameter, get_parameter

# Column widths that fit the built-in agents.
NAME_WIDTH = 8
PARAMETER_INDENT = " " * 11
PARAMETER_WIDTH = 22


def describe_agent(agent: Agent) -> dict[str, Any]:
    """Return the `rtb agents --json` entry of `agent`, without the options that all agents share."""
    params = {}
    for field in dataclasses.fields(agent):
        parameter = get_parameter(field) or Parameter()
        if not parameter.optional:
            default = getattr(agent, field.name)
            params[field.name] = {"default": default, "help": parameter.help, "choices": parameter.choices}
    docstring = (type(agent).__doc__ or "").strip()
    first_line, _, _ = docstring.partition("\n")
    return {"name": agent.name, "about": first_line, "params": params}


def print_agents(descriptions: Sequence[dict[str, Any]]) -> None:
    """Print `descriptions` from `describe_agent`, followed by the shared options."""
    for agent in descriptions:
        name = click.style(escape_control_characters(agent["name"].ljust(NAME_WIDTH)), bold=True)
        click.echo(f"{name} {escape_control_characters(agent['about'])}")
        for key, parameter in agent["params"].items():
            default = "fitted" if parameter["default"] is None else str(parameter["default"]).lower()
            _print_parameter(f"{key}={default}", parameter["help"], parameter["choices"])

    print_lines("", "All agents that set λ also take:")
    for field in dataclasses.fields(EpisodeAgent):
        option = get_parameter(field) or Parameter()
        _print_parameter(field.name, option.help, option.choices)
    print_lines("", "Under first price, planner and the learners also take:")
    _print_parameter("shade", "false disables bid shading", ())
    print_lines("", "Set a parameter with --set KEY=VALUE. `fitted` ones come from the training log.")


def _print_parameter(setting: str, help_text: str, choices: Sequence[str]) -> None:
    line = f"{PARAMETER_INDENT}{setting.ljust(PARAMETER_WIDTH)} {help_text}"
    if choices:
        line += f" ({', '.join(choices)})"
    print_lines(line.rstrip())
