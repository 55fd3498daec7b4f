"""The bytes of a file that is plain, compressed or inside a zip."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from rtbcore.utils.errors import InputError

Source = Path | zipfile.Path

BLOCK_BYTES = 2**21  # small enough to stay in the CPU cache while it is parsed and checked
MAX_LINE_BYTES = 2**17  # the longest cell that the `csv` module accepts
MAGIC_BYTES = 1000  # the start of a file, which shows its format
MAX_COMPRESSION_RATIO = 200  # far above that of real data; without a bound, a small file could fill the memory
UNCHECKED_BYTES = 2**25  # this many may be compressed at any ratio

PARQUET_MAGIC = b"PAR1"
SPREADSHEET = "a spreadsheet in its own format; save it as CSV"
PICKLE = "a pickle, which is never opened since it can run code; save the table as Parquet or CSV"
UNSUPPORTED_EXTENSIONS = {
    **dict.fromkeys(("xlsx", "xlsm", "xlsb", "ods", "numbers"), SPREADSHEET),
    **dict.fromkeys(("pkl", "pickle"), PICKLE),
    **dict.fromkeys(("tar", "tgz", "7z", "rar"), "an archive other than a zip; unpack it first"),
}
UNSUPPORTED_MAGIC = {
    re.compile(rb"(?s)PK\x03\x04.*(\[Content_Types\]\.xml|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0"): SPREADSHEET,
    re.compile(rb"PK\x03\x04"): "a zip inside a zip, or one whose name does not end in .zip; unpack it first",
    re.compile(rb"\x80[\x02-\x05]"): PICKLE,
    re.compile(rb"\x1f\x8b"): "compressed by gzip; add .gz to its name",
    re.compile(rb"PAR1.*\x00"): "Parquet; end its name in .parquet",
    re.compile(rb"Obj\x01"): "Avro; export it as Parquet, CSV or JSON lines",
    re.compile(
        rb"(?s)(?!\xff\xfe|\xfe\xff).*\x00"
    ): "not UTF-8 text, nor UTF-16 with a byte order mark; save it as CSV in UTF-8",
}


def _open_zstandard(file: IO[bytes]) -> IO[bytes]:
    import pyarrow as pa

    return io.BufferedReader(pa.input_stream(file, compression="zstd"))


DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


class _FilteredFile(io.RawIOBase):
    """The bytes of `file`, passed through a function `transform` that preserves their length."""

    def __init__(self, file: IO[bytes], transform: Callable[[bytes], bytes]) -> None:
        self._file = file
        self._transform = transform

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._transform(self._file.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)


def get_uncompressed_name(source: Source) -> str:
    """Return the name of `source` in lower case, without the extension of its compression."""
    name = source.name.lower()
    stem, point, extension = name.rpartition(".")
    return stem if point + extension in DECOMPRESSORS else name


def get_extension(source: Source) -> str:
    """Return the extension of the format of `source`: "csv" for a.CSV.gz, and "" for a name with no point."""
    _, point, extension = get_uncompressed_name(source).rpartition(".")
    return extension if point else ""


def get_size(source: Source) -> int:
    """Return the bytes of `source`, as a file outside any zip."""
    return source.root.getinfo(source.at).file_size if isinstance(source, zipfile.Path) else source.stat().st_size


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Convert every failure to read `source` to an `InputError` that starts with its name."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{source}{os.sep}", f"{source}: ")):
            raise
        raise InputError(f"{source}: {error}") from None
    except MemoryError:
        raise InputError(f"{source}: out of memory while reading it") from None
    except (OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error  # `strerror` does not repeat the path.
        raise InputError(f"{source}: cannot be read: {cause}") from None


def open_raw(source: Source) -> IO[bytes]:
    """Open `source` without decompressing it."""
    try:
        return source.open("rb")
    except RuntimeError as error:  # a zip with a password, or with a compression that Python lacks
        raise InputError(f"cannot be read ({error}); unpack the zip first") from None


@contextmanager
def open_decompressed(source: Source) -> Iterator[IO[bytes]]:
    """Open `source` decompressed. Reading beyond `MAX_COMPRESSION_RATIO` times its size raises `InputError`."""
    with open_raw(source) as raw:
        size_in_zip = float("inf")
        if isinstance(source, zipfile.Path):
            member = source.root.getinfo(source.at)
            size_in_zip = member.compress_size
            _validate_compression_ratio(member.file_size, size_in_zip)
        decompress = DECOMPRESSORS.get(source.suffix.lower())
        if decompress is None:
            yield raw
            return
        byte_count = 0

        def count_bytes(data: bytes) -> bytes:  # A compressed stream does not state its size in advance.
            nonlocal byte_count
            byte_count += len(data)
            _validate_compression_ratio(byte_count, min(raw.tell(), size_in_zip))
            return data

        with decompress(raw) as file:
            yield io.BufferedReader(_FilteredFile(file, count_bytes))


def read_blocks(source: Source) -> Iterator[bytes]:
    """Yield the text of `source` in blocks of whole rows, each of about `BLOCK_BYTES`. UTF-16 becomes UTF-8."""
    with open_decompressed(source) as file:
        start = file.peek(MAGIC_BYTES)[:MAGIC_BYTES]  # type: ignore[attr-defined]
        by_magic = (kind for pattern, kind in UNSUPPORTED_MAGIC.items() if pattern.match(start))
        if kind := UNSUPPORTED_EXTENSIONS.get(get_extension(source)) or next(by_magic, None):
            raise InputError(f"the file is {kind}")
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            import pyarrow as pa

            file = io.BufferedReader(pa.transcoding_input_stream(pa.input_stream(file), "utf-16", "utf-8"))
        block = _read_block(file).removeprefix(codecs.BOM_UTF8)
        if b"\n" not in block and b"\r" in block:  # classic Mac OS line ends, which `readline` does not recognize
            block = block.replace(b"\r", b"\n")
            file = io.BufferedReader(_FilteredFile(file, lambda data: data.replace(b"\r", b"\n")))
        while block:
            block += _read_rest_of_row(file, block)
            _validate_block(block)
            yield block
            block = _read_block(file)


def count_byte(block: bytes, byte: bytes) -> int:
    """Return `block.count(byte)`, several times as fast and without holding the GIL."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))


