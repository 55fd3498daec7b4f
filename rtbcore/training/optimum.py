"""The optimum of training flights as a replay defines it: buying by decreasing pCTR / price, at the minimum price.

It is bound to no formula and never overpays, so it exceeds any fixed λ of an ORTB formula, and by far under first
price. It is interpolated in a table like that of `regret`, with a relative error of about 0.001.
"""

import numpy as np

from rtbcore.agents.task import Task
from rtbcore.auction.formulas import LINEAR, Formula
from rtbcore.auction.rules import apply_min_payments, get_min_winning_bid
from rtbcore.hindsight.optimum import LINEAR_FORMULA
from rtbcore.hindsight.spend_curve import mask_unwinnable_auctions
from rtbcore.hindsight.threshold import BIN_MIN_LAMBDA, BIN_SHIFT, compute_threshold_bits
from rtbcore.model.log import Log
from rtbcore.training.regret import COST_AND_VALUE
from rtbcore.training.sampling import Schedule
from rtbcore.utils.jit import jit


def is_fixed_lambda_optimal(task: Task, formula: Formula, log: Log) -> bool:
    """Return whether `formula` at the best λ attains the optimum on `log`, so that the regret's table suffices."""
    rules = task.rules
    cap_binds = get_min_winning_bid(log.max_price, rules) > rules.cap
    return formula.kind == LINEAR and not (rules.first_price or rules.truncate or cap_binds)


def apply_optimum_prices(task: Task, log: Log) -> Log:
    """Return `log` with each auction's minimum payment, and no value where the `max_bid` of `task` cannot win."""
    rules = task.protocol.get_tick_rules(task.scale)
    if task.protocol.max_bid is not None:
        log = mask_unwinnable_auctions(log, rules)
    return apply_min_payments(log, rules)


def build_optimum_table(log: Log, edges: np.ndarray, grid: np.ndarray, wraparound: int) -> np.ndarray:
    """As `build_cumulative_table`, without sorting, for the auctions whose pCTR / price exceeds each λ of `grid`."""
    first_point_of_bin = np.searchsorted(-grid, -BIN_MIN_LAMBDA).clip(max=len(grid) - 1)
    return _sum_by_point(log.pctr, log.price, edges, first_point_of_bin, len(grid), wraparound)


def estimate_break_even(table: np.ndarray, schedule: Schedule, budgets: np.ndarray) -> np.ndarray:
    """Return for each flight the point of `table` at which chunks of the mean cost exhaust its entry of `budgets`."""
    mean_chunk_costs = table["cost"][:, -1] / (table.shape[1] - 1)
    chunk_count = np.maximum(schedule["chunk_count"].sum(axis=1), 1)
    mean_drift = (schedule["pctr_steps"] - schedule["price_steps"]).mean(axis=1).astype(np.int64)
    return np.searchsorted(mean_chunk_costs, budgets / chunk_count) - mean_drift


@jit()
def _sum_by_point(
    pctr: np.ndarray,
    price: np.ndarray,
    edges: np.ndarray,
    first_point_of_bin: np.ndarray,
    point_count: int,
    wraparound: int,
) -> np.ndarray:
    chunk_count = len(edges) - 1
    table = np.zeros((point_count, chunk_count + wraparound + 1), COST_AND_VALUE)
    # Of the auctions so far that each point is the first to buy.
    cost_at_point = np.zeros(point_count)
    value_at_point = np.zeros(point_count)
    for k in range(chunk_count + wraparound):
        chunk = k % chunk_count
        for row in range(edges[chunk], edges[chunk + 1]):
            if pctr[row] > 0:
                point = first_point_of_bin[compute_threshold_bits(pctr[row], price[row], LINEAR_FORMULA) >> BIN_SHIFT]
                cost_at_point[point] += price[row]
                value_at_point[point] += pctr[row]
        cost = value = 0.0
        for point in range(point_count):
            cost += cost_at_point[point]
            value += value_at_point[point]
            table[point, k + 1].cost = cost
            table[point, k + 1].value = value
    return table
