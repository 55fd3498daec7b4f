"""Auction logs in memory: read-only columns, a training summary, and the campaign that pairs them.

Prices, costs and budgets are integer ticks, so that sums are exact. `scale` ticks make one unit of the log's own
prices: a log with the price 0.25 holds it as 25 ticks at a scale of 100.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rtbcore.stats.row_sampling import sample_row_indices
from rtbcore.utils.errors import InputError

MAX_TICKS = 2**62  # the limit of any price, cost or budget, so that a sum of two fits 64 bits

# The price that the winner pays: the market price, its own bid, or the one that `Log.first_price` gives for the row.
Auction = Literal["second", "first", "mixed"]

# The fields of `Log` that are arrays with a value for each auction.
MONEY_COLUMNS = ("value", "revenue")
BID_COLUMNS = ("bid", "won", "price_known", "first_price")
ADVERTISER_COLUMNS = ("advertiser", "request", "logged_advertiser", "logged_value_ratio")
COLUMNS = (
    "pctr",
    "price",
    "click",
    "time",
    "floor",
    "user",
    "lookalike",
    *ADVERTISER_COLUMNS,
    *BID_COLUMNS,
    *MONEY_COLUMNS,
)


@dataclass(frozen=True, eq=False)
class Tags:
    """A multi-valued feature in CSR layout: row i has `values[offsets[i] : offsets[i + 1]]`."""

    offsets: np.ndarray  # int64, of length row count + 1
    values: np.ndarray  # uint32 codes

    def __getitem__(self, rows: slice) -> Tags:
        """Return the consecutive `rows`. They share `values`, so their offsets need not start at 0."""
        row_count = len(self.offsets) - 1
        start, stop, step = rows.indices(row_count)
        if step != 1:
            raise ValueError(f"rows has step {step}, but tags can only be sliced with step 1")
        stop = max(start, stop)  # An empty slice still has one offset.
        return Tags(self.offsets[start : stop + 1], self.values)

    def where(self, mask: np.ndarray) -> Tags:
        """Return a copy of the rows where `mask` is true."""
        counts = np.diff(self.offsets)
        values = self.values[self.offsets[0] : self.offsets[-1]]
        return Tags(np.append(0, np.cumsum(counts[mask])), values[np.repeat(mask, counts)])

    def repeat_rows(self, repeat_counts: np.ndarray) -> Tags:
        """Return a copy with row i repeated `repeat_counts[i]` times."""
        counts = np.repeat(np.diff(self.offsets), repeat_counts)
        offsets = np.append(0, np.cumsum(counts))
        shifts = offsets[:-1] - np.repeat(self.offsets[:-1], repeat_counts)
        return Tags(offsets, self.values[np.arange(offsets[-1]) - np.repeat(shifts, counts)])


@dataclass(frozen=True, eq=False)
class CategoryLabels:
    """The labels of one feature's most frequent values. They are decoded on demand, so a stored log opens fast."""

    encoded: np.ndarray  # uint8: a JSON object that maps each code to its label

    @classmethod
    def from_mapping(cls, label_by_code: Mapping[int, str]) -> CategoryLabels:
        """Encode `label_by_code`."""
        return cls(np.frombuffer(json.dumps(dict(label_by_code)).encode(), np.uint8))

    def decode(self) -> dict[int, str]:
        """Return the labels by code."""
        try:
            return {int(code): str(label) for code, label in json.loads(self.encoded.tobytes()).items()}
        except (ValueError, AttributeError):
            raise InputError("the stored labels of this feature are damaged; import the campaign again") from None


class DeliveryPeriod(NamedTuple):
    """One advertiser's delivery period in an AuctionNet file."""

    advertiser: str
    number: int
    first_time: int  # milliseconds, as in `Log.time`
    last_time: int
    # In money. Each is empty if the file has no value, and holds the minimum and the maximum if rows disagree.
    budgets: tuple[float, ...]
    targets: tuple[float, ...]  # for the cost per conversion


