"""The hash that turns a cell's text into its code, so that equal text has the same code in every file.

Stored logs depend on its exact values. Bytes are indexed by `uint64`, which spares Numba's test for a negative index.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numba import int64, uint64

from rtbcore.data.tables.schema import NULL_VALUES
from rtbcore.utils.jit import jit, jit_inner

if TYPE_CHECKING:
    import pyarrow as pa

MISSING = 0  # the code of each of NULL_VALUES
FNV_OFFSET = np.uint64(0xCBF29CE484222325)
FNV_PRIME = np.uint64(0x100000001B3)
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / φ; a product with it carries every bit into the high half
SPACE, POINT, ZERO, NINE = b" .09"
IS_TAG_SEPARATOR = np.isin(np.arange(256), list(b",;| \t\r\n[]{}'\""))  # as in a,b or a|b or "a b" or ['a', 'b']
# Most cells are short and repeat, so their codes are cached by their bytes, which fit into one 64-bit word.
WORD_BYTES = 8
CACHE_BITS = 11


def feature_code(value: str | int) -> int:
    """Return the code of a category or a tag, as a file spells it. It is the same for every feature, and 0 if missing.

    Example:
        >>> is_wide = requests.features["slotwidth"] == feature_code(728)
    """
    return _hash_string(str(value))


def hash_categories(cells: pa.Array) -> np.ndarray:
    """Return the uint32 code of each of the strings `cells`."""
    return _hash_cells(*_get_buffers(cells), get_null_codes())


def hash_tags(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the codes of the tags between the separators of each of the strings `cells`."""
    return _hash_tags(*_get_buffers(cells), get_null_codes())


def hash_ids(cells: pa.Array) -> np.ndarray:
    """Return a uint64 hash of each of the strings `cells`, or 0 for a null. 32 bits would collide in a long log."""
    return _hash_ids(*_get_buffers(cells), get_null_codes())


@lru_cache(2**16)  # A live host meets the same domains and slots repeatedly.
def _hash_string(text: str, null_codes: tuple[int, ...] | None = None) -> int:
    data = np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
    offsets = np.frombuffer(np.array([0, len(data)], np.int32).tobytes(), np.int32)
    return int(_hash_cells(data, offsets, get_null_codes() if null_codes is None else np.zeros(0, np.uint32))[0])


@cache
def get_null_codes() -> np.ndarray:
    """Return the hashes of `NULL_VALUES`, each of which is replaced by the code `MISSING`."""
    return np.array([_hash_string(text, null_codes=()) for text in NULL_VALUES], np.uint32)


def _get_buffers(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return read-only views of the bytes and the offsets of `cells`. A null is empty."""
    if cells.null_count:
        cells = cells.fill_null("")
    _, offset_buffer, text_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[cells.offset : cells.offset + len(cells) + 1]
    text = np.frombuffer(text_buffer or b"", np.uint8)
    text.flags.writeable = offsets.flags.writeable = False  # Numba would compile again for writable arrays.
    return text, offsets


@jit_inner(_nrt=False, forceinline=True)
def _hash_bytes(text: np.ndarray, start: int, stop: int) -> np.uint64:
    """Return the mixed 64-bit FNV-1a of a cell without its surrounding blanks. 07 and 7.0 are hashed as 7."""
    while start < stop and text[uint64(start)] <= SPACE:
        start += 1
    while start < stop and text[uint64(stop - 1)] <= SPACE:
        stop -= 1
    digits_end = start
    while digits_end < stop and ZERO <= text[uint64(digits_end)] <= NINE:
        digits_end += 1
    index = digits_end
    while index < stop and text[uint64(index)] == (POINT if index == digits_end else ZERO):
        index += 1
    if index == stop:
        stop = digits_end
        while start < stop - 1 and text[uint64(start)] == ZERO:
            start += 1
    state = FNV_OFFSET
    for index in range(start, stop):
        state = (state ^ uint64(text[uint64(index)])) * FNV_PRIME
    return (state ^ (state >> uint64(32))) * GOLDEN_RATIO


@jit_inner(_nrt=False, forceinline=True)
def _to_code(state: np.uint64, null_codes: np.ndarray) -> np.uint32:
    code = max(np.uint32(state >> uint64(32)), np.uint32(MISSING + 1))
    for null_code in null_codes:
        code = np.uint32(MISSING) if code == null_code else code
    return code


@jit_inner(_nrt=False, forceinline=True)
def _hash_cell(text: np.ndarray, start: int, stop: int, null_codes: np.ndarray, cache: np.ndarray) -> np.uint32:
    """Return a cell's code. A row of `cache` holds a short cell's bytes with a 1 bit above them, and then its code."""
    if stop - start >= WORD_BYTES or start + WORD_BYTES > len(text):
        return _to_code(_hash_bytes(text, start, stop), null_codes)
    word = uint64(0)
    for index in range(WORD_BYTES):  # This compiles to a single load.
        word |= uint64(text[uint64(start) + uint64(index)]) << uint64(8 * index)
    end_bit = uint64(1) << uint64(8 * (stop - start))
    key = word & (end_bit - uint64(1)) | end_bit
    slot = (key * GOLDEN_RATIO) >> uint64(64 - CACHE_BITS)
    if cache[slot, 0] != key:
        cache[slot, 0] = key
        cache[slot, 1] = _to_code(_hash_bytes(text, start, stop), null_codes)
    return np.uint32(cache[slot, 1])


@jit()
def _hash_cells(text: np.ndarray, offsets: np.ndarray, null_codes: np.ndarray) -> np.ndarray:
    cache = np.zeros((2**CACHE_BITS, 2), np.uint64)
    codes = np.empty(len(offsets) - 1, np.uint32)
    for row in range(len(codes)):
        codes[row] = _hash_cell(text, int64(offsets[row]), int64(offsets[row + 1]), null_codes, cache)
    return codes


@jit()
def _hash_ids(text: np.ndarray, offsets: np.ndarray, null_codes: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        state = _hash_bytes(text, int64(offsets[row]), int64(offsets[row + 1]))
        hashes[row] = state if _to_code(state, null_codes) else uint64(0)
    return hashes


@jit()
def _hash_tags(text: np.ndarray, offsets: np.ndarray, null_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    cache = np.zeros((2**CACHE_BITS, 2), np.uint64)
    tag_offsets = np.zeros(len(offsets), np.int64)
    codes = np.empty((offsets[-1] - offsets[0] + len(offsets)) // 2, np.uint32)
    count = 0
    for row in range(len(offsets) - 1):
        start = int64(offsets[row])
        cell_stop = int64(offsets[row + 1])
        while start < cell_stop:
            stop = start
            while stop < cell_stop and not IS_TAG_SEPARATOR[text[uint64(stop)]]:
                stop += 1
            code = _hash_cell(text, start, stop, null_codes, cache)
            if code != MISSING:
                codes[count] = code
                count += 1
            start = stop + 1
        tag_offsets[row + 1] = count
    return tag_offsets, codes[:count]
