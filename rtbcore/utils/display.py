"""Presentation helpers for the REPL, notebooks and figures, and the progress callback."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from html import escape
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Progress = Callable[[str, int, int], None]  # (description, completed amount, total amount)

LOG_EXHAUSTED_LABEL = "log exhausted"  # labels a budget that exceeds the cost of all auctions in the log
SIGNIFICANT_DIGITS = 4


def ignore_progress(description: str, completed: int, total: int) -> None:
    """Discard a progress report. This is the default `Progress`."""


def format_sources(source_by_name: Mapping[str, str]) -> str:
    """Format `source_by_name` as "3358 (SIMULATED data) and may.csv", for the title of a table or figure.

    The source "real" only means that the rows were read from a file, whose origin is unknown, so it gets no label.
    """
    simulated = ", ".join(name for name, source in source_by_name.items() if source == "simulated")
    others = ", ".join(name for name, source in source_by_name.items() if source != "simulated")
    return " and ".join(filter(None, (simulated and f"{simulated} (SIMULATED data)", others)))


def inherit_keyword_signature(
    target: Callable[..., Any], without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Return a decorator that replaces `**options` in a signature with the keywords of `target`, except `without`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own_parameters, _options = signature.parameters.values()
        forwarded_parameters = [
            parameter
            for name, parameter in inspect.signature(target).parameters.items()
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            and name not in (*signature.parameters, *without)
        ]
        vars(function)["__signature__"] = signature.replace(parameters=own_parameters + forwarded_parameters)
        return function

    return decorate


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character as an escape sequence."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def render_html_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Render `title`, `headings` and `rows` as an escaped HTML table. Its CSS class stops MathJax from parsing `$`."""

    def render_row(cells: Iterable[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(_format_cell(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(render_row(cells, "td") for cells in rows)
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{escape(escape_control_characters(title))}</caption>'
        f"<thead>{render_row(headings, 'th')}</thead><tbody>{body}</tbody></table>"
    )


def _format_cell(value: Any) -> str:
    if value is None:
        return "–"
    if isinstance(value, str):
        return escape_control_characters(value)
    omits_decimals = isinstance(value, int) or abs(value) >= 10**SIGNIFICANT_DIGITS
    return f"{value:,.0f}" if omits_decimals else f"{value:,.{SIGNIFICANT_DIGITS}g}"
