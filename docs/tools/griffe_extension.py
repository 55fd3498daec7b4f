"""A Griffe extension that gives mkdocstrings what the source documents outside of Google-style docstrings."""

import contextlib
import dataclasses
import inspect
import re
import textwrap
from typing import Any

import griffe

import bidders
from learners import Dqn, Drlb, Sac
from rtbcore import Agent, EpisodeAgent
from rtbcore.agents.parameters import get_parameter

AGENT_CLASSES = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (EpisodeAgent, Dqn, Drlb, Sac, *(getattr(bidders, name) for name in bidders.__all__))
}
EXAMPLE_SECTION = re.compile(r"^Example:\n((?:(?: .*)?(?:\n|$))+)", re.MULTILINE)


class SourceDocs(griffe.Extension):
    """Documents fields by their comments and agents by their `param` declarations, and formats examples as code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Wrap the `Example:` section of the docstring of `obj` in a code fence."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE_SECTION.sub(
                lambda match: f"```python\n{textwrap.dedent(match[1]).strip()}\n```\n\n", obj.docstring.value
            )

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        """Use the trailing comment of `attr`, or else a comment on the preceding line, as its docstring."""
        lines = attr.lines_collection[attr.filepath]
        comment = lines[attr.endlineno - 1].partition("  # ")[2]
        if not comment and (previous_line := lines[attr.lineno - 2].strip()).startswith("# "):
            comment = previous_line[2:]
        if comment and not attr.docstring:
            attr.docstring = griffe.Docstring(comment, parent=attr)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Append the table of parameters to the docstring of `cls`, if it is an agent."""
        if cls.path in AGENT_CLASSES and (rows := format_parameter_rows(AGENT_CLASSES[cls.path])):
            cls.docstring.value += "\n".join(["\n\n| parameter | default | meaning |", "| --- | --- | --- |", *rows])

    def on_module(self, *, mod: griffe.Module, **_: Any) -> None:
        """Keep only the first paragraph of the docstring of `mod`. The others describe internal modules."""
        if mod.docstring:
            mod.docstring.value = mod.docstring.value.split("\n\n")[0]

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Replace the names of constants in the defaults of `func` by their values."""
        for parameter in func.parameters:
            if isinstance(parameter.default, griffe.Expr):
                parameter.default = "".join(format_token(token, func) for token in parameter.default.iterate(flat=True))

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Remove the generated `__init__` of a dataclass `cls`, since its signature lists internal fields too."""
        if "__init__" in cls.members and not cls["__init__"].lineno:
            del cls["__init__"]

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """Resolve `compete` in `pkg` to the function, as Python does. Griffe prefers the submodule of that name."""
        if pkg.name == "rtbcore":
            package = pkg["competition"]
            package.members["compete"] = griffe.Alias("compete", package["compete.compete"], parent=package)


def format_token(token: str | griffe.Expr, function: griffe.Function) -> str:
    """Return the source of `token` in `function`, or its value if it names a literal constant."""
    if isinstance(token, griffe.ExprName) and token.name.isupper():
        with contextlib.suppress(KeyError):
            value = function.modules_collection[token.canonical_path].value
            if isinstance(value, griffe.ExprName):
                return format_token(value, function)
            if isinstance(value, str | griffe.ExprUnaryOp):
                return str(value)
    return str(token)


def format_parameter_rows(agent_class: type[Agent]) -> list[str]:
    """Return a table row for each `--set` parameter of `agent_class`. Those of `EpisodeAgent` are listed only there."""
    inherited = {} if agent_class is EpisodeAgent else inspect.get_annotations(EpisodeAgent)
    rows = []
    for field in dataclasses.fields(agent_class):
        parameter = get_parameter(field)
        if parameter is None or field.name in inherited:
            continue
        value = getattr(agent_class(), field.name)
        default = f"`{value!r}`" if value is not None else "not set" if parameter.optional else "fitted"
        choices = f" ({', '.join(f'`{choice}`' for choice in parameter.choices)})" if parameter.choices else ""
        rows.append(f"| `{field.name}` | {default} | {parameter.help}{choices} |")
    return rows
