"""The feedback after an episode, unscaled: the environment's `info`, and its equivalent in a replay."""

from typing import Any, TypeAlias

import numpy as np

from rtbcore.agents.state import State
from rtbcore.auction.totals import Totals
from rtbcore.utils.jit import jit

# It holds only what a `State` also has, so that a policy that uses it can be replayed. Amounts are in ticks.
REPORT = np.dtype(
    [
        ("lam", float),  # the last one bid; at the start, λ₀
        ("budget", np.int64),
        ("budget_left", np.int64),  # as far as the spend has been reported
        ("auctions_left", np.int64),  # those that `budget_left` has to cover
        ("episodes_left", np.int64),
        # Of the episode whose outcome has just arrived. Zero if there is none.
        ("episode_auctions", np.int64),
        ("episode_impressions", np.int64),
        ("episode_clicks", np.int64),
        ("episode_cost", np.int64),
        ("episode_value", float),
    ],
    align=True,
)
Report: TypeAlias = Any  # one record of REPORT; compiled code reads its fields as attributes


def create_reports(lam0: np.ndarray, budgets: np.ndarray, auctions: np.ndarray, episodes: int) -> np.ndarray:
    """Return a REPORT for each new flight, from its entry of `lam0`, `budgets` (ticks) and `auctions`."""
    reports = np.zeros(len(budgets), REPORT)
    reports["lam"] = lam0
    reports["budget"] = reports["budget_left"] = budgets
    reports["auctions_left"] = auctions
    reports["episodes_left"] = episodes
    return reports


@jit(forceinline=True)
def write_report(
    report: Report,
    lam: float,
    budget: int,
    budget_left: int,
    auctions_left: int,
    episodes_left: int,
    auctions: int,
    won: Totals,
) -> None:
    """Write to `report` the totals `won` in an episode of `auctions` auctions, and the flight's other fields."""
    report.lam = lam
    report.budget = budget
    report.budget_left = budget_left
    report.auctions_left = auctions_left
    report.episodes_left = episodes_left
    report.episode_auctions = auctions
    report.episode_impressions = won.impressions
    report.episode_clicks = won.clicks
    report.episode_cost = won.cost
    report.episode_value = won.value


def create_report_from_state(state: State, lam0: float) -> np.ndarray:
    """Return an array of the one REPORT that a training flight from `lam0` would have in a replay's `state`."""
    reports = np.empty(1, REPORT)
    write_report(
        reports[0],
        state.lam if state.t else lam0,
        state.flight.budget,
        state.budget_left,
        state.auctions_unpaid,
        state.episodes_left,
        state.auctions,
        Totals(state.impressions, state.clicks, state.cost, state.value),
    )
    return reports
