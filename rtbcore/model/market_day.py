"""One day of traffic for many advertisers: the input of a competition, as a `Log` is of a replay."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, overload

import numpy as np

STEPS_PER_DAY = 48  # AuctionNet's advertisers may change their bids every half hour
STEP_MILLISECONDS = 30 * 60 * 1000


class Advertiser(NamedTuple):
    """One advertiser's budget and target for a day."""

    number: int
    category: int
    budget: float  # money
    max_cpc: float  # the soft target for the cost per conversion, in money; exceeding it lowers the score


@dataclass(frozen=True, eq=False)
class MarketDay:
    """Each advertiser's valuation of each auction of a day. All supported markets are simulated."""

    number: int  # AuctionNet's delivery period
    advertisers: tuple[Advertiser, ...]
    # The conversion probability, AuctionNet's `pValue`: float32, of shape (advertisers, auctions).
    pctr: np.ndarray
    step_starts: np.ndarray  # step t holds the auctions from `step_starts[t]` up to `step_starts[t + 1]`; int64
    pctr_sigma: np.ndarray | None = None  # `pValueSigma`, shaped like `pctr`, where the source has it
    dynamics: str | None = None  # the argument of `simulated_market`; None for a day from any other source

    @property
    def auctions(self) -> int:
        return self.pctr.shape[1]

    @property
    def steps(self) -> int:
        return len(self.step_starts) - 1

    def step(self, t: int) -> slice:
        """Return the auctions of step `t`, as a slice of the columns of `pctr`."""
        return slice(int(self.step_starts[t]), int(self.step_starts[t + 1]))


@dataclass(frozen=True, eq=False, repr=False)
class LazyMarketDays(Sequence[MarketDay]):
    """Market days that are read or generated on each index access, without caching. Slicing loads none."""

    numbers: Sequence[int]
    make_day: Callable[[int], MarketDay]  # takes a day's number
    origin: str  # the template of `repr`, with the placeholder {numbers}

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index: int) -> MarketDay: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | slice) -> MarketDay | Self:
        if isinstance(index, slice):
            return replace(self, numbers=self.numbers[index])
        return self.make_day(self.numbers[index])

    def __iter__(self) -> Iterator[MarketDay]:
        return map(self.make_day, self.numbers)  # `Sequence.__iter__` retains each day while it loads the next.

    def __repr__(self) -> str:
        return f"<{self.origin.replace('{numbers}', str(list(self.numbers)), 1)}>"
