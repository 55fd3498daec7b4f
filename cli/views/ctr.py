"""The table of `rtb ctr`. `quality` is always the result of `learners.ctr.quality`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from cli.views.text import format_number, format_percent, print_table
from rtbcore import Campaign, Log

RATE_DECIMALS = 3  # of a percentage, since click rates are near 0.1%


def print_quality(quality: Mapping[str, Any], title: str) -> None:
    """Print the predicted and observed click rate per pCTR decile under `title`, then the overall metrics."""
    rows = [
        [
            str(index),
            format_percent(decile["predicted"], RATE_DECIMALS),
            format_percent(decile["actual"], RATE_DECIMALS),
            format_number(decile["clicks"]),
        ]
        for index, decile in enumerate(quality["bins"], start=1)
    ]
    print_table(title, ["pCTR decile", "predicted", "observed", "clicks"], rows)
    click.echo(
        f"\nAUC {format_number(quality['auc'])}; log loss {format_number(quality['log_loss'])}; "
        f"calibration (predicted / observed clicks) {format_number(quality['calibration'])}"
    )


def describe_down_sampling(campaign: Campaign) -> str | None:
    """Return a note on which splits of `campaign` are down-sampled, or None if neither is."""
    if (keep_rate := campaign.test.facts.non_clicks_kept) < 1:
        splits = "the whole log"
    elif isinstance(campaign.train, Log) and (keep_rate := campaign.train.facts.non_clicks_kept) < 1:
        splits = "the training split only"
    else:
        return None
    return f"Treated as down-sampled: {splits}, with {keep_rate:g} of the non-clicks kept."
