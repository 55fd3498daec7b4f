"""Scenarios for the rest of a day, in a market whose levels of pCTRs and prices jump.

A scenario is one training day of levels: that of another advertiser, or a window of the bidder's own log. The current
level is expected to persist as long as levels did in those days.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from rtbcore.agents.levels import Levels

SCENARIO_COUNT = 48  # as many as AuctionNet has advertisers; more would only take longer
MIN_PEERS = 16  # with fewer advertisers, the persistence of a level cannot be estimated
DAY_SIGMA = 0.05  # of a whole day's log level about training's, beyond the variation of the scenarios
# The share of value that foresight adds, per standard deviation of the levels. Without that discount on a scenario's
# value, a bidder would wait too long for better hours.
FORESIGHT_GAIN = 0.2
GOLDEN_RATIO = 1.618034  # its multiples spread most evenly around a circle, here that of the clock
PRICE_WALK_SIGMA = 0.03  # of the log price level's random walk per episode, as rivals change their bids


class LevelForecast(NamedTuple):
    """The levels of the remaining episodes. They are logarithms, as in `Levels`."""

    current_pctr: float
    current_price: float
    persistence: np.ndarray  # for each episode, the share of it that is expected at the current levels
    pctr: np.ndarray  # for the rest of it: by scenario and episode, like `price`
    price: np.ndarray
    discount: float  # the share of a scenario's best value that is attainable without knowing the scenario


class Scenarios:
    """Call `start_day`, then `observe_pctr` for each episode. Episodes are counted from the start of the day.

    Args:
        own_levels: Those of all the bidder's training episodes, concatenated.
        peers: Those of each advertiser's day, if the market has several.
        episodes: The number in a day.
    """

    SAVED_FIELDS: ClassVar = {
        "last_episode": "_last_episode",
        "pctr": "_pctr",
        "premium": "_premium",
        "premium_uncertainty": "_premium_uncertainty",
        "observed_pctrs": "_observed_pctrs",
        "observed_premiums": "_observed_premiums",
    }

    def __init__(self, own_levels: Levels, peers: Levels | None, episodes: int) -> None:
        if peers is not None and len(peers.pctr) >= MIN_PEERS:
            indices = np.linspace(0, len(peers.pctr) - 1, min(len(peers.pctr), SCENARIO_COUNT)).astype(int)
            days = Levels(peers.pctr[indices], peers.price[indices])
        else:
            starts = np.arange(SCENARIO_COUNT) * len(own_levels.pctr) // SCENARIO_COUNT
            windows = (starts[:, None] + np.arange(episodes)) % len(own_levels.pctr)
            days = Levels(own_levels.pctr[windows], own_levels.price[windows])
        self._persistence = _compute_r_squared(days.pctr)
        self._days = days = Levels(*map(_rotate_days, days))

        # An advertiser's closest rivals have high pCTRs when it has, so part of the price follows from the pCTR.
        self._mean_pctr = float(days.pctr.mean())
        self._mean_price = float(days.price.mean())
        pctr_deviations = days.pctr - self._mean_pctr
        self._price_slope = float((pctr_deviations * days.price).mean() / (days.pctr.var() or 1))
        premiums = days.price - self._predict_price(days.pctr)
        self._premium_variance = float(premiums.var())
        self._discount = 1 / (1 + FORESIGHT_GAIN * float((days.pctr - days.price).std()))
        self._pctr_shrinkage = _compute_shrinkage(pctr_deviations)
        self._premium_shrinkage = _compute_shrinkage(premiums)
        self.start_day()

    def start_day(self) -> None:
        """Reset the estimates to their priors."""
        self._last_episode: int | None = None
        self._pctr = self._mean_pctr
        self._premium = 0.0  # of the log price, over its regression on the level of pCTRs
        self._premium_uncertainty = self._premium_variance  # the variance of that estimate
        self._observed_pctrs: list[float] = []
        self._observed_premiums: list[float] = []

    @property
    def price(self) -> float:
        """The estimated price level of the last observed episode."""
        return self._predict_price(self._pctr) + self._premium

    def observe_pctr(self, episode: int, pctr_level: float) -> None:
        """Add the `pctr_level` of `episode`. `price` is then a prediction, until `observe_price`."""
        persistence = 0.0 if self._last_episode is None else float(self._persistence[self._last_episode, episode])
        self._premium = persistence * self._premium + (1 - persistence) * _estimate_day_offset(
            self._observed_premiums, self._premium_shrinkage
        )
        self._premium_uncertainty = (
            persistence * self._premium_uncertainty + (1 - persistence) * self._premium_variance + PRICE_WALK_SIGMA**2
        )
        self._last_episode = episode
        self._pctr = pctr_level
        self._observed_pctrs.append(pctr_level - self._mean_pctr)
        self._observed_premiums.append(self._premium)

    def observe_price(self, price_level: float, variance: float) -> None:
        """Apply a Kalman update with a measurement `price_level` of that episode, whose error has `variance`."""
        gain = self._premium_uncertainty / (self._premium_uncertainty + variance)
        self._premium += gain * (price_level - self.price)
        self._premium_uncertainty *= 1 - gain
        self._observed_premiums[-1] = self._premium

    def predict_levels(self, episodes: slice) -> LevelForecast:
        """Return the forecast for `episodes` of the day."""
        pctr_offset = _estimate_day_offset(self._observed_pctrs, self._pctr_shrinkage)
        price_offset = (
            _estimate_day_offset(self._observed_premiums, self._premium_shrinkage) + self._price_slope * pctr_offset
        )
        pctr = self._days.pctr[:, episodes] + pctr_offset
        price = self._days.price[:, episodes] + price_offset
        persistence = (
            np.zeros(pctr.shape[1]) if self._last_episode is None else self._persistence[self._last_episode, episodes]
        )
        return LevelForecast(self._pctr, self.price, persistence, pctr, price, self._discount)

    def _predict_price(self, pctr_level: Any) -> Any:
        return self._mean_price + self._price_slope * (pctr_level - self._mean_pctr)


def _compute_r_squared(levels: np.ndarray) -> np.ndarray:
    """Return for each pair of episodes the R² of their `levels` over the days, or 0 if they correlate negatively."""
    deviations = levels - levels.mean(axis=0)
    covariances = np.maximum(deviations.T @ deviations, 0)
    variances = np.diag(covariances)
    return np.minimum(covariances**2 / np.maximum(np.outer(variances, variances), 1e-300), 1)


def _rotate_days(levels: np.ndarray) -> np.ndarray:
    """Start each day of `levels` at another hour. What all advertisers shared in one hour is noise, and won't recur."""
    days, episodes = levels.shape
    starts = np.arange(days) * GOLDEN_RATIO * episodes
    return np.take_along_axis(levels, (starts.astype(int)[:, None] + np.arange(episodes)) % episodes, axis=1)


def _compute_shrinkage(deviations: np.ndarray) -> np.ndarray:
    """Return for each number of episodes the share of their mean of `deviations` that persists through the day."""
    running_means = deviations.cumsum(axis=1) / np.arange(1, deviations.shape[1] + 1)
    return DAY_SIGMA**2 / (DAY_SIGMA**2 + running_means.var(axis=0))


def _estimate_day_offset(deviations: list[float], shrinkage: np.ndarray) -> float:
    count = len(deviations)
    return float(shrinkage[count - 1]) * sum(deviations) / count if count else 0.0
