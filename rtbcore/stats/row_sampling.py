"""Seeded random samples of rows, for estimates that do not need all of a long log.

A sample is stratified: the rows are cut into strata of equal length, and one row is drawn from each. It covers the log
as uniformly as every n-th row does, but cannot alias with a periodic pattern such as alternating ad slots.
"""

import numpy as np
from numpy import uint64

from rtbcore.stats.random_streams import COUNTER_STEP, mix_bits
from rtbcore.utils.jit import jit


def sample_row_indices(row_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` random indices below `row_count`, in rising order; all of them if they fit.

    The result depends only on the two arguments, and not on NumPy's generators, so a saved policy's bids are stable.
    """
    if row_count <= max_count:
        return np.arange(row_count)
    stratum_length = -(-row_count // max_count)
    indices = np.empty(-(-row_count // stratum_length), np.int64)
    _draw_from_strata(indices, row_count, stratum_length)
    return indices


def sample_column(column: np.ndarray, max_count: int) -> np.ndarray:
    """Return `column` at `sample_row_indices` along its last axis. It is not copied if it has at most `max_count`."""
    row_count = column.shape[-1]
    return column if row_count <= max_count else column.take(sample_row_indices(row_count, max_count), axis=-1)


@jit()
def _draw_from_strata(indices: np.ndarray, row_count: int, stratum_length: int) -> None:
    """Fill `indices` from the SplitMix64 stream with seed 0. The last stratum may be shorter than `stratum_length`."""
    for stratum in range(len(indices)):
        start = stratum * stratum_length
        random_32_bits = mix_bits(uint64(stratum + 1) * COUNTER_STEP) >> uint64(32)
        offset = random_32_bits * uint64(min(stratum_length, row_count - start)) >> uint64(32)
        indices[stratum] = start + np.int64(offset)
