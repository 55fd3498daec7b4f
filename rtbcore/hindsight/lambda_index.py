"""The λ index, which gives an episode's totals at any λ with one binary search.

Each episode's auctions are sorted by descending threshold, so that any λ wins a prefix of them. Prefix sums in that
order give the kernel's totals. If the budget could change them, the kernel runs instead.

An "episode" here is any range of rows that is bid at one λ. Sweeps and training flights index short chunks of a log,
and sum several to form one of the protocol's episodes.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rtbcore.auction.formulas import Formula, compute_formula_bid
from rtbcore.auction.kernel import FirstPriceLoop, fits_budget, run_kernel, select_first_price_loop, settle_sequentially
from rtbcore.auction.rules import LOST, Rules, get_min_winning_bid, get_price_to_beat, settle_auction
from rtbcore.auction.totals import ZERO_TOTALS, Totals, add_totals
from rtbcore.hindsight.threshold import INFINITY_BITS, compute_threshold_bits
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.utils.jit import jit, jit_inner

# A key has an auction's rank in its high bits and its row within the episode in the low bits, so that one integer sort
# orders both. The rank is INFINITY_BITS minus the threshold's bits: the lower it is, the more λs win the auction.
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1
AMBIGUOUS_RANKS = 2  # a threshold within this many float32 ULPs of λ may be rounded to the wrong side of it
MIN_LAMBDA = 1e-30  # within this range λ keeps full precision as a float32
MAX_LAMBDA = 1e30

UNLIMITED_BUDGET = MAX_TICKS  # ticks
CHECKED = True  # a `Log`'s pCTRs are valid


class Ranking(NamedTuple):
    """The sorted keys and prefix sums for searching the episodes of a log."""

    # One entry per auction, in key order within its episode.
    keys: np.ndarray
    cumulative_cost: np.ndarray  # inclusive prefix sum within the episode
    cumulative_clicks: np.ndarray
    cumulative_value: np.ndarray

    # One entry per episode.
    max_pctr: np.ndarray
    min_positive_price: np.ndarray

    # The auctions with a price of zero, which can be won after the budget is exhausted.
    free_rows: np.ndarray
    free_edges: np.ndarray  # episode e has free_rows[free_edges[e] : free_edges[e + 1]]


class TypePartition(NamedTuple):
    """A mixed log's second-price rows followed by its first-price rows, so that the kernel can vectorise each type."""

    pctr: np.ndarray
    price: np.ndarray
    click: np.ndarray
    edges: np.ndarray  # [type, episode]: as in `LambdaIndex`, where type 1 is first price
    first_price: np.ndarray  # the log's column, in its original order


class LambdaIndex(NamedTuple):
    """A log split into episodes, with their ranking. `build_index` creates it."""

    pctr: np.ndarray
    price: np.ndarray
    click: np.ndarray
    partition: TypePartition | None  # of a mixed log
    formula: Formula
    rules: Rules
    first_price_loop: FirstPriceLoop
    edges: np.ndarray  # episode e is rows edges[e] to edges[e + 1]
    # None if the kernel computes everything. Functions take it as a separate argument, since only then does Numba prune
    # the search for None.
    ranking: Ranking | None


def build_index(log: Log, edges: np.ndarray, formula: Formula, rules: Rules, skip_sorting: bool = False) -> LambdaIndex:
    """Index the episodes of `log` for `formula` under `rules`. The index takes 28 bytes per auction.

    Args:
        edges: The first row of each episode, followed by the end of the last.
        skip_sorting: Set if sorting would cost more than it saves. Every query then runs the kernel, as it does under
            first price, where an auction's cost depends on λ.
    """
    edges = np.array(edges, np.int64)
    ranking = None if skip_sorting or rules.first_price else _rank_episodes(log, edges, formula, rules)
    first_price_loop = select_first_price_loop(rules)
    partition = _partition_by_type(log, edges) if rules.first_price else None
    return LambdaIndex(log.pctr, log.price, log.click, partition, formula, rules, first_price_loop, edges, ranking)


def _partition_by_type(log: Log, edges: np.ndarray) -> TypePartition | None:
    if log.first_price is None:
        return None
    second_rows, first_rows = np.flatnonzero(log.first_price == 0), np.flatnonzero(log.first_price != 0)
    grouped = Log(log.pctr, log.price, log.click)[np.append(second_rows, first_rows)]
    type_edges = np.array([second_rows.searchsorted(edges), len(second_rows) + first_rows.searchsorted(edges)])
    return TypePartition(grouped.pctr, grouped.price, grouped.click, type_edges, log.first_price)


