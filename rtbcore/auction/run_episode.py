"""`run_episode`: the public entry point to the kernel, for Python and for users' `@njit` code."""

from __future__ import annotations  # keeps `help` from expanding ArrayLike

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload
from numpy.typing import ArrayLike

from rtbcore.auction.formulas import Formula
from rtbcore.auction.kernel import FirstPriceLoop, run_kernel
from rtbcore.auction.rules import Rules
from rtbcore.model.log import MAX_TICKS
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

_LINEAR = Formula()
_SECOND_PRICE = Rules()
_PCTR_TYPES = "fd"  # NumPy's codes for float32 and float64
_PRICE_KINDS = "iu"  # for signed and unsigned integers
_CLICK_TYPES = "B?"  # for uint8 and bool
_COLUMN_TYPES_MESSAGE = "pctr, price and click must be one-dimensional arrays of floats, integers, and uint8 or bool"


class Outcome(NamedTuple):
    """The totals that an episode won, and its remaining budget."""

    impressions: int
    clicks: int
    cost: int  # ticks
    value: float  # the sum of the pCTRs won
    budget_left: int  # ticks


@jit()
def _parse_ticks(budget: float) -> int:
    if not budget >= 0:
        raise InputError("budget and rules.cap must be zero or more")
    if budget >= MAX_TICKS:
        return MAX_TICKS
    return np.int64(budget)  # type: ignore[return-value]


@jit()
def _run_unboxed(
    pctr: np.ndarray,
    price: np.ndarray,
    click: np.ndarray,
    lam: float,
    budget: float,
    formula: tuple,
    rules: tuple,
    checked: bool,
    first_price_loop: FirstPriceLoop,
) -> tuple[int, int, int, float, int]:
    """Run the kernel with plain tuples in and out: Numba takes microseconds to box or unbox a named tuple."""
    kind, c = formula
    ties_win, cut, truncate, cap, first_price = rules
    # Normalize the caller's number types, so that the kernel is compiled for one signature.
    typed_formula = Formula(int(kind), float(c))
    typed_rules = Rules(bool(ties_win), bool(cut), bool(truncate), _parse_ticks(cap), bool(first_price))
    ticks = _parse_ticks(budget)
    totals = run_kernel(
        pctr, price, click, float(lam), ticks, typed_formula, typed_rules, bool(checked), first_price_loop
    )
    return totals.impressions, totals.clicks, totals.cost, totals.value, ticks - totals.cost


def run_episode(
    pctr: ArrayLike,
    price: ArrayLike,
    click: ArrayLike,
    lam: float,
    budget: float,
    formula: Formula = _LINEAR,
    rules: Rules = _SECOND_PRICE,
    checked: bool = False,
) -> Outcome:
    """Bid `formula` (by default pctr / lam) on each auction in order, and never spend more than `budget`.

    The same call works inside your own `@njit` function.

    Args:
        pctr: Each auction's predicted CTR, a float from 0 to 1.
        price: Each auction's market price, in integer ticks.
        click: Whether each auction's ad was clicked, 0 or 1.
        lam: λ, the required value per tick. A higher λ gives lower bids.
        budget: In ticks. A fraction is rounded down, and `math.inf` sets no limit.
        formula: The formula that maps a pCTR and λ to a bid.
        rules: The auction rules. The default is second price, where a tie wins.
        checked: Whether the pCTRs are known to be valid, as a `Log`'s are. The kernel then skips the pCTRs of
            auctions that the budget can no longer afford.

    Returns:
        The impressions, clicks, cost and value won, and the remaining budget.

    Raises:
        InputError: If a column or an argument is of the wrong type or out of range.

    Example:
        >>> run_episode([0.5, 0.25], [40, 40], [1, 0], lam=0.01, budget=100)
        Outcome(impressions=1, clicks=1, cost=40, value=0.5, budget_left=60)
    """
    pctr, price, click = np.asarray(pctr), np.asarray(price), np.asarray(click)
    if click.dtype.char not in _CLICK_TYPES and ((click == 0) | (click == 1)).all():
        click = click.astype(np.uint8)
    are_vectors = pctr.ndim == price.ndim == click.ndim == 1
    has_number_dtypes = pctr.dtype.char in _PCTR_TYPES and price.dtype.kind in _PRICE_KINDS
    if not (are_vectors and has_number_dtypes and click.dtype.char in _CLICK_TYPES):
        raise InputError(f"{_COLUMN_TYPES_MESSAGE} (0 or 1), not {pctr.dtype}, {price.dtype} and {click.dtype}")
    budget = min(budget, MAX_TICKS)  # a Python integer may be too large for Numba
    *_, first_price = rules
    loop: FirstPriceLoop = True if first_price else None
    return Outcome._make(_run_unboxed(pctr, price, click, lam, budget, tuple(formula), tuple(rules), checked, loop))


@overload(run_episode, strict=False, jit_options={"nogil": True})
def _overload_run_episode(
    pctr: Any,
    price: Any,
    click: Any,
    lam: Any,
    budget: Any,
    formula: Any = _LINEAR,
    rules: Any = _SECOND_PRICE,
    checked: Any = False,
) -> Callable[..., Outcome]:
    """Implement `run_episode` for compiled code. Numba calls this with the arguments' types, not their values."""
    if not (
        all(isinstance(column, types.Array) and column.ndim == 1 for column in (pctr, price, click))
        and isinstance(pctr.dtype, types.Float)
        and isinstance(price.dtype, types.Integer)
        and click.dtype in (types.uint8, types.boolean)
    ):
        raise TypingError(_COLUMN_TYPES_MESSAGE)
    # Omitted rules are those of second price.
    first_price_loop: FirstPriceLoop = True if isinstance(rules, types.BaseTuple) else None

    def run_compiled(
        pctr: Any,
        price: Any,
        click: Any,
        lam: Any,
        budget: Any,
        formula: Any = _LINEAR,
        rules: Any = _SECOND_PRICE,
        checked: Any = False,
    ) -> Outcome:
        return Outcome(*_run_unboxed(pctr, price, click, lam, budget, formula, rules, checked, first_price_loop))

    return run_compiled
