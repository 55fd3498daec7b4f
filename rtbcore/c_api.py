"""The episode kernel as a C function pointer. `rtb.h` declares it."""

import functools
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import carray, types

from rtbcore.auction.formulas import LINEAR, Formula
from rtbcore.auction.kernel import NO_ERROR, run_kernel, validate_arguments
from rtbcore.auction.rules import Rules
from rtbcore.utils.jit import jit

HEADER = Path(__file__).with_name("rtb.h")

# These mirror the header's rtb_status, rtb_terms, rtb_outcome and rtb_episode_fn.
OK, NULL_POINTER, BAD_ARGUMENT, BAD_DATA = range(4)
TERMS = np.dtype(
    [
        ("formula", np.int64),
        ("c", np.float64),
        ("ties_win", np.int64),
        ("cut", np.int64),
        ("truncate", np.int64),
        ("cap", np.int64),
        ("first_price", np.int64),
    ]
)
OUTCOME = np.dtype(
    [
        ("impressions", np.int64),
        ("clicks", np.int64),
        ("cost", np.int64),
        ("value", np.float64),
        ("budget_left", np.int64),
    ]
)
SIGNATURE = "int32(uintp, uintp, uintp, int64, float64, int64, uintp, uintp)"

NULL = 0  # pointers arrive as integers, since Numba cannot compare a pointer with NULL
DEFAULT_FORMULA = Formula()
DEFAULT_RULES = Rules()


def episode_address() -> int:
    """Return the address of an `rtb_episode_fn`, valid for the lifetime of this process.

    The first call compiles the function. `examples/c_host.py` shows how to pass the address to C.
    """
    return _compile_c_function().address


@functools.cache  # which also keeps the machine code alive
def _compile_c_function() -> Any:
    def entry(pctr: int, price: int, click: int, count: int, lam: float, budget: int, terms: int, out: int) -> int:
        return _run_c_call(pctr, price, click, count, lam, budget, terms, out)

    return numba.cfunc(SIGNATURE)(entry)


@jit()
def _run_c_call(pctr: int, price: int, click: int, count: int, lam: float, budget: int, terms: int, out: int) -> int:
    """Implement `rtb_episode_fn`. All arguments but `count`, `lam` and `budget` (in ticks) are addresses."""
    has_null_column = pctr == NULL or price == NULL or click == NULL
    if out == NULL or (count != 0 and has_null_column):
        return NULL_POINTER

    formula = DEFAULT_FORMULA
    rules = DEFAULT_RULES
    if terms != NULL:
        c_terms = carray(_cast_to_pointer(terms), 1, TERMS)[0]
        if c_terms.formula != LINEAR:  # which has no c, so the host need not set one
            formula = Formula(c_terms.formula, c_terms.c)
        rules = Rules(
            ties_win=c_terms.ties_win != 0,
            cut=c_terms.cut != 0,
            truncate=c_terms.truncate != 0,
            cap=c_terms.cap,
            first_price=c_terms.first_price != 0,
        )
    if count < 0 or validate_arguments(lam, budget, formula, rules) != NO_ERROR:
        return BAD_ARGUMENT

    pctrs = carray(_cast_to_pointer(pctr), count, np.float32)
    prices = carray(_cast_to_pointer(price), count, np.int32)
    clicks = carray(_cast_to_pointer(click), count, np.uint8)
    try:
        totals = run_kernel(pctrs, prices, clicks, lam, budget, formula, rules, checked=False, first_price_loop=True)
    except Exception:  # An exception cannot propagate into C.
        return BAD_DATA

    outcome = carray(_cast_to_pointer(out), 1, OUTCOME)[0]
    outcome.impressions = totals.impressions
    outcome.clicks = totals.clicks
    outcome.cost = totals.cost
    outcome.value = totals.value
    outcome.budget_left = budget - totals.cost
    return OK


@numba.extending.intrinsic
def _cast_to_pointer(typing_context: Any, address: Any) -> Any:
    """Cast the integer `address` to a pointer."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate_code
