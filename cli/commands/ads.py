"""`rtb ads`: rank ads, or compare ad agents on known click rates, a click table or logged traffic."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from click.core import ParameterSource

from cli import options
from cli.inputs import split_lists
from cli.views.text import format_number, print_json, print_note, show_progress

if TYPE_CHECKING:
    from cli.views.ads import Comparison
    from learners.bandits.ad_files import Traffic
    from learners.bandits.ad_report import AdReport

THESIS_AGENTS = "thompson,thompson-thesis,ucb,epsilon-greedy,softmax,random"
DEFAULT_IMPRESSIONS = 10_000  # the shortest horizon in the thesis
DEFAULT_CONDITIONS = {"delay": 0, "batch": 1, "drift": 0}  # immediate feedback, stationary click rates
RANKING = "ranking"  # a pseudo-agent, so that --set can reach the ranking's parameters
MIN_KEPT_ROWS_PER_AD = 10  # with fewer accepted rows, an agent is still in its initial exploration


class AdsOptions(NamedTuple):
    """The options that apply to every kind of input."""

    name: str  # of the data
    source: str  # "real" or "simulated"
    agents: Sequence[str]  # as --agent gives them
    settings: Sequence[str]
    impressions: int | None
    runs: int
    seed: int
    conditions: dict[str, Any]  # delay, batch and drift
    plot: str | None
    report: str | None
    as_json: bool

    @property
    def changed_conditions(self) -> dict[str, Any]:
        """The conditions that differ from their defaults."""
        return {name: value for name, value in self.conditions.items() if value != DEFAULT_CONDITIONS[name]}

    def describe_runs(self, impression_count: int) -> dict[str, Any]:
        """Return the JSON fields that describe runs of `impression_count` impressions."""
        runs = {"impressions": impression_count, "runs": self.runs, "seed": self.seed, **self.conditions}
        return {"data": self.name, "source": self.source, **runs}


@click.command()
@click.option(
    "--scenario", metavar="NAME", help="Simulate a built-in set of ads: exponential, normal, uniform, weibull or rare."
)
@click.option("--ctr", metavar="P,P,...", help="Simulate ads with these click rates.")
@click.option("--log", type=click.Path(), metavar="PATH", help="Counts by ad, a log of ad and click, or a click table.")
@click.option(
    "--column",
    "columns",
    metavar="KEY=NAME",
    multiple=True,
    callback=options.parse_columns,
    help="Map KEY to the file's column NAME. KEY is ad, click, impressions, cost, propensity or breakdown. "
    "In a file with no header, NAME is a 1-based column index.",
)
@click.option("--by", metavar="COLUMN", help="Rank the ads separately for each value of COLUMN, such as a campaign.")
@click.option(
    "--agent",
    "names",
    metavar="NAME,...",
    multiple=True,
    help=f"The agents that choose the ads.  [default: {THESIS_AGENTS}; on counts, none]",
)
@click.option(
    "--impressions",
    type=click.IntRange(1),
    metavar="N",
    help="The horizon of a simulated run.  [default: 10000, or a click table's rows]",
)
@click.option("--runs", type=click.IntRange(1), default=100, metavar="R", help="Simulate R runs.  [default: 100]")
@click.option("--delay", type=click.IntRange(0), default=0, metavar="N", help="Delay feedback by N impressions.")
@click.option("--batch", type=click.IntRange(1), default=1, metavar="N", help="Deliver feedback in batches of N.")
@click.option(
    "--drift",
    type=click.FloatRange(0),
    default=0.0,
    metavar="SD",
    help="Let the click rates drift randomly, with this standard deviation of their log odds.",
)
@click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, help="Set KEY for each agent that has it.")
@options.plot_option("the ads or the runs")
@options.report_option
@options.seed_option
@options.json_option
def ads(
    scenario: str | None,
    ctr: str | None,
    log: str | None,
    columns: dict[str, str],
    by: str | None,
    names: tuple[str, ...],
    impressions: int | None,
    runs: int,
    settings: tuple[str, ...],
    plot: str | None,
    report: str | None,
    seed: int,
    as_json: bool,
    **conditions: Any,
) -> None:
    """Find the best ad, and choose which to show next.

    On counts, or a log of ad and click, it gives each ad's probability of being best, and with --agent it simulates
    the next impressions. On any other input it compares Thompson sampling with other bandit algorithms. The agent
    thompson-discounted tracks click rates that drift.
    """
    from cli.outputs import Output, validate_outputs
    from cli.views import export
    from learners.bandits.ad_files import ClickTable, Traffic, read_ads

    if sum(option is not None for option in (scenario, ctr, log)) != 1:
        raise click.UsageError("give one of --scenario, --ctr and --log")
    if by is not None:
        columns = columns | {"by": by}
    if columns and log is None:
        raise click.UsageError("--column and --by are for --log")
    _parse_agent_params(names or [THESIS_AGENTS], settings, with_ranking=log is not None)  # validate before a slow read
    validate_outputs(Output(plot, export.IMAGE_SUFFIXES), Output(report, export.HTML_SUFFIXES), inputs=[log])
    request = AdsOptions(
        name=(scenario or "your rates") if log is None else Path(log).absolute().name,
        source="simulated" if log is None else "real",
        agents=names,
        settings=settings,
        impressions=impressions,
        runs=runs,
        seed=seed,
        conditions=conditions,
        plot=plot,
        report=report,
        as_json=as_json,
    )
    if log is None:
        _simulate_agents(request, scenario if ctr is None else _parse_rates(ctr), impressions or DEFAULT_IMPRESSIONS)
        return

    with show_progress() as progress:
        data = read_ads(log, columns, note=print_note, progress=progress)
    if isinstance(data, ClickTable):
        _simulate_agents(request, data.clicks, impressions or len(data.clicks), data.labels)
    elif isinstance(data, Traffic):
        _evaluate_agents(request, data)
    else:
        _rank_ads(request, data)


def _rank_ads(request: AdsOptions, report: AdReport) -> None:
    """Rank the ads of `report`, or of each of its groups, and simulate the agents of `request` from there."""
    from cli.views import ad_ranking as views
    from cli.views.ads import describe_ads
    from learners.bandits import rank_ads, simulate_onward

    runs_given = click.get_current_context().get_parameter_source("runs") != ParameterSource.DEFAULT
    if not request.agents and (request.impressions or runs_given or request.changed_conditions):
        raise click.UsageError("on counts, --impressions, --runs, --delay, --batch and --drift need an --agent")
    agents = _parse_agent_params(request.agents, request.settings, with_ranking=True)
    ranking_params = agents.pop(RANKING)
    impressions = request.impressions or DEFAULT_IMPRESSIONS
    subject = describe_ads(request.name, request.source)

    ranking_views = []
    documents = []
    for group_name, group in (report.groups or {"": report}).items():
        ranking = rank_ads(group, **ranking_params)
        with show_progress() as progress:
            kwargs = {"seed": request.seed, "progress": progress, **request.conditions}
            summaries = [
                simulate_onward(name, ranking, impressions, request.runs, **kwargs, **params)
                for name, params in agents.items()
            ]
        table = views.build_simulation_table(summaries, request.runs, impressions, request.changed_conditions)
        title = f'{subject}, in "{group_name}"' if report.groups else subject
        view = views.build_ranking_view(title, group, ranking, table if agents else None)
        ranking_views.append(view)
        header = request.describe_runs(impressions) if agents else {"data": request.name, "source": request.source}
        documents.append(
            header | view.summary | ({"agents_source": "simulated", "agents": summaries} if agents else {})
        )

    views.write_files(subject, ranking_views, list(report.groups), request.plot, request.report)
    if not request.as_json:
        views.print_rankings(ranking_views)
    elif report.groups:
        groups = [{"name": name, **document} for name, document in zip(report.groups, documents, strict=True)]
        print_json(header | {"metric": report.metric, "groups": groups})
    else:
        print_json(documents[0])


def _simulate_agents(request: AdsOptions, ads: Any, impressions: int, labels: list[str] | None = None) -> None:
    """Simulate the agents of `request` for `impressions` on `ads` with known click rates (see `run_ads`)."""
    from cli.views import ads as views
    from learners.bandits import run_ads

    agents = _parse_agent_params(request.agents or [THESIS_AGENTS], request.settings)
    with show_progress() as progress:
        kwargs = {"seed": request.seed, "progress": progress, **request.conditions}
        results = [run_ads(name, ads, impressions, request.runs, **kwargs, **params) for name, params in agents.items()]
    subject = views.describe_ads(request.name, request.source)
    comparison = views.build_simulated_comparison(subject, results, labels, request.changed_conditions)
    _output_comparison(request, comparison, impressions)


def _evaluate_agents(request: AdsOptions, traffic: Traffic) -> None:
    """Evaluate the agents of `request` off-policy on the logged `traffic`."""
    from cli.views import ads as views
    from learners.bandits import evaluate_logged

    row_count = len(traffic.click)
    if request.plot or request.impressions not in (None, row_count) or request.changed_conditions:
        raise click.UsageError(
            "logged traffic takes no --plot, --impressions, --delay, --batch or --drift; "
            "to rank its ads, add --column propensity="
        )
    agents = _parse_agent_params(request.agents or [THESIS_AGENTS], request.settings)
    columns = (traffic.item, traffic.click, traffic.propensity)
    with show_progress() as progress:
        summaries = [
            evaluate_logged(name, *columns, request.runs, seed=request.seed, progress=progress, **params)
            for name, params in agents.items()
        ]
    subject = views.describe_ads(request.name, request.source)
    _output_comparison(request, views.build_logged_comparison(subject, summaries, traffic.click.mean()), row_count)

    max_kept = max(summary["kept"] for summary in summaries)
    if max_kept < MIN_KEPT_ROWS_PER_AD * len(traffic.labels):
        print_note(
            f"The smallest propensity is {traffic.propensity.min():.2g}, so about "
            f"{format_number(max_kept, digits=2)} of {row_count:,} rows are kept: "
            "the estimates are of agents that are still in their initial exploration."
        )
    print_note("To see which of its ads is best, add --column propensity=")


def _output_comparison(request: AdsOptions, comparison: Comparison, impressions: int) -> None:
    from cli.views import ads as views

    views.write_files(comparison, request.plot, request.report)
    if request.as_json:
        print_json({**request.describe_runs(impressions), "agents": comparison.summaries})
    else:
        views.print_comparison(comparison)


def _parse_rates(text: str) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    try:
        return [float(part.removesuffix("%")) / 100 if part.endswith("%") else float(part) for part in parts]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list such as 0.01,0.02 or 1%,2%", param_hint="--ctr") from None


def _parse_agent_params(
    name_lists: Sequence[str], settings: Sequence[str], with_ranking: bool = False
) -> dict[str, dict[str, Any]]:
    """Return the parsed `settings` of each agent in `name_lists`, and of RANKING if `with_ranking`."""
    from cli.agent_factory import assign_settings, parse_value
    from learners.bandits.agent import parameters

    names = [name.lower() for name in split_lists(*name_lists)]
    defaults = {name: parameters(name) for name in names}
    if with_ranking:
        defaults[RANKING] = {"fit_prior": False}
    params: dict[str, dict[str, Any]] = {name: {} for name in defaults}
    for name, raw_values in assign_settings(settings, defaults).items():
        for key, text in raw_values.items():
            value_type = bool if isinstance(defaults[name][key], bool) else float
            params[name][key] = parse_value(key, text, value_type)
    return params
