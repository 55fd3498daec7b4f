"""Batches of training days in a market with a soft target, sampled from a `MarketModel`.

An episode's reward is the change that it causes in the best final score that one hindsight λ can still reach.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.prices.shading import Shading
from rtbcore.training.market_model import (
    CURVE_STEP,
    DAY_PRICE_SIGMA,
    NORMAL_SCORES,
    PRICE_WALK_SIGMA,
    MarketModel,
    fit_market_model,
)
from rtbcore.training.market_observation import (
    EPSILON,
    MarketObservation,
    compute_mean_price,
    create_day_stats,
    get_log_scale,
    interpolate_response,
    observe_outcome,
    observe_requests,
    predict_outcome,
    write_market_observation,
)
from rtbcore.utils.jit import jit, jit_inner

# The log-uniform ranges of a day's terms. Most days have the first, which covers AuctionNet's advertisers.
BUDGET_SHARES = ((1 / 32, 1 / 8), (1 / 200, 2))  # of the cost of all auctions
TARGET_RATIOS = ((0.7, 2), (0.25, 10))  # to the cost per conversion of the fixed λ that spends the budget
DAY_SIZES = ((0.95, 1.05), (0.5, 2))  # times the expected auctions
WIDE_RANGE_PROBABILITY = 0.15

# A single advertiser's target is known, and may lie outside those ranges. Half of its days are drawn from these.
OWN_BUDGET_SHARES = (1 / 64, 32)
OWN_TARGET_RATIOS = (0.7, 1.4)  # to its target

TRAFFIC_SIGMA = 0.3  # of the log of an episode's auctions
TRAFFIC_CORRELATION_TIME = 1 / 16  # days

# The model is fitted to few independent series, so each day also draws errors of its parameters: standard deviations.
MEAN_ERROR = 0.5  # of the mean pCTR level, in standard deviations of a day's mean level
SPREAD_ERROR = 0.15  # of the log of the levels' standard deviation
SLOPE_ERROR = 0.08  # of the price slope
COST_ERROR = 0.04  # of the log cost of what is won
MEAN_PRICE_SLOPE = 0.5  # An error of the mean level holds for the rivals too, so it moves the price level.

# In a competition, rivals that concentrate their budgets pay more than the warm-up day's steady bidders, and most at
# the end of the day, when they spend what is left. These are the mean rises of the log price.
RIVAL_PREMIUM = 0.08
FINAL_RIVAL_PREMIUM = 0.25  # in addition; it grows with the square of the time of day

HINDSIGHT_OFFSETS = 2 * CURVE_STEP * np.arange(-24, 25)  # of the log scales, about λ₀'s
COST, VALUE = range(2)

EPISODE = np.dtype(
    [
        ("auctions", float),
        ("level", float),
        ("price_level", float),
        ("noise", float),  # a standard normal variate, for the sampling error of the outcome
        # Set when the episode is run.
        ("log_scale", float),
        ("impressions", float),
        ("value", float),
    ],
    align=True,
)
ACCOUNT = np.dtype(
    [
        ("cost_factor", float),
        ("optimum", float),
        ("best_score", float),  # that can still be reached
        ("cost", float),
        ("value", float),
    ],
    align=True,
)


class Days(NamedTuple):
    """The state of a batch. Each array has a row for each day."""

    episodes: np.ndarray  # EPISODE
    accounts: np.ndarray  # ACCOUNT
    stats: np.ndarray  # DAY_STATS
    forecasts: np.ndarray
    hindsight: np.ndarray  # the totals from each episode on, by COST or VALUE and by HINDSIGHT_OFFSETS
    has_preview: bool  # whether an episode's requests are observed before its λ is set
    delay: int  # episodes by which levels and prices are observed late; the totals are not


class MarketSimulator:
    """The distribution of training days for `task`, where `bids` is how λ becomes a bid and `lam0_factor` scales λ₀."""

    observation_names = MarketObservation._fields

    def __init__(self, task: Task, bids: Formula | Shading, lam0_factor: float = 1.0) -> None:
        self.model = model = fit_market_model(task, bids)
        self.delay = task.protocol.delay
        self.episodes = task.protocol.episodes
        self.lam0_factor = lam0_factor
        self._target = task.cpc_cap
        self.is_competition = task.slots > 1
        level_sigma = np.ptp(np.interp([-1, 1], NORMAL_SCORES, model.level_quantiles)) / 2
        self._mean_error = MEAN_ERROR * level_sigma * math.sqrt(model.level_correlation.mean())
        times = np.arange(1, self.episodes + 1) / self.episodes
        premium_covariance = (
            model.premium_variance * model.premium_correlation
            + DAY_PRICE_SIGMA**2
            + PRICE_WALK_SIGMA**2 * np.minimum.outer(times, times)
        )
        self._premium_factor = np.linalg.cholesky(premium_covariance).T
        traffic_correlation = np.exp(-np.abs(np.subtract.outer(times, times)) / TRAFFIC_CORRELATION_TIME)
        self._traffic_factor = TRAFFIC_SIGMA * np.linalg.cholesky(traffic_correlation).T

    def start_flights(self, generators: Sequence[np.random.Generator]) -> "MarketBatch":
        """Return a new day for each of `generators`. All are drawn from the first."""
        return MarketBatch(self, len(generators), generators[0])

    def sample_days(self, count: int, rng: np.random.Generator) -> Days:
        """Draw `count` days from `rng`, each with its own levels, traffic, budget and target."""
        model = self.model
        normals = rng.standard_normal((4, count, self.episodes))
        episodes = np.zeros((count, self.episodes), EPISODE)
        errors = rng.normal(0, [self._mean_error, SPREAD_ERROR, SLOPE_ERROR, COST_ERROR], (count, 1, 4))
        offsets, log_spreads, slope_errors, log_cost_factors = np.moveaxis(errors, -1, 0)
        levels = np.interp(normals[0] @ model.level_factor, NORMAL_SCORES, model.level_quantiles)
        deviations = (levels - model.mean_level) * np.exp(log_spreads)
        episodes["level"] = model.mean_level + offsets + deviations
        episodes["price_level"] = (
            model.mean_price_level
            + MEAN_PRICE_SLOPE * offsets
            + (model.price_slope + slope_errors) * deviations
            + normals[1] @ self._premium_factor
        )
        if self.is_competition:
            times = np.linspace(0, 1, self.episodes)
            episodes["price_level"] += RIVAL_PREMIUM + rng.uniform(0, 2 * FINAL_RIVAL_PREMIUM, (count, 1)) * times**2
        traffic = model.traffic * np.exp(normals[2] @ self._traffic_factor)
        day_auctions = model.traffic.sum() * _sample_log_uniform(DAY_SIZES, count, rng)
        episodes["auctions"] = traffic * (day_auctions / traffic.sum(axis=1))[:, None]
        episodes["noise"] = normals[3]

        rates = math.exp(model.mean_price_level) * _sample_log_uniform(BUDGET_SHARES, count, rng)
        unit_costs = np.minimum(rates, model.day_cost[-1]) / (
            np.interp(rates, model.day_cost, model.day_value) + EPSILON
        )
        targets = np.maximum(unit_costs, 1) * _sample_log_uniform(TARGET_RATIOS, count, rng)
        if not self.is_competition:
            own_count = count // 2
            lows, highs = np.log([OWN_BUDGET_SHARES, OWN_TARGET_RATIOS]).T
            shares, ratios = np.exp(rng.uniform(lows, highs, (own_count, 2))).T
            rates[:own_count] = math.exp(model.mean_price_level) * shares
            targets[:own_count] = self._target * ratios
        stats = create_day_stats(model, range(self.episodes), rates * model.traffic.sum(), targets, self.lam0_factor)
        accounts = np.zeros(count, ACCOUNT)
        accounts["cost_factor"] = np.exp(log_cost_factors[:, 0])
        forecasts = np.zeros((count, self.episodes))
        hindsight = np.zeros((count, self.episodes + 1, 2, len(HINDSIGHT_OFFSETS)), np.float32)
        return Days(episodes, accounts, stats, forecasts, hindsight, self.is_competition, self.delay)


def _sample_log_uniform(ranges: tuple[tuple[float, float], ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` numbers from `rng`, from the first of `ranges` or, with WIDE_RANGE_PROBABILITY, the second."""
    low, high = np.log(ranges)[(rng.random(count) < WIDE_RANGE_PROBABILITY).astype(int)].T
    return np.exp(rng.uniform(low, high))