def _validate_compression_ratio(byte_count: int, compressed_byte_count: float) -> None:
    if byte_count > max(UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed_byte_count):
        raise InputError(f"the file unpacks to over {MAX_COMPRESSION_RATIO} times its size; unpack it first")


def _read_block(file: IO[bytes]) -> bytes:
    """Read about `BLOCK_BYTES`. On disk the line end is found first, which saves copying the block to extend it."""
    if not (isinstance(getattr(file, "raw", None), io.FileIO) and file.seekable()):
        return file.read(BLOCK_BYTES)
    start = file.tell()
    if os.fstat(file.fileno()).st_size - start <= BLOCK_BYTES:  # Allocating a block costs as much as a small read.
        return file.read()
    file.seek(start + BLOCK_BYTES)
    rest_of_line = file.readline(MAX_LINE_BYTES)
    file.seek(start)
    return file.read(BLOCK_BYTES + len(rest_of_line))


def _read_rest_of_row(file: IO[bytes], block: bytes) -> bytes:
    """Read to the end of the last line of `block`, and through further lines while a quoted cell is open."""
    rest = b"" if block.endswith(b"\n") else file.readline(MAX_LINE_BYTES + 1)
    quote_count = rest.count(b'"') + (count_byte(block, b'"') if b'"' in block else 0)
    while quote_count % 2 and len(rest) < MAX_LINE_BYTES and (line := file.readline(MAX_LINE_BYTES + 1)):
        rest += line
        quote_count += line.count(b'"')
    return rest


def _validate_block(block: bytes) -> None:
    if b"\0" in block:  # A crash can leave these in place of whole rows.
        raise InputError("the file is damaged: there are zero bytes in its text")
    start = 0
    while len(block) - start > MAX_LINE_BYTES:
        start = block.rfind(b"\n", start, start + MAX_LINE_BYTES) + 1
        if not start:
            raise InputError(f"a line is longer than {MAX_LINE_BYTES:,} bytes")
