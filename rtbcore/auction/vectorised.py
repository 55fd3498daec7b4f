"""Branchless loops, which Numba vectorises, that total a block of auctions as if the budget were constant.

Under second price no bid is computed. An auction is won if its pCTR exceeds the win boundary, a polynomial in
its price. The loops use 32-bit arithmetic, so they also report whether any outcome was within rounding error.

Every cast matters: Numba widens integer arithmetic to 64 bits, which halves the SIMD lanes.
Run `bench/test_kernel.py` after any change.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import float32, int32, int64, uint32

from rtbcore.auction.formulas import Formula, invert_formula
from rtbcore.auction.rules import Rules, get_price_to_beat
from rtbcore.auction.totals import Totals
from rtbcore.utils.jit import jit, jit_inner

ROUNDING_MARGIN = 12 * 2.0**-24  # relative increase of the boundary; exceeds its float32 rounding error
# The computed boundary is thus up to twice that margin too high, and a float32 ULP is at least 2⁻²⁴ of its value.
AMBIGUOUS_ULPS = 2 * 12 + 2  # a pCTR at most this many ULPs below the boundary may be a win; two are slack
CERTAIN_MARGIN = 2**31  # the margin of an unambiguous outcome

INT32_MAX = 2**31 - 1
ONE_BITS = 0x3F800000  # float32 1.0: as unsigned integers, NaN and all negative numbers are above it
LOW_16_BITS = 0xFFFF
HIGH_16_BITS = -0x10000
REORDER_SUMS = {"reassoc", "contract", "nsz"}  # the fastmath flags that let a sum vectorise


class BlockResult(NamedTuple):
    """The result of a vectorised loop."""

    is_certain: bool  # whether all input was valid and no outcome ambiguous; if not, ignore the other fields
    totals: Totals
    max_pctr: float


class Decision(NamedTuple):
    """The outcome of one auction."""

    won: bool
    paid: int32  # ticks, if it is won
    margin: uint32  # the outcome is certain if this exceeds AMBIGUOUS_ULPS


class WinBoundary(NamedTuple):
    """The pCTR required to win at the price p, as coefficients of 1, p, p² and p³."""

    constant: float32
    linear: float32
    square: float32
    cube: float32


class CappedBoundary(NamedTuple):
    """A win boundary with a maximum price in ticks, set by the bid cap or the remaining budget."""

    boundary: WinBoundary
    max_price: int32


@jit_inner()
def compute_win_boundary(lam: float, formula: Formula, rules: Rules) -> WinBoundary:
    """Return the pCTR, as a polynomial in the price, above which `formula` at `lam` certainly wins."""
    linear, square, cube = invert_formula(formula)
    constant = 0.0
    if get_price_to_beat(0, rules) == 1:  # the bid must reach the next tick: expand the same cubic at p + 1
        constant = linear + square + cube
        linear = linear + 2 * square + 3 * cube
        square = square + 3 * cube
    scale = lam * (1 + ROUNDING_MARGIN)
    return WinBoundary(
        float32(scale * constant), float32(scale * linear), float32(scale * square), float32(scale * cube)
    )


@jit_inner(fastmath=REORDER_SUMS)
def sum_uncapped_wins(pctr: np.ndarray, price: np.ndarray, click: np.ndarray, boundary: WinBoundary) -> BlockResult:
    """Total a block for a `boundary` with no cubic term and no price limit. This is the fastest loop."""
    return sum_block_wins(pctr, price, click, _decide_quadratic, boundary)


@jit_inner(fastmath=REORDER_SUMS)
def sum_capped_wins(
    pctr: np.ndarray, price: np.ndarray, click: np.ndarray, boundary: WinBoundary, max_price: int
) -> BlockResult:
    """Total a block for any `boundary`. Auctions priced above `max_price` ticks are lost."""
    return sum_block_wins(pctr, price, click, _decide_cubic, CappedBoundary(boundary, int32(max_price)))


@jit_inner(fastmath={"contract"})
def _decide_quadratic(row: int, pctr: float, price: int32, boundary: WinBoundary) -> Decision:
    p = float32(price)
    required_pctr = boundary.constant + p * (boundary.linear + p * boundary.square)
    shortfall_ulps = int32(_get_float_bits(required_pctr) - _get_float_bits(pctr))
    # A win has a negative shortfall, which is a very large margin when read as unsigned.
    return Decision(won=shortfall_ulps < 0, paid=price, margin=uint32(shortfall_ulps))


@jit_inner(fastmath={"contract"})
def _decide_cubic(row: int, pctr: float, price: int32, capped: CappedBoundary) -> Decision:
    boundary = capped.boundary
    p = float32(price)
    required_pctr = boundary.constant + p * (boundary.linear + p * (boundary.square + p * boundary.cube))
    shortfall_ulps = int32(_get_float_bits(required_pctr) - _get_float_bits(pctr))
    won = (shortfall_ulps < 0) & (price <= capped.max_price)  # `and` would be a branch
    return Decision(won=won, paid=price, margin=uint32(shortfall_ulps))


@jit(inline="always")
def sum_block_wins(
    pctr: np.ndarray, price: np.ndarray, click: np.ndarray, decide: Callable[..., Decision], parameters: tuple
) -> BlockResult:
    """Total the auctions that `decide(row, pctr, price, parameters)` reports as won. All loops share this."""
    impressions = clicks = int32(0)
    cost_low = cost_high = int32(0)  # each price's 16-bit halves, summed separately to avoid overflow
    value_high = value_low = float32(0)
    min_margin = uint32(CERTAIN_MARGIN)
    max_pctr_bits = uint32(0)
    input_flags = int32(0)  # stays 0 or 1 while every click is, and every price fits 31 bits
    for i in range(len(price)):
        pctr_bits = _get_float_bits(pctr[i])
        clicked = int32(click[i])
        decision = decide(i, pctr[i], int32(price[i]), parameters)
        min_margin = min(min_margin, decision.margin)
        max_pctr_bits = max(max_pctr_bits, uint32(pctr_bits))
        price_too_wide = int64(price[i]) >> 31 != 0
        input_flags = int32(int32(input_flags) | clicked | int32(2 * price_too_wide))
        if decision.won:  # the compiler turns this into a mask
            impressions = int32(int32(impressions) + 1)
            clicks = int32(int32(clicks) + clicked)
            cost_low = int32(int32(cost_low) + (decision.paid & LOW_16_BITS))
            cost_high = int32(int32(cost_high) + (decision.paid >> 16))  # compiles away for 16-bit prices
            pctr_high, pctr_low = _split_mantissa(pctr_bits)
            value_high += pctr_high
            value_low += pctr_low

    totals = Totals(
        impressions=int64(impressions),
        clicks=int64(clicks),
        cost=cost_low + (int64(cost_high) << 16),
        value=np.float64(value_high) + np.float64(value_low),
    )
    # Invalid input is only detected here. The kernel raises the error when it settles the block sequentially.
    is_certain = min_margin > AMBIGUOUS_ULPS and _are_pctrs_valid(max_pctr_bits, pctr) and 0 <= input_flags <= 1
    return BlockResult(is_certain, totals, max_pctr=np.float64(uint32(max_pctr_bits).view(float32)))


@jit_inner()
def is_block_unaffordable(pctr: np.ndarray, price: np.ndarray, max_price: int, checked: bool) -> bool:
    """Return whether all input is valid and every `price` exceeds `max_price` ticks, as after budget exhaustion.

    `pctr` cannot affect the outcome then, and is read only for validation, unless it is already `checked`.
    """
    negative_sentinel = -1  # represents any negative price, which must not be skipped silently
    max_pctr_bits = uint32(0)
    min_price = int32(INT32_MAX)
    for i in range(len(price)):
        price_int32 = int32(max(min(int64(price[i]), INT32_MAX), negative_sentinel))
        min_price = min(min_price, price_int32)
        if not checked:
            max_pctr_bits = max(max_pctr_bits, uint32(_get_float_bits(pctr[i])))
    return bool(_are_pctrs_valid(max_pctr_bits, pctr) and min_price > max(max_price, negative_sentinel))


@jit_inner()
def _get_float_bits(number: float) -> int32:
    """Return the float32 bits of `number` as an integer, which preserves the order of non-negative numbers."""
    return float32(number).view(int32)


@jit_inner()
def _split_mantissa(bits: int32) -> tuple[float32, float32]:
    """Split float32 `bits` into 8 leading significant bits and the rest. Separate sums limit rounding bias."""
    high = int32(bits & HIGH_16_BITS).view(float32)
    return high, int32(bits).view(float32) - high


@jit_inner()
def _are_pctrs_valid(max_bits: uint32, pctr: np.ndarray) -> bool:
    """Return whether `max_bits` shows that all of `pctr` are in 0..1. A float64 above 1 may have rounded to 1."""
    is_float32 = pctr.itemsize == 4
    return bool(max_bits < ONE_BITS or (max_bits == ONE_BITS and is_float32))
