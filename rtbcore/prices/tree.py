"""A decision tree that groups requests with similar prices. Each node is a group with a price distribution.

A request descends from the root while the tree has a branch for its feature value. So a rare, unseen or missing value
ends in a larger group.
"""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from rtbcore.prices.distribution import (
    COUNT_KINDS,
    PriceBins,
    compute_kernel_decays,
    compute_root_prior,
    count_rows,
    fit_distribution,
)
from rtbcore.prices.ranges import PriceRanges
from rtbcore.prices.splits import OTHER_PARTITION, QUANTILE_BINS, EncodedFeatures, find_best_split
from rtbcore.utils.jit import jit

MIN_GROUP_ROWS = 4  # rows that a feature value needs for its own group
MIN_GROUP_SHARE = 1 / 5000  # the share of all rows that it also needs, which bounds the tree's size
MIN_GROUPS_PER_SPLIT = 10  # a group is split only if it has enough rows for this many minimum-size groups
MAX_DEPTH = 6  # deeper groups take longer and gain nothing on the real logs
STOP = -1  # sentinel feature or node index: the request stays in this group
BATCH_ROWS = 65_536  # small enough that a batch's features stay in cache
LOCKSTEP_SIZE = 512  # requests processed in lockstep: few enough that their state stays in L1 cache
MIN_INTERVAL_LOOKUP_ROWS = 2000  # for fewer rows, building the interval lookup takes longer than it saves
ONE = np.uint64(1)  # Numba promotes unsigned plus signed to float


class Branches(NamedTuple):
    """The tree's edges in compressed sparse row form. Node n's branches are `offsets[n]` to `offsets[n + 1]`."""

    feature: np.ndarray  # by node: the feature's index in `Tree.features`, or STOP
    is_numeric: np.ndarray  # by node
    default_node: np.ndarray  # by node: the child for values with no branch, or STOP
    offsets: np.ndarray
    value: np.ndarray  # by branch, ascending within a node: a category's code, or the lower bound of a numeric range
    node: np.ndarray  # by branch


class Tree(NamedTuple):
    features: tuple[str, ...]  # the features that the tree splits on
    branches: Branches
    probabilities: np.ndarray  # by node and price bin
    parents: np.ndarray  # by node; STOP for the root
    counts: np.ndarray  # by node, including its descendants' rows, in the layout of `count_rows`

    def assign_nodes(self, columns: Mapping[str, np.ndarray], request_count: int) -> np.ndarray:
        """Return each request's node index. The descent stops at a node whose feature is missing from `columns`."""
        groups = np.zeros(request_count, np.int32)
        is_univariate = len(self.features) == 1 and self.branches.is_numeric[0]
        use_intervals = is_univariate and request_count >= MIN_INTERVAL_LOOKUP_ROWS
        find_groups = self._build_interval_lookup() if use_intervals else partial(traverse_tree, self.branches)
        for start in range(0, request_count if self.features else 0, BATCH_ROWS):
            rows = slice(start, start + BATCH_ROWS)
            values = np.empty((len(self.features), len(groups[rows])))  # a float64 holds any code or number
            for feature_index, name in enumerate(self.features):
                values[feature_index] = columns[name][rows] if name in columns else np.nan
            find_groups(values, groups[rows])
        return groups

    def _build_interval_lookup(self) -> Callable[[np.ndarray, np.ndarray], None]:
        """Return a faster `traverse_tree` for a tree with one numeric feature, as for a log with only pCTRs."""
        starts = np.unique(self.branches.value)
        nodes = np.zeros(len(starts), np.int32)
        traverse_tree(self.branches, starts.reshape(1, -1), nodes)
        return partial(_assign_intervals, starts, nodes)


@jit()
def _assign_intervals(starts: np.ndarray, nodes: np.ndarray, values: np.ndarray, groups: np.ndarray) -> None:
    """Write to `groups` the node of each value's interval. A linear scan of `starts` vectorises, and beats a search."""
    for batch_start in range(0, len(groups), LOCKSTEP_SIZE):
        batch_values = values[0, batch_start : batch_start + LOCKSTEP_SIZE]
        batch_groups = groups[batch_start : batch_start + LOCKSTEP_SIZE]
        for interval in range(len(starts)):
            start = starts[interval] if interval else -np.inf
            node = nodes[interval]
            for i in range(len(batch_groups)):
                batch_groups[i] = node if batch_values[i] >= start else batch_groups[i]  # NaN stays at the root


