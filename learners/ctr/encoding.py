"""One-hot encoding by feature hashing: a sparse column for each feature value that is frequent in the training rows.

scikit-learn's `OneHotEncoder` does not support tags, and encodes the rows to score about twenty times slower. Its
`FeatureHasher` takes only strings, one row at a time.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from rtbcore.model.log import Log, Tags

HASH_BITS = 22  # four million buckets: collisions are rare, and a dense array of them still fits in memory
HASH_MULTIPLIER = np.uint32(0x9E3779B1)  # near 2³² / the golden ratio (Fibonacci hashing)
FEATURE_SALT = 0x632BE5AB  # any large odd number; it separates equal values of different features
BIN_COUNT = 16  # quantile bins per numeric feature, so that a linear model can fit a nonlinear effect
MISSING_BIN = -1
MIN_OCCURRENCES = 2  # a value that occurs once cannot generalize


class FeatureEncoder:
    """A one-hot encoding of the features `feature_names`, learned from the `rows` of `log`.

    Attributes:
        matrix: The encoding of those rows.
    """

    def __init__(self, log: Log, rows: np.ndarray, feature_names: Sequence[str]) -> None:
        self._feature_names = feature_names
        self._bin_edges = {}
        for name in feature_names:
            column = log.features[name]
            if isinstance(column, np.ndarray) and column.dtype.kind == "f":
                self._bin_edges[name] = _compute_bin_edges(column[rows])

        buckets = self.hash_rows(log, rows).tocsr()
        occurrences = np.bincount(buckets.indices, minlength=1)
        self._hash_of_column = np.flatnonzero(occurrences >= MIN_OCCURRENCES)
        self.matrix = buckets[:, self._hash_of_column]

    def hash_rows(self, log: Log, rows: np.ndarray) -> sparse.coo_array:
        """Return `rows` of `log` as a sparse matrix with a column per hash bucket and a 1 for each feature value."""
        matrix_rows = []
        matrix_columns = []
        for index, name in enumerate(self._feature_names):
            row_indices, values = self._encode_feature(log, rows, name)
            matrix_rows.append(row_indices)
            matrix_columns.append(_hash_values(values, feature_index=index))
        row = np.concatenate(matrix_rows)
        column = np.concatenate(matrix_columns)
        ones = np.ones(len(row), np.float32)
        return sparse.coo_array((ones, (row, column)), shape=(len(rows), 2**HASH_BITS))

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """Scatter `weights`, by column of `matrix` and by model, into all hash buckets. Unknown values get zero.

        `hash_rows(log, rows) @ expand_weights(weights)` then scores any rows without a vocabulary lookup.
        """
        by_hash = np.zeros((2**HASH_BITS, weights.shape[1]), np.float32)
        by_hash[self._hash_of_column] = weights
        return by_hash

    def _encode_feature(self, log: Log, rows: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of the feature `name` in `rows`, as (indices into `rows`, integer codes)."""
        column = log.features[name]
        if isinstance(column, Tags):
            return _encode_tags(column, rows)
        values = column[rows]
        if name in self._bin_edges:
            bins = np.searchsorted(self._bin_edges[name], values)
            values = np.where(np.isnan(values), MISSING_BIN, bins)
        return np.arange(len(rows), dtype=np.int32), values


def _compute_bin_edges(quantity: np.ndarray) -> np.ndarray:
    finite_values = np.sort(quantity[np.isfinite(quantity)])
    values_per_bin = len(finite_values) // BIN_COUNT + 1
    return np.unique(finite_values[::values_per_bin])


def _encode_tags(tags: Tags, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated `tags` of `rows`, as (indices into `rows`, tag codes)."""
    starts_in_log = tags.offsets[rows]
    counts = tags.offsets[rows + 1] - starts_in_log
    starts_in_result = np.cumsum(counts) - counts
    row_indices = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
    positions_in_log = np.arange(len(row_indices)) + (starts_in_log - starts_in_result)[row_indices]
    return row_indices, tags.values[positions_in_log]


def _hash_values(values: np.ndarray, feature_index: int) -> np.ndarray:
    """Hash `values` multiplicatively: return the top bits of a product modulo 2³², salted by `feature_index`."""
    salt = np.uint32(feature_index * FEATURE_SALT % 2**32)
    product = (values.astype(np.uint32) + salt) * HASH_MULTIPLIER
    product >>= np.uint32(32 - HASH_BITS)
    return product.view(np.int32)
