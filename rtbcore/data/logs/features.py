"""Encodes a log's features as categories, quantities or tags, and gathers them from batches."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import uint64

from rtbcore.data.logs.hashing import GOLDEN_RATIO, MISSING, hash_categories, hash_ids, hash_tags
from rtbcore.data.logs.options import BID_ID, CODES, FEATURE, ID, TAGS, USER
from rtbcore.data.tables.categories import GrowingArray
from rtbcore.data.tables.numbers import to_numpy
from rtbcore.model.log import CategoryLabels, Tags
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

SMALL_INTEGERS = 2**16  # their codes are looked up in a table
MAX_LABELS = 1000  # far more than a table shows
MAX_LABEL_CHARACTERS = 200  # enough for a domain or a user agent
LABEL_SAMPLE_ROWS = 2**14  # all of these first rows are sampled for labels, and then this many whenever the rows e-fold
# While a feature has at most this many codes, a row takes 16 bits: its slot in a hash table. Slot 0 is for MISSING.
MAX_PACKED_CODES = 2**12
START_SLOTS = 4 * MAX_PACKED_CODES
SLOT_COUNT = 1 + START_SLOTS + MAX_PACKED_CODES  # so that no search has to wrap around


@dataclass(slots=True)
class FeatureChunk:
    """A feature in one batch."""

    codes: np.ndarray | None  # None for fractions that were never text, whose codes are seldom needed
    quantities: np.ndarray | None  # None if a cell is not a number
    cells: pa.Array  # the source of labels
    rows: np.ndarray | None = None  # the indices into `cells`, unless they are all

    def __len__(self) -> int:
        return len(self.cells if self.rows is None else self.rows)

    def take(self, rows: np.ndarray) -> FeatureChunk:
        """Return the rows at the indices `rows`."""
        codes, quantities = (None if values is None else values.take(rows) for values in (self.codes, self.quantities))
        return FeatureChunk(codes, quantities, self.cells, rows if self.rows is None else self.rows.take(rows))


@dataclass(slots=True)
class TagChunk:
    """The tags of some rows: row i has `codes[offsets[i] : offsets[i + 1]]`."""

    offsets: np.ndarray
    codes: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, rows: np.ndarray) -> TagChunk:
        """Return the rows at the indices `rows`."""
        offsets = np.zeros(len(rows) + 1, np.int64)
        np.cumsum(np.diff(self.offsets).astype(np.int32).take(rows), out=offsets[1:])
        codes = np.empty(offsets[-1], self.codes.dtype)  # NumPy's large arrays get huge pages, and Numba's don't.
        _copy_rows(self.offsets, self.codes, rows, codes)
        return TagChunk(offsets, codes)


def encode_text_columns(columns: dict[str, Any]) -> None:
    """Replace the features, the user and the ids among a batch's `columns` by their hashes."""
    for key, cells in list(columns.items()):
        try:
            if key == USER.key:
                columns[key] = hash_categories(cells)
            elif key == BID_ID.key:
                columns[key] = hash_ids(cells)
            elif key.rstrip("+") == ID.key:
                hashes = hash_ids(columns.pop(key))
                columns[ID.key] = hashes if key == ID.key else columns[ID.key] * GOLDEN_RATIO + hashes
            elif key.startswith(TAGS) or (key.startswith(FEATURE) and _has_lists(cells)):
                columns[key] = _encode_tags(cells)
            elif key.startswith((FEATURE, CODES)):
                columns[key] = _encode_feature(cells, may_be_quantity=key.startswith(FEATURE))
        except pa.ArrowException:
            raise InputError(
                f"the {key.partition(':')[2]} column holds {cells.type}, which cannot be read; drop it"
            ) from None


