"""The tables and the report of `rtb replay`. `results` is always keyed by label, with the user's agent first."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from cli.views.breakdown import Breakdown
from cli.views.budgets import BOUNDS_LABEL, describe_log_limit, format_bounds
from cli.views.text import (
    NO_CLICKS_NOTE,
    SCORE_LEGEND,
    Table,
    describe_campaigns,
    describe_sources,
    format_number,
    format_percent,
    get_value_label,
    print_lines,
    print_table,
)
from rtbcore import Agent, Campaign, Log, Result
from rtbcore.backtest.margins import MAX_UNSPENDABLE_SHARE
from rtbcore.backtest.metrics import MIN_REPORTED_OVERRUN
from rtbcore.backtest.result import compute_daily_totals, format_date_range
from rtbcore.intervals import Z_CRITICAL
from rtbcore.model.money import to_money
from rtbcore.protocols.protocol import describe_cap, format_protocol

FIXED_LAMBDA_LABEL = "holding λ₀"  # this baseline is shown only if a learner does not beat it


class Metric(NamedTuple):
    """A row of the table."""

    label: str
    key: str  # in `Result.to_dict`
    formatter: Callable[[Any], str]


def _format_clicks(clicks: int | None) -> str:
    """Format `clicks` ± their 95% sampling error. Clicks are Poisson, so the variance equals the count."""
    return f"{clicks:,} ± {Z_CRITICAL * clicks**0.5:,.0f}" if clicks else format_number(clicks)


METRICS = [
    Metric("share of the optimum", "share_of_optimum", format_percent),
    Metric(get_value_label(is_money=False), "value", partial(format_number, digits=4)),
    Metric("calibration (pCTR / clicks)", "calibration", partial(format_number, digits=3)),
    Metric("impressions", "impressions", format_number),
    Metric("clicks", "clicks", _format_clicks),
    Metric("spend", "spend", partial(format_number, digits=5)),
    Metric("share of the budget", "share_of_budget", format_percent),
    Metric("win rate", "win_rate", partial(format_percent, decimals=2)),
    Metric("CTR", "ctr", partial(format_percent, decimals=3)),
    Metric("CPM", "cpm", format_number),
    Metric("eCPC", "ecpc", format_number),
]
ESTIMATE_METRICS = [
    Metric(BOUNDS_LABEL, "value_range", format_bounds),
    Metric("unconfirmed share", "unconfirmed", format_percent),
]
CPC_METRIC = Metric("cost per expected click", "cpc", format_number)
CAP_METRICS = [CPC_METRIC, Metric("over the cap by", "cpc_overrun", format_percent)]
SCORE_METRICS = [
    Metric("expected score", "expected_score", partial(format_number, digits=4)),
    Metric("score", "score", partial(format_number, digits=4)),
]
TARGET_METRICS = [CPC_METRIC, Metric("over the target by", "cpc_overrun", format_percent)]
MONEY_VALUE_METRIC = Metric(get_value_label(is_money=True), "value", partial(format_number, digits=5))
MONEY_METRICS = [  # each is shown if the result has it
    Metric("expected ROAS", "expected_roas", partial(format_number, digits=4)),
    Metric("revenue", "revenue", partial(format_number, digits=5)),
    Metric("ROAS (revenue / spend)", "roas", partial(format_number, digits=4)),
]
ROAS_CAP_METRIC = Metric("spend over the min ROAS limit", "cpc_overrun", format_percent)
# On a bid log these are known only where the logged bid won, so they are shown for the logged bids alone.
OBSERVED_KEYS = ("clicks", "ctr", "ecpc", "revenue", "roas")


def print_results(
    campaign: Campaign, results: Mapping[str, Result], breakdown: Breakdown | None, untrained: Result | None
) -> None:
    """Print the conclusions and the table of `results` on `campaign`, its footnotes, and `breakdown`, if any."""
    if conclusions := _format_conclusions(campaign, results):
        print_lines(*conclusions, "")
    print_table(*_build_main_table(campaign, results, untrained))
    print_lines("", *_format_footnotes(campaign, results))
    if breakdown:
        print_lines("")
        print_table(*breakdown.build_table())
        print_lines("", breakdown.legend)


def render_page(
    campaign: Campaign, results: Mapping[str, Result], breakdown: Breakdown | None, untrained: Result | None
) -> str:
    """Render the HTML report of `results` on `campaign`: tables, episodes, `breakdown` and any learning curve."""
    import pandas as pd

    from cli.views import report
    from rtbcore.figures.runs import plot_days, plot_episodes, plot_mean_learning_curves
    from rtbcore.studies.records import build_record

    table = _build_main_table(campaign, results, untrained)
    plotted_results = {_get_figure_label(label, results): result for label, result in results.items()}
    records = []
    for label, result in plotted_results.items():
        record = build_record(result, campaign.test)
        record["result"]["agent"] = label
        records.append(record)
    parts = [
        report.render_summary(_format_conclusions(campaign, results)),
        report.render_table(table),
        report.render_paragraphs(*_format_footnotes(campaign, results)),
        report.render_figure(plot_episodes(records, table.title), "episodes"),
    ]
    if breakdown:
        parts += [report.render_table(breakdown.build_table()), report.render_paragraphs(breakdown.legend)]
        parts.append(report.render_download(breakdown.to_frame(), "breakdown"))
    agent_result = next(iter(results.values()))
    if agent_result.protocol.daily:
        parts.append(report.render_figure(plot_days(plotted_results, table.title), "days"))
        parts.append(report.render_table(_build_daily_table(agent_result)))
    if curves := plot_mean_learning_curves(records, f"Learning curve for {describe_campaigns(campaign)}"):
        parts.append(report.render_figure(curves, "learning"))
    episodes = pd.concat([result.to_frame().assign(agent=label) for label, result in results.items()])
    parts.append(report.render_download(episodes, "episodes"))
    return report.render_page("Replay", table.title, parts)


def _get_figure_label(label: str, results: Mapping[str, Result]) -> str:
    """Strip " (baseline)" from `label`, so that it gets the agent's color, unless `results` has that name already."""
    name = label.removesuffix(" (baseline)")
    return label if name in results else name


