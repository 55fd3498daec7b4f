"""The tables, verdicts and report of a study."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from cli.views import report
from cli.views.budgets import (
    BOUNDS_LABEL,
    BudgetMetrics,
    build_table,
    describe_budget_columns,
    describe_budget_limits,
    format_bounds,
    format_cells,
)
from cli.views.text import (
    NO_CLICKS_NOTE,
    SCORE_LEGEND,
    UNKNOWN,
    Table,
    format_estimate,
    format_number,
    format_percent,
    get_value_label,
    print_lines,
    print_note,
    print_tables,
)
from rtbcore.backtest.metrics import MIN_REPORTED_OVERRUN
from rtbcore.intervals import MIN_SIGN_FLIP_COUNT
from rtbcore.protocols.protocol import describe_cap
from rtbcore.studies import Study
from rtbcore.studies.records import is_logged_baseline
from rtbcore.studies.summary import (
    SCOPE_LABELS,
    SCORE_KEYS,
    Summary,
    SummaryRow,
    describe_scope,
    format_agent_label,
    format_summary_title,
    sort_budget_labels,
)

MAX_FIGURES = 12  # campaigns whose episodes are plotted: iPinYou's nine fit, and the report stays small
MONEY_HEADERS = {"value": "expected revenue", "expected_roas": "expected ROAS", "revenue": "revenue", "roas": "ROAS"}
ONE_LOG_LEGEND = (
    "Metrics are means per run. Brackets show 95% intervals, over the seeds and the sampling error of the clicks. "
    "They and the verdicts apply to this log only; compare on several campaigns to see what generalizes."
)
FEW_CAMPAIGNS_LEGEND = (
    "Metrics are means per run. {count} campaigns are too few for a 95% interval across campaigns, which needs "
    f"{MIN_SIGN_FLIP_COUNT}. So brackets on shares and differences span the campaigns' results and the seeds' sampling "
    "error, and a verdict means that these logs all agree."
)
CAMPAIGNS_LEGEND = (
    "Metrics are means per run. Brackets show 95% intervals: across the {count} campaigns for shares and "
    "differences, and on these logs for each agent's clicks and eCPC. Runs are won and lost by {merit}."
)


def _format_legend(summary: Summary) -> str:
    """Return the note on what the intervals of `summary` cover."""
    count = len(summary[0]["by_campaign"])
    template = CAMPAIGNS_LEGEND if count >= MIN_SIGN_FLIP_COUNT else FEW_CAMPAIGNS_LEGEND
    text = template.format(count=count, merit=_get_ranking_label(summary[0])) if count > 1 else ONE_LOG_LEGEND
    if summary[0]["clicks"] is None:
        text += f" {NO_CLICKS_NOTE}"
    return f"{text} {SCORE_LEGEND}" if "score" in summary[0] else text


def _get_ranking_label(row: SummaryRow) -> str:
    """Return the label of the metric by which the agent of `row` is ranked."""
    if "score" in row:
        return "expected score"
    if "expected_roas" not in row and any("expected_roas" in metrics for metrics in row["by_budget"].values()):
        return "expected clicks or revenue"  # only some campaigns have a value column
    return get_value_label("expected_roas" in row)


def print_summary(study: Study, summary: Summary) -> None:
    """Print the `summary` of `study`, with the main table last so that it stays visible in a terminal."""
    print_tables([*_build_detail_tables(summary), *_build_budget_tables(summary)])
    if column_notes := describe_budget_columns(_list_budget_metrics(summary)):
        print_lines(*column_notes, "")
    print_tables([_build_main_table(study, summary)])
    print_lines(*format_verdicts(summary), *_format_notes(study, summary))


def _format_notes(study: Study, summary: Summary) -> list[str]:
    """Return up to three notes on the main table: on its intervals, on logged, and on the limits of the logs."""
    return [
        note for note in (_format_legend(summary), _describe_logged(study, summary), _describe_limits(summary)) if note
    ]


def _build_main_table(study: Study, summary: Summary) -> Table:
    """Build the table of each agent's means and intervals."""
    format_share = partial(format_percent, decimals=2)
    rows = [
        [
            format_agent_label(row),
            _format_metric(row, "share_of_optimum", format_share),
            format_share(row["worst_seed"]),
            _format_metric(row, "clicks", format_number),
            _format_metric(row, "ecpc", format_number),
            _format_metric(row, "share_of_budget", format_percent),
        ]
        for row in summary
    ]
    headers = ["agent", "share of the optimum", "worst seed", "clicks", "eCPC", "budget spent"]
    if "score" in summary[0]:
        headers += ["expected score", "score"]
        for cells, row in zip(rows, summary, strict=True):
            cells += [format_number(row[key], digits=4) for key in SCORE_KEYS]
    return Table(format_summary_title(study.title, summary), headers, rows)


