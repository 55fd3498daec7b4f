"""Time zone lookup, and conversion between local time and UTC. Times are in milliseconds."""

import contextlib
import re
import zoneinfo
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np

from rtbcore.utils.errors import InputError

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
QUARTER_HOUR = 15 * MINUTE  # UTC offsets change only at its multiples
UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # by the name of a unit
# About the years 855 and 6429, well within what `datetime` holds.
EARLIEST_DATE = -(2**45)
LATEST_DATE = 2**47
OFFSET = re.compile(r"(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>[01]?\d)(?::?(?P<minutes>[0-5]\d))?")


def find_zone(name: str) -> tzinfo:
    """Return the time zone for `name`: a case-insensitive IANA name, or an offset such as +08:00 or UTC-5."""
    if name.upper() == "UTC":
        return UTC
    if match := OFFSET.fullmatch(name.upper()):
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
        return timezone(offset if match["sign"] == "+" else -offset)
    with contextlib.suppress(KeyError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    for candidate in zoneinfo.available_timezones():
        if candidate.lower() == name.lower().replace(" ", "_"):
            return zoneinfo.ZoneInfo(candidate)
    raise InputError(f"unknown time zone {name!r}: give a name such as Asia/Shanghai, or an offset such as +08:00")


def to_utc(local_times: np.ndarray, zone: tzinfo) -> np.ndarray:
    """Convert `local_times`, in milliseconds in `zone`, to UTC.

    An ambiguous time resolves to its first occurrence. A nonexistent time is shifted forward by the skipped hour.
    """
    if isinstance(zone, timezone):  # a fixed offset
        return local_times - _get_utc_offset(0, zone)
    days = local_times // DAY
    is_new_day = np.append(True, days[1:] != days[:-1])  # avoids sorting every row
    segment_starts: list[int] = []  # The offset is constant within a segment.
    for midnight in (np.unique(days[is_new_day]) * DAY).tolist():
        has_transition = _get_utc_offset(midnight, zone) != _get_utc_offset(midnight + DAY, zone)
        segment_starts += range(midnight, midnight + DAY, QUARTER_HOUR if has_transition else DAY)
    offsets = np.array([_get_utc_offset(start, zone) for start in segment_starts])
    return local_times - offsets[np.searchsorted(segment_starts, local_times, side="right") - 1]


def to_local(times: np.ndarray, zone: tzinfo) -> np.ndarray:
    """Convert `times`, in UTC milliseconds, to local time in `zone`."""
    import pandas as pd

    timestamps = pd.DatetimeIndex(times.clip(EARLIEST_DATE, LATEST_DATE).view("datetime64[ms]"), tz=UTC)
    return timestamps.tz_convert(zone).tz_localize(None).to_numpy().view(np.int64)


def format_timestamp(time: int) -> str:
    """Format `time`, in milliseconds, as 2024-01-31 14:05:00."""
    return str(np.datetime64(int(time) // SECOND, "s")).replace("T", " ")


def _get_utc_offset(local_time: int, zone: tzinfo) -> int:
    """Return the UTC offset of `zone` at `local_time`, both in milliseconds."""
    clamped_time = min(max(local_time, EARLIEST_DATE), LATEST_DATE)
    local_datetime = datetime(1970, 1, 1, tzinfo=zone) + timedelta(milliseconds=clamped_time)
    return (local_datetime.utcoffset() or timedelta()) // timedelta(milliseconds=1)
