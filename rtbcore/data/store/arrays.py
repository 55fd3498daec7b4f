"""One stored array: a `.npy` file, and the manifest record that verifies its integrity."""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, NotRequired, TypedDict

import numpy as np

from rtbcore.utils.errors import InputError


class ArrayRecord(TypedDict):
    """An array's entry in the manifest. Without a checksum, its values are not verified."""

    type: str  # NumPy's name, such as "float32"
    crc32: NotRequired[int]  # of the values
    mtime_ns: NotRequired[int]  # the file's modification time when the checksum was computed


def save_array(path: Path, values: np.ndarray, allowed_types: tuple[str, ...]) -> ArrayRecord:
    """Write `values`, whose dtype must be in `allowed_types`, to the new file `path`. Return its record."""
    if values.dtype.name not in allowed_types:
        raise InputError(f"{path.stem} is {values.dtype}, but is stored as {' or '.join(allowed_types)}; see Log.of")
    values = np.ascontiguousarray(values)
    header = np.lib.format.header_data_from_array_1_0(values)
    with open_durable_file(path) as file:  # `np.save` would not say why a write failed
        np.lib.format.write_array_header_1_0(file, header)
        file.write(values.data)
    return {"type": values.dtype.name, "crc32": zlib.crc32(values.data), "mtime_ns": path.stat().st_mtime_ns}


def map_array(path: Path, record: ArrayRecord, allowed_types: tuple[str, ...], length: int | None) -> np.ndarray:
    """Memory-map `path` read-only. Raise `ValueError` unless it matches `record`, `allowed_types` and any `length`."""
    try:
        values = np.lib.format.open_memmap(path, mode="r")  # reads .npy only, and never a pickle
    except (ValueError, FileNotFoundError, SyntaxError, TokenError, OverflowError):  # its header is Python source
        raise ValueError(f"{path.name} is missing, truncated or not an array") from None

    if length is None:
        length = values.size
    recorded_type = record["type"]
    if values.shape != (length,) or recorded_type not in allowed_types or values.dtype != recorded_type:
        raise ValueError(f"{path.name} does not hold {length:,} values of type {recorded_type}")

    # Checksumming is far slower than mapping, so only a file whose modification time changed is verified.
    if "crc32" in record:
        is_modified = path.stat().st_mtime_ns != record.get("mtime_ns")
        if is_modified and zlib.crc32(values.data) != record["crc32"]:
            raise ValueError(f"{path.name} does not match its checksum")
    return np.asarray(values)


def link_or_copy(source_path: Path, target_path: Path) -> None:
    """Hard-link `source_path` to `target_path`, or copy it if the file system has no hard links."""
    try:
        target_path.hardlink_to(source_path)
    except OSError:  # FAT and some network disks have no links
        with source_path.open("rb") as source, open_durable_file(target_path) as target:
            shutil.copyfileobj(source, target)


@contextmanager
def open_durable_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing, and fsync it on exit, so that it is on disk before a rename publishes it."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
