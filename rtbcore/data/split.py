"""Splitting a single log into a training and a test log, at a fraction of its rows or at a date."""

from __future__ import annotations

import re
from datetime import date
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from rtbcore.data.logs.validation import validate_not_sorted
from rtbcore.data.store.entry import Entry
from rtbcore.model.log import Campaign, Log
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY, find_zone, format_timestamp, to_utc

Split = str | float | Fraction | date | np.datetime64  # as a user gives it, such as 0.5, "2/3" or "2024-03-09"
DEFAULT_SPLIT = Fraction(1, 2)

# Digits and exponents are bounded, since Fraction would expand 1e999999999 in full.
RATIO = re.compile(r"\d{1,30}/0*[1-9]\d{0,30}")
DECIMAL = re.compile(r"(\d{0,30}\.)?\d{1,30}([eE]-?\d\d?)?")


class SplitTime(NamedTuple):
    """The time at which the test log starts."""

    text: str  # as it was given
    time: int  # milliseconds since 1970
    is_utc: bool  # False if it was given with no zone
    timezone: str | None  # applies to whichever has no zone: this time, or the log's times


ParsedSplit = Fraction | SplitTime


def parse_split(split: Split, timezone: str | None = None) -> ParsedSplit:
    """Parse `split` as a time in `timezone`, or as an exact fraction, so that 0.29 of 100 rows is 29 and not 28."""
    text = str(split).strip()
    is_number = RATIO.fullmatch(text) or DECIMAL.fullmatch(text)
    if is_number and 0 < Fraction(text) < 1:
        return Fraction(text)

    import pyarrow as pa

    from rtbcore.data.tables.timestamps import parse_times

    try:
        times = parse_times(pa.chunked_array([[text]]))
    except (InputError, UnicodeError):
        raise InputError(
            f"`split=` is {text[:40]!r}, but must be a fraction between 0 and 1, such as 0.5 or 2/3, "
            "or a date such as 2024-03-09 or 2024-03-09T12:00"
        ) from None
    return SplitTime(text, int(times.milliseconds[0]), times.are_utc, timezone)


def resolve_train_fraction(entry: Entry, requested_split: ParsedSplit | None) -> Fraction:
    """Return the training fraction of `entry`: `requested_split`, or else the recorded one, or else the default."""
    if requested_split is not None:
        assert isinstance(entry.train, Log)
        return compute_split_fraction(requested_split, entry.train.time, entry.train.facts.times_are_utc)
    if entry.split:
        return Fraction(entry.split)
    if isinstance(entry.train, Log) and entry.train.facts.auctionnet:
        return _find_period_boundary(entry.train)
    return DEFAULT_SPLIT


def _find_period_boundary(log: Log) -> Fraction:
    """Return the fraction of `log` in the first half of its AuctionNet periods, or steps if it has one period."""
    assert log.time is not None
    for unit in (log.time // DAY, log.time):
        starts = np.flatnonzero(np.diff(unit)) + 1  # of all but the first
        if len(starts):
            return Fraction(int(starts[len(starts) // 2]), len(log))
    return DEFAULT_SPLIT


def compute_split_fraction(split: ParsedSplit, times: np.ndarray | None, times_are_utc: bool) -> Fraction:
    """Return the exact fraction of rows before `split`, given the log's `times` in milliseconds and `times_are_utc`."""
    if isinstance(split, Fraction):
        return split
    if times is None or (times[1:] < times[:-1]).any():
        raise InputError("`split=` is a date, and the log has no times in rising order; give a fraction such as 0.5")
    if split.is_utc and not times_are_utc and split.timezone is None:
        raise InputError(f"`split=` is {split.text}, but the log's times have no zone; give a date with none")

    start = split.time
    if split.timezone and split.is_utc != times_are_utc:
        zone = find_zone(split.timezone)
        if times_are_utc:
            start = to_utc(np.array([start]), zone)[0]
        else:
            times = to_utc(times, zone)
    train_row_count = int(times.searchsorted(start))
    if not 0 < train_row_count < len(times):
        raise InputError(
            f"`split=` is {split.text}, which leaves one split empty: "
            f"the log runs from {format_timestamp(times[0])} to {format_timestamp(times[-1])}"
        )
    return Fraction(train_row_count, len(times))


def validate_no_training_overlap(campaign: Campaign, entry: Entry) -> None:
    """Raise `InputError` if the test log of `campaign` overlaps the rows that the models of `entry` were fitted to."""
    log = entry.train
    if entry.test is not None or not entry.split or not isinstance(log, Log):
        return
    fitted_row_count = int(Fraction(entry.split) * len(log))
    if len(log) - len(campaign.test) < fitted_row_count:
        time_suffix = "" if log.time is None else f", up to {format_timestamp(log.time[fitted_row_count - 1])}"
        raise InputError(
            f"`split=` must be at least {entry.split}: the models of {campaign.name} have seen those rows{time_suffix}"
        )


def validate_no_split(requested_split: ParsedSplit | None, reason: str) -> None:
    """Raise `InputError` with `reason` if `requested_split` is set for data that cannot be split."""
    if requested_split is not None:
        raise InputError(f"`split=` divides a single log, but {reason}; leave `split=` out")


def split_entry(name: str, entry: Entry, requested_split: ParsedSplit | None) -> Campaign:
    """Return `entry` as the campaign `name`. A single log is split at `requested_split`, or else at its default."""
    if entry.test is not None:
        validate_no_split(requested_split, f"campaign {name} has its own test log")
        return Campaign(name, entry.train, entry.test)

    log = entry.train
    assert isinstance(log, Log)
    fraction = resolve_train_fraction(entry, requested_split)
    train_row_count = int(fraction * len(log))
    if train_row_count == 0:
        raise InputError(f"{name}: `split={fraction}` leaves none of its {len(log):,} auctions to train on")
    validate_not_sorted(log, name)
    return Campaign(name, log[:train_row_count], log[train_row_count:])