def _build_main_table(campaign: Campaign, results: Mapping[str, Result], untrained: Result | None) -> Table:
    """Build the table of `results` on `campaign`. If the agent is a learner, `untrained` is its initial policy's."""
    agent_result = next(iter(results.values()))
    protocol = agent_result.protocol
    columns = {label: result.to_dict() for label, result in results.items()}
    columns["optimum"] = agent_result.get_optimum_metrics()
    metrics = _select_metrics(agent_result)
    if agent_result.known_clicks:
        logged_labels = [label for label, result in results.items() if result.agent.is_logging_policy]
        for label, column in columns.items():
            column |= dict.fromkeys(("value_range", "unconfirmed") if label in logged_labels else OBSERVED_KEYS)
        metrics = [metric for metric in metrics if logged_labels or metric.key not in OBSERVED_KEYS]
    if agent_result.estimate and not agent_result.agent.is_logging_policy:
        metrics = [*metrics[:2], *ESTIMATE_METRICS, *metrics[2:]]
        columns["optimum"] |= {metric.key: None for metric in ESTIMATE_METRICS}
    rows = [[label, *(formatter(column[key]) for column in columns.values())] for label, key, formatter in metrics]
    if untrained is not None:
        blanks = [""] * len(results)
        rows.insert(1, ["  before training", format_percent(untrained["share_of_optimum"]), *blanks])
    title = f"Campaign {describe_campaigns(campaign)}, protocol {format_protocol(protocol.name, protocol.market())}"
    return Table(title, ["", *columns], rows)


def _select_metrics(result: Result) -> list[Metric]:
    """Return the table rows that apply to the log columns and the cap of `result`."""
    metrics = [metric for metric in METRICS if result.calibration or metric.key != "calibration"]
    if result.value_unit:
        metrics = [MONEY_VALUE_METRIC if metric.key == "value" else metric for metric in metrics]
    metrics += [metric for metric in MONEY_METRICS if metric.key in result.to_dict()]
    if result.protocol.has_soft_cap:
        metrics = [metrics[0], *SCORE_METRICS, *metrics[1:], *TARGET_METRICS]
    elif result.protocol.max_cpc is not None:
        metrics += CAP_METRICS
    if result.protocol.min_roas is not None:
        metrics.append(ROAS_CAP_METRIC)
    return metrics