def _build_detail_tables(summary: Summary) -> list[Table]:
    """Build the tables that apply to `summary`: by campaign, by budget, bounds, money and paired differences."""
    simulated_suffix = _get_simulated_suffix(summary)
    tables = []
    budgets = sort_budget_labels(summary)
    # All tables but those by budget cover only the budgets of the main table.
    suffix = format_summary_title(simulated_suffix, summary)
    for key, names, title in (
        ("by_campaign", list(summary[0]["by_campaign"]), f"Share of the optimum by campaign{suffix}"),
        ("by_budget", budgets, f"Share of the optimum by budget{simulated_suffix}"),
    ):
        if len(names) > 1:
            rows = [
                [
                    format_agent_label(row),
                    *(format_percent(row[key].get(name, {}).get("share_of_optimum")) for name in names),
                ]
                for row in summary
            ]
            tables.append(Table(title, ["agent", *names], rows))

    if "value_range" in summary[0]:
        tables.append(build_table(f"Bounds under censored prices{suffix}", [*map(_format_bounds_cells, summary)]))

    money_headers = {key: header for key, header in MONEY_HEADERS.items() if key in summary[0]}
    if "expected_roas" not in money_headers:  # a bid log's summary has a value too, in expected clicks
        money_headers.pop("value", None)
    if money_headers:
        keys = ["spend", *money_headers]
        rows = [[format_agent_label(row), *(format_number(row[key], digits=4) for key in keys)] for row in summary]
        tables.append(Table(f"Revenue and ROAS{suffix}", ["agent", "spend", *money_headers.values()], rows))

    if compared := [row for row in summary if row["versus_baseline"]]:
        baseline = compared[0]["versus_baseline"]["agent"]
        headers = ["agent", "points of the optimum", "", "runs won", "lost", "clicks", ""]
        rows = [_format_difference_cells(row) for row in compared]
        tables.append(Table(f"Paired differences from {baseline}, {describe_scope(summary)}{suffix}", headers, rows))
    return tables


def _build_budget_tables(summary: Summary) -> list[Table]:
    """Build the table of each agent's results by budget, if `summary` has several budgets."""
    budgets = _list_budget_metrics(summary)
    if len(sort_budget_labels(summary)) == 1:
        return []
    rows = [{"agent": metrics["agent"], **format_cells(metrics, budgets)} for metrics in budgets]
    return [build_table(f"Results by budget{_get_simulated_suffix(summary)}", rows)]


def _describe_limits(summary: Summary) -> str:
    """Return the note on the logs in `summary` that are too limited to evaluate a budget, or "" if none is."""
    budgets = _list_budget_metrics(summary)
    sentences = describe_budget_limits(budgets)
    campaigns = dict.fromkeys(campaign for metrics in budgets for campaign in metrics["ran_out_on"])
    if campaigns and len(summary[0]["by_campaign"]) > 1:
        sentences.append(f"That limit applies to the logs of {', '.join(campaigns)}.")
    return " ".join(sentences)


def _list_budget_metrics(summary: Summary) -> list[BudgetMetrics]:
    return [
        {"agent": format_agent_label(row), "budget_label": budget, **row["by_budget"][budget]}
        for row in summary
        for budget in sort_budget_labels(summary)
        if budget in row["by_budget"]
    ]


