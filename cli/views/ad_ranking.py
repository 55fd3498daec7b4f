"""The ad ranking of `rtb ads`. Matplotlib and pandas are imported only for a plot or a report."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cli.views import export
from cli.views.ads import LEGEND, MAX_TABLE_ADS, Summary, format_runs_title, make_rate_formatter
from cli.views.text import Table, format_estimate, format_number, format_percent, print_lines, print_note, print_tables
from learners.bandits.ranking import DECISION_MIN_IMPRESSIONS, DECISION_PROBABILITY

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from learners.bandits import AdRanking
    from learners.bandits.ad_report import AdReport

NEXT_IMPRESSIONS = 1000
MAX_FIGURE_RANKINGS = 12
MIN_SHOWN_PROBABILITY = 0.001  # a posterior probability is never exactly 0% or 100%
CURVE_TAIL = 0.001  # the posterior mass that is not drawn at each end
CURVE_POINT_COUNT = 200
CURVE_HEIGHT = 0.85  # as a fraction of the row spacing
ROW_INCHES = 0.3
MIN_PANEL_INCHES = 2.6


@dataclass(frozen=True)
class RankingView:
    """A ranking with its formatted tables and verdict."""

    title: str
    ranking: AdRanking
    summary: dict[str, Any]  # the JSON document
    tables: Sequence[Table]  # the ads, and then their costs and the agents if there are any
    verdict: Sequence[str]  # sentences


def build_ranking_view(subject: str, report: AdReport, ranking: AdRanking, simulation: Table | None) -> RankingView:
    """Format the `ranking` of `report` under the title `subject`, with the table of its `simulation`, if any."""
    summary = {"metric": report.metric, "adjusted_for": report.adjusted_for, **ranking.to_dict()}
    summary["comparable_sets"] = summary.pop("groups")  # The key `groups` is that of --by.
    for ad in summary["ads"]:
        ad["comparable_set"] = ad.pop("group")
        if report.names:
            ad["name"] = report.names.get(ad["ad"])
    tables = [_build_ads_table(subject, summary, _select_ads(ranking))]
    if ranking.cost is not None and ranking.cost.any():
        tables.append(_build_cost_table(summary))
    if simulation:
        tables.append(simulation)
    return RankingView(subject, ranking, summary, tables, _format_verdict(summary))


def build_simulation_table(
    summaries: Sequence[Summary], runs: int, impressions: int, conditions: Mapping[str, float]
) -> Table:
    """Build a table with a row for each agent in `summaries`, which come from `simulate_onward`."""
    rows = [
        [
            summary["agent"],
            format_estimate(format_number, summary["clicks"], summary["clicks_interval"]),
            format_estimate(format_number, summary["gain"], summary["gain_interval"], separator=" to "),
            format_estimate(format_number, summary["regret"], summary["regret_interval"]),
        ]
        for summary in summaries
    ]
    title = format_runs_title("SIMULATED continuation of these counts", runs, impressions, conditions)
    return Table(title, ["agent", "clicks", "gain over uniform allocation", "regret"], rows)


def print_rankings(views: Sequence[RankingView]) -> None:
    """Print the tables of each of `views`, and its verdict last so that it stays visible in a terminal."""
    for view in views:
        print_tables(view.tables)
        print_lines(*view.verdict, *[""] * (view is not views[-1]))
    print_note(_format_legend(views))


def write_files(
    subject: str, views: Sequence[RankingView], group_names: Sequence[str], plot: str | None, report: str | None
) -> None:
    """Write the figure of `views` to the path `plot` and their HTML report to the path `report`, each if given.

    Args:
        subject: The title.
        views: One ranking, or one for each of `group_names`.
        group_names: The values of --by, if any.
    """
    if not plot and not report:
        return
    figure = _plot_rankings(subject, views, group_names)
    with warnings.catch_warnings(record=True) as caught:  # Matplotlib warns of each glyph missing from its font
        if plot:
            export.write_figure(figure, plot)
        if report:
            export.write_text(_render_page(subject, views, group_names, figure), report)
    if any("missing from" in str(warning.message) for warning in caught):
        print_note("The figure's font lacks some characters of the ad names. Its rows are in the table's order.")


def _render_page(subject: str, views: Sequence[RankingView], group_names: Sequence[str], figure: Figure) -> str:
    import pandas as pd

    from cli.views import report

    frame = pd.DataFrame([ad for view in views for ad in view.summary["ads"]])
    frame[["low", "high"]] = frame.pop("interval").tolist()
    if group_names:
        frame.insert(0, "group", np.repeat(group_names, [len(view.ranking.ads) for view in views]))
    parts = []
    for view in views:
        heading = [f"{view.title}:"] if group_names else []
        parts += [report.render_paragraphs(*heading, *view.verdict), *map(report.render_table, view.tables)]
    parts += [
        report.render_paragraphs(_format_legend(views)),
        report.render_figure(figure, "ads"),
        report.render_download(frame, "ads"),
    ]
    return report.render_page("Which ad is best?", subject, parts)


def _format_legend(views: Sequence[RankingView]) -> str:
    legend = (
        f"{LEGEND} Per 1,000 further impressions: expected loss is the {_get_metric_label(views[0].summary)} lost by "
        "showing only that ad, and allocation is Thompson sampling's split."
    )
    prior = views[0].ranking.prior
    if not prior.fitted or len(views) > 1 or len(views[0].ranking.groups) > 1:
        return legend
    weight = prior.alpha + prior.beta
    mean = format_percent(prior.alpha / weight, decimals=2)
    return f"{legend} The prior, fitted to all ads, has mean {mean} and weighs {format_number(weight)} impressions."


def _get_metric_label(summary: Summary) -> str:
    """Return the header of the counted column for use in a sentence. A flag or a position stands for clicks."""
    metric = summary["metric"]
    return "clicks" if re.fullmatch(r"click(ed.*)?|\d+", metric.lower()) else metric.lower()


def _get_ad_label(ad: Summary) -> str:
    return f"{ad['ad']} ({ad['name']})" if ad.get("name") else ad["ad"]


def _format_count(count: float) -> str:
    return f"{count:,.2f}".removesuffix(".00")


def _format_probability(probability: float) -> str:
    if probability < MIN_SHOWN_PROBABILITY:
        return f"<{format_percent(MIN_SHOWN_PROBABILITY)}"
    if probability > 1 - MIN_SHOWN_PROBABILITY:
        return f">{format_percent(1 - MIN_SHOWN_PROBABILITY)}"
    return format_percent(probability)


def _format_verdict(summary: Summary) -> list[str]:
    """Return sentences on what the ranking is adjusted for, on the best ad, and on the cheapest."""
    ads = summary["ads"]
    columns = ", ".join(summary["adjusted_for"][:-1])
    columns = " and ".join(filter(None, [columns, *summary["adjusted_for"][-1:]]))
    if (set_count := len(summary["comparable_sets"])) > 1:
        return [
            f"There is no verdict: the ads form {set_count:,} sets that never ran in the same {columns}, "
            "so the data cannot compare them. Estimates and probabilities hold only within a set."
        ]
    leader = ads[0]
    name = f'"{_get_ad_label(leader)}"'
    if len(ads) == 1:
        return [f"There is nothing to decide: {name} is the only ad."]
    lines = [f"Ads are compared within each {columns}. The counts are plain totals."] if columns else []
    probability = _format_probability(leader["chance_best"])
    if summary["decided"]:
        lines.append(f"The test is decided: {name} is the best ad, with probability {probability}.")
    else:
        requirement = format_percent(DECISION_PROBABILITY, decimals=0)
        if leader["chance_best"] >= DECISION_PROBABILITY:
            requirement = f"{DECISION_MIN_IMPRESSIONS} impressions, and it has {leader['impressions']}"
        safest = min(ads, key=lambda ad: ad["loss_per_thousand"])
        lines += [
            f"The test is not decided: {name} is the best ad with probability {probability}, "
            f"but a decision requires {requirement}.",
            f'Stopping now with "{_get_ad_label(safest)}" would lose about {safest["loss_per_thousand"]:,.2f} '
            f"{_get_metric_label(summary)} per 1,000 impressions.",
        ]
    paid_ads = [ad for ad in ads if ad.get("chance_cheapest") is not None]
    if len(paid_ads) > 1:
        cheapest = max(paid_ads, key=lambda ad: ad["chance_cheapest"])
        probability = _format_probability(cheapest["chance_cheapest"])
        lines.append(f'"{_get_ad_label(cheapest)}" has the lowest cost per action, with probability {probability}.')
    return lines


def _select_ads(ranking: AdRanking) -> list[int]:
    """Return the indices of the ads to show: the first of each set, and the highest estimate whatever its rank."""
    ranks = np.concatenate([np.arange(len(group.indices)) for group in ranking.groups])
    ranks[ranking.loss.argmin()] = 0
    return sorted(np.argsort(ranks, kind="stable")[:MAX_TABLE_ADS].tolist())


def _build_ads_table(subject: str, summary: Summary, shown_indices: list[int]) -> Table:
    ads = summary["ads"]
    top_ads = [ads[index] for index in shown_indices]
    format_rate = make_rate_formatter(np.array([ad["estimate"] for ad in top_ads]))
    set_sizes = np.bincount([ad["comparable_set"] for ad in ads])
    rows = [_format_ad_row(ad, format_rate, is_only_ad=set_sizes[ad["comparable_set"]] == 1) for ad in top_ads]
    if others := [ad for index, ad in enumerate(ads) if index not in shown_indices]:
        subject += f": the top {len(top_ads)} of {len(ads):,}"
        rows.append(_format_others_row(others, format_rate, are_comparable=len(set_sizes) == 1))
    metric = _get_metric_label(summary)
    headers = ["ad", "impressions", metric, "CTR" if "click" in metric else "rate"]
    headers.append("adjusted estimate" if summary["adjusted_for"] else "estimate")
    headers += ["probability of being best", "expected loss", "allocation"]
    if len(set_sizes) == 1:
        return Table(subject, headers, rows)
    set_labels = [str(ad["comparable_set"] + 1) for ad in top_ads] + [""]
    return Table(subject, ["set", *headers], [[label, *row] for label, row in zip(set_labels, rows, strict=False)], 2)


def _format_ad_row(ad: Summary, format_rate: Callable[[Any], str], is_only_ad: bool) -> list[str]:
    return [
        _get_ad_label(ad),
        format_number(ad["impressions"]),
        _format_count(ad["clicks"]),
        format_rate(ad["ctr"]),
        format_estimate(format_rate, ad["estimate"], ad["interval"]),
        "" if is_only_ad else _format_probability(ad["chance_best"]),
        "" if is_only_ad else f"{ad['loss_per_thousand']:,.2f}",
        format_number(round(NEXT_IMPRESSIONS * ad["next_share"])),
    ]


def _format_others_row(ads: Sequence[Summary], format_rate: Callable[[Any], str], are_comparable: bool) -> list[str]:
    impressions = sum(ad["impressions"] for ad in ads)
    clicks = sum(ad["clicks"] for ad in ads)
    return [
        f"({len(ads):,} more)",
        format_number(impressions),
        _format_count(clicks),
        format_rate(clicks / impressions if impressions else None),
        "",
        _format_probability(sum(ad["chance_best"] for ad in ads)) if are_comparable else "",
        "",
        format_number(round(NEXT_IMPRESSIONS * sum(ad["next_share"] for ad in ads))),
    ]


def _build_cost_table(summary: Summary) -> Table:
    """Build the table of the ads that are most probably cheapest. With several sets it has no probabilities."""
    ads = sorted(summary["ads"], key=lambda ad: -(ad["chance_cheapest"] or 0))
    rows = [
        [
            _get_ad_label(ad),
            f"{ad['cost']:,.2f}",
            format_number(ad["cost_per_action"], digits=4),
            "" if ad["chance_cheapest"] is None else _format_probability(ad["chance_cheapest"]),
        ]
        for ad in ads[:MAX_TABLE_ADS]
    ]
    width = 4 if len(summary["comparable_sets"]) == 1 and len(ads) > 1 else 3
    title = f"Cost of {_get_metric_label(summary)}" + (f": {len(rows)} of {len(ads):,} ads" * (len(rows) < len(ads)))
    headers = ["ad", "cost", "cost per action", "probability of being cheapest"]
    return Table(title, headers[:width], [row[:width] for row in rows])


def _plot_rankings(subject: str, views: Sequence[RankingView], group_names: Sequence[str]) -> Figure:
    """Plot the posterior rate and the probability of being best, with a row for each ad shown in `views`."""
    from matplotlib.ticker import PercentFormatter

    from learners.bandits.figures import truncate_label
    from rtbcore.figures.common import create_panels

    if len(views) > MAX_FIGURE_RANKINGS:
        subject += f": the first {MAX_FIGURE_RANKINGS} of {len(views):,} groups"
    rows = []  # (ranking, index, label)
    probabilities = []  # 0 for an ad with no rival
    probability_labels = []
    baselines: list[float] = []  # a gap precedes each set of comparable ads
    for view, group_name in zip(views[:MAX_FIGURE_RANKINGS], group_names or [""], strict=False):
        previous_set = None
        for index in _select_ads(view.ranking):
            ad = view.summary["ads"][index]
            prefixes = [group_name] if group_name else []
            prefixes += [f"set {ad['comparable_set'] + 1}"] if len(view.ranking.groups) > 1 else []
            rows.append((view.ranking, index, ": ".join(map(truncate_label, [*prefixes, _get_ad_label(ad)]))))
            has_rival = len(view.ranking.groups[ad["comparable_set"]].indices) > 1
            probabilities.append(ad["chance_best"] * has_rival)
            probability_labels.append(_format_probability(ad["chance_best"]) if has_rival else "not compared")
            baselines.append(min(baselines, default=0) - (1 if ad["comparable_set"] == previous_set else 1.5))
            previous_set = ad["comparable_set"]

    height = max(-ROW_INCHES * baselines[-1], MIN_PANEL_INCHES)
    figure, (rate_axes, probability_axes) = create_panels(subject, 2, width=5, height=height)
    for (ranking, index, _), baseline in zip(rows, baselines, strict=True):
        _draw_posterior(rate_axes, ranking.alpha[index], ranking.beta[index], baseline)
    centers = np.array(baselines) + CURVE_HEIGHT / 2
    rate_axes.set_yticks(centers, [label for _, _, label in rows])
    adjustment = ", adjusted" if any(view.summary["adjusted_for"] for view in views) else ""
    rate_axes.set(xlabel=f"{truncate_label(_get_metric_label(views[0].summary))} per impression{adjustment}")

    bars = probability_axes.barh(centers, probabilities, CURVE_HEIGHT * 0.7)
    probability_axes.bar_label(bars, probability_labels, padding=3)
    scope = " in its set" if any(len(view.ranking.groups) > 1 for view in views) else ""
    probability_axes.set(xlabel=f"probability of being best{scope}", yticks=[], ylim=rate_axes.get_ylim())
    x_max = (max(probabilities) or 1) * 1.2  # a margin for the longest bar's label
    probability_axes.set_xlim(0, x_max)
    probability_axes.set_xticks([tick for tick in probability_axes.get_xticks() if tick <= min(x_max, 1)])
    for axes in (rate_axes, probability_axes):
        axes.xaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.grid(visible=False, axis="y")
    return figure


def _draw_posterior(axes: Axes, alpha: float, beta: float, baseline: float) -> None:
    """Draw Beta(`alpha`, `beta`) above `baseline`, scaled to a fixed height so that wide posteriors stay visible."""
    from scipy.special import betaincinv, xlog1py, xlogy

    low, high = betaincinv(alpha, beta, [CURVE_TAIL, 1 - CURVE_TAIL])
    rates = np.linspace(low, high, CURVE_POINT_COUNT)[1:-1]  # the density may be infinite at 0 and at 1
    log_density = xlogy(alpha - 1, rates) + xlog1py(beta - 1, -rates)
    heights = CURVE_HEIGHT * np.exp(log_density - log_density.max())
    axes.fill_between(rates, baseline, baseline + heights, color="C0", alpha=0.6)