def _rank_episodes(log: Log, edges: np.ndarray, formula: Formula, rules: Rules) -> Ranking:
    keys = _encode_keys(log.pctr, log.price, edges, formula, rules)
    for start, end in pairwise(edges.tolist()):
        keys[start:end].sort()  # NumPy's vectorised sort is several times as fast as Numba's
    cumulative_cost, cumulative_clicks, cumulative_value, max_pctr, min_positive_price = _compute_prefix_sums(
        log.pctr, log.price, log.click, edges, keys
    )
    free_rows = np.flatnonzero(log.price == 0)
    return Ranking(
        keys=keys,
        cumulative_cost=cumulative_cost,
        cumulative_clicks=cumulative_clicks,
        cumulative_value=cumulative_value,
        max_pctr=max_pctr,
        min_positive_price=min_positive_price,
        free_rows=free_rows,
        free_edges=np.searchsorted(free_rows, edges),
    )


@jit()
def _encode_keys(pctr: np.ndarray, price: np.ndarray, edges: np.ndarray, formula: Formula, rules: Rules) -> np.ndarray:
    keys = np.empty(len(price), np.int64)
    for episode_index in range(len(edges) - 1):
        rows = slice(edges[episode_index], edges[episode_index + 1])
        pctrs, prices, episode_keys = pctr[rows], price[rows], keys[rows]
        for row in range(len(episode_keys)):
            market_price = np.int64(prices[row])
            min_bid = get_min_winning_bid(market_price, rules)
            threshold = compute_threshold_bits(pctrs[row], get_price_to_beat(market_price, rules), formula)
            if min_bid == 0:  # every λ wins it, even with a pCTR of zero
                threshold = INFINITY_BITS
            if min_bid > rules.cap:  # no λ wins it
                threshold = 0
            episode_keys[row] = (INFINITY_BITS - threshold) << ROW_BITS | row
    return keys


