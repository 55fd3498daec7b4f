"""Reads the columns of a schema from files of any format, or from a DataFrame, as batches of checked values.

A format is a function that binds its header to the schema and yields a job for each block of rows. Jobs run on threads.
"""

import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa

from rtbcore.data.tables import sources
from rtbcore.data.tables.binding import Binder, Binding, Job, ParsedBlock
from rtbcore.data.tables.listing import (
    JSON_LINES_EXTENSIONS,
    PARQUET_EXTENSIONS,
    TableFiles,
    get_root,
    parse_partition_keys,
)
from rtbcore.data.tables.schema import Batch, Header, Schema
from rtbcore.data.tables.sources import PARQUET_MAGIC, Source, prefix_errors
from rtbcore.data.tables.text import read_text
from rtbcore.utils.cores import count_cpu_cores
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

MAX_THREADS = 8  # each holds blocks in memory
BATCH_ROWS = 2**17
SAMPLE_ROWS = 100
MAX_DICTIONARY_BYTES = 3  # per row: a Parquet column that takes fewer has few distinct values
# Two lines that start like this are JSON whatever the file's name. One alone may be a title above a table.
JSON_LINE = re.compile(rb'\s*\{\s*".*\}\s*(\n\s*\{|\Z)')

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_table(data: TableFiles | Any, schema: Schema, progress: Progress = ignore_progress) -> Iterator[Batch]:
    """Yield the rows of the files or the DataFrame `data` in order, in batches that are not empty.

    Args:
        progress: Is told how many bytes of an uncompressed text file have been read.
    """
    binder = Binder(schema)

    def iterate_jobs() -> Iterator[tuple[object, Job]]:
        if not isinstance(data, TableFiles):
            yield from (("the DataFrame", job) for job in read_frame(data, binder))
            return
        root = get_root(data.path)
        for source in data.files:
            with prefix_errors(source):
                binder.keys = schema.extend_keys(parse_partition_keys(source, root))
                for job in _read_source(source, binder, progress):
                    yield source, job

    def run_job(source_and_job: tuple[object, Job]) -> tuple[object, ParsedBlock]:
        source, job = source_and_job
        with prefix_errors(source):
            block = job()
            return source, block._replace(batch=schema.transform(block.batch))

    last_source = None
    for source, block in map_concurrently(run_job, iterate_jobs()):
        if source is not last_source:
            last_source, position = source, 1
        batch = block.batch
        batch.source = source
        batch.start += position
        if block.errors:
            offset, cause = min(block.errors)
            schema.skip_bad_rows(block.bad_row_count, f"{source}: {batch.unit} {batch.start + offset:,}: {cause}")
        position = batch.start + block.length
        if batch.row_count:
            yield batch
    pa.default_memory_pool().release_unused()  # NumPy, which allocates from here on, cannot reuse it.


