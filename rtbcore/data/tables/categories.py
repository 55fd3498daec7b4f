"""Columns as they are gathered from batches: categories with their names, and arrays that grow in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pyarrow as pa

from rtbcore.data.tables.numbers import to_numpy

MIN_CAPACITY = 2**22  # values reserved for an array that is no longer small; NumPy puts these in huge pages


@dataclass(slots=True)
class Categories:
    """A column of text with few distinct values. Each of `names` has at least one row."""

    names: list[str]
    indices: np.ndarray  # by row, into `names`

    @classmethod
    def encode(cls, cells: pa.Array, normalize: Callable[[str], str]) -> Categories:
        """Encode the strings `cells`, merging those that are equal after `normalize`. A null is ""."""
        encoded = cells.dictionary_encode(null_encoding="encode")
        index_by_name: dict[str, int] = {}
        indices = [
            index_by_name.setdefault(normalize(cell or ""), len(index_by_name))
            for cell in encoded.dictionary.to_pylist()
        ]
        return cls(list(index_by_name), np.array(indices, np.int32).take(to_numpy(encoded.indices)))

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: np.ndarray) -> Categories:
        """Return the rows at the indices `rows`."""
        indices = self.indices.take(rows)
        has_rows = np.bincount(indices, minlength=len(self.names)) > 0
        return Categories(list(compress(self.names, has_rows)), (has_rows.cumsum() - 1).take(indices))

    def find_rows(self, name: str) -> np.ndarray:
        """Return the indices of the rows that have `name`."""
        return np.flatnonzero(self.indices == (self.names.index(name) if name in self.names else -1))

    def renumber(self, index_by_name: dict[str, int]) -> np.ndarray:
        """Return each row's index in `index_by_name`, to which new names are added."""
        indices = [index_by_name.setdefault(name, len(index_by_name)) for name in self.names]
        return np.array(indices, np.min_scalar_type(len(index_by_name))).take(self.indices)


class GrowingArray:
    """An array that is extended in place. Concatenating a list of chunks would need twice the memory."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.bool_)
        self._size = 0

    def extend(self, values: np.ndarray) -> None:
        """Append `values`, and widen the array's type if theirs is wider."""
        dtype = np.promote_types(self._buffer.dtype, values.dtype)
        end = self._size + len(values)
        if end > len(self._buffer) or dtype != self._buffer.dtype:
            buffer = np.empty(max(2 * end, MIN_CAPACITY if self._size > MIN_CAPACITY // 64 else 0), dtype)
            buffer[: self._size] = self.get_values()
            self._buffer = buffer
        self._buffer[self._size : end] = values
        self._size = end

    def get_values(self) -> np.ndarray:
        """Return a view of the values so far."""
        return self._buffer[: self._size]

    def pop_values(self) -> np.ndarray:
        """Return the values and leave this array empty, so that their memory is freed with the result."""
        values = self.get_values()
        self._buffer, self._size = np.empty(0, np.bool_), 0
        return values
