"""The table of `rtb price`."""

from __future__ import annotations

import numpy as np

from cli.views.text import format_percent, print_lines, print_table
from rtbcore.prices.quality import PriceQuality


def print_quality(quality: PriceQuality, title: str) -> None:
    """Print the ANLP of the price model and of the pooled histogram under `title`, then the features used."""
    rows = [["ANLP, in steps of 1", f"{quality.anlp:.3f}", f"{quality.anlp_pooled:.3f}"]]
    if quality.tick != 1:
        label = f"ANLP, in steps of {np.format_float_positional(quality.tick)}"
        rows.append([label, f"{quality.anlp_by_tick:.3f}", f"{quality.anlp_pooled_by_tick:.3f}"])
    print_table(title, ["", "price model", "pooled histogram"], rows)
    print_lines("", "ANLP is the mean of −ln P(the true price): lower is better.")
    print_lines(f"Features used: {', '.join(quality.features) or 'none; no feature predicts the price'}.")


def describe_censoring(quality: PriceQuality) -> str:
    """Return a note on how the censored prices of a bid log affect the ANLP in `quality`."""
    return (
        f"In this bid log, {format_percent(quality.unknown_prices / quality.auctions)} of the test prices are "
        "censored. Each of those is scored by the probability of its range, above the bid or at most the bid. "
        "So this ANLP is lower than that of a log with every price."
    )
