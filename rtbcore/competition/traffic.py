"""A simulated market, calibrated to the statistics that AuctionNet has published for its simulator."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from statistics import NormalDist

import numpy as np

from rtbcore.model.market_day import STEPS_PER_DAY, Advertiser, LazyMarketDays, MarketDay
from rtbcore.stats import random_streams
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

AUCTIONS_PER_DAY = 500_000
MAX_AUCTIONS = 50_000_000  # a day then takes 10 GB
MAX_DAYS = 10_000
CATEGORY_COUNT = 6
ADVERTISERS_PER_CATEGORY = 8
BUDGETS = np.arange(2000, 4851, 50)  # money, for a day of AUCTIONS_PER_DAY
TARGETS = np.arange(60, 131, 10)  # money for a conversion

MEAN_PCTR = 0.0005
PCTR_RELATIVE_STD = 0.5  # the coefficient of variation
# An advertiser's mean is MEAN_PCTR times a category factor and its own factor, uniform in these ranges.
CATEGORY_FACTORS = (0.3, 1.7)
ADVERTISER_FACTORS = (0.5, 1.5)
FACTOR_COUNT = CATEGORY_COUNT * (1 + ADVERTISERS_PER_CATEGORY)  # the categories' factors, then the advertisers'

DYNAMICS = ("blocks", "drift", "cycle")
STEPS_PER_BLOCK = 8
DRIFT_TIME_CONSTANT = 4  # steps; the autocorrelation is 0.97 after a step, 0.4 after a block and 0.02 after 12 hours
CYCLE_VARIANCE_SHARE = 0.8  # the rest is drift, which makes the days differ

TRAFFIC_BY_TWO_HOURS = np.array([4.7, 1.5, 3.3, 8.6, 14.0, 12.9, 9.2, 8.6, 8.1, 7.5, 11.0, 10.6])  # per cent
TRAFFIC_FACTORS = (0.6, 1.4)  # the range of the uniform factor on each share, sampled daily

ADVERTISER_STREAM, FACTORS_STREAM, PCTR_STREAM, DRIFT_STREAM, PHASE_STREAM = range(5)


def simulated_market(
    days: int = 4, auctions: int = AUCTIONS_PER_DAY, seed: int = 0, dynamics: str = "blocks"
) -> Sequence[MarketDay]:
    """Simulate a warm-up day and `days` more, with 48 advertisers. Days are generated lazily and reproducibly.

    Args:
        days: The number of days after the warm-up day, which is day 0.
        auctions: The number of auctions per day. Budgets scale with it.
        seed: Determines the advertisers' budgets and targets, and all the traffic.
        dynamics: How each advertiser's mean pCTR moves. "blocks" resamples it every four hours, as AuctionNet does.
            "drift" moves it smoothly at random. "cycle" repeats a daily cycle, with some drift added.
    """
    if not (isinstance(days, Integral) and 1 <= days <= MAX_DAYS):
        raise InputError(f"`days=` must be a whole number from 1 to {MAX_DAYS:,}, not {days!r}")
    if not (isinstance(auctions, Integral) and STEPS_PER_DAY <= auctions <= MAX_AUCTIONS):
        raise InputError(f"`auctions=` must be a whole number from 48 to {MAX_AUCTIONS:,}, not {auctions!r}")
    if dynamics not in DYNAMICS:
        raise InputError(f"`dynamics=` must be one of {', '.join(DYNAMICS)}, not {dynamics!r}")
    advertisers = _draw_advertisers(int(auctions), seed)
    draw_day = partial(_draw_day, advertisers=advertisers, auctions=int(auctions), seed=seed, dynamics=dynamics)
    return LazyMarketDays(range(days + 1), draw_day, origin="Simulated days {numbers}")


def _draw_day(number: int, advertisers: tuple[Advertiser, ...], auctions: int, seed: int, dynamics: str) -> MarketDay:
    rng = np.random.default_rng([seed, FACTORS_STREAM, number])
    # The blocks are drawn under all dynamics, so that `rng` gives all of them the same `step_starts`.
    quantiles = rng.random((FACTOR_COUNT, STEPS_PER_DAY // STEPS_PER_BLOCK)).repeat(STEPS_PER_BLOCK, axis=1)
    step_starts = _draw_step_starts(rng, auctions)
    if dynamics != "blocks":
        draw_scores = _draw_drift_scores if dynamics == "drift" else _draw_cycle_scores
        quantiles = np.vectorize(NormalDist().cdf)(draw_scores(seed, number))
    means = _compute_mean_pctrs(quantiles)
    pctr = np.empty((len(advertisers), auctions), np.float32)
    _draw_pctrs(random_streams.create_stream(seed, PCTR_STREAM, number), means, step_starts, pctr)
    return MarketDay(number, advertisers, pctr, step_starts, dynamics=dynamics)


def _draw_advertisers(auctions: int, seed: int) -> tuple[Advertiser, ...]:
    rng = np.random.default_rng([seed, ADVERTISER_STREAM])
    return tuple(
        Advertiser(
            number=number,
            category=number // ADVERTISERS_PER_CATEGORY,
            budget=float(rng.choice(BUDGETS)) * auctions / AUCTIONS_PER_DAY,
            max_cpc=float(rng.choice(TARGETS)),
        )
        for number in range(CATEGORY_COUNT * ADVERTISERS_PER_CATEGORY)
    )


def _draw_drift_scores(seed: int, day_number: int) -> np.ndarray:
    """Sample a stationary standard normal process for each factor: shape (FACTOR_COUNT, steps).

    It is white noise through two first-order low-pass filters (a critically damped AR(2) process), truncated to one
    day of lags. Consecutive values of `day_number` share that day's noise, so the process is continuous at midnight.
    """
    rngs = [np.random.default_rng([seed, DRIFT_STREAM, index]) for index in (day_number, day_number + 1)]
    noise = np.hstack([rng.standard_normal((FACTOR_COUNT, STEPS_PER_DAY)) for rng in rngs])
    lags = np.arange(STEPS_PER_DAY + 1)
    kernel = lags * np.exp(-lags / DRIFT_TIME_CONSTANT)
    return np.array([np.convolve(row, kernel, "valid") for row in noise]) / np.linalg.norm(kernel)


def _draw_cycle_scores(seed: int, day_number: int) -> np.ndarray:
    """Sample a daily sinusoid plus drift, of unit variance, for each factor. Its phase depends only on `seed`."""
    phases = np.random.default_rng([seed, PHASE_STREAM]).random((FACTOR_COUNT, 1))
    sinusoids = np.sqrt(2) * np.cos(2 * np.pi * (np.arange(STEPS_PER_DAY) / STEPS_PER_DAY - phases))
    drift = _draw_drift_scores(seed, day_number)
    return np.sqrt(CYCLE_VARIANCE_SHARE) * sinusoids + np.sqrt(1 - CYCLE_VARIANCE_SHARE) * drift


def _compute_mean_pctrs(quantiles: np.ndarray) -> np.ndarray:
    """Return the mean pCTRs, of shape (advertisers, steps), from each factor's `quantiles` within its range."""
    category_factors = np.interp(quantiles[:CATEGORY_COUNT], (0, 1), CATEGORY_FACTORS)
    advertiser_factors = np.interp(quantiles[CATEGORY_COUNT:], (0, 1), ADVERTISER_FACTORS)
    advertiser_factors[::ADVERTISERS_PER_CATEGORY] = 1  # the first of each category has the category's own mean
    return MEAN_PCTR * category_factors.repeat(ADVERTISERS_PER_CATEGORY, axis=0) * advertiser_factors


def _draw_step_starts(rng: np.random.Generator, auctions: int) -> np.ndarray:
    by_two_hours = TRAFFIC_BY_TWO_HOURS * rng.uniform(*TRAFFIC_FACTORS, size=len(TRAFFIC_BY_TWO_HOURS))
    by_step = by_two_hours.repeat(STEPS_PER_DAY // len(by_two_hours))
    cumulative_shares = np.append(0, by_step.cumsum()) / by_step.sum()
    return np.rint(auctions * cumulative_shares).astype(np.int64)


@jit()
def _draw_pctrs(rng: np.ndarray, means: np.ndarray, step_starts: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with pCTRs that are normal around `means`, clipped at zero."""
    for advertiser in range(len(means)):
        for step in range(len(step_starts) - 1):
            mean = means[advertiser, step]
            pctr = out[advertiser, step_starts[step] : step_starts[step + 1]]
            for i in range(len(pctr)):
                pctr[i] = max(mean * (1 + PCTR_RELATIVE_STD * random_streams.sample_normal(rng)), 0.0)
