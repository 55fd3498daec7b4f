"""The auction rule, which decides wins and payments. Every replay uses `settle_auction` or an equivalent fast path."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.utils.jit import jit, jit_inner

LOST = -1  # sentinel payment; real payments are never negative
NOT_PLACED = -1  # sentinel bid; below every price, so it loses


class Rules(NamedTuple):
    """The rules that decide wins and payments. The defaults are those of the protocol `whole`.

    Attributes:
        ties_win: Whether a bid equal to the market price wins.
        cut: Whether a bid above the remaining budget is clipped to it. Otherwise it is not placed.
        truncate: Whether a bid is first rounded down to a whole tick.
        cap: The maximum bid, in ticks.
        first_price: Whether the winner pays its own bid, rounded down, instead of the market price.
            In a mixed log this applies only to the rows where the column `first_price` is 1.
    """

    ties_win: bool = True
    cut: bool = True
    truncate: bool = False
    cap: int = MAX_TICKS
    first_price: bool = False


@jit_inner(_nrt=False, forceinline=True)
def get_row_rules(rules: Rules, first_price: np.ndarray | None, row: int) -> Rules:
    """Return `rules` with the auction type of `row`. `first_price` is a mixed log's column, and otherwise None."""
    if first_price is None:
        return rules
    return Rules(rules.ties_win, rules.cut, rules.truncate, rules.cap, rules.first_price and first_price[row] != 0)


def split_by_auction_type(log: Log, rules: Rules) -> list[tuple[Log, Rules]]:
    """Return the rows of each auction type in a mixed `log`, with their `rules`. Any other log is a single part."""
    if log.first_price is None or not rules.first_price:
        return [(log, rules)]
    masks = {is_first: log.first_price == is_first for is_first in (True, False)}
    return [(log.where(mask), rules._replace(first_price=is_first)) for is_first, mask in masks.items() if mask.any()]


def apply_min_payments(log: Log, rules: Rules) -> Log:
    """Return `log` with each price replaced by the minimum payment for a win under `rules`."""
    if rules.ties_win or not rules.first_price:
        return log
    return replace(log, price=log.price.astype(np.int64) + (1 if log.first_price is None else log.first_price))


@jit_inner()
def get_min_winning_bid(price: Any, rules: Rules) -> Any:
    """Return the minimum whole bid that wins at `price` ticks (a scalar or an array) under `rules`.

    For a `price` of 0 this is the tie margin: the ticks by which a whole bid must exceed the price.
    Callable from Python and from compiled code.
    """
    return price + (0 if rules.ties_win else 1)


@jit_inner()
def get_price_to_beat(price: Any, rules: Rules) -> Any:
    """Return the ticks that a fractional bid must exceed to win at `price`. An equal bid may win or lose."""
    return get_min_winning_bid(price, rules) if rules.truncate else price


@jit_inner()
def apply_bid_limits(bid: float, budget_left: int, rules: Rules) -> tuple[int, bool]:
    """Apply the rounding and the cap of `rules`, and the limit of `budget_left`, to `bid`. Amounts are in ticks.

    Returns:
        The whole ticks or NOT_PLACED, and whether a fractional part remains. They are separate because a float
        cannot represent every 64-bit price or budget.
    """
    ticks = int(min(bid, float(MAX_TICKS)))
    has_fraction = bid > ticks and not (rules.truncate or rules.first_price)
    if ticks >= rules.cap:
        ticks = rules.cap
        has_fraction = False
    if ticks + has_fraction > budget_left:
        ticks = budget_left if rules.cut else NOT_PLACED
        has_fraction = False
    return ticks, has_fraction


@jit()
def settle_auction(bid: float, price: int, budget_left: int, rules: Rules) -> int:
    """Return the payment for `bid` at the market price `price` given `budget_left`, or LOST. Amounts are in ticks."""
    if not bid >= price:  # a NaN bid loses too
        return LOST
    ticks, has_fraction = apply_bid_limits(bid, budget_left, rules)
    if ticks > price or (ticks == price and (rules.ties_win or has_fraction)):
        return ticks if rules.first_price else price
    return LOST


@jit_inner()
def get_submitted_bid(bid: float, budget_left: int, rules: Rules) -> float:
    """Return `bid` in ticks after `apply_bid_limits`, as one float; NaN if the bid is not placed."""
    ticks, has_fraction = apply_bid_limits(bid, budget_left, rules)
    if ticks == NOT_PLACED:
        return np.nan
    return bid if has_fraction else float(ticks)


@jit()
def settle_auctions(
    bids: np.ndarray, price: np.ndarray, budget_left: int, rules: Rules, first_price: np.ndarray | None
) -> np.ndarray:
    """Return the payment in ticks, or LOST, for each of `bids` at its `price`, deducting each from `budget_left`.

    `first_price` is as in `get_row_rules`.
    """
    paid = np.empty(len(bids), np.int64)
    for i in range(len(bids)):
        row_rules = get_row_rules(rules, first_price, i)
        paid[i] = settle_auction(bids[i], np.int64(price[i]), budget_left, row_rules)  # type: ignore[arg-type]
        budget_left -= max(paid[i], 0)
    return paid


@jit()
def get_submitted_bids(
    bids: np.ndarray, budgets_left: np.ndarray, rules: Rules, first_price: np.ndarray | None
) -> np.ndarray:
    """Apply `get_submitted_bid` to each of `bids`, given the remaining ticks at its auction in `budgets_left`."""
    submitted_bids = np.empty(len(bids))
    for i in range(len(bids)):
        submitted_bids[i] = get_submitted_bid(bids[i], budgets_left[i], get_row_rules(rules, first_price, i))
    return submitted_bids
