"""The raw iPinYou archive: its impressions joined to their clicks, and divided by advertiser."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rtbcore.data.logs.builder import LogBuilder
from rtbcore.data.logs.hashing import hash_ids
from rtbcore.data.logs.options import ADVERTISER, CLICK, Reading
from rtbcore.data.logs.schema import IPINYOU_RAW, LogSchema
from rtbcore.data.tables.listing import TableFiles, is_empty_file, report_files, select_longest_copy
from rtbcore.data.tables.reader import read_table
from rtbcore.data.tables.schema import Batch, Column, Header, format_names
from rtbcore.data.tables.sources import Source, get_uncompressed_name
from rtbcore.model.log import Log
from rtbcore.utils.display import Progress
from rtbcore.utils.errors import InputError

# A name may go on after its date, as in imp.20131021.sample.txt.
IMPRESSION_FILE = re.compile(r"imp[._-](?P<day>\d{8})(?P<suffix>.*)\.(txt|tsv|log)")
CLICK_FILE = re.compile(r"clk[._-](?P<day>\d{8})(?P<suffix>.*)\.(txt|tsv|log)")
TEST_FILE = re.compile(r"leaderboard\.test\.data\.(?P<day>[^.]*)(?P<suffix>.*)\.txt")
BID_ID = Column("bid id", "text")
CREATIVE = Column("creative", "text")


class _RawSchema(LogSchema):
    """The raw layout. A batch of impressions becomes a batch for each advertiser, under the key "advertiser".

    Args:
        clicks: The join keys of the clicked impressions, or None to read click files.
    """

    has_separate_clicks = True

    def __init__(self, reading: Reading, clicks: set[tuple[int, str]] | None) -> None:
        super().__init__(reading)
        self._clicks = clicks
        self._clicked_ids = np.array(sorted(bid_id for bid_id, _ in clicks or [(0, "")]), np.uint64)

    def select_columns(self, header: Header) -> dict[Column, int]:
        if tuple(header.names[: len(IPINYOU_RAW)]) != IPINYOU_RAW:
            raise InputError("the file is not in the tab-separated layout of iPinYou's seasons 2 and 3")
        join_columns = {BID_ID: IPINYOU_RAW.index("bidid"), CREATIVE: IPINYOU_RAW.index("creative")}
        if self._clicks is None:
            return join_columns
        columns = super().select_columns(header) | {ADVERTISER: IPINYOU_RAW.index("advertiser")}
        return columns if CLICK in columns else columns | join_columns  # Only test files have their own clicks.

    def transform(self, batch: Batch) -> Batch:
        if self._clicks is None:
            return batch
        if BID_ID.key in batch.columns:
            ids = hash_ids(batch.columns[BID_ID.key])
            rows = np.flatnonzero(self._clicked_ids.take(self._clicked_ids.searchsorted(ids), mode="clip") == ids)
            batch.columns[CLICK.key] = np.zeros(batch.row_count, np.int8)
            batch.columns[CLICK.key][rows] = [key in self._clicks for key in _get_join_keys(batch, rows)]
            del batch.columns[BID_ID.key], batch.columns[CREATIVE.key]
        advertisers = super().transform(batch).columns[ADVERTISER.key]
        parts = {
            name: batch.take(advertisers.find_rows(name)) if len(advertisers.names) > 1 else batch
            for name in advertisers.names
        }
        return replace(batch, columns={ADVERTISER.key: parts})


def _get_join_keys(batch: Batch, rows: np.ndarray) -> list[tuple[int, str]]:
    """Return the hash of the bid id, and the creative, of `rows`. A click shares both with its impression."""
    ids, creatives = (batch.columns[column.key].take(rows) for column in (BID_ID, CREATIVE))
    return list(zip(hash_ids(ids).tolist(), creatives.to_pylist(), strict=True))


def is_archive(files: Sequence[Source]) -> bool:
    """Return whether `files` are the raw archive, or a part of it. imp_20240131.txt alone may be anyone's log."""
    impressions = _match_files(files, IMPRESSION_FILE)
    has_original_name = any(re.fullmatch(r"imp\.\d{8}\.txt", match.string) for _, match in impressions)
    return bool(
        has_original_name or (impressions and _match_files(files, CLICK_FILE)) or _match_files(files, TEST_FILE)
    )


