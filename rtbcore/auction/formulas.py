"""Bid formulas, which map a pCTR and λ to a bid. A higher λ gives a lower bid.

λ is the required value per tick, so pCTR / λ is an auction's valuation in ticks. The linear formula bids the valuation.
ORTB1 and ORTB2 (Zhang et al. 2014) are concave in it, and their constant c sets the price scale of the curvature.

A new formula needs a kind in `FORMULAS`, a branch in `compute_formula_bid`, and one in `invert_formula`, which must
be a cubic in the price. The kernel then vectorises it under second price. Under first price it is settled sequentially,
unless it gets a loop in `vectorised_first_price.py`. Its c must be given, unless `agents/fitting.py` has its win curve.
Expose it in `rtbcore/__init__.py`, `rtb.h` and the choices of `rtb sweep --formula`.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit, jit_inner

LINEAR, ORTB1, ORTB2 = 0, 1, 2
FORMULAS = {"linear": LINEAR, "ortb1": ORTB1, "ortb2": ORTB2}
LAST_KIND = max(FORMULAS.values())

# Within these limits no product or quotient in a formula overflows a float64.
MIN_C = 1e-30
MAX_C = 1e30
MAX_VALUATION = 1e200
C_RANGE = "between 1e-30 and 1e30"  # for error messages


@jit_inner()
def is_valid_c(c: float) -> bool:
    """Return whether the constant `c`, in ticks, is within range. Callable from Python and from compiled code."""
    return MIN_C <= c <= MAX_C


class Formula(NamedTuple):
    """A bid formula. `Formula()` is linear; `Formula(ORTB1, 50.0)` is ORTB1 with c = 50 ticks."""

    kind: int = LINEAR
    c: float = 1.0  # ticks; the linear formula ignores it

    @property
    def name(self) -> str:
        """The formula's key in `FORMULAS`."""
        return next(name for name, kind in FORMULAS.items() if kind == self.kind)

    @classmethod
    def named(cls, name: str, c: float | None = None) -> "Formula":
        """Return the formula `name`: "linear", "ortb1" or "ortb2". The last two require `c`, in ticks."""
        if name not in FORMULAS:
            raise InputError(f"unknown formula {name!r}: choose from {', '.join(FORMULAS)}")
        if name == "linear":
            return cls()
        if c is None or not is_valid_c(c):
            raise InputError(f"the formula {name} needs a c {C_RANGE}, not {c}")
        return cls(FORMULAS[name], float(c))


class Cubic(NamedTuple):
    """The coefficients of p, p² and p³ in a polynomial of the price p."""

    linear: float
    square: float
    cube: float


@jit()
def compute_formula_bid(pctr: float, lam: float, formula: Formula) -> float:
    """Return the bid in ticks for `pctr` at `lam` under `formula`, before the bid cap and the budget apply."""
    valuation = min(pctr / lam, MAX_VALUATION)
    c = formula.c
    if formula.kind == ORTB1:
        # √(c × valuation + c²) − c, without cancellation
        return c * valuation / (math.sqrt(c * valuation + c * c) + c)
    if formula.kind == ORTB2:
        return 2 * c * math.sinh(math.asinh(valuation / c) / 3)  # the paper's two cube roots, without cancellation
    return valuation


@jit_inner()
def invert_formula(formula: Formula) -> Cubic:
    """Return the inverse of `formula`: it bids p where pCTR / λ equals this polynomial in p.

    A polynomial inverse lets the kernel decide a win without a division or a root.
    """
    if formula.kind == ORTB1:
        return Cubic(linear=2.0, square=1 / formula.c, cube=0.0)
    if formula.kind == ORTB2:
        return Cubic(linear=1.5, square=0.0, cube=0.5 / formula.c / formula.c)
    return Cubic(linear=1.0, square=0.0, cube=0.0)


@jit()
def compute_required_valuation(price: float, formula: Formula) -> float:
    """Return the valuation (pCTR / λ) at which `formula` bids `price` ticks."""
    cubic = invert_formula(formula)
    return price * (cubic.linear + price * (cubic.square + price * cubic.cube))


@jit()
def write_bids(pctr: np.ndarray, lam: float, formula: Formula, out: np.ndarray) -> None:
    """Write to `out` the bid in ticks for each of `pctr` at `lam` under `formula`."""
    for i in range(len(out)):
        out[i] = compute_formula_bid(np.float64(pctr[i]), lam, formula)
