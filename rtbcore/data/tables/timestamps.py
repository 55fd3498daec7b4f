"""Parses times in their common formats to milliseconds since 1970. A bad cell raises `BadRowsError`."""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtbcore.data.tables.numbers import to_numpy
from rtbcore.data.tables.schema import MAX_SHOWN_CHARACTERS, BadRowsError
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY, HOUR, LATEST_DATE, MINUTE, SECOND, UNITS_PER_SECOND, find_zone, to_utc

# yyyyMMddHHmmssSSS may end after the day, the hour, the minute, the second or the millisecond.
DIGIT_COUNTS = (8, 10, 12, 14, 17)
DIGIT_YEARS = (1990, 2100)  # as a count since 1970, a number that starts with such a year would be after 2032
EPOCH_SECONDS = (3e8, 4e9)  # 1979 to 2096, which is narrow enough to tell the units apart
SERIAL_DAYS = (36_526, 55_000)  # 2000 to 2050, as a spreadsheet counts days
SHORT_YEAR_DIGITS = r"^[23]\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d$"  # yyMMddHHmm from 2020 on

# 31/01/2024, 1-31-24, 24.01.31 or 31-Jan-24. The year is at one end.
DATE = r"^(?P<first>\d\d?)(?P<mark>[-/.])(?P<middle>\d\d?|[A-Za-z]{3})[-/.](?P<last>\d{4}|\d\d?)(?P<rest>$|[\sT,_].*)"
DATE_ORDERS = {"dmy": r"\4-\3-\1\5", "mdy": r"\4-\1-\3\5", "ymd": r"\1-\3-\4\5"}
MIN_IMPLAUSIBLE_DAYS = 360  # the dates of one table span less, if another order of their parts lets them
FULL_DATE = r"^\d{8}T|\d{4}\D\d\d?\D+\d|[A-Za-z]{3}.*\d{4}|\d-[A-Za-z]{3}-\d\d"
HOUR_OF_DAY = r"^(?P<hour>[01]?\d|2[0-3])(?:\.0+|h|:(?P<minute>[0-5]\d)(?::00)?)?$"  # 7, 07, 7.0, 7h or 07:00
NO_ZONE = r"^[\d/.,\- ]+ \d\d?:[\d:.,]+( ?[AP]M)?$"  # much faster to match than the next
# A zone follows the time of day. A name beside an offset, as in "+0800 CST" or "GMT+0800 (China)", adds nothing.
CLOCK_AND_ZONE = (
    r"(?i)^(?P<clock>.*?(?:\d:\d\d(?::\d\d)?|T\d{4,6}|\d\s*[AP]M)(?:[.,]\d+)?(?:\s*[AP]\.?M\b\.?)?)\s*"
    r"(?:(?:GMT|UTC)?\s*(?P<offset>[+-]\d[\d:]*)(?:\s*[(\[].*[)\]]|\s+[A-Z]+|\s+[+-]\d+)?"
    r"|[(\[]?(?P<name>[A-Z][\w/+-]*)[)\]]?)?"
    r"(?P<year>\s+\d{4})?$"  # The program `date` puts it last.
)
# Only the abbreviations with one meaning. CST, IST and BST each stand for several zones.
ZONE_OFFSETS = {
    abbreviation: offset
    for offset, abbreviations in {
        "UTC": "Z UT GMT WET", "+1": "WEST CET", "+2": "CEST EET", "+3": "EEST MSK", "+8": "HKT SGT", "+9": "JST KST",
        "+10": "AEST", "+11": "AEDT", "-4": "EDT", "-5": "EST CDT", "-6": "MDT", "-7": "MST PDT", "-8": "PST",
    }.items()
    for abbreviation in abbreviations.split()
}  # fmt: skip
USE_FORMAT = 'give its format with `time_format=`, such as "%d/%m/%Y %H:%M"'

Cells: TypeAlias = pa.Array | pa.ChunkedArray