def _format_bounds_cells(row: SummaryRow) -> dict[str, str]:
    cells = {"agent": format_agent_label(row), get_value_label("expected_roas" in row): format_number(row["value"])}
    cells[BOUNDS_LABEL] = format_bounds(row["value_range"])
    return cells | {"unconfirmed share": format_percent(row["unconfirmed"])}


def _get_simulated_suffix(summary: Summary) -> str:
    return " (SIMULATED data)" if "simulated" in summary[0]["source"] else ""


def _format_difference_cells(row: SummaryRow) -> list[str]:
    difference = row["versus_baseline"]

    def format_verdict(metric: str) -> str:
        return (difference[f"{metric}_verdict"] or UNKNOWN).replace("unclear", "inconclusive")

    return [
        row["agent"],
        _format_points(difference),
        format_verdict("share_of_optimum"),
        format_number(difference["runs_won"]),
        format_number(difference["runs_lost"]),
        _format_metric(difference, "clicks", lambda clicks: UNKNOWN if clicks is None else f"{clicks:+,.1f}", " to "),
        format_verdict("clicks"),
    ]


def _format_points(difference: dict[str, Any]) -> str:
    return _format_metric(difference, "share_of_optimum", lambda share: f"{100 * share:+.2f}", separator=" to ")


def _format_metric(metrics: dict[str, Any], metric: str, formatter: Callable[[Any], str], separator: str = "–") -> str:
    return format_estimate(formatter, metrics[metric], metrics[f"{metric}_interval"], separator)


def format_verdicts(summary: Summary) -> list[str]:
    """Return sentences that compare each agent in `summary` with the next best, and that report cap overruns."""
    lines = []
    for row in summary:
        if difference := row["versus_next"]:
            verdict = _describe_difference(row["agent"], difference, _get_ranking_label(row))
            lines.append(f"{verdict}. {_format_evidence(difference)}.")
    for row in summary:
        overrun = row["worst_cpc_overrun"] or 0
        if overrun >= MIN_REPORTED_OVERRUN:
            ending = ", and so is not ranked." if row["over_cap"] else "."
            cap = "the target" if "score" in row else describe_cap(value_is_money="expected_roas" in row)
            lines.append(f"{row['agent']} exceeds {cap} by up to {format_percent(overrun)}{ending}")
    return lines


def _describe_logged(study: Study, summary: Summary) -> str:
    """Return the note on what `summary` can show against logged on the bid logs of `study`, or "" if none is needed."""
    label = next((record["result"]["agent"] for record in study.records if is_logged_baseline(record)), None)
    if label is None:
        return ""
    logged = next((row for row in summary if row["agent"] == label), None)
    if logged is None:
        return f"{label} is left out, since it is comparable only at the log's own budget: give `--budget 1`."
    sentences = []
    if len(logged["budgets"]) < len(sort_budget_labels(summary)):
        sentences.append("This table and the verdicts are at the log's own budget; the others are shown by budget.")
    unconfirmed_agents = [
        row["agent"]
        for row in summary
        if row is not logged
        and "value_range" in row
        and row["value_range"][0] < logged["value"] < row["value_range"][1]
    ]
    if unconfirmed_agents:
        sentences.append(
            f"The bounds of {', '.join(unconfirmed_agents)} include the result of {label}, "
            "so the log alone cannot confirm which is ahead."
        )
    return " ".join(sentences)


def _format_evidence(difference: dict[str, Any]) -> str:
    """Format the scope of `difference`, its size, and the runs won and lost."""
    scope = SCOPE_LABELS[difference["scope"]].capitalize()
    caveat = " (one seed is too few)" if difference["share_of_optimum_interval"] is None else ""
    runs = f"runs won {difference['runs_won']:,}, lost {difference['runs_lost']:,}"
    return f"{scope}: {_format_points(difference)} points{caveat}; {runs}"


