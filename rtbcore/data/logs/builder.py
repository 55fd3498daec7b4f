"""Gathers the batches of one log, applies its invariants, and builds a `Log` in time order."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rtbcore.data.logs import units, validation
from rtbcore.data.logs.leakage import find_auction_leaks
from rtbcore.data.logs.options import (
    ADVERTISER,
    AUCTION_TYPE,
    BID,
    BID_ID,
    CLICK,
    CURRENCY,
    DATE,
    FLOOR,
    HOUR,
    ID,
    LOOKALIKE,
    MIN_BID_TO_WIN,
    OTHER_PRICE,
    PCTR,
    PRICE,
    REQUEST,
    REVENUE,
    TIME,
    USER,
    VALUE,
    WON,
    matches_column_name,
)
from rtbcore.data.logs.outcomes import Outcomes, describe_bid_log, find_outcomes
from rtbcore.data.logs.schema import LogSchema
from rtbcore.data.tables.categories import GrowingArray
from rtbcore.data.tables.listing import TableFiles, get_root, parse_partition_keys
from rtbcore.data.tables.reader import map_concurrently
from rtbcore.data.tables.schema import BadRowsError, Batch, format_names, normalize_name, to_snake_case
from rtbcore.model.bid_log import attach_bid_outcomes
from rtbcore.model.log import Auction, Log, LogFacts
from rtbcore.model.personal_data import redact_personal_labels
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import HOUR as MILLISECONDS_PER_HOUR

if TYPE_CHECKING:
    from rtbcore.data.logs.features import FeatureBuilder

MAX_ROWS = 250_000_000  # a log is gathered in memory, and this many rows take gigabytes even with no features
MICROS_PER_UNIT = 10**6
MONEY_KEYS = [column.key for column in (PRICE, FLOOR, BID, MIN_BID_TO_WIN, VALUE, REVENUE)]
# The partition keys that divide a log by time, from the longest unit to the shortest.
PERIOD_UNITS = ["year", "quarter", "month", "week", "date", "dt", "ds", "day", "hour", "hr", "minute", "time"]
PERIOD_UNITS += ["timestamp", "period", "part", "batch", "chunk", "shard"]
PERIOD_KEY = re.compile(rf"(?:^|_)({'|'.join(PERIOD_UNITS)})(?:_id)?$")


class LogBuilder:
    """Call `add` with each batch of one log, and then `build`.

    Args:
        name: Identifies the log in notes: its files, or any text.
        is_archive: Whether it is iPinYou's, which is known to be unsorted and whose published counts include repeats.
    """

    def __init__(self, schema: LogSchema, name: object, is_archive: bool = False) -> None:
        self.schema = schema
        self.reading = schema.reading
        self.name = name
        self.facts = LogFacts()
        self.features: dict[str, FeatureBuilder] = {}
        self.currencies: dict[str, set[str]] = defaultdict(set)  # by column
        self._is_archive = is_archive
        self._may_have_duplicates = not is_archive
        self._arrays: dict[str, GrowingArray] = defaultdict(GrowingArray)
        self._time_chunks: dict[str, list[Any]] = defaultdict(list)  # They can only be parsed all at once.
        self._advertisers: dict[str, int] = {}
        self._auction_names: dict[str, int] = {}
        self._keys: set[str] = set()
        self._batches: list[Batch] = []  # without their columns
        self._starts = [0]  # the first row of each, and the end
        self._rng = np.random.default_rng(0)
        self._columns: dict[str, Any] = {}
        self._rows: np.ndarray | None = None  # the indices of the rows that remain, unless all do

    def add(self, batch: Batch) -> None:
        """Append the rows of `batch`."""
        if not batch.row_count:
            return
        keys = {key for key in batch.columns if not key.startswith((OTHER_PRICE, CURRENCY))}
        if self._batches and keys != self._keys:
            differences = (
                (verb, [key.rpartition(":")[2] for key in group])
                for verb, group in (("lacks", self._keys - keys), ("has", keys - self._keys))
            )
            difference = " and ".join(f"{verb} {format_names(group)}" for verb, group in differences if group)
            raise InputError(
                f"{batch.source} {difference}, "
                f"unlike {self._batches[0].source}; the files of one log need the same columns, so move one away, or "
                "choose files with a glob"
            )
        self._keys = keys
        self._starts.append(self._starts[-1] + batch.row_count)
        if self._starts[-1] > MAX_ROWS:
            raise InputError(f"the log has more than {MAX_ROWS:,} rows; divide it")
        for key, cells in batch.columns.items():
            name = key.partition(":")[2]
            if key.startswith(OTHER_PRICE):
                if not self._batches:
                    validation.validate_price_is_not_bid(batch.columns[PRICE.key], name, cells)
            elif key.startswith(CURRENCY):
                self.currencies[name].update(map(str.upper, cells.names))
                validation.validate_one_currency(self.currencies)
            elif name:
                if name not in self.features:
                    from rtbcore.data.logs.features import FeatureBuilder  # It loads compiled code.

                    self.features[name] = FeatureBuilder(name, packs_codes=self._is_archive)
                self.features[name].add(cells, self._rng)
            elif key == ADVERTISER.key:
                self._arrays[key].extend(cells.renumber(self._advertisers))
            elif key == AUCTION_TYPE.key:
                if self.schema.may_have_losses:  # In a log with every price it may hold anything.
                    self._arrays[key].extend(cells.renumber(self._auction_names))
            elif isinstance(cells, np.ndarray):
                self._arrays[key].extend(cells)
            else:
                self._time_chunks[key].append(cells)
        self._batches.append(replace(batch, columns={}))

    @property
    def has_bids(self) -> bool:
        return BID.key in self._keys

    def build(self, auction: Auction | None = None, *, is_preview: bool = False) -> Log:
        """Return the log, as of the type `auction` if it is a bid log that states none.

        A preview has no features and is not sorted, and leaves the builder usable. The final call frees its memory.
        """
        if not self._batches:
            raise InputError("the log has a header but no auctions")
        while True:
            try:
                outcomes, is_in_per_cent = self._validate(auction or self.reading.auction, is_preview)
                break
            except BadRowsError as error:
                self.schema.skip_bad_rows(len(error.rows), f"{self._locate(error.rows[0])}: {error}")
                self._remove_rows(error.rows)
        columns = dict(self._columns)
        if outcomes:
            columns |= {
                PRICE.key: outcomes.price,
                BID.key: outcomes.bid,
                WON.key: outcomes.won,
                "known": outcomes.price_known,
                AUCTION_TYPE.key: outcomes.is_first_price,
            }
            if outcomes.floor is not None:
                columns[FLOOR.key] = outcomes.floor
        if is_preview:
            return self._assemble(columns, outcomes, {})

        self._columns = {}
        order = self._find_order(columns.get(TIME.key))
        rows = self._rows if order is None else order if self._rows is None else self._rows[order]
        if order is not None:
            columns = {key: columns.pop(key).take(order) for key in list(columns)}
        features = self.features if outcomes or self.reading.features else {}
        quantities = self.reading.quantities
        is_quantity = {
            name: one.is_quantity if quantities is None else name in quantities for name, one in features.items()
        }

        def build_feature(name: str) -> tuple[str, Any, Any]:
            return (
                name,
                features[name].build(rows, is_quantity[name]),
                None if is_quantity[name] else features[name].build_labels(),
            )

        built = list(
            map_concurrently(build_feature, sorted(features))
        )  # The order of a file's columns changes no model.
        self.facts = replace(self.facts, category_labels={name: labels for name, _, labels in built if labels})
        log = self._assemble(columns, outcomes, {name: values for name, values, _ in built})
        if is_in_per_cent:
            log = units.convert_per_cent(log, self.reading, self.name)
        validation.validate_predictions(log)
        if outcomes:
            self.reading.warn(f"{self.name} is {describe_bid_log(log, WON.key in self._keys)}{outcomes.remark}")
        if self.schema.bad_row_count:
            self.reading.warn(
                f"Skipped {self.schema.bad_row_count:,} malformed rows. The first: {self.schema.first_bad_row}"
            )
        return self._remove_leaks_and_personal_data(log)

    def _validate(self, auction: Auction | None, is_preview: bool) -> tuple[Outcomes | None, bool]:
        """Check the remaining rows, and return their outcomes and whether their pCTRs are in per cent."""
        if not self._columns:
            self._columns = self._collect_columns()
        columns = self._columns
        if not len(next(iter(columns.values()))):
            raise InputError(f"no valid row is left; the first: {self.schema.first_bad_row}")
        self._parse_times()
        if self._may_have_duplicates:
            self._remove_duplicates()
            self._may_have_duplicates = False
            columns = self._columns

        click = columns.get(CLICK.key)
        outcomes = None
        if self.schema.may_have_losses and (
            PRICE.key in columns or WON.key in columns or MIN_BID_TO_WIN.key in columns
        ):
            outcomes = find_outcomes(columns, list(self._auction_names), auction, self._iterate_categories, is_preview)
        if outcomes:
            validation.validate_no_outlier_price(
                np.where(outcomes.is_first_price, outcomes.bid, outcomes.price) * outcomes.won
            )
        elif PRICE.key in columns:
            validation.validate_no_outlier_price(columns[PRICE.key])
            if BID.key in columns and validation.has_unit_mismatch(columns[BID.key], columns[PRICE.key]):
                self.reading.warn(f"{self.name}: the bids are ignored, since they are in another unit than the prices.")
                del columns[BID.key]
        elif self.reading.needs_price:
            raise InputError('the log has neither prices nor bids; name a column with `columns={"price": NAME}`')
        if click is not None and not self._is_archive:
            validation.validate_click_counts(click)
        if PCTR.key not in columns:
            return outcomes, False
        return outcomes, units.detect_per_cent(
            columns[PCTR.key], None if click is None else click > 0, outcomes and outcomes.won
        )

    def _iterate_categories(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the codes of the remaining rows for each categorical column."""
        yield from ((key, self._columns[key]) for key in (AUCTION_TYPE.key, ADVERTISER.key) if key in self._columns)
        for name, feature in sorted(self.features.items()):
            if feature.is_category:
                yield name, feature.get_row_keys()[slice(None) if self._rows is None else self._rows]

    def _collect_columns(self) -> dict[str, Any]:
        columns: dict[str, Any] = {key: array.pop_values() for key, array in self._arrays.items()}
        if BID.key in columns and np.isnan(columns[BID.key]).any():  # The column holds something else, such as ids.
            del columns[BID.key]
        if self.reading.micros:
            columns |= {
                key: np.where(columns[key] < 0, columns[key], columns[key] / MICROS_PER_UNIT)
                for key in MONEY_KEYS
                if key in columns
            }
        if TIME.key in columns:  # of iPinYou or AuctionNet, which have no zone
            self.facts = replace(self.facts, times_are_utc=False)
        if self._time_chunks:
            from rtbcore.data.tables.timestamps import concatenate_times

            columns |= {key: concatenate_times(self._time_chunks.pop(key)) for key in list(self._time_chunks)}
        elif self.reading.time_unit or self.reading.time_format:
            option = "time_unit" if self.reading.time_unit else "time_format"
            raise InputError(f'`{option}=` needs a column of times; name one with `columns={{"time": NAME}}`')
        return columns

    def _parse_times(self) -> None:
        columns = self._columns
        cells = columns.get(TIME.key, columns.get(DATE.key))
        if cells is None or isinstance(cells, np.ndarray):
            return
        from rtbcore.data.tables.timestamps import add_hours, join_date_and_time, parse_times

        if TIME.key in columns and DATE.key in columns:
            cells = join_date_and_time(columns[DATE.key], cells)
        times = parse_times(cells, self.reading.time_unit, self.reading.time_format)
        if HOUR.key in columns:
            times = add_hours(times, columns[HOUR.key])
        columns.pop(HOUR.key, None)
        columns.pop(DATE.key, None)
        columns[TIME.key] = times.milliseconds
        self.facts = replace(self.facts, times_are_utc=times.are_utc)

    def _remove_duplicates(self) -> None:
        """Drop the exact repeats of an id. With no ids, raise `InputError` if the log repeats itself."""
        columns = self._columns
        keys = [feature.get_row_keys() for feature in self.features.values()]
        values = [columns[key] for key in columns if key != ID.key] + [
            one if self._rows is None else one[self._rows] for one in keys
        ]
        ids = columns.get(ID.key)
        if ids is not None and BID_ID.key in columns:
            ids = ids * validation.HASH_MULTIPLIER + columns[BID_ID.key]
        if ids is not None and ids.any():
            if len(self._advertisers) > 1:
                ids = ids * (2 * columns[ADVERTISER.key].astype(np.uint64) + 1)
            if len(repeats := validation.find_duplicate_ids(ids, values)):
                self.reading.warn(
                    f"{self.name}: {len(repeats):,} rows repeat an earlier row with the same id, and are dropped."
                )
                self._remove_rows(repeats)
        else:
            batches = zip(self._batches, [None, *self._batches], self._starts, strict=False)
            starts = [start for batch, previous, start in batches if previous and batch.source is not previous.source]
            starts = starts if self._rows is None else self._rows.searchsorted(starts).tolist()
            times = columns.get(TIME.key)
            rows = validation.find_duplicate_run(values, times, starts)
            if rows := rows or (None if times is None else validation.find_simultaneous_duplicates(values, times)):
                raise InputError(
                    f"{self._locate(rows[1])}: the auctions repeat those from {self._locate(rows[0])}, and would count "
                    "twice; remove the rows or the file that repeats them, or choose files with a glob"
                )
        columns = self._columns
        columns.pop(BID_ID.key, None)
        if (ids := columns.pop(ID.key, None)) is not None and len(self._advertisers) > 1:
            requests = validation.number_shared_requests(ids, columns[ADVERTISER.key], columns.get(TIME.key))
            if requests is not None:
                columns[REQUEST] = requests

    def _remove_rows(self, rows: np.ndarray) -> None:
        remaining = np.delete(np.arange(self._starts[-1] if self._rows is None else len(self._rows)), rows)
        self._columns = {key: cells.take(remaining) for key, cells in self._columns.items()}
        self._rows = remaining if self._rows is None else self._rows[remaining]

    def _locate(self, row: int) -> str:
        """Return the file and the line of one of the remaining rows."""
        row = row if self._rows is None else self._rows[row]
        index = bisect_right(self._starts, row) - 1
        return f"{self._batches[index].source}: {self._batches[index].locate(row - self._starts[index])}"

    def _find_order(self, times: np.ndarray | None) -> np.ndarray | None:
        """Return the indices that sort the remaining rows chronologically, or None if they are sorted."""
        order = None
        if isinstance(self.name, TableFiles) and "=" in str(self.name.files[-1]):
            order = self._interleave_partitions(self.name, times)
        if times is not None:
            times = times if order is None else times[order]
            if (times[1:] < times[:-1]).any():
                if not self._is_archive:
                    self.reading.note(f"{self.name}: the auctions were not in time order, and have been sorted.")
                return _argsort_stably(times) if order is None else order[_argsort_stably(times)]
        return order

    def _interleave_partitions(self, files: TableFiles, times: np.ndarray | None) -> np.ndarray | None:
        """Return an order that mixes the partitions of each period at random, and keeps each one's own order.

        One after another, click=0 and click=1 would put every click into the test part.
        """
        partitions = []
        for batch in self._batches:
            keys = parse_partition_keys(batch.source, get_root(files.path))  # type: ignore[arg-type]
            matches = [(PERIOD_KEY.search(to_snake_case(name)), value) for name, value in keys.items()]
            period = sorted(
                (PERIOD_UNITS.index(match[1]), *map(int, re.findall(r"\d+", value)))
                for match, value in matches
                if match
            )
            partitions.append((tuple(period), tuple(keys.items())))
        periods = [period for period, _ in partitions]
        is_sequential = len(set(partitions)) == len(set(periods)) and periods == sorted(periods)
        if is_sequential or (times is not None and (times % MILLISECONDS_PER_HOUR).any()):
            return None
        self.reading.warn(f"{files}: no times tell how its partitions interleave, so their rows are mixed at random.")

        def rank_rows(values: list[Any]) -> np.ndarray:
            ranks = {value: rank for rank, value in enumerate(sorted(set(values)))}
            by_row = np.array([ranks[value] for value in values], np.uint16).repeat(np.diff(self._starts))
            return by_row if self._rows is None else by_row[self._rows]

        numbers = rank_rows(partitions)
        turns = numbers[np.lexsort((np.random.default_rng(0).random(len(numbers)), rank_rows(periods)))]
        order = np.empty(len(numbers), np.int64)
        order[np.argsort(turns, kind="stable")] = np.argsort(numbers, kind="stable")
        return order

    def _assemble(self, columns: dict[str, np.ndarray], outcomes: Outcomes | None, features: dict[str, Any]) -> Log:
        row_count = len(next(iter(columns.values())))
        prices = columns.get(PRICE.key, np.zeros(row_count, np.uint16))
        floor, bid, click = (columns.get(column.key) for column in (FLOOR, BID, CLICK))
        amounts = [one for one in (prices, floor, bid if outcomes else None) if one is not None]
        scale, factor = units.find_tick_scale(amounts, self.reading.per_impression)

        def get_column(key: str, dtype: type) -> np.ndarray | None:
            return columns[key].astype(dtype, copy=False) if key in columns else None

        log = Log(
            pctr=columns.get(PCTR.key, np.empty(0, np.float32)),
            price=units.to_ticks(prices, scale, factor),
            click=np.zeros(row_count, np.uint8) if click is None else (click > 0).view(np.uint8),
            time=columns.get(TIME.key),
            scale=scale,
            floor=None if floor is None else units.to_ticks(floor, scale, factor),
            user=columns.get(USER.key),
            lookalike=get_column(LOOKALIKE.key, np.float32),
            value=get_column(VALUE.key, np.float64),
            revenue=get_column(REVENUE.key, np.float64),
            request=columns.get(REQUEST),
            features=features,
            facts=replace(
                self.facts,
                has_prices=PRICE.key in columns,
                has_clicks=click is not None,
                advertisers=tuple(self._advertisers),
                paid_own_bid=outcomes.paid_own_bid if outcomes else None,
            ),
            advertiser=get_column(ADVERTISER.key, np.uint32) if len(self._advertisers) > 1 else None,
            bid=None if bid is None or outcomes else units.round_down_to_ticks(bid, scale, factor),
        )
        if outcomes is None or bid is None:
            return log
        return attach_bid_outcomes(
            log,
            units.to_ticks(bid, scale, factor),
            columns[WON.key],
            columns["known"],
            columns[AUCTION_TYPE.key],
        )

    def _remove_leaks_and_personal_data(self, log: Log) -> Log:
        """Return `log` without the features that reveal a win or a price, and without personal data in its labels."""
        kept = [name for name in log.features if matches_column_name(name, self.reading.keep)]
        candidates = [
            name for name in log.features if name not in kept and not re.search("floor|reserve|slotprice", name)
        ]
        exempt_advertisers = any(normalize_name(name) in ADVERTISER.patterns for name in kept)
        if not log.features:
            return redact_personal_labels(log, kept, exempt_advertisers)
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(find_auction_leaks, log, candidates)
            log = redact_personal_labels(log, kept, exempt_advertisers)
        if not (leaks := future.result()):
            return log
        self.reading.warn(
            f"Not kept as features, since they reveal the win or the price: {format_names(leaks)}. "
            "`keep=[NAME]` keeps one."
        )
        features = {name: feature for name, feature in log.features.items() if name not in leaks}
        labels = {name: texts for name, texts in log.facts.category_labels.items() if name in features}
        return replace(log, features=features, facts=replace(log.facts, category_labels=labels))


def _argsort_stably(times: np.ndarray) -> np.ndarray:
    """Return a stable `argsort` of `times`. Sorting each with its row in the low bits is several times as fast."""
    row_bits = len(times).bit_length()
    earliest = times.min()
    if (int(times.max()) - int(earliest)).bit_length() + row_bits >= 64:
        return np.argsort(times, kind="stable")
    keys = times - earliest
    keys <<= row_bits
    keys |= np.arange(len(times), dtype=np.int32)
    keys.sort()
    keys &= 2**row_bits - 1
    return keys
