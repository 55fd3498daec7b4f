"""Bid requests: the part of an auction that a bidder observes before it bids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from rtbcore.model.log import Log, Tags


@dataclass(frozen=True, eq=False)
class Requests:
    """A batch of bid requests, as columns, without prices or clicks. `requests[start:stop]` returns a slice."""

    pctr: np.ndarray  # float32
    # By name, as in a `Log`: uint32 codes, float32 quantities (NaN if missing), or tags.
    features: Mapping[str, np.ndarray | Tags] = field(default_factory=dict)
    time: np.ndarray | None = None  # milliseconds since 1970
    floor: np.ndarray | None = None  # ticks
    lookalike: np.ndarray | None = None  # each user's similarity to the training users who clicked
    logged_bid: np.ndarray | None = None  # the logging bidder's bid, in ticks
    # In a mixed log, uint8: 1 for a first-price auction, 0 for second price. Otherwise see `task.rules.first_price`.
    first_price: np.ndarray | None = None

    @classmethod
    def of(cls, log: Log) -> Requests:
        """Return the requests of `log`, such as `task.log`, to fit a model on the inputs that an agent receives."""
        pctr = log.pctr if len(log.pctr) == len(log) else np.full(len(log), np.nan, np.float32)  # NaN if unscored
        return cls(pctr, log.features, log.time, log.floor, log.lookalike, log.bid, log.first_price)

    def with_pctr(self, pctr: np.ndarray) -> Requests:
        """Return the same requests with `pctr` replaced."""
        return Requests(pctr, self.features, self.time, self.floor, self.lookalike, self.logged_bid, self.first_price)

    def __len__(self) -> int:
        return len(self.pctr)

    def __getitem__(self, rows: slice) -> Requests:
        def slice_column(column: np.ndarray | None) -> np.ndarray | None:
            return None if column is None else column[rows]

        return Requests(
            pctr=self.pctr[rows],
            features={name: feature[rows] for name, feature in self.features.items()},
            time=slice_column(self.time),
            floor=slice_column(self.floor),
            lookalike=slice_column(self.lookalike),
            logged_bid=slice_column(self.logged_bid),
            first_price=slice_column(self.first_price),
        )