class MarketBatch:
    """`count` days of `simulator`, drawn from `rng`, that are stepped together.

    Attributes:
        observations: The latest, with a row for each day.
        next_observations: Those that followed each action of the last step: shape (days, actions, entries).
    """

    def __init__(self, simulator: MarketSimulator, count: int, rng: np.random.Generator) -> None:
        self._model = simulator.model
        self.days = simulator.sample_days(count, rng)
        self.t = 0
        self.observations = np.empty((count, len(MarketObservation._fields)), np.float32)
        _start_days(self._model, self.days, self.observations)

    @property
    def done(self) -> bool:
        """Whether the days are over."""
        return self.t == len(self._model.traffic)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Run the next episode once for each column of `actions`, with the same random numbers, and return the rewards.

        Each day continues from its first action. A reward is a share of the day's optimum.
        """
        rewards = np.empty(actions.shape, np.float32)
        self.next_observations = np.zeros((*actions.shape, self.observations.shape[1]), np.float32)
        _step_days(self._model, self.days, self.t, actions, rewards, self.next_observations)
        self.observations = self.next_observations[:, 0]
        self.t += 1
        return rewards

    def compute_shares_of_optimum(self) -> np.ndarray:
        """Return each finished day's score over that of its best fixed λ."""
        return self.days.accounts["best_score"] / self.days.accounts["optimum"]


