"""Censored prices: the range in which each row's market price is known to lie."""

from typing import NamedTuple

import numpy as np

from rtbcore.model.log import MAX_TICKS, Log

UNBOUNDED = MAX_TICKS


class PriceRanges(NamedTuple):
    """Inclusive bounds on each auction's price, in ticks. They are equal where the price is known."""

    low: np.ndarray
    high: np.ndarray  # UNBOUNDED for a lost auction

    @property
    def known(self) -> np.ndarray:
        return self.low == self.high

    def get_finite_bounds(self) -> np.ndarray:
        """Return each row's known price, or else the finite bound that its bid gives."""
        return np.where(self.high == UNBOUNDED, self.low, self.high)


def get_price_ranges(log: Log) -> PriceRanges:
    """Return the price bounds of `log`: above the logged bid for a loss, and at most the bid for a first-price win."""
    price = log.price.astype(np.int64)
    if log.bid is None or log.won is None or log.price_known is None:
        return PriceRanges(price, price)
    bid = log.bid.astype(np.int64)
    return PriceRanges(
        low=select_branchless(log.price_known, price, select_branchless(log.won, 0, bid + 1)),
        high=select_branchless(log.price_known, price, select_branchless(log.won, bid, UNBOUNDED)),
    )


def select_branchless(flags: np.ndarray, if_one: np.ndarray | int, if_zero: np.ndarray | int) -> np.ndarray:
    """Return `np.where(flags, if_one, if_zero)` for integers and `flags` of 0 or 1, without branch mispredictions."""
    selected = np.subtract(if_one, if_zero)  # unsigned numbers may wrap around here, and the sum wraps them back
    selected *= flags
    selected += if_zero
    return selected


def get_competitor_ranges(ranges: PriceRanges, floor: np.ndarray) -> PriceRanges:
    """Return the bounds of the highest competing bid, where the price in `ranges` is the maximum of it and `floor`.

    A price at the floor censors lower competing bids, and a loss below the floor gives no information on them.
    """
    censored_by_floor = (ranges.low <= floor) & (floor <= ranges.high)
    return PriceRanges(np.where(censored_by_floor, 0, ranges.low), ranges.high)
