"""AuctionNet's score under a soft cost target, and its optimum where a bidder wins at most one slot of an auction.

The frontier is the maximum value at each cost: the linear relaxation of the multiple-choice knapsack problem. Each
auction offers a chain of upgrades, from no slot to better slots, and all upgrades are bought by ascending unit cost
(cost per unit of value).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rtbcore.stats.row_sampling import sample_row_indices
from rtbcore.utils.jit import jit

# Sorting all upgrades is slow, so a sample of the auctions first estimates a cutoff on the unit cost.
SAMPLE_SIZE = 8000
SAMPLE_MARGIN = 1.2  # multiplies the sample's share of the budget, so that the cutoff is seldom too low


def compute_soft_score(value: ArrayLike, cost: ArrayLike, max_cpc: ArrayLike) -> np.ndarray:
    """Return `value`, multiplied by (`max_cpc` / cost per unit of value)² where that cost exceeds `max_cpc`.

    The arguments broadcast against each other. Zero value scores 0, and value at zero cost has no penalty.

    Args:
        value: Conversions, sampled or expected.
        cost: Their cost.
        max_cpc: The target cost per conversion, in the unit of `cost`.

    Returns:
        Scores in float64, with the broadcast shape. For three scalars, convert the result with `float()`.
    """
    value = np.asarray(value, np.float64)
    cost = np.asarray(cost, np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        target_ratio = value * np.asarray(max_cpc, np.float64) / cost
    return value * np.fmin(target_ratio, 1.0) ** 2  # fmin ignores the NaN of 0 / 0


class Frontier(NamedTuple):
    """The vertices of the frontier, from zero cost until the budget or the upgrades are exhausted. Both ascend."""

    cost: np.ndarray  # in the unit of the prices
    value: np.ndarray


class _Upgrades(NamedTuple):
    cost: np.ndarray
    value: np.ndarray


def compute_best_score(
    pctr: np.ndarray, prices: np.ndarray, exposure: ArrayLike, budget: float, max_cpc: float
) -> float:
    """Return the maximum `compute_soft_score` on the frontier. `budget` and `max_cpc` are in the unit of `prices`."""
    cost, value = compute_frontier(pctr, prices, exposure, budget)
    best = float(compute_soft_score(value, cost, max_cpc).max())
    # Between two vertices the score peaks only where the unit cost crosses the target.
    excess_cost = cost - max_cpc * value
    if excess_cost[-1] > 0:
        crossing = int(np.argmax(excess_cost > 0))
        segment = slice(crossing - 1, crossing + 1)
        best = max(best, float(np.interp(0, excess_cost[segment], value[segment])))
    return best


def compute_frontier(pctr: np.ndarray, prices: np.ndarray, exposure: ArrayLike, budget: float) -> Frontier:
    """Return the maximum value that each cost up to `budget` can buy.

    Args:
        pctr: Each auction's value, if the ad is shown.
        prices: The payment if the ad is shown, by slot (row) and auction (column). Infinity marks an unavailable slot.
        exposure: Each slot's probability that its ad is shown.
        budget: In the unit of `prices`.
    """
    prices = np.ascontiguousarray(prices, np.float64)
    exposure_array = np.asarray(exposure, np.float64)
    max_unit_cost = _estimate_max_unit_cost(pctr, prices, exposure_array, budget)
    upgrades = _sort_upgrades(pctr, prices, exposure_array, max_unit_cost)
    if max_unit_cost < math.inf and upgrades.cost.sum() < budget:
        upgrades = _sort_upgrades(pctr, prices, exposure_array, math.inf)

    cost = np.append(0, upgrades.cost.cumsum())
    value = np.append(0, upgrades.value.cumsum())
    crossing = int(np.searchsorted(cost, budget, side="right"))
    if crossing < len(cost):  # This upgrade is bought fractionally.
        value[crossing] = np.interp(budget, cost[crossing - 1 : crossing + 1], value[crossing - 1 : crossing + 1])
        cost[crossing] = budget
    return Frontier(cost[: crossing + 1], value[: crossing + 1])


def _estimate_max_unit_cost(pctr: np.ndarray, prices: np.ndarray, exposure: np.ndarray, budget: float) -> float:
    """Estimate from a sample a unit cost that is likely above that of the last upgrade within `budget`."""
    if len(pctr) < 2 * SAMPLE_SIZE:
        return math.inf
    rows = sample_row_indices(len(pctr), SAMPLE_SIZE)
    sample = _sort_upgrades(pctr[rows], prices.take(rows, axis=1), exposure, math.inf)
    crossing = int(np.searchsorted(sample.cost.cumsum(), SAMPLE_MARGIN * budget * len(rows) / len(pctr), side="right"))
    return sample.cost[crossing] / sample.value[crossing] if crossing < len(sample.cost) else math.inf


def _sort_upgrades(pctr: np.ndarray, prices: np.ndarray, exposure: np.ndarray, max_unit_cost: float) -> _Upgrades:
    cost = np.empty(prices.size)  # only written pages use memory
    value = np.empty(prices.size)
    count = _write_upgrades(pctr, prices, exposure, max_unit_cost, cost, value)
    order = np.argsort(cost[:count] / value[:count])
    return _Upgrades(cost[order], value[order])


@jit()
def _write_upgrades(
    pctr: np.ndarray,
    prices: np.ndarray,
    exposure: np.ndarray,
    max_unit_cost: float,
    cost: np.ndarray,
    value: np.ndarray,
) -> int:
    """Write to `cost` and `value` the upgrades with a unit cost of at most `max_unit_cost`. Return their count."""
    count = 0
    for auction in range(len(pctr)):
        min_price = math.inf
        for slot in range(len(exposure)):
            min_price = min(min_price, prices[slot, auction])
        if not min_price <= max_unit_cost * pctr[auction] or pctr[auction] == 0:
            continue

        current_exposure = current_cost = 0.0
        while True:  # Upgrade to the slot with the lowest marginal cost per exposure.
            best_slot = 0
            best_rate = math.inf
            for slot in range(len(exposure)):
                if exposure[slot] > current_exposure:
                    rate = (exposure[slot] * prices[slot, auction] - current_cost) / (exposure[slot] - current_exposure)
                    if rate < best_rate:
                        best_slot = slot
                        best_rate = rate
            if best_rate == math.inf or best_rate > max_unit_cost * pctr[auction]:
                break
            added_exposure = exposure[best_slot] - current_exposure
            cost[count] = best_rate * added_exposure
            value[count] = pctr[auction] * added_exposure
            current_exposure = exposure[best_slot]
            current_cost += cost[count]
            count += 1
    return count
