"""The figures of replays and studies."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from rtbcore.backtest.result import Result, compute_daily_totals, format_date_range
from rtbcore.figures.common import (
    create_panels,
    escape_text,
    get_line_style,
    label_empty_click_panel,
    plot_learning_curves,
)
from rtbcore.model.money import to_money
from rtbcore.studies.records import Record, RunDetail
from rtbcore.studies.summary import Summary, describe_scope, format_agent_label, sort_budget_labels
from rtbcore.utils.display import LOG_EXHAUSTED_LABEL

# In inches.
PANEL_WIDTH = 5.2  # two panels fill the width of a report
AGENT_HEIGHT = 0.27  # per agent name on an axis
MIN_SUMMARY_HEIGHT = 3.2
EPISODES_HEIGHT = 2.7

HOURS_PER_DAY = 24
HOUR_TICKS = range(0, HOURS_PER_DAY + 1, 4)
DATE_FORMATS = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%S.%f"]  # for ticks that differ by years, months, days, ...
MAX_DATE_TICKS = 4  # as many as fit under a panel
Y_MARGIN_FACTOR = 1.05  # so that a horizontal line does not coincide with the panel's edge

REFERENCE_LINE: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1.2}
LEGEND_STYLE: dict[str, Any] = {"loc": "outside right center", "frameon": False, "fontsize": "small"}


def plot_summary(summary: Summary, title: str) -> Figure:
    """Plot each agent's share of the optimum in `summary`, and its clicks (by budget, if there are several)."""
    height = max(MIN_SUMMARY_HEIGHT, AGENT_HEIGHT * len(summary))
    figure, (share_axes, clicks_axes) = create_panels(title, 2, width=PANEL_WIDTH, height=height)
    _draw_intervals(share_axes, summary, "share_of_optimum", factor=100)
    share_axes.set_xlabel(f"% of the optimum, with its interval {describe_scope(summary)}")

    budgets = sort_budget_labels(summary)
    is_bid_log = (
        "value_range" in summary[0]
    )  # It has the clicks of its logged wins only, which favours the logged bids.
    if len(budgets) == 1:
        if not is_bid_log:
            _draw_intervals(clicks_axes, summary, "clicks")
        clicks_axes.set_xlabel("clicks per campaign, with their 95% interval on these logs")
        label_empty_click_panel(clicks_axes)
        return figure
    metric = "value" if is_bid_log or summary[0]["clicks"] is None else "clicks"
    for row in summary:
        totals = [row["by_budget"].get(budget, {}).get(metric, math.nan) for budget in budgets]
        clicks_axes.plot(
            totals,
            marker=".",
            label=escape_text(format_agent_label(row)),
            **get_line_style(row["agent"], _get_summary_agents(summary)),
        )
    censored_budgets = {budget for row in summary for budget, means in row["by_budget"].items() if means["log_ran_out"]}
    ticks = [f"{budget}\n{LOG_EXHAUSTED_LABEL}" if budget in censored_budgets else budget for budget in budgets]
    clicks_axes.set_xticks(range(len(budgets)), ticks)
    clicks_axes.set(xlabel="budget", ylabel=f"{metric} per campaign")
    figure.legend(**LEGEND_STYLE)
    return figure


def _draw_intervals(axes: Axes, summary: Summary, metric: str, factor: float = 1) -> None:
    """Plot each agent's `metric` times `factor` with its interval, the best agent at the top."""
    for rank, row in enumerate(summary):
        colour = get_line_style(row["agent"], _get_summary_agents(summary))["color"]
        mean = math.nan if row[metric] is None else row[metric]
        low, high = row[f"{metric}_interval"] or (mean, mean)
        axes.plot(factor * mean, rank, "o", color=colour)
        axes.plot([factor * low, factor * high], [rank, rank], color=colour)
    axes.set_yticks(range(len(summary)), [escape_text(format_agent_label(row)) for row in summary])
    axes.set_ylim(len(summary) - 0.5, -0.5)


