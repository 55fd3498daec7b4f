"""Terminal output: results go to standard output, and notes and progress to standard error."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from textwrap import fill
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from cli.compiling import call_on_first_compile
from cli.process import redirect_stdout_to_stderr
from cli.views.flags import rewrite_as_flags

if TYPE_CHECKING:
    from rtbcore import Campaign
    from rtbcore.utils.display import Progress

UNKNOWN = "–"
MAX_DECIMALS = 12  # anything smaller is rounding error
PIPE_WIDTH = 1000  # wide enough that tables in a file or pipe never wrap
COLUMN_GAP = 2  # characters between the columns of a table
PROGRESS_DELAY_SECONDS = 1  # shorter tasks show no progress
PROGRESS_INTERVAL_SECONDS = 5  # between progress lines when standard error is not a terminal
NO_CLICKS_NOTE = "Clicks, and all metrics derived from them, are unknown for a log with no click column."
SCORE_LEGEND = (
    "The score is conversions × min(1, (target / cost per conversion)²), summed over the periods. Conversions count as "
    "clicks. The expected score uses expected clicks instead, so rank agents by it; the optimum is its maximum."
)


class Table(NamedTuple):
    """A table of formatted cells, for a terminal or a report."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1  # the leading, left-aligned columns; the others hold numbers


def escape_control_characters(text: str) -> str:
    """Return `text` with its control characters escaped, so that a terminal does not interpret them.

    Duplicates the function in `rtbcore.utils.display`, whose import would make `rtb --help` load Numba.
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_note(text: str) -> None:
    """Print `text` to standard error, with Python arguments rewritten as flags."""
    click.echo(escape_control_characters(rewrite_as_flags(text)), err=True)


def print_lines(*lines: str) -> None:
    """Print `lines` to standard output."""
    for line in lines:
        click.echo(escape_control_characters(line))


def print_json(document: Any) -> None:
    """Print `document` as JSON to standard output."""
    from rtbcore.utils.files import normalize_json

    click.echo(json.dumps(normalize_json(document), indent=2))


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> None:
    """Print a table with the first `text_column_count` columns left-aligned and the others right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    rows = [[*map(escape_control_characters, row)] for row in rows]
    headers = [*map(escape_control_characters, headers)]
    widths = [max((len(row[index]) for row in rows if index < len(row)), default=1) for index in range(len(headers))]
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    if sum(map(max, widths, map(len, headers))) + COLUMN_GAP * (len(headers) - 1) > console.width:
        table.padding = 0  # narrow the gaps and wrap the headers first, since Rich would split words and numbers
        headers = [fill(text, width or 1, break_long_words=False) for text, width in zip(headers, widths, strict=True)]
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_column_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(escape_control_characters(title), style="bold", soft_wrap=True)
    console.print(table)


def print_tables(tables: Iterable[Table]) -> None:
    """Print `tables` with an empty line after each."""
    for table in tables:
        print_table(*table)
        click.echo()


def describe_campaigns(*campaigns: Campaign) -> str:
    """Return the names of `campaigns` for the title of a table or figure, as in "3358 (SIMULATED data)"."""
    return describe_sources({campaign.name: campaign.source for campaign in campaigns})


def describe_sources(source_by_name: Mapping[str, str]) -> str:
    """Return the same as `describe_campaigns`, from each campaign's source in `source_by_name`."""
    from rtbcore.utils.display import format_sources  # lazy: `rtb --help` must not load rtbcore

    return format_sources(source_by_name)


def get_value_label(is_money: bool) -> str:
    """Return the label of the `value` metric. `is_money` is true for a log with a value column."""
    return "expected revenue" if is_money else "expected clicks"


def format_number(value: float | None, digits: int = 3) -> str:
    """Format `value` with at least `digits` significant digits and no exponent."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    digits_before_point = math.floor(math.log10(abs(value))) + 1
    decimals = min(max(digits - digits_before_point, 0), MAX_DECIMALS)
    return f"{value:,.{decimals}f}"


def format_percent(share: float | None, decimals: int = 1) -> str:
    """Format the fraction `share` as a percentage with `decimals` places: 0.123 gives "12.3%"."""
    if share is None or not math.isfinite(share):
        return UNKNOWN
    return f"{share:.{decimals}%}"


def format_estimate(
    formatter: Callable[[Any], str], value: float | None, interval: Sequence[Any] | None, separator: str = "–"
) -> str:
    """Format `value` with `formatter`, and append `interval` in brackets, with `separator` between its bounds.

    An upper bound of None is infinite. The interval is omitted if it is None or its formatted bounds are equal.
    """
    if value is None or not interval:
        return formatter(value)
    low, high = interval
    if formatter(low) == formatter(high):
        return formatter(value)
    upper_bound = "∞" if high is None else formatter(high)
    return f"{formatter(value)} ({formatter(low)}{separator}{upper_bound})"


def _print_compile_note() -> None:
    print_note("Compiling, which takes some seconds. Later runs reuse the code.")


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a `Progress` callback that draws a bar per task, or prints periodic lines if there is no terminal.

    Anything printed inside the block goes to standard error, so print results after it.
    """
    from rich import progress as rich
    from rich.console import Console

    console = Console(stderr=True)
    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task_ids: dict[str, rich.TaskID] = {}
    next_report_time = time.monotonic() + PROGRESS_DELAY_SECONDS

    def report_progress(description: str, done: int, total: int) -> None:
        nonlocal next_report_time
        if time.monotonic() < next_report_time:
            return
        if console.is_terminal:
            bars.start()
            if description not in task_ids:
                task_ids[description] = bars.add_task(escape_control_characters(description), total=total)
            bars.update(task_ids[description], completed=done, total=total, visible=done < total)
        else:
            next_report_time = time.monotonic() + PROGRESS_INTERVAL_SECONDS
            print_note(f"{description}: {done / max(total, 1):.0%}")

    try:
        with call_on_first_compile(_print_compile_note), redirect_stdout_to_stderr():
            yield report_progress
    finally:
        if task_ids:
            bars.stop()
