"""The tables, figures and reports of `rtb reproduce`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cli.experiments import CAI, THOMPSON_AGENTS, THOMPSON_BASELINES, PaperTable, Row
from cli.views import report
from cli.views.study import print_summary, render_sections
from cli.views.text import Table, describe_sources, format_estimate, format_number, format_percent, print_tables
from rtbcore.protocols.budget import DEFAULT_SHARE
from rtbcore.studies import Study
from rtbcore.studies.summary import Summary, split_interval_bounds

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

METRIC_HEADERS = {"ecpc": "eCPC", "share_of_budget": "budget spent", "share_of_optimum": "share of the optimum"}
THOMPSON_NOTE = "A Thompson agent wins if its regret is below each rival's beyond the paired 95% interval."


def print_comparison(tables: list[Table], study: Study, summary: Summary) -> None:
    """Print the paper's `tables`, followed by the `summary` of `study` as `rtb compare` prints it."""
    print_tables(tables)
    if summary:
        print_summary(study, summary)


def render_bidding_page(name: str, tables: list[Table], notes: Sequence[str], study: Study) -> str:
    """Render the report of the experiment `name`: `tables`, `notes` and figures, then the sections of `study`."""
    from rtbcore import figures

    figure = report.render_figure(figures.campaigns(study), "campaigns")
    parts = [*map(report.render_table, tables), report.render_paragraphs(*notes), figure]
    return report.render_page(f"Published comparison: {name}", study.title, parts + render_sections(study))


def build_bidding_table(table: PaperTable, rows: Sequence[Row]) -> Table:
    """Format the `rows` of `table`. Each metric is followed by its published value, if any row has one."""
    headers = {}  # by the rows' keys
    for metric in table.metrics:
        headers[metric] = METRIC_HEADERS.get(metric, metric)
        if any(f"published_{metric}" in row for row in rows):
            headers[f"published_{metric}"] = "published"

    def format_cell(row: Row, key: str) -> str:
        formatter = format_percent if "share_of" in key else format_number
        return format_estimate(formatter, row.get(key), row.get(f"{key}_interval"))

    name = table.name if table is CAI else f"Table {table.name}"
    data_name = describe_sources({row["campaign"]: row["source"] for row in rows})
    return Table(
        title=f"{name}, share {DEFAULT_SHARE}, on {data_name}",
        headers=["campaign", "agent", *headers.values()],
        rows=[[row["campaign"], row["agent"], *(format_cell(row, key) for key in headers)] for row in rows],
        text_column_count=2,
    )


def build_thompson_table(rows: Sequence[Row], run_count: int) -> Table:
    """Format the regrets and verdicts in `rows`, which are means over `run_count` runs."""
    agents = THOMPSON_AGENTS + THOMPSON_BASELINES
    cells = []
    for row in rows:
        regrets = [
            format_estimate("{:,.0f}".format, row[agent]["regret"], row[agent]["regret_interval"]) for agent in agents
        ]
        verdicts = " / ".join(row[agent]["verdict"] for agent in THOMPSON_AGENTS)
        cells.append([row["scenario"], f"{row['impressions']:,}", *regrets, verdicts])
    title = f"Mean regret over {run_count} runs with its 95% interval (SIMULATED data)"
    return Table(title, ["scenario", "impressions", *agents, "Thompson verdicts"], cells)


def build_thompson_frame(rows: Sequence[Row]) -> pd.DataFrame:
    """Flatten `rows` to one row per scenario, horizon and agent."""
    import pandas as pd

    return pd.DataFrame(
        {key: row[key] for key in ("scenario", "source", "impressions")}
        | {"agent": agent}
        | split_interval_bounds(row[agent])
        for row in rows
        for agent in THOMPSON_AGENTS + THOMPSON_BASELINES
    )


def plot_thompson_regret(rows: Sequence[Row], title: str) -> Figure:
    """Plot regret against the horizon for each scenario in `rows`, as in Haider's thesis."""
    from rtbcore.figures.common import create_panels
    from rtbcore.figures.runs import LEGEND_STYLE, PANEL_WIDTH

    scenarios = list(build_thompson_frame(rows).groupby("scenario", sort=False))
    figure, all_axes = create_panels(title, len(scenarios), columns=2, width=PANEL_WIDTH)
    for axes, (scenario, frame) in zip(all_axes, scenarios, strict=True):
        for agent, group in frame.groupby("agent", sort=False):
            (line,) = axes.plot(group["impressions"], group["regret"], marker=".", label=agent)
            axes.vlines(group["impressions"], group["regret_low"], group["regret_high"], color=line.get_color())
        axes.set(title=scenario, xscale="log", yscale="log", xlabel="impressions", ylabel="regret")
    figure.legend(*all_axes[0].get_legend_handles_labels(), **LEGEND_STYLE)
    return figure


def render_thompson_page(rows: Sequence[Row], table: Table) -> str:
    """Render the report of `rows`: `table`, the figure and a CSV download."""
    parts = [
        report.render_table(table),
        report.render_paragraphs(THOMPSON_NOTE),
        report.render_figure(plot_thompson_regret(rows, table.title), "regret"),
        report.render_download(build_thompson_frame(rows), "regrets"),
    ]
    return report.render_page("Published comparison: thompson", table.title, parts)
