"""The hindsight optimum of the rest of a training flight, for the regret reward.

It is interpolated on the flight's curve of cost and value over a grid of decreasing λ. Only the few points near the
budget are needed, so each is summed on first use and updated incrementally afterwards.
"""

from typing import NamedTuple

import numpy as np

from rtbcore.hindsight.lambda_index import UNLIMITED_BUDGET, LambdaIndex, run_indexed_episode
from rtbcore.training.sampling import Schedule
from rtbcore.utils.jit import jit, jit_inner

COST_AND_VALUE = np.dtype([("cost", float), ("value", float)], align=True)
# What one λ buys in a flight from episode `since` to the end.
SUFFIX_SUM = np.dtype([("cost", float), ("value", float), ("since", np.int64)], align=True)
NOT_SUMMED = -1  # as `since`


class Hindsight(NamedTuple):
    """The state of `compute_remaining_optimum` for a batch of flights."""

    cumulative: np.ndarray  # from `build_cumulative_table`
    suffix_sums: np.ndarray  # [flight, grid point] of SUFFIX_SUM
    break_even: np.ndarray  # [flight]: the first grid point that costs more than the budget left


def create_hindsight(cumulative: np.ndarray, initial_points: np.ndarray) -> Hindsight:
    """Return the state of new flights, whose searches in the table `cumulative` start at `initial_points`."""
    point_count = len(cumulative)
    suffix_sums = np.empty((len(initial_points), point_count), SUFFIX_SUM)
    suffix_sums["since"] = NOT_SUMMED
    return Hindsight(cumulative, suffix_sums, initial_points.clip(0, point_count - 1))


@jit()
def build_cumulative_table(index: LambdaIndex, grid: np.ndarray, wraparound: int) -> np.ndarray:
    """Return [point, k]: the COST_AND_VALUE of the first k chunks of `index` at the λ `grid[point]`, with no budget.

    The table repeats `wraparound` chunks from the start, so that any episode is the difference of two entries.
    """
    chunk_count = len(index.edges) - 1
    table = np.zeros((len(grid), chunk_count + wraparound + 1), COST_AND_VALUE)
    for k in range(chunk_count + wraparound):
        for point in range(len(grid)):
            won = run_indexed_episode(index, k % chunk_count, grid[point], UNLIMITED_BUDGET)
            table[point, k + 1].cost = table[point, k].cost + won.cost
            table[point, k + 1].value = table[point, k].value + won.value
    return table


@jit(inline="always")
def _sum_suffix(hindsight: Hindsight, schedule: Schedule, flight: int, t: int, point: int) -> tuple[float, float]:
    """Return the cost and value of `flight` from episode `t` to its end, at the λ of the grid `point`."""
    if point < 0:  # above the grid's highest λ nothing is won
        return 0.0, 0.0

    suffix = hindsight.suffix_sums[np.uint64(flight), np.uint64(point)]
    if suffix.since == NOT_SUMMED:  # Sum the remaining episodes.
        cost = value = 0.0
        start = t
        stop = schedule.shape[1]
        sign = 1.0
    else:  # Subtract the episodes that have passed.
        cost = suffix.cost
        value = suffix.value
        start = suffix.since
        stop = t
        sign = -1.0

    table = hindsight.cumulative
    for index in range(start, stop):
        # Unsigned indices avoid Numba's checks for a negative one, which take much of this loop.
        episode = schedule[np.uint64(flight), np.uint64(index)]
        # Higher pCTRs win what a lower λ does, and so do lower prices.
        shifted_point = np.uint64(min(max(point + episode.pctr_steps - episode.price_steps, 0), len(table) - 1))
        before = table[shifted_point, np.uint64(episode.first_chunk)]
        after = table[shifted_point, np.uint64(episode.first_chunk + episode.chunk_count)]
        cost += sign * (after.cost - before.cost) * episode.price_factor
        value += sign * (after.value - before.value) * episode.pctr_factor

    suffix.cost = cost
    suffix.value = value
    suffix.since = t
    return cost, value


@jit_inner(_nrt=False, forceinline=True)  # Reference counting would cost more than the search.
def compute_remaining_optimum(hindsight: Hindsight, schedule: Schedule, flight: int, t: int, budget_left: int) -> float:
    """Return the value that `budget_left` ticks can buy in `flight` from episode `t` on. `t` must not decrease.

    A linear search finds the two grid points whose costs enclose the budget, and the result is interpolated.
    """
    if t == schedule.shape[1]:
        return 0.0
    point = hindsight.break_even[flight]
    while True:
        low_cost, low_value = _sum_suffix(hindsight, schedule, flight, t, point - 1)
        high_cost, high_value = _sum_suffix(hindsight, schedule, flight, t, point)
        hindsight.break_even[flight] = point
        if low_cost > budget_left:
            point -= 1
        elif high_cost > budget_left:
            return low_value + (high_value - low_value) * (budget_left - low_cost) / (high_cost - low_cost)
        elif point == len(hindsight.cumulative) - 1:  # the budget buys all
            return high_value
        else:
            point += 1


@jit()
def compute_capped_budgets(hindsight: Hindsight, schedule: Schedule, budgets: np.ndarray, cpc_cap: float) -> np.ndarray:
    """Return the part of each of `budgets` that a fixed λ can spend at no more than `cpc_cap` ticks per click."""
    capped_budgets = budgets.copy()
    if cpc_cap == np.inf:
        return capped_budgets
    start = np.int64(0)
    for flight in range(len(budgets)):
        previous_cost = previous_slack = 0.0
        for point in range(len(hindsight.cumulative)):
            cost, value = _sum_suffix(hindsight, schedule, flight, start, point)
            slack = cpc_cap * value - cost
            if slack < 0:
                cost_at_cap = previous_cost + (cost - previous_cost) * previous_slack / (previous_slack - slack)
                capped_budgets[flight] = min(cost_at_cap, budgets[flight])
            if slack < 0 or cost > budgets[flight]:
                break
            previous_cost = cost
            previous_slack = slack
    return capped_budgets


@jit()
def compute_fixed_lambda_values(hindsight: Hindsight, schedule: Schedule, budgets: np.ndarray) -> np.ndarray:
    """Return the value that each of `budgets` buys in its whole flight, and set `break_even` to its hindsight λ."""
    optima = np.empty(len(budgets))
    for flight in range(len(budgets)):
        optima[flight] = compute_remaining_optimum(hindsight, schedule, flight, 0, budgets[flight])
    return optima
