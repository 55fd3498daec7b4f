"""Synthetic counterparts of the nine iPinYou campaigns, generated from their published statistics.

1. Each auction draws a timestamp and two correlated normal scores, for its price and its pCTR. Daily seasonality and
   a slow drift shift their means, which are constant within each 15-minute interval. A score is quantized to an
   int16 table index: `SCORES_PER_STD` make one standard deviation, and the mean is `TABLE_RADIUS * SCORES_PER_STD`.
2. A lookup table maps each score to a price or pCTR, along a monotone curve through the published quantiles. Two
   parameters are fitted on the table to match the published totals: the curvature between the quantiles for the
   training split, and a shift along the curve for the test split.
3. The cost and the click count are made exact, and each auction gets an ad slot.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from rtbcore.data.datasets.published import (
    BAND_PRICE,
    BAND_TRAFFIC,
    CAMPAIGNS,
    MAX_PRICE,
    PCTR_LEVELS,
    PRICE_LEVELS,
    TEST_DAYS,
    TRAIN_DAYS,
    PublishedStatistics,
)
from rtbcore.data.store.campaigns import Counts
from rtbcore.model.log import Campaign, Log, LogFacts
from rtbcore.utils.errors import InputError

COST_ADJUSTMENT_STRIDE = 16  # One auction in so many may change by a tick: enough to match the cost, and fast to scan.
CANDIDATE_MARGIN = 3  # A clicked auction's draw is below about its pCTR, so one above 3 × pCTR is never selected.

SCORES_PER_STD = 1024  # fine resolution, at which every score still fits an int16
TABLE_RADIUS = 8  # in standard deviations; exceeds any draw plus its drift
TABLE_SIZE = 2 * TABLE_RADIUS * SCORES_PER_STD

SCORE_DRAW_RANGE = 2**16  # a score's draw is a uint16
CLICK_DRAW_RANGE = 2**32  # a click's is a uint32, to resolve the smallest pCTRs

INTERVALS_PER_DAY = 96
INTERVAL_MS = 24 * 60 * 60 * 1000 // INTERVALS_PER_DAY
START_MS = int(np.datetime64("2013-06-06", "ms").astype(np.int64))  # the first day of season 2

# The drift is synthetic, to exercise pacing. Its amplitudes are in standard deviations of the score.
PRICE_DRIFT = 0.10
PCTR_DRIFT = 0.15
DRIFT_KNOTS_PER_DAY = 2

LOG_PRICE_PER_STD = 0.7  # the approximate increase of the log mean price per standard deviation of the score
CORRELATION_ATTENUATION = 0.95  # the correlation of log price and log pCTR / that of their scores
LOOKUP_CHUNK_ROWS = 2**15  # This many 64-bit indices fit the CPU cache.

CURVE_RADIUS = 4.5  # in standard deviations; the curve is flat beyond it, for three auctions in a million per tail
MAX_PCTR = 0.9  # below 1, where the odds of a click are infinite
SEARCH_LIMIT = 4.0  # bounds the absolute curvature and shift, with a margin
BISECTION_STEPS = 16  # to about 0.0001, finer than the step from one score to the next
BINCOUNT_CHUNK_ROWS = 2**16  # `np.bincount` widens its input to 64 bits; this many rows fit the CPU cache.

Curve = Callable[[np.ndarray, float], np.ndarray]  # (z-scores, curvature) -> prices or pCTRs

SLOT_FEATURE = "simulated_slot"
AD_SLOT_COUNT = 12  # about equally frequent, with codes 1 to 12 in increasing order of price
SLOT_NOISE = 0.6  # standard deviations of the price's score; the slot then explains about 70% of that score's variance
NOISE_DRAW_RANGE = 2**8  # uses the low byte of the click draw, which has a negligible effect on clicks


def simulate(name: str) -> Campaign:
    """Generate the synthetic counterpart of an iPinYou campaign. It is deterministic, and needs no download.

    Both splits have exactly the real campaign's auctions, clicks and cost, and the training split has its price and
    pCTR quantiles. Results on synthetic data are still not comparable with published ones.

    Args:
        name: One of the nine ids in `CAMPAIGNS`.

    Example:
        >>> campaign = simulate("2997")
        >>> campaign.source, campaign.test.clicks
        ('simulated', 530)
    """
    name = str(name)
    if name not in CAMPAIGNS:
        raise InputError(f"there is no synthetic campaign {name!r}; the ids are {', '.join(CAMPAIGNS)}")
    published = CAMPAIGNS[name]

    # Raw bits only: NumPy keeps that stream fixed between releases, but not those of its distributions.
    bit_generator = np.random.PCG64(int(name))
    train = _draw_auctions(
        bit_generator, published.train.auctions, published.correlation, first_day=0, day_count=TRAIN_DAYS
    )
    test = _draw_auctions(
        bit_generator, published.test.auctions, published.correlation, first_day=TRAIN_DAYS, day_count=TEST_DAYS
    )

    prices = _fit_tables(
        _build_price_curve(published),
        train_scores=train.price_score,
        test_scores=test.price_score,
        train_total=published.train.cost,
        test_total=published.test.cost,
    )
    pctrs = _fit_tables(
        _build_pctr_curve(published),
        train_scores=train.pctr_score,
        test_scores=test.pctr_score,
        train_total=published.train.clicks,  # calibrated pCTRs sum to the clicks
        test_total=published.test.clicks,
    )

    train_log = _build_log(train, prices.train, pctrs.train, published.train)
    test_log = _build_log(test, prices.test, pctrs.test, published.test)
    return Campaign(name, train_log, test_log, source="simulated")


def _build_log(draws: AuctionDraws, price_table: np.ndarray, pctr_table: np.ndarray, counts: Counts) -> Log:
    price = _look_up(price_table.astype(np.uint16), draws.price_score)
    pctr = _look_up(pctr_table.astype(np.float32), draws.pctr_score)
    _adjust_cost(price, int(counts.cost))
    click = _sample_clicks(pctr, draws.click_draw, counts.clicks)
    facts = LogFacts(times_are_utc=False)  # local, as iPinYou's are
    return Log(pctr, price, click, draws.time, features={SLOT_FEATURE: _assign_ad_slots(draws)}, facts=facts)


def _adjust_cost(price: np.ndarray, cost: int) -> None:
    """Make `price` sum to `cost` ticks, in place, by changing a few evenly spaced auctions by one tick each."""
    missing_ticks = cost - int(price.sum(dtype=np.int64))
    candidates = price[::COST_ADJUSTMENT_STRIDE]  # a view, so that writing to it changes `price`
    adjustable_rows = np.flatnonzero((candidates > 0) & (candidates < MAX_PRICE))
    positions = np.linspace(0, len(adjustable_rows) - 1, abs(missing_ticks)).astype(np.int64)
    rows = adjustable_rows[positions]
    candidates[rows] = candidates[rows] + np.sign(missing_ticks)


def _sample_clicks(pctr: np.ndarray, click_draw: np.ndarray, clicks: int) -> np.ndarray:
    """Sample exactly `clicks` clicks, with inclusion probabilities `pctr`, from the uniform integers `click_draw`.

    This is Pareto sampling: rank the auctions by the odds of a uniform draw over the odds of their pCTR, and take
    the lowest. Only candidates within `CANDIDATE_MARGIN` are ranked, which avoids sorting millions of rows.
    """
    is_candidate = click_draw.astype(np.float32) < pctr * np.float32(CANDIDATE_MARGIN * CLICK_DRAW_RANGE)
    candidates = np.flatnonzero(is_candidate)
    probability = pctr[candidates].astype(np.float64)
    uniform = click_draw[candidates] / CLICK_DRAW_RANGE
    odds_ratio = uniform / (1 - uniform) * (1 - probability) / probability
    selected = np.argsort(odds_ratio, kind="stable")[:clicks]
    click = np.zeros(len(pctr), np.uint8)
    click[candidates[selected]] = 1
    return click


class AuctionDraws(NamedTuple):
    """The random variates of each auction of one split, before scores are mapped to prices and pCTRs."""

    price_score: np.ndarray  # int16
    pctr_score: np.ndarray  # int16
    click_draw: np.ndarray  # uniform below `CLICK_DRAW_RANGE`; a lower draw makes a click more likely
    time: np.ndarray  # int64 milliseconds since 1970


def _draw_auctions(
    bit_generator: np.random.PCG64, auction_count: int, correlation: float, first_day: int, day_count: int
) -> AuctionDraws:
    """Draw `auction_count` auctions over `day_count` days from `bit_generator`, with season 2's daily seasonality.

    `correlation` is the target for log price and log pCTR. `first_day` is counted from `START_MS`.
    """
    # Equiprobable normal values, for inverse transform sampling with one lookup.
    normal_table = _compute_normal_quantile((np.arange(SCORE_DRAW_RANGE) + 0.5) / SCORE_DRAW_RANGE)

    # The auction count and the mean scores of each interval.
    interval_sizes = _compute_interval_sizes(auction_count, day_count)
    price_seasonality = np.log(_expand_bands(BAND_PRICE, day_count)) / LOG_PRICE_PER_STD
    mean_price_score = _quantize_z_scores(
        TABLE_RADIUS + price_seasonality + PRICE_DRIFT * _sample_drift(bit_generator, normal_table, day_count)
    )
    mean_pctr_score = _quantize_z_scores(
        TABLE_RADIUS + PCTR_DRIFT * _sample_drift(bit_generator, normal_table, day_count)
    )

    # One 64-bit word holds an auction's three draws. They are little-endian, so as to be the same on every machine.
    layout = np.dtype([("shared", "<u2"), ("pctr_only", "<u2"), ("click", "<u4")])
    uniform = bit_generator.random_raw(auction_count).astype("<u8", copy=False).view(layout)

    # The pCTR's score mixes the price's draw with one of its own, in weights that keep its variance at 1.
    shared_weight = correlation / CORRELATION_ATTENUATION
    own_weight = math.sqrt(1 - shared_weight**2)
    price_score = _look_up(_quantize_z_scores(normal_table), uniform["shared"])
    price_score += np.repeat(mean_price_score, interval_sizes)
    pctr_score = _look_up(_quantize_z_scores(normal_table * shared_weight), uniform["shared"])
    pctr_score += _look_up(_quantize_z_scores(normal_table * own_weight), uniform["pctr_only"])
    pctr_score += np.repeat(mean_pctr_score, interval_sizes)
    return AuctionDraws(price_score, pctr_score, uniform["click"], _generate_timestamps(interval_sizes, first_day))


def _look_up(table: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return `table[index]`, in chunks: NumPy first widens `index` to 64 bits, which should stay in cache."""
    values = np.empty(len(index), table.dtype)
    for start in range(0, len(index), LOOKUP_CHUNK_ROWS):
        chunk = slice(start, start + LOOKUP_CHUNK_ROWS)
        table.take(index[chunk], out=values[chunk], mode="clip")  # the default mode would buffer its output
    return values