class Times(NamedTuple):
    """A column of times."""

    milliseconds: np.ndarray  # int64, since 1970
    are_utc: bool  # False if they have no zone, and so are what a local clock showed


def preparse_times(cells: pa.Array) -> pa.Array:
    """Return ISO 8601 `cells` as timestamps, which take less memory than their text, and any others unchanged."""
    if cells.type != pa.string() or not len(cells) or not re.match(r"\d{4}-", first := cells[0].as_py() or ""):
        return cells
    is_utc = first.endswith("Z") and pc.all(pc.ends_with(cells, "Z")).as_py()
    timestamps = _try_cast(cells, pa.timestamp("ns", "UTC" if is_utc else None))
    return cells if timestamps is None else timestamps


def concatenate_times(chunks: Sequence[pa.Array]) -> pa.ChunkedArray:
    """Join `chunks` of times. If their types differ, all become text."""
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [_to_text(chunk) for chunk in chunks]
    return pa.chunked_array(chunks)


def parse_times(cells: Cells, unit: str | None = None, time_format: str | None = None) -> Times:
    """Parse a whole column of timestamps, numbers or text, since a late 13/02 decides what an early 01/02 means.

    Args:
        unit: A key of `UNITS_PER_SECOND`, if the cells are numbers that count it from any start.
        time_format: The `strptime` format of the cells.
    """
    if pa.types.is_timestamp(cells.type) and not cells.null_count and unit is None:
        return _convert_timestamps(cells)
    is_numeric = pa.types.is_integer(cells.type) and not (cells.null_count or time_format)
    text = cells if is_numeric else _to_text(cells)
    numbers = None if time_format else _try_cast(text, pa.int64(), pa.float64())
    if numbers is not None:
        return _convert_numbers(_to_numpy(numbers), unit, text)
    if not time_format:
        is_number = _match(text, r"^-?\d+(\.\d*)?$")
        if unit or is_number.mean() > 0.5:
            _validate(text, ~is_number, "is no plain number", "leave `time_unit=` out" if unit else "correct it")
        if (timestamps := _try_cast(text, pa.timestamp("ns"), pa.timestamp("ns", "UTC"))) is not None:
            return _convert_timestamps(timestamps)

    # Other formats are slow to parse, and times repeat, so each is parsed once.
    distinct = text.unique()
    indices = _to_numpy(pc.index_in(text, distinct))
    try:
        times = _parse_with_format(distinct, time_format) if time_format else _parse_any_format(distinct)
    except BadRowsError as error:
        raise BadRowsError(np.flatnonzero(np.isin(indices, error.rows)), str(error)) from None
    return Times(times.milliseconds[indices], times.are_utc)


def join_date_and_time(dates: Cells, times: Cells) -> Cells:
    """Return `dates` and the times of day `times` as one column. Times that have their own date are unchanged."""
    if not re.match(r"\s*\d\d?:", _to_text(times[:1])[0].as_py()):
        return times
    days = pc.replace_substring_regex(_to_text(dates), r"[ T]00:00:00.*", "")  # A date may be stored as a midnight.
    return pc.binary_join_element_wise(days, _to_text(times), " ")


def add_hours(times: Times, hours: Cells) -> Times:
    """Return the dates `times` at the start of `hours`. Times that have their own time of day are unchanged."""
    if (times.milliseconds % DAY).any():
        return times
    text = _to_text(hours)
    distinct = text.unique()
    indices = _to_numpy(pc.index_in(text, distinct))
    _validate(text, ~_match(distinct, HOUR_OF_DAY)[indices], "is no hour from 0 to 23", "correct it")
    parts = pc.extract_regex(distinct, HOUR_OF_DAY).to_pylist()
    since_midnight = np.array([int(part["hour"]) * HOUR + int(part["minute"] or 0) * MINUTE for part in parts])
    return Times(times.milliseconds + since_midnight[indices], times.are_utc)


def _to_numpy(cells: Cells) -> np.ndarray:
    return to_numpy(cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells)