@dataclass(frozen=True)
class LogFacts:
    """The metadata of a log. Slices inherit it, and the store saves it."""

    # False if the timestamps had no time zone. They are then local to the zone of the replay.
    times_are_utc: bool = True
    non_clicks_kept: float = 1.0  # the negative sampling rate: the fraction of non-click rows that were retained
    pctr_found_in_per_cent: bool = False  # whether the file's pCTRs were detected as percentages and divided by 100
    has_prices: bool = True  # False for a click log, whose `price` is all zeros. It serves click models only
    has_clicks: bool = True  # False for a log with no click column, whose `click` is all zeros
    advertisers: tuple[str, ...] | None = None  # the names in its advertiser column; None if they were not recorded
    # By categorical feature. They only label tables, and are stored beside the features.
    category_labels: Mapping[str, CategoryLabels] = field(default_factory=dict, compare=False, repr=False)
    labels_are_screened: bool = False  # whether `category_labels` and `advertisers` were checked for personal data
    auction: Auction | None = None  # the auction type of a bid log
    no_bid_rows: int = 0  # how many requests with no bid were left out of this split
    paid_own_bid: float | None = None  # the fraction of a bid log's wins whose cost in the file equals the bid
    prices_filled: bool = False  # whether a bid log's censored prices have been imputed
    value_unit: float | None = None  # in a replay on `value`, the money that corresponds to 1 in `pctr`
    auctionnet: tuple[DeliveryPeriod, ...] = ()  # empty unless the log comes from AuctionNet


