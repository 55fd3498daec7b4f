"""Calendar days in a time zone, their division into episodes of equal duration, and the traffic per episode.

Times are milliseconds since 1970.
"""

from bisect import bisect_right
from datetime import datetime, time, timedelta, tzinfo
from typing import NamedTuple

import numpy as np

from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit_inner
from rtbcore.utils.time_zones import DAY, EARLIEST_DATE, HOUR, LATEST_DATE, SECOND, format_timestamp

MAX_DAYS = 3660  # ten years; each day is a flight, also an empty one

# Rows at either end of a log are outliers if they are few, and separated from the rest by an exceptionally long gap.
MAX_OUTLIER_SHARE_OF_DAY = 0.25
MAX_OUTLIER_SHARE_OF_LOG = 0.05
MAX_PLACEHOLDER_SHARE = 0.2  # of the log's rows, which may share a placeholder timestamp such as 1970-01-01
MIN_OUTLIER_GAP = 6 * HOUR  # A shorter gap may be a night without traffic.
OUTLIER_GAP_FACTOR = 2  # times the longest gap in the rest of the log, which may close at night or for weekends


class Span(NamedTuple):
    """The times of a log's first and last auction."""

    first: int
    last: int


def find_inlier_span(times: np.ndarray) -> Span:
    """Return the span of the ascending `times`, excluding a few outliers far before or after the rest."""
    median_time = times[len(times) // 2]
    day_start, day_end = times.searchsorted([median_time - DAY // 2, median_time + DAY // 2])
    rows_per_day = day_end - day_start
    max_mistyped = min(max(MAX_OUTLIER_SHARE_OF_DAY * rows_per_day, 1), MAX_OUTLIER_SHARE_OF_LOG * len(times))
    tied_end_rows = max(times.searchsorted(times[0], "right"), len(times) - times.searchsorted(times[-1]))
    has_placeholders = 1 < tied_end_rows <= MAX_PLACEHOLDER_SHARE * len(times)
    max_outliers = max(int(max_mistyped), int(tied_end_rows)) if has_placeholders else int(max_mistyped)
    head = times[: max_outliers + 1]
    tail = times[-max_outliers - 1 :]
    if max(head[-1] - head[0], tail[-1] - tail[0]) < MIN_OUTLIER_GAP:
        return Span(int(times[0]), int(times[-1]))

    max_inlier_gap = np.diff(times[max_outliers:-max_outliers]).max()
    outlier_gap = max(MIN_OUTLIER_GAP, OUTLIER_GAP_FACTOR * max_inlier_gap)
    first = head[1:][np.diff(head) >= outlier_gap].max(initial=times[0])
    last = tail[:-1][np.diff(tail) >= outlier_gap].min(initial=times[-1])
    return Span(int(first), int(last))


def compute_day_edges(first: int, last: int, zone: tzinfo, episodes: int) -> np.ndarray:
    """Return the episode boundaries in `zone` of each day from timestamp `first` to `last`.

    The shape is (days, `episodes` + 1). A day with a daylight saving transition has shorter or longer episodes.
    """
    if not (EARLIEST_DATE < first <= last < LATEST_DATE and last - first < MAX_DAYS * DAY):
        raise InputError(
            f"the protocol daily takes times that span at most {MAX_DAYS:,} days, "
            f"and these run from {format_timestamp(first)} to {format_timestamp(last)}"
        )
    first_date = datetime.fromtimestamp(first // SECOND, zone).date()
    last_date = datetime.fromtimestamp(last // SECOND, zone).date()
    day_count = (last_date - first_date).days + 1
    dates = (first_date + timedelta(day) for day in range(day_count + 1))  # one more, whose midnight ends the last day
    midnights = np.array([SECOND * int(datetime.combine(date, time(), zone).timestamp()) for date in dates])
    day_starts = midnights[:-1, None]
    day_lengths = np.diff(midnights)[:, None]
    return day_starts + day_lengths * np.arange(episodes + 1) // episodes


def find_covered_episodes(day: list[int], span: Span) -> range:
    """Return the indices of the episodes of `day`, a row of `compute_day_edges`, that overlap `span`."""
    episodes = len(day) - 1
    first = bisect_right(day, span.first) - 1
    end = bisect_right(day, span.last)
    return range(max(first, 0), min(end, episodes))


@jit_inner()
def prorate_budget(budget: int, weight: int, whole_weight: int) -> int:
    """Return `budget` × `weight` / `whole_weight` in ticks, rounded down. Compiled code calls it too."""
    if weight == whole_weight:
        return budget
    quotient, remainder = divmod(budget, whole_weight)  # so that no product overflows
    return quotient * weight + int(float(remainder) * weight / whole_weight)


def mask_logged_episodes(auctions: np.ndarray, covered: list[range]) -> np.ndarray:
    """Return a mask by day and episode of the episodes that a log covers on its non-empty days.

    Args:
        auctions: The auction counts, by day and episode.
        covered: The episodes of each day, from `find_covered_episodes`.
    """
    is_logged = np.zeros(auctions.shape, bool)
    for day, episodes in enumerate(covered):
        is_logged[day, episodes.start : episodes.stop] = auctions[day].any()
    return is_logged


def compute_mean_traffic(auctions: np.ndarray, covered: list[range]) -> np.ndarray:
    """Return the mean auction count of each episode of a day. The arguments are as in `mask_logged_episodes`."""
    day_counts = mask_logged_episodes(auctions, covered).sum(axis=0)
    means = auctions.sum(axis=0) / np.maximum(day_counts, 1)
    has_data = day_counts > 0
    return np.where(has_data, means, means[has_data].mean())