def _to_text(cells: Cells) -> Cells:
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64())  # As text, a float32 would lose digits.
    try:
        return pc.ascii_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    except pa.ArrowException:
        raise InputError(f"the time column holds {cells.type}, which cannot be read") from None


def _try_cast(cells: Cells, *types: pa.DataType) -> Cells | None:
    """Return `cells` as the first of `types` that every cell fits, or None."""
    for arrow_type in types:
        try:
            cells[:1].cast(arrow_type)  # A cast that fails is slow, so one cell is tried first.
            return cells.cast(arrow_type)
        except pa.ArrowInvalid:
            continue
    return None


def _match(text: Cells, pattern: str) -> np.ndarray:
    return _to_numpy(pc.match_substring_regex(text, pattern))


def _validate(
    cells: Cells, is_invalid: np.ndarray, cause: str, remedy: str = USE_FORMAT, is_skippable: bool = True
) -> None:
    """Raise an error for the `cells` that are invalid. If they are not `is_skippable`, the whole column is in doubt."""
    if is_invalid.any():
        cell = str(cells[int(is_invalid.argmax())].as_py())[:MAX_SHOWN_CHARACTERS]
        found = f"the time is {cell!r}, which {cause}; {remedy}," if cell else "the time is missing; fill it in,"
        message = f'{found} or drop the times with `columns={{"time": ""}}`'
        raise BadRowsError(np.flatnonzero(is_invalid), message) if is_skippable else InputError(message)


def _convert_timestamps(timestamps: Cells) -> Times:
    zone = timestamps.type.tz
    in_milliseconds = timestamps.cast(pa.timestamp("ms", zone), safe=False)  # It truncates finer units.
    return Times(_to_numpy(in_milliseconds.cast(pa.int64())), are_utc=zone is not None)


