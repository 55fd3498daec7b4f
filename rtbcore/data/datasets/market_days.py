"""Lazy reading of AuctionNet's period files as market days."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from rtbcore.data.tables.listing import TableFiles, list_files, select_table_files
from rtbcore.data.tables.schema import LOGGER, Batch, Column, Header, Notes, Schema
from rtbcore.data.tables.sources import Source, get_size, get_uncompressed_name, prefix_errors
from rtbcore.model.market_day import STEPS_PER_DAY, Advertiser, LazyMarketDays, MarketDay
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File
from rtbcore.utils.jit import jit


def _make_index_column(name: str, high: int) -> Column:
    return Column(name, "integer", (name.lower(),), f"a whole number from 0 to {high:,}", high=high)


# The bounds let a step and a pvIndex share one int64, and limit the day length that a mistyped step can cause.
PERIOD = _make_index_column("deliveryPeriodIndex", high=10**6)
STEP = _make_index_column("timeStepIndex", high=10**4)
AUCTION = _make_index_column("pvIndex", high=10**14)
ADVERTISER = _make_index_column("advertiserNumber", high=10**14)
CATEGORY = _make_index_column("advertiserCategoryIndex", high=10**14)
BUDGET = Column("budget", "number", ("budget",), "a number between 1e-9 and 1e15", low=1e-9)
TARGET = BUDGET._replace(name="CPAConstraint", patterns=("cpaconstraint",))
PCTR = Column("pValue", "number", ("pvalue",), "a number between 0 and 1", high=1, percent=1)
SIGMA = PCTR._replace(name="pValueSigma", patterns=("pvaluesigma",))
REQUIRED = (PERIOD, STEP, AUCTION, ADVERTISER, BUDGET, TARGET, PCTR)
DAILY_CONSTANTS = (BUDGET, TARGET, CATEGORY)  # of an advertiser

PERIOD_FILE = re.compile(r"period[-_]?(\d+)\..*")
SMALL_FILE_BYTES = 2**23  # a file of up to this size is scanned for its periods, whatever its name
MAX_CELLS = 250_000_000  # advertisers × auctions: ten of AuctionNet's days, and 2 GB with the sigmas
KEYS_PER_STEP = int(AUCTION.high) + 1  # an auction's key is its step × this + its pvIndex, which may restart each step
NO_ROW = -1


class _MarketSchema(Schema):
    """AuctionNet's columns for a competition, of which only `selected` are read."""

    columns = (*REQUIRED, CATEGORY, SIGMA)

    def __init__(self, selected: Sequence[Column], notes: Notes) -> None:
        super().__init__({}, notes)
        self._selected = selected

    def select_columns(self, header: Header) -> dict[Column, int]:
        indices = self.match_columns(header.names, self.columns)
        if missing := [column.name for column in REQUIRED if column not in indices]:
            raise InputError(
                f"the file is not one of AuctionNet's period files: it has no header with {', '.join(missing)}"
            )
        return {column: index for column, index in indices.items() if column in self._selected}

    def get_error_hint(self, column: Column) -> str:
        return "rename all but one"


def read_market_days(path: File, *, note: Callable[[str], None] = LOGGER.warning) -> Sequence[MarketDay]:
    """Return AuctionNet's period files as a `MarketDay` for each delivery period, in order. The data is simulated.

    Headers are checked at once. A day's rows are read and checked each time that it is indexed, and no day is kept,
    so retain one that you need again. Rows may be in any order, and an advertiser with no row for an auction has
    a pCTR of 0 there. A day's advertisers times its auctions may be at most 250 million, ten times AuctionNet's.

    Args:
        path: A file of text, Parquet or JSON lines, which may be compressed. Or a directory, a zip or a glob of them.
        note: Called with each remark for the user, such as which files were ignored.

    Example:
        for day in read_market_days("traffic/period-*.csv"):
            print(day.number, day.auctions)
    """
    path = Path(path).expanduser()
    notes = Notes(note)
    files_by_period = defaultdict(list)
    for file in select_table_files(path, list_files(path), notes).files:
        # A large file that is named after the period of its first rows is not scanned further.
        name_match = PERIOD_FILE.fullmatch(get_uncompressed_name(file))
        periods: set[int] = set()
        for batch in _read_batches(file, path, [PERIOD], notes):
            periods.update(np.unique(batch.columns[PERIOD.key]).tolist())
            if name_match and periods == {int(name_match[1])} and get_size(file) > SMALL_FILE_BYTES:
                break
        for period in periods:
            files_by_period[period].append((file, periods))
    if not files_by_period:
        raise InputError(f"{path}: the data has a header but no auctions")
    origin = f"AuctionNet's simulated periods {{numbers}} in {path}"
    return LazyMarketDays(
        sorted(files_by_period), partial(_read_day, path, notes, dict(files_by_period)), origin=origin
    )


