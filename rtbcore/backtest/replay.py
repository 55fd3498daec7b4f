"""Replay: fit an agent on the training log, then run it on the test log."""

import copy
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from rtbcore.agents.base import Agent, AuctionAgent, EpisodeAgent
from rtbcore.agents.errors import wrap_agent_errors
from rtbcore.agents.fitting import drop_unsupported_soft_cap, fit_agent
from rtbcore.agents.loading import is_built_in
from rtbcore.agents.overlap import has_training_overlap
from rtbcore.agents.preparation import PreparedRun, prepare_run
from rtbcore.agents.task import Task
from rtbcore.auction.totals import Totals
from rtbcore.backtest.baseline import compute_saving, read_logged_outcomes
from rtbcore.backtest.bounds import Estimate, compute_unconfirmed_share, count_labeled_wins, iter_bounding_markets
from rtbcore.backtest.margins import compute_unspendable_share
from rtbcore.backtest.metrics import compute_scores
from rtbcore.backtest.result import EPISODE_DTYPE, Result, sum_episodes
from rtbcore.backtest.trace import Trace
from rtbcore.engine.ledger import FlightRemainder
from rtbcore.engine.runner import EpisodeRunner
from rtbcore.hindsight.optimum import compute_optimum_components, sum_totals
from rtbcore.model.clicks import compute_test_calibration
from rtbcore.model.log import MAX_TICKS, Campaign, Log
from rtbcore.protocols.budget import Budget
from rtbcore.protocols.protocol import Amount, Protocol, Schedule
from rtbcore.utils.caching import cache_on_instance
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

# `rehearse` runs many times per fit. This much training data suffices to compare parameters.
REHEARSAL_ROWS = 250_000
MAX_REHEARSAL_FLIGHTS = 200
NO_BID_BUFFER = np.empty(0)
T = TypeVar("T")

SIGNAL_CHECK_SECONDS = 0.1  # not every system wakes a waiting thread for a signal


def replay(
    campaign: Campaign,
    agent: Agent,
    budget: Budget | Amount | None = None,
    protocol: str | Protocol | None = None,
    *,
    money: Amount | None = None,
    seed: int = 0,
    trace: bool = False,
    saving: bool = True,
    progress: Progress = ignore_progress,
) -> Result:
    """Fit a copy of `agent` on the training log, run it on the test log, and score it against the optimum.

    Args:
        campaign: The training and the test log, as from `rtbcore.data.load_campaign`.
        agent: The bidder, which is not modified. The fitted copy is the result's `agent`.
        budget: A share such as "1/32", which is the default, or a `Budget`. On a bid log a share refers to the
            logged spend of each flight, and is 1 by default. Under "auctionnet" the default is the advertiser's budget.
        protocol: A name in `PROTOCOLS`, or one from `make_protocol` with market options. By default "whole", and
            "auctionnet" on AuctionNet's logs.
        money: Instead of `budget`, an amount per flight in the unit of `spend`.
        seed: The seed of the agent's random numbers.
        trace: Whether to keep each auction's bid and outcome, as the result's `trace`.
        saving: Whether to compute `saving`, which takes up to four more replays. It applies to a bid log only.
        progress: A callback for the progress of training and of a multi-flight replay.

    Example:
        >>> replay(load_campaign("3358"), Planner(), budget="1/16")["share_of_optimum"]
    """
    if budget is not None and money is not None:
        raise InputError(f"give `budget=` or `money=`, not both; got {budget} and {money}")
    if len(campaign.test) == 0:
        raise InputError(f"{campaign.name}: the test log has no auctions")
    if isinstance(agent, EpisodeAgent) and agent.cold_start is not None:
        campaign.test.require_clicks("cold_start", f"the test part of {campaign.name}")
    budget = Budget.of(budget) if money is None else Budget.money(money)
    if _has_logged_outcomes(agent, campaign.test) and campaign.test.logged_cost:
        budget = Budget.share(1)
    run = prepare_run(campaign, protocol, budget, agent, seed=seed, progress=progress)
    return replay_run(run, agent, run.task.budget, trace, saving)


def _has_logged_outcomes(agent: Agent, test: Log) -> bool:
    """Return whether `test` records the outcomes of `agent`, so that nothing has to be simulated."""
    return test.is_bid_log and isinstance(agent, Agent) and agent.is_logging_policy


