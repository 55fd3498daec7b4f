"""The baseline of a bid log: the logged outcomes, and the spend at which an agent wins the logged value."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rtbcore.agents.preparation import PreparedRun
from rtbcore.auction.rules import LOST
from rtbcore.auction.totals import Totals
from rtbcore.backtest.result import EPISODE_DTYPE
from rtbcore.backtest.trace import Trace
from rtbcore.model.bid_log import restore_logged_rows

MAX_SEARCH_REPLAYS = 4
VALUE_TOLERANCE = 0.002  # relative to the logged value; the search stops within it
MAX_EXTRAPOLATED_GAP = 0.02  # relative to the logged value; beyond it, only an interpolated spend is reported
DEFAULT_ELASTICITY = 0.5  # of value with respect to spend: value grows about as its square root
ELASTICITY_RANGE = 0.1, 1.0
MAX_STEP_FACTOR = 4  # between consecutive budgets of the search


def read_logged_outcomes(run: PreparedRun) -> tuple[np.ndarray, Trace]:
    """Return the episodes and the trace that the bid log of `run` records. No auction rule is applied to them."""
    log, edges = restore_logged_rows(run.test), run.schedule.edges
    assert log.bid is not None and log.won is not None
    payments = run.original.test.compute_logged_costs().astype(np.int64)

    def sum_by_episode(column: np.ndarray, dtype: type) -> np.ndarray:
        return np.diff(np.append(0, np.cumsum(column * log.won, dtype=dtype))[edges])

    episodes = np.zeros(edges[:, 1:].shape, EPISODE_DTYPE)
    episodes["auctions"] = np.diff(edges)
    episodes["lam"] = np.nan
    episodes["impressions"] = sum_by_episode(log.won, np.int64)
    episodes["clicks"] = sum_by_episode(log.click, np.int64)
    episodes["cost"] = sum_by_episode(payments, np.int64)
    episodes["value"] = sum_by_episode(log.compute_logged_pctrs(), np.float64)
    episodes["budget_left"] = episodes["cost"].sum(axis=1, keepdims=True) - episodes["cost"].cumsum(axis=1)
    trace = Trace.from_run(run, log.bid.astype(np.float64), episodes)
    return episodes, replace(trace, log=log, paid=np.where(log.won, payments, LOST))


def compute_saving(
    replay_at: Callable[[float], Totals], won: Totals, logged_value: float, logged_cost: int
) -> float | None:
    """Return the share of `logged_cost` (ticks) that an agent does not need to win `logged_value`; None if it cannot.

    The search is the secant method on log value against log budget.

    Args:
        replay_at: Returns the agent's totals at a multiple of the logged budget.
        won: Its totals at the logged budget.
    """
    if not (won.value > 0 and won.cost > 0 and logged_value > 0):
        return None
    gaps, log_costs = [math.log(won.value / logged_value)], [math.log(won.cost)]
    log_budget, elasticity = 0.0, DEFAULT_ELASTICITY
    while abs(gaps[-1]) > VALUE_TOLERANCE and len(gaps) <= MAX_SEARCH_REPLAYS:
        step = float(np.clip(-gaps[-1] / elasticity, -math.log(MAX_STEP_FACTOR), math.log(MAX_STEP_FACTOR)))
        log_budget += step
        won = replay_at(math.exp(log_budget))
        if not (won.value > 0 and won.cost > 0):
            break
        gaps.append(math.log(won.value / logged_value))
        log_costs.append(math.log(won.cost))
        elasticity = float(np.clip((gaps[-1] - gaps[-2]) / step, *ELASTICITY_RANGE))

    order = np.argsort(gaps)
    nearest = int(np.argmin(np.abs(gaps)))
    if min(gaps) <= 0 <= max(gaps):
        log_cost = float(np.interp(0, np.take(gaps, order), np.take(log_costs, order)))
    elif abs(gaps[nearest]) <= MAX_EXTRAPOLATED_GAP:
        log_cost = log_costs[nearest] - gaps[nearest] / elasticity
    else:
        return None
    return 1 - math.exp(log_cost) / logged_cost