class FeatureBuilder:
    """Gathers one feature. Its first chunk decides whether it holds tags.

    Args:
        packs_codes: Whether to halve the memory of codes until `build`, which pays if many logs are gathered at once.
    """

    def __init__(self, name: str, packs_codes: bool = True) -> None:
        self.name = name
        self._table: np.ndarray | None = np.full(SLOT_COUNT, MISSING, np.uint32) if packs_codes else None
        self._code_count = 0
        self._codes = GrowingArray()  # slots in `_table` while there is one
        self._offsets: GrowingArray | None = None  # of tags
        self._quantities = GrowingArray()  # of the rows before the first text
        self._is_numeric = True
        self._has_fractions = False
        self._samples: list[pa.Array] = []
        self._row_count = 0

    @property
    def is_quantity(self) -> bool:
        """Whether it holds only numbers, and some with decimals."""
        return self._is_numeric and self._has_fractions

    def add(self, chunk: FeatureChunk | TagChunk, rng: np.random.Generator) -> None:
        """Append `chunk`. `rng` samples its rows for labels."""
        if isinstance(chunk, TagChunk) and not self._row_count:
            self._is_numeric = False
            self._offsets = GrowingArray()
            self._offsets.extend(np.zeros(1, np.int64))
        self._row_count += len(chunk)
        if self._offsets is not None:
            if isinstance(chunk, FeatureChunk):
                chunk = _encode_tags(chunk.cells if chunk.rows is None else chunk.cells.take(chunk.rows))
            self._offsets.extend(chunk.offsets[1:] + self._offsets.get_values()[-1])
            self._add_codes(chunk.codes)
            return
        if isinstance(chunk, TagChunk):
            raise InputError(f"the {self.name} column has single values in its first rows, and later lists; drop it")

        if chunk.codes is None:  # Zeros stand for MISSING, whether they are packed or not.
            self._codes.extend(np.zeros(len(chunk), np.uint8))
        else:
            self._add_codes(chunk.codes)
        if chunk.quantities is None:
            self._is_numeric = False
        elif self._is_numeric:
            self._quantities.extend(chunk.quantities)
            if not self._has_fractions and chunk.quantities.dtype.kind == "f":
                self._has_fractions = bool((chunk.quantities > np.floor(chunk.quantities)).any())
        if chunk.codes is not None:
            count = -(-len(chunk) * LABEL_SAMPLE_ROWS // self._row_count)
            rows = np.arange(len(chunk)) if count >= len(chunk) else rng.integers(len(chunk), size=count)
            self._samples.append(chunk.cells.take(rows if chunk.rows is None else chunk.rows.take(rows)))

    @property
    def is_category(self) -> bool:
        """Whether it holds one code for each row."""
        return self._offsets is None and not self.is_quantity

    def get_row_keys(self) -> np.ndarray:
        """Return for each row a number that is equal in equal rows."""
        if self._offsets is not None:
            return np.diff(self._offsets.get_values())
        return self._quantities.get_values().view(np.uint32) if self.is_quantity else self._codes.get_values()

    def build(self, rows: np.ndarray | None, is_quantity: bool) -> np.ndarray | Tags:
        """Return the float32 quantities, the uint32 codes or the tags of `rows`, or of all. It can be called once."""
        quantities = self._quantities.pop_values()
        packed = self._codes.pop_values()
        if self._offsets is not None:
            tags = TagChunk(self._offsets.pop_values(), packed)
            tags = tags if rows is None else tags.take(rows)
            return Tags(tags.offsets, self._unpack(tags.codes))
        if is_quantity:
            if not self._is_numeric:
                raise InputError(f"{self.name} holds text, but decimal numbers in the training log")
            return (quantities if rows is None else quantities.take(rows)).astype(np.float32, copy=False)
        if not self._has_fractions:
            return self._unpack(packed if rows is None else packed.take(rows))
        codes = self._unpack(packed)
        unhashed = np.flatnonzero(codes[: len(quantities)] == MISSING)
        codes[unhashed] = hash_categories(pa.array(quantities[unhashed]).cast(pa.string()))
        return codes if rows is None else codes.take(rows)

    def build_labels(self) -> CategoryLabels | None:
        """Return the texts of the most frequent categories in the sample."""
        if not self._samples:
            return None
        if len({sample.type for sample in self._samples}) > 1:
            self._samples = [sample.cast(pa.string()) for sample in self._samples]
        values, counts = pc.value_counts(pa.chunked_array(self._samples)).flatten()
        texts = values.take(np.argsort(-to_numpy(counts), kind="stable")[:MAX_LABELS]).cast(pa.string())
        pairs = zip(hash_categories(texts).tolist()[::-1], texts.to_pylist()[::-1], strict=True)
        return CategoryLabels.from_mapping(
            {code: text.strip()[:MAX_LABEL_CHARACTERS] for code, text in pairs if code != MISSING}
        )

    def _add_codes(self, codes: np.ndarray) -> None:
        if self._table is not None:
            slots = np.empty(len(codes), np.uint16)
            self._code_count += _find_slots(self._table, codes, slots, MAX_PACKED_CODES - self._code_count)
            if self._code_count <= MAX_PACKED_CODES:
                self._codes.extend(slots)
                return
            codes = np.append(self._unpack(self._codes.pop_values()), codes)
            self._table = None
        self._codes.extend(codes)

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        if self._table is None:
            return packed.astype(np.uint32, copy=False)
        codes = np.empty(len(packed), np.uint32)
        _look_up(self._table, packed.astype(np.uint16, copy=False), codes)
        return codes


def _has_lists(cells: pa.Array) -> bool:
    """Return whether `cells` are lists, or mostly text such as "[1, 2]", which is how pandas saves them."""
    if getattr(cells, "dictionary", cells).type in (pa.string(), pa.large_string()):
        first_cells = [cell for cell in cells[:16].to_pylist() if cell]
        return 2 * sum(cell.startswith("[") for cell in first_cells) > len(first_cells)
    return hasattr(cells, "value_lengths")  # true of each of Arrow's list types


def _encode_tags(cells: pa.Array) -> TagChunk:
    if not hasattr(cells, "value_lengths"):
        return TagChunk(*hash_tags(cells.cast(pa.string())))
    codes = hash_categories(cells.flatten().cast(pa.string()))
    # Not `list_parent_indices`: a null list may cover values, which that counts and `flatten` drops.
    rows = np.repeat(np.arange(len(cells)), to_numpy(cells.value_lengths().fill_null(0)))[codes != MISSING]
    return TagChunk(rows.searchsorted(np.arange(len(cells) + 1)), codes[codes != MISSING])


def _encode_feature(cells: pa.Array, may_be_quantity: bool) -> FeatureChunk:
    if pa.types.is_dictionary(cells.type):
        dictionary = pa.concat_arrays([cells.dictionary, pa.nulls(1, cells.type.value_type)])
        values = _encode_feature(dictionary, may_be_quantity)
        indices = cells.indices.cast(pa.int64())
        return values.take(to_numpy(indices.fill_null(len(cells.dictionary)) if indices.null_count else indices))
    quantities = None
    if pa.types.is_integer(cells.type) and not cells.null_count and len(cells):
        integers = to_numpy(cells)
        if integers.min() >= 0 and integers.max() < SMALL_INTEGERS:
            quantities = integers.astype(np.uint16) if may_be_quantity else None
            return FeatureChunk(_hash_small_integers().take(integers.astype(np.intp, copy=False)), quantities, cells)
    if may_be_quantity and (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        quantities = _to_quantities(cells)
        if (quantities > np.floor(quantities)).any():
            return FeatureChunk(None, quantities, cells)
    cells = cells.cast(pa.string())
    codes = hash_categories(cells)
    if may_be_quantity and quantities is None:
        is_missing = codes == MISSING
        first_value = "0" if is_missing.all() else cells[int(is_missing.argmin())].as_py()
        if re.match(r"\s*[-+.\di]", first_value):  # A cast that fails is slow.
            with suppress(pa.ArrowInvalid):
                quantities = _to_quantities(
                    pc.ascii_trim_whitespace(pc.if_else(is_missing, None, cells) if is_missing.any() else cells)
                )
    return FeatureChunk(codes, quantities, cells)


def _to_quantities(cells: pa.Array) -> np.ndarray:
    """Return `cells` as float32, with NaN for a null or an infinity."""
    cells = cells.cast(pa.float32(), safe=False)
    values = to_numpy(cells.fill_null(np.nan) if cells.null_count else cells)
    return np.where(np.isinf(values), np.float32("nan"), values)


@cache
def _hash_small_integers() -> np.ndarray:
    return hash_categories(pa.array(np.arange(SMALL_INTEGERS)).cast(pa.string()))


@jit(_nrt=False)
def _copy_rows(offsets: np.ndarray, codes: np.ndarray, rows: np.ndarray, copied_codes: np.ndarray) -> None:
    count = uint64(0)
    for row in rows:
        for index in range(offsets[row], offsets[row + 1]):
            copied_codes[count] = codes[uint64(index)]
            count += uint64(1)


@jit(_nrt=False, nogil=False)  # It is too short to be worth handing the GIL to another thread.
def _find_slots(table: np.ndarray, codes: np.ndarray, slots: np.ndarray, capacity: int) -> int:
    """Fill `slots`, and add new `codes` to `table`. Return their count, and stop once that exceeds `capacity`."""
    added = 0
    for row in range(len(codes)):
        code = codes[row]
        slot = uint64(0 if code == MISSING else 1 + code % START_SLOTS)
        while table[slot] != code:
            if table[slot] != MISSING:
                slot += uint64(1)
                continue
            added += 1
            if added > capacity:
                return added
            table[slot] = code
        slots[row] = slot
    return added


@jit(_nrt=False)
def _look_up(table: np.ndarray, slots: np.ndarray, codes: np.ndarray) -> None:
    for row in range(len(slots)):
        codes[row] = table[slots[row]]