@jit()
def traverse_tree(branches: Branches, values: np.ndarray, groups: np.ndarray) -> None:
    """Write each request's final node to `groups`. `values` are by feature and request; NaN is missing.

    Requests descend in lockstep with branchless code, since their paths would defeat branch prediction.
    """
    active = np.empty(min(LOCKSTEP_SIZE, len(groups)), np.uint64)  # unsigned: no wraparound checks
    indices = np.empty(len(active), np.uint64)
    spans = np.empty(len(active), np.uint64)
    batch_values = np.empty(len(active))
    for batch_start in range(0, len(groups) if branches.feature[0] != STOP else 0, LOCKSTEP_SIZE):
        count = min(LOCKSTEP_SIZE, len(groups) - batch_start)
        for i in range(count):
            active[i] = batch_start + i
        while count:
            max_span = 0
            for i in range(count):
                node = np.uint64(groups[active[i]])
                batch_values[i] = values[np.uint64(branches.feature[node]), active[i]]
                span = branches.offsets[node + ONE] - branches.offsets[node]
                indices[i] = branches.offsets[node]
                spans[i] = span
                max_span = max(max_span, span)

            while max_span > 1:  # `find_last_at_most` among each node's branches
                for i in range(count):
                    half = spans[i] >> ONE
                    indices[i] += half * np.uint64(branches.value[indices[i] + half] <= batch_values[i])
                    spans[i] -= half
                max_span -= max_span >> 1

            active_count = 0
            for i in range(count):
                request = active[i]
                node = np.uint64(groups[request])
                matches = branches.is_numeric[node] | (branches.value[indices[i]] == batch_values[i])
                matched_child = branches.node[indices[i]]
                default_child = branches.default_node[node]
                child = matched_child if matches else default_child
                stays = (child == STOP) | np.isnan(batch_values[i])
                reached = np.int64(node) if stays else child
                groups[request] = reached
                active[active_count] = request
                active_count += (not stays) & (branches.feature[np.uint64(reached)] != STOP)
            count = active_count


@jit(_nrt=False, forceinline=True)
def find_last_at_most(sorted_values: np.ndarray, start: int, end: int, value: float) -> int:
    """Return the last index in `sorted_values[start:end]` with at most `value`, or else `start`. Branchless."""
    span = end - start
    while span > 1:
        half = span >> 1
        start += half * (sorted_values[np.uint64(start + half)] <= value)
        span -= half
    return start


class _PendingNode(NamedTuple):
    """A queued node that is not yet fitted or split."""

    rows: np.ndarray
    parent: int
    depth: int


def grow_tree(columns: Mapping[str, np.ndarray], ranges: PriceRanges, bins: PriceBins) -> Tree:
    """Grow the tree breadth first while a feature improves the prediction of the price `ranges` over `bins`.

    Args:
        columns: The features by name. Float columns are numeric, and the others categorical.
    """
    names = list(columns)
    features, code_values = _encode_features(list(columns.values()), len(ranges.low))
    low = bins.find_bin(ranges.low)
    high = bins.find_bin(ranges.high)
    decays = compute_kernel_decays(bins)
    min_rows = max(MIN_GROUP_ROWS, int(MIN_GROUP_SHARE * len(low)))

    builder = _BranchBuilder()
    probabilities: list[np.ndarray] = []
    parents: list[int] = []
    counts: list[np.ndarray] = []
    queue = deque([_PendingNode(np.arange(len(low), dtype=np.int32), parent=STOP, depth=0)])
    while queue:
        rows, parent, depth = queue.popleft()
        node_low = low[rows]
        node_high = high[rows]
        node_counts = np.zeros((1, len(COUNT_KINDS), len(bins.starts)), np.int32)
        count_rows(node_counts, np.zeros(len(rows), np.int32), node_low, node_high)
        prior = probabilities[parent] if depth else compute_root_prior(bins)
        node_probabilities = fit_distribution(prior, node_counts[0], decays)
        probabilities.append(node_probabilities)
        parents.append(parent)
        counts.append(node_counts[0])

        split = None
        if names and depth < MAX_DEPTH and len(rows) >= MIN_GROUPS_PER_SPLIT * min_rows:
            split = find_best_split(features, rows, node_low, node_high, node_probabilities, min_rows)
        if split is None:
            builder.add_leaf()
            continue

        is_numeric = bool(features.is_numeric[split.feature])
        default_node = STOP
        node_by_value: dict[float, int] = {}
        for partition, child_rows in _group_rows_by_partition(rows, split.row_partitions).items():
            if partition == OTHER_PARTITION and is_numeric:  # missing values, which stay in this group
                continue
            node = len(probabilities) + len(queue)  # nodes are numbered in queue order
            queue.append(_PendingNode(child_rows, parent=len(probabilities) - 1, depth=depth + 1))
            if partition == OTHER_PARTITION:
                default_node = node
            else:
                min_code = features.codes[split.feature, child_rows].min()
                node_by_value[float(code_values[split.feature][min_code])] = node
        builder.add_split(names[split.feature], is_numeric, node_by_value, default_node)
    return Tree(tuple(builder.features), builder.build(), np.array(probabilities), np.array(parents), np.array(counts))


