"""The columns and notes on budgets and censored prices that `replay`, `sweep` and `compare` share."""

from collections.abc import Mapping, Sequence
from typing import Any

from cli.views.text import UNKNOWN, Table, format_number, format_percent, get_value_label
from rtbcore.utils.display import LOG_EXHAUSTED_LABEL

BudgetMetrics = Mapping[str, Any]  # a row of `Study.by_budget`, or a sweep's best row at one budget

BOUNDS_LABEL = "worst to best case"
MARGINAL_CPC_NOTE = (
    "Marginal CPC is the extra spend per extra expected click, relative to the next smaller budget. "
    "Observed clicks are too few to estimate it."
)
MARGINAL_ROAS_NOTE = "Marginal ROAS is the extra expected revenue per extra spend, relative to the next smaller budget."
CENSORING_NOTE = (
    "Censored prices are imputed, so the optimum is an estimate too. The worst-case and best-case bounds set them all "
    "to their maximum and minimum. A win is unconfirmed if the log cannot show that the bid would have won."
)


def format_bounds(bounds: Sequence[float] | None) -> str:
    """Format the lower and upper `bounds` as "1.234 to 2.345"."""
    return " to ".join(format_number(bound, digits=4) for bound in bounds) if bounds else UNKNOWN


def describe_log_limit(cause: str, is_censored: bool) -> list[str]:
    """Return the notes for a budget that the log cannot evaluate for `cause`. `is_censored` marks unknown prices."""
    limit = "Prices are censored at the logged bids" if is_censored else "The log's inventory is exhausted"
    caveat = "That is a limit of the log: it does not show that a larger budget buys nothing in the real market."
    return [f"{limit}: {cause}.", caveat]


def format_cells(metrics: BudgetMetrics, all_rows: Sequence[BudgetMetrics]) -> dict[str, str]:
    """Return the formatted cells of `metrics`, by header. `all_rows` determine which columns the table has."""
    cells = {
        "budget": metrics["budget_label"],
        "spend": format_number(metrics["spend"], digits=5),
        get_value_label(_is_money(all_rows)): format_number(metrics["value"], digits=4),
    }
    if _is_set_in_any("value_range", all_rows):
        cells[BOUNDS_LABEL] = format_bounds(metrics["value_range"])
        cells["unconfirmed"] = format_percent(metrics["unconfirmed"])
    cells["clicks"] = format_number(metrics["clicks"])
    if _is_money(all_rows):
        cells["expected ROAS"] = format_number(metrics.get("expected_roas"))
        cells["marginal ROAS"] = format_number(metrics.get("marginal_roas"))
    else:
        cells["CPC"] = format_number(metrics["cpc"])
        cells["marginal CPC"] = format_number(metrics["marginal_cpc"])
    if _is_set_in_any("log_ran_out", all_rows):
        cells[""] = LOG_EXHAUSTED_LABEL if metrics["log_ran_out"] else ""
    return cells


def build_table(title: str, rows: Sequence[Mapping[str, str]]) -> Table:
    """Build a table with `title` from `rows`, each of which maps headers to cells."""
    return Table(title, list(rows[0]), [list(row.values()) for row in rows])


def describe_budgets(rows: Sequence[BudgetMetrics]) -> list[str]:
    """Return the notes on the table of `rows`, including the budgets that the log is too limited to evaluate."""
    return describe_budget_columns(rows) + describe_budget_limits(rows)


def describe_budget_columns(rows: Sequence[BudgetMetrics]) -> list[str]:
    """Return up to three notes on the columns of the table of `rows`."""
    lines = []
    if len({row["budget_label"] for row in rows}) > 1:
        lines.append(MARGINAL_ROAS_NOTE if _is_money(rows) else MARGINAL_CPC_NOTE)
    if _is_set_in_any("value_range", rows):
        lines.append(CENSORING_NOTE)
        value_label = get_value_label(_is_money(rows))
        if any(format_number(row["clicks"]) != UNKNOWN for row in rows):
            lines.append(f"Clicks count only the auctions that the logged bids won too, so compare by {value_label}.")
    return lines


def describe_budget_limits(rows: Sequence[BudgetMetrics]) -> list[str]:
    """Return the sentences on the budgets in `rows` that the log is too limited to evaluate."""
    cause = "even the optimum cannot spend it all"
    if is_censored := _is_set_in_any("value_range", rows):
        cause = f"over half of the {get_value_label(_is_money(rows))} won is unconfirmed, or {cause}"
    limited_rows = sorted((row for row in rows if row["log_ran_out"]), key=lambda row: row["budget"])
    if budgets := ", ".join(dict.fromkeys(row["budget_label"] for row in limited_rows)):
        return describe_log_limit(f"at budget {budgets}, {cause}", is_censored)
    return []


def _is_set_in_any(key: str, rows: Sequence[BudgetMetrics]) -> bool:
    return any(row[key] for row in rows)


def _is_money(rows: Sequence[BudgetMetrics]) -> bool:
    return any("expected_roas" in row for row in rows)
