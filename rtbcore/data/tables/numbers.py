"""Converts Arrow columns to checked numbers, in the spellings that people and spreadsheets use."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtbcore.data.tables.schema import MAX_SHOWN_CHARACTERS, NULL_VALUES, Column

OTHER_MARK = {".": ",", ",": "."}
SPACE = r"[\s\p{Zs}]"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# By decimal mark, the numbers whose other mark must be a thousands separator: 1,234.5 and 1 234, but not 1,234.
GROUPED = {
    decimal: rf"^\d{{1,3}}(([{other}]\d{{3}})+[{decimal}]\d+|([{other}]\d{{3}}){{2,}}|"
    rf"({SPACE}\d{{3}})+([{decimal}]\d+)?)$"
    for decimal, other in OTHER_MARK.items()
}
AMBIGUOUS = {decimal: rf"^[+-]?[1-9]\d{{0,2}}[{other}]\d{{3}}$" for decimal, other in OTHER_MARK.items()}


def to_numpy(array: pa.Array) -> np.ndarray:
    """Return a view of a numeric `array` with no nulls, or a copy of a Boolean one. Arrow's method imports pandas."""
    if array.type == pa.bool_():
        return np.from_dlpack(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def convert_numbers(cells: pa.Array, column: Column, decimal: str = ".") -> tuple[np.ndarray, np.ndarray | None]:
    """Return `cells` as the values of `column`, in a compact type, and the mask of the invalid ones if there are any.

    Args:
        decimal: The table's decimal mark. The other mark is accepted too, where it cannot be a thousands separator.
    """
    is_exact = cells.type != pa.float32() or column.percent  # Through text, a price of 0.07 is not 0.070000000298.
    if not (is_exact and (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))):
        cells = _parse_text(cells.cast(pa.string()), column, decimal)
    values = to_numpy(cells) if not cells.null_count else _fill_nulls(cells, column)

    is_invalid = None
    has_fractions = column.kind == "integer" and values.dtype.kind == "f"
    if has_fractions or not (len(values) == 0 or column.low <= values.min() and values.max() <= column.high):
        is_invalid = ~((values >= column.low) & (values <= column.high))
        if has_fractions:
            is_invalid |= values != np.rint(values)
        if is_invalid.any():
            values = np.where(is_invalid, np.nan if column.is_lenient else column.low, values)
    has_errors = is_invalid is not None and not column.is_lenient and is_invalid.any()
    return _downcast(values, column), is_invalid if has_errors else None


def describe_invalid_cell(cell: str | None, column: Column, decimal: str) -> str:
    """Return why `column` cannot hold `cell` in a table with the mark `decimal`."""
    cell = (cell or "").strip()
    if not cell:
        return f"the {column.name} is missing"
    found = f"the {column.name} is {cell[:MAX_SHOWN_CHARACTERS]!r}"
    if re.match(AMBIGUOUS[decimal], cell):
        return f"{found}, but this file's decimal mark is {decimal!r}; use one mark and no thousands separator"
    return f"{found}, but must be {column.rule}"


def _fill_nulls(cells: pa.Array, column: Column) -> np.ndarray:
    """Return `cells` with the column's default, or else NaN, in place of each null."""
    values = np.frombuffer(cells.buffers()[1], cells.type.to_pandas_dtype())[cells.offset :][: len(cells)]
    default = np.float64(np.nan if column.default is None else column.default)
    return np.where(to_numpy(cells.is_valid()), values, default)


def _parse_text(text: pa.Array, column: Column, decimal: str) -> pa.Array:
    """Return `text` as float64, with a null for each of `NULL_VALUES` and NaN for a cell that is not a number."""
    if decimal == ".":
        try:
            text[:1].cast(pa.float64())  # A cast that fails is slow, so one cell is tried first.
            numbers = text.cast(pa.float64())
            if not pc.any(pc.is_nan(numbers)).as_py():
                return numbers
        except pa.ArrowInvalid:
            pass
    encoded = text.dictionary_encode()
    text = pc.utf8_trim_whitespace(encoded.dictionary)
    is_null = pc.is_in(text, pa.array(NULL_VALUES))
    if column.is_lenient:
        text = pc.utf8_trim(text, " $€£¥")
    if column.percent is None:
        ungrouped = pc.replace_substring_regex(text, f"[{OTHER_MARK[decimal]}]|{SPACE}", "")
        text = pc.if_else(pc.match_substring_regex(text, GROUPED[decimal]), ungrouped, text)
    is_ambiguous = pc.match_substring_regex(text, AMBIGUOUS[decimal])
    factor = pc.if_else(pc.ends_with(text, "%"), float(column.percent or np.nan), 1.0)
    text = pc.replace_substring_regex(text, f"{SPACE}*%$", "e-2")  # Dividing by 100 would round twice.
    text = pc.replace_substring(text, ",", ".")
    for word, value in column.words:
        text = pc.if_else(pc.equal(pc.ascii_lower(text), word), str(value), text)
    is_number = pc.and_not(pc.match_substring_regex(text, NUMBER), is_ambiguous)
    numbers = pc.multiply(pc.if_else(is_number, text, "nan").cast(pa.float64()), factor)
    return pc.if_else(is_null, None, numbers).take(encoded.indices)


def _downcast(values: np.ndarray, column: Column) -> np.ndarray:
    """Return probabilities as float32, integers in a type that holds the column's range, and the rest exactly."""
    if column.kind == "integer":
        return values.astype(np.int8 if column.high < 2**7 else np.int64)
    if column.percent:
        return values.astype(np.float32)
    if len(values) and values.min() >= 0 and values.max() < 2**16:
        whole = values.astype(np.uint16)
        if values.dtype.kind != "f" or np.array_equal(whole, values):
            return whole
    return values.astype(np.float64, copy=False)
