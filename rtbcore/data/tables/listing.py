"""Lists the files of a directory, a zip or a glob, and selects those that make up one table."""

import glob
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from urllib.parse import unquote

from rtbcore.data.tables import sources
from rtbcore.data.tables.schema import Notes
from rtbcore.data.tables.sources import Source, get_extension, get_uncompressed_name, open_decompressed, prefix_errors
from rtbcore.utils.errors import InputError

# Far above any data set's, so that listing a home directory by mistake ends quickly.
MAX_FILES = 10_000
MAX_DEPTH = 16  # it also ends a cycle of links
# What macOS, Hadoop and Spark write beside the data. `_temporary` holds the rows of failed attempts.
HIDDEN_NAME = re.compile(
    r"\..*|__MACOSX|_SUCCESS|_temporary|_(common_|spark_)?metadata|_(started|committed)_\w+|.*\.crc"
)
DOCUMENTATION_NAME = re.compile(
    r"(read_?me|licen[cs]e|notes?|changelog|manifest|schema|metadata|checksums?|(md5|sha\d+)(sums?)?)(\.\w+)?"
)
PARQUET_EXTENSIONS = ("parquet", "pq")
JSON_LINES_EXTENSIONS = ("jsonl", "ndjson")
TABLE_EXTENSIONS = ("txt", "csv", "tsv", *PARQUET_EXTENSIONS, *JSON_LINES_EXTENSIONS)
# Hive's files have no extension, and Spark's JSON lines end in .json.
DATA_EXTENSIONS = (*TABLE_EXTENSIONS, "json", "log", "dat", "tab", "")
MAX_EMPTY_FILE_BYTES = 256  # of an empty file that is compressed, with its name inside
MAX_LISTED_READ = 4
MAX_LISTED_IGNORED = 20

MONTH = r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
DATE_PART = re.compile(rf"{MONTH}(?![a-z])|(\d+)")
# The dates in file names that do not sort as text, with spaces between their parts.
NAME_DATE_FORMATS = "%d %m %Y,%m %d %Y,%m %Y,%d %b %Y,%b %d %Y,%Y %b %d,%b %Y,%Y %b,%d %b,%b %d,%b"


@dataclass(frozen=True)
class TableFiles:
    """The files of one table, in the order in which to read them."""

    files: Sequence[Source]
    path: Path  # what the user gave: a file, a directory, a zip or a glob

    def __str__(self) -> str:
        return str(self.files[0] if len(self.files) == 1 else self.path)


def list_files(path: Path) -> list[Source]:
    """List the files of the directory, zip or glob `path` in natural order, without hidden ones; or else `path`."""
    with prefix_errors(path):
        if is_glob(path):
            found = _iterate_glob(path)
        elif path.is_dir():
            found = _iterate_directory(path, MAX_DEPTH)
        elif path.suffix.lower() == ".zip":
            found = _iterate_zip(path)
        else:
            return [path]
        files = list(islice(found, MAX_FILES + 1))
        if not files:
            raise InputError("no file matches this pattern" if is_glob(path) else "the path holds no files")
        if len(files) > MAX_FILES:
            raise InputError(f"the path holds more than {MAX_FILES:,} files")
        return _sort_by_name(files)


def select_table_files(path: Path, found: list[Source], notes: Notes) -> TableFiles:
    """Select the data files among those `found` in `path`, and tell `notes` which they are.

    A file that may hold rows is selected even if it cannot be read, since an error is better than missing rows.
    """
    found = [
        member
        for file in found
        for member in (list_files(file) if isinstance(file, Path) and get_extension(file) == "zip" else [file])
    ]
    if len(found) == 1:
        return TableFiles(found, path)
    selected = [file for file in found if is_data_file(file)]
    if len(selected) < len(found):  # Beside day2.csv, day3.xlsx is another day, but day2.csv.bak is the same one.
        paths = set(map(str, selected))
        stems = set(map(_strip_extensions, selected))
        series = {re.sub(r"\d+", "0", stem) for stem in stems}
        siblings = {stem for stem in map(_strip_extensions, found) if re.sub(r"\d+", "0", stem) in series} - stems
        selected = [file for file in found if str(file) in paths or _strip_extensions(file) in siblings]
    files = remove_duplicate_files(selected)
    if not files:
        raise InputError(f"{path}: none of its {len(found):,} files is a log in text, Parquet or JSON lines")
    report_files(path, found, files, notes)
    return TableFiles(files, path)


