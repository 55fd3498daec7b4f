"""One group's price distribution: Turnbull's estimator, with shrinkage towards the parent group's distribution.

Expectation-maximization distributes each censored row over its range by the current estimate, and then re-estimates
the distribution, until convergence.

A price that the group has paid several times keeps its own probability mass. All other rows only reweight the parent's
distribution smoothly, so a small group inherits its parent's spikes, and shifts their mass towards its own rows.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.model.log import MAX_TICKS
from rtbcore.prices.ranges import PriceRanges
from rtbcore.utils.jit import jit, jit_inner

PARENT_ROWS = 5.0  # the weight of the parent's distribution, in pseudo-rows
SPIKE_DISCOUNT = 2.0  # this many of the rows at one price count as noise, and only reweight the parent
KERNEL_BANDWIDTH = 0.03  # in log price: the distance at which a row's weight decays to 1 / e
LOG_OFFSET = 0.1  # times the median price; added before taking logs, so that the lowest bins are neighbours too
MAX_ITERATIONS = 200  # fully censored data converge slowly, and later iterations only fit noise
MIN_PROBABILITY = 1e-30  # of any bin, since probabilities are divisors
CONVERGENCE_TOLERANCE = 1e-4  # converged once an iteration moves less probability mass than this

# A row is counted at its exact bin, at its upper bound, or at its lower bound.
COUNT_KINDS = EXACTLY, AT_MOST, AT_LEAST = range(3)
BIN_RATIO = 1.025  # ratio of consecutive bin starts: a bid that is off by half a bin loses almost nothing
MAX_GEOMETRIC_BINS = 400  # prices that span more than four powers of ten get wider bins
TAIL_FRACTION = 0.0005  # this fraction of the rows in each tail gets no fine bins
HEADROOM = 2  # the bins extend by this factor beyond those quantiles, in case the price level shifts
# A spike is a recurring price, such as a floor or a competitor's fixed bid. It gets its own bin.
MAX_SPIKES = 300  # the number of distinct prices in iPinYou
MIN_SPIKE_ROWS = 3
MIN_SPIKE_SHARE = 1e-4


class PriceBins(NamedTuple):
    """Bin k holds the prices from `starts[k]` to just below `starts[k + 1]`. The last is unbounded."""

    starts: np.ndarray  # ticks, ascending from 0
    median_bound: float  # the median of the observed prices and censoring bounds; sets the model's scale

    @classmethod
    def from_ranges(cls, ranges: PriceRanges) -> "PriceBins":
        """Create geometric bins that cover `ranges`, and one bin for each spike among their known prices."""
        bounds = ranges.get_finite_bounds()
        positive = bounds[bounds > 0] if bounds.any() else np.ones(1)
        low_quantile, median, high_quantile = np.quantile(positive, [TAIL_FRACTION, 0.5, 1 - TAIL_FRACTION])
        first = max(low_quantile / HEADROOM**3, 1)  # extra headroom: a bid log's wins give no lower bound
        last = min(high_quantile * HEADROOM, MAX_TICKS) + 1
        count = min(math.ceil(math.log(last / first, BIN_RATIO)), MAX_GEOMETRIC_BINS)
        geometric = np.geomspace(first, last, count + 1).round().astype(np.int64)
        spikes = _find_spikes(ranges.low[ranges.known])
        return cls(np.unique(np.concatenate([[0], geometric, spikes, spikes + 1])), float(median))

    @property
    def max_prices(self) -> np.ndarray:
        """The highest price of each bin but the last."""
        return self.starts[1:] - 1

    def find_bin(self, prices: np.ndarray) -> np.ndarray:
        """Return the bin index of each of `prices`, in ticks."""
        return (np.searchsorted(self.starts, prices, side="right") - 1).astype(np.int16)

    def get_share_at(self, prices: np.ndarray) -> np.ndarray:
        """Return each of `prices`' share of its bin's probability: uniform, or inverse-square in the last bin."""
        bins = self.find_bin(prices)
        widths = np.append(np.diff(self.starts), 1)
        prices = np.maximum(prices, 1).astype(np.float64)
        return np.where(bins < len(self.starts) - 1, 1 / widths[bins], self.starts[-1] / prices / (prices + 1))

    def get_share_below(self, prices: np.ndarray) -> np.ndarray:
        """Return the share of its bin's probability that lies below each of `prices`, in ticks."""
        bins = self.find_bin(prices)
        widths = np.append(np.diff(self.starts), 1)
        in_last = 1 - self.starts[-1] / np.maximum(prices, 1)
        return np.where(bins < len(self.starts) - 1, (prices - self.starts[bins]) / widths[bins], in_last)


def _find_spikes(known_prices: np.ndarray) -> np.ndarray:
    prices, counts = np.unique(known_prices, return_counts=True)
    mode_indices = np.argsort(-counts, kind="stable")[:MAX_SPIKES]
    min_rows = max(MIN_SPIKE_ROWS, MIN_SPIKE_SHARE * len(known_prices))
    return prices[mode_indices[counts[mode_indices] >= min_rows]]