@jit(_nrt=False, fastmath=True)
def _start_days(model: MarketModel, days: Days, observations: np.ndarray) -> None:
    """Fill in the hindsight totals and the optima of `days`, and write their first `observations`."""
    for day in range(len(observations)):
        stats, account, totals = days.stats[day], days.accounts[day], days.hindsight[day]
        for t in range(len(model.traffic) - 1, -1, -1):
            episode = days.episodes[day, t]
            cost_factor = episode.auctions * compute_mean_price(model, episode.price_level) * account.cost_factor
            value_factor = episode.auctions * math.exp(episode.level)
            position = stats.log_scale0 + episode.level - episode.price_level
            for point in range(len(HINDSIGHT_OFFSETS)):
                cost, value = interpolate_response(model, position + HINDSIGHT_OFFSETS[point])
                totals[t, COST, point] = totals[t + 1, COST, point] + cost_factor * cost
                totals[t, VALUE, point] = totals[t + 1, VALUE, point] + value_factor * value
        account.best_score = find_best_score(totals[0], 0.0, 0.0, stats.budget, stats.target)
        account.optimum = max(account.best_score, EPSILON)
        if days.has_preview:
            first = days.episodes[day, 0]
            observe_requests(model, stats, days.forecasts[day], 0, first.auctions, math.exp(first.level))
        write_market_observation(observations[day], model, stats, days.forecasts[day], 0, stats.budget, 0.0, 0.0)


@jit()
def _step_days(
    model: MarketModel, days: Days, t: int, actions: np.ndarray, rewards: np.ndarray, observations: np.ndarray
) -> None:
    """Run episode `t` of `days` for each column of `actions`, and write its `rewards` and next `observations`."""
    for column in range(actions.shape[1] - 1, -1, -1):
        branch = days
        if column > 0:  # All but the first action run on a copy of the state.
            accounts, stats, forecasts = days.accounts.copy(), days.stats.copy(), days.forecasts.copy()
            branch = Days(days.episodes, accounts, stats, forecasts, days.hindsight, days.has_preview, days.delay)
        _run_episode(model, branch, t, actions[:, column], rewards[:, column], observations[:, column])