@dataclass(frozen=True, eq=False)
class Log:
    """Auctions in chronological order, as read-only columns. `log[start:stop]` shares their memory.

    The constructor does not validate its columns; `Log.of` does.
    A code is a hash of a cell's text, and so is the same in every file; 0 is a missing value.
    """

    pctr: np.ndarray  # float32; empty in a stored log that has none yet
    price: np.ndarray  # the market price in ticks, in the narrowest integer type that holds them
    click: np.ndarray  # uint8: 1 for a click
    time: np.ndarray | None = None  # int64 milliseconds since 1970
    scale: int = 1  # ticks in one unit of the log's own prices; a power of ten
    floor: np.ndarray | None = None  # the reserve price in ticks, in the narrowest integer type that holds them
    user: np.ndarray | None = None  # uint32 codes
    lookalike: np.ndarray | None = None  # float32: each user's similarity to the training users who clicked
    # Request attributes by name: uint32 codes, float32 quantities (NaN if missing), or tags.
    features: Mapping[str, np.ndarray | Tags] = field(default_factory=dict)
    facts: LogFacts = LogFacts()
    advertiser: np.ndarray | None = None  # uint32 indices into `facts.advertisers`, if that has several names
    # The logging bidder's columns. A log with `won` is a bid log, and has all three: see `rtbcore.model.bid_log`.
    bid: np.ndarray | None = None  # the logged bid in ticks, in the narrowest integer type that holds them
    won: np.ndarray | None = None  # uint8; the click is known only where it is 1
    price_known: np.ndarray | None = None  # uint8; where it is 0, `price` is a bound or an estimate of the market price
    # Money for one impression, in the currency of spend.
    value: np.ndarray | None = None  # float64: the expected revenue. Agents bid on this instead of the pCTR
    revenue: np.ndarray | None = None  # float64: the realized revenue. Like the click, it is known only for wins
    first_price: np.ndarray | None = None  # uint8: 1 for a first-price auction. Only if `facts.auction` is "mixed"
    # uint32: equal in the rows of a request that advertisers share, or else 0. A loaded campaign has one row of each.
    request: np.ndarray | None = None
    # In a bid log whose shared requests were merged, the logged bid may have been another advertiser's.
    logged_advertiser: np.ndarray | None = None  # uint32, like `advertiser`: who made the logged bid
    logged_value_ratio: np.ndarray | None = None  # float32: that advertiser's valuation, over the one in `values`

    def __post_init__(self) -> None:
        # Agents must not change the training log that they get, and Numba compiles once more for writable arrays.
        for name in COLUMNS:
            column = getattr(self, name)
            if column is not None:
                view = np.ascontiguousarray(column).view(np.ndarray)  # the caller's own array stays writable
                view.flags.writeable = False
                object.__setattr__(self, name, view)

    @classmethod
    def of(cls, pctr: ArrayLike, price: ArrayLike, click: ArrayLike, time: ArrayLike | None = None) -> Log:
        """Create a log from arrays, which are validated and copied to the types that replay fastest.

        Args:
            pctr: Each auction's predicted click probability, from 0 to 1.
            price: Its market price, as a whole number. For decimal prices, pass a DataFrame to `read_log`.
            click: 1 if its impression was clicked, or else 0.
            time: When it happened in UTC, as datetimes or as milliseconds since 1970.

        Example:
            >>> Log.of(pctr=[0.002, 0.25], price=[70, 6], click=[0, 1]).cost
            76
        """
        pctr = np.asarray(pctr)
        price = np.asarray(price)
        click = np.asarray(click)
        milliseconds = None if time is None else np.asarray(time, "datetime64[ms]").view(np.int64)

        shapes = {column.shape for column in (pctr, price, click, milliseconds) if column is not None}
        if pctr.ndim != 1 or len(shapes) > 1:
            raise InputError(
                f"pctr, price, click and time must be one-dimensional and of equal length; got shapes {sorted(shapes)}"
            )
        if price.dtype.kind not in "iu":  # signed or unsigned integers
            raise InputError(f"price must hold integer ticks, not {price.dtype}")
        _validate_rows("pctr", pctr, (pctr >= 0) & (pctr <= 1), "between 0 and 1")
        _validate_rows("price", price, (price >= 0) & (price <= MAX_TICKS), "between 0 and 2**62")
        _validate_rows("click", click, (click == 0) | (click == 1), "0 or 1")
        if price.sum(dtype=np.float64) > MAX_TICKS:  # an integer sum could overflow
            raise InputError("the prices sum to more than 2**62 ticks")
        return cls(pctr.astype(np.float32), downcast_ticks(price), click.astype(np.uint8), milliseconds)

    def __len__(self) -> int:
        return len(self.price)

    def __getitem__(self, rows: Any) -> Log:
        columns = {name: column[rows] for name in COLUMNS if (column := getattr(self, name)) is not None}
        features = {name: feature[rows] for name, feature in self.features.items()}
        return Log(**columns, scale=self.scale, features=features, facts=self.facts)

    def where(self, mask: np.ndarray) -> Log:
        """Return a copy of the auctions where `mask` is true. A log without tags also accepts row indices."""
        columns = {name: column for name in COLUMNS if (column := getattr(self, name)) is not None and len(column)}
        features = {
            name: feature.where(mask) if isinstance(feature, Tags) else feature[mask]
            for name, feature in self.features.items()
        }
        return replace(self, **{name: column[mask] for name, column in columns.items()}, features=features)

    def repeat_rows(self, repeat_counts: np.ndarray) -> Log:
        """Return a copy with auction i repeated `repeat_counts[i]` times, which may be 0."""
        columns = {name: column for name in COLUMNS if (column := getattr(self, name)) is not None and len(column)}
        features = {
            name: feature.repeat_rows(repeat_counts) if isinstance(feature, Tags) else feature.repeat(repeat_counts)
            for name, feature in self.features.items()
        }
        return replace(
            self, **{name: column.repeat(repeat_counts) for name, column in columns.items()}, features=features
        )

    def require_prices(self, name: str = "the log") -> None:
        """Raise `InputError` for a click log, whose auctions would all appear free. `name` identifies the log."""
        if not self.facts.has_prices:
            raise InputError(
                f"{name} is a click log with no prices, so nothing can be bid on it. "
                'If its file has prices, import it again with `columns={"price": NAME}`'
            )

    def require_clicks(self, purpose: str, name: str = "the log") -> None:
        """Raise `InputError` if there is no click column. `purpose` names what needs one, and `name` this log."""
        if not self.facts.has_clicks:
            raise InputError(
                f"{purpose} needs clicks, but {name} has no click column. "
                'If its file has one, read or import it again with `columns={"click": NAME}`'
            )

    def sample(self, max_count: int, *, with_features: bool = False) -> Log:
        """Return a seeded random sample of at most `max_count` auctions, in their order.

        It has no features, unless `with_features` is true: then it has all but the tags.
        """
        features = {
            name: feature for name, feature in self.features.items() if with_features and not isinstance(feature, Tags)
        }
        log = replace(self, features=features)
        return log if len(log) <= max_count else log.where(sample_row_indices(len(log), max_count))

    @property
    def auctions(self) -> int:
        """The row count. `Summary` has the same attribute."""
        return len(self)

    @cached_property
    def clicks(self) -> int:
        """The number of clicks over all auctions."""
        return int(np.count_nonzero(self.click))

    @cached_property
    def cost(self) -> int:
        """The sum of all market prices, in ticks."""
        return int(self.price.sum(dtype=np.int64))

    @property
    def is_bid_log(self) -> bool:
        """Whether this is one bidder's record, with click labels only for its wins."""
        return self.won is not None

    @cached_property
    def has_unknown_prices(self) -> bool:
        """Whether some values in `price` are censored or imputed."""
        return self.price_known is not None and not self.price_known.all()

    @cached_property
    def max_price(self) -> int:
        """The maximum market price, in ticks."""
        return int(self.price.max(initial=0))

    @cached_property
    def logged_cost(self) -> int:
        """The total cost that the logging bidder of a bid log paid, in ticks."""
        return int(self.compute_logged_costs().sum(dtype=np.int64))

    def compute_logged_costs(self) -> np.ndarray:
        """Return what the logging bidder of a bid log paid for each auction, in ticks: 0 for a loss."""
        assert self.bid is not None and self.won is not None
        return np.where(self.is_first_price, self.bid, self.price) * self.won

    def compute_logged_pctrs(self) -> np.ndarray:
        """Return the pCTR that the logging bidder of a bid log won in each auction: 0 for a loss."""
        assert self.won is not None
        return self.pctr * (self.won if self.logged_value_ratio is None else self.won * self.logged_value_ratio)

    @property
    def is_first_price(self) -> np.ndarray:
        """The read-only mask of the first-price auctions, whatever `facts.auction` is."""
        if self.first_price is None:
            return np.broadcast_to(self.facts.auction == "first", len(self))
        return self.first_price.view(bool)

    @property
    def values(self) -> np.ndarray:
        """Each auction's valuation: its `value` if the log has that column, and otherwise its pCTR."""
        return self.pctr if self.value is None else self.value

    @cached_property
    def pctr_sum(self) -> float:
        """The expected clicks of winning every auction."""
        return float(self.pctr.sum(dtype=np.float64))

    @cached_property
    def is_sorted_by_time(self) -> bool:
        """Whether `time` is non-decreasing. True for a log without times."""
        return self.time is None or bool((self.time[1:] >= self.time[:-1]).all())


