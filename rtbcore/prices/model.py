"""`PriceModel`: the distribution of the market price, given a request's features, its floor and its pCTR."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rtbcore.model.log import Log
from rtbcore.model.requests import Requests
from rtbcore.prices.distribution import PriceBins
from rtbcore.prices.pctr_level import PctrLevel
from rtbcore.prices.ranges import PriceRanges, get_competitor_ranges, get_price_ranges
from rtbcore.prices.tree import Tree, grow_tree
from rtbcore.utils.caching import cache_on_instance
from rtbcore.utils.errors import InputError

MAX_FIT_ROWS = 500_000  # sample size for a longer log: a hundred rows for each of the smallest groups
MAX_SHARE_BELOW_FLOOR = 0.05  # floors are not binding if a larger share of prices and winning bids is below them
# The names of the extra feature columns. A log's own feature names are lower case, so they cannot collide.
PCTR = "pCTR"
FLOOR = "Floor"
AUCTION_TYPE = "Auction type"


@dataclass(frozen=True, eq=False)
class PriceModel:
    """A decision tree that assigns requests to groups, with a price distribution for each. Prices are in ticks.

    It learns from logs with every price and from both kinds of bid log. Where the log's prices respect its floors, the
    distributions are those of the highest competing bid, and a request's price is the maximum of that and its floor.

    Example:
        >>> model = PriceModel.fit(campaign.train)
        >>> model.win_chance(Requests.of(campaign.test), bids=70)
    """

    bins: PriceBins
    tree: Tree
    has_binding_floors: bool
    share_below_floor: float  # of the prices at or below their floor; real logs have a few such
    mean_log_pctr: float  # of the training requests

    @classmethod
    def fit(cls, log: Log, *, pooled: bool = False) -> PriceModel:
        """Fit a model to `log`. With `pooled`, ignore the features, so that all requests share one histogram."""
        log.require_prices()
        if len(log) == 0:
            raise InputError("log has 0 rows; a price model needs at least one auction")
        log = log.sample(MAX_FIT_ROWS, with_features=True)
        ranges = get_price_ranges(log)
        bins = PriceBins.from_ranges(ranges)
        has_binding_floors = False
        share_below_floor = 0.0
        if log.floor is not None and not pooled:
            below_floor_count = np.count_nonzero(ranges.high < log.floor)
            has_binding_floors = bool(below_floor_count <= MAX_SHARE_BELOW_FLOOR * np.count_nonzero(log.floor))
            at_most_floor_count = np.count_nonzero(ranges.high <= log.floor)
            share_below_floor = (below_floor_count + 0.5) / (at_most_floor_count + 1)  # Jeffreys' estimate
            if has_binding_floors:
                ranges = get_competitor_ranges(ranges, log.floor)
        columns = {} if pooled else _get_feature_columns(Requests.of(log))
        tree = grow_tree(columns, ranges, bins)
        return cls(bins, tree, has_binding_floors, share_below_floor, PctrLevel.from_pctr(log.pctr).mean_log)

    @property
    def features(self) -> tuple[str, ...]:
        """The features that the tree splits on, the most informative first."""
        return self.tree.features

    @cached_property
    def cdf(self) -> np.ndarray:
        """By group, the total probability of the bins below each bin; the last column covers all bins."""
        return np.pad(self.tree.probabilities.cumsum(axis=1), ((0, 0), (1, 0)))

    def assign_groups(self, requests: Requests) -> np.ndarray:
        """Return the group index of each of `requests`."""
        return self.tree.assign_nodes(_get_feature_columns(requests), len(requests))

    def estimate_pctr_level(self, pctr: np.ndarray) -> float:
        """Return the ratio of the geometric mean of `pctr` to that in training.

        A new click model changes this ratio but not the prices, so divide requests' pCTRs by it before prediction.
        """
        return PctrLevel.from_pctr(pctr).get_ratio_to(self.mean_log_pctr)

    def get_binding_floors(self, requests: Requests) -> np.ndarray | None:
        """Return the floors of `requests` if the model treats them as lower bounds on the price, or else None."""
        return requests.floor if self.has_binding_floors else None

    def win_chance(self, requests: Requests, bids: np.ndarray | int) -> np.ndarray:
        """Return the probability that each request's price is at most its bid in `bids` (whole ticks).

        Only price bins that the bid covers entirely count.
        """
        bids = np.asarray(bids, np.int64)
        probabilities = self.cdf[self.assign_groups(requests), self.bins.find_bin(bids + 1)]
        floor = self.get_binding_floors(requests)
        return probabilities if floor is None else np.where(bids >= floor, probabilities, 0.0)

    def predict_median_price(self, requests: Requests) -> np.ndarray:
        """Return the start, in ticks, of the bin that contains the median price of each of `requests`."""
        median_bins = np.count_nonzero(self.cdf[:, 1:] < 0.5, axis=1)
        medians = self.bins.starts[median_bins][self.assign_groups(requests)]
        floor = self.get_binding_floors(requests)
        return medians if floor is None else np.maximum(medians, floor)

    def compute_likelihood(self, requests: Requests, prices: PriceRanges) -> np.ndarray:
        """Return for each of `requests` the probability of its exact price, or of its censored range, in `prices`."""
        groups = self.assign_groups(requests)
        floor = self.get_binding_floors(requests)
        if floor is None:
            return self._compute_range_probability(groups, prices)
        probabilities = self._compute_range_probability(groups, get_competitor_ranges(prices, floor))
        probabilities[prices.high < floor] *= self.share_below_floor
        probabilities[prices.known & (prices.high == floor)] *= 1 - self.share_below_floor
        return probabilities

    def _compute_range_probability(self, groups: np.ndarray, prices: PriceRanges) -> np.ndarray:
        # A difference of sums would lose a single price's small probability to rounding.
        probabilities = self.tree.probabilities[groups, self.bins.find_bin(prices.low)] * self.bins.get_share_at(
            prices.low
        )
        censored_rows = np.flatnonzero(~prices.known)
        up_to_high = self._interpolate_cdf(groups[censored_rows], prices.high[censored_rows] + 1)
        below_low = self._interpolate_cdf(groups[censored_rows], prices.low[censored_rows])
        probabilities[censored_rows] = np.maximum(up_to_high - below_low, probabilities[censored_rows])
        return probabilities

    def _interpolate_cdf(self, groups: np.ndarray, prices: np.ndarray) -> np.ndarray:
        bins = self.bins.find_bin(prices)
        within_bin = self.tree.probabilities[groups, bins] * self.bins.get_share_below(prices)
        return self.cdf[groups, bins] + within_bin


@cache_on_instance  # a comparison fits many agents to one log
def get_price_model(log: Log) -> PriceModel:
    """Return `PriceModel.fit(log)`, cached for the lifetime of `log`."""
    return PriceModel.fit(log)


def _get_feature_columns(requests: Requests) -> dict[str, np.ndarray]:
    columns = {name: feature for name, feature in requests.features.items() if isinstance(feature, np.ndarray)}
    columns[PCTR] = requests.pctr
    if requests.floor is not None:
        columns[FLOOR] = requests.floor.astype(np.float64)
    if requests.first_price is not None:
        columns[AUCTION_TYPE] = requests.first_price.astype(np.float32)
    return columns