def is_data_file(file: Source) -> bool:
    """Return whether `file`, among others, is meant to hold rows. Rotated logs have a number as their extension."""
    extension = get_extension(file)
    if DOCUMENTATION_NAME.fullmatch(get_uncompressed_name(file)):
        return False
    return (extension in DATA_EXTENSIONS or extension.isdecimal()) and not is_json_document(file)


def is_json_document(file: Source) -> bool:
    """Return whether `file` is named .json and holds one document. Spark and BigQuery give that name to JSON lines."""
    if get_extension(file) != "json" or file.name.startswith("part-"):
        return False
    with prefix_errors(file), open_decompressed(file) as stream:
        start = stream.read(sources.MAX_LINE_BYTES)
    return re.search(rb"\}\s*[\r\n]\s*\{", start.replace(b"\0", b"")) is None  # Without its zeros, UTF-16 matches too.


def remove_duplicate_files(files: Iterable[Source]) -> list[Source]:
    """Return `files` without compressed copies and empty files. Raise `InputError` for one table in two formats."""
    copies: dict[tuple[Path, str], list[Source]] = defaultdict(list)
    for file in files:
        unpacked = Path(str(file.root.filename)).parent / file.at if isinstance(file, zipfile.Path) else file
        copies[unpacked.parent, get_uncompressed_name(file)].append(file)
    by_stem: dict[tuple[Path, str], Source] = {}
    distinct = []
    for (directory, name), candidates in copies.items():
        file = select_longest_copy(candidates)
        if len(copies) > 1 and is_empty_file(file):
            continue
        first = by_stem.setdefault((directory, name.removesuffix(f".{get_extension(file)}")), file)
        if first is not file and get_extension(file) in DATA_EXTENSIONS:
            raise InputError(
                f"{first} and {file} may hold the same rows; remove one, or choose files with a glob such as "
                f"'*{first.suffix}'"
            )
        distinct.append(file)
    return distinct


def select_longest_copy(copies: Sequence[Source]) -> Source:
    """Return the longest of `copies`, each of which must be a prefix of it once decompressed."""

    def read_chunks(file: Source) -> Iterator[bytes]:
        with prefix_errors(file), open_decompressed(file) as stream:
            try:
                yield from iter(lambda: stream.read(sources.BLOCK_BYTES), b"")
            except EOFError:  # If a truncated compressed file is still the longer, reading it fails later.
                return

    def select_longer(first: Source, second: Source) -> Source:
        for one, other in zip_longest(read_chunks(first), read_chunks(second), fillvalue=b""):
            if one != other:
                if not (one.startswith(other) or other.startswith(one)):
                    raise InputError(
                        f"{first} and {second} are named as copies of one file, but differ; remove or rename one"
                    )
                return first if len(one) > len(other) else second
        return first

    return reduce(select_longer, copies)


def is_glob(path: Path) -> bool:
    """Return whether `path` is a pattern. An existing file named "wins [May].csv" is not."""
    return re.search(r"[*?]|\[.+\]", str(path)) is not None and not path.exists()


def get_root(path: Path) -> Path:
    """Return the directory in which the glob `path` starts. Any other path is its own root."""
    return list(takewhile(lambda directory: not is_glob(directory), reversed([path, *path.parents])))[-1]


def get_relative_path(file: Source, root: Path) -> str:
    """Return the path of `file` below the directory or zip `root`, with / between its parts."""
    relative = str(file) if str(root) == "." else str(file).removeprefix(str(root))  # `relative_to` is far slower.
    return relative.replace(os.sep, "/").lstrip("/")


def parse_partition_keys(file: Source, root: Path) -> dict[str, str]:
    """Return the columns that Hive-style directories below `root`, such as date=2024-01-31, give to `file`."""
    pairs = (directory.partition("=") for directory in get_relative_path(file, root).split("/")[:-1])
    keys = {unquote(name): unquote(value) for name, equals, value in pairs if name and equals}
    return {name: "" if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in keys.items()}