class _PlainLogFormatter(LogFormatter):
    """Labels the same ticks as the default of a log scale, without its mathtext, which is slow to draw."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def plot_episodes(records: Sequence[Record], title: str) -> Figure:
    """Plot spend, λ, clicks and value by episode, for `records` of the same campaign and budget.

    With several flights, each episode is summed over the flights. Daily flights are plotted by time of day, and a
    single flight by date if its log has times. A bid log's clicks are not comparable, and are left out.
    """
    first = records[0]  # for the fields that all runs share
    shows_clicks = not _has_censored_clicks(first["detail"])
    figure, all_axes = create_panels(title, 3 + shows_clicks, columns=2, width=PANEL_WIDTH, height=EPISODES_HEIGHT)
    spend_axes, value_axes, lam_axes = all_axes[:3]
    auctions = first["detail"]["auctions"]
    episodes = _set_time_axis(all_axes, first)

    for record in records:
        agent = record["result"]["agent"]
        detail = record["detail"]
        line_style = get_line_style(agent, _get_record_agents(records))
        spend_axes.plot(episodes, to_money(np.cumsum(detail["cost"])), label=escape_text(agent), **line_style)
        lam_axes.plot(episodes, np.array(detail["lam"], float), **line_style)
        if shows_clicks:
            all_axes[-1].plot(episodes, _accumulate_clicks(detail), **line_style)
        value_axes.plot(episodes, np.cumsum(detail["value"]), **line_style)

    elapsed_fraction = np.cumsum(auctions) / first["result"]["auctions"]
    uniform_spend = to_money(elapsed_fraction * first["result"]["budget"])
    spend_axes.plot(episodes, uniform_spend, label="uniform pacing; optimum", **REFERENCE_LINE)
    value_axes.axhline(first["result"]["optimum"], **REFERENCE_LINE)

    ylabels = (
        "cumulative spend",
        f"cumulative {_get_value_label(first['result'])}",
        "λ (a higher one bids less)",
        "cumulative clicks",
    )
    for axes, ylabel in zip(all_axes, ylabels, strict=False):
        axes.set_ylabel(ylabel)
    if shows_clicks:
        label_empty_click_panel(all_axes[-1])
    lams = np.array([record["detail"]["lam"] for record in records], float)
    if (lams > 0).any():  # A per-auction agent has no λ.
        lam_axes.set_yscale("log")
        lam_axes.yaxis.set(major_formatter=_PlainLogFormatter(), minor_formatter=_PlainLogFormatter())
    figure.legend(**LEGEND_STYLE)
    return figure


def _set_time_axis(all_axes: Sequence[Axes], record: Record) -> np.ndarray:
    """Label the x axis of `all_axes` for the episodes of `record`, and return the position of each episode's end."""
    detail = record["detail"]
    positions: np.ndarray = np.arange(1, len(detail["auctions"]) + 1)
    flight_count = detail.get("flights", 1)
    label = "episode" if flight_count == 1 else f"episode, over {flight_count:,} flights"
    if dates := detail.get("dates"):
        positions = positions * HOURS_PER_DAY / len(positions)
        label = f"time of day ({record['result']['timezone']}),\nover {format_date_range(*dates)}"
        for axes in all_axes:
            axes.set_xticks(HOUR_TICKS, [f"{hour:02}:00" for hour in HOUR_TICKS])
    elif end_times := detail.get("end_times"):
        positions = np.array(end_times, "datetime64[ms]")
        label = "time"
        for axes in all_axes:
            locator = AutoDateLocator(minticks=3, maxticks=6)
            formatter = ConciseDateFormatter(locator, formats=DATE_FORMATS)
            axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    for axes in all_axes:
        axes.set_xlabel(label)
    return positions


def _has_censored_clicks(detail: RunDetail) -> bool:
    """Return whether `detail` is of a bid log, which has the clicks of the logged wins only."""
    return "known_spend" in detail