@dataclass(frozen=True, eq=False)
class Summary:
    """The totals of a training log, as in an `info.json`. They suffice for agents that need no rows."""

    auctions: int
    clicks: int
    cost: int  # ticks
    price_counts: np.ndarray | None = None  # a histogram over integer prices in the log's own unit, from 0
    scale: int = 1  # ticks in one unit of the log's own prices


@dataclass(frozen=True, eq=False)
class Campaign:
    """A training split and a test split: the input of a replay. Different scales are converted to the finer one."""

    name: str
    train: Log | Summary | None  # the data that an agent is fitted to
    test: Log  # the auctions that it bids on
    source: Literal["real", "simulated"] = "real"

    @property
    def is_from_auctionnet(self) -> bool:
        """Whether either split comes from AuctionNet."""
        return has_auctionnet_data(self.train, self.test)

    @property
    def is_synthetic(self) -> bool:
        """Whether it is a synthetic campaign from `simulate`."""
        return self.source == "simulated" and not self.is_from_auctionnet

    def __post_init__(self) -> None:
        if self.is_from_auctionnet:
            object.__setattr__(self, "source", "simulated")
        if self.train is not None and self.train.scale != self.test.scale:
            scale = find_common_scale(self.train, self.test)
            object.__setattr__(self, "train", rescale_ticks(self.train, scale, self.name))
            object.__setattr__(self, "test", rescale_ticks(self.test, scale, self.name))


