"""Reads files for ad selection: a report of counts by ad, a log of what was shown, or a click table."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from learners.bandits.ad_report import AdReport
from rtbcore.data.tables.dialect import CsvDialect, split_line
from rtbcore.data.tables.listing import list_files, select_table_files
from rtbcore.data.tables.schema import (
    FLAG,
    LOGGER,
    Batch,
    Column,
    Header,
    Notes,
    Schema,
    describe_columns,
    find_column_indices,
    format_names,
    normalize_name,
    parse_given_names,
)
from rtbcore.data.tables.sources import prefix_errors
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File

AD = Column(
    "ad",
    "text",
    (
        "(ad|item|creative|arm|action)(id|name)?",
        "(variant|variation)(id|name)?",
        r"(banner|headline1?|version|treatment)(id|name)?",
        "(experiment|bucket|(test|ab|experiment)?group)(id|name)?",
        "(adset|adgroup|campaign)(id|name)?",
    ),
)
AD_NAME = re.compile("|".join(AD.patterns[:3]))  # the headers that name an ad, as opposed to a set of ads
CLICK = FLAG._replace(
    name="click",
    patterns=(
        "(of)?(link|website)clicks",
        "clicks?|clicked|reward",
        "(total|num|n|of)clicks?|clickcount|isclick(ed)?|clk",
        "click(ed)?(at|time|timestamp)",
        "interactions?",
        "converted|conversions?|success(es)?",
    ),
    rule='0, 1, a time or empty; for rows of totals, add `columns={"impressions": NAME}`',
    default=0,
)
# Counts stay text, since only a parser that knows them to be integers can tell what 9.000 means.
IMPRESSIONS = Column(
    "impressions",
    "text",
    (
        "(total|num|n|of)?impressions?|impressioncount|impr?s?",
        "views|shown|shows|displays|trials|visitors|visits|sessions",
    ),
)
MIN_PROPENSITY = 1e-37  # the smallest power of ten that a float32 holds with full precision
PROPENSITY = Column(
    "propensity",
    "number",
    ("propensity(score)?|pscore|probability|prob",),
    "above 0 and at most 1",
    MIN_PROPENSITY,
    1,
    percent=1,
)
COST = Column("cost", "text", ("(total|media)?(cost|spend)|(amount)?spent",))
BY = Column("by", "text")
BREAKDOWN_KEY = "breakdown"
KEYS = {column.key: column for column in (AD, CLICK, IMPRESSIONS, PROPENSITY, COST, BY)}
# The prefixes of the keys of the columns that name the ad too, and of all remaining columns. A header follows each.
NAME, OTHER = "name:", "other:"
FLAG_CELL = re.compile(r"[01]([.,]0*)?|true|false|yes|no", re.IGNORECASE)
NAME_THE_COLUMNS = 'name its columns with `columns={"ad": NAME}` and `columns={"click": NAME}`'


class Traffic(NamedTuple):
    """The log of a logging policy. The arrays have one element per impression."""

    labels: list[str]
    item: np.ndarray  # the ad shown, as an index into `labels`
    click: np.ndarray
    propensity: np.ndarray  # the logging policy's probability of showing that ad


class ClickTable(NamedTuple):
    """For each user, whether they would click each of the ads."""

    labels: list[str]
    clicks: np.ndarray  # by row and ad


class _AdSchema(Schema):
    """The three kinds of ad file, which their columns tell apart."""

    columns = tuple(KEYS.values())
    allows_short_rows = True

    def __init__(self, given: Mapping[str, str], notes: Notes) -> None:
        super().__init__(parse_given_names(given, [*KEYS, BREAKDOWN_KEY]), notes)
        self.breakdowns: list[str] | None = None  # the headers that the caller chose
        self.metric = ""  # the header of the click column
        if self.given.get(IMPRESSIONS.key) and self.given.get(PROPENSITY.key):
            raise InputError(
                "`columns=` names impressions and a propensity, but a row with a propensity is one impression"
            )
        self.table_labels: set[tuple[str, ...]] = set()

    def adjust_dialect(self, dialect: CsvDialect | None, head: list[str]) -> CsvDialect | None:
        """Take a first row that is not flags, above one that is, as the header of a click table."""
        if dialect and not (dialect.has_header or self.given or _are_flags(dialect.first_cells)):
            next_lines = head[dialect.skipped_line_count + 1 :][:3]
            if any(_are_flags(split_line(line, dialect.delimiter)) for line in next_lines):
                return replace(dialect, skipped_line_count=dialect.skipped_line_count + 1, has_header=True)
        return dialect

    def find_candidates(self, names: Sequence[str], column: Column) -> list[int]:
        """Prefer "Ad ID" to "Ad name", since two ads may share a name."""
        indices = super().find_candidates(names, column)
        spellings = [normalize_name(names[index]) for index in indices]
        if (
            len(set(spellings)) == len(spellings)
            and len({re.sub("(id|name)$", "", spelling) for spelling in spellings}) == 1
        ):
            return [max(indices, key=lambda index: normalize_name(names[index]).endswith("id"))]
        return indices

    def select_columns(self, header: Header) -> dict[Column, int]:
        names = header.names
        nonempty = [
            index
            for index, name in enumerate(names)
            if name and (not header.is_positional or any(header.get_sample(index)))
        ]
        is_log = (
            self.given
            or self.find_candidates(names, CLICK)
            or (len(nonempty) == 2 and len(self.find_candidates(names, AD)) == 1)
        )
        if not is_log and _are_flags([cell for index in nonempty for cell in header.get_sample(index)[:3]]):
            labels = tuple(str(index) if header.is_positional else names[index] for index in nonempty)
            self.table_labels.add(labels)
            self.notes.inform(f"Read as a click table: each of its {len(labels):,} columns is an ad.")
            rule = f"0 or 1 in a click table; if it is a log or a report, {NAME_THE_COLUMNS}"
            cells = (
                FLAG._replace(name=f"cell in column {index + 1} ({label!r})", rule=rule)
                for label, index in zip(labels, nonempty, strict=True)
            )
            return dict(zip(cells, nonempty, strict=True))
        if header.is_positional and not (self.given.get(AD.key) and self.given.get(CLICK.key)):
            raise InputError(
                'the file has no header, so give the positions of both ad and click, as in `columns={"ad": 1}`'
            )

        indices = self.match_columns(names, [AD, CLICK], required=[AD, CLICK])
        indices |= (
            {} if self.given.get(IMPRESSIONS.key) else self.match_columns(names, [PROPENSITY])
        ) or self.match_columns(names, [IMPRESSIONS])
        if len(set(indices.values())) < len(indices):
            raise InputError(f"one column is taken for two of {', '.join(column.key for column in indices)}")
        if PROPENSITY not in indices:
            indices |= self.match_columns(names, [COST])
        indices |= self.match_columns(names, [BY])
        if BY in indices and PROPENSITY in indices:
            raise InputError('a log with propensities is not ranked in groups; add `columns={"propensity": ""}`')
        self.notes.inform(describe_columns(names, indices))
        metric = names[indices[CLICK]]
        if self.metric and normalize_name(metric).rstrip("s") != normalize_name(self.metric).rstrip("s"):
            raise InputError(
                f"the file counts {metric!r}, but an earlier one counts {self.metric!r}; {self.get_error_hint(CLICK)}"
            )
        self.metric = self.metric or metric
        if IMPRESSIONS in indices or not _are_flags(header.get_sample(indices[CLICK])):
            indices[CLICK._replace(kind="text")] = indices.pop(CLICK)
        if PROPENSITY not in indices:
            self.drops_total_row = IMPRESSIONS not in indices  # A report's totals are found wherever they are.
            indices |= self._select_other_columns(names, [index for index in nonempty if index not in indices.values()])
        return indices

    def _select_other_columns(self, names: Sequence[str], indices: list[int]) -> dict[Column, int]:
        if BREAKDOWN_KEY in self.given:
            self.breakdowns = []
            for name in filter(None, self.given[BREAKDOWN_KEY].split(",")):
                matches = [index for index in find_column_indices(names, name.strip()) if index in indices]
                if not matches:
                    unused = format_names(names[index] for index in indices) or "none"
                    raise InputError(f"the breakdown {name!r} is not among the header's other columns: {unused}")
                self.breakdowns.append(names[matches[0]])
        columns = {}
        for index in indices:
            is_name = AD_NAME.fullmatch(normalize_name(names[index])) and names[index] not in (self.breakdowns or ())
            columns[Column(f"{NAME if is_name else OTHER}{names[index]}", "list")] = index
        return columns

    def transform(self, batch: Batch) -> Batch:
        from learners.bandits.ad_cells import encode_labels

        if AD.key in batch.columns:
            batch.columns[AD.key] = encode_labels(batch.columns[AD.key])
        return batch


def read_ads(
    path: File,
    columns: Mapping[str, str] | None = None,
    *,
    note: Callable[[str], None] = LOGGER.warning,
    progress: Progress = ignore_progress,
) -> AdReport | Traffic | ClickTable:
    """Read a file of ads. Its columns tell which kind it is.

    Args:
        path: A file of text, Parquet or JSON lines, which may be compressed. Or a directory, a zip or a glob of them.
        columns: Header names for the keys "ad", "click", "impressions", "cost" and "propensity", where they are not
            the default ones. The name "" excludes a column. In a file with no header, a name is a position from 1.
            "breakdown" replaces the detected breakdown columns by those that it lists, separated by commas.
            "by" names a column whose values each get a report of their own, in the result's `groups`.
        note: Called with each remark for the user, such as which columns were read.
        progress: Called with the amount of a text file that has been read.

    Returns:
        For a report of counts or a log of ad and click, an `AdReport`: each ad's impressions and clicks by its name.
        `Traffic` for a log with propensities, and a `ClickTable` for a column of 0 and 1 for each ad.

    Example:
        counts = read_ads("report.csv", {"ad": "Headline"})
    """
    # These modules load pyarrow.
    from learners.bandits.ad_cells import parse_clicks
    from learners.bandits.ad_rows import build_report
    from rtbcore.data.tables.reader import read_table

    path = Path(path).expanduser()
    schema = _AdSchema(columns or {}, Notes(note))
    counts: list[Batch] = []
    traffic: list[list[np.ndarray]] = []  # about six bytes per row
    tables: list[np.ndarray] = []
    index_by_ad: dict[str, int] = {}
    for batch in read_table(select_table_files(path, list_files(path), schema.notes), schema, progress):
        ads = batch.columns.get(AD.key)
        if ads is None:
            tables.append(np.column_stack(list(batch.columns.values())).view(np.uint8))
            continue
        with prefix_errors(batch.source):
            if IMPRESSIONS.key not in batch.columns:
                batch.columns[CLICK.key] = parse_clicks(batch, CLICK)
            if PROPENSITY.key not in batch.columns:
                counts.append(batch)
            elif "" in ads.names:
                raise InputError(f"{batch.locate(ads.find_rows('')[0])}: the ad is missing")
            else:
                traffic.append([ads.renumber(index_by_ad), batch.columns[CLICK.key], batch.columns[PROPENSITY.key]])

    data_by_kind = {"counts": counts, "a log with propensities": traffic, "a click table": tables}
    kinds = [kind for kind, data in data_by_kind.items() if data]
    with prefix_errors(path):
        if len(kinds) != 1:
            raise InputError(
                f"the files hold {' and '.join(kinds)}; choose files of one kind with a glob"
                if kinds
                else "the file has a header but no rows"
            )
        if traffic:
            item, click, propensity = map(np.concatenate, zip(*traffic, strict=True))
            return Traffic(list(index_by_ad), item.astype(np.int32), click, propensity)
        if len(schema.table_labels) > 1:
            raise InputError("the click tables must all have the same ads, in the same order")
        if tables:
            return ClickTable(list(schema.table_labels.pop()), np.concatenate(tables))
    return build_report(counts, schema.metric, schema.breakdowns, schema.notes)


def _are_flags(cells: Sequence[str]) -> bool:
    nonempty = [cell for cell in cells if cell]
    return 0 < len(nonempty) <= 2 * sum(FLAG_CELL.fullmatch(cell) is not None for cell in nonempty)
