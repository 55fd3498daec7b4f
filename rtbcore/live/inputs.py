"""Validation of the arguments that a host passes to `Live`. No function here changes any state."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rtbcore.agents.state import Outcomes
from rtbcore.data.logs.hashing import feature_code
from rtbcore.model.log import MAX_TICKS, Log, Summary, Tags
from rtbcore.model.requests import Requests
from rtbcore.protocols.days import Span
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import SECOND

BidId = str | int

# The years 1973 and 2128 in milliseconds. The current time in seconds or in microseconds lies outside.
MIN_TIME = 10**11
MAX_TIME = 5 * 10**12
MAX_DURATION_SECONDS = 10**9  # represents infinity
# `isinstance` is faster with a tuple than with a union.
FLOATS = (float, np.floating)
INTEGERS = (int, np.integer)
NUMBERS = (*INTEGERS, *FLOATS)
SCALAR_IDS = (str, *INTEGERS)
INVALID_PCTR = "a pCTR is NaN or outside 0..1, or a value is below 0"
MISSING_COST = "under second price, observe() needs the cost of each auction won"


def validate_train(train: Any) -> None:
    """Raise `InputError` unless `train` is a training log, its summary or None."""
    if not (train is None or isinstance(train, Log | Summary)):
        raise InputError(f"`train` must be a training log, such as campaign.train, not a {type(train).__name__}")


def parse_budget(budget: Any) -> int:
    """Return `budget` in whole ticks."""
    if not (isinstance(budget, NUMBERS) and 0 <= budget <= MAX_TICKS):
        raise InputError(f"the budget must be a number of ticks between 0 and 2**62, not {budget!r}")
    return int(budget)


def parse_duration(name: str, seconds: Any) -> int:
    """Convert the argument `name` from `seconds` to milliseconds."""
    if isinstance(seconds, np.timedelta64) or not (isinstance(seconds, NUMBERS) and seconds >= 0):
        raise InputError(f"`{name}=` must be a number of seconds, not {seconds!r}")
    return round(min(float(seconds), MAX_DURATION_SECONDS) * SECOND)


def parse_span(span: tuple[Any, Any] | None, protocol: Protocol) -> Span | None:
    """Return the first and the last time of `span`, which only the `protocol` daily accepts."""
    if span is None:
        return None
    if not protocol.daily:
        raise InputError(f"`span=` belongs to the protocol daily, not to {protocol.name}")
    times = parse_times(span).tolist()
    if len(times) != 2 or times[0] > times[1]:
        raise InputError(f"`span=` takes two times, the start of the bidding and then its end, not {span!r}")
    return Span(*times)


def parse_times(given: Any) -> np.ndarray:
    """Convert one time or several to an array of milliseconds since 1970."""
    times = np.atleast_1d(given)
    try:
        if times.dtype.kind not in "iuf":
            times = times.astype("datetime64[ms]").view(np.int64)
        if ((times > MIN_TIME) & (times < MAX_TIME)).all():
            return times.astype(np.int64)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"a time must be a datetime64, or milliseconds since 1970, between the years 1974 and 2127, not {given!r}"
    )


def parse_time(given: Any) -> int:
    """Convert the time of one request to milliseconds since 1970."""
    if isinstance(given, INTEGERS) and MIN_TIME < given < MAX_TIME:
        return int(given)
    times = parse_times(given)
    if times.shape != (1,):
        raise InputError(f"expected one time, not {times.size:,}")
    return int(times[0])


def parse_ids(given: Any) -> list[BidId]:
    """Convert one id or several to a list."""
    ids = list(given) if isinstance(given, list | tuple | range) else np.atleast_1d(given).tolist()
    if isinstance(given, SCALAR_IDS):
        ids = [given]
    for id in ids:
        if not isinstance(id, SCALAR_IDS):
            raise InputError(f"an id is a string or an integer, not {id!r}")
    return [str(id) if isinstance(id, str) else int(id) for id in ids]


def parse_requests(
    pctr: Any, time: Any, features: Mapping[str, Any] | None, floor: Any, lookalike: Any, segments: Mapping[str, Any]
) -> Requests:
    """Convert the arguments of `Live.bid` to columns. `segments` are keyed by the feature that they replace."""
    columns = {name.lower(): _parse_feature(name, values) for name, values in (features or {}).items()}
    columns |= {name.lower(): _hash_segments(values) for name, values in segments.items()}
    pctr = _copy_column("pctr", pctr)
    if pctr is None or not ((pctr >= 0) & (pctr <= 1)).all():
        raise InputError(INVALID_PCTR)
    floor = _copy_column("floor", floor)
    if floor is not None:  # Both types are compiled in advance.
        floor = floor.astype(np.float64 if floor.dtype.kind == "f" else np.int64)
    time = None if time is None else parse_times(time)
    lookalike = _copy_column("lookalike", lookalike)
    others = (time, floor, lookalike, *columns.values())
    if pctr.ndim != 1 or any(isinstance(column, np.ndarray) and column.shape != pctr.shape for column in others):
        raise InputError("pctr and the requests' other columns must be one-dimensional and of equal length")
    return Requests(pctr.astype(np.float32), columns, time, floor, lookalike)


def broadcast_outcomes(count: int, *columns: Any) -> list[np.ndarray]:
    """Broadcast each of the arguments of `Live.observe` to `count` entries."""
    try:
        return [np.broadcast_to(column, count) for column in columns]
    except ValueError as error:
        raise InputError(f"observe() takes an outcome for each of the last {count:,} bids, or each id") from error


def parse_cost(cost: Any, offer: int, first_price: bool) -> int:
    """Return the ticks paid for a win: `cost`, which may exceed the `offer`, or under first price by default that."""
    if type(cost) is int and 0 <= cost <= MAX_TICKS:  # the most frequent case, and the fastest to test
        return cost
    if cost is None:
        if not first_price:
            raise InputError(MISSING_COST)
        return offer
    if not (isinstance(cost, NUMBERS) and 0 <= cost <= MAX_TICKS and cost == int(cost)):
        raise InputError(f"the cost of a won auction must be a whole number of ticks from 0 to 2**62, not {cost!r}")
    return int(cost)


def parse_outcomes(
    requests: Requests, bids: np.ndarray, won: Any, cost: Any, click: Any, first_price: bool
) -> Outcomes:
    """Convert the arguments of `Live.observe` to the outcomes of an array of `bids`."""
    if cost is None:
        if not first_price and np.any(won):
            raise InputError(MISSING_COST)
        cost = np.fmax(bids, 0)
    won, cost, click = broadcast_outcomes(len(bids), won, cost, click)
    won = won.astype(bool)
    costs = cost[won]
    if costs.dtype.kind not in "iuf" or not ((costs >= 0) & (costs <= MAX_TICKS) & (costs % 1 == 0)).all():
        costs = [parse_cost(one, 0, first_price=False) for one in costs.tolist()]  # It names the invalid cost.
    paid = np.zeros(len(bids), np.int64)
    paid[won] = costs
    return Outcomes(requests, bids, won, paid, clicks=won & click.astype(bool), click_known=won)


def _copy_column(name: str, values: Any) -> np.ndarray | None:
    """Copy `values`, since an agent may read them after the host has reused its array."""
    if values is None:
        return None
    column = np.array(values, ndmin=1)
    if column.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not values of type {column.dtype}")
    return column


def _parse_feature(name: str, values: Any) -> np.ndarray | Tags:
    if isinstance(values, Tags):
        return values
    column = np.array(values, ndmin=1)
    if column.dtype.kind in "UO" and all(isinstance(text, str) for text in column.flat):
        return np.array([feature_code(text) for text in column.flat], np.uint32).reshape(column.shape)
    if column.dtype.kind not in "iuf":
        raise InputError(f'the feature {name!r} must hold texts, codes or quantities; a missing one is "", 0 or NaN')
    return column.astype(np.float32 if column.dtype.kind == "f" else np.uint32)


def _hash_segments(segments: Any) -> np.ndarray:
    """Return a code for each of `segments`. A cold start only distinguishes them, so any names are valid."""
    names = np.atleast_1d(segments)
    if names.dtype.kind in "iu":
        return names.astype(np.uint64)
    return np.array([zlib.crc32(str(name).encode()) for name in names.ravel()], np.uint32).reshape(names.shape)