def _read_batches(file: Source, path: Path, columns: Sequence[Column], notes: Notes) -> Iterator[Batch]:
    from rtbcore.data.tables.reader import read_table  # It loads pyarrow.

    return read_table(TableFiles([file], path), _MarketSchema(columns, notes))


def _read_day(
    path: Path, notes: Notes, files_by_period: dict[int, list[tuple[Source, set[int]]]], period: int
) -> MarketDay:
    builder = _DayBuilder(period)
    for file, known_periods in files_by_period[period]:
        with prefix_errors(file):
            for batch in _read_batches(file, path, _MarketSchema.columns, notes):
                periods = batch.columns[PERIOD.key]
                if (periods != period).any():
                    if others := set(np.unique(periods).tolist()) - known_periods:
                        raise InputError(
                            f"the file is named after period {period}, but holds period {min(others)} too; rename it"
                        )
                    batch = batch.take(np.flatnonzero(periods == period))
                if batch.row_count:
                    builder.add(
                        {
                            column: batch.columns[column.key]
                            for column in _MarketSchema.columns
                            if column.key in batch.columns
                        }
                    )
    with prefix_errors(path):
        return builder.build()


class _KeyIndex:
    """Assigns consecutive numbers from 0 to keys, in the order of their first occurrence."""

    def __init__(self) -> None:
        self.keys = np.empty(0, np.int64)  # sorted
        self.numbers = np.empty(0, np.int32)  # of each key

    def __len__(self) -> int:
        return len(self.keys)

    def assign_numbers(self, keys: np.ndarray) -> np.ndarray:
        """Return the number of each of `keys`, assigning numbers to new ones."""
        numbers = _find_numbers(keys, self.keys, self.numbers)
        is_new = numbers == NO_ROW
        if is_new.any():
            new_keys, new_key_of_row = np.unique(keys[is_new], return_inverse=True)
            new_numbers = len(self) + np.arange(len(new_keys), dtype=np.int32)
            numbers[is_new] = new_numbers[new_key_of_row]
            indices = np.searchsorted(self.keys, new_keys)
            self.keys = _insert_sorted(self.keys, indices, new_keys)
            self.numbers = _insert_sorted(self.numbers, indices, new_numbers)
        return numbers