def report_files(path: Path, found: Sequence[Source], read: Sequence[Source], notes: Notes) -> None:
    """Tell `notes` which of the files `found` in `path` are `read`, and which are ignored."""
    root = get_root(path)
    names = [get_relative_path(file, root) for file in read]
    listed = f"{len(read):,} files, from {names[0]} to {names[-1]}" if len(read) > MAX_LISTED_READ else ", ".join(names)
    read_paths = set(map(str, read))
    ignored = [get_relative_path(file, root) for file in found if str(file) not in read_paths]
    if not ignored:
        notes.inform(f"{path}: reading {listed}.")
        return
    more = f" and {len(ignored) - MAX_LISTED_IGNORED:,} more" if len(ignored) > MAX_LISTED_IGNORED else ""
    notes.warn(f"{path}: reading {listed}. Ignored: {', '.join(ignored[:MAX_LISTED_IGNORED])}{more}.")


def _strip_extensions(file: Source) -> str:
    return re.sub(r"(\.[a-z]\w*~?)+$", "", get_uncompressed_name(file))


def is_empty_file(file: Source) -> bool:
    """Return whether `file` holds only white space."""
    with prefix_errors(file):
        if sources.get_size(file) > MAX_EMPTY_FILE_BYTES:
            return False
        with open_decompressed(file) as stream:
            start = stream.read(MAX_EMPTY_FILE_BYTES)
    return len(start) < MAX_EMPTY_FILE_BYTES and not start.strip()


def _sort_by_name(files: list[Source]) -> list[Source]:
    """Sort `files` by the dates in their names, if all have one in the same format; otherwise day2 precedes day10."""
    files.sort(
        key=lambda file: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file).lower())]
    )
    candidates = [dates for spelling in NAME_DATE_FORMATS.split(",") if (dates := _parse_name_dates(files, spelling))]
    if not candidates:
        return files
    dates = min(candidates, key=lambda dates: max(dates) - min(dates))  # The days of one table are close together.
    return [file for _, file in sorted(zip(dates, files, strict=True), key=lambda pair: pair[0])]


def _parse_name_dates(files: list[Source], date_format: str) -> list[datetime] | None:
    prefix, prefix_format = ("", "") if "%Y" in date_format else ("2000 ", "%Y ")  # A leap year has every day.
    texts = (" ".join(map("".join, DATE_PART.findall(_strip_extensions(file)))) for file in files)
    try:
        return [datetime.strptime(prefix + text, prefix_format + date_format) for text in texts]
    except ValueError:
        return None


def _iterate_glob(pattern: Path) -> Iterator[Source]:
    root = get_root(pattern)
    # Before Python 3.13, `Path.glob` finds no files for a pattern that ends in **.
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    for path in (
        root / match for match in dict.fromkeys(matches) if not any(map(HIDDEN_NAME.fullmatch, Path(match).parts))
    ):
        if not path.is_dir():
            yield path
        elif "**" not in pattern.parts:  # That pattern matches the files of every directory itself.
            yield from _iterate_directory(path, MAX_DEPTH)


def _iterate_directory(directory: Path, depth_left: int) -> Iterator[Source]:
    for path in sorted(directory.iterdir(), key=str):
        if HIDDEN_NAME.fullmatch(path.name):
            continue
        if path.name == "_delta_log":
            raise InputError(
                "the path is a Delta table, whose files also hold deleted rows; export it as plain Parquet"
            )
        if not path.is_dir():
            yield path
        elif depth_left:
            yield from _iterate_directory(path, depth_left - 1)
        else:
            raise InputError(f"the path has directories more than {MAX_DEPTH} deep")


def _iterate_zip(path: Path) -> Iterator[Source]:
    try:
        top = zipfile.Path(path)
    except NotImplementedError as error:
        raise InputError(f"cannot be read: it needs {error}") from None
    for parts in sorted(name.split("/") for name in set(top.root.namelist())):  # `iterdir` is quadratic.
        if all(parts) and not any(map(HIDDEN_NAME.fullmatch, parts)):  # A directory's name ends in /.
            yield top.joinpath(*parts)
