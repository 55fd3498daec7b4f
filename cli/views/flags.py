"""Rewriting of the Python arguments in library messages as command-line flags."""

import re

ARGUMENT_PATTERN = re.compile(r"`([a-z_]+)=([^`]*)`")
COLUMN_PATTERN = re.compile(r'\{"(\w+)": (.*)\}')
# The arguments whose flag is not their name with dashes for underscores.
IRREGULAR_FLAGS = {"columns": "--column", "mirror": "--from", "money": "--budget-money"}


def rewrite_as_flags(message: str) -> str:
    """Rewrite the arguments in `message`: `force=True` as --force, `columns={"price": X}` as --column price=X."""
    return ARGUMENT_PATTERN.sub(_format_flag, message)


def _format_flag(argument: re.Match[str]) -> str:
    name, value = argument.groups()
    if (name, value) == ("name", "CAMPAIGN"):  # of `load_campaign`; the `name=` of an import is --name
        return "--campaign NAME"
    flag = IRREGULAR_FLAGS.get(name, "--" + name.replace("_", "-"))
    if column := COLUMN_PATTERN.fullmatch(value):
        value = "=".join(column.groups())
    value = value.strip("[]").replace('"', "")  # a list corresponds to a repeatable flag
    return flag if value in ("", "True") else f"{flag} {value}"
