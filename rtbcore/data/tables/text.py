"""Reads delimited text with pyarrow, a block at a time.

A block is parsed with the types that the file's first rows show. One that does not fit them is normalized and parsed as
strings, which accepts irregular rows and finds the line of an error.
"""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rtbcore.data.tables.binding import Binder, Binding, Job, ParsedBlock
from rtbcore.data.tables.dialect import (
    HEAD_LINES,
    TOTAL_LABEL,
    CsvDialect,
    detect_decimal_mark,
    detect_dialect,
    split_line,
)
from rtbcore.data.tables.schema import NULL_VALUES, Column, Header, Notes
from rtbcore.data.tables.sources import count_byte
from rtbcore.utils.errors import InputError

# These match the cells of a column, joined by line ends.
INTEGERS = re.compile(r"(\d{0,18}\n)*")
PLAIN_NUMBERS = {mark: re.compile(rf"([-+\d{mark}eE]*\n)*") for mark in ".,"}
DECIMAL_COMMA = r"^(\s*-?\d+),(\d+([eE]-?\d+)?\s*)$"


def read_text(blocks: Iterator[bytes], binder: Binder) -> Iterator[Job]:
    """Yield a job for each of `blocks` of a delimited text file."""
    block = next(blocks)
    head_bytes = list(islice(io.BytesIO(block), HEAD_LINES))
    head = b"".join(head_bytes).decode().replace("\r", "").removesuffix("\n").split("\n")
    parser = binder.parsers.get((head[0], *binder.keys))
    if parser is None or parser.has_other_decimal_mark(head):
        parser = _TextParser(head, head_bytes, binder)
        if (
            parser.dialect.has_header and parser.dialect.skipped_line_count == 1
        ):  # A directory may have thousands of such files.
            binder.parsers[head[0], *binder.keys] = parser
    binding = replace(binder.bind(parser.header), decimal=parser.decimal)

    skip = parser.dialect.skipped_line_count
    block = block[sum(map(len, head_bytes[:skip])) :]
    for next_block in chain(blocks, [None]):
        if next_block is None and binder.schema.drops_total_row:
            block = _remove_total_row(block, parser.dialect.delimiter, binder.schema.notes)
        yield partial(parser.parse, block, binding, skip)
        block, skip = next_block or b"", 0