def _encode_features(columns: list[np.ndarray], row_count: int) -> tuple[EncodedFeatures, list[np.ndarray]]:
    """Encode `columns` as integers from 0. Also return, for each column, the value or lower bound of each code."""
    codes = np.empty((len(columns), row_count), np.int32)
    is_numeric = np.array([column.dtype.kind == "f" for column in columns], bool)
    code_values = []
    for feature, column in enumerate(columns):
        if is_numeric[feature]:
            present = np.sort(column[~np.isnan(column)]) if np.isfinite(column).any() else np.zeros(1)
            values = np.unique(present[np.arange(QUANTILE_BINS) * len(present) // QUANTILE_BINS])
            quantile_bins = np.searchsorted(values, column, side="right") - 1
            codes[feature] = np.where(np.isnan(column), QUANTILE_BINS, quantile_bins)
            # A bin starts halfway from the preceding value, so a recurring value that shifts slightly stays in its bin.
            preceding = present[np.maximum(np.searchsorted(present, values) - 1, 0)]
            values = (preceding.astype(np.float64) + values) / 2
        else:
            values, codes[feature] = np.unique(column, return_inverse=True)
        code_values.append(values)
    max_code_count = max(map(len, code_values), default=0)
    return EncodedFeatures(codes, is_numeric, max_code_count), code_values


def _group_rows_by_partition(rows: np.ndarray, row_partitions: np.ndarray) -> dict[int, np.ndarray]:
    """Return the `rows` of each non-empty partition, by partition index."""
    sorted_rows = rows[np.argsort(row_partitions.astype(np.uint16), kind="stable")]  # 16 bits sort in linear time
    ends = np.cumsum(np.bincount(row_partitions))
    return {
        partition: partition_rows
        for partition, partition_rows in enumerate(np.split(sorted_rows, ends[:-1]))
        if len(partition_rows)
    }


class _BranchBuilder:
    """Builds `Branches` one node at a time."""

    def __init__(self) -> None:
        self.features: list[str] = []
        self.feature: list[int] = []
        self.is_numeric: list[bool] = []
        self.default_node: list[int] = []
        self.offsets = [0]
        self.value: list[float] = []
        self.node: list[int] = []

    def add_leaf(self) -> None:
        self._add_node(STOP, is_numeric=False, default_node=STOP)

    def add_split(self, name: str, is_numeric: bool, node_by_value: dict[float, int], default_node: int) -> None:
        if name not in self.features:
            self.features.append(name)
        for value, node in sorted(node_by_value.items()):
            self.value.append(value)
            self.node.append(node)
        self._add_node(self.features.index(name), is_numeric, default_node)

    def _add_node(self, feature: int, is_numeric: bool, default_node: int) -> None:
        self.feature.append(feature)
        self.is_numeric.append(is_numeric)
        self.default_node.append(default_node)
        self.offsets.append(len(self.value))

    def build(self) -> Branches:
        return Branches(
            feature=np.array(self.feature, np.int64),
            is_numeric=np.array(self.is_numeric, bool),
            default_node=np.array(self.default_node, np.int64),
            offsets=np.array(self.offsets, np.int64),
            value=np.array(self.value, np.float64),
            node=np.array(self.node, np.int64),
        )