def _format_conclusions(campaign: Campaign, results: Mapping[str, Result]) -> list[str]:
    """Return the lines that precede the table: how the agent compares with the logged bids and with its baselines."""
    name, result = next(iter(results.items()))
    lines = []
    if result.known_clicks and not result.agent.is_logging_policy:
        lines += _compare_with_logged(name, result, campaign.test)
        lines += [_describe_objective(result), _describe_confirmation(result)]
        if result.source == "simulated":
            lines[0] = f"On SIMULATED data, {lines[0]}"
    elif result.known_clicks:
        lines.append("These are the log's own wins and spend, which no budget or market option changes.")
    if FIXED_LAMBDA_LABEL in results:
        lines.append(f"{name} is no better here than holding λ₀, which needs no training.")
    if "planner" in results and results["planner"].ranking_metric > result.ranking_metric:
        lines.append(f"planner, a pacer that needs no training, beats {name} here.")
    return lines


def _compare_with_logged(name: str, result: Result, test: Log) -> list[str]:
    """Return the gain and the saving of the agent `name` on the bid log `test`, or why `result` has none."""
    label = get_value_label(bool(result.value_unit))
    value = format_number(result["value"], digits=4)
    logged_spend = format_number(to_money(test.logged_cost, test.scale), digits=5)
    if result.gain is None:
        return [
            f"{name} wins {value} {label} for a spend of {format_number(result['spend'], digits=5)}.",
            f"The logged bids spent {logged_spend}. Leave out the budget option to compare with them at that spend.",
        ]
    fewer = "less" if result.value_unit else "fewer"
    gain = (
        f"{name} wins {abs(result.gain):.1%} {'more' if result.gain >= 0 else fewer} {label} than the logged bids "
        f"with the same budget: {value} against {format_number(result.logged_value, digits=4)}."
    )
    if result.saving is None:
        return [gain, f"No budget that was tried matches the logged {label}, so the saving is unknown."]
    saving = (
        f"It matches the logged {label} with {abs(result.saving):.1%} {'less' if result.saving >= 0 else 'more'} "
        f"spend: {format_number(to_money(test.logged_cost, test.scale) * (1 - result.saving), digits=5)} "
        f"against {logged_spend}."
    )
    return [gain, saving]


def _describe_objective(result: Result) -> str:
    """Return the definition of the value that `result` maximizes."""
    if result.value_unit:
        return "The goal is expected revenue: the log's value column, summed over the impressions won."
    return "The goal is expected clicks: the log's predicted click rates (pCTR), summed over the impressions won."


def _describe_confirmation(result: Result) -> str:
    """Return how much of the value of `result` the log confirms, and the bounds of any gain."""
    if result.estimate is None:
        return "The log has every market price, so it confirms all of these wins."
    label = get_value_label(bool(result.value_unit))
    text = f"The log confirms {1 - result.estimate.unconfirmed:.1%} of {result.agent.name}'s {label}"
    text += "; the rest depends on estimated prices." if result.estimate.unconfirmed else "."
    if not result.logged_value:
        return text
    low, high = (bound / result.logged_value - 1 for bound in result.estimate.value_range)
    text += f" The gain is {low:+.1%} at worst and {high:+.1%} at best"
    return text + (", so the log alone cannot confirm which is ahead." if low < 0 < high else ".")


def _format_footnotes(campaign: Campaign, results: Mapping[str, Result]) -> list[str]:
    """Return at most three notes: on the settings, on the clicks, and on any limit that `results` reached."""
    name, agent_result = next(iter(results.items()))
    limits = _describe_budget_limit(agent_result)
    for label, result in results.items():
        overrun = result["cpc_overrun"] or 0
        if overrun >= MIN_REPORTED_OVERRUN and not agent_result.protocol.has_soft_cap:
            cap = describe_cap(value_is_money=agent_result.value_unit is not None)
            limits.append(f"{label} is {format_percent(overrun)} over {cap}, which the optimum satisfies.")
    notes = [_describe_settings(name, agent_result), _describe_clicks(campaign, agent_result), limits]
    return [" ".join(sentences) for sentences in notes if sentences]