def _describe_difference(agent: str, difference: dict[str, Any], metric_label: str) -> str:
    """Return the verdict on `difference`. `agent` ranks higher, so in `metric_label` it is never the worse one."""
    other = difference["agent"]
    if difference["share_of_optimum_verdict"] == "unclear":
        value_clause = f"{agent} and {other} are indistinguishable in {metric_label}"
        click_clauses = {
            "better": f"; {agent} wins more observed clicks",
            "worse": f"; {other} wins more observed clicks",
            "unclear": " and observed clicks",
        }
    else:
        value_clause = f"{agent} beats {other} in {metric_label}"
        click_clauses = {
            "better": " and observed clicks",
            "worse": " but loses in observed clicks",
            "unclear": "; observed clicks are inconclusive",
        }
    return value_clause + click_clauses.get(difference["clicks_verdict"], "")


def _describe_failures(study: Study) -> list[str]:
    """Return a line for each agent, campaign and error among the failures of `study`."""
    counts = Counter((failure["agent"], failure["campaign"], failure["error"]) for failure in study.failures)
    lines = [f"Failed: {count} run(s) of {agent} on {name}: {cause}" for (agent, name, cause), count in counts.items()]
    if study.failures and study.records:
        lines.append("The summary covers the campaigns and budgets that all its agents finished.")
    return lines


def report_study_status(study: Study) -> None:
    """Report the reused and failed runs of `study`, and exit with status 1 if any failed. Call this last."""
    if study.reused:
        print_note(f"{study.reused:,} of {len(study.records) + len(study.failures):,} runs were already done.")
    if study.resumed:
        print_note(f"`resume=True` reused {study.resumed:,} run(s) of your agents. Omit it if what they read changed.")
    if study.redone:
        print_note(
            f"{study.redone:,} stored run(s) of your own agents were rerun, since what they read may have "
            "changed. `resume=True` reuses such runs."
        )
    for line in _describe_failures(study):
        print_note(line)
    if study.failures:
        raise click.exceptions.Exit(1)


def render_page(study: Study) -> str:
    """Render the HTML report of `study`, which must have a summary."""
    return report.render_page("Comparison of bidders", study.title, render_sections(study))


def render_sections(study: Study) -> list[str]:
    """Render the report sections of `study`: the main table first, then increasing detail."""
    from rtbcore.figures.runs import plot_mean_learning_curves, plot_summary  # lazy: loads Matplotlib

    summary = study.summary_rows()
    table = _build_main_table(study, summary)
    parts = [
        report.render_table(table),
        report.render_paragraphs(*format_verdicts(summary), *_format_notes(study, summary), *_describe_failures(study)),
        report.render_figure(plot_summary(summary, table.title), "summary"),
    ]
    parts += map(report.render_table, _build_budget_tables(summary))
    parts.append(report.render_paragraphs(*describe_budget_columns(_list_budget_metrics(summary))))
    parts += [report.render_table(details) for details in reversed(_build_detail_tables(summary))]
    parts += _render_episodes(study)
    if curves := plot_mean_learning_curves(study.records, f"Learning curves on {table.title}"):
        parts.append(report.render_figure(curves, "learning"))
    parts.append(report.render_download(study.frame(), "runs"))
    if len(sort_budget_labels(summary)) > 1:
        parts.append(report.render_download(study.by_budget().drop(columns="ran_out_on"), "budgets"))
    return parts


def _render_episodes(study: Study) -> list[str]:
    """Render the episodes of each campaign of `study`, at one budget and with the first seed."""
    from rtbcore import figures

    campaigns = list(dict.fromkeys(run["campaign"] for run in study.runs))
    parts = [
        report.render_figure(figures.episodes(study, campaign), f"episodes-{count}")
        for count, campaign in enumerate(campaigns[:MAX_FIGURES], start=1)
    ]
    if len(campaigns) > MAX_FIGURES:
        parts.append(report.render_paragraphs(f"Episodes are drawn for the first {MAX_FIGURES} campaigns."))
    return parts
