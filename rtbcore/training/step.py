"""The compiled step of a batch of training flights, with delayed outcomes, a CPC cap and episodes of any length."""

import math
from typing import Any, NamedTuple

import numpy as np

from rtbcore.agents.lookalike import summarize_weights
from rtbcore.auction.totals import ZERO_TOTALS, Totals
from rtbcore.hindsight.lambda_index import UNLIMITED_BUDGET, LambdaIndex, run_indexed_episode, write_rows_won
from rtbcore.pacing.cost_table import GRID_STEP, POINT_COUNT, interpolate_curve
from rtbcore.pacing.smoothing import update_prices, update_traffic
from rtbcore.training.actions import set_lambda
from rtbcore.training.observation import MEDIUM, OBSERVATION_LIMIT, FlightStats, write_observation
from rtbcore.training.pctr_level import write_level_observation
from rtbcore.training.plan import compute_cap_slack, update_plan
from rtbcore.training.regret import Hindsight, compute_remaining_optimum
from rtbcore.training.report import write_report
from rtbcore.training.sampling import LOG_STEP, Schedule
from rtbcore.utils.jit import jit, jit_inner

PRIOR_PAID_SHARE = 0.5  # of an auction's valuation, pCTR / λ; the guard assumes it until something is won
GUARD_RANGE = (0.8, 2.0)  # The guard stays within these factors of the λ that just meets the cap.

# The totals of one flight. Amounts are in ticks.
ACCOUNT = np.dtype(
    [
        ("budget", np.int64),
        ("budget_left", np.int64),
        ("unspendable", np.int64),  # the budget that the optimum leaves, to keep a cap
        ("value_won", float),
        ("remaining_optimum", float),  # the maximum value that `budget_left` can still buy
        ("reward_unit", float),  # the value that earns a reward of 1
        # Sums over the outcomes that have been reported to the bidder. Those of value are kept only under a cap.
        ("reported_cost", np.int64),
        ("reported_value", float),
        ("reported_valuation", float),  # value / λ
        ("has_feedback", np.bool_),  # whether the last step reported an episode with auctions
    ],
    align=True,
)
# The outcome of one episode of one flight.
OUTCOME = np.dtype(
    [
        ("lam", float),
        ("auctions", np.int64),
        ("impressions", np.int64),
        ("clicks", np.int64),
        ("cost", np.int64),
        ("value", float),
    ],
    align=True,
)


class BatchState(NamedTuple):
    """The market options and the arrays of a batch of flights."""

    delay: int  # in episodes
    cpc_cap: float  # in ticks; infinity if there is none
    schedule: Schedule
    auctions_left: np.ndarray  # [episodes done, flight], as a bidder expects them
    stats: np.ndarray  # [flight] of FLIGHT_STATS
    accounts: np.ndarray  # [flight] of ACCOUNT
    outcomes: np.ndarray  # [episode modulo its length, flight] of OUTCOME: a ring buffer that covers the delay


@jit()
def write_initial_observations(
    observations: np.ndarray, stats: np.ndarray, is_paper: bool, budgets: np.ndarray, auctions: np.ndarray
) -> None:
    """Write each flight's row of `observations` before its first episode."""
    for flight in range(len(observations)):
        row = observations[flight]
        write_observation(row, stats[flight], is_paper, 0, budgets[flight], auctions[flight], 0, ZERO_TOTALS)


@jit(_nrt=False)  # Reference counting would cost more than the step.
def step_flights(
    index: LambdaIndex,
    hindsight: Hindsight,
    batch: BatchState,
    t: int,
    factors: np.ndarray,
    is_from_lam0: bool,
    is_paper: bool,
    has_regret_reward: bool,
    observations: np.ndarray,
    rewards: np.ndarray,
    reports: np.ndarray,
) -> None:
    """Run episode `t` of each flight with its entry of `factors`, and write `observations`, `rewards` and `reports`.

    As in a replay, a flight's λ and observation change only after feedback.
    """
    schedule, stats, accounts = batch.schedule, batch.stats, batch.accounts
    outcomes = batch.outcomes[t % len(batch.outcomes)]
    previous_outcomes = batch.outcomes[(t - 1) % len(batch.outcomes)]
    # Three short loops beat one long one: the processor overlaps several flights while each waits for memory.
    for flight in range(len(factors)):
        account = accounts[flight]
        if t == 0 or account.has_feedback:
            lam = set_lambda(stats[flight], t, factors[flight], is_from_lam0)
        else:
            lam = previous_outcomes[flight].lam
        if batch.cpc_cap < math.inf:
            lam = max(lam, _compute_min_lambda(account, stats[flight], batch.cpc_cap, batch.auctions_left[t, flight]))
        outcome = outcomes[flight]
        outcome.lam = lam
        outcome.auctions = schedule[flight, t].chunk_count * index.edges[1]
        won = _run_episode(index, schedule[flight, t], lam, account.budget_left)
        outcome.impressions, outcome.clicks, outcome.cost, outcome.value = won

    for flight in range(len(factors)):
        account = accounts[flight]
        gain = outcomes[flight].value
        account.budget_left -= outcomes[flight].cost
        account.value_won += gain
        if has_regret_reward:
            spendable = max(account.budget_left - account.unspendable, 0)
            remaining_optimum = compute_remaining_optimum(hindsight, schedule, flight, t + 1, spendable)
            gain = gain + remaining_optimum - account.remaining_optimum
            account.remaining_optimum = remaining_optimum
        rewards[flight] = gain / account.reward_unit

    report_outcomes(batch, t, is_paper, observations, reports)


