"""Paths, atomic writes, temporary directories, and checksums of stored JSON."""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rtbcore.utils.errors import InputError

File = str | os.PathLike[str]

# A temporary directory holds a lock file and the work directory. The owner creates the latter only while it holds the
# lock, so a work directory beside a free lock means that the owner has exited.
SCRATCH_PREFIX = ".rtb-scratch-"
LOCK_FILE = "lock"
WORK_DIRECTORY = "claimed"
CREATION_TIMEOUT_SECONDS = 24 * 3600  # Creation is instant, but a network disk's clock may be hours off.


def expand_home(path: File) -> Path:
    """Expand a leading `~` in `path`. Unlike `Path.expanduser`, accept a name such as `~old.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_path(path: File) -> Path:
    """Return the canonical form of `path`: absolute, with `~` and symbolic links resolved."""
    return Path(os.path.realpath(expand_home(path)))


def validate_writable(path: File) -> None:
    """Raise `InputError` if `path` cannot be written as a file. Call it before slow work."""
    path = expand_home(path)
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: the path is a directory or a device, not a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its directory is read-only")


@contextlib.contextmanager
def wrap_write_errors(destination: object) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names `destination`, since a full-disk error has no path."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot write {destination}: {cause}") from error


@contextlib.contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty temporary directory in `parent`. After a kill, the next process to use `parent` deletes it."""
    from filelock import FileLock

    _delete_orphaned_directories(parent)
    directory = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    try:
        with FileLock(directory / LOCK_FILE):
            work_directory = directory / WORK_DIRECTORY
            work_directory.mkdir()
            yield work_directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@functools.cache  # Once per process, since a study writes thousands of files to one directory.
def _delete_orphaned_directories(parent: Path) -> None:
    from filelock import FileLock

    for directory in list(parent.glob(f"{SCRATCH_PREFIX}*")):
        with contextlib.suppress(OSError):  # in use, or another user's
            if (directory / WORK_DIRECTORY).exists():
                with FileLock(directory / LOCK_FILE, blocking=False):
                    pass  # Acquiring the lock shows that the owner has exited.
                shutil.rmtree(directory)
            elif time.time() - directory.stat().st_mtime > CREATION_TIMEOUT_SECONDS:  # killed during setup or cleanup
                shutil.rmtree(directory)


@contextlib.contextmanager
def write_atomically(path: File) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path`, with its permissions, if the block succeeds."""
    validate_writable(path)
    target = resolve_path(path)  # A symbolic link keeps pointing at the file.
    with wrap_write_errors(path), create_temporary_directory(target.parent) as directory:
        temporary = directory / Path(path).name
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())  # Flush to disk before the rename publishes the file.
        if target.exists():
            _copy_permissions(target, temporary)
        temporary.replace(target)


def _copy_permissions(old: Path, new: Path) -> None:
    if os.name == "posix":  # The group bits of the mode must keep referring to the same group.
        with contextlib.suppress(OSError):  # Only members of the group may assign it.
            os.chown(new, -1, old.stat().st_gid)
    shutil.copymode(old, new)


def normalize_json(document: Any) -> Any:
    """Return `document` in JSON types: NumPy numbers become Python numbers, and NaN and infinities become None."""
    text = json.dumps(document, default=_encode_json_value)
    return json.loads(text, parse_constant=lambda nan_or_infinity: None)


def compute_checksum(document: Mapping[str, Any]) -> str:
    """Return the SHA-256 of a JSON object without its own key "sha256". Stored files depend on the exact value.

    Key order, white space and the spelling of numbers (1.0 or 1) do not count, since other JSON writers change them.
    """

    def parse_number(text: str) -> float:
        number = float(text)
        return int(number) if number.is_integer() else number

    content = json.dumps({key: value for key, value in document.items() if key != "sha256"}, default=_encode_json_value)
    canonical = json.dumps(json.loads(content, parse_float=parse_number), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def validate_checksum(document: Mapping[str, Any], is_required: bool) -> None:
    """Raise `ValueError` if the "sha256" of `document` is wrong, or is missing though it `is_required`."""
    if (is_required or "sha256" in document) and document.get("sha256") != compute_checksum(document):
        raise ValueError("the sha256 checksum is missing or does not match")


def validate_keys(record: Mapping[str, Any], known_keys: Iterable[str]) -> None:
    """Raise `ValueError` if a stored `record` has a key outside `known_keys`, whose value loading would lose."""
    if unknown_keys := record.keys() - set(known_keys):
        raise ValueError(f"unknown key {min(unknown_keys)!r}")


def _encode_json_value(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