def _get_value_label(metrics: Collection[str]) -> str:
    """Return the name of the value of a result that has the keys `metrics`."""
    return "expected revenue" if "expected_roas" in metrics else "expected clicks"


def plot_campaigns(records: Sequence[Record], title: str) -> Figure:
    """Plot cumulative clicks and value by episode for each campaign, averaged over seeds. `records` share a budget."""
    details: dict[str, dict[str, list[RunDetail]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        details[record["result"]["campaign"]][record["result"]["agent"]].append(record["detail"])
    figure, all_axes = create_panels(title, 2 * len(details), columns=2, width=PANEL_WIDTH, height=EPISODES_HEIGHT)

    agents = _get_record_agents(records)
    lines = {}
    for row, (campaign, by_agent) in enumerate(details.items()):
        clicks_axes, value_axes = all_axes[2 * row : 2 * row + 2]
        for agent, runs in by_agent.items():
            clicks = np.mean([_accumulate_clicks(run) for run in runs], axis=0)
            value = np.mean([run["value"] for run in runs], axis=0).cumsum()
            episodes = np.arange(1, len(clicks) + 1)
            (lines[escape_text(agent)],) = clicks_axes.plot(episodes, clicks, **get_line_style(agent, agents))
            value_axes.plot(episodes, value, **get_line_style(agent, agents))
        clicks_axes.set(title=escape_text(campaign), xlabel="episode", ylabel="cumulative clicks")
        label_empty_click_panel(clicks_axes)
        value_axes.set(title=escape_text(campaign), xlabel="episode", ylabel="cumulative value (the reward)")
    figure.legend(list(lines.values()), list(lines), **LEGEND_STYLE)
    return figure


def plot_days(results: Mapping[str, Result], title: str) -> Figure:
    """Plot spend and value by date, for `results` of the same campaign and budget under the daily protocol."""
    figure, (spend_axes, value_axes) = create_panels(title, 2, width=PANEL_WIDTH, height=EPISODES_HEIGHT)
    first = next(iter(results.values()))
    dates = np.array(first.dates, "datetime64[D]")
    for name, result in results.items():
        days = compute_daily_totals(result)
        line_style = {"marker": ".", **get_line_style(name, results)}
        spend_axes.plot(dates, days.spend, label=escape_text(name), **line_style)
        value_axes.plot(dates, days.value, **line_style)

    tick_dates = dates[:: math.ceil(len(dates) / MAX_DATE_TICKS)]
    for axes, ylabel in ((spend_axes, "spend"), (value_axes, _get_value_label(first.keys()))):
        axes.set_xticks(tick_dates, tick_dates.astype(str))
        axes.set(xlabel=f"date ({first.protocol.timezone})", ylabel=ylabel)
        axes.set_ylim(0, axes.get_ylim()[1] * Y_MARGIN_FACTOR)
    figure.legend(**LEGEND_STYLE)
    return figure


def plot_mean_learning_curves(records: Sequence[Record], title: str) -> Figure | None:
    """Plot each learner's curve in `records`, averaged over campaigns and seeds. Return None if there is none."""
    curves_by_agent = defaultdict(list)
    for record in records:
        if record["detail"].get("curve_share_of") == "optimum":
            curves_by_agent[record["result"]["agent"]].append(record["detail"]["curve"])
    if not curves_by_agent:
        return None
    means = {agent: np.mean(curves, axis=0).tolist() for agent, curves in curves_by_agent.items()}
    return plot_learning_curves(means, title, _get_record_agents(records))


def _accumulate_clicks(detail: RunDetail) -> np.ndarray:
    """Return the clicks up to the end of each episode; NaN if they are unknown or censored."""
    clicks = None if _has_censored_clicks(detail) else detail["clicks"]
    return np.cumsum(clicks or [math.nan] * len(detail["auctions"]))


def _get_summary_agents(summary: Summary) -> set[str]:
    return {row["agent"] for row in summary}


def _get_record_agents(records: Sequence[Record]) -> set[str]:
    return {record["result"]["agent"] for record in records}
