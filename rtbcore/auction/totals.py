"""The totals won over a sequence of auctions."""

from typing import NamedTuple

from rtbcore.utils.jit import jit_inner


class Totals(NamedTuple):
    """Sums over the auctions won."""

    impressions: int
    clicks: int
    cost: int  # ticks
    value: float  # the sum of their pCTRs


ZERO_TOTALS = Totals(impressions=0, clicks=0, cost=0, value=0.0)


@jit_inner()
def add_totals(a: Totals, b: Totals) -> Totals:
    """Return the field-wise sum of `a` and `b`. Callable from Python and from compiled code."""
    return Totals(a.impressions + b.impressions, a.clicks + b.clicks, a.cost + b.cost, a.value + b.value)