@jit()
def _compute_prefix_sums(
    pctr: np.ndarray, price: np.ndarray, click: np.ndarray, edges: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the prefix sums in the order of `keys`, and each episode's extremes, in one pass of random reads."""
    cumulative_cost = np.empty(len(keys), np.int64)
    cumulative_clicks = np.empty(len(keys), np.int32)
    cumulative_value = np.empty(len(keys))
    max_pctr = np.empty(len(edges) - 1)
    min_positive_price = np.empty(len(edges) - 1, np.int64)
    for episode_index in range(len(edges) - 1):
        cost = clicks = 0
        value = max_pctr_seen = 0.0
        min_price_seen = MAX_TICKS
        for position in range(edges[episode_index], edges[episode_index + 1]):
            row = edges[episode_index] + (keys[position] & ROW_MASK)
            cost += price[row]
            clicks += click[row]
            value += pctr[row]
            cumulative_cost[position] = cost
            cumulative_clicks[position] = clicks
            cumulative_value[position] = value
            max_pctr_seen = max(max_pctr_seen, pctr[row])
            min_price_seen = min(min_price_seen, price[row] if price[row] > 0 else MAX_TICKS)
        max_pctr[episode_index] = max_pctr_seen
        min_positive_price[episode_index] = min_price_seen
    return cumulative_cost, cumulative_clicks, cumulative_value, max_pctr, min_positive_price


@jit(inline="always")
def run_indexed_episode(index: LambdaIndex, episode_index: int, lam: float, budget_left: int) -> Totals:
    """Return the totals of episode `episode_index` at `lam` with `budget_left` ticks. Counts and cost are exact."""
    is_resolved, totals = search_index(index, index.ranking, episode_index, lam, budget_left)
    if is_resolved:
        return totals
    return _settle_episode(index, index.partition, episode_index, lam, budget_left)


@jit_inner(_nrt=False, forceinline=True)
def _settle_episode(
    index: LambdaIndex, partition: TypePartition | None, episode_index: int, lam: float, budget_left: int
) -> Totals:
    """As `run_indexed_episode`, without a search. `partition` is an argument so that Numba prunes for None."""
    rows = slice(index.edges[episode_index], index.edges[episode_index + 1])
    pctr, price, click = index.pctr[rows], index.price[rows], index.click[rows]
    if partition is not None:
        totals = _sum_wins_by_type(index, partition, episode_index, lam, budget_left)
        max_pctr = 1.0
        if fits_budget(totals, max_pctr, lam, budget_left, index.formula, index.rules):
            return totals
        first_price = partition.first_price[rows]
        return settle_sequentially(pctr, price, click, lam, budget_left, index.formula, index.rules, first_price)
    return run_kernel(pctr, price, click, lam, budget_left, index.formula, index.rules, CHECKED, index.first_price_loop)


@jit_inner(_nrt=False)
def _sum_wins_by_type(
    index: LambdaIndex, partition: TypePartition, episode_index: int, lam: float, budget_left: int
) -> Totals:
    """Total an episode of a mixed log as if each auction type had `budget_left` ticks to itself.

    The result is exact if it fits the budget: an auction lost for lack of budget is also lost with a shared one.
    """
    ties_win, cut, truncate, cap, _ = index.rules
    totals = ZERO_TOTALS
    for auction_type in range(2):
        rows = slice(partition.edges[auction_type, episode_index], partition.edges[auction_type, episode_index + 1])
        pctr, price, click = partition.pctr[rows], partition.price[rows], partition.click[rows]
        rules = Rules(ties_win, cut, truncate, cap, auction_type == 1)
        won = run_kernel(pctr, price, click, lam, budget_left, index.formula, rules, CHECKED, index.first_price_loop)
        totals = add_totals(totals, won)
    return totals


@jit_inner(_nrt=False, forceinline=True)  # Reference counting on the index's arrays would outweigh the search.
def search_index(
    index: LambdaIndex, ranking: Ranking | None, episode_index: int, lam: float, budget_left: int
) -> tuple[bool, Totals]:
    """Return whether `ranking` can total episode `episode_index` at `lam` without the kernel, and if so the totals."""
    start, end = index.edges[episode_index], index.edges[episode_index + 1]
    totals = ZERO_TOTALS
    if ranking is None:
        return False, totals
    if budget_left < ranking.min_positive_price[episode_index] or start == end:
        for position in range(ranking.free_edges[episode_index], ranking.free_edges[episode_index + 1]):
            totals = _add_if_won(totals, index, ranking.free_rows[position], lam, budget_left)
        return True, totals
    if not MIN_LAMBDA < lam < MAX_LAMBDA:
        return False, totals

    rank = _compute_rank(lam)
    first_ambiguous_key = (rank - AMBIGUOUS_RANKS) << ROW_BITS
    first_lost_key = (rank + AMBIGUOUS_RANKS + 1) << ROW_BITS
    position = _find_lower_bound(ranking.keys, start, end, first_ambiguous_key)
    if position > start:
        last_won = position - 1
        totals = Totals(
            impressions=position - start,
            clicks=np.int64(ranking.cumulative_clicks[last_won]),
            cost=ranking.cumulative_cost[last_won],
            value=ranking.cumulative_value[last_won],
        )
    while position < end and ranking.keys[position] < first_lost_key:
        totals = _add_if_won(totals, index, start + (ranking.keys[position] & ROW_MASK), lam, UNLIMITED_BUDGET)
        position += 1
    return fits_budget(totals, ranking.max_pctr[episode_index], lam, budget_left, index.formula, index.rules), totals


@jit(_nrt=False)
def write_rows_won(index: LambdaIndex, ranking: Ranking | None, episode_index: int, lam: float, out: np.ndarray) -> int:
    """Write to `out` the rows that `lam` wins in episode `episode_index` with no budget. Return their count.

    An auction whose threshold equals `lam` in float32 may be omitted.
    """
    start, end = index.edges[episode_index], index.edges[episode_index + 1]
    count = 0
    if ranking is None:
        for row in range(start, end):
            if _add_if_won(ZERO_TOTALS, index, row, lam, UNLIMITED_BUDGET).impressions:
                out[count] = row
                count += 1
        return count
    first_lost_key = _compute_rank(lam) << ROW_BITS
    while start + count < end and ranking.keys[start + count] < first_lost_key:
        out[count] = start + (ranking.keys[start + count] & ROW_MASK)
        count += 1
    return count


@jit(inline="always")
def _compute_rank(lam: float) -> int:
    """Return the rank of an auction whose threshold is `lam`."""
    return INFINITY_BITS - np.float32(lam).view(np.int32)


@jit(inline="always")
def _find_lower_bound(keys: np.ndarray, start: int, end: int, key: int) -> int:
    """Return the first index in the non-empty `keys[start:end]` with at least `key`, by branchless binary search."""
    position = start
    span = end - start
    while span > 1:
        half = span >> 1
        position += half * (keys[np.uint64(position + half - 1)] < key)  # unsigned: no wraparound check
        span -= half
    return position + (keys[position] < key)


@jit(inline="always")
def _add_if_won(totals: Totals, index: LambdaIndex, row: int, lam: float, budget_left: int) -> Totals:
    pctr = np.float64(index.pctr[row])
    paid = settle_auction(
        compute_formula_bid(pctr, lam, index.formula), np.int64(index.price[row]), budget_left, index.rules
    )
    if paid == LOST:
        return totals
    return Totals(totals.impressions + 1, totals.clicks + index.click[row], totals.cost + paid, totals.value + pctr)
