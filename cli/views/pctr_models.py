"""The output of `rtb compare --pctr`."""

from typing import Any

from cli.views.text import describe_campaigns, format_estimate, format_number, print_lines, print_table
from rtbcore import Campaign
from rtbcore.protocols.protocol import format_protocol
from rtbcore.studies import PctrComparison

LEGEND = (
    "Brackets show 95% intervals, paired by auction. Calibration is summed pCTR / clicks on the test log.",
    "Each model was first calibrated to the training clicks, so its overall scale does not affect the result.",
)
BID_LOG_NOTE = "Only the auctions that the logged bids won were replayed, and a budget share is of their prices."


def print_comparison(comparison: PctrComparison, campaign: Campaign) -> None:
    """Print a row for each agent, budget and model of `comparison` on `campaign`, followed by the verdicts."""
    summary = comparison.summary
    metric_keys = {"calibration": "calibration", "spend": "spend", "clicks": "clicks", "eCPC": "ecpc"}
    if comparison.decided_by == "revenue":
        del metric_keys["eCPC"]
        metric_keys |= {"revenue": "revenue", "ROAS": "roas"}
    rows = [
        [row["agent"], row["budget_label"], row["pctr"], *(format_number(row[key]) for key in metric_keys.values())]
        for row in summary
    ]
    run = comparison.runs[0]
    title = f"pCTR models on {describe_campaigns(campaign)}, protocol {format_protocol(run['protocol'], market=run)}"
    print_table(title, ["agent", "budget", "model", *metric_keys], rows, text_column_count=3)
    verdicts = [_format_verdict(row, comparison.decided_by) for row in summary if row["versus"]]
    print_lines("", *verdicts, "", *LEGEND)
    if campaign.test.is_bid_log:
        print_lines(BID_LOG_NOTE)
    if campaign.test.value is not None:
        print_lines("The agents bid on the models' pCTRs, and not on the campaign's value column.")


def _format_verdict(row: dict[str, Any], decided_by: str) -> str:
    versus = row["versus"]
    verdict = {
        "better": f"{row['pctr']} is better than {versus['pctr']}",
        "worse": f"{row['pctr']} is worse than {versus['pctr']}",
        "unclear": f"{row['pctr']} is indistinguishable from {versus['pctr']}",
    }[versus["verdict"]]
    difference = format_estimate(_format_signed, versus["difference"], versus["interval"], separator=" to ")
    text = f"{row['agent']} at {row['budget_label']}: {verdict}, {decided_by} {difference}"
    if versus["lead_is_bought"]:
        return f"{text}; the one ahead spent more, which may explain its lead."
    return f"{text} (one seed is too few)." if versus["interval"] is None else f"{text}."


def _format_signed(amount: float) -> str:
    return ("-" if amount < 0 else "+") + format_number(abs(amount))