@jit(_nrt=False)
def report_outcomes(batch: BatchState, t: int, is_paper: bool, observations: np.ndarray, reports: np.ndarray) -> None:
    """Report to each flight the episode whose delay ends with episode `t`."""
    episode = t - batch.delay
    episodes_left = batch.schedule.shape[1] - t - 1
    latest_outcomes = batch.outcomes[t % len(batch.outcomes)]
    due_outcomes = batch.outcomes[episode % len(batch.outcomes)]
    for flight in range(len(reports)):
        account, stats = batch.accounts[flight], batch.stats[flight]
        auctions = 0
        won = ZERO_TOTALS
        if episode >= 0:
            outcome = due_outcomes[flight]
            auctions = outcome.auctions
            won = Totals(outcome.impressions, outcome.clicks, outcome.cost, outcome.value)
            account.reported_cost += outcome.cost
            if batch.cpc_cap < math.inf:
                account.reported_value += outcome.value
                account.reported_valuation += outcome.value / outcome.lam
            stats.lam = outcome.lam
        account.has_feedback = auctions > 0

        unpaid = batch.auctions_left[t + 1, flight]
        for pending in range(max(episode + 1, 0), t + 1):
            unpaid += batch.outcomes[pending % len(batch.outcomes), flight].auctions
        budget_left = account.budget - account.reported_cost
        lam = latest_outcomes[flight].lam
        write_report(reports[flight], lam, account.budget, budget_left, unpaid, episodes_left, auctions, won)
        if account.has_feedback:
            write_observation(observations[flight], stats, is_paper, episode + 1, budget_left, unpaid, auctions, won)


@jit(inline="always")
def _run_episode(index: LambdaIndex, episode: Any, lam: float, budget_left: int) -> Totals:
    """Return what `lam` wins in a record of EPISODE. Under drift, that is what a scaled λ wins on the logged rows."""
    chunk_count = len(index.edges) - 1
    scaled_lam = lam * episode.price_factor / episode.pctr_factor
    scaled_budget = budget_left
    if episode.price_steps:
        scaled_budget = np.int64(min(budget_left / episode.price_factor, UNLIMITED_BUDGET))
    impressions = clicks = cost = np.int64(0)
    value = 0.0
    for k in range(episode.first_chunk, episode.first_chunk + episode.chunk_count):
        chunk = k if k < chunk_count else k % chunk_count  # Division is slow, and seldom needed.
        won = run_indexed_episode(index, chunk, scaled_lam, scaled_budget - cost)
        impressions += won.impressions
        clicks += won.clicks
        cost += won.cost
        value += won.value * episode.pctr_factor
    if episode.price_steps:
        cost = min(np.int64(cost * episode.price_factor + 0.5), budget_left)
    return Totals(impressions, clicks, cost, value)


@jit_inner(_nrt=False, forceinline=True)
def _compute_min_lambda(account: Any, stats: FlightStats, cpc_cap: float, auctions_left: int) -> float:
    """Return the λ that consumes the slack under `cpc_cap`, if wins keep costing the same share of their valuation."""
    cost = account.reported_cost
    slack = cpc_cap * account.reported_value - cost
    future_spend = stats.budget - cost
    if slack >= future_spend:
        return 0.0
    if cost > 0 and stats.recent_auctions[MEDIUM] > 0:
        future_spend = min(future_spend, stats.recent_cost[MEDIUM] / stats.recent_auctions[MEDIUM] * auctions_left)
    paid_share = (cost + PRIOR_PAID_SHARE * stats.mean_price) / (account.reported_valuation + stats.mean_price)
    min_factor, max_factor = GUARD_RANGE
    return paid_share / cpc_cap * min(max(1 - slack / max(future_spend, 1), min_factor), max_factor)


