"""The dynamic programme of Cai et al. (2017): the value V(t, b) of having t auctions and b of budget left."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rtbcore import AuctionAgent, InputError, Task, param
from rtbcore.agents.task import PriceCounts
from rtbcore.auction.rules import get_min_winning_bid
from rtbcore.model.log import MAX_TICKS
from rtbcore.utils.jit import jit, jit_inner

PRICE_STEPS = 300  # as in the paper; finer prices are rounded up to this many steps
PRICE_QUANTILE = 0.999  # without a cap, the table covers prices to this quantile, so outliers do not coarsen it
MAX_CELLS = 2**26  # 512 MB. A state beyond the table is scaled into it
TILE_SIZE = 256  # budgets updated together: enough to amortise loop set-up, and few enough for L1 cache
PRICES_PER_PASS = 4  # prices per pass over a tile, which reduces loads and stores of its sums
FAST_SUMS = {"nnan", "nsz", "contract"}  # the fastmath flags for single-instruction max and multiply-add
SECANT_STEPS = 2
EPSILON = 1e-300  # prevents division by zero
PAPER_HORIZON = 1000
# A longer flight needs only the slope of V, which converges once the budget covers about a hundred wins.
CONVERGED_BUDGET = 5000  # in price steps
MIN_HORIZON = 100
UNCONSTRAINED_BUDGET_FACTOR = 2  # times the maximum bid per auction: enough to win all, even at twice the traffic


class ValueTable(NamedTuple):
    values: np.ndarray  # V by auctions left and by budget left, in price steps
    step: int  # ticks in a price step
    max_bid: int  # in price steps
    tie_margin: int  # the ticks by which a bid must exceed the price
    uses_pctr: bool
    ctr: float  # the training log's, in place of each pCTR if those are not used


@jit(fastmath=FAST_SUMS)
def compute_value_table(probabilities: np.ndarray, ctr: float, horizon: int, width: int) -> np.ndarray:
    """Return V(t, b) for t below `horizon` and b up to `width` price steps; price p has `probabilities[p]`.

    V(t, b) = V(t − 1, b) + Σ over p ≤ b of probabilities[p] × max(0, ctr + V(t − 1, b − p) − V(t − 1, b)).
    """
    table = np.zeros((horizon, width + 1))
    max_price = len(probabilities) - 1
    padding = len(probabilities) + PRICES_PER_PASS  # how far a pass can index below a budget of zero
    padded_probabilities = np.zeros(padding)
    for price in range(len(probabilities)):
        padded_probabilities[price] = probabilities[price]
    value_if_won = np.full(padding + width + 1, -np.inf)  # by the budget left after paying, from −margin
    expected_gains = np.empty(TILE_SIZE)
    for t in range(1, horizon):
        previous_row = table[t - 1]
        spendable = min(width, t * max_price) + 1  # more budget than this adds nothing
        for b in range(spendable):
            value_if_won[np.uint64(padding + b)] = ctr + previous_row[b]  # unsigned, or the loop would not vectorise
        for start in range(0, spendable, TILE_SIZE):
            if_lost = previous_row[start : min(start + TILE_SIZE, spendable)]
            expected_gains[:] = 0.0
            for pass_max_price in range(PRICES_PER_PASS - 1, max_price + PRICES_PER_PASS, PRICES_PER_PASS):
                pass_probabilities = padded_probabilities[pass_max_price - PRICES_PER_PASS + 1 :]
                if_won = value_if_won[padding + start - pass_max_price :]
                if not _add_gains(expected_gains, pass_probabilities, if_won, if_lost):
                    break  # V increases with b, so no higher price has a positive gain.
            current_row = table[t, start:]
            for b in range(len(if_lost)):
                current_row[b] = if_lost[b] + expected_gains[b]
        table[t, spendable:] = table[t, spendable - 1]
    return table


@jit_inner(fastmath=FAST_SUMS, forceinline=True)
def _add_gains(gains: np.ndarray, probabilities: np.ndarray, if_won: np.ndarray, if_lost: np.ndarray) -> bool:
    """Add to `gains` the expected gain of PRICES_PER_PASS ascending prices at each budget of a tile.

    Args:
        if_won: By budget, the value after a win at the highest of those prices. Each lower price is one index later.

    Returns:
        Whether the highest price has a positive gain at any of these budgets.
    """
    positive_gain_count = 0
    for b in range(len(if_lost)):
        gain = gains[b]
        for k in range(PRICES_PER_PASS):
            gain += probabilities[k] * max(if_won[b + PRICES_PER_PASS - 1 - k] - if_lost[b], 0.0)
        positive_gain_count += if_won[b] > if_lost[b]
        gains[b] = gain
    return positive_gain_count > 0


@jit_inner(_nrt=False, forceinline=True)
def _get_value(table: ValueTable, t: int, b: int) -> float:
    return table.values[np.uint64(t), np.uint64(b)]  # unsigned: no wraparound check


class Rlb(AuctionAgent):
    """Bids up to the price at which the pCTR makes up for the value of the budget spent (Cai et al. 2017)."""

    name = "rlb"
    random = False
    under_cap = "refuse"
    uses_pctr: ClassVar[bool] = True
    horizon: int | None = param(None, "auctions in the table, T₀: up to 1,000 if left out", at_most=100_000)

    @staticmethod
    @jit(_nrt=False, forceinline=True)
    def bid(pctr: float, auctions_left: int, budget_left: int, table: ValueTable) -> float:
        """Return the maximum price p with pCTR + V(t, b − p) ≥ V(t, b), for t later auctions and budget b."""
        horizon = table.values.shape[0]
        width = table.values.shape[1] - 1
        # A state beyond the table is scaled into it, at the same budget per auction.
        scale_factor = min(1.0, horizon / auctions_left, (width + 1) * table.step / (budget_left + 1))
        t = min(max(int(auctions_left * scale_factor + 0.5), 1), horizon) - 1
        b = min(int(budget_left * scale_factor / table.step), width)
        impression_value = pctr if table.uses_pctr else table.ctr
        if_lost = _get_value(table, t, b)

        # Search for the highest price at which winning is no worse than losing.
        affordable = min(b, table.max_bid)
        low = 0
        high = affordable
        if affordable > 0:  # V is nearly linear over one bid, so secant steps usually leave nothing to search.
            guess = affordable
            for _ in range(SECANT_STEPS):
                price = max(guess, 1)
                value_of_price = max(if_lost - _get_value(table, t, b - price), EPSILON)
                guess = int(min(price * impression_value / value_of_price, affordable - 1))
            if impression_value + _get_value(table, t, b - guess) - if_lost >= 0:
                low = guess
            if impression_value + _get_value(table, t, b - guess - 1) - if_lost < 0:
                high = guess
        while low < high:
            middle = (low + high + 1) >> 1
            if impression_value + _get_value(table, t, b - middle) - if_lost >= 0:
                low = middle
            else:
                high = middle - 1

        bid = float(low * table.step)
        if table.step > 1 and low < affordable:  # between two steps, where the gain crosses zero
            gain = impression_value + _get_value(table, t, b - low) - if_lost
            value_of_next_step = _get_value(table, t, b - low) - _get_value(table, t, b - low - 1)
            bid += table.step * gain / value_of_next_step
        return min(bid + table.tie_margin, budget_left)

    def fit(self, task: Task) -> None:
        histogram = task.price_counts()
        if not task.ctr:
            raise InputError("the training log has no click and no pCTR above zero")
        max_price = _compute_price_quantile(histogram) if task.rules.cap == MAX_TICKS else task.rules.cap
        step = _ceil_divide(max_price, PRICE_STEPS)
        max_bid = _ceil_divide(max_price, step)
        rate = task.rate / step
        if self.horizon is None:
            self.horizon = _choose_horizon(task.auctions, rate)

        horizon = min(self.horizon, task.auctions)
        if rate >= UNCONSTRAINED_BUDGET_FACTOR * max_bid:  # then V is the same at every budget that can be left
            horizon = 1
        width = min(task.budget // step, horizon * max_bid, MAX_CELLS // horizon)
        if horizon < task.auctions:  # states will be scaled, and twice the mean budget per auction suffices
            width = min(width, max(math.ceil(2 * rate * horizon), max_bid))
        self.table = ValueTable(
            values=compute_value_table(
                _estimate_price_probabilities(histogram, step, max_bid), task.ctr, horizon, width
            ),
            step=step,
            max_bid=max_bid,
            tie_margin=get_min_winning_bid(0, task.rules),
            uses_pctr=self.uses_pctr,
            ctr=task.ctr,
        )


class SsMdp(Rlb):
    """`rlb` with the training CTR in place of each pCTR (Amin et al. 2012)."""

    name = "ss-mdp"
    random = False
    uses_pctr = False


def _ceil_divide(ticks: Any, step: int) -> Any:
    """Return `ticks` / `step` rounded up, exactly for integers of any size."""
    return -(-ticks // step)


def _compute_price_quantile(histogram: PriceCounts) -> int:
    position = np.searchsorted(np.cumsum(histogram.counts), PRICE_QUANTILE * histogram.counts.sum())
    return max(int(histogram.prices[position]), 1)


def _choose_horizon(auctions: int, rate: float) -> int:
    """Return the table's horizon for a flight of `auctions` with a budget of `rate` price steps per auction."""
    if auctions <= PAPER_HORIZON:
        return auctions
    return int(np.clip(CONVERGED_BUDGET / (rate or 1), MIN_HORIZON, PAPER_HORIZON))


def _estimate_price_probabilities(histogram: PriceCounts, step: int, max_bid: int) -> np.ndarray:
    """Return the probability of each price from 0 to `max_bid` steps, with add-one smoothing as in the paper."""
    in_steps = _ceil_divide(histogram.prices, step)
    reachable = in_steps <= max_bid
    counts = np.bincount(in_steps[reachable], histogram.counts[reachable], max_bid + 1)
    return (counts + 1) / (histogram.counts.sum() + max_bid + 1)