def compute_root_prior(bins: PriceBins) -> np.ndarray:
    """Return the prior probability of each of `bins`, which determines the estimate where a log has no data.

    The prior is the win curve b / (c + b) of Zhang et al., with the median price as c.
    """
    survival = bins.median_bound / (bins.median_bound + bins.starts)
    return np.maximum(-np.diff(np.append(survival, 0.0)), MIN_PROBABILITY)


def compute_kernel_decays(bins: PriceBins) -> np.ndarray:
    """Return the smoothing kernel's decay factor between each pair of adjacent `bins`."""
    positions = np.log(bins.starts + LOG_OFFSET * bins.median_bound)
    return np.exp(-np.diff(positions) / KERNEL_BANDWIDTH)


@jit()
def count_rows(counts: np.ndarray, groups: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Add rows to `counts`, which is indexed by group, kind of count and bin.

    Args:
        groups: Each row's group index.
        low: Each row's lowest possible bin.
        high: Each row's highest possible bin. If the two differ, `low` is the first bin or `high` the last.
    """
    for row, group in enumerate(groups):
        if low[row] == high[row]:
            counts[group, EXACTLY, low[row]] += 1
        elif low[row] == 0:
            counts[group, AT_MOST, high[row]] += 1
        else:
            counts[group, AT_LEAST, low[row]] += 1


@jit()
def fit_distribution(parent: np.ndarray, counts: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Estimate the probability of each bin in a group of rows.

    Args:
        parent: The parent group's probabilities.
        counts: The group's counts, from `count_rows`.
        decays: From `compute_kernel_decays`.
    """
    bin_count = len(parent)
    exactly = counts[EXACTLY]
    at_most = counts[AT_MOST]
    at_least = counts[AT_LEAST]
    known_count = censored_count = spike_count = 0.0  # Loops compile much faster than `sum` and `copy`.
    spike_rows = np.empty(bin_count)
    probabilities = np.empty(bin_count)
    for k in range(bin_count):
        spike_rows[k] = max(exactly[k] - SPIKE_DISCOUNT, 0.0)
        spike_count += spike_rows[k]
        known_count += exactly[k]
        censored_count += at_most[k] + at_least[k]
        probabilities[k] = parent[k]
    total_weight = known_count + censored_count + PARENT_ROWS
    smooth_parent = _smooth_weights(parent, decays)

    for _ in range(MAX_ITERATIONS if censored_count else 1):
        rows_by_bin = _distribute_censored_rows(probabilities, at_most, at_least)
        for k in range(bin_count):
            rows_by_bin[k] += exactly[k] - spike_rows[k] + PARENT_ROWS * parent[k]
        reweighted = _smooth_weights(rows_by_bin, decays)
        reweighted_sum = 0.0
        for k in range(bin_count):
            reweighted[k] *= parent[k] / smooth_parent[k]
            reweighted_sum += reweighted[k]
        normalizer = (total_weight - spike_count) / reweighted_sum
        total_change = 0.0
        for k in range(bin_count):
            probability = (spike_rows[k] + reweighted[k] * normalizer) / total_weight
            total_change += abs(probability - probabilities[k])
            probabilities[k] = max(probability, MIN_PROBABILITY)
        if total_change < CONVERGENCE_TOLERANCE:
            break
    return probabilities


@jit_inner()
def _distribute_censored_rows(probabilities: np.ndarray, at_most: np.ndarray, at_least: np.ndarray) -> np.ndarray:
    """Return the expected censored rows per bin (the E-step), from their counts by upper and by lower bound."""
    bin_count = len(probabilities)
    rows = np.empty(bin_count)
    rows_per_mass = np.empty(bin_count)  # of the ranges that end, or in the second pass start, at each bin

    mass_below = 0.0
    for k in range(bin_count):
        mass_below += probabilities[k]
        rows_per_mass[k] = at_most[k] / mass_below
    running_sum = 0.0
    mass_above = 0.0
    for k in range(bin_count - 1, -1, -1):
        running_sum += rows_per_mass[k]
        rows[k] = running_sum * probabilities[k]
        mass_above += probabilities[k]
        rows_per_mass[k] = at_least[k] / mass_above
    running_sum = 0.0
    for k in range(bin_count):
        running_sum += rows_per_mass[k]
        rows[k] += running_sum * probabilities[k]
    return rows


@jit_inner()
def _smooth_weights(weights: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Smooth `weights` with a two-sided exponential kernel, whose factors between adjacent bins are `decays`."""
    sums = np.empty(len(weights))
    sums[0] = weights[0]
    for k in range(1, len(weights)):
        sums[k] = weights[k] + sums[k - 1] * decays[k - 1]
    upper_sum = 0.0
    for k in range(len(weights) - 2, -1, -1):
        upper_sum = (upper_sum + weights[k + 1]) * decays[k]
        sums[k] += upper_sum
    return sums