class _TextParser:
    """Parses the blocks of files that start like `head`, which is `head_bytes` decoded."""

    def __init__(self, head: list[str], head_bytes: list[bytes], binder: Binder) -> None:
        dialect = detect_dialect(head, binder.schema)
        if dialect is None:
            has_text = any(map(str.strip, head))
            cause = f"the first {HEAD_LINES} lines hold neither a header nor a row of numbers"
            raise InputError(cause if has_text or len(head) >= HEAD_LINES else "the file is empty")
        self.dialect: CsvDialect = dialect
        cells = dialect.first_cells
        rows = self._split_rows(head)
        names = cells if dialect.has_header else [str(index + 1) for index in range(len(cells))]
        self.header = Header(
            names, lambda index: [row[index] for row in rows if index < len(row)], not dialect.has_header
        )
        try:
            self._columns = binder.bind(self.header).columns
        except InputError as error:
            raise InputError(f"line {max(dialect.skipped_line_count + (not dialect.has_header), 1)}: {error}") from None
        self.decimal = detect_decimal_mark(rows, self._columns, dialect.delimiter)

        # Spreadsheets add empty columns at the right, which a row need not have.
        self._width = max(len(cells), min(map(len, rows), default=0)) if dialect.delimiter != " " else len(cells)
        self._named_width = max(
            index + 1 for index, cell in enumerate(cells) if cell or index in self._columns.values()
        )
        if self._width > len(cells) and any(cell for row in rows for cell in row[len(cells) :]):
            self._width = len(cells)
        self._min_width = 1 if binder.schema.allows_short_rows else self._named_width
        self._header_line = (
            head_bytes[dialect.skipped_line_count - 1].strip(b"\r\n")
            if dialect.has_header and dialect.skipped_line_count
            else b""
        )
        self._has_padded_quotes = dialect.is_quoted and any(f'{dialect.delimiter} "' in line for line in head)
        self._types: dict[int, pa.DataType] = {}
        for column, index in self._columns.items():
            inferred = self._infer_type(column, self.header.get_sample(index))
            self._types[index] = inferred if self._types.get(index, inferred) == inferred else pa.string()
        # Only a required number makes an empty row or a repeated header fail.
        self._detects_empty_rows = any(
            column.is_numeric and column.default is None and not column.is_lenient and index < len(cells)
            for column, index in self._columns.items()
        )

    def has_other_decimal_mark(self, head: list[str]) -> bool:
        """Return whether the file with the first lines `head`, and with this header, needs a parser of its own."""
        delimiter = self.dialect.delimiter
        if self.decimal == "." and ('"' if delimiter == "," else ",") not in "".join(head):
            return False
        return detect_decimal_mark(self._split_rows(head), self._columns, delimiter) != self.decimal

    def parse(self, block: bytes, binding: Binding, skip: int) -> ParsedBlock:
        """Return the rows of `block`, which follows `skip` lines of titles and header."""
        if self.dialect.rewrite:
            block = self.dialect.rewrite(block)
        line_count = count_byte(block, b"\n") + (not block.endswith(b"\n") and len(block) > 0)
        parsed = self._parse_typed(block, binding, line_count) or self._parse_strings(block, binding, line_count)
        batch = parsed.batch
        batch.unit = "line"
        batch.start = skip
        if self.decimal == ",":  # 2,5 must give the same category or quantity as 2.5.
            for key in (column.key for column in binding.columns if column.kind == "any"):
                if batch.columns[key].type == pa.string():
                    batch.columns[key] = pc.replace_substring_regex(batch.columns[key], DECIMAL_COMMA, r"\1.\2")
        return parsed

    def _split_rows(self, head: list[str]) -> list[list[str]]:
        lines = head[self.dialect.skipped_line_count :]
        if self.dialect.rewrite:
            lines = self.dialect.rewrite("\n".join(lines).encode()).decode().split("\n")
        return list(filter(any, (split_line(line, self.dialect.delimiter, self.dialect.is_quoted) for line in lines)))

    def _infer_type(self, column: Column, sample: list[str]) -> pa.DataType:
        text = "".join(f"{cell}\n" for cell in sample if cell not in NULL_VALUES)
        if (
            column.kind not in ("text", "list")
            and len(text) > 0
            and (column.kind == "integer" or not column.percent)
            and INTEGERS.fullmatch(text)
        ):
            return pa.int64()
        return pa.float64() if column.is_numeric and PLAIN_NUMBERS[self.decimal].fullmatch(text) else pa.string()

    def _read_csv(self, block: bytes, types: dict[int, pa.DataType], **options: Any) -> dict[int, pa.Array]:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block or b"\n"),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(self._width))), use_threads=False, block_size=len(block) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.dialect.delimiter, quote_char=self.dialect.is_quoted and b'"' in block and '"', **options
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(index): arrow_type for index, arrow_type in types.items()},
                include_columns=list(map(str, types)),
                null_values=NULL_VALUES,
                decimal_point=self.decimal,
                check_utf8=False,
            ),
        )
        chunks = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns)
        return dict(zip(types, chunks, strict=True))

    def _parse_typed(self, block: bytes, binding: Binding, line_count: int) -> ParsedBlock | None:
        """Return the rows of `block` if each of its lines is a valid row of the inferred types, and otherwise None."""
        if self._has_padded_quotes or not (self._detects_empty_rows or self._normalize(block) == block):
            return None
        types = {index: self._types.get(index, pa.string()) for index in binding.indices}
        try:
            arrays = self._read_csv(block, types)
        except pa.ArrowInvalid:
            return None
        if len(arrays[binding.indices[0]]) != line_count:
            return None
        parsed = binding.convert(arrays, line_count)
        return None if parsed.errors else parsed

    def _normalize(self, block: bytes) -> bytes:
        """Return `block` with the same lines, but with empty rows and repeated headers blank, and without padding."""
        delimiter = self.dialect.delimiter.encode()
        if delimiter == b" ":
            block = (
                re.sub(rb"[ \t]+", b" ", block)
                .replace(b"\n ", b"\n")
                .replace(b" \r", b"\r")
                .replace(b" \n", b"\n")
                .strip(b" ")
            )
        elif self._has_padded_quotes:
            block = re.sub(re.escape(delimiter) + rb' +"', delimiter + b'"', block)
        header = re.escape(b" ".join(self._header_line.split()) if delimiter == b" " else self._header_line)
        blank = rb'\n(?:(?:[ \t%b]|"")+|(?:\xef\xbb\xbf)?%b)\r?(?=\n|\Z)' % (delimiter, header or b" ")
        return re.sub(blank, b"\n", b"\n" + block)[1:]

    def _parse_strings(self, block: bytes, binding: Binding, line_count: int) -> ParsedBlock:
        """Return the valid rows of `block` and its errors. A row of another width is padded or trimmed if it can be."""
        block = self._normalize(block)
        delimiter = self.dialect.delimiter
        irregular: dict[int, str] = {}  # by row

        def collect_row(row: Any) -> str:
            irregular[row.number - 1] = row.text
            return "skip"

        types = dict.fromkeys(binding.indices, pa.string())
        arrays = self._read_csv(block, types, newlines_in_values=True, invalid_row_handler=collect_row)
        row_count = len(arrays[binding.indices[0]]) + len(irregular)
        offsets = np.array([offset for offset, line in enumerate(block.splitlines()) if line], np.int32)
        errors: list[tuple[int, str]] = []
        if len(offsets) != row_count or (self.dialect.is_quoted and block.count(b'"') % 2):
            offsets, errors = _find_row_line_numbers(block, delimiter)
            if errors:  # The rows after an unclosed quote cannot be separated, so none of them can be skipped.
                parsed = self._parse_strings(b"".join(block.splitlines(True)[: errors[0][0]]), binding, line_count)
                return parsed._replace(errors=parsed.errors + errors, bad_row_count=np.iinfo(np.int32).max)

        repaired = {}
        for row, text in irregular.items():
            cells = split_line(text, delimiter, self.dialect.is_quoted)
            if len(cells) >= self._min_width and not any(cells[self._named_width :]):
                repaired[row] = cells + [""] * self._width
            else:
                errors.append((int(offsets[row]), f"expected {self._named_width} values but found {len(cells)}"))
        if irregular:
            rows = np.append(np.delete(np.arange(row_count), list(irregular)), list(repaired)).astype(int)
            for index, array in arrays.items():
                added = pa.array([cells[index] for cells in repaired.values()], pa.string())
                arrays[index] = pa.concat_arrays([array, added]).take(rows.argsort())
            offsets = offsets[np.sort(rows)]
        parsed = binding.convert(arrays, line_count, offsets)
        return parsed._replace(errors=parsed.errors + errors, bad_row_count=parsed.bad_row_count + len(errors))


