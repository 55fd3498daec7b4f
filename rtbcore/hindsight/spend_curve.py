"""The spend curve: cost and value as functions of λ, with no budget."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rtbcore.auction.formulas import Formula
from rtbcore.auction.kernel import run_kernel_on_log
from rtbcore.auction.rules import Rules, get_min_winning_bid, split_by_auction_type
from rtbcore.hindsight.threshold import BIN_COUNT, BIN_MIN_LAMBDA, compute_threshold_histogram
from rtbcore.model.log import MAX_TICKS, Log

# Under first price each point of the curve needs a kernel run. These three constants bound that work.
FIRST_PRICE_ROWS = 500_000  # sample size
FIRST_PRICE_STRIDE = 8  # every 8th point is computed, four per doubling of λ; the rest are interpolated
FIRST_PRICE_MAX_RATE = 8  # times the mean market price: no useful budget spends faster


class SpendCurve(NamedTuple):
    """Cost and value per auction at descending λ, so that both ascend. A rate is a spend in ticks per auction."""

    lam: np.ndarray
    cost: np.ndarray
    value: np.ndarray
    price: float  # the mean market price

    def lam_for(self, rate: float) -> float:
        """Return the λ that spends `rate` ticks per auction, clamped to the curve's range."""
        return float(np.exp(np.interp(rate, self.cost, np.log(self.lam))))

    def interpolate_value(self, rate: float) -> float:
        """Return the value per auction at a spend of `rate` ticks per auction."""
        return float(np.interp(rate, self.cost, self.value))

    def get_max_rate(self, max_cpc: float) -> float:
        """Return the maximum rate that pays at most `max_cpc` ticks per expected click."""
        if max_cpc == math.inf:
            return math.inf
        return find_limit_crossing(self.cost - max_cpc * self.value, 0, self.cost)


def find_limit_crossing(excess: np.ndarray, limit: float, x: np.ndarray) -> float:
    """Return the `x` at which the U-shaped `excess` rises through `limit`, or that of its minimum if that is above."""
    min_index = int(excess.argmin())
    running_max = np.maximum.accumulate(excess[min_index:])
    return float(np.interp(limit, running_max, x[min_index:]))


def spend_curve(log: Log, formula: Formula, rules: Rules = Rules()) -> SpendCurve:
    """Return the cost and value per auction of bidding `formula` on `log` with no budget, at every relevant λ.

    Args:
        log: The auctions.
        formula: The formula that maps a pCTR and λ to a bid.
        rules: Only `first_price` and `cap` are used. The other rules change a spend curve very little.

    Example:
        >>> spend_curve(log, Formula()).lam_for(budget / len(log))  # the λ that would spend `budget` ticks
    """
    log.require_prices()
    log = mask_unwinnable_auctions(log, rules)
    cost_by_bin, value_by_bin = compute_threshold_histogram(log.pctr, log.price, formula)
    bins = _select_relevant_bins(cost_by_bin)
    auction_count = max(len(log), 1)
    cost = _compute_suffix_sums(cost_by_bin)[bins] / auction_count
    value = _compute_suffix_sums(value_by_bin)[bins] / auction_count
    curve = SpendCurve(BIN_MIN_LAMBDA[bins], cost, value, price=float(cost[-1]))
    if rules.first_price:
        return _convert_to_first_price(curve, log.sample(FIRST_PRICE_ROWS), formula, rules.cap)
    return curve


def mask_unwinnable_auctions(log: Log, rules: Rules) -> Log:
    """Return `log` with a pCTR of zero wherever no bid within `rules.cap` wins, which excludes those auctions."""
    if rules.cap == MAX_TICKS or get_min_winning_bid(log.max_price, rules) <= rules.cap:
        return log
    return replace(log, pctr=log.pctr * (log.price <= rules.cap - get_min_winning_bid(0, rules)))


def _select_relevant_bins(cost_by_bin: np.ndarray) -> np.ndarray:
    """Return descending bin indices, from a λ that wins only free auctions to one below every threshold."""
    first, last = 1, BIN_COUNT - 2  # the two bins outside these represent a λ of zero and of infinity
    nonzero_bins = first + np.flatnonzero(cost_by_bin[first : last + 1])
    if len(nonzero_bins) == 0:  # Every λ wins the same auctions, so any two bins suffice.
        return np.array([BIN_COUNT // 2, BIN_COUNT // 2 - 1])
    max_bin = min(nonzero_bins[-1] + 1, last)
    min_bin = max(nonzero_bins[0] - 1, first)
    return np.arange(max_bin, min_bin - 1, -1)


def _compute_suffix_sums(by_bin: np.ndarray) -> np.ndarray:
    """Return the suffix sums of `by_bin`: the λ of a bin wins that bin and all higher ones."""
    return np.cumsum(by_bin[::-1])[::-1]


def _convert_to_first_price(curve: SpendCurve, log: Log, formula: Formula, cap: int) -> SpendCurve:
    """Recompute `curve` with the kernel: first price wins the same auctions, at a cost that depends on λ."""
    parts = split_by_auction_type(log, Rules(cap=cap, first_price=True))
    last = len(curve.lam) - 1
    points: list[int] = []
    rates: list[float] = []
    for point in [*range(0, last, FIRST_PRICE_STRIDE), last]:
        lam = float(curve.lam[point])
        cost = sum(run_kernel_on_log(part, slice(None), lam, MAX_TICKS, formula, rules).cost for part, rules in parts)
        points.append(point)
        rates.append(cost / len(log))
        if rates[-1] > FIRST_PRICE_MAX_RATE * curve.price:
            break
    end = points[-1] + 1
    return SpendCurve(curve.lam[:end], np.interp(np.arange(end), points, rates), curve.value[:end], curve.price)
