"""Daily seasonality: how traffic, requests and prices vary between bands of two hours."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rtbcore.model.log import Log
from rtbcore.utils.time_zones import DAY

BAND_COUNT = 12
BAND_LENGTH = DAY // BAND_COUNT
MIN_DAYS = 1.9  # With fewer, seasonality cannot be distinguished from drift.
MAX_DAYS = 14  # the latest of a longer log, since each band of each day is priced separately
MIN_ROWS = 200 * BAND_COUNT
MAX_ROWS = 400_000  # A longer log is sampled.


class Factors(NamedTuple):
    """Seasonal factors on the spend at the baseline λ. Their product is the ratio to a mean hour."""

    requests: float  # due to the requests' pCTRs
    prices: float  # due to the prices of equal requests


NO_SEASONALITY = Factors(1.0, 1.0)


class TimeOfDay:
    """The seasonal factors of a training log.

    Args:
        log: If it is None, short or without timestamps, all factors are 1.
        compute_costs: Returns the predicted and the actual ticks that some rows of `log` cost at the baseline λ.
    """

    def __init__(self, log: Log | None, compute_costs: Callable[[Log], tuple[float, float]]) -> None:
        # [band, rate]: the auctions, their predicted cost and their actual cost per millisecond, up to common factors.
        self._rates: np.ndarray | None = None
        if log is None or log.time is None or not log.is_sorted_by_time:
            return
        first_row = np.searchsorted(log.time, log.time[-1] - MAX_DAYS * DAY)
        log = log[first_row:].sample(MAX_ROWS, with_features=True)
        assert log.time is not None
        first, last = log.time[[0, -1]].tolist()
        if last - first < MIN_DAYS * DAY or len(log) < MIN_ROWS:
            return

        # The tables are [day, band], and zero before the first row and after the last.
        band_starts = np.arange(first // DAY * BAND_COUNT, (last // DAY + 1) * BAND_COUNT + 1) * BAND_LENGTH
        edges = np.searchsorted(log.time, band_starts)
        auctions = np.diff(edges).reshape(-1, BAND_COUNT)
        costs = [compute_costs(log[start:end]) if end > start else (0, 0) for start, end in itertools.pairwise(edges)]
        predicted, actual = np.array(costs).T.reshape(2, -1, BAND_COUNT)

        traffic = auctions.sum(axis=0) / _compute_band_overlaps(first, last)
        traffic += 1e-9 * traffic.max()  # An interval may lie in a band with no training row.
        factors = [traffic, estimate_band_factors(predicted, auctions), estimate_band_factors(actual, predicted)]
        self._rates = np.cumprod(factors, axis=0).T

    def compute_factors(self, start: int | None, end: int | None) -> Factors:
        """Return the mean factors of the auctions from `start` to `end`, in milliseconds; 1 if either is None."""
        if self._rates is None or start is None or end is None:
            return NO_SEASONALITY
        auctions, predicted, actual = (_compute_band_overlaps(start, max(end, start + 1)) @ self._rates).tolist()
        return Factors(predicted / auctions, actual / predicted)


def estimate_band_factors(amounts: np.ndarray, exposures: np.ndarray) -> np.ndarray:
    """Return each band's ratio of `amounts` to `exposures`, both [day, band], relative to its day's ratio.

    Empirical Bayes shrinks the factors towards 1 as far as the days disagree.
    """
    day_ratios = amounts.sum(axis=1, keepdims=True) / np.maximum(exposures.sum(axis=1, keepdims=True), 1e-300)
    expected = exposures * day_ratios
    if not expected.any():
        return np.ones(BAND_COUNT)
    band_weights = expected.sum(axis=0)
    factors = np.divide(amounts.sum(axis=0), band_weights, out=np.ones(BAND_COUNT), where=band_weights > 0)

    # An analysis of variance, with each cell weighted by its expected amount.
    cells = expected > 0
    band_count = np.count_nonzero(band_weights)
    degrees_of_freedom = np.count_nonzero(cells) - band_count - np.count_nonzero(cells.any(axis=1)) + 1
    if degrees_of_freedom < 1 or band_count < 2:
        return np.ones(BAND_COUNT)
    noise = ((amounts - factors * expected)[cells] ** 2 / expected[cells]).sum() / degrees_of_freedom
    between_bands = band_weights @ (factors - 1) ** 2
    true_variance = max(between_bands - (band_count - 1) * noise, 0) / band_weights.sum()
    reliability = true_variance * band_weights / np.maximum(true_variance * band_weights + noise, 1e-300)
    return np.maximum(1 + reliability * (factors - 1), 0.01)  # They are used as divisors.


def _compute_band_overlaps(start: int, end: int) -> np.ndarray:
    """Return the milliseconds from `start` to `end` that fall in each band."""
    first_band, start_offset = divmod(start, BAND_LENGTH)
    last_band, end_offset = divmod(end, BAND_LENGTH)
    whole_days, band_count = divmod(last_band - first_band, BAND_COUNT)
    overlaps = [whole_days * BAND_LENGTH] * BAND_COUNT
    for band in range(first_band, first_band + band_count):
        overlaps[band % BAND_COUNT] += BAND_LENGTH
    overlaps[first_band % BAND_COUNT] -= start_offset
    overlaps[last_band % BAND_COUNT] += end_offset
    return np.array(overlaps, np.float64)
