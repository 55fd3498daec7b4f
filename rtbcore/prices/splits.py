"""Split selection for the price tree: the feature that best predicts prices under blocked cross-validation.

A group's rows are divided into consecutive folds, and each fold is predicted from the others. So a feature has no gain
if it is uninformative, whatever its cardinality, or if its effect does not persist over time.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.utils.jit import jit

QUANTILE_BINS = 64  # quantile bins of a numeric feature. The code after the last bin means "missing"
NUMERIC_PARTITIONS = 4  # a split merges those bins into this many partitions, which later splits may divide
FOLD_COUNT = 5
PRICE_BANDS = 12  # equally likely in the group; splits are scored on these instead of the fine bins
PRIOR_ROWS = 15.0  # weight of the whole group's distribution in each partition, in pseudo-rows
MIN_GAIN = 3.0  # in log likelihood; a smaller gain can be sampling error
# A gain is divided by the partition count to this power. So a coarse feature such as the exchange precedes a fine one
# such as the slot, whose small partitions then shrink towards a similar parent.
PENALTY_EXPONENT = 0.3
OTHER_PARTITION = 0  # the partition of rare and unseen values


class EncodedFeatures(NamedTuple):
    """The features of the training rows, each encoded as integers from 0."""

    codes: np.ndarray  # int32, by feature and row
    is_numeric: np.ndarray  # by feature
    max_code_count: int  # of any feature


class Split(NamedTuple):
    feature: int
    row_partitions: np.ndarray  # OTHER_PARTITION, or from 1 in order of first appearance or of value


def find_best_split(
    features: EncodedFeatures,
    rows: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    probabilities: np.ndarray,
    min_rows: int,
) -> Split | None:
    """Return the split of `rows` by one of `features` with the highest penalised gain, if any has a gain.

    Args:
        low: The lowest possible price bin of each of `rows`.
        high: The highest possible price bin.
        probabilities: The probability of each bin in the whole group.
        min_rows: The rows that a category needs for its own partition.
    """
    band_probabilities, row_bands = _compute_price_bands(probabilities, low, high)
    inverse_band_mass = 1 / band_probabilities
    original_codes = np.empty_like(rows)
    code_counts = np.zeros(features.max_code_count, np.int32)
    best = None
    best_score = 0.0
    for feature, all_codes in enumerate(features.codes):
        row_partitions = all_codes.take(rows)
        if features.is_numeric[feature]:
            partition_count = _partition_numeric(row_partitions)
        else:
            partition_count = _partition_categorical(row_partitions, min_rows, code_counts, original_codes)
        sums = np.zeros((partition_count, FOLD_COUNT + 1, PRICE_BANDS + 1))
        gain = _compute_gain(row_partitions, inverse_band_mass, row_bands, sums)
        score = gain / partition_count**PENALTY_EXPONENT
        if gain > MIN_GAIN and score > best_score:
            best = Split(feature, row_partitions)
            best_score = score
    return best


def _compute_price_bands(probabilities: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's probability, and by row and band the probability that the row's price is in the band."""
    cdf = np.append(0, probabilities.cumsum())  # the total probability of the bins below each bin
    # On the scale of `cdf`. A band ends with a whole bin, so a spike may leave the next band empty.
    edges = np.append(cdf[cdf.searchsorted(np.arange(PRICE_BANDS) / PRICE_BANDS)], cdf[-1])
    row_bands = np.empty((len(low), PRICE_BANDS), np.float32)
    _write_band_shares(cdf, edges, low, high, row_bands)
    return np.maximum(np.diff(edges), 1e-9).astype(np.float32), row_bands


@jit(_nrt=False)
def _write_band_shares(cdf: np.ndarray, edges: np.ndarray, low: np.ndarray, high: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(low)):
        start = cdf[low[row]]
        end = cdf[high[row] + 1]
        inverse_mass = 1 / max(end - start, 1e-300)
        for band in range(PRICE_BANDS):
            out[row, band] = max(min(end, edges[band + 1]) - max(start, edges[band]), 0.0) * inverse_mass


def _partition_numeric(codes: np.ndarray) -> int:
    """Replace `codes` by the indices of ranges of about equal row count. Return the partition count."""
    rows_in_bin = np.bincount(codes, minlength=QUANTILE_BINS)[:QUANTILE_BINS]
    rows_before = rows_in_bin.cumsum() - rows_in_bin
    ranges = NUMERIC_PARTITIONS * (rows_before + rows_in_bin // 2) // max(rows_in_bin.sum(), 1)
    bin_partitions = np.append(1 + np.minimum(ranges, NUMERIC_PARTITIONS - 1), OTHER_PARTITION)
    codes[:] = bin_partitions.take(codes)
    return 1 + NUMERIC_PARTITIONS


@jit(_nrt=False)
def _partition_categorical(
    codes: np.ndarray, min_rows: int, code_counts: np.ndarray, original_codes: np.ndarray
) -> int:
    """Replace `codes` by partition indices, one for each code that has `min_rows` rows. Return the partition count.

    Args:
        code_counts: A work buffer indexed by code, which is all zeros on entry and on return.
        original_codes: A work buffer as long as `codes`.
    """
    for row in range(len(codes)):
        original_codes[row] = codes[row]
        code_counts[codes[row]] += 1
    partition_count = 1
    for row in range(len(codes)):
        code = codes[row]
        if code_counts[code] >= min_rows:  # Replace the count by the negated partition index.
            code_counts[code] = -partition_count
            partition_count += 1
        codes[row] = max(-code_counts[code], OTHER_PARTITION)
    for row in range(len(codes)):
        code_counts[original_codes[row]] = 0
    return partition_count


@jit(fastmath=True, _nrt=False)
def _compute_gain(
    row_partitions: np.ndarray, inverse_band_mass: np.ndarray, row_bands: np.ndarray, sums: np.ndarray
) -> float:
    """Return the rows' out-of-fold log likelihood under their partitions, minus that under the whole group.

    `sums` is a work buffer of zeros, by partition, fold and band. A last fold is for all, and a last band counts rows.
    """
    row_count = len(row_partitions)
    for fold in range(FOLD_COUNT):
        for row in range(row_count * fold // FOLD_COUNT, row_count * (fold + 1) // FOLD_COUNT):
            fold_sums = sums[row_partitions[row], fold]
            fold_sums[PRICE_BANDS] += 1
            for band in range(PRICE_BANDS):
                fold_sums[band] += row_bands[row, band]
        for partition in range(len(sums)):
            for band in range(PRICE_BANDS + 1):
                sums[partition, FOLD_COUNT, band] += sums[partition, fold, band]
    if sums[row_partitions[0], FOLD_COUNT, PRICE_BANDS] == row_count:  # All rows are in one partition.
        return 0.0

    gain = 0.0
    for fold in range(FOLD_COUNT):
        for row in range(row_count * fold // FOLD_COUNT, row_count * (fold + 1) // FOLD_COUNT):
            fold_sums, total_sums = sums[row_partitions[row], fold], sums[row_partitions[row], FOLD_COUNT]
            weighted_rows = PRIOR_ROWS
            for band in range(PRICE_BANDS):
                weighted_rows += row_bands[row, band] * (total_sums[band] - fold_sums[band]) * inverse_band_mass[band]
            gain += math.log(weighted_rows / (total_sums[PRICE_BANDS] - fold_sums[PRICE_BANDS] + PRIOR_ROWS))
    return gain
