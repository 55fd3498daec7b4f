"""The vectorised loop for first price, where the winner pays its own bid rounded down.

Each bid must therefore be exact to the tick. The loop finds the integer nearest to the bid, and then, in higher
precision, the sign of the residual. As in `vectorised.py`, every cast matters. So does the order of operations: the
CPU pipelines few auctions, so work that does not depend on a root is scheduled in parallel with it.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype, from_dtype
from numpy import float32, float64, int32, uint32

from rtbcore.auction.formulas import LINEAR, ORTB1, ORTB2, Formula, compute_formula_bid
from rtbcore.auction.rules import Rules, get_min_winning_bid
from rtbcore.auction.totals import ZERO_TOTALS
from rtbcore.auction.vectorised import CERTAIN_MARGIN, REORDER_SUMS, BlockResult, Decision, sum_block_wins
from rtbcore.utils.jit import jit_inner

# Upper bounds on the rounding error of the residual.
LINEAR_TOLERANCE = 2.0**-44  # per tick of the bid
ORTB1_TOLERANCE = 2.0**-20  # per tick of the bid
ORTB2_TOLERANCE = 2.0**-42  # relative to the two amounts compared

MAX_FLOAT32_BID = 2**20  # up to here a float32 resolves an eighth of a tick, enough to find the nearest
MAX_FLOAT32_ORTB2_BID = 2**17  # likewise, after the rounding errors of ORTB2's two roots
MAX_ORTB2_RATIO = 1e6  # of the bid to c, whose sixth power must fit a float32
MAX_BID = 2**30  # fits an int32 with slack

# A float32's bits approximate 2²³ × (its logarithm + 127). So this constant minus a third of a number's bits is within
# 3.5% of 1 / ∛number. The 0.05 centres that error.
INVERSE_CUBE_ROOT_BITS = float32(4 / 3 * (127 - 0.05) * 2**23)


class BidLimits(NamedTuple):
    """The constraints that the rules put on a whole bid, in ticks."""

    cap: int32
    losing_margin: int32  # a bid of the price plus this still loses: −1 if a tie wins, and otherwise 0


class BidCoefficients(NamedTuple):
    """The coefficients of a linear or ORTB1 bid. Each `*_error` is the rounding error of the preceding field."""

    slope: float  # 1 / λ; for ORTB1, c / λ
    slope_error: float
    c: float
    two_c: float  # rounded down
    two_c_error: float
    tolerance: float
    limits: BidLimits


class Ortb2Coefficients(NamedTuple):
    """The coefficients of an ORTB2 bid, whose cubes need float64's range."""

    slope: float64  # c² / λ
    c_squared: float64
    nearest_bids: np.ndarray  # by row
    limits: BidLimits


@jit_inner(fastmath=REORDER_SUMS, _nrt=True)
def sum_first_price_wins(
    pctr: np.ndarray, price: np.ndarray, click: np.ndarray, lam: float, formula: Formula, rules: Rules
) -> BlockResult:
    """Total a block of first-price auctions for `formula` at `lam`, as if the budget were constant."""
    limits = BidLimits(cap=int32(min(rules.cap, MAX_BID)), losing_margin=int32(get_min_winning_bid(0, rules) - 1))
    float_type = type(_get_common_float_zero(pctr, price))  # float32 for 16-bit prices, and otherwise float64
    is_float32 = float_type(1 + 2.0**-30) == 1  # only a float64 distinguishes the two
    max_bid = float(MAX_FLOAT32_BID if is_float32 else MAX_BID)

    c = 0.0 if formula.kind == LINEAR else formula.c
    slope = 1 / lam if formula.kind == LINEAR else c / lam
    rounded_slope = float_type(slope)
    whole_two_c = np.floor(2 * c)
    coefficients = BidCoefficients(
        slope=rounded_slope,
        slope_error=float_type(slope - rounded_slope),
        c=float_type(c),
        two_c=float_type(whole_two_c),
        two_c_error=float_type(2 * c - whole_two_c),
        tolerance=float_type(LINEAR_TOLERANCE if formula.kind == LINEAR else ORTB1_TOLERANCE),
        limits=limits,
    )
    if formula.kind == LINEAR:
        block = sum_block_wins(pctr, price, click, _decide_linear, coefficients)
    elif formula.kind == ORTB1:
        block = sum_block_wins(pctr, price, click, _decide_ortb1, coefficients)
    elif formula.kind == ORTB2:
        # In one loop with the residual, the roots' latency would leave the CPU mostly idle.
        nearest_bids = np.empty(len(pctr), float_type)
        _write_nearest_ortb2_bids(pctr, float_type(1 / (c * lam)), float_type(c), nearest_bids)
        ortb2_coefficients = Ortb2Coefficients(c * slope, c * c, nearest_bids, limits)
        block = sum_block_wins(pctr, price, click, _decide_ortb2, ortb2_coefficients)
        max_bid = min(MAX_FLOAT32_ORTB2_BID if is_float32 else MAX_BID, c * MAX_ORTB2_RATIO)
    else:  # The formula has no vectorised loop.
        return BlockResult(is_certain=False, totals=ZERO_TOTALS, max_pctr=1.0)

    # A root is at most the bid + c.
    is_certain = block.is_certain and compute_formula_bid(block.max_pctr, lam, formula) + c < max_bid
    return BlockResult(is_certain, block.totals, block.max_pctr)


