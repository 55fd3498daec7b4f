"""The log mean pCTR and log mean price of each episode."""

from typing import NamedTuple

import numpy as np

from rtbcore.model.log import Log

MIN_RELATIVE_LEVEL = 1e-3  # as a fraction of the overall mean; avoids log(0) for an episode of zeros


class Levels(NamedTuple):
    """The logarithms of each episode's mean pCTR and mean price in ticks. The last axis is that of the episodes."""

    pctr: np.ndarray
    price: np.ndarray


def compute_levels(log: Log, edges: np.ndarray) -> Levels:
    """Return the levels of the episodes of `log` with the row boundaries `edges`. Empty episodes are interpolated."""
    return Levels(_compute_log_means(log.pctr, edges), _compute_log_means(log.price, edges))


def _compute_log_means(column: np.ndarray, edges: np.ndarray) -> np.ndarray:
    row_counts = np.diff(edges)
    non_empty = np.flatnonzero(row_counts)
    sums = np.add.reduceat(column[: edges[-1]], edges[non_empty], dtype=np.float64)
    min_level = MIN_RELATIVE_LEVEL * (sums.sum() / row_counts.sum() or 1)
    return np.interp(np.arange(len(row_counts)), non_empty, np.log(np.maximum(sums / row_counts[non_empty], min_level)))