def _compute_normal_quantile(level: np.ndarray | tuple[float, ...]) -> np.ndarray:
    """Return the standard normal quantile at `level`, from a table, since SciPy is slow to import."""
    levels, z_scores = _build_normal_cdf_table()
    return np.interp(level, levels, z_scores)


@cache
def _build_normal_cdf_table() -> tuple[np.ndarray, np.ndarray]:
    z_scores = np.linspace(-6, 6, 2401)  # in steps of 0.005, out to a tail probability of 1e-9
    levels = np.array([math.erfc(-z / math.sqrt(2)) / 2 for z in z_scores.tolist()])
    return levels, z_scores


def _quantize_z_scores(z_scores: np.ndarray) -> np.ndarray:
    """Quantize `z_scores` to score differences."""
    return np.rint(z_scores * SCORES_PER_STD).astype(np.int16)


def _expand_bands(by_band: tuple[float, ...], day_count: int) -> np.ndarray:
    """Expand `by_band`, one value per two-hour band, to one per interval of `day_count` days."""
    one_day = np.repeat(by_band, INTERVALS_PER_DAY // len(by_band))
    return np.tile(one_day, day_count)


def _compute_interval_sizes(auction_count: int, day_count: int) -> np.ndarray:
    """Return the auction count of each interval. Rounding the cumulative counts preserves `auction_count`."""
    cumulative_traffic = np.cumsum(_expand_bands(BAND_TRAFFIC, day_count))
    cumulative_auctions = np.rint(cumulative_traffic / cumulative_traffic[-1] * auction_count).astype(np.int64)
    return np.diff(cumulative_auctions, prepend=0)


def _sample_drift(bit_generator: np.random.PCG64, normal_table: np.ndarray, day_count: int) -> np.ndarray:
    """Return a level per interval, linearly interpolated between random values of `normal_table`."""
    knot_count = DRIFT_KNOTS_PER_DAY * day_count + 1
    knot_levels = normal_table[bit_generator.random_raw(knot_count) % len(normal_table)]
    knot_intervals = np.arange(knot_count) * INTERVALS_PER_DAY / DRIFT_KNOTS_PER_DAY
    return np.interp(np.arange(day_count * INTERVALS_PER_DAY), knot_intervals, knot_levels)


def _generate_timestamps(interval_sizes: np.ndarray, first_day: int) -> np.ndarray:
    """Return evenly spaced timestamps, in milliseconds, for each of `interval_sizes`, starting on `first_day`."""
    time = np.empty(interval_sizes.sum(), np.int64)
    offsets = {size: np.arange(size) * INTERVAL_MS // size for size in set(interval_sizes.tolist())}  # few sizes occur
    row = 0
    for interval, size in enumerate(interval_sizes.tolist(), start=first_day * INTERVALS_PER_DAY):
        interval_start = START_MS + interval * INTERVAL_MS
        np.add(offsets[size], interval_start, out=time[row : row + size])
        row += size
    return time


class LookupTables(NamedTuple):
    """The lookup tables from a score to a price or a pCTR."""

    train: np.ndarray
    test: np.ndarray


def _build_price_curve(published: PublishedStatistics) -> Curve:
    """Return a curve of integer prices from 0 to `MAX_PRICE`, through the quantiles of `published`."""
    knot_prices = np.array([0, *published.price_quantiles, MAX_PRICE])

    def curve(z_scores: np.ndarray, curvature: float) -> np.ndarray:
        return np.rint(_interpolate(z_scores, PRICE_LEVELS, knot_prices, curvature))

    return curve


def _build_pctr_curve(published: PublishedStatistics) -> Curve:
    """Return a curve through the pCTR quantiles of `published`, on a log scale since they span orders of magnitude."""
    quantiles = np.array(published.pctr_quantiles) * published.train.clicks / published.train.auctions
    # Nothing is published beyond the outer quantiles, so the end points are assumptions.
    min_pctr = quantiles[0] / 10
    max_pctr = min(2 * quantiles[-1], MAX_PCTR)
    knot_logs = np.log([min_pctr, *quantiles, max_pctr])

    def curve(z_scores: np.ndarray, curvature: float) -> np.ndarray:
        return np.exp(_interpolate(z_scores, PCTR_LEVELS, knot_logs, curvature))

    return curve


def _fit_tables(
    curve: Curve, train_scores: np.ndarray, test_scores: np.ndarray, train_total: float, test_total: float
) -> LookupTables:
    """Fit `curve` so that the values of `train_scores` sum to `train_total`, and of `test_scores` to `test_total`.

    The training table keeps the published quantiles and fits the curvature between them. The test table fits a shift
    along the same curve, which raises or lowers all its prices or pCTRs.
    """
    train_counts = _count_scores(train_scores)
    train_z_scores = _compute_rank_z_scores(train_counts)
    curvature = _bisect(lambda curvature: (train_counts * curve(train_z_scores, curvature)).sum(), train_total)

    test_counts = _count_scores(test_scores)
    test_z_scores = _compute_rank_z_scores(test_counts)
    shift = _bisect(lambda shift: (test_counts * curve(test_z_scores + shift, curvature)).sum(), test_total)

    return LookupTables(train=curve(train_z_scores, curvature), test=curve(test_z_scores + shift, curvature))


def _interpolate(
    z_scores: np.ndarray, levels: tuple[float, ...], knot_values: np.ndarray, curvature: float
) -> np.ndarray:
    """Interpolate `knot_values` at `z_scores`. The knots are the lower end, the quantiles at `levels`, the upper end.

    A `curvature` of 0 is linear between knots. A positive one raises the curve there, and a negative one lowers it.
    """
    knot_z_scores = np.concatenate(([-CURVE_RADIUS], _compute_normal_quantile(levels), [CURVE_RADIUS]))
    knot_indices = np.arange(len(knot_z_scores))
    position = np.interp(z_scores, knot_z_scores, knot_indices)  # 2.25 is a quarter of the way from knot 2 to 3
    left_knot = np.floor(position)
    fraction = position - left_knot
    warped_fraction = fraction / (
        fraction + math.exp(-curvature) * (1 - fraction)
    )  # multiplies the odds by exp(curvature)
    return np.interp(left_knot + warped_fraction, knot_indices, knot_values)


def _count_scores(scores: np.ndarray) -> np.ndarray:
    """Return the histogram of `scores`."""
    chunks = np.array_split(scores, len(scores) // BINCOUNT_CHUNK_ROWS + 1)
    return np.sum([np.bincount(chunk, minlength=TABLE_SIZE) for chunk in chunks], axis=0)


def _compute_rank_z_scores(counts: np.ndarray) -> np.ndarray:
    """Return each score's normal quantile by its midrank in the histogram `counts`, so that drift moves no quantile."""
    midrank = np.cumsum(counts) - counts / 2
    return _compute_normal_quantile(midrank / counts.sum())


def _bisect(increasing_function: Callable[[float], float], target: float) -> float:
    """Return the argument at which `increasing_function` reaches `target`, by bisection."""
    low = -SEARCH_LIMIT
    high = SEARCH_LIMIT
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if increasing_function(middle) < target:
            low = middle
        else:
            high = middle
    return (low + high) / 2


def _assign_ad_slots(draws: AuctionDraws) -> np.ndarray:
    """Return each auction's ad slot: the quantile bin of its noisy price score in `draws`. It draws no random bits."""
    noise = _quantize_z_scores(
        SLOT_NOISE * _compute_normal_quantile((np.arange(NOISE_DRAW_RANGE) + 0.5) / NOISE_DRAW_RANGE)
    )
    noisy_score = _look_up(noise, draws.click_draw.astype(np.uint8))
    noisy_score += draws.price_score

    edges = np.hypot(1, SLOT_NOISE) * _compute_normal_quantile(np.arange(1, AD_SLOT_COUNT) / AD_SLOT_COUNT)
    slot_of_score = 1 + np.searchsorted(edges, np.arange(TABLE_SIZE) / SCORES_PER_STD - TABLE_RADIUS)
    return _look_up(slot_of_score.astype(np.uint32), noisy_score)


class UserFeature(NamedTuple):
    """A synthetic categorical feature of users."""

    cardinality: int
    effect_std: float  # the standard deviation of its values' effects on the log click rate


# Named after iPinYou's columns. User interests are the most predictive of a click.
USER_FEATURES = {
    "usertag": UserFeature(cardinality=40, effect_std=0.7),
    "region": UserFeature(cardinality=30, effect_std=0.3),
    "useragent": UserFeature(cardinality=6, effect_std=0.3),
}
FIRST_CODE = 1  # 0 is a missing value


def add_user_features(campaign: Campaign) -> Campaign:
    """Return the synthetic `campaign` with user features that predict clicks, independently of pCTRs and prices.

    Features are sampled conditionally on the click, so clicks do not change. Only lookalike and CTR models read them.
    """
    assert campaign.source == "simulated" and isinstance(campaign.train, Log)
    rng = np.random.default_rng(zlib.crc32(campaign.name.encode()))
    lifts = {name: rng.lognormal(0, feature.effect_std, feature.cardinality) for name, feature in USER_FEATURES.items()}
    train = _sample_user_features(campaign.train, lifts, rng)
    test = _sample_user_features(campaign.test, lifts, rng)
    return replace(campaign, train=train, test=test)


def _sample_user_features(log: Log, lifts: dict[str, np.ndarray], rng: np.random.Generator) -> Log:
    """Return `log` with features from `rng`. `lifts` has, by feature, each value's factor on the click rate."""
    clicked = np.flatnonzero(log.click)
    features = {}
    for name, lift in lifts.items():
        codes = rng.integers(FIRST_CODE, FIRST_CODE + len(lift), len(log), np.uint32)
        codes[clicked] = FIRST_CODE + rng.choice(len(lift), len(clicked), p=lift / lift.sum())
        features[name] = codes
    return replace(log, features={**features, **log.features})
