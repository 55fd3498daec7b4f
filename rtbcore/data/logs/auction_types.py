"""Determines the auction type of each row of a bid log, from its type column or from the ratio of price to bid."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rtbcore.data.logs.units import find_min_scale
from rtbcore.data.tables.schema import MAX_SHOWN_CHARACTERS, NULL_VALUES, normalize_name
from rtbcore.stats.row_sampling import sample_row_indices
from rtbcore.utils.errors import InputError

UNSTATED, FIRST, SECOND = range(3)  # OpenRTB's codes
# Normalized, and without the words "auction" and "price".
CODE_BY_NAME = {
    **dict.fromkeys(("1", "first", "1st", "fp", "fpa", "1p"), FIRST),
    **dict.fromkeys(("2", "second", "2nd", "sp", "spa", "2p", "secondplus", "vickrey"), SECOND),
}
FIRST_PRICE_SHARE = 0.95  # of the wins, that paid one ratio of their bids in a first-price log
MIN_SPIKE_SHARE = 0.05  # of the wins; a smaller spike at one ratio does not make a log mixed
MIN_SPIKE_WINS = 10
MIN_SPIKE_CONTRAST = 4  # the wins at the spike's ratio, over those at an adjacent ratio
MAX_ROUNDING = 0.5 + 1e-6  # in ticks, between a rounded price and its bid
RATIO_TOLERANCE = 0.002  # relative, beyond the rounding of the price
MAX_SAMPLED_WINS = 20_000
MIN_WINS_PER_VALUE = 5  # on average, in a column that determines the type; ids would fit any types
MAX_UNRESOLVED_SHARE = 0.02  # of the bids, that may have a value of such a column that no win has

# Yields the name and the codes by row of each column that may determine the type.
CandidateColumns = Callable[[], Iterable[tuple[str, np.ndarray]]]


class Payments(NamedTuple):
    """A sample of the wins with a price, and those of them that paid a fixed ratio of their bid."""

    rows: np.ndarray  # indices into the log
    is_proportional: np.ndarray  # for each of `rows`
    ratio: float = 1.0  # of price to bid; below 1 if the prices are net of a fee
    is_mixed: bool = False  # whether the ratios have a spike beside a spread

    @property
    def proportional_share(self) -> float:
        """The fraction of the wins that paid `ratio` of their bid."""
        return float(self.is_proportional.mean()) if len(self.rows) else 0.0


def analyze_payments(bid: np.ndarray, paid: np.ndarray, rows: np.ndarray) -> Payments:
    """Find the spike in the ratio of `paid` to `bid` among the wins at the indices `rows`, whose amounts are positive.

    A spike counts only if its prices vary with the bids: a constant bid that often pays one floor has none.
    Without a spike, the proportional wins are those that paid their own bid.
    """
    if len(rows) > MAX_SAMPLED_WINS:
        rows = rows[sample_row_indices(len(rows), MAX_SAMPLED_WINS)]
    bids, prices = bid[rows].astype(np.float64), paid[rows].astype(np.float64)
    tick = 1 / find_min_scale(prices)
    own_bid = Payments(rows, np.abs(bids - prices) <= MAX_ROUNDING * tick)
    if len(rows) < MIN_SPIKE_WINS or own_bid.proportional_share >= FIRST_PRICE_SHARE:
        return own_bid

    # Each price, rounded down or to the nearest tick, allows an interval of ratios. The mode lies in the most.
    lows = (prices * (1 - RATIO_TOLERANCE) - tick / 2) / bids
    highs = (prices * (1 + RATIO_TOLERANCE) + tick) / bids
    starts = np.sort(lows)
    overlap_counts = np.arange(len(rows)) - np.sort(highs).searchsorted(starts)
    mode = min(starts[overlap_counts.argmax()], 1.0)

    def match_ratio(offset: float) -> np.ndarray:
        ratios = mode + offset * (highs - lows)
        return (lows <= ratios) & (ratios <= highs)

    in_spike = match_ratio(0)
    spike_count, adjacent_count = in_spike.sum(), max(match_ratio(-1.5).sum(), match_ratio(1.5).sum())
    if spike_count < max(MIN_SPIKE_WINS, MIN_SPIKE_SHARE * len(rows), MIN_SPIKE_CONTRAST * (adjacent_count + 1)):
        return own_bid
    low_price, high_price = np.quantile(prices[in_spike], (0.1, 0.9))
    if high_price - low_price <= 6 * (tick + RATIO_TOLERANCE * high_price):
        return own_bid
    has_fee = np.mean(highs[in_spike] >= 1) < FIRST_PRICE_SHARE
    ratio = float(np.median(prices[in_spike] / bids[in_spike])) if has_fee else 1.0
    return Payments(rows, in_spike, ratio, is_mixed=bool(in_spike.mean() < FIRST_PRICE_SHARE))


def parse_auction_types(names: Sequence[str], indices: np.ndarray) -> np.ndarray:
    """Return `FIRST`, `SECOND` or `UNSTATED` for each row of a type column, given as `indices` into `names`."""
    codes = np.full(len(names), UNSTATED, np.uint8)
    for index in np.flatnonzero(np.bincount(indices)).tolist():
        if (name := names[index]) and name not in NULL_VALUES:
            code = CODE_BY_NAME.get(normalize_name(name).replace("auction", "").replace("price", ""))
            if code is None:
                raise InputError(
                    f"an auction type is {name[:MAX_SHOWN_CHARACTERS]!r}, but must be 1 or first, or 2 or second; "
                    'remove such rows, or leave the column out with `columns={"auction_type": ""}`'
                )
            codes[index] = code
    return codes.take(indices)


def resolve_auction_types(
    bid: np.ndarray, paid: np.ndarray, payments: Payments, candidates: CandidateColumns
) -> tuple[str, np.ndarray] | None:
    """Return the name of one of `candidates` that determines the type in a mixed log, and the first-price mask.

    Its values must divide the wins of `payments` into a first-price and a second-price group, and cover the losses.
    """
    for name, codes in candidates():
        values, groups = np.unique(codes[payments.rows], return_inverse=True)
        if len(values) * MIN_WINS_PER_VALUE > len(groups):
            continue
        is_first_value = np.bincount(groups, payments.is_proportional) > np.bincount(groups) / 2
        is_first = is_first_value[groups]
        if not is_first.any() or is_first.all() or payments.is_proportional[is_first].mean() < FIRST_PRICE_SHARE:
            continue
        others = analyze_payments(bid, paid, payments.rows[~is_first])
        if others.is_mixed or others.proportional_share >= FIRST_PRICE_SHARE:
            continue
        indices = values.searchsorted(codes).clip(max=len(values) - 1)
        has_wins = values[indices] == codes
        if np.mean(~has_wins[bid > 0]) <= MAX_UNRESOLVED_SHARE:
            return name, np.where(has_wins, is_first_value[indices], is_first.mean() > 0.5)
    return None
