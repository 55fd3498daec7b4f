"""`clear`: multi-slot auctions among many advertisers with budgets.

A block of auctions is ranked with SIMD instructions, as if the budgets were constant. Its auctions are then settled in
order, and one is ranked again only if a top bid now exceeds its advertiser's budget.

A bid is ranked as one integer key: its ticks in the high bits, and the reversed advertiser index in the low bits. So
the larger key wins, also in a tie, and ranking needs only `min` and `max`.
"""

from __future__ import annotations  # keeps `help` from expanding ArrayLike

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import ArrayLike

from rtbcore.model.log import MAX_TICKS
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit, jit_inner

NO_ADVERTISER = -1  # sentinel advertiser index
NO_RESERVE = -1  # ticks: below every price, so that even a free slot is sold

INDEX_BITS = 15  # low bits of a key; an advertiser index also fits an int16
MAX_INDEX = 2**INDEX_BITS - 1
MAX_BID = 2**47  # ticks, so that a key fits an int64
NO_KEY = -1  # below the key of every bid
MAX_KEY = 2**63 - 1
BLOCK_SIZE = 2048  # auctions: enough to stream each row of bids, and few enough for the keys to stay in cache
RANKS_PER_PASS = 4  # ranks filled by one pass over a block: three slots, and the bid that prices the last
GROUP_SIZE = 4  # advertisers merged in one pass, which saves loading and storing the top keys for each


class Clearing(NamedTuple):
    """The outcome of `clear`. All arrays but the last have one column per auction. Amounts are in ticks."""

    winner: np.ndarray  # by slot: the winning advertiser's index, or -1 if the slot is unsold
    price: np.ndarray  # by slot, if the ad is shown
    top_bidders: np.ndarray  # by slot: the advertiser whose bid ranked there, sold or not; -1 if there was none
    top_bids: np.ndarray  # their bids, clipped to the budget; an extra row has the top losing bid; 0 if none
    budget_left: np.ndarray  # by advertiser


@register_jitable
def clear(
    bids: ArrayLike,
    budgets: ArrayLike,
    exposure: ArrayLike = (1.0,),
    reserve: int = NO_RESERVE,
    first_price: bool = False,
) -> Clearing:
    """Clear auctions in order, among any number of advertisers. It works in Python and in your own `@njit` code.

    Each bid is rounded down to whole ticks, and clipped to its advertiser's remaining budget. The highest bids win the
    slots, and the lower advertiser index wins a tie.

    Args:
        bids: In ticks: one row per advertiser and one column per auction. NaN or a negative number is no bid.
        budgets: Each advertiser's budget in ticks, which may be infinite. The array is not modified.
        exposure: For each slot, the probability that its ad is shown. The winner is charged that fraction of the
            slot's price, rounded up.
        reserve: A slot whose price is at most this many ticks stays unsold. By default there is none.
        first_price: Whether a slot's price is the winner's own bid, instead of the next lower bid.

    Example:
        >>> clear([[5, 1], [3, 4], [2, 2]], budgets=[9, 9, 9], exposure=[1.0, 0.5]).budget_left
        array([6, 6, 8])
    """
    bid_matrix = np.ascontiguousarray(np.asarray(bids))
    budget_array = np.asarray(budgets)
    if bid_matrix.ndim != 2 or budget_array.ndim != 1 or len(bid_matrix) != len(budget_array):
        raise InputError("bids must have a row for each budget, and a column for each auction")
    return _clear(bid_matrix, budget_array, np.asarray(exposure, np.float64), np.int64(reserve), bool(first_price))


