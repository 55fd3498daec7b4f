"""Parses the cells of ad reports and logs: labels, counts, amounts of money, clicks and days."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtbcore.data.tables.categories import Categories
from rtbcore.data.tables.numbers import convert_numbers, describe_invalid_cell, to_numpy
from rtbcore.data.tables.schema import NULL_VALUES, Batch, Column
from rtbcore.data.tables.timestamps import DAY, parse_times
from rtbcore.utils.errors import InputError

NOT_APPLICABLE = ("", "-", "--", "–", "—")  # how reports write a cell that does not apply
INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
TIME = r"^\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|(\d\d? )?\pL{3,9}\.? (\d\d?, )?20\d\d)([ T,].*)?$"
CLICK_TIME = rf"{TIME}|\d:\d\d|^1\d{{9}}(\d{{3}})*(\.\d+)?$"  # also a time of day, or a Unix time
QUANTITY = r"^[<>]?\s*([A-Z]{0,2}\p{Sc}|[A-Z]{3} )?\s*[-+]?\d[\d.,'’ ]*([eE][-+]?\d+)?\s*(%|\p{Sc}| [A-Z]{3})?$"
DECORATION = r"[\s\p{Zs}'’]|[A-Z]{0,2}\p{Sc}|^[A-Z]{3}[\s\p{Zs}]|[\s\p{Zs}][A-Z]{3}$"  # spaces and currencies
# By mark, the numbers in which it must be the decimal mark, and those in which it may group digits, as in 1,23,456.
DECIMAL = {mark: rf"[{mark}](\d\d?|\d{{4,}})$|(^0|\d{{4}}|[^\d{mark}]\d{{3}})[{mark}]\d+$" for mark in ".,"}
GROUPED = {mark: rf"^[1-9]\d{{0,2}}([{mark}]\d{{2,3}})*[{mark}]\d{{3}}([^\d{mark}]\d+)?$" for mark in ".,"}


def normalize_label(cell: str) -> str:
    """Return `cell` in one spelling of its accents and its spaces, so that labels that look equal are equal."""
    return " ".join((cell if cell.isascii() else unicodedata.normalize("NFC", INVISIBLE.sub("", cell))).split())


def encode_labels(cells: pa.Array) -> Categories:
    """Encode the strings `cells` after `normalize_label`."""
    return Categories.encode(cells, normalize_label)


def match_cells(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return the mask of the `cells`, none of them null, in which the regular expression `pattern` occurs."""
    return to_numpy(pc.match_substring_regex(cells, pattern))


def find_missing(cells: pa.Array) -> np.ndarray:
    """Return the mask of the trimmed `cells` that hold no value."""
    return to_numpy(pc.is_in(cells, pa.array(NOT_APPLICABLE)))


def match_column(cells: pa.Array, pattern: str) -> bool:
    """Return whether most of the first distinct values of the trimmed `cells` match `pattern`."""
    is_missing = to_numpy(pc.is_in(cells, pa.array(NOT_APPLICABLE + NULL_VALUES)))
    values = cells.take(np.flatnonzero(~is_missing)[:1000]).unique()
    return bool(2 * match_cells(values, pattern).sum() > len(values))


def parse_amounts(cells: pa.Array, column: Column) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the trimmed `cells` as float64, with 0 for a missing one, and the mask of invalid cells if there are any.

    The whole column decides what 9.000 means. Without evidence, it is 9000 in an integer `column`, and otherwise 9.
    """
    encoded = cells.dictionary_encode()
    text = pc.replace_substring_regex(encoded.dictionary, DECORATION, "")
    text = pc.if_else(pc.is_in(text, pa.array(NOT_APPLICABLE)), "0", text)
    decimals = [mark for mark in ".," if match_cells(text, DECIMAL[mark]).any()]
    if not decimals and column.kind != "integer":
        decimals = ["."]
    for mark in GROUPED.keys() - decimals:
        text = pc.if_else(pc.match_substring_regex(text, GROUPED[mark]), pc.replace_substring(text, mark, ""), text)
    values, is_invalid = convert_numbers(text, column, decimals[0] if decimals else ".")
    indices = to_numpy(encoded.indices)
    return values.astype(float)[indices], None if is_invalid is None else is_invalid[indices]


def parse_clicks(batch: Batch, column: Column) -> np.ndarray:
    """Return the `column` of the log rows `batch` as 0 or 1. A time counts as a click."""
    cells = batch.columns[column.key]
    if isinstance(cells, np.ndarray):
        return cells.view(np.uint8)
    cells = pc.utf8_trim_whitespace(cells.fill_null(""))
    flags = pc.if_else(pc.match_substring_regex(cells, CLICK_TIME), "1", cells)
    clicks, is_invalid = convert_numbers(pc.if_else(pc.is_in(flags, pa.array(NOT_APPLICABLE)), "0", flags), column)
    if is_invalid is not None:
        row = int(is_invalid.argmax())
        raise InputError(f"{batch.locate(row)}: {describe_invalid_cell(cells[row].as_py(), column, '.')}")
    return clicks.view(np.uint8)


def parse_days(cells: pa.Array) -> np.ndarray | None:
    """Return the day of each of the times `cells` as a code from 0, or None if they are not times."""
    if match_column(cells, TIME):  # The date as it is written needs no decision between day first and month first.
        dates = pc.replace_substring_regex(cells, r"[ T,]+\d\d?:.*", "")
        return to_numpy(dates.dictionary_encode().indices)
    try:
        return np.unique(parse_times(cells).milliseconds // DAY, return_inverse=True)[1]
    except InputError:
        return None