def read_archive(
    path: Path, files: Sequence[Source], reading: Reading, check_name: Callable[[str], None], progress: Progress
) -> dict[str, Callable[[], tuple[Log | None, Log | None]]]:
    """Read all the impressions in `files`, which were found in `path`, or those of `reading.advertiser`.

    Args:
        check_name: Is called with each new advertiser, and may raise an error to end the long read early.
        progress: Is told of each file.

    Returns:
        For each advertiser, a function to call once that returns its training and its test log.
    """
    impression_files, click_files, test_files = (
        _select_daily_files(files, one) for one in (IMPRESSION_FILE, CLICK_FILE, TEST_FILE)
    )
    for day in sorted(impression_files.keys() - click_files.keys()):
        name = get_uncompressed_name(impression_files[day]).replace("imp", "clk", 1)
        raise InputError(f"{impression_files[day]}: its clicks are missing; put {name} beside it")
    sources = [*impression_files.values(), *test_files.values()]
    report_files(path, files, [*click_files.values(), *sources], reading)
    reading.note("The archive's rows are in no order, so each campaign is sorted by time.")

    # A click may come on the day after its impression, and a day may have none.
    batches = read_table(
        TableFiles([file for file in click_files.values() if not is_empty_file(file)], path),
        _RawSchema(Reading(needs_pctr=False, max_bad_rows=reading.max_bad_rows), None),
    )
    clicks = {key for batch in batches for key in _get_join_keys(batch, np.arange(batch.row_count))}
    schema = _RawSchema(replace(reading, advertiser=None), clicks)
    builders: dict[str, dict[bool, LogBuilder]] = {}  # by advertiser, and by whether it is the test part
    advertisers: set[str] = set()
    index = -1
    for batch in read_table(TableFiles(sources, path), schema):
        if index < 0 or batch.source is not sources[index]:
            index = sources.index(batch.source)  # type: ignore[arg-type]
            progress("Reading the archive", index, len(sources))
        for advertiser, rows in batch.columns[ADVERTISER.key].items():
            advertisers.add(advertiser)
            if reading.advertiser is None or advertiser == str(reading.advertiser):
                if advertiser not in builders:
                    check_name(advertiser)
                    builders[advertiser] = defaultdict(partial(LogBuilder, schema, advertiser, is_archive=True))
                builders[advertiser][index >= len(impression_files)].add(
                    replace(rows, source=batch.source, start=batch.start)
                )
    if not builders:
        raise InputError(f"the archive has no advertiser {reading.advertiser}, but {format_names(advertisers)}")

    def build_parts(parts: dict[bool, LogBuilder]) -> tuple[Log | None, Log | None]:
        return parts[False].build() if False in parts else None, parts[True].build() if True in parts else None

    return {advertiser: partial(build_parts, builders[advertiser]) for advertiser in sorted(builders)}


def _match_files(files: Sequence[Source], pattern: re.Pattern[str]) -> list[tuple[Source, re.Match[str]]]:
    """Return the `files` whose names match `pattern`. Season 1 is left out, since its layout has no advertiser."""
    matches = ((file, pattern.fullmatch(get_uncompressed_name(file))) for file in files)
    return [(file, match) for file, match in matches if match and not Path(str(file)).parent.name.endswith("1st")]


def _select_daily_files(files: Sequence[Source], pattern: re.Pattern[str]) -> dict[str, Source]:
    """Return one of `files` for each day, in order of date, whatever copies and samples of it there are."""
    originals: dict[str, list[Source]] = defaultdict(list)
    renamed: dict[str, list[Source]] = defaultdict(list)
    for file, match in _match_files(files, pattern):
        (renamed if match["suffix"] else originals)[match["day"]].append(file)
    return {day: select_longest_copy(copies) for day, copies in sorted((renamed | originals).items())}
