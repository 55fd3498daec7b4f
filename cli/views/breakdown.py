"""The output of `rtb replay --by`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cli.views.text import NO_CLICKS_NOTE, Table, describe_sources, format_number, format_percent, get_value_label
from rtbcore import Result
from rtbcore.backtest.breakdown import TIME_UNITS

if TYPE_CHECKING:
    import pandas as pd

MAX_GROUPS = 20  # about one screen, together with the main table


@dataclass(frozen=True)
class Breakdown:
    """The metrics of a traced `result`, grouped by the feature or time unit `by`."""

    result: Result
    by: str
    timezone: str | None

    @property
    def legend(self) -> str:
        """The note below the table."""
        assert self.result.trace is not None
        labels = self.result.trace.log.facts.category_labels.get(self.by.strip().lower())
        if labels is not None and not labels.decode() and self._get_timezone() is None:
            return (
                f"No value of {self.by} has a label, since each is rare or may identify a person. "
                f"To show them, read or import the log with --keep {self.by}."
            )
        if self.result.known_clicks:
            return f"Proposed figures are {self.result.agent.name}'s, with one budget shared by all rows."
        if not self.result.has_clicks:
            return NO_CLICKS_NOTE
        if self.result.value_unit:
            return "Expected revenue is the sum of the value column. eCPC is spend per observed click."
        return "CPC is spend per expected click, and eCPC per observed click. Clicks are sparse, so compare by CPC."

    def to_frame(self, top: int | None = None) -> pd.DataFrame:
        """Return `Result.by`, limited to the `top` groups if given."""
        return self.result.by(self.by, timezone=self.timezone, top=top)

    def to_json_fields(self) -> dict[str, Any]:
        """Return the fields that `--json` adds to the result."""
        return {"by": self.by, "breakdown": self.to_frame().to_dict("records")}

    def build_table(self) -> Table:
        """Build the table, with the long tail of a feature merged into one row."""
        rows = [_format_cells(row) for row in self.to_frame(MAX_GROUPS).to_dict("records")]
        data_name = describe_sources({self.result.campaign: self.result.source})
        title = f"{self.result.agent.name} on {data_name}, by {self.by}"
        if timezone := self._get_timezone():
            title += f" ({timezone})"
        return Table(title, [self.by, *list(rows[0])[1:]], [list(row.values()) for row in rows])

    def _get_timezone(self) -> str | None:
        """Return the time zone of the groups, or None if they are not days or hours."""
        assert self.result.trace is not None
        log = self.result.trace.log
        if self.by.lower() not in TIME_UNITS or log.time is None:
            return None
        if self.result.protocol.daily or log.facts.times_are_utc:
            return self.timezone or self.result.protocol.timezone
        return self.timezone or "the log's own time zone"


def _format_bid_log_cells(row: dict[Any, Any]) -> dict[str, str]:
    """Return the logged and the proposed spend and value of `row`, by header."""
    value_label = get_value_label("expected_roas" in row)
    return {
        "group": row["group"],
        "auctions": format_number(row["auctions"]),
        "logged spend": format_number(row["logged_spend"], digits=4),
        "proposed spend": format_number(row["spend"], digits=4),
        "spend share": format_percent(row["share_of_spend"]),
        f"logged {value_label}": format_number(row["logged_value"]),
        f"proposed {value_label}": format_number(row["value"]),
    }


def _format_cells(row: dict[Any, Any]) -> dict[str, str]:
    """Return the formatted cells of `row`, by header."""
    if "logged_spend" in row:
        return _format_bid_log_cells(row)
    cells = {
        "group": row["group"],
        "auctions": format_number(row["auctions"]),
        "wins": format_number(row["impressions"]),
        "win rate": format_percent(row["win_rate"]),
        "spend": format_number(row["spend"], digits=4),
        "spend share": format_percent(row["share_of_spend"]),
        get_value_label("expected_roas" in row): format_number(row["value"]),
    }
    if "expected_roas" in row:
        cells["expected ROAS"] = format_number(row["expected_roas"])
    else:
        cells["CPC"] = format_number(row["cpc"])
    cells["clicks"] = format_number(row["clicks"])
    cells["eCPC"] = format_number(row["ecpc"])
    if "revenue" in row:
        cells["revenue"] = format_number(row["revenue"])
        cells["ROAS"] = format_number(row["roas"])
    return cells
