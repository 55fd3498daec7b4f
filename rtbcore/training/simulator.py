"""Batches of training flights, sampled from a training log and stepped on the critical-λ index.

The learners and the Gymnasium environments share them. Training may use hindsight, so an episode's reward can be its
negative regret: the change that it causes in the best attainable final value.

Example:
    >>> flights = Simulator(task, SimulatorOptions()).start_flights(generators)
    >>> while not flights.done:
    ...     rewards = flights.step(policy(flights.observations))
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.hindsight.lambda_index import build_index
from rtbcore.hindsight.spend_curve import SpendCurve, spend_curve
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.pacing.cost_table import COST, build_cost_table, predict_chunk_curves
from rtbcore.pacing.smoothing import create_forecasts
from rtbcore.training.actions import FROM_LAM0, ActionKind, decode_actions
from rtbcore.training.observation import ObservationKind, create_flight_stats, get_observation_names
from rtbcore.training.optimum import (
    apply_optimum_prices,
    build_optimum_table,
    estimate_break_even,
    is_fixed_lambda_optimal,
)
from rtbcore.training.pctr_level import LEVEL_STATS, compute_levels, compute_mean_root
from rtbcore.training.plan import initialize_plans
from rtbcore.training.regret import (
    Hindsight,
    build_cumulative_table,
    compute_capped_budgets,
    compute_fixed_lambda_values,
    create_hindsight,
)
from rtbcore.training.report import create_reports
from rtbcore.training.sampling import (
    EPISODE,
    FLOOR_PROBABILITY,
    LOG_STEP,
    REVERSE_PROBABILITY,
    Schedule,
    UniformDraws,
    add_drift,
    draw_episode_lengths,
    draw_uniforms,
    estimate_auctions_left,
)
from rtbcore.training.step import (
    ACCOUNT,
    OUTCOME,
    BatchState,
    compute_lookalike_weights,
    step_flights,
    update_forecasts,
    update_levels,
    write_initial_observations,
)

RewardKind = Literal["regret", "paper"]
Split = Literal["whole", "training", "held-out"]

MAX_ROWS = 4_000_000  # the latest rows of a longer log are enough, and the index stays near 100 MB
HELD_OUT_SHARE = 0.2  # of the rows, the latest: enough to rank checkpoints, and few lost to training
MAX_GRID_POINTS = 400  # they span a factor of 10¹⁰ in λ, and bound the table's size on an extreme log
GRID_MARGIN = 8  # the grid of λ reaches this factor further at each end, for pCTRs that have drifted
FLOORED_ROWS = 200_000  # the latest, which are copied with a floor in their prices for the flights that have one
MIN_DAILY_CHUNKS = 8  # under `daily`, the minimum in a mean episode, so that episodes can differ in length
MAX_TRAFFIC_FACTOR = 3  # under `daily`, no episode has more than this many times the expected maximum of chunks

# With `is_randomized`, the ranges that flights are drawn from, log-uniformly.
MIN_EPISODE_LENGTH = 400  # auctions; in fewer, a small budget wins almost nothing
MAX_CHUNKS = 16  # in an episode of the task's length, since each costs a search
MAX_EPISODE_FACTOR = 1.5  # times the task's, so that the task's is not at the edge of the training distribution
MIN_BUDGET_SHARE = 1 / 200  # of the cost of the flight's auctions; well below typical budgets
MAX_BUDGET_SHARE = 1.0

# With `is_risk_averse`. Exhausting the budget loses the best auctions, which is rare and very costly.
# The plain regret hides that: hindsight never exhausts a budget, and a robust loss ignores rare large rewards.
HINDSIGHT_RESERVE = 1.3  # the episodes of budget that hindsight may not spend, if marginal auctions have no value
MAX_YIELD_RATIO = 0.7  # of their value per tick to the mean; from here on there is no reserve
FINAL_EPISODE_SHARE = 0.06  # The rewards of these last episodes have a larger unit, so that such a loss is no outlier:
FINAL_REWARD_UNIT = 2.0  # this many mean episodes of the optimum


@dataclass(frozen=True, kw_only=True)
class SimulatorOptions:
    """How training flights are sampled and run."""

    formula: Formula = Formula()
    observation: ObservationKind = "scale-free"
    actions: ActionKind = "wide"
    reward: RewardKind = "regret"
    is_randomized: bool = True  # all budgets and a range of episode lengths, not only the task's
    drift: bool = True  # pCTRs and prices drift, and flights may have a floor or be reversed: see `sampling`
    is_risk_averse: bool = False  # whether the regret is shaped against exhausting the budget
    lam0_from_previous: bool = False  # λ₀ is the hindsight λ of the flight before, not the whole log's
    lam0_factor: float = 1.0  # on λ₀, wherever that comes from
    lookalike: str | None = None  # the variant; the task's log must have its weights folded in

    @property
    def needs_plan(self) -> bool:
        """Whether the observation or the actions need the spend forecast and the planned λ."""
        return self.observation == "forecast" or self.actions == "plan"


def _select_split(log: Log, split: Split) -> Log:
    if split == "whole" or len(log) == 1:  # one row cannot be divided
        return log
    held_out = math.ceil(HELD_OUT_SHARE * len(log))
    return log[:-held_out] if split == "training" else log[-held_out:]


class Simulator:
    """A training log indexed for simulation. It is slow to build, immutable, and serves any number of batches.

    The task's protocol gives the market: first price, a delay, a cap on cost per click, and the clock of `daily`.

    Args:
        split: The rows that flights are sampled from. λ₀ and the forecast's prior come from all, as in a replay.
    """

    def __init__(self, task: Task, options: SimulatorOptions, split: Split = "whole") -> None:
        whole_log = task.log[-MAX_ROWS:]
        log = _select_split(whole_log, split)
        self.options = options
        self.episodes = task.protocol.episodes
        self.task_rate = task.rate  # ticks of budget for each auction
        self.delay = task.protocol.delay
        self.cpc_cap = task.cpc_cap
        # Under `daily`, each episode's expected auctions over the mean episode's.
        self.traffic_profile = None if task.traffic is None else task.traffic / task.traffic.mean()
        self.observation_names = get_observation_names(options.observation, options.lookalike)

        episode_length = max(min(task.auctions, len(whole_log)) // self.episodes, 1)
        if options.is_randomized:
            self.chunk_length = max(min(episode_length, MIN_EPISODE_LENGTH), episode_length // MAX_CHUNKS)
            self.max_chunks = MAX_EPISODE_FACTOR * episode_length / self.chunk_length  # in an episode
        else:
            self.chunk_length = episode_length
            self.max_chunks = 1
        self.min_chunks = 1
        chunk_limit = self.max_chunks
        if self.traffic_profile is not None:
            self.min_chunks = min(math.ceil(MIN_DAILY_CHUNKS * self.chunk_length / episode_length), self.chunk_length)
            self.chunk_length //= self.min_chunks
            chunk_limit *= self.min_chunks * self.traffic_profile.max() * MAX_TRAFFIC_FACTOR
        self.chunk_limit = math.ceil(chunk_limit)  # in chunks
        self.chunk_count = len(log) // self.chunk_length

        self.curve = spend_curve(whole_log, options.formula, task.rules)
        if options.drift:
            floored_chunk_count = min(max(FLOORED_ROWS // self.chunk_length, 1), self.chunk_count)
            log = _append_floored_copy(
                log[: self.chunk_count * self.chunk_length], floored_chunk_count * self.chunk_length
            )
        edges = np.arange(0, len(log) + 1, self.chunk_length)
        self.floored_chunk_count = len(edges) - 1 - self.chunk_count  # they follow the log's own
        self.lookalike_weights = log.lookalike
        self.index = build_index(log, edges, options.formula, task.rules)
        self.grid = self._build_lambda_grid(self.curve)
        self.cumulative = build_cumulative_table(self.index, self.grid, self.chunk_limit)
        if options.observation == "level-aware":
            self._training_mean_root = compute_mean_root(task.log.pctr)
            mean_roots = np.sqrt(log.pctr[: edges[-1]]).reshape(-1, self.chunk_length).mean(axis=1)
            wrapped = np.resize(mean_roots, len(mean_roots) + self.chunk_limit)
            self._cumulative_roots = np.append(0, wrapped.cumsum(dtype=float))
        if options.needs_plan:
            self.cost_table = build_cost_table(whole_log, options.formula, task.rules, self.curve)
            curves = predict_chunk_curves(self.cost_table, log.pctr, self.chunk_length, metric_count=1)
            self.chunk_curves = curves[:, COST]

        self.optimum_table: np.ndarray | None = None  # None where `cumulative` suffices
        if not is_fixed_lambda_optimal(task, options.formula, log):
            optimum_log = apply_optimum_prices(task, log)
            optimum_grid = self._build_lambda_grid(spend_curve(optimum_log, Formula()))
            self.optimum_table = build_optimum_table(optimum_log, edges, optimum_grid, self.chunk_limit)

    def start_flights(self, generators: Sequence[np.random.Generator]) -> "FlightBatch":
        """Return a new flight for each of `generators`."""
        return FlightBatch(self, generators)

    def find_constant_entries(self) -> list[int]:
        """Return the indices of the observation entries that are always zero in this market, but not in all."""
        is_constant = {"pending_share": self.delay == 0, "cap_room": self.cpc_cap == math.inf}
        is_constant["pending_lam_rise"] = self.delay == 0
        return [position for position, name in enumerate(self.observation_names) if is_constant.get(name)]

    def _build_lambda_grid(self, curve: SpendCurve) -> np.ndarray:
        """Return λs from one that spends 1% of the minimum budget on `curve` down to one that buys nearly all."""
        min_rate = curve.price * MIN_BUDGET_SHARE if self.options.is_randomized else self.task_rate
        max_lam = curve.lam_for(min_rate / 100) * GRID_MARGIN
        min_lam = curve.lam_for(curve.price * 0.999) / GRID_MARGIN
        point_count = min(math.log(max_lam / min_lam) / LOG_STEP, MAX_GRID_POINTS)
        return max_lam * np.exp(-LOG_STEP * np.arange(point_count))

    def compute_expected_chunks(self, draws: UniformDraws) -> np.ndarray:
        """Return [flight, episode]: the chunk counts that a bidder expects. Actual ones differ only under `daily`."""
        mean = self.min_chunks * (self.max_chunks**draws.episode_length).astype(np.int64)[:, None]
        if self.traffic_profile is None:
            return np.broadcast_to(mean, (len(mean), self.episodes))
        return mean * self.traffic_profile

    def draw_schedule(self, draws: UniformDraws, generators: Sequence[np.random.Generator]) -> Schedule:
        """Draw the auctions of a flight from each of `generators`, whose first variates were `draws`."""
        chunks = self.compute_expected_chunks(draws)
        if self.traffic_profile is not None:
            chunks = np.minimum(draw_episode_lengths(generators, chunks), self.chunk_limit)
        schedule = np.zeros(chunks.shape, EPISODE)
        schedule["chunk_count"] = chunks
        schedule["first_chunk"] = first_chunks = self.find_first_chunks(draws, chunks)
        schedule["pctr_factor"] = schedule["price_factor"] = 1
        if self.options.drift:
            add_drift(schedule, generators, draws)
            floored = np.array([generator.random() < FLOOR_PROBABILITY for generator in generators])
            schedule["first_chunk"][floored] = self.chunk_count + first_chunks[floored] % self.floored_chunk_count
        return schedule

    def compute_episode_levels(self, schedule: Schedule) -> np.ndarray:
        """Return [flight, episode]: the pCTR level of the requests of `schedule`."""
        first, count = schedule["first_chunk"], schedule["chunk_count"]
        mean_roots = (self._cumulative_roots[first + count] - self._cumulative_roots[first]) / np.maximum(count, 1)
        return compute_levels(mean_roots * np.sqrt(schedule["pctr_factor"]), self._training_mean_root)

    def find_first_chunks(self, draws: UniformDraws, chunks: np.ndarray, flight_lag: int = 0) -> np.ndarray:
        """Return [flight, episode]: the start of each episode of length `chunks`, `flight_lag` flights earlier."""
        start = (draws.position * self.chunk_count).astype(np.int64)[:, None]
        is_reversed = self.options.drift & (draws.direction < REVERSE_PROBABILITY)
        chunk_ends = chunks.cumsum(axis=1)
        if flight_lag:
            chunk_ends -= flight_lag * chunk_ends[:, -1:]
        first_chunks = start + chunk_ends - chunks
        first_chunks[is_reversed] = start[is_reversed] + chunks[is_reversed, :1] - chunk_ends[is_reversed]
        return first_chunks % self.chunk_count

    def compute_budgets(self, draws: UniformDraws, auctions: np.ndarray) -> np.ndarray:
        """Return the budgets in ticks of flights with the variates `draws` and the lengths `auctions`."""
        shares = MIN_BUDGET_SHARE * (MAX_BUDGET_SHARE / MIN_BUDGET_SHARE) ** draws.budget
        rates = shares * self.curve.price if self.options.is_randomized else self.task_rate
        return np.minimum(rates * auctions, MAX_TICKS).astype(np.int64)

    def solve_hindsight(
        self, schedule: Schedule, budgets: np.ndarray, lam0: np.ndarray
    ) -> tuple[Hindsight, np.ndarray, np.ndarray]:
        """Return the `Hindsight` of new flights, their optima, and the ticks of `budgets` that the cap allows."""
        initial_points = np.searchsorted(-self.grid, -lam0)
        if self.options.drift:
            initial_points -= (schedule["pctr_steps"] - schedule["price_steps"]).mean(axis=1).astype(np.int64)
        hindsight = create_hindsight(self.cumulative, initial_points)
        spendable = compute_capped_budgets(hindsight, schedule, budgets, self.cpc_cap)
        return hindsight, compute_fixed_lambda_values(hindsight, schedule, spendable), spendable


def _append_floored_copy(log: Log, row_count: int) -> Log:
    """Return `log` followed by its last `row_count` rows, with their median price as a floor."""
    last = log[-row_count:]
    floored = np.maximum(last.price, int(np.median(last.price)))
    columns: dict[str, Any] = {
        name: np.concatenate([column, getattr(last, name)])
        for name in ("pctr", "click", "lookalike", "first_price")
        if (column := getattr(log, name)) is not None
    }
    return Log(price=np.concatenate([log.price, floored]), **columns)


def _copy_records(records: np.ndarray) -> np.ndarray:
    """Return `records.copy()`, many times faster than NumPy, which copies field by field."""
    return records.view(np.uint8).copy().view(records.dtype)


class FlightBatch:
    """Training flights that are stepped together: one for each generator, which alone determines it.

    Attributes:
        t: The number of episodes done.
        observations: A row for each flight. Each step makes a new array, so the old one may be kept.
        reports: Each flight's record of REPORT. It too is new after each step.
        stats: Each flight's record of FLIGHT_STATS.
        accounts: Each flight's record of ACCOUNT.
        fixed_lambda_values: The value of the best fixed λ in each flight, which is the baseline of the regret.
    """

    def __init__(self, simulator: Simulator, generators: Sequence[np.random.Generator]) -> None:
        options = simulator.options
        episodes = simulator.episodes
        self.simulator = simulator
        self.t = 0

        draws = draw_uniforms(generators)
        self.schedule = simulator.draw_schedule(draws, generators)
        expected_chunks = simulator.compute_expected_chunks(draws)
        auctions = np.rint(expected_chunks.sum(axis=1) * simulator.chunk_length).astype(np.int64)
        self.budgets = simulator.compute_budgets(draws, auctions)
        self.stats = create_flight_stats(simulator.curve, self.budgets, auctions, episodes)
        if options.lam0_from_previous:
            self.stats["lam0"] = self.stats["lam"] = self._find_previous_lambdas(draws)
        self.hindsight, self.fixed_lambda_values, spendable = simulator.solve_hindsight(
            self.schedule, self.budgets, self.stats["lam0"]
        )
        self.stats["lam0"] = self.stats["lam"] = options.lam0_factor * self.stats["lam0"]

        self.accounts = np.zeros(len(generators), ACCOUNT)
        self.accounts["budget"] = self.accounts["budget_left"] = self.budgets
        self.accounts["unspendable"] = self.budgets - spendable
        self.accounts["remaining_optimum"] = self.fixed_lambda_values
        if options.reward == "regret":  # the value of an episode's share of the budget at the hindsight λ
            hindsight_lams = simulator.grid[self.hindsight.break_even]
            self.accounts["reward_unit"] = hindsight_lams * np.maximum(spendable, 1) / episodes
            if options.is_risk_averse:
                yield_ratios = hindsight_lams * spendable / np.maximum(self.fixed_lambda_values, 1e-300)
                reserve_episodes = HINDSIGHT_RESERVE * (1 - yield_ratios / MAX_YIELD_RATIO).clip(0)
                self.accounts["unspendable"] += (reserve_episodes * spendable / episodes).astype(np.int64)
        else:
            self.accounts["reward_unit"] = self.stats["baseline_value"]

        self.observations = np.zeros((len(generators), len(simulator.observation_names)), np.float32)
        write_initial_observations(
            self.observations, self.stats, options.observation == "paper", self.budgets, auctions
        )

        if simulator.traffic_profile is None:
            auctions_left = np.outer(np.arange(episodes, -1, -1), auctions // episodes)
        else:
            length = simulator.chunk_length
            auctions_left = estimate_auctions_left(
                expected_chunks * length, self.schedule["chunk_count"] * length
            ).T.copy()
        outcomes = np.zeros((min(simulator.delay + 1, episodes), len(generators)), OUTCOME)
        self.state = BatchState(
            simulator.delay, float(simulator.cpc_cap), self.schedule, auctions_left, self.stats, self.accounts, outcomes
        )
        self.level_stats = np.zeros(len(generators) * (options.observation == "level-aware"), LEVEL_STATS)
        if len(self.level_stats):
            self.levels = simulator.compute_episode_levels(self.schedule)
        if options.needs_plan:
            mean_price, episode_budgets = simulator.curve.price or 1, self.stats["budget"] / episodes
            self.forecasts = create_forecasts(simulator.cost_table, mean_price, episode_budgets, self.stats["lam0"])
            initialize_plans(self.forecasts, simulator.curve, self.stats)
        self.reports = create_reports(self.stats["lam0"], self.budgets, auctions, episodes)

    def _find_previous_lambdas(self, draws: UniformDraws) -> np.ndarray:
        """Return the hindsight λ of the flight that precedes each of these in the log."""
        simulator = self.simulator
        previous = self.schedule.copy()
        previous["first_chunk"] = simulator.find_first_chunks(draws, previous["chunk_count"], flight_lag=1)
        hindsight, _, _ = simulator.solve_hindsight(previous, self.budgets, self.stats["lam0"])
        return simulator.grid[hindsight.break_even]

    @property
    def done(self) -> bool:
        """Whether the flights are over. All end on the same step."""
        return self.t == self.simulator.episodes

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Run each flight's next episode with its entry of `actions`, update `observations`, and return rewards.

        With two columns of `actions`, the rewards and `next_observations` have two as well. The flights continue from
        the first, and the second is simulated on a copy of them.
        """
        if actions.ndim > 1:
            branch = self._copy()
            rewards = np.column_stack([self.step(actions[:, 0]), branch.step(actions[:, 1])])
            self.next_observations = np.stack([self.observations, branch.observations], axis=1)
            return rewards
        simulator = self.simulator
        options = simulator.options
        if options.is_risk_averse and self.t == int((1 - FINAL_EPISODE_SHARE) * simulator.episodes):
            final_units = FINAL_REWARD_UNIT * self.fixed_lambda_values / simulator.episodes
            self.accounts["reward_unit"] = np.maximum(self.accounts["reward_unit"], final_units)
        factors = decode_actions(options.actions, actions)
        if options.actions == "plan":
            factors = factors * self.forecasts["planned_lam"] / self.stats["lam0"]
        self.observations = self.observations.copy()
        self.reports = np.empty_like(self.reports)
        rewards = np.empty(len(self.observations))
        step_flights(
            simulator.index,
            self.hindsight,
            self.state,
            self.t,
            factors,
            options.actions in FROM_LAM0,
            options.observation == "paper",
            options.reward == "regret",
            self.observations,
            rewards,
            self.reports,
        )
        if options.needs_plan:
            out = self.observations if options.observation == "forecast" else np.empty((len(rewards), 0), np.float32)
            update_forecasts(simulator.chunk_curves, self.state, self.forecasts, self.t, out)
        if len(self.level_stats):
            update_levels(self.levels, self.state, self.level_stats, self.t, self.observations)
        if options.lookalike and self.t >= simulator.delay:
            self.observations[:, -1] = self._compute_lookalike_weights(self.t - simulator.delay)
        self.t += 1
        return rewards

    def _copy(self) -> "FlightBatch":
        """Return a copy for one step. It shares `hindsight`, whose cached sums hold for both."""
        branch = copy.copy(self)
        for name in ("stats", "accounts", "level_stats", *(["forecasts"] * self.simulator.options.needs_plan)):
            setattr(branch, name, _copy_records(getattr(self, name)))
        outcomes = _copy_records(self.state.outcomes)
        branch.state = self.state._replace(stats=branch.stats, accounts=branch.accounts, outcomes=outcomes)
        return branch

    def _compute_lookalike_weights(self, t: int) -> np.ndarray:
        """Return the typical lookalike weight that each flight won in episode `t`, or 0 if it won no value."""
        simulator = self.simulator
        assert simulator.lookalike_weights is not None
        outcomes = self.state.outcomes[t % len(self.state.outcomes)]
        is_percentile = simulator.options.lookalike == "p70"
        return (outcomes["value"] > 0) * compute_lookalike_weights(
            simulator.index, self.schedule, t, outcomes["lam"].copy(), simulator.lookalike_weights, is_percentile
        )

    def compute_optima(self) -> np.ndarray:
        """Return each flight's optimum, as a replay of its auctions would compute it."""
        table = self.simulator.optimum_table
        if table is None:
            return self.fixed_lambda_values
        hindsight = create_hindsight(table, initial_points=estimate_break_even(table, self.schedule, self.budgets))
        spendable = compute_capped_budgets(hindsight, self.schedule, self.budgets, self.simulator.cpc_cap)
        return compute_fixed_lambda_values(hindsight, self.schedule, spendable)

    def compute_shares_of_optimum(self) -> np.ndarray:
        """Return each flight's value so far over its optimum, or 1 where the optimum is 0."""
        optima = self.compute_optima()
        return np.divide(self.accounts["value_won"], optima, out=np.ones_like(optima), where=optima > 0)
