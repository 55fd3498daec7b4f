"""`rtb compete`: several agents in one market."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from cli import options
from cli.compiling import MARKET_STAGES, precompile_in_background
from cli.inputs import split_lists
from cli.views.text import print_json, print_note, show_progress

if TYPE_CHECKING:
    from rtbcore.competition.entrants import Bidder
    from rtbcore.model.market_day import MarketDay


@click.command()
@click.option(
    "--agent",
    "names",
    multiple=True,
    metavar="NAME,...",
    help="The agents. FILE.py:NAME is your own, or a strategy for AuctionNet's interface.",
)
@options.policies_option
@options.set_option
@click.option(
    "--uncapped", multiple=True, metavar="NAME,...", help="The agents that ignore the target cost per conversion."
)
@click.option(
    "--log",
    type=click.Path(),
    metavar="PATH",
    help="AuctionNet's period files: a directory, a zip or a quoted glob.  [default: our simulated market]",
)
@click.option(
    "--days", type=click.IntRange(1), metavar="N", help="Days after the warm-up day.  [default: 4; with --log, all]"
)
@click.option(
    "--seeds", type=click.IntRange(1), metavar="N", help="The number of seeds per day.  [default: one for each agent]"
)
@click.option(
    "--auction",
    type=click.Choice(["second", "first"], case_sensitive=False),
    default="second",
    help="A slot costs the next highest bid (second) or the winner's own (first).  [default: second]",
)
@click.option("--auctions", type=int, metavar="N", help="Auctions per simulated day.  [default: 500,000]")
@click.option(
    "--dynamics",
    type=click.Choice(["blocks", "drift", "cycle"], case_sensitive=False),
    help="How the simulated advertisers' mean pCTRs move: resampled every four hours (blocks), smoothly at random "
    "(drift), or in a daily cycle.  [default: blocks]",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="The seed of the simulated market.  [default: 0]")
@options.report_option
@options.csv_option
@options.plot_option("the day")
@options.json_option
def compete(
    names: tuple[str, ...],
    policies: tuple[str, ...],
    settings: tuple[str, ...],
    uncapped: tuple[str, ...],
    log: str | None,
    days: int | None,
    seeds: int | None,
    auction: str,
    auctions: int | None,
    dynamics: str | None,
    seed: int | None,
    report: str | None,
    csv: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Let agents bid against each other in a simulated market, under AuctionNet's rules.

    The market's advertisers are divided among the agents. Each has a budget and a target cost per conversion, and
    is scored against its hindsight optimum. Agents are fitted on the market's first day.
    """
    from cli.agent_factory import list_agent_files
    from cli.outputs import StudyOutputs
    from cli.views import competition as views
    from cli.views import export
    from rtbcore import Agent, competition

    if not (names or policies):
        raise click.UsageError("Missing option '--agent'.")
    bidders = _build_bidders(split_lists(*names), policies, settings)
    agents = [bidder for bidder in bidders.values() if isinstance(bidder, Agent)]
    outputs = StudyOutputs(report, csv, plot, output_directory=None)
    source_files = [name.rpartition(":")[0] for name in split_lists(*names)]  # FILE.py of agents and strategies
    outputs.validate(inputs=[*filter(None, [log, *source_files]), *policies, *list_agent_files(agents)])
    market = _load_market(log, days, auctions=auctions, dynamics=dynamics, seed=seed)

    labels = {label.lower(): label for label in bidders}
    with show_progress() as progress, precompile_in_background(MARKET_STAGES, "int32", auction == "first"):
        standings = competition.compete(
            bidders,
            market,
            days=days,
            seeds=seeds,
            auction=auction,
            uncapped=[labels.get(name.lower(), name) for name in split_lists(*uncapped)],
            progress=progress,
        )

    if as_json:
        summary = standings.summary_rows()
        print_json({"source": "simulated", "dynamics": standings.dynamics, "runs": standings.runs, "summary": summary})
    else:
        views.print_standings(standings)
    outputs.write_report(lambda: views.render_page(standings))
    outputs.write_tables(standings.frame)
    if plot:
        from rtbcore import figures

        export.write_figure(figures.competition(standings), plot)


def _build_bidders(names: list[str], policies: Sequence[str], settings: Sequence[str]) -> dict[str, Bidder]:
    """Create the agents and AuctionNet strategies in `names`, and load `policies`; return them by label."""
    from cli.agent_factory import find_strategy, load_policy_agents, make_variants
    from rtbcore import InputError

    strategies = {name: strategy for name in names if (strategy := find_strategy(name))}
    agent_names = [name for name in names if name not in strategies]
    if "logged" in map(str.lower, agent_names):
        raise InputError("the agent logged repeats a log's bids, and in a competition there are none to repeat")
    if settings and not agent_names:
        raise InputError("--set changes neither a saved policy nor a strategy for AuctionNet's interface")
    bidders: dict[str, Bidder] = {**make_variants(agent_names, settings)}
    class_names = [*bidders, *(strategy.__name__ for strategy in strategies.values())]
    for name, strategy in strategies.items():  # competition entries all use the name PlayerBiddingStrategy
        bidders[strategy.__name__ if class_names.count(strategy.__name__) == 1 else name] = strategy
    return bidders | load_policy_agents(policies, settings=(), used_labels=bidders)


def _load_market(log: str | None, days: int | None, **simulation_options: Any) -> Sequence[MarketDay]:
    """Read the market from `log`, or else simulate `days` days with the `simulation_options` that are not None."""
    from rtbcore.competition import simulated_market

    if log is None:
        arguments = {"days": days, **simulation_options}
        return simulated_market(**{name: value for name, value in arguments.items() if value is not None})
    for name, value in simulation_options.items():
        if value is not None:
            raise click.UsageError(f"--{name} {value} is for the simulated market, which --log replaces; omit one")

    from rtbcore.data import read_market_days

    return read_market_days(log, note=print_note)