@jit()
def _clear(bids: np.ndarray, budgets: np.ndarray, exposure: np.ndarray, reserve: int, first_price: bool) -> Clearing:
    auction_count = bids.shape[1]
    budget_left = _parse_budgets(budgets)
    _validate_exposure(exposure)
    slot_count = len(exposure)
    winner = np.empty((slot_count, auction_count), np.int16)
    top_bidders = np.empty((slot_count, auction_count), np.int16)
    top_bids = np.empty((slot_count + 1, auction_count), np.int64)
    price = top_bids[:-1] if first_price else top_bids[1:]
    outcome = Clearing(winner, price, top_bidders, top_bids, budget_left)

    pass_count = math.ceil((slot_count + 1) / RANKS_PER_PASS)
    keys = np.empty((1 + pass_count * RANKS_PER_PASS) * BLOCK_SIZE, np.int64)
    for start in range(0, auction_count, BLOCK_SIZE):
        end = min(start + BLOCK_SIZE, auction_count)
        _rank_bids(bids, start, end, keys, reserve, outcome)
        stale_auction = _charge_winners(keys, start, end, exposure, outcome)
        while stale_auction < end:
            _rank_bids(bids, stale_auction, stale_auction + 1, keys, reserve, outcome)
            stale_auction = _charge_winners(keys, stale_auction, end, exposure, outcome)
    return outcome


@jit_inner()
def _parse_budgets(budgets: np.ndarray) -> np.ndarray:
    """Validate `budgets`, and return a copy in whole ticks."""
    advertiser_count = len(budgets)
    if advertiser_count > MAX_INDEX:
        raise InputError("len(budgets) is too large; expected at most 32,767 advertisers")
    ticks = np.empty(advertiser_count, np.int64)
    for advertiser in range(advertiser_count):
        if not budgets[advertiser] >= 0:
            raise InputError("budgets contains NaN or a negative number; each budget must be zero or more")
        ticks[advertiser] = MAX_TICKS if budgets[advertiser] >= MAX_TICKS else np.int64(budgets[advertiser])
    return ticks


@jit_inner()
def _validate_exposure(exposure: np.ndarray) -> None:
    if len(exposure) == 0:
        raise InputError("exposure is empty; expected one probability per slot, and at least one slot")
    for probability in exposure:
        if not 0 <= probability <= 1:
            raise InputError("each probability in exposure must be between 0 and 1")


@jit_inner(_nrt=False)
def _rank_bids(bids: np.ndarray, start: int, end: int, keys: np.ndarray, reserve: int, out: Clearing) -> None:
    """Rank auctions `start` to `end` of one block at the current budgets, and write their outcome to `out`.

    Args:
        keys: Flattened rows of BLOCK_SIZE columns. Row 0 exceeds every key, and row k receives the k-th highest.
    """
    count = end - start
    keys = keys[start % BLOCK_SIZE :]
    for i in range(count):
        keys[i] = MAX_KEY
    for row in range(0, len(out.top_bids), RANKS_PER_PASS):
        top = keys[row * BLOCK_SIZE :]
        for offset in range(1, RANKS_PER_PASS + 1):
            for i in range(count):
                top[offset * BLOCK_SIZE + i] = NO_KEY
        for advertiser in range(0, len(bids), GROUP_SIZE):
            _merge_top_keys(top, bids, advertiser, start, end, out.budget_left)

    for rank in range(len(out.top_bids)):
        ranked_keys = keys[(rank + 1) * BLOCK_SIZE :]
        top_bids = out.top_bids[rank, start:end]
        for i in range(count):
            top_bids[i] = _decode_ticks(ranked_keys[i])
    for slot in range(len(out.winner)):
        ranked_keys = keys[(slot + 1) * BLOCK_SIZE :]
        price = out.price[slot, start:end]
        top_bidders = out.top_bidders[slot, start:end]
        winner = out.winner[slot, start:end]
        for i in range(count):
            top_bidders[i] = _decode_advertiser(ranked_keys[i])
            winner[i] = _decode_advertiser(ranked_keys[i]) if price[i] > reserve else NO_ADVERTISER