def _describe_settings(name: str, result: Result) -> list[str]:
    """Return the size of the test log of `result`, its budget and seed, and the parameters of the agent `name`."""
    budget = format_number(to_money(result["budget"]), digits=5)
    flight_count = len(result.episodes)
    if result.protocol.uses_periods:
        budget += f" over {flight_count:,} periods" if flight_count > 1 else ""
    elif dates := result.dates:
        budget += f" for {format_date_range(dates[0], dates[-1])}"
    elif flight_count > 1:
        budget += f" over {flight_count:,} flights"
    sentences = [f"{result['auctions']:,} test auctions; budget {budget}; seed {result.seed}."]
    if params := _format_params(result["params"], result.agent):
        sentences.append(f"{name}: {', '.join(params)}")
    return sentences


def _describe_budget_limit(result: Result) -> list[str]:
    """Return the notes on why the log is too limited to evaluate the budget of `result`, if it is."""
    if not result["log_ran_out"]:
        return []
    if result.unspendable_share > MAX_UNSPENDABLE_SHARE:
        cause = f"there are no auctions for {format_percent(result.unspendable_share)} of the budget"
        cause += ", at up to twice the highest logged bid" if result.estimate else ", even for the optimum"
    else:
        value_label = get_value_label(bool(result.value_unit))
        cause = f"{format_percent(result['unconfirmed'])} of the {value_label} won is unconfirmed"
    return describe_log_limit(cause, is_censored=bool(result.estimate))


def _describe_clicks(campaign: Campaign, result: Result) -> list[str]:
    """Return the notes on the sampling error of the clicks, and on the calibration of the expected clicks."""
    sampling_note = "± is the sampling error of the clicks (95%)"
    if not result.has_clicks:
        lines = [NO_CLICKS_NOTE]
    elif result.protocol.has_soft_cap:
        lines = [SCORE_LEGEND, "± is the sampling error of the conversions (95%)."]
    elif result.calibration and result.calibration.is_miscalibrated and not result.value_unit:
        predicted, clicks = result.calibration
        lines = [
            f"{sampling_note}.",
            f"The test log's pCTRs predict {predicted:,.1f} clicks, but it has {clicks:,}: a gap beyond sampling "
            "error, so the expected clicks are biased.",
            "`rtb ctr NAME --recalibrate` corrects the pCTRs of an imported log.",
        ]
    elif result.known_clicks:
        lines = [f"{sampling_note}."] if result.logged_value else []
    else:
        lines = [f"{sampling_note}, so rank agents by {get_value_label(bool(result.value_unit))}."]
    if result.known_clicks and not result.agent.is_logging_policy and (result.has_clicks or result.revenue is not None):
        lines.append("Observed outcomes are known only for the logged wins, so no other bidder's are shown.")
    if (keep_rate := campaign.test.facts.non_clicks_kept) < 1:
        lines.append(f"The log kept {keep_rate:g} of its non-clicks, and all metrics refer to the rows kept.")
    return lines


def _format_params(params: Mapping[str, Any], agent: Agent) -> list[str]:
    """Format `params` as KEY=VALUE. If `agent` is a learner, which has many, omit those at their default."""
    defaults = type(agent)().params() if agent.trains else {}
    return [
        f"{key}={_format_param_value(value)}"
        for key, value in params.items()
        if value is not None and repr(value) != repr(defaults.get(key))  # by repr, since a value may be an array
    ]


def _format_param_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value)


def _build_daily_table(result: Result) -> Table:
    """Build a table of the budget, spend and outcomes of `result` on each date, under the protocol `daily`."""
    days = compute_daily_totals(result)
    rows = [
        [
            day,
            format_number(days.budget[index], digits=4),
            format_number(days.spend[index], digits=4),
            format_percent(days.spend[index] / days.budget[index] if days.budget[index] else None),
            format_number(int(days.impressions[index])),
            format_number(days.value[index]),
            format_number(days.clicks[index].item()),
        ]
        for index, day in enumerate(result.dates)
    ]
    data_name = describe_sources({result.campaign: result.source})
    title = f"Daily results of {result.agent.name} on {data_name}, in {result.protocol.timezone}"
    value_label = get_value_label(bool(result.value_unit))
    headers = ["date", "budget", "spend", "of budget", "impressions", value_label, "clicks"]
    if result.known_clicks:  # a bid log has the clicks of the logged wins only
        return Table(title, headers[:-1], [row[:-1] for row in rows])
    return Table(title, headers, rows)