def _find_row_line_numbers(block: bytes, delimiter: str) -> tuple[np.ndarray, list[tuple[int, str]]]:
    """Return the line offset of each row of a `block` whose quoted cells may span lines, and any quoting error."""
    reader = csv.reader(io.StringIO(block.decode(), newline=None), delimiter=delimiter, strict=True)
    offsets = []
    offset = 0
    try:
        for row in reader:
            if row:
                offsets.append(offset)
            offset = reader.line_num
    except csv.Error as error:
        return np.array(offsets, np.int32), [(offset, f"a quote is misplaced or never closed ({error})")]
    return np.array(offsets, np.int32), []


def _remove_total_row(block: bytes, delimiter: str, notes: Notes) -> bytes:
    """Return `block` without its last row, if a cell of that row is a label such as "Total" that no other row has."""
    tail = block[-4096:].rstrip(b"\r\n\t ,;|")
    last_line = tail[tail.rfind(b"\n") + 1 :]
    start = block.rfind(last_line)
    if TOTAL_LABEL.search(text := last_line.decode(errors="replace")):
        for cell in split_line(text, delimiter):
            if TOTAL_LABEL.fullmatch(cell) and block.find(cell.encode(), 0, start) == -1:
                notes.warn(f"The last row is left out: it is labelled {cell!r}.")
                return block[:start]
    return block