@jit_inner(_nrt=False)
def _merge_top_keys(
    top: np.ndarray, bids: np.ndarray, first_advertiser: int, start: int, end: int, budget_left: np.ndarray
) -> None:
    """Merge the bids of GROUP_SIZE advertisers into rows 1 to 4 of `top`. Row 0 is an exclusive upper bound."""
    a = _get_bidder(bids, first_advertiser, start, end, budget_left)
    b = _get_bidder(bids, first_advertiser + 1, start, end, budget_left)
    c = _get_bidder(bids, first_advertiser + 2, start, end, budget_left)
    d = _get_bidder(bids, first_advertiser + 3, start, end, budget_left)
    for i in range(end - start):
        key_limit = top[i]
        best = (top[BLOCK_SIZE + i], top[2 * BLOCK_SIZE + i], top[3 * BLOCK_SIZE + i], top[4 * BLOCK_SIZE + i])
        best = _insert_key(best, _encode_key(a, i, key_limit))
        best = _insert_key(best, _encode_key(b, i, key_limit))
        best = _insert_key(best, _encode_key(c, i, key_limit))
        best = _insert_key(best, _encode_key(d, i, key_limit))
        (top[BLOCK_SIZE + i], top[2 * BLOCK_SIZE + i], top[3 * BLOCK_SIZE + i], top[4 * BLOCK_SIZE + i]) = best


class _Bidder(NamedTuple):
    bids: np.ndarray
    max_bid: int  # ticks
    tie_breaker: int  # the low bits of its keys


@jit_inner(_nrt=False, forceinline=True)
def _get_bidder(bids: np.ndarray, advertiser: int, start: int, end: int, budget_left: np.ndarray) -> _Bidder:
    if advertiser >= len(bids):  # Padding for the last group: all its keys are NO_KEY.
        return _Bidder(bids[0, start:end], 0, NO_KEY)
    return _Bidder(bids[advertiser, start:end], min(budget_left[advertiser], MAX_BID), MAX_INDEX - advertiser)


@jit_inner(_nrt=False, forceinline=True)
def _encode_key(bidder: _Bidder, i: int, key_limit: int) -> int:
    """Return the key of `bidder`'s bid in auction `i`, or NO_KEY if it has no bid with a key below `key_limit`."""
    bid = bidder.bids[i]
    key = (np.int64(min(bid, bidder.max_bid)) << INDEX_BITS) + bidder.tie_breaker
    return key if (bid >= 0) & (key < key_limit) else NO_KEY  # `and` would be a branch


@jit_inner(forceinline=True)
def _insert_key(best: tuple[int, int, int, int], key: int) -> tuple[int, int, int, int]:
    """Return the four highest of `best` and `key`, in descending order."""
    first, second, third, fourth = best
    return (max(first, key), max(second, min(first, key)), max(third, min(second, key)), max(fourth, min(third, key)))


@jit_inner(forceinline=True)
def _decode_ticks(key: int) -> int:
    return max(key >> INDEX_BITS, 0)


@jit_inner(forceinline=True)
def _decode_advertiser(key: int) -> int:
    return NO_ADVERTISER if key == NO_KEY else MAX_INDEX - (key & MAX_INDEX)


@jit_inner(_nrt=False)
def _charge_winners(keys: np.ndarray, start: int, end: int, exposure: np.ndarray, out: Clearing) -> int:
    """Charge auctions `start` to `end` in order. Return the index of the first with a stale ranking, or else `end`.

    A ranking is valid if no top bid exceeds its advertiser's remaining budget, since clipping only lowers the others.
    """
    for auction in range(start, end):
        if out.top_bids[0, auction] == MAX_BID:
            raise InputError("each of bids must be below 2**47 ticks, unless its budget clips it")
        for rank in range(len(out.top_bids)):
            key = keys[(rank + 1) * BLOCK_SIZE + auction % BLOCK_SIZE]
            if key != NO_KEY and _decode_ticks(key) > out.budget_left[_decode_advertiser(key)]:
                return auction
        for slot in range(len(exposure)):
            winner = out.winner[slot, auction]
            if winner != NO_ADVERTISER:
                out.budget_left[winner] -= _compute_charge(out.price[slot, auction], exposure[slot])
    return end


@jit_inner(forceinline=True)
def _compute_charge(price: int, exposure: float) -> int:
    """Return the ticks charged for a slot at `price` and `exposure`. Rounding up keeps agents within the optimum."""
    return math.ceil(price * exposure)