def _convert_numbers(values: np.ndarray, unit: str | None, cells: Cells) -> Times:
    """Convert digits such as 20130606000104828, or counts of a `unit`. Without one, the first value decides."""

    def is_plausible_unix_time(counts: np.ndarray, unit: str) -> np.ndarray:
        return (counts >= EPOCH_SECONDS[0] * UNITS_PER_SECOND[unit]) & (
            counts < EPOCH_SECONDS[1] * UNITS_PER_SECOND[unit]
        )

    if unit is None:
        for digit_count in DIGIT_COUNTS:
            is_exact = values.dtype.kind == "i" or digit_count < DIGIT_COUNTS[-1]  # A float64 holds 15 digits.
            if DIGIT_YEARS[0] <= values[0] / 10 ** (digit_count - len("yyyy")) < DIGIT_YEARS[1] and is_exact:
                return Times(_convert_digits(values, digit_count, cells), are_utc=False)
        if _match(_to_text(cells[:1]), SHORT_YEAR_DIGITS).all() and _match(_to_text(cells), SHORT_YEAR_DIGITS).all():
            return _convert_numbers(values + 20 * 10**10, None, cells)
        unit = next((unit for unit in UNITS_PER_SECOND if is_plausible_unix_time(values[0], unit)), None)
        if unit is None:
            cause, remedy = "could count days, seconds or steps from any start", "say which with `time_unit=`"
            if SERIAL_DAYS[0] <= values.min() and values.max() < SERIAL_DAYS[1]:
                cause = "looks like a spreadsheet's serial number of days"
                remedy = (
                    "format the column as yyyy-mm-dd hh:mm:ss and save it again (if it counts "
                    "seconds, give `time_unit=s`)"
                )
            _validate(cells, np.ones(1, bool), cause, remedy, is_skippable=False)
        assert unit is not None
        _validate(cells, ~is_plausible_unix_time(values, unit), "is not in the unit of the first time", "correct it")

    # Counts since 1970 are UTC. Any other start is taken as a local midnight, and becomes the first of 1970.
    per_second = UNITS_PER_SECOND[unit]
    _validate(
        cells, ~(np.abs(values) < LATEST_DATE / SECOND * per_second), "is thousands of years in that unit", "correct it"
    )
    if values.dtype.kind == "i" and per_second >= SECOND:
        milliseconds = values // (per_second // SECOND)  # A float is not exact for nanoseconds.
    else:
        milliseconds = np.rint(values * (SECOND / per_second)).astype(np.int64)
    return Times(milliseconds, are_utc=bool(is_plausible_unix_time(values[len(values) // 2], unit)))


def _convert_digits(values: np.ndarray, digit_count: int, cells: Cells) -> np.ndarray:
    """Convert yyyyMMddHHmmssSSS, or its first `digit_count` digits."""
    year_1000 = 10 ** (digit_count - 1)
    is_in_range = (values >= year_1000) & (values < 3 * year_1000)
    _validate(cells, ~is_in_range, f"does not have the {digit_count} digits of the first time", "correct it")
    digits = values.astype(np.int64) * 10 ** (DIGIT_COUNTS[-1] - digit_count)
    dates = digits // 10**9
    clocks = (digits - dates * 10**9).astype(np.int32)
    hour, minute, second = clocks // 10**7, clocks // 10**5 % 100, clocks // 10**3 % 100

    first_date = dates.min()  # The calendar is slow, so it is applied to the range of dates if that is shorter.
    is_range = dates.max() - first_date < len(dates)
    distinct, indices = (np.arange(first_date, dates.max() + 1), dates - first_date) if is_range else (dates, ...)
    month = distinct // 100 % 100
    month_start = ((distinct // 10**4 - 1970) * 12 + month - 1).astype("datetime64[M]")
    date = month_start.astype("datetime64[D]") + (distinct % 100 - 1)
    is_bad_date = (month < 1) | (month > 12) | (date.astype("datetime64[M]") != month_start)
    is_bad_time = (hour > 23) | (minute > 59) | (second > 60)  # 60 is a leap second.
    _validate(cells, is_bad_date[indices] | is_bad_time, "is no date and time", "correct it")
    return (date.astype(np.int64) * DAY)[indices] + (hour * HOUR + minute * MINUTE + second * SECOND + clocks % 1000)


def _call_pandas(text: pa.Array, time_format: str | None) -> np.ndarray:
    import pandas as pd

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of inferred formats
        times = pd.to_datetime(text.to_pandas(), utc=True, errors="coerce", format=time_format)
    return times.dt.tz_localize(None).to_numpy().astype("datetime64[ms]")


def _parse_with_format(text: pa.Array, time_format: str) -> Times:
    try:
        if not re.search("%[Yy]|%[cx]", time_format):
            raise ValueError("the year is missing")
        times = _call_pandas(text, time_format)
    except (ValueError, re.error) as error:
        raise InputError(f"`time_format=` is {time_format!r}, which is no valid format: {error}") from None
    _validate(text, np.isnat(times), f"does not have the format {time_format!r}", "correct `time_format=`")
    return Times(times.view(np.int64), are_utc=re.search("%[zZ]|(?<!%)Z$", time_format) is not None)


def _parse_any_format(cells: pa.Array) -> Times:
    """Parse `cells` by pandas, after their zones are removed and their dates start with the year."""
    # In 2024-01-31-14-05-00, pandas would take the minutes for an offset.
    text = pc.replace_substring_regex(cells, r"^(\d{4}-\d\d-\d\d)[-_ T](\d\d)[-._](\d\d)[-._](\d\d)", r"\1 \2:\3:\4")
    zones = pa.repeat("", len(text))
    if not _match(text, NO_ZONE).all():
        parts = pc.extract_regex(text, CLOCK_AND_ZONE)
        clock, offset, name, year = (pc.struct_field(parts, index) for index in range(4))
        text = pc.coalesce(pc.binary_join_element_wise(clock, year, ""), text)
        zones = pc.binary_join_element_wise(offset, name, "").fill_null("")
    _validate(
        cells, _match(text, r"(?i)(GMT|UTC)\s*[+-]"), "has its zone in an unusual place"
    )  # pandas flips its sign.
    text = pc.replace_substring_regex(text, DATE, _detect_date_order(cells))
    text = pc.replace_substring_regex(text, r"^(\d\d-\w+-\d\d?)\b", r"20\1")
    text = pc.replace_substring_regex(text, r"(:\d\d),(\d+)", r"\1.\2")  # 14:05:00,250
    _validate(cells, ~_match(text, FULL_DATE), "has no full date")  # pandas would fill in today's.

    times = _call_pandas(text, None)
    if (is_unparsed := np.isnat(times)).any():  # "mixed" infers each cell's own format, and is slow.
        times[is_unparsed] = _call_pandas(text.filter(is_unparsed), "mixed")
    _validate(cells, np.isnat(times), "is no date and time")

    times = times.view(np.int64)
    has_no_zone = to_numpy(pc.equal(zones, ""))
    for name in filter(None, zones.unique().to_pylist()):
        rows = to_numpy(pc.equal(zones, name))
        try:
            zone = find_zone(ZONE_OFFSETS.get(name.upper(), name))
        except InputError:
            _validate(cells, rows, f"has the unknown or ambiguous zone {name}", "write it as an offset such as +08:00")
        if zone != UTC:  # Among times in UTC, one with no zone is taken as UTC too.
            _validate(cells, has_no_zone, f"has no zone, while other times have {name}", "give each its zone")
        times[rows] = to_utc(times[rows], zone)
    return Times(times, are_utc=not has_no_zone.all())


def _detect_date_order(cells: pa.Array) -> str:
    """Return the replacement that rewrites a `DATE` as year-month-day. The dates must allow only one order."""
    is_date = _match(cells, DATE)
    fields = pc.extract_regex(cells.filter(is_date), DATE).flatten()
    dates = pa.table(fields[:4], names=list("abcd")).group_by(list("abcd")).aggregate([])
    days_by_order = {}
    for order in DATE_ORDERS:
        days = [_parse_date(order, *row.values()) for row in dates.to_pylist()]
        days_by_order[order] = [day for day in days if day is not None]
    max_count = max(map(len, days_by_order.values()))  # The dates that do not fit are reported as bad rows later.
    candidates = {order: days for order, days in days_by_order.items() if len(days) == max_count}
    if max_count and max_count < len(dates) and len(candidates) > 1:
        _validate(cells, is_date, "has the day first, while other times have the month first", is_skippable=False)
    # One order is certain if the others spread the same dates over years: 24-03-05 and 24-03-06 are consecutive days.
    spans = {order: (max(days) - min(days)).days for order, days in candidates.items() if days}
    plausible = [order for order in spans if spans[order] < max(MIN_IMPLAUSIBLE_DAYS, 2 * min(spans.values()) + 1)]
    if plausible != ["ymd"]:  # The span never decides between the day and the month.
        plausible = [order for order in spans if order != "ymd" or order in plausible]
    if "ymd" in plausible[1:] and not _match(cells, r"^\d\d-\d").any():
        plausible.remove("ymd")  # With other marks, or with the month in letters, a short year is written last.
    if len({tuple(candidates[order]) for order in plausible}) > 1:
        cause = (
            "could have the year or the day first" if "ymd" in plausible else "could have the day or the month first"
        )
        _validate(cells, is_date, cause, is_skippable=False)
    return DATE_ORDERS[plausible[0] if plausible else "dmy"]


def _parse_date(order: str, first: str, mark: str, middle: str, last: str) -> date | None:
    """Return the date whose parts are in `order`, or None if that is impossible. Nobody writes 01.02. month first."""
    year, month, day = ((first, middle, last)[order.index(part)] for part in "ymd")
    if (order == "mdy" and mark == ".") or (order == "ymd" and len(last) != 2):
        return None
    try:
        return datetime.strptime(
            f"{year} {month} {day}", f"{'%y' if len(year) < 4 else '%Y'} {'%m' if month.isdigit() else '%b'} %d"
        ).date()
    except ValueError:
        return None
