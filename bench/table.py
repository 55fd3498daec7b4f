"""The table that ends `pytest --benchmark-only`: a row for each claim and baseline."""

import re
from typing import NamedTuple

HEADER = ("claim", "ours", "baseline", "baseline time", "ratio", "guarantee", "goal")
RIGHT_ALIGNED = ("ours", "baseline time")


class Row(NamedTuple):
    """One measurement, and whether its guarantee is met. A limit has no baseline and no ratio."""

    claim: str
    ours: str
    guarantee: str
    met: bool
    baseline: str = ""
    baseline_time: str = ""
    ratio: str = ""
    goal: str = ""


def format_three_digits(number):
    if number >= 99.95:
        return f"{number:,.0f}"
    return f"{number:#.3g}"


def format_time(seconds):
    if seconds >= 1:
        return f"{format_three_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{format_three_digits(seconds * 1e3)} ms"
    return f"{format_three_digits(seconds * 1e6)} µs"


def format_memory(size):
    if size >= 1e9:
        return f"{format_three_digits(size / 1e9)} GB"
    return f"{format_three_digits(size / 1e6)} MB"


def make_ratio_row(claim, our_seconds, baseline, baseline_seconds):
    if baseline.at_most is None:
        sign, ratio = "≥", f"{format_three_digits(baseline_seconds / our_seconds)}× as fast"
    else:
        sign, ratio = "≤", f"{format_three_digits(our_seconds / baseline_seconds)}× as long"
    guarantee, goal = ("" if limit is None else f"{sign}{limit:g}×" for limit in (baseline.guarantee, baseline.goal))
    met = baseline.meets_limit(baseline.guarantee, our_seconds, baseline_seconds)
    if not baseline.meets_limit(baseline.goal, our_seconds, baseline_seconds):
        goal += " not reached"
    return Row(
        claim, format_time(our_seconds), guarantee, met, baseline.name, format_time(baseline_seconds), ratio, goal
    )


def make_limit_row(claim, measured, maximum, format_value):
    return Row(claim, format_value(measured), f"≤{format_value(maximum)}", measured <= maximum)


def make_cells(rows_by_topic):
    """Return each line's cells, with a heading per topic. A claim with several baselines is named once."""
    cells = [HEADER]
    for topic, rows in rows_by_topic.items():
        cells.append((topic.upper(),))
        previous_claim = None
        for row in rows:
            claim = ("", "") if row.claim == previous_claim else (f"  {row.claim}", row.ours)
            guarantee = row.guarantee if row.met else f"{row.guarantee} FAILED"
            cells.append((*claim, row.baseline, row.baseline_time, row.ratio, guarantee, row.goal))
            previous_claim = row.claim
    return cells


def update_page(path, rows_by_topic):
    """Replace the first table in the Markdown file `path` with `rows_by_topic`, without the column of goals."""
    header, *body = (line[: HEADER.index("goal")] for line in make_cells(rows_by_topic))
    lines = [header, ["--:" if title in RIGHT_ALIGNED else "---" for title in header], *body]
    table = "".join(f"| {' | '.join(cell.strip() for cell in line)} |\n" for line in lines)
    page, count = re.subn(r"(?m)(^\|.*\n)+", lambda _: table, path.read_text(encoding="utf-8"), count=1)
    if not count:
        raise ValueError(f"--update-page={path} has no table to replace. Pass docs/performance.md")
    path.write_text(page, encoding="utf-8")


def format_table(rows_by_topic):
    """Return the lines of the table of `rows_by_topic`, aligned for a terminal."""
    cells = make_cells(rows_by_topic)
    widths = [max(len(line[column]) for line in cells if column < len(line)) for column in range(len(HEADER))]
    aligners = [str.rjust if title in RIGHT_ALIGNED else str.ljust for title in HEADER]
    return [
        "  ".join(align(cell, width) for cell, align, width in zip(line, aligners, widths, strict=False)).rstrip()
        for line in cells
    ]
