"""The auction loop for agents that compute each bid themselves, compiled once per bid function."""

import functools
import inspect
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from rtbcore.auction.rules import LOST, Rules, get_row_rules, settle_auction
from rtbcore.auction.totals import Totals
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

_bid_function: Any = None  # the agent's bid function: each copy of `_run_auctions` has its own


def _run_auctions(
    pctr: np.ndarray,
    price: np.ndarray,
    click: np.ndarray,
    auctions_left: int,
    reported_budget: int,
    has_immediate_feedback: bool,
    budget: int,
    table: Any,
    rules: Rules,
    first_price: np.ndarray | None,
    bids_out: np.ndarray,
) -> Totals:
    """Call the agent's bid function on each auction, and settle the auction.

    Args:
        auctions_left: The agent's estimate of the remaining auctions, at the first row.
        reported_budget: The remaining budget in ticks that the agent sees under delayed feedback.
        has_immediate_feedback: Whether the agent observes each cost immediately, and so sees the true budget.
        budget: The true remaining budget, in ticks.
        table: The agent's data, passed to its bid function.
        first_price: As in `get_row_rules`.
        bids_out: Receives each bid, unless it is empty.
    """
    impressions = clicks = cost = 0
    value = 0.0
    for i in range(len(price)):
        row_pctr = np.float64(pctr[i])
        budget_left = budget - cost
        observed_budget = budget_left if has_immediate_feedback else reported_budget
        bid = np.float64(_bid_function(row_pctr, max(auctions_left - i, 1), observed_budget, table))
        if not bid >= 0:
            raise InputError("the bid function returned NaN or a negative number; expected a number >= 0")
        if len(bids_out):
            bids_out[i] = bid
        paid = settle_auction(bid, np.int64(price[i]), budget_left, get_row_rules(rules, first_price, i))
        if paid != LOST:
            impressions += 1
            clicks += click[i]
            cost += paid
            value += row_pctr
    return Totals(impressions, clicks, cost, value)


@functools.cache
def compile_bid(bid: Any) -> Any:
    """Compile `bid` with bounds and division checks, so that a bug raises. Return a jitted `bid` unchanged."""
    if numba.extending.is_jitted(bid):
        return bid
    return numba.njit(boundscheck=True, error_model="python")(bid)


@functools.cache
def compile_auction_loop(bid: Any) -> Callable[..., Totals]:
    """Compile the auction loop around the bid function `bid`.

    As an argument, `bid` would defeat Numba's cache, and behind a pointer it would not be inlined.
    So it becomes a global of a copy of the loop, which is cached if `bid` itself is.
    """
    bid = compile_bid(bid)
    loop = types.FunctionType(_run_auctions.__code__, globals() | {"_bid_function": bid})
    is_cached = bid.stats.cache_path is not None
    if is_cached:  # The name includes a checksum of the bid function, so that an edit invalidates the cache.
        source = Path(inspect.getfile(bid.py_func)).read_bytes() + bid.py_func.__qualname__.encode()
        loop.__qualname__ += f"_{zlib.crc32(source):08x}"
    return jit(cache=is_cached)(loop)
