"""Binds the header of a source to a schema, and converts the source's Arrow columns to a batch of checked values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rtbcore.data.tables.numbers import convert_numbers, describe_invalid_cell
from rtbcore.data.tables.schema import Batch, Column, Header, Schema
from rtbcore.utils.errors import InputError


class ParsedBlock(NamedTuple):
    """The result of a job. Its offsets count from `batch.start`, which is relative to the end of the last block."""

    batch: Batch  # without the malformed rows
    length: int  # the lines or rows that it spans
    errors: list[tuple[int, str]]  # the offset and the cause of at least the first malformed row
    bad_row_count: int


Job = Callable[[], ParsedBlock]


@dataclass(frozen=True)
class Binding:
    """The columns to read from one source."""

    columns: Mapping[Column, int]  # with their indices in the header
    constants: Mapping[int, str]  # by index, the partition keys that extend the header
    decimal: str = "."

    @property
    def indices(self) -> list[int]:
        """The indices to read from the source itself: at least one, so that its rows can be counted."""
        return sorted(set(self.columns.values()) - self.constants.keys()) or [0]

    def convert(self, arrays: Mapping[int, pa.Array], length: int, offsets: np.ndarray | None = None) -> ParsedBlock:
        """Check the `arrays` at `indices`, whose rows are at `offsets` in a block of `length` lines or rows."""
        row_count = length if offsets is None else len(offsets)
        batch = Batch({}, row_count, offsets=offsets)
        errors = []
        is_bad = np.zeros(row_count, bool)
        for column, index in self.columns.items():
            cells = pa.repeat(self.constants[index], row_count) if index in self.constants else arrays[index]
            try:
                if not column.is_numeric:
                    batch.columns[column.key] = cells.cast(pa.string()) if column.kind == "text" else cells
                    continue
                if column.is_lenient and pa.types.is_nested(cells.type):
                    cells = pa.repeat(np.nan, row_count)
                batch.columns[column.key], is_invalid = convert_numbers(cells, column, self.decimal)
            except pa.ArrowException:
                raise InputError(f"the {column.name} column holds {cells.type}, which cannot be read") from None
            if is_invalid is not None:
                is_bad |= is_invalid
                row = int(is_invalid.argmax())
                cause = describe_invalid_cell(cells[row : row + 1].cast(pa.string())[0].as_py(), column, self.decimal)
                errors.append((row if offsets is None else int(offsets[row]), cause))
        if errors:
            batch = batch.take(np.flatnonzero(~is_bad))
        return ParsedBlock(batch, length, sorted(errors, key=lambda error: error[0])[:1], row_count - batch.row_count)


class Binder:
    """Matches the headers of a table's sources to `schema`. Each distinct header is matched once.

    Attributes:
        keys: The partition keys of the source that is being read.
    """

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.keys: dict[str, str] = {}
        self.parsers: dict[tuple[str, ...], Any] = {}  # a format's own cache for the sources of this table
        self._bindings: dict[tuple[str, ...], Binding] = {}

    def bind(self, header: Header) -> Binding:
        """Return the columns to read from a source with `header`. Some writers store a partition key in both places."""
        own_names = {name.lower() for name in header.names}
        keys = {
            name: value for name, value in self.keys.items() if not (header.is_positional or name.lower() in own_names)
        }
        names = (*header.names, *keys)
        constants = dict(enumerate(keys.values(), len(header.names)))

        def get_sample(index: int) -> list[str]:
            return [constants[index]] if index in constants else header.get_sample(index)

        if names not in self._bindings:
            self._bindings[names] = Binding(
                self.schema.select_columns(Header(names, get_sample, header.is_positional)), {}
            )
        return replace(self._bindings[names], constants=constants)
