"""The columns that a kind of table has, and how they are matched to a header."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from rtbcore.utils.errors import InputError

if TYPE_CHECKING:
    from rtbcore.data.tables.dialect import CsvDialect

LOGGER = logging.getLogger("rtbcore.data")
NULL_VALUES = ("", "null", "NULL", "NA", "N/A", "NaN", "nan", "None", r"\N")  # of SQL, R, pandas and Hive
MAX_NUMBER = 10**15  # text is parsed to float64, which holds every integer up to here
MAX_LISTED_NAMES = 30
MAX_SHOWN_CHARACTERS = 40  # of a name or a cell in a message


class Column(NamedTuple):
    """A column to read: its header names, and the values that its cells may hold.

    A "number" or an "integer" becomes a NumPy array of checked values, and "text" an Arrow array of strings. A "list"
    is strings or the source's own lists, and "any" is an Arrow array of whichever type the source has.
    """

    name: str
    kind: Literal["number", "integer", "text", "list", "any"]
    patterns: tuple[str, ...] = ()  # for `normalize_name` of a header name; each counts only if no earlier one matches
    rule: str = ""  # it completes the message "... but must be"
    low: float = 0
    high: float = MAX_NUMBER
    default: float | None = None  # the value of a null, if nulls are allowed
    is_lenient: bool = False  # whether an invalid cell is NaN, as opposed to an error
    percent: float | None = None  # the value of "100%" in a probability, which has no thousands separators
    words: tuple[tuple[str, float], ...] = ()  # the words that stand for numbers, in lower case

    @property
    def key(self) -> str:
        """The name in a batch and in `columns=`. One from a header, as in "feature:Site", keeps its case."""
        return self.name if ":" in self.name else self.name.lower()

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "integer")


BOOLEAN_WORDS = (("true", 1), ("false", 0), ("yes", 1), ("no", 0))
FLAG = Column("flag", "integer", rule="0 or 1", high=1, percent=1, words=BOOLEAN_WORDS)  # a template for `_replace`


class Header(NamedTuple):
    """The column names of a table."""

    names: Sequence[str]  # "1", "2" and so on if the table has none
    get_sample: Callable[[int], list[str]]  # returns the first cells of the column at an index
    is_positional: bool = False


@dataclass(slots=True)
class Batch:
    """Consecutive rows of one source."""

    columns: dict[str, Any]  # by key; each has `len` and `take`
    row_count: int
    source: object = None
    unit: str = "row"  # or "line": what positions count
    start: int = 0  # the position of the first row, from 1
    offsets: np.ndarray | None = None  # of each row's position from `start`; None if they are consecutive

    def take(self, rows: np.ndarray) -> Batch:
        """Return the rows at the indices `rows`."""
        columns = {key: cells.take(rows) for key, cells in self.columns.items()}
        offsets = rows.astype(np.int32) if self.offsets is None else self.offsets[rows]
        return Batch(columns, len(rows), self.source, self.unit, self.start, offsets)

    def locate(self, row: int) -> str:
        """Return the position of `row` for a message, such as "line 4"."""
        return f"{self.unit} {self.start + int(row if self.offsets is None else self.offsets[row]):,}"


class Notes:
    """Passes each remark to `note` once, however many files cause it."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note = note
        self._reported: set[str] = set()

    def warn(self, text: str) -> None:
        """Report `text`."""
        if text not in self._reported:
            self._reported.add(text)
            self.note(text)

    def inform(self, text: str) -> None:
        """Report the routine `text`, which the default `note` logs at the level INFO."""
        if self.note == LOGGER.warning:
            LOGGER.info(text)
        else:
            self.warn(text)


class BadRowsError(InputError):
    """The rows at the indices `rows` of some columns are invalid. The message describes the first."""

    def __init__(self, rows: np.ndarray, cause: str) -> None:
        super().__init__(cause)
        self.rows = rows


def validate_rows(is_invalid: np.ndarray, cause: str) -> None:
    """Raise `BadRowsError` with `cause` if any of `is_invalid` is true."""
    if is_invalid.any():
        raise BadRowsError(np.flatnonzero(is_invalid), cause)


