"""Options shared by several commands. A command receives a group of them as one object, such as a `Protocol`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import click

from cli.inputs import DataOptions, split_lists

if TYPE_CHECKING:
    from rtbcore import Budget, Protocol

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

MAX_JOBS = 1024  # more local processes than this is assumed to be a typo


def _group_options(argument: str, build: Callable[..., Any], options: Mapping[str, Decorator]) -> Decorator:
    """Return a decorator that adds `options` to a command and passes their values as the single `argument`.

    `options` are keyed by click's parameter names. `build` creates the argument from their values at run time.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in options}
            arguments[argument] = build(**values)
            return command(**arguments)

        decorated: Command = wrapper
        for option in reversed(list(options.values())):  # decorators apply bottom-up
            decorated = option(decorated)
        return decorated

    return decorate


def parse_columns(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse the KEY=NAME `pairs` of --column into a dict. This is a click callback."""
    columns: dict[str, str] = {}
    for pair in pairs:
        key, separator, name = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"{pair!r} is not KEY=NAME, such as price=win_price")
        first_name = columns.setdefault(key.strip().lower(), name)
        if name != first_name:
            raise click.BadParameter(f"{key} is given twice")
    return columns


_READER_OPTIONS = {
    "columns": click.option(
        "--column",
        "columns",
        metavar="KEY=NAME",
        multiple=True,
        callback=parse_columns,
        help="Map KEY to the file's column NAME, as in price=paid. KEY is click, price, pctr, time, floor, user, "
        "lookalike, advertiser or id; value (expected revenue, to bid on) or revenue (observed); or in a bid log bid, "
        "won, min_bid_to_win or auction_type. In a file with no header, NAME is a 1-based column index.",
    ),
    "per_impression": click.option(
        "--per-impression", is_flag=True, help="The file's prices are per impression, not per thousand."
    ),
    "micros": click.option("--micros", is_flag=True, help="The file's amounts are in micros (millionths)."),
    "advertiser": click.option(
        "--advertiser", metavar="ID|all", help="Keep one advertiser of a log with several, or pool them all."
    ),
    "drop": click.option("--drop", metavar="NAME", multiple=True, help="Exclude this column from the features."),
    "keep": click.option(
        "--keep", metavar="NAME", multiple=True, help="Keep this column as a feature, with its labels even if personal."
    ),
    "time_unit": click.option(
        "--time-unit",
        type=click.Choice(["s", "ms", "us", "ns"], case_sensitive=False),
        help="Read the file's timestamps as counts of this unit, from any epoch.",
    ),
    "time_format": click.option(
        "--time-format", metavar="FORMAT", help="The strptime format of the timestamps, such as '%d/%m/%Y %H:%M'."
    ),
    "max_bad_rows": click.option(
        "--max-bad-rows",
        type=click.IntRange(min=0),
        default=0,
        metavar="N",
        help="Skip up to N malformed rows, and report how many.  [default: 0]",
    ),
}
_DATA_OPTIONS = {
    "campaign": click.option(
        "--campaign", metavar="NAME", multiple=True, help="A stored campaign, or an iPinYou id such as 3358."
    ),
    "source": click.option(
        "--source",
        type=click.Choice(["real", "simulated"], case_sensitive=False),
        help="Require real data, or the synthetic campaign.  [default: real if stored]",
    ),
    "train": click.option(
        "--train", type=click.Path(), metavar="PATH", help="The training log, or an info.json with its totals."
    ),
    "test": click.option("--test", type=click.Path(), metavar="PATH", help="The test log."),
    "log": click.option(
        "--log",
        type=click.Path(),
        metavar="PATH",
        multiple=True,
        help="One log to split into training and test rows: a file, a directory or a quoted glob.",
    ),
    "split": click.option(
        "--split",
        metavar="S",
        help="The share of the log's rows to train on, or the date on which the test split starts.  [default: 0.5]",
    ),
    "include_no_bids": click.option(
        "--include-no-bids", is_flag=True, help="On a bid log, also offer the requests on which the log made no bid."
    ),
}
reading_options = _group_options("reading", dict, _READER_OPTIONS)
data_options = _group_options("inputs", DataOptions, _DATA_OPTIONS | _READER_OPTIONS)


def _parse_budget(share: str | None, money: str | None) -> Budget:
    from rtbcore import Budget

    _require_one_budget_form(share, money)
    return Budget.of(share) if money is None else Budget.money(money)


def _parse_budgets(shares: str | None, money: str | None) -> list[Budget]:
    _require_one_budget_form(shares, money)
    if money is not None:
        return [_parse_budget(share=None, money=amount) for amount in split_lists(money)]
    if shares is not None:
        return [_parse_budget(share, money=None) for share in split_lists(shares)]
    return [_parse_budget(share=None, money=None)]


def _require_one_budget_form(share: str | None, money: str | None) -> None:
    if share is not None and money is not None:
        raise click.UsageError("give --budget or --budget-money, not both")


_SHARE_HELP = (
    "of the cost of all auctions, or of what a bid log spent.  "
    "[default: 1/32; on a bid log 1; under auctionnet the advertiser's own]"
)
_BUDGET_OPTIONS = {
    "share": click.option("--budget", "share", metavar="SHARE", help=f"The budget, as a share {_SHARE_HELP}"),
    "money": click.option(
        "--budget-money", "money", metavar="MONEY", help="The budget as an amount of money, in place of a share."
    ),
}
_BUDGET_LIST_OPTIONS = {
    "shares": click.option("--budget", "shares", metavar="SHARE,...", help=f"The budgets, as shares {_SHARE_HELP}"),
    "money": click.option(
        "--budget-money", "money", metavar="MONEY,...", help="The budgets as amounts of money, in place of shares."
    ),
}
budget_options = _group_options("budget", _parse_budget, _BUDGET_OPTIONS)
budgets_options = _group_options("budgets", _parse_budgets, _BUDGET_LIST_OPTIONS)


_PROTOCOL_OPTIONS = {
    "protocol": click.option(
        "--protocol",
        metavar="NAME",
        help="The rules and budget periods: whole, paper, rlb, zhang, daily or auctionnet.  "
        "[default: whole; auctionnet on its files]",
    ),
    "auction": click.option(
        "--auction",
        type=click.Choice(["second", "first"], case_sensitive=False),
        help="The winner pays the market price (second) or its own bid (first).  "
        "[default: second; on a bid log, each row's own type]",
    ),
    "floors": click.option("--floors", is_flag=True, help="A bid must also beat the floor price in the log."),
    "max_cpc": click.option(
        "--max-cpc", metavar="MONEY", help="A cap on spend per expected click. Under auctionnet, a soft target."
    ),
    "min_roas": click.option(
        "--min-roas", metavar="X", help="The minimum expected revenue per unit of spend. Needs a value column."
    ),
    "max_bid": click.option("--max-bid", metavar="PRICE", help="A cap on every bid, in the log's own price unit."),
    "episodes": click.option(
        "--episodes",
        type=int,
        metavar="N",
        help="The number of episodes per flight; each has one λ.  [default: 100; daily 96; rlb 10; auctionnet 48]",
    ),
    "delay": click.option(
        "--delay",
        type=int,
        default=0,
        metavar="EPISODES",
        help="Delay the agent's feedback on wins and clicks by this many episodes.",
    ),
    "timezone": click.option(
        "--timezone",
        metavar="ZONE",
        help="The time zone of calendar days, and of timestamps without a zone.  [default: UTC]",
    ),
    "carry_over": click.option(
        "--carry-over", is_flag=True, help="Add a day's unspent budget to the next day's, under the protocol daily."
    ),
}


def _build_protocol(protocol: str | None, **market_options: Any) -> Protocol:
    from rtbcore import make_protocol

    by = click.get_current_context().params.get("by") or ""
    if by.lower() in ("day", "hour") and not make_protocol(protocol).uses_calendar_days:
        del market_options["timezone"]  # --timezone then applies only to the breakdown
    return make_protocol(protocol, **market_options)


def protocol_options(exclude: Collection[str] = ()) -> Decorator:
    """Return a decorator that passes --protocol and the market options, except `exclude`, as one `protocol`."""
    included = {name: option for name, option in _PROTOCOL_OPTIONS.items() if name not in exclude}
    return _group_options("protocol", _build_protocol, included)


def plot_option(subject: str) -> Decorator:
    """Return the --plot option, whose help names `subject`."""
    return click.option("--plot", type=click.Path(), metavar="FILE", help=f"Plot {subject} to a PNG, SVG or PDF file.")


class ExecutionOptions(TypedDict):
    """Where a study's runs are executed and stored, as keyword arguments of `Study.run`."""

    out: str | None
    resume: bool
    jobs: int | None
    scheduler: str | None


_EXECUTION_OPTIONS = {
    "out": click.option(
        "--out",
        type=click.Path(),
        metavar="DIR",
        help="Store each run in this directory, and reuse stored runs of built-in agents.",
    ),
    "resume": click.option("--resume", is_flag=True, help="Reuse your own agents' runs in --out too."),
    "jobs": click.option(
        "--jobs",
        type=click.IntRange(1, MAX_JOBS),
        metavar="N",
        help="The number of local processes.  [default: all cores]",
    ),
    "scheduler": click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
}
execution_options = _group_options("execution", ExecutionOptions, _EXECUTION_OPTIONS)

set_option = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Set a parameter of the agent. `rtb agents` lists them.",
)
policies_option = click.option(
    "--policy",
    "policies",
    type=click.Path(),
    metavar="FILE",
    multiple=True,
    help="Add a policy from `rtb train` to the agents.",
)
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="The seed of all random draws.  [default: 0]"
)
seeds_option = click.option(
    "--seeds",
    type=click.IntRange(1),
    default=5,
    metavar="N",
    help="Run each agent with the seeds 0 to N − 1.  [default: 5]",
)
report_option = click.option("--report", type=click.Path(), metavar="FILE", help="Write a report as one HTML file.")
csv_option = click.option(
    "--csv", type=click.Path(), metavar="FILE", help="Write a row for each run to a CSV or Parquet file."
)
baseline_option = click.option(
    "--baseline",
    metavar="NAME",
    help="The agent that the others are compared with.  [default: logged on a bid log, else lin, else the first]",
)
split_option = _DATA_OPTIONS["split"]
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