SplitData = TypeVar("SplitData", bound=Log | Summary | None)


def has_auctionnet_data(*splits: Log | Summary | None) -> bool:
    """Return whether any of `splits` comes from AuctionNet."""
    return any(isinstance(split, Log) and split.facts.auctionnet for split in splits)


def downcast_ticks(price: np.ndarray) -> np.ndarray:
    """Copy the non-negative ticks `price` to the narrowest of three types, since the kernel is memory-bound."""
    max_ticks = int(price.max(initial=0))
    if max_ticks < 2**16:
        return price.astype(np.uint16)
    if max_ticks < 2**31:
        return price.astype(np.int32)
    return price.astype(np.int64)


def convert_to_log_unit(ticks: Any, scale: int) -> Any:
    """Convert `ticks`, a number or an array, to the log's price unit of `scale` ticks. At scale 1 integers stay."""
    return ticks if scale == 1 else ticks / scale


def find_common_scale(*splits: Log | Summary | None) -> int:
    """Return the largest scale of `splits`, to which all convert exactly."""
    return max(split.scale for split in splits if split is not None)


def rescale_ticks(split: SplitData, scale: int, log_name: object) -> SplitData:
    """Convert `split` to `scale` ticks per price unit, which is at least its own. `log_name` is for errors."""
    if split is None or split.scale == scale:
        return split
    factor = scale // split.scale
    validate_tick_total(split.cost * factor, scale, log_name)
    if isinstance(split, Log):
        floor = None if split.floor is None else _multiply_ticks(split.floor, factor, scale, log_name)
        bid = None if split.bid is None else _multiply_ticks(split.bid, factor, scale, log_name)
        return replace(
            split, price=_multiply_ticks(split.price, factor, scale, log_name), floor=floor, bid=bid, scale=scale
        )
    return replace(split, cost=split.cost * factor, scale=scale)


def _multiply_ticks(ticks: np.ndarray, factor: int, scale: int, log_name: object) -> np.ndarray:
    validate_tick_total(int(ticks.max(initial=0)) * factor, scale, log_name)
    return downcast_ticks(ticks.astype(np.int64) * factor)


def validate_tick_total(ticks: float, scale: int, log_name: object = None) -> None:
    """Raise `InputError` if the price sum `ticks`, at `scale`, exceeds `MAX_TICKS`. `log_name` is for the message."""
    if ticks > MAX_TICKS:
        prefix = f"{log_name}: " if log_name else ""
        raise InputError(
            f"{prefix}the prices sum to more than 2**62 ticks of {1 / scale:g}; "
            "round them to fewer decimals or give them in a larger unit"
        )


def _validate_rows(name: str, column: np.ndarray, is_valid: np.ndarray, expected: str) -> None:
    """Raise `InputError` for the first row of `column` where `is_valid` is false."""
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise InputError(f"{name}[{row}] is {column[row]}, but must be {expected}")