@jit_inner(_nrt=False)
def _run_episode(
    model: MarketModel, days: Days, t: int, actions: np.ndarray, rewards: np.ndarray, observations: np.ndarray
) -> None:
    """Run episode `t` of `days` with one of `actions` each, and write their `rewards` and next `observations`."""
    for day in range(len(actions)):
        stats, account, episode = days.stats[day], days.accounts[day], days.episodes[day, t]
        episode.log_scale = get_log_scale(stats, actions[day])
        cost, value = predict_outcome(model, episode.log_scale, episode.level, episode.price_level)
        wins = episode.auctions * cost / compute_mean_price(model, episode.price_level)
        variance = math.log(1 + 1 / (wins + 0.1))  # a lognormal with about the variance of a Poisson count
        factor = math.exp(math.sqrt(variance) * episode.noise - variance / 2)
        cost *= episode.auctions * factor * account.cost_factor
        affordable = min(1.0, (stats.budget - account.cost) / (cost + EPSILON))
        episode.impressions = wins * factor
        episode.value = value * episode.auctions * factor * affordable
        account.cost = min(account.cost + cost, stats.budget)
        account.value += episode.value

        best_score = find_best_score(
            days.hindsight[day, t + 1], account.cost, account.value, stats.budget, stats.target
        )
        rewards[day] = (best_score - account.best_score) / account.optimum
        account.best_score = best_score
        if t + 1 == stats.end:
            continue

        forecast = days.forecasts[day]
        if t >= days.delay:
            reported = days.episodes[day, t - days.delay]
            if not days.has_preview:
                observe_requests(model, stats, forecast, t - days.delay, reported.auctions, math.exp(reported.level))
            if account.cost < stats.budget:  # Otherwise the budget censors the value won.
                observe_outcome(model, stats, reported.log_scale, reported.impressions, reported.value)
        if days.has_preview:
            following = days.episodes[day, t + 1]
            observe_requests(model, stats, forecast, t + 1, following.auctions, math.exp(following.level))
        budget_left = stats.budget - account.cost
        write_market_observation(
            observations[day], model, stats, forecast, t + 1, budget_left, account.cost, account.value
        )


@jit(_nrt=False, fastmath=True)
def find_best_score(totals: np.ndarray, cost: float, value: float, budget: float, target: float) -> float:
    """Return the best soft score of `cost` and `value` plus a point on the polyline through `totals`, within `budget`.

    `totals` has the rows COST and VALUE, both ascending. Costs and `target` are in ticks.
    """
    best_score = _compute_score(cost, value, target)
    last_cost, last_value = cost, value
    for point in range(totals.shape[1]):
        next_cost, next_value = cost + totals[COST, point], value + totals[VALUE, point]
        if next_cost > budget:
            next_value = last_value + (next_value - last_value) * (budget - last_cost) / (next_cost - last_cost)
            next_cost = budget
        last_slack, next_slack = target * last_value - last_cost, target * next_value - next_cost
        if last_slack > 0 > next_slack:  # Between two vertices, the score peaks only where it crosses the target.
            best_score = max(
                best_score, last_value + (next_value - last_value) * last_slack / (last_slack - next_slack)
            )
        best_score = max(best_score, _compute_score(next_cost, next_value, target))
        if next_cost >= budget:
            break
        last_cost, last_value = next_cost, next_value
    return best_score


@jit_inner(forceinline=True)
def _compute_score(cost: float, value: float, target: float) -> float:
    """Return `compute_soft_score` for scalars."""
    return value if cost <= target * value else value * (target * value / cost) ** 2
