"""Detects from the first lines of a text file where its table starts, and how its rows divide into cells."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rtbcore.data.tables.schema import NULL_VALUES, Column, Schema

HEAD_LINES = 100  # the header or the first row must be among this many lines
SAMPLE_LINES = 12  # the last lines of the head, which are the least likely to be titles
DELIMITERS = ("\t", ";", ",", "|", " ")  # the earlier wins a tie; " " stands for any run of blanks
VALUE = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?%?|true|false|yes|no", re.IGNORECASE)
TOTAL_LABEL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totale|totaal|итого|合计|总计|合計):?", re.IGNORECASE)
# A number whose mark cannot be a thousands separator: it starts with 0, or has other than three decimals.
UNAMBIGUOUS_DECIMAL = re.compile(r"-?(0[.,]\d+|\d+[.,](\d{1,2}|\d{4,}))")


@dataclass(frozen=True)
class CsvDialect:
    """The layout of the table in a text file."""

    delimiter: str
    skipped_line_count: int  # the lines above the first row: titles and the header
    first_cells: Sequence[str]  # of the header, or else of the first row
    has_header: bool
    is_quoted: bool = True  # whether " encloses a cell, as opposed to being an ordinary character
    rewrite: Callable[[bytes], bytes] | None = None  # converts a block of text to this dialect


def detect_dialect(head: list[str], schema: Schema) -> CsvDialect | None:
    """Return the dialect of a file with the first lines `head`, or None if they hold no table.

    A header is recognized by the columns of `schema` that it names, or else by its position above the first row.
    """
    return schema.adjust_dialect(
        _detect_delimiter_from_header(head, schema) or _detect_delimiter_from_values(head, schema), head
    )


def detect_decimal_mark(rows: Sequence[Sequence[str]], columns: Mapping[Column, int], delimiter: str) -> str:
    """Return the first mark in the `columns` of `rows` that can only be a decimal mark, or else a point."""
    # Probabilities have no thousands, so they decide first. Outside numbers, "1,2" may be a list.
    for column in sorted(columns, key=lambda column: (column.percent is None, not column.is_numeric)):
        if column.is_numeric or (column.kind == "any" and delimiter == ";"):
            for cell in (row[columns[column]] for row in rows if columns[column] < len(row)):
                mark = re.search("[.,]", cell)
                if mark and (column.percent or UNAMBIGUOUS_DECIMAL.fullmatch(cell)):
                    return mark.group()
    return "."


def split_line(line: str, delimiter: str, is_quoted: bool = True) -> list[str]:
    """Return the trimmed cells of `line`. It may be a title, and so is never rejected."""
    line = line.removeprefix("# ")  # as numpy.savetxt writes a header
    if delimiter == " ":
        line = " ".join(line.split())
    cells = line.split(delimiter)
    if is_quoted and '"' in line:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    return [cell.strip() for cell in cells]


def count_values(cells: Iterable[str]) -> int:
    """Count the `cells` that are numbers or Booleans."""
    return sum(VALUE.fullmatch(cell) is not None for cell in cells)


def _count_named_columns(cells: Sequence[str], schema: Schema) -> int:
    names = ["" if VALUE.fullmatch(cell) else cell for cell in cells]  # A caller's position is not a name.
    return len({index for column in schema.columns for index in schema.find_candidates(names, column)[:1]})


def _detect_delimiter_from_header(head: list[str], schema: Schema) -> CsvDialect | None:
    """Return the dialect of the line that names the most columns, and at least two, above the first row."""
    best, best_score = None, (1, True)
    for index, line in enumerate(head):
        if best and _is_row(split_line(line, best.delimiter), len(best.first_cells)):
            break
        for delimiter in (delimiter for delimiter in DELIMITERS if delimiter in line):
            cells = split_line(line, delimiter)
            if sum(map(schema.is_known_name, cells)) < 2:
                continue
            score = (_count_named_columns(cells, schema), delimiter != " ")
            if score > best_score:
                next_line = next(filter(str.strip, head[index + 1 :]), line)
                # Any title has words between blanks, so there the next line must be as wide.
                if delimiter != " " or score[0] > 2 or len(split_line(next_line, " ")) == len(cells):
                    best, best_score = CsvDialect(delimiter, index + 1, cells, has_header=True), score
    return best


def _detect_delimiter_from_values(head: list[str], schema: Schema) -> CsvDialect | None:
    """Return the dialect whose delimiter yields the most values, with any header directly above their first row."""
    sample = [line for line in head if line.strip(" \t;,|")][-SAMPLE_LINES:]
    if not sample:
        return None

    def score(delimiter: str) -> tuple[bool, int, bool]:
        rows = [split_line(line, delimiter) for line in sample]
        is_tab_separated = delimiter == "\t" and all(len(row) > 2 for row in rows[len(rows) // 2 :])
        return is_tab_separated, sum(map(count_values, rows)), delimiter in sample[-1]

    delimiter = max(DELIMITERS, key=score)
    width = Counter(len(split_line(line, delimiter)) for line in reversed(sample)).most_common(1)[0][0]
    lines = [split_line(line, delimiter) for line in head]
    first = next((index for index, cells in enumerate(lines) if _is_row(cells, width)), None)
    if first is not None and _is_numbered_header(lines[first]):
        return CsvDialect(delimiter, first + 1, lines[first], has_header=True)

    # A spreadsheet pads a title with empty cells, and a title of words may be as wide as a row by coincidence.
    candidates = [
        (named, -index)
        for index, cells in enumerate(lines[:first])
        if len(cells) == width and any(cells[width > 1 :]) and not count_values(cells)
        if (named := _count_named_columns(cells, schema)) or index + 1 == first or delimiter != " "
    ]
    if candidates:
        index = -max(candidates)[1]
        return CsvDialect(delimiter, index + 1, lines[index], has_header=True)
    if first is None:
        return None
    cells = (
        lines[first] if len(lines[first]) == width else next(cells for cells in lines[first:] if len(cells) == width)
    )
    return CsvDialect(delimiter, first, cells, has_header=False)


def _is_row(cells: Sequence[str], width: int) -> bool:
    """Return whether `cells` are data. A malformed first row counts too, so that it is not skipped as a title."""
    filled = [cell for cell in cells if cell]
    value_count = count_values(filled)
    if not value_count:
        return False
    has_fraction = any(re.fullmatch(r"0[.,]\d+", cell) for cell in filled)
    is_mostly_values = 2 * (value_count + sum(cell in NULL_VALUES for cell in filled)) + has_fraction > len(filled)
    is_full_row = len(cells) == width and (len(filled) > max(width / 2, 3) or has_fraction or len(filled) == width == 2)
    return is_mostly_values or is_full_row or filled[0] in ("0", "1")


def _is_numbered_header(cells: Sequence[str]) -> bool:
    """Return whether `cells` count from 0, as pandas names columns by default, or from 1."""
    filled = [cell for cell in cells if cell]
    return len(filled) > 2 and any(filled == [str(first + step) for step in range(len(filled))] for first in (0, 1))
