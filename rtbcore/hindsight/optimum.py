"""The hindsight optimum: the fractional knapsack problem, with a budget, carry-over and a cap on cost per click.

The greedy solution buys auctions by descending pCTR / price. To avoid a full sort, a histogram of that ratio shows
which bins the budget buys entirely, and only the marginal bin, in which the budget is exhausted, is sorted.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtbcore.auction.formulas import Formula
from rtbcore.auction.rules import apply_min_payments
from rtbcore.auction.totals import Totals, add_totals
from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.hindsight.spend_curve import mask_unwinnable_auctions
from rtbcore.hindsight.threshold import BIN_COUNT, BIN_SHIFT, compute_threshold_bits, compute_threshold_histogram
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.protocols.protocol import Protocol, Schedule
from rtbcore.utils.jit import jit

LINEAR_FORMULA = Formula()  # under which an auction's threshold is its pCTR / price
FLOAT32_TOLERANCE = 1e-6  # exceeds the relative error of a float32 product


class Allocation(NamedTuple):
    """The optimal allocation of `budget` ticks to rows `start` to `end`."""

    start: int
    end: int
    budget: int
    totals: Totals
    lam: float  # the marginal value of one more tick


def optimum(log: Log, budget: int) -> Totals:
    """Return the totals with the maximum value that `budget` can buy on `log` when every price is known.

    Args:
        log: The auctions, taken as one flight.
        budget: In the log's ticks.

    Returns:
        The totals of the auctions bought, by descending pCTR / price. The last is bought fractionally, and counts in
        cost and value only.

    Example:
        optimum(log, log.cost // 32).value
    """
    log.require_prices()
    return _allocate_budget(log, 0, len(log), budget).totals


def compute_hindsight_optimum(protocol: Protocol, log: Log, budget: int, schedule: Schedule | None = None) -> Totals:
    """Return the optimum over all flights of `log` under `protocol`, with `budget` ticks per whole flight."""
    return sum_totals(compute_optimum_components(protocol, log, budget, schedule))


def compute_optimum_components(
    protocol: Protocol, log: Log, budget: int, schedule: Schedule | None = None
) -> list[Totals]:
    """Return each flight's best-scoring totals under a soft cap, or else one item: the optimum over all flights.

    `budget` is in ticks per whole flight. `schedule` divides it among the flights, and is built from `log` by default.
    """
    log.require_prices()
    rules = protocol.get_tick_rules(log.scale)
    if protocol.max_bid is not None:
        log = mask_unwinnable_auctions(log, rules)
    log = apply_min_payments(log, rules)

    allocations: list[Allocation] = []
    schedule = schedule or protocol.make_schedule(log)
    flight_rows = schedule.edges[:, [0, -1]].tolist()
    for (start, end), flight_budget in zip(flight_rows, schedule.get_flight_budgets(budget), strict=True):
        latest = _allocate_budget(log, start, end, flight_budget)
        # Budget carries over only to later flights. Pool adjacent flights while the later has the higher marginal
        # value.
        while protocol.carry_over and allocations and latest.lam > allocations[-1].lam:
            earlier = allocations.pop()
            pooled_budget = min(earlier.budget + latest.budget, MAX_TICKS)
            latest = _allocate_budget(log, earlier.start, end, pooled_budget)
        allocations.append(latest)

    cpc_cap = protocol.get_cpc_cap_ticks(log.scale, log.facts.value_unit)
    if protocol.has_soft_cap:
        return [_maximize_soft_score(log, allocation, cpc_cap) for allocation in allocations]
    totals = sum_totals([allocation.totals for allocation in allocations])
    if cpc_cap == math.inf or totals.cost <= cpc_cap * totals.value:
        return [totals]
    return [_enforce_cpc_cap(log, allocations, cpc_cap)]


def sum_totals(totals: Sequence[Totals]) -> Totals:
    """Return the field-wise sum of `totals`."""
    return Totals._make(map(sum, zip(*totals, strict=True)))


def _allocate_budget(log: Log, start: int, end: int, budget: int) -> Allocation:
    whole_bins, marginal_rows = _select_affordable_bins(
        log.pctr[start:end], log.price[start:end], log.click[start:end], budget
    )
    rows = _sort_by_efficiency(log, start + marginal_rows)
    paid = _allocate_budget_greedily(log, rows, budget - whole_bins.cost)
    totals = add_totals(whole_bins, _sum_allocated_rows(log, rows, paid))

    unfilled_rows = rows[paid < log.price[rows]]
    lam = 0.0
    if len(unfilled_rows):
        marginal_row = unfilled_rows[0]
        lam = float(log.pctr[marginal_row]) / int(log.price[marginal_row])
    return Allocation(start, end, budget, totals, lam)


@jit()
def _select_affordable_bins(
    pctr: np.ndarray, price: np.ndarray, click: np.ndarray, budget: int
) -> tuple[Totals, np.ndarray]:
    """Buy the best bins that fit in `budget` ticks. Return their totals, and the rows of the marginal bin."""
    cost_by_bin, value_by_bin = compute_threshold_histogram(pctr, price, LINEAR_FORMULA)
    marginal_bin = BIN_COUNT - 1
    cost = 0
    while marginal_bin > 0 and cost + cost_by_bin[marginal_bin] <= budget:
        cost += cost_by_bin[marginal_bin]
        marginal_bin -= 1
    value = 0.0
    for whole_bin in range(marginal_bin + 1, BIN_COUNT):  # a loop compiles faster than `sum`
        value += value_by_bin[whole_bin]

    impressions = clicks = 0
    marginal_rows = np.empty(len(price) + 1, np.int64)  # only written pages use memory
    marginal_count = 0
    for row in range(len(price)):
        row_bin = compute_threshold_bits(pctr[row], price[row], LINEAR_FORMULA) >> BIN_SHIFT
        bought = row_bin > marginal_bin
        impressions += bought
        clicks += bought & click[row]
        # Branchless append: every row is written, and the next overwrites it unless it was counted.
        marginal_rows[marginal_count] = row
        marginal_count += (row_bin == marginal_bin) & (pctr[row] > 0)
    return Totals(impressions, clicks, cost, value), marginal_rows[:marginal_count]


def _enforce_cpc_cap(log: Log, allocations: list[Allocation], cpc_cap: float) -> Totals:
    """Drop the least efficient auctions of `allocations` until the cost in ticks is at most `cpc_cap` × value."""
    candidates = []
    paid_by_row = np.zeros(len(log), np.int64)
    for allocation in allocations:
        rows = _sort_by_efficiency(log, _select_candidate_rows(log, allocation))
        paid_by_row[rows] = _allocate_budget_greedily(log, rows, allocation.budget)
        candidates.append(rows)
    rows = _sort_by_efficiency(log, np.concatenate(candidates))
    paid = paid_by_row[rows]

    excess_cost = np.cumsum(paid - cpc_cap * _compute_bought_values(log, rows, paid))  # in ticks, after each row
    exceeds_cap = excess_cost > 0
    if exceeds_cap.any():
        # Keep the rows before the first that exceeds the cap, and the fraction of that row which reaches the cap.
        last = int(np.argmax(exceeds_cap))
        slack = -excess_cost[last - 1] if last else 0.0
        rows = rows[: last + 1]
        paid = paid[: last + 1].astype(np.float64)
        paid[last] *= slack / (excess_cost[last] + slack)
    return _sum_allocated_rows(log, rows, paid)


def _maximize_soft_score(log: Log, allocation: Allocation, target: float) -> Totals:
    """Return the prefix of `allocation` with the maximum `compute_soft_score`, at `target` ticks per conversion.

    The score increases until the target is reached. Beyond that, it has no local maximum within one auction.
    """
    if allocation.totals.cost <= target * allocation.totals.value:
        return allocation.totals
    rows = _sort_by_efficiency(log, _select_candidate_rows(log, allocation))
    paid = _allocate_budget_greedily(log, rows, allocation.budget)
    scores = compute_soft_score(np.cumsum(_compute_bought_values(log, rows, paid)), np.cumsum(paid), target)
    totals_at_target = _enforce_cpc_cap(log, [allocation], target)
    if totals_at_target.value >= scores.max(initial=0):
        return totals_at_target
    bought = slice(int(scores.argmax()) + 1)
    return _sum_allocated_rows(log, rows[bought], paid[bought])


def _select_candidate_rows(log: Log, allocation: Allocation) -> np.ndarray:
    """Return all rows that `allocation` bought, and possibly a few just below its λ."""
    pctr = log.pctr[allocation.start : allocation.end]
    price = log.price[allocation.start : allocation.end]
    lam = np.float32(allocation.lam * (1 - FLOAT32_TOLERANCE))
    return allocation.start + np.flatnonzero((pctr > 0) & (pctr >= price * lam))


def _sort_by_efficiency(log: Log, rows: np.ndarray) -> np.ndarray:
    price_per_value = log.price[rows] / log.pctr[rows].astype(np.float64)
    return rows[np.argsort(price_per_value, kind="stable")]


def _allocate_budget_greedily(log: Log, rows: np.ndarray, budget: int) -> np.ndarray:
    """Return the ticks that `budget` pays for each of `rows` in order: full prices, one partial price, then zeros."""
    price = log.price[rows].astype(np.int64)
    cost_before = np.cumsum(price) - price
    return np.clip(budget - cost_before, 0, price)


def _compute_bought_values(log: Log, rows: np.ndarray, paid: np.ndarray) -> np.ndarray:
    """Return the pCTR of each of `rows` times the fraction of its price in `paid`. A free auction counts in full."""
    price = log.price[rows]
    paid_fraction = np.divide(paid, price, out=np.ones(len(rows)), where=price > 0)
    return log.pctr[rows] * paid_fraction


def _sum_allocated_rows(log: Log, rows: np.ndarray, paid: np.ndarray) -> Totals:
    filled_rows = rows[paid == log.price[rows]]
    return Totals(
        impressions=len(filled_rows),
        clicks=int(log.click[filled_rows].sum()),
        cost=int(paid.sum()),
        value=float(_compute_bought_values(log, rows, paid).sum()),
    )