class Schema:
    """A kind of table. A subclass lists its `columns` and defines `select_columns`.

    Args:
        given: The caller's header names by key. The name "" leaves a column out.
        max_bad_rows: The number of malformed rows that may be skipped.
    """

    columns: Sequence[Column] = ()  # by which a header is recognized
    allows_short_rows = False  # whether a line of text may omit its last cells
    drops_total_row = True  # whether a last line of text that is labelled "Total" is left out

    def __init__(self, given: Mapping[str, str], notes: Notes, max_bad_rows: int = 0) -> None:
        self.given = given
        self.notes = notes
        self.max_bad_rows = max_bad_rows
        self.bad_row_count = 0
        self.first_bad_row = ""

    def select_columns(self, header: Header) -> dict[Column, int]:
        """Return the index in `header` of each column to read, or raise `InputError`."""
        raise NotImplementedError

    def adjust_dialect(self, dialect: CsvDialect | None, head: list[str]) -> CsvDialect | None:
        """Return the dialect of a text file with the first lines `head`, given the one that was detected."""
        return dialect

    def extend_keys(self, keys: dict[str, str]) -> dict[str, str]:
        """Return the constant columns of a file that has the partition `keys`."""
        return keys

    def transform(self, batch: Batch) -> Batch:
        """Convert the columns of `batch` further. It runs on several threads at once."""
        return batch

    def skip_bad_rows(self, count: int, message: str) -> None:
        """Count malformed rows, and raise `InputError` with the `message` of the first if there are too many."""
        self.bad_row_count += count
        self.first_bad_row = self.first_bad_row or message
        if self.bad_row_count > self.max_bad_rows:
            limit = f" (over `max_bad_rows={self.max_bad_rows}` rows are malformed)" if self.max_bad_rows else ""
            raise InputError(message + limit)

    def is_known_name(self, name: str) -> bool:
        """Return whether `name` could match any column. It is a fast test for the cells of lines that are no header."""
        return self._name_pattern.fullmatch(normalize_name(name)) is not None

    @cached_property
    def _name_pattern(self) -> re.Pattern[str]:
        given = [re.escape(normalize_name(name)) for name in self.given.values() if name]
        return re.compile("|".join([*given, *(pattern for column in self.columns for pattern in column.patterns)]))

    def find_candidates(self, names: Sequence[str], column: Column) -> list[int]:
        """Return the indices in `names` that may hold `column`: by the caller's name, or else by its patterns."""
        if column.key in self.given:
            return find_column_indices(names, self.given[column.key])
        taken = {index for name in self.given.values() for index in find_column_indices(names, name)}
        for pattern in column.patterns:
            indices = [index for index, name in enumerate(names) if re.fullmatch(pattern, normalize_name(name))]
            if indices := [index for index in indices if index not in taken]:
                return indices
        return []

    def match_columns(
        self, names: Sequence[str], columns: Iterable[Column], required: Sequence[Column] = ()
    ) -> dict[Column, int]:
        """Return the index in `names` of each of `columns` that is there. Those that the caller names must be."""
        indices = {}
        for column in columns:
            candidates = self.find_candidates(names, column)
            if len(candidates) > 1:
                first, second = (names[index] for index in candidates[:2])
                raise InputError(
                    f"{first!r} and {second!r} could both be the {column.key} column; {self.get_error_hint(column)}"
                )
            if candidates:
                indices[column] = candidates[0]
            elif name := self.given.get(column.key):
                hint = ". Positions are for files with no header" if name.isdecimal() and "1" not in names else ""
                raise InputError(
                    f"the header has no column {name!r} for the {column.name}; it has {format_names(names)}{hint}"
                )
            elif column in required:
                hint = self.get_error_hint(column)
                raise InputError(f"the header has no {column.name} column (it has {format_names(names)}); {hint}")
        return indices

    def get_error_hint(self, column: Column) -> str:
        """Return what to do about a `column` that is missing or ambiguous."""
        return f'name one with `columns={{"{column.key}": NAME}}`'


def parse_given_names(given: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    """Return the caller's `columns=` as trimmed strings, or raise `InputError` for a key outside `keys`."""
    names = {key.strip().lower(): str(name).strip() for key, name in given.items()}
    if unknown := names.keys() - set(keys):
        raise InputError(f"`columns=` has the key {min(unknown)!r}, but the keys are {', '.join(keys)}")
    return names


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return a header `name` without its case, punctuation and unit: "Market price (fen)" is "marketprice".

    A per cent sign stays, so that "pCTR (%)" is not taken for a probability.
    """
    return re.sub(r"\([^(%]*\)|[^\w%]|_", "", name.lower())


def to_snake_case(name: str) -> str:
    """Convert a `name` such as "bidPrice" or "Bid price" to "bid_price"."""
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def find_column_indices(names: Sequence[str], column_name: str) -> list[int]:
    """Return the indices of `column_name` in `names`: exact matches, or else matches after `normalize_name`."""
    exact = [index for index, name in enumerate(names) if name and name == column_name]
    if exact or not (normalized := normalize_name(column_name)):
        return exact
    return [index for index, name in enumerate(names) if normalize_name(name) == normalized]


def format_names(names: Iterable[str]) -> str:
    """Join `names` for a message. They are sorted, with numbers by value, so that a file's order has no effect."""
    ordered = sorted(filter(None, names), key=lambda name: (len(name) if name.isdecimal() else np.inf, name.lower()))
    text = ", ".join(name[:MAX_SHOWN_CHARACTERS] for name in ordered[:MAX_LISTED_NAMES])
    return f"{text} and {len(ordered) - MAX_LISTED_NAMES:,} more" if len(ordered) > MAX_LISTED_NAMES else text


def describe_columns(names: Sequence[str], roles: Mapping[Column, int], **groups: Sequence[str]) -> str:
    """Return a note of which of `names` has which of `roles`, followed by each of the `groups` of other names."""
    assignments = ", ".join(f"{column.key}={names[index]}" for column, index in roles.items())
    lists = [f" {label.capitalize()}: {format_names(group)}." for label, group in groups.items() if any(group)]
    return f"Columns: {assignments}.{''.join(lists)}"