@jit(_nrt=False)
def update_levels(levels: np.ndarray, batch: BatchState, sums: np.ndarray, t: int, observations: np.ndarray) -> None:
    """Complete the observation of each flight that step `t` gave feedback. `levels` is [flight, episode]."""
    episode = t - batch.delay
    for flight in range(len(sums)):
        if not batch.accounts[flight].has_feedback:
            continue
        pending_count = max(batch.delay, 1)
        pending_log_lam = 0.0
        for pending in range(t + 1 - pending_count, t + 1):
            pending_log_lam += math.log(batch.outcomes[pending % len(batch.outcomes), flight].lam) / pending_count
        outcome = batch.outcomes[episode % len(batch.outcomes), flight]
        write_level_observation(
            observations[flight],
            sums[flight],
            batch.stats[flight],
            levels[flight, episode],
            outcome.auctions,
            outcome.cost,
            outcome.value,
            pending_log_lam,
        )


@jit()
def update_forecasts(
    chunk_curves: np.ndarray, batch: BatchState, forecasts: np.ndarray, t: int, observations: np.ndarray
) -> None:
    """Update the forecast and the plan of each flight that step `t` gave feedback. `chunk_curves` is [chunk, point]."""
    episode = t - batch.delay
    logged_curve = np.empty(POINT_COUNT, np.float32)
    curve = np.empty(POINT_COUNT, np.float32)
    pending_lams = np.empty(min(batch.delay, t))
    pending_auctions = np.empty(len(pending_lams), np.int64)
    for flight in range(len(forecasts)):
        account = batch.accounts[flight]
        if not account.has_feedback:
            continue
        _write_curves(chunk_curves, batch.schedule[flight, episode], logged_curve, curve)
        outcome = batch.outcomes[episode % len(batch.outcomes), flight]
        update_prices(forecasts[flight], curve, outcome.auctions, outcome.lam, float(outcome.cost))
        update_traffic(forecasts[flight], curve, outcome.auctions)

        for index in range(batch.delay):
            pending = batch.outcomes[(episode + 1 + index) % len(batch.outcomes), flight]
            pending_lams[index] = pending.lam
            pending_auctions[index] = pending.auctions
        update_plan(
            observations[flight],
            forecasts[flight],
            outcome.lam,
            account.budget - account.reported_cost,
            batch.auctions_left[t + 1, flight],
            batch.schedule.shape[1] - t - 1,
            pending_lams,
            pending_auctions,
            compute_cap_slack(batch.cpc_cap, account.reported_cost, account.reported_value),
        )


@jit_inner(_nrt=False, forceinline=True)
def _write_curves(chunk_curves: np.ndarray, episode: Any, logged: np.ndarray, drifted: np.ndarray) -> None:
    """Write the cost curve of the requests of `episode`, with their `logged` and with their `drifted` pCTRs."""
    logged[:] = 0
    for k in range(episode.first_chunk, episode.first_chunk + episode.chunk_count):
        chunk_curve = chunk_curves[k % len(chunk_curves)]
        for point in range(POINT_COUNT):
            logged[point] += chunk_curve[point]
    offset = episode.pctr_steps * LOG_STEP / GRID_STEP
    for point in range(POINT_COUNT):
        drifted[point] = interpolate_curve(logged, point + offset)


@jit()
def compute_lookalike_weights(
    index: LambdaIndex, schedule: Schedule, t: int, lams: np.ndarray, weights: np.ndarray, is_percentile: bool
) -> np.ndarray:
    """Return the typical entry of `weights` that each flight won at `lams` in episode `t`, ignoring its budget."""
    chunk_count = len(index.edges) - 1
    chunk_length = index.edges[1]
    typical = np.empty(len(lams), np.float32)
    rows_won = np.empty(chunk_length, np.int64)
    for flight in range(len(lams)):
        win_count = 0
        episode = schedule[flight, t]
        scaled_lam = lams[flight] * episode.price_factor / episode.pctr_factor
        weights_won = np.empty(episode.chunk_count * chunk_length)
        for k in range(episode.first_chunk, episode.first_chunk + episode.chunk_count):
            row_count = write_rows_won(index, index.ranking, k % chunk_count, scaled_lam, rows_won)
            for row in rows_won[:row_count]:
                weights_won[win_count] = weights[row]
                win_count += 1
        typical[flight] = min(summarize_weights(weights_won[:win_count], is_percentile), OBSERVATION_LIMIT)
    return typical