def _insert_sorted(old: np.ndarray, indices: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Insert `new` into `old` at `indices`. A sorted file only appends, which is several times as fast."""
    return np.append(old, new) if indices[0] == len(old) else np.insert(old, indices, new)


@jit()
def _find_numbers(keys: np.ndarray, known: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the entry of `numbers` for each of `keys` in the sorted array `known`, or `NO_ROW`."""
    found = np.full(len(keys), NO_ROW, np.int32)
    index = 0
    for row, key in enumerate(keys):
        # In a sorted file, a row has the key of the row above or the next one.
        if index + 1 < len(known) and known[index + 1] == key:
            index += 1
        elif index == len(known) or known[index] != key:
            index = int(np.searchsorted(known, key))
        if index < len(known) and known[index] == key:
            found[row] = numbers[index]
    return found


class _DayBuilder:
    """Call `add` with each batch of a period's rows, and then `build`. Rows are not kept, only the day's own tables."""

    def __init__(self, period: int) -> None:
        self._period = period
        self._advertisers = _KeyIndex()
        self._auctions = _KeyIndex()
        # By the numbers of advertiser and auction, with capacity to grow.
        self._has_row = np.zeros((0, 0), np.bool_)
        self._tables: dict[Column, np.ndarray] = {}
        self._constants = {column: np.empty(0) for column in DAILY_CONSTANTS}  # by the advertiser's number

    def add(self, batch: dict[Column, np.ndarray]) -> None:
        """Add the rows of `batch`. Raise `InputError` for a duplicate, or for a change in `DAILY_CONSTANTS`."""
        probabilities = [column for column in (PCTR, SIGMA) if column in batch]
        if not self._tables:
            self._tables = {column: np.zeros((0, 0), np.float32) for column in probabilities}
        if probabilities != list(self._tables):
            raise InputError(f"only some of the files of period {self._period} have a {SIGMA.name} column")

        advertisers = self._advertisers.assign_numbers(batch[ADVERTISER])
        auctions = self._auctions.assign_numbers(batch[STEP] * KEYS_PER_STEP + batch[AUCTION])
        self._grow_tables()
        self._validate_constants(batch, advertisers)
        cells = advertisers.astype(np.int64) * self._has_row.shape[1] + auctions
        duplicate_row = _mark_cells(self._has_row.reshape(-1), cells)
        if duplicate_row != NO_ROW:
            raise InputError(
                f"{self._describe_advertiser(batch, duplicate_row)} has two rows for {AUCTION.name} "
                f"{int(batch[AUCTION][duplicate_row])} of step {int(batch[STEP][duplicate_row])}; remove one"
            )
        for column, table in self._tables.items():
            table.reshape(-1)[cells] = batch[column]

    def build(self) -> MarketDay:
        """Return the day, with advertisers in the order of their numbers, and auctions in that of step and pvIndex."""
        if len(self._advertisers) < 2:
            raise InputError(
                f"period {self._period} has only one advertiser, and a competition needs two or more. "
                "A replay takes the rows of one"
            )
        self._has_row = np.zeros((0, 0), np.bool_)
        advertisers = tuple(
            Advertiser(
                number=int(name),
                category=int(self._constants[CATEGORY][number]),
                budget=float(self._constants[BUDGET][number]),
                max_cpc=float(self._constants[TARGET][number]),
            )
            for name, number in zip(self._advertisers.keys, self._advertisers.numbers, strict=True)
        )
        steps = max(STEPS_PER_DAY, int(self._auctions.keys[-1]) // KEYS_PER_STEP + 1)
        return MarketDay(
            number=self._period,
            advertisers=advertisers,
            pctr=self._pop_sorted(PCTR),
            step_starts=np.searchsorted(self._auctions.keys, np.arange(steps + 1) * KEYS_PER_STEP),
            pctr_sigma=self._pop_sorted(SIGMA) if SIGMA in self._tables else None,
        )

    def _grow_tables(self) -> None:
        advertisers = len(self._advertisers)
        auctions = len(self._auctions)
        if advertisers * auctions > MAX_CELLS:
            raise InputError(
                f"period {self._period} has at least {advertisers:,} advertisers and {auctions:,} auctions, but their "
                f"product may be at most {MAX_CELLS:,}; keep fewer of either"
            )
        rows, columns = self._has_row.shape
        shape = (_compute_capacity(advertisers, rows), _compute_capacity(auctions, columns))
        if shape != (rows, columns):
            self._has_row = _pad_table(self._has_row[:advertisers], shape)
            for column in self._tables:
                self._tables[column] = _pad_table(self._tables[column][:advertisers], shape)

    def _validate_constants(self, batch: dict[Column, np.ndarray], advertisers: np.ndarray) -> None:
        for column, known in self._constants.items():
            values = batch.get(column, np.zeros(len(advertisers), np.uint16))  # a file may have no categories
            if len(known) < len(self._advertisers):
                _, first_rows = np.unique(advertisers, return_index=True)
                new_rows = first_rows[advertisers[first_rows] >= len(known)]
                known = self._constants[column] = np.append(known, values[new_rows])
            differs = known.take(advertisers) != values
            if differs.any():
                row = int(differs.argmax())
                raise InputError(
                    f"{self._describe_advertiser(batch, row)} has the {column.name} "
                    f"{known[advertisers[row]]:.15g} and also "
                    f"{values[row]:.15g}, but it must stay the same all day"
                )

    def _describe_advertiser(self, batch: dict[Column, np.ndarray], row: int) -> str:
        return f"in period {self._period}, advertiser {int(batch[ADVERTISER][row])}"

    def _pop_sorted(self, column: Column) -> np.ndarray:
        """Remove and sort the table of `column`, so that sorting needs memory for only one more."""
        table = self._tables.pop(column)
        sorted_table = np.empty((len(self._advertisers), len(self._auctions)), np.float32)
        for row, number in zip(sorted_table, self._advertisers.numbers, strict=True):
            row[:] = table[number].take(self._auctions.numbers)
        return sorted_table


def _compute_capacity(required_size: int, capacity: int) -> int:
    """Return `capacity`, or 1.5 × `required_size` if that does not fit, to amortize copying."""
    return capacity if capacity >= required_size else required_size * 3 // 2


def _pad_table(table: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    padded = np.zeros(shape, table.dtype)  # capacity that is not written to takes no memory
    padded[: table.shape[0], : table.shape[1]] = table
    return padded


@jit()
def _mark_cells(is_marked: np.ndarray, cells: np.ndarray) -> int:
    """Mark `cells` in turn. Return the index of the first that was marked already, or NO_ROW."""
    for row, cell in enumerate(cells):
        if is_marked[cell]:
            return row
        is_marked[cell] = True
    return NO_ROW
