"""The tables of `rtb sweep`."""

from typing import Any

import pandas as pd

from cli.views.budgets import BudgetMetrics, build_table, describe_budgets, format_cells
from cli.views.text import (
    describe_campaigns,
    describe_sources,
    format_number,
    format_percent,
    get_value_label,
    print_lines,
    print_note,
    print_table,
)
from rtbcore import Campaign, Protocol
from rtbcore.protocols.protocol import format_protocol

MAX_ROWS = 40  # about one screen; a larger sweep prints only each budget's best λ


def format_title(frame: pd.DataFrame, campaign: Campaign, protocol: Protocol) -> str:
    """Return the title of the table and the figure of the sweep `frame`."""
    formula = frame["formula"][0]
    if formula != "linear":
        formula += f" with c = {frame['c'][0]:.4g}"
    protocol = protocol.resolve_defaults(campaign)
    terms = format_protocol(protocol.name, protocol.market())
    prices = ", estimated prices" if campaign.test.has_unknown_prices else ""
    return f"Campaign {describe_campaigns(campaign)}, protocol {terms}, formula {formula}{prices}"


def print_sweep(frame: pd.DataFrame, title: str, protocol: Protocol) -> None:
    """Print the (budget, λ) pairs of `frame`, up to MAX_ROWS, followed by each budget's results at its best λ."""
    best = frame[frame["best"]].sort_values("budget", kind="stable")
    is_estimate = "unconfirmed" in frame
    if len(frame) > MAX_ROWS:
        print_note(f"Showing each budget's hindsight-best λ. --out, --plot and --json give all {len(frame):,} pairs.")
        _print_columns(title, _format_columns(best, protocol))
    else:
        _print_columns(title, _format_columns(frame, protocol))

    budgets = [_to_budget_metrics(row) for row in best.to_dict("records")]
    if len(budgets) > 1 or is_estimate:
        data_name = describe_sources({frame["campaign"][0]: frame["source"][0]})
        rows = [format_cells(metrics, budgets) for metrics in budgets]
        print_lines("")
        print_table(*build_table(f"Results by budget on {data_name}, at the best λ in hindsight", rows))
    if lines := describe_budgets(budgets):
        print_lines("", *lines)


def _to_budget_metrics(row: dict[Any, Any]) -> BudgetMetrics:
    """Convert the sweep `row` to the keys of a study's budget row."""
    return row | {"value_range": (row["value_low"], row["value_high"]) if "value_low" in row else None}


def _print_columns(title: str, columns: dict[str, list[str]]) -> None:
    print_table(title, list(columns), zip(*columns.values(), strict=True))


def _format_columns(frame: pd.DataFrame, protocol: Protocol) -> dict[str, list[str]]:
    columns = {
        "budget": list(frame["budget_label"]),
        "λ": [f"{lam:.3e}" for lam in frame["lam"]],
        "impressions": [format_number(count) for count in frame["impressions"]],
        "clicks": [format_number(count) for count in frame["clicks"]],
        "spend": [format_number(spend, digits=5) for spend in frame["spend"]],
        "of budget": [format_percent(share) for share in frame["share_of_budget"]],
        get_value_label("expected_roas" in frame): [format_number(value, digits=4) for value in frame["value"]],
        "of optimum": [format_percent(share) for share in frame["share_of_optimum"]],
    }
    if "expected_roas" in frame:
        columns["expected ROAS"] = [format_number(roas, digits=4) for roas in frame["expected_roas"]]
    if "score" in frame:
        columns["expected score"] = [format_number(score, digits=4) for score in frame["expected_score"]]
        columns["score"] = [format_number(score, digits=4) for score in frame["score"]]
    elif protocol.max_cpc is not None:
        columns["over the cap by"] = [format_percent(share) for share in frame["cpc_overrun"]]
    return columns