@jit_inner()
def _decide_linear(row: int, pctr: float, price: int32, coefficients: BidCoefficients) -> Decision:
    """Decide one auction for the linear formula, which bids at least n unless pCTR / λ − n is negative."""
    typed_pctr = type(coefficients.slope)(pctr)
    nearest = np.rint(typed_pctr * coefficients.slope)
    # Fused, the last step could underflow to −0, which would count as negative.
    residual = _fma(typed_pctr, coefficients.slope, -nearest) + typed_pctr * coefficients.slope_error
    error_slack = _fma(-nearest, coefficients.tolerance, abs(residual))
    return _decide_rounded_bid(nearest, residual, error_slack, price, coefficients.limits)


@jit_inner()
def _decide_ortb1(row: int, pctr: float, price: int32, coefficients: BidCoefficients) -> Decision:
    """Decide one auction for ORTB1, which bids at least n unless pCTR × c / λ − n(n + 2c) is negative."""
    typed_pctr = type(coefficients.slope)(pctr)
    product = typed_pctr * coefficients.slope
    product_error = _fma(typed_pctr, coefficients.slope_error, _fma(typed_pctr, coefficients.slope, -product))
    nearest = np.rint(np.sqrt(_fma(typed_pctr, coefficients.slope, coefficients.c * coefficients.c)) - coefficients.c)
    correction = _fma(-nearest, coefficients.two_c_error, product_error)
    residual = _fma(-nearest, nearest + coefficients.two_c, product) + correction
    error_slack = _fma(-nearest, coefficients.tolerance, abs(residual))
    return _decide_rounded_bid(nearest, residual, error_slack, price, coefficients.limits)


@jit_inner(fastmath={"contract"}, _nrt=False, forceinline=True)
def _decide_ortb2(row: int, pctr: float, price: int32, coefficients: Ortb2Coefficients) -> Decision:
    """Decide one auction for ORTB2, which bids at least n unless 2 × pCTR × c² / λ − n(n² + 3c²) is negative."""
    nearest = float64(coefficients.nearest_bids[row])
    required = nearest * (nearest * nearest + 3 * coefficients.c_squared)
    residual = 2 * coefficients.slope * float64(pctr) - required
    error_slack = abs(residual) - required * ORTB2_TOLERANCE
    return _decide_rounded_bid(nearest, residual, error_slack, price, coefficients.limits)


@jit_inner(fastmath={"contract"}, _nrt=False)
def _write_nearest_ortb2_bids(pctr: np.ndarray, slope: float, c: float, out: np.ndarray) -> None:
    """Write to `out` the integer nearest to each ORTB2 bid, computed in the type of `c`. `slope` is 1 / (cλ).

    By Cardano's formula the bid is c(a − 1 / a), where a³ is h + √(h² + 1), and h is pCTR × `slope`.
    """
    float_type = type(c)
    one, third = float_type(1), float_type(1 / 3)
    for row in range(len(out)):
        h = float_type(pctr[row]) * slope
        a_cubed = h + np.sqrt(h * h + one)
        # Unlike the library's cube root, this vectorises. Each iteration triples the correct digits of 1 / a.
        bits = int32(INVERSE_CUBE_ROOT_BITS - float32(float32(a_cubed).view(int32)) * float32(1 / 3))
        root = float_type(int32(bits).view(float32))
        for _ in range(2):
            error = one - (a_cubed * root) * (root * root)
            root += (root * error) * (third + float_type(2 / 9) * error)  # the series of (1 − error) to the power −1/3
        out[row] = np.rint((a_cubed * root - one) * root * c)


@jit_inner()
def _decide_rounded_bid(
    nearest: float, residual: float, error_slack: float, price: int32, limits: BidLimits
) -> Decision:
    """Decide an auction from the integer `nearest` to the bid; the bid is below it if `residual` is negative.

    The outcome is certain unless `error_slack` is negative. Reading the sign bits is faster than comparing.
    """
    rounded_down = int32(int32(nearest) + _get_sign_mask(residual))
    capped_bid = min(rounded_down, limits.cap)
    won = capped_bid > int32(price + limits.losing_margin)
    return Decision(won=won, paid=capped_bid, margin=uint32(CERTAIN_MARGIN & ~_get_sign_mask(error_slack)))


@jit_inner()
def _get_sign_mask(number: float) -> int32:
    """Return −1 if the sign bit of `number` is set, and otherwise 0."""
    return int32(float32(number).view(int32) >> 31)


@intrinsic
def _fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute the fused multiply-add `a` × `b` + `c`, rounded once. All three have the type of `a`."""

    def generate_code(context: Any, builder: Any, signature: Any, numbers: Any) -> Any:
        return builder.fma(*numbers)

    float_type = a
    return float_type(float_type, float_type, float_type), generate_code


@intrinsic
def _get_common_float_zero(typing_context: Any, pctr: Any, price: Any) -> Any:
    """Return zero in the float type that represents every value of the arrays `pctr` and `price`."""
    float_type = from_dtype(np.result_type(as_dtype(pctr.dtype), as_dtype(price.dtype)))

    def generate_code(context: Any, builder: Any, signature: Any, arrays: Any) -> Any:
        return context.get_constant(float_type, 0)

    return float_type(pctr, price), generate_code
