"""The agent comparisons of `rtb ads`. Matplotlib and pandas are imported only for a plot or a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cli.views import export
from cli.views.text import (
    Table,
    describe_sources,
    format_estimate,
    format_number,
    format_percent,
    print_note,
    print_tables,
)
from learners.bandits.runs import find_best_ads

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from learners.bandits import AdRuns

Summary = dict[str, Any]  # of one agent, from `AdRuns.to_dict` or `evaluate_logged`

LEGEND = "Brackets show 95% intervals."
MAX_TABLE_ADS = 20  # about one screen; only the best ads are shown
LOW_RATE = 0.02  # if no ad's rate is higher, percentages need a third decimal to distinguish the ads


@dataclass(frozen=True)
class Comparison:
    """The formatted results of several agents on the same ads. Logged traffic has only `summaries` and `totals`."""

    summaries: list[Summary]
    totals: Table  # a row for each agent. Its title is that of the whole comparison
    by_ad: Sequence[Table] = ()  # one for each agent
    results: Sequence[AdRuns] = ()
    labels: Sequence[str] = ()  # of the ads


def describe_ads(data_name: str, source: str) -> str:
    """Return a title for the ads of `data_name`, marked as simulated if `source` says so."""
    return f"Ads of {describe_sources({data_name: source})}"


def format_runs_title(subject: str, runs: int, impressions: int, conditions: Mapping[str, float]) -> str:
    """Return `subject` followed by the counts of `runs` and `impressions`, and the non-default `conditions`."""
    details = [f"{runs:,} runs of {impressions:,} impressions"]
    details += [f"{name} {value:g}" for name, value in conditions.items()]
    return ", ".join([subject, *details])


def build_simulated_comparison(
    subject: str, results: Sequence[AdRuns], labels: Sequence[str] | None, conditions: Mapping[str, float]
) -> Comparison:
    """Build the comparison of agents that were simulated on known click rates.

    Args:
        subject: The result of `describe_ads`.
        results: The runs of each agent.
        labels: The ad names, or None to use their indices.
        conditions: The non-default delay, batch and drift, for the title.
    """
    summaries = [result.to_dict() for result in results]
    if labels is None:
        labels = [str(ad) for ad in range(len(results[0].rates))]
    else:
        for summary in summaries:
            for ad, label in zip(summary["ads"], labels, strict=True):
                ad["ad"] = label

    runs = len(results[0].clicks)
    impressions = int(results[0].times[-1])
    rates = results[0].rates
    return Comparison(
        summaries=summaries,
        totals=_build_totals_table(format_runs_title(subject, runs, impressions, conditions), summaries, rates),
        by_ad=[_build_ads_table(subject, summary, rates) for summary in summaries],
        results=results,
        labels=labels,
    )


def build_logged_comparison(subject: str, summaries: list[Summary], logged_ctr: float) -> Comparison:
    """Build the comparison of the off-policy `summaries`. `logged_ctr` is the logging policy's click rate."""
    format_rate = partial(format_percent, decimals=2)
    rows = [
        [
            summary["agent"],
            format_number(summary["matched"]),
            format_number(summary["clicks"]),
            format_number(summary["kept"]),
            format_estimate(format_rate, summary["replay"]["ctr"], summary["replay"]["interval"]),
            format_estimate(format_rate, summary["snips"]["ctr"], summary["snips"]["interval"]),
        ]
        for summary in summaries
    ]
    headers = ["agent", "rows matched", "matched clicks", "rows learned from", "CTR by replay", "CTR by SNIPS"]
    return Comparison(summaries, totals=Table(f"{subject}, logged CTR {format_rate(logged_ctr)}", headers, rows))


def print_comparison(comparison: Comparison) -> None:
    """Print the tables of `comparison`, with the totals last so that they stay visible in a terminal."""
    print_tables([*comparison.by_ad, comparison.totals])
    print_note(LEGEND)


def write_files(comparison: Comparison, plot: str | None, report: str | None) -> None:
    """Write the figure of `comparison` to the path `plot` and its HTML report to the path `report`, each if given."""
    if not plot and not report:
        return
    from learners.bandits.figures import runs_figure

    results = comparison.results
    figure = runs_figure(results, comparison.totals.title, comparison.labels) if results else None
    if plot and figure:
        export.write_figure(figure, plot)
    if report:
        export.write_text(_render_page(comparison, figure), report)


def _render_page(comparison: Comparison, figure: Figure | None) -> str:
    import pandas as pd

    from cli.views import report

    parts = [report.render_table(comparison.totals), report.render_paragraphs(LEGEND)]
    if figure:
        parts.append(report.render_figure(figure, "ads"))
    parts += [report.render_table(table) for table in comparison.by_ad]

    totals = [{key: value for key, value in summary.items() if key != "ads"} for summary in comparison.summaries]
    frame = pd.json_normalize(totals).assign(data=comparison.totals.title)
    parts.append(report.render_download(frame, "agents"))
    return report.render_page("Ad selection", comparison.totals.title, parts)


def make_rate_formatter(rates: np.ndarray) -> partial[str]:
    """Return a percentage formatter with enough decimals to distinguish `rates`."""
    return partial(format_percent, decimals=2 if rates.max() > LOW_RATE else 3)


def _build_totals_table(title: str, summaries: Sequence[Summary], rates: np.ndarray) -> Table:
    format_rate = make_rate_formatter(rates)
    rows = [
        [
            summary["agent"],
            format_estimate(format_number, summary["clicks"], summary["clicks_interval"]),
            format_estimate(format_rate, summary["ctr"], summary["ctr_interval"]),
            format_estimate(format_number, summary["regret"], summary["regret_interval"]),
            format_number(summary["worst_run"]["regret"]),
        ]
        for summary in summaries
    ]
    return Table(title, ["agent", "clicks", "CTR", "regret", "worst regret"], rows)


def _build_ads_table(subject: str, summary: Summary, rates: np.ndarray) -> Table:
    format_rate = make_rate_formatter(rates)
    ads = [summary["ads"][ad] for ad in find_best_ads(rates, MAX_TABLE_ADS)]
    rows = [
        [
            str(ad["ad"]),
            format_rate(ad["rate"]),
            format_estimate(format_rate, ad["estimate"], ad["interval"]),
            format_number(ad["impressions"]),
        ]
        for ad in ads
    ]
    scope = "each ad" if len(ads) == len(rates) else f"the {len(ads)} best of {len(rates):,} ads"
    headers = ["ad", "true rate", "estimate in the median run", "mean impressions"]
    return Table(f"{subject}: {summary['agent']} on {scope}", headers, rows)