def replay_run(run: PreparedRun, agent: Agent, flight_budget: int, trace: bool = False, saving: bool = False) -> Result:
    """Replay `agent` on `run` with `flight_budget` ticks per full flight. `trace` and `saving` are as in `replay`."""
    campaign, test, protocol = run.campaign, run.test, run.task.protocol
    task = drop_unsupported_soft_cap(agent, replace(run.task, budget=flight_budget))
    optimum_components = compute_optimum_components(protocol, test, flight_budget, run.schedule)
    optimum = sum_totals(optimum_components)
    flight_budgets = run.schedule.get_flight_budgets(flight_budget)
    if run.has_censored_prices or test.is_bid_log:  # The agent is fitted several times, so train its policy once.
        with wrap_agent_errors(agent, "in training"):
            agent = agent.trained(campaign, protocol, task.seed, progress=task.progress)
    estimate = None
    run_trace: Trace | None
    if is_logged := _has_logged_outcomes(agent, test):
        fitted_agent = copy.copy(agent)
        episodes, run_trace = read_logged_outcomes(run)
        if run.has_censored_prices:
            value = sum_episodes(episodes).value
            estimate = Estimate(value_range=(value, value), unconfirmed=0.0)
    else:
        fitted_agent = fit_agent(agent, task)
        if has_training_overlap(test, fitted_agent.training_row_hashes):
            raise InputError(f"{campaign.name}: the policy was trained on rows of this test log; use a later `split=`")
        records_bids = trace or run.has_censored_prices or run.has_censored_clicks or test.revenue is not None
        bids = np.empty(len(test)) if records_bids else NO_BID_BUFFER
        episodes = run_agent_on_log(fitted_agent, test, task, bids, run.schedule)
        run_trace = Trace.from_run(run, bids, episodes) if records_bids else None
        if run_trace and run.has_censored_prices:
            values = [float(episodes["value"].sum()), *_iter_value_bounds(replace(run, task=task), agent)]
            estimate = Estimate((min(values), max(values)), compute_unconfirmed_share(run_trace))
    result = Result(
        campaign=campaign.name,
        source=campaign.source,
        agent=fitted_agent,
        protocol=protocol,
        seed=task.seed,
        scale=test.scale,
        flight_budget=flight_budget,
        total_budget=sum(flight_budgets),
        episodes=episodes,
        optimum=optimum,
        calibration=compute_test_calibration(run.original),
        unspendable_share=compute_unspendable_share(run, flight_budget, optimum),
        trace=run_trace if trace else None,
        estimate=estimate,
        known_clicks=count_labeled_wins(run_trace) if run_trace and run.has_censored_clicks else None,
        revenue=run_trace.revenue if run_trace else None,
        clock=run.schedule.clock,
        optimum_scores=compute_scores(optimum_components, protocol.get_cpc_cap_ticks(test.scale))
        if protocol.has_soft_cap
        else None,
        has_clicks=test.facts.has_clicks,
        end_times=_get_end_times(run),
        no_bid_rows=sum(log.facts.no_bid_rows for log in (run.original.train, test) if isinstance(log, Log)),
    )
    if test.won is not None and flight_budgets == run.compute_logged_costs(run.schedule):
        logged_value = result.totals.value if is_logged else float(test.compute_logged_pctrs().sum(dtype=np.float64))
        result = replace(result, logged_value=logged_value)
        if is_logged:
            result = replace(result, saving=0.0)
        elif saving:
            replay_at = partial(_replay_scaled_budget, run, task, agent)
            result = replace(result, saving=compute_saving(replay_at, result.totals, logged_value, result.total_budget))
    return _denormalize_values(result, task.value_unit, run.original.test) if task.value_unit else result


def _get_end_times(run: PreparedRun) -> np.ndarray | None:
    """Return the last timestamp of each episode of the single flight of `run`, if they can serve as a time axis."""
    test = run.test
    if test.time is None or test.facts.auctionnet or not run.task.protocol.single_flight:
        return None
    times = test.time[np.maximum(run.schedule.edges[0, 1:] - 1, 0)]
    return times if times[0] < times[-1] and (np.diff(times) >= 0).all() else None


def _replay_scaled_budget(run: PreparedRun, task: Task, agent: Agent, factor: float) -> Totals:
    """Return the totals of `agent`, refitted, in `run` with the budget of `task` multiplied by `factor`."""
    task = replace(task, budget=min(max(round(factor * task.budget), 1), MAX_TICKS), progress=ignore_progress)
    return sum_episodes(run_agent_on_log(fit_agent(agent, task), run.test, task, schedule=run.schedule))


def _denormalize_values(result: Result, unit: float, test: Log) -> Result:
    """Convert the values of `result` from multiples of `unit` to money. Its trace gets the pCTRs of `test` back."""
    episodes = result.episodes.copy()
    episodes["value"] *= unit
    episodes["lam"] *= unit
    optimum = result.optimum._replace(value=result.optimum.value * unit)
    result = replace(result, episodes=episodes, optimum=optimum, value_unit=unit)
    if result.logged_value:
        result = replace(result, logged_value=result.logged_value * unit)
    if result.estimate:
        low, high = result.estimate.value_range
        result = replace(result, estimate=result.estimate._replace(value_range=(low * unit, high * unit)))
    if result.trace:
        log = replace(result.trace.log, pctr=test.pctr, facts=replace(result.trace.log.facts, value_unit=None))
        result = replace(result, trace=replace(result.trace, log=log))
    return result