def map_concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, while threads work on the next few."""
    items = iter(items)
    first_two = list(islice(items, 2))
    if len(first_two) < 2:
        yield from map(function, first_two)
        return
    thread_count = min(count_cpu_cores(), MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        futures = deque(pool.submit(function, item) for item in first_two)
        first_two.clear()  # Later items reuse their memory, which is faster than fresh memory.
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def read_parquet(source: Source, binder: Binder) -> Iterator[Job]:
    """Yield a job for each batch of the Parquet file `source`. Only the selected columns are read."""
    from pyarrow.parquet import ParquetFile

    with _convert_arrow_errors("the file is not readable Parquet"), sources.open_raw(source) as stream:
        if stream.read(len(PARQUET_MAGIC)) != PARQUET_MAGIC:  # pandas writes x.parquet.gz as plain Parquet.
            with sources.open_decompressed(source) as decompressed:
                stream = pa.BufferReader(decompressed.read())  # Parquet is read from its end, which a stream cannot do.
        file = ParquetFile(stream, page_checksum_verification=True)
        metadata, names = file.metadata, file.schema_arrow.names
        binding = binder.bind(_make_header(names, lambda: next(file.iter_batches(SAMPLE_ROWS), None)))
        selected = list(dict.fromkeys(names[index] for index in binding.indices))
        chunks = [
            metadata.row_group(0).column(index) for index in range(metadata.num_columns * bool(metadata.num_rows))
        ]
        small = [
            one.path_in_schema for one in chunks if one.total_uncompressed_size < MAX_DICTIONARY_BYTES * one.num_values
        ]
        file = ParquetFile(
            stream,
            metadata=metadata,
            read_dictionary=set(small) & set(selected),
            page_checksum_verification=True,
            pre_buffer=False,
        )
        row_count = 0
        for record in file.iter_batches(BATCH_ROWS, columns=selected):
            record.validate(full=True)  # pyarrow checks no dictionary's indices.
            row_count += len(record)
            yield partial(binding.convert, {index: record[names[index]] for index in binding.indices}, len(record))
        if row_count != metadata.num_rows:  # pyarrow stops silently where the pages end early.
            raise InputError(f"the file is damaged: it holds {row_count:,} rows, but says {metadata.num_rows:,}")


def read_frame(frame: Any, binder: Binder) -> Iterator[Job]:
    """Yield a job for each batch of the DataFrame `frame`."""

    def convert_column(index: int, row_count: int | None = None) -> pa.Array:
        series = frame.iloc[:row_count, index]
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # objects of mixed types
            return pa.array(series.astype("string"), from_pandas=True)

    header = Header(list(map(str, frame.columns)), lambda index: _format_sample(convert_column(index, SAMPLE_ROWS)))
    binding = binder.bind(header)
    table = pa.table({str(index): convert_column(index) for index in binding.indices})
    for record in table.to_batches(BATCH_ROWS):
        yield partial(binding.convert, dict(zip(binding.indices, record.columns, strict=True)), len(record))


def read_json_lines(blocks: Iterator[bytes], binder: Binder) -> Iterator[Job]:
    """Yield a job for each of `blocks` of JSON lines. The first defines the columns; a nested key is named a.b."""
    binding: Binding | None = None
    first_line = 1
    for block, table in map_concurrently(lambda block: (block, _parse_json(block)), blocks):
        if table is None:
            table = _parse_json_as_text(block, first_line, binder.schema)
        first_line += sources.count_byte(block, b"\n")
        if not table.num_rows:
            continue
        if binding is None:
            names = table.column_names
            binding = binder.bind(_make_header(names, partial(table.slice, 0, SAMPLE_ROWS)))
        late = [name for name in table.column_names if name not in names]
        if late and len(binder.bind(Header(names + late, lambda index: [])).columns) != len(binding.columns):
            raise InputError(f"only later lines have {', '.join(late)}; give the first line every key, if only as null")
        for record in table.to_batches():
            present = {index: record[names[index]] for index in binding.indices if names[index] in table.column_names}
            yield partial(binding.convert, dict.fromkeys(binding.indices, pa.nulls(len(record))) | present, len(record))
    if binding is None:
        raise InputError("the file is empty")


def _read_source(source: Source, binder: Binder, progress: Progress) -> Iterator[Job]:
    extensions = sources.get_uncompressed_name(source).split(".")[1:]
    is_parquet = not set(extensions).isdisjoint(PARQUET_EXTENSIONS)
    if not extensions and source.is_file():  # Hive's files have no extension. A pipe can be read only once.
        with sources.open_decompressed(source) as stream:
            is_parquet = stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
    if is_parquet:
        return read_parquet(source, binder)

    def read_blocks() -> Iterator[bytes]:
        size = (
            0
            if progress is ignore_progress or source.suffix.lower() in sources.DECOMPRESSORS
            else sources.get_size(source)
        )
        done = 0
        for block in sources.read_blocks(source):
            # Escaping the bytes that are not UTF-8 keeps the names that differ in them distinct.
            text = block if block.isascii() else block.decode(errors="backslashreplace").encode()
            if len(text) != len(block):
                binder.schema.notes.warn(
                    r"The text is not UTF-8, so some letters show as \xe9. Save it as UTF-8 to see them."
                )
            yield text
            done += len(block)
            if size:
                progress(f"Reading {source.name}", min(done, size), size)

    blocks = read_blocks()
    first_block = next(blocks, b"")
    is_json = sources.get_extension(source) in JSON_LINES_EXTENSIONS or JSON_LINE.match(first_block)
    blocks = chain(iter([first_block]), blocks)  # `chain` would retain a list, and so the block.
    return read_json_lines(blocks, binder) if is_json else read_text(blocks, binder)


def _make_header(names: list[str], read_sample: Callable[[], Any]) -> Header:
    """Return the header of a table whose first rows `read_sample` returns, or None if it has none."""
    read_once = cache(read_sample)
    return Header(names, lambda index: [] if read_once() is None else _format_sample(read_once().column(index)))


def _format_sample(cells: pa.Array) -> list[str]:
    try:
        cells.validate(full=True)
        return [(cell or "").strip() for cell in cells.cast(pa.string()).to_pylist()]
    except pa.ArrowException:
        return []


@contextmanager
def _convert_arrow_errors(cause: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, pa.ArrowIndexError) as error:
        raise InputError(f"{cause} ({error})") from None


def _parse_json(block: bytes) -> pa.Table | None:
    """Return the flattened table in `block`, or None if pyarrow rejects it."""
    from pyarrow import json as arrow_json

    def parse(text: bytes, fields: list[pa.Field]) -> pa.Table:
        options = arrow_json.ParseOptions(explicit_schema=pa.schema(fields))
        return arrow_json.read_json(pa.BufferReader(text), parse_options=options)

    def find_timestamps(fields: Iterable[pa.Field]) -> list[pa.Field]:
        """Return as strings the fields that pyarrow would parse as timestamps, which loses whether they had a zone."""
        found = []
        for field in fields:
            if pa.types.is_timestamp(field.type):
                found.append(field.with_type(pa.string()))
            elif pa.types.is_struct(field.type) and (inner := find_timestamps(field.type)):
                found.append(field.with_type(pa.struct(inner)))
        return found

    try:
        first_row = parse(io.BytesIO(block.lstrip()).readline(), [])
        table = parse(block, find_timestamps(first_row.schema))
        if find_timestamps(table.schema):
            table = parse(block, find_timestamps(parse(block, []).schema))
    except pa.ArrowInvalid:
        return None
    table = table.select(list(dict.fromkeys(first_row.column_names + table.column_names)))
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _parse_json_as_text(block: bytes, first_line: int, schema: Schema) -> pa.Table:
    """Return the table in `block` with every value as text, for a key with several types, or name the invalid line."""

    def flatten(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, value in row.items():
            if isinstance(value, dict):
                yield from flatten(value, f"{prefix}{key}.")
            elif value is not None:
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                # JavaScript leaves half of a surrogate pair where it truncates a string within an emoji.
                name, text = (one.encode(errors="backslashreplace").decode() for one in (prefix + key, text))
                yield name, text

    rows = []
    for line_number, line in enumerate(block.split(b"\n"), first_line):
        if not line.strip():
            continue
        try:
            if not line.lstrip().startswith(b"{"):
                raise ValueError("expected one JSON object on each line")
            rows.append(dict(flatten(json.loads(line))))
        except (ValueError, RecursionError) as error:
            schema.skip_bad_rows(1, f"line {line_number:,}: invalid JSON ({getattr(error, 'msg', error)})")
    names = dict.fromkeys(chain.from_iterable(rows))
    return pa.table({name: pa.array([row.get(name) for row in rows], pa.string()) for name in names})