def _iter_value_bounds(run: PreparedRun, agent: Agent) -> Iterator[float]:
    """Yield the value that `agent`, refitted, wins in `run` with censored prices at their minimum, then maximum."""
    for market, protocol in iter_bounding_markets(run.campaign, run.task.protocol):
        bounding_run = run.replace_market(market, protocol, agent)
        task = bounding_run.task
        episodes = run_agent_on_log(fit_agent(agent, task), bounding_run.test, task, schedule=run.schedule)
        yield float(episodes["value"].sum())


def rehearse(agent: Agent, task: Task) -> float:
    """Return the value that `agent` wins on the training log of `task`. Call it in `fit` to choose parameters.

    The agent is not refitted. A long log is subsampled or truncated, at the same budget per auction.
    """
    if isinstance(agent, EpisodeAgent):
        agent = copy.copy(agent)
        agent.lookalike = None  # the pCTRs of the task passed to `fit` are already weighted
        agent.under_cap = "free"  # parameters are evaluated without the cap guard
        agent.cold_start = None  # applies to the test log's pCTRs only
    log, backtest_task, schedule = _prepare_rehearsal(task)
    return float(run_agent_on_log(agent, log, backtest_task, schedule=schedule)["value"].sum())


@cache_on_instance
def _prepare_rehearsal(task: Task) -> tuple[Log, Task, Schedule]:
    """Return the training rows of `task` that `rehearse` replays, with their task and their schedule."""
    log = task.log
    if task.protocol.flight_auctions:
        log = log[-MAX_REHEARSAL_FLIGHTS * task.protocol.flight_auctions :]
    elif task.protocol.single_flight:
        log = log.sample(max(task.auctions, REHEARSAL_ROWS))
    return log, task.make_backtest_task(log), task.protocol.make_schedule(log)


def run_agent_on_log(
    agent: Agent, log: Log, task: Task, bids_out: np.ndarray = NO_BID_BUFFER, schedule: Schedule | None = None
) -> np.ndarray:
    """Run the fitted `agent` on `log` under `task`. Write each bid, in ticks, to `bids_out` unless that is empty.

    Returns:
        An `EPISODE_DTYPE` array indexed by flight and episode of `schedule`, which is built from `log` by default.
    """
    schedule = schedule or task.protocol.make_schedule(log)
    if isinstance(agent, AuctionAgent) and not is_built_in(agent):  # its compiled `bid` may never return
        return run_interruptibly(lambda: _run_flights(agent, log, task, bids_out, schedule))
    return _run_flights(agent, log, task, bids_out, schedule)


def _run_flights(agent: Agent, log: Log, task: Task, bids_out: np.ndarray, schedule: Schedule) -> np.ndarray:
    protocol, covered = task.protocol, schedule.covered
    flight_count = len(covered)
    clocks = [None] * flight_count if schedule.clock is None else schedule.clock.tolist()
    episodes = np.zeros((flight_count, protocol.episodes), EPISODE_DTYPE)

    def get_time(row: int) -> int | None:
        return None if log.time is None else int(log.time[row])

    runner = EpisodeRunner(agent, task)
    flight_budgets = schedule.get_flight_budgets(task.budget)
    for flight, edges in enumerate(schedule.edges.tolist()):
        rest = None
        if schedule.logged_weights:  # The ledger would give each whole flight the same budget.
            carried_over = runner.ledger.budget_left if protocol.carry_over else 0
            rest = FlightRemainder(min(flight_budgets[flight] + carried_over, MAX_TICKS), task.auctions)
        runner.start_flight(covered[flight], clocks[flight], get_time(edges[0]), get_time(-1), rest)
        budget = runner.ledger.budget_left
        for t in covered[flight]:
            start, end = edges[t : t + 2]
            rows = slice(start, end)
            lam = runner.bidding.lam
            won = runner.replay_rows(log, rows, bids_out[rows])
            runner.end_episode(log.pctr[rows], won, last_time=get_time(end - 1) if end > start else None)
            budget_left = runner.ledger.budget_left
            episodes[flight, t] = (end - start, lam, won.impressions, won.clicks, won.cost, won.value, budget_left)
        if protocol.daily:
            _pad_uncovered_episodes(episodes[flight], covered[flight], budget)
        if flight_count > 1:
            task.progress(f"Replaying {agent.name}", flight + 1, flight_count)
    return episodes


def _pad_uncovered_episodes(day: np.ndarray, covered: range, budget: int) -> None:
    """Fill the episodes of `day` outside `covered` with the nearest λ and remaining budget, from `budget` ticks."""
    before = day[: covered.start]
    before["lam"] = day["lam"][covered.start]
    before["budget_left"] = budget
    after = day[covered.stop :]
    after["lam"] = day["lam"][covered[-1]]
    after["budget_left"] = day["budget_left"][covered[-1]]


def run_interruptibly(function: Callable[[], T]) -> T:
    """Return the result of `function`, which runs on a daemon thread and must release the GIL where it may block.

    Ctrl-C raises `KeyboardInterrupt` in the calling thread, so cleanup handlers run. The daemon thread is abandoned,
    and does not keep the process alive.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_function, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(SIGNAL_CHECK_SECONDS)
    return future.result()
