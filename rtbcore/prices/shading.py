"""Bid shading: under first price, the bid b that maximises (valuation − b) × P(win at b) for each request.

Each bid's expected surplus is linear in the valuation, and the optimal bid follows the upper envelope of those lines.
The envelope is computed once per group of the price model, so a request takes one short binary search.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rtbcore.auction.rules import Rules, get_min_winning_bid
from rtbcore.model.requests import Requests
from rtbcore.prices.model import FLOOR, PCTR, PriceModel
from rtbcore.prices.tree import Branches, find_last_at_most, traverse_tree
from rtbcore.utils.jit import jit

LOCKSTEP_SIZE = 128  # searches run in lockstep: few enough that the envelope entries in use stay in cache


class Envelopes(NamedTuple):
    """For each group, the ascending bids that are optimal at some valuation. Group g starts at g × `width`."""

    width: int
    min_valuation: np.ndarray  # from which each bid is optimal; rows are padded with infinity
    bid: np.ndarray


class Candidates(NamedTuple):
    """The candidate bids: for each price bin, the minimum bid that beats every price in it."""

    bid: np.ndarray  # ascending, in ticks
    win_probability: np.ndarray  # by group and bid
    tie_margin: int
    cap: int


class Shading:
    """Shades bids with a price model under given auction rules. Bids and valuations are in ticks."""

    def __init__(self, model: PriceModel, rules: Rules) -> None:
        self.model = model
        bids = get_min_winning_bid(model.bins.max_prices, rules)
        allowed_count = np.count_nonzero(bids <= rules.cap)
        self.candidates = Candidates(
            bid=bids[:allowed_count].astype(np.float64),
            win_probability=np.ascontiguousarray(model.cdf[:, 1 : allowed_count + 1]),
            tie_margin=get_min_winning_bid(0, rules),
            cap=rules.cap,
        )
        min_valuation = np.full((len(model.cdf), allowed_count + 1), math.inf)
        best_bids = np.zeros_like(min_valuation)
        _write_envelopes(self.candidates, min_valuation, best_bids)
        width = int(np.count_nonzero(min_valuation < math.inf, axis=1).max())
        self.envelopes = Envelopes(width, min_valuation[:, :width].flatten(), best_bids[:, :width].flatten())
        # Plain tuples pass to compiled code several times as fast as named ones.
        self._tables = (tuple(model.tree.branches), tuple(self.envelopes), tuple(self.candidates))

    def shade_bids(self, requests: Requests, valuation: np.ndarray) -> np.ndarray:
        """Return the optimal bid for each of `requests`, given its `valuation` (pCTR / λ).

        On the second-price requests of a mixed log, that is the valuation itself.
        """
        groups = self.model.assign_groups(requests)
        bids = self.shade_grouped_bids(groups, valuation, self.model.get_binding_floors(requests))
        return bids if requests.first_price is None else np.where(requests.first_price, bids, valuation)

    def shade_single_bid(
        self, pctr: float, features: Mapping[str, float], floor: float | None, valuation: float
    ) -> float:
        """Return the optimal bid for one request, given its `valuation`. Several times as fast as a batch of one."""
        values_by_name = {**features, PCTR: pctr, FLOOR: math.nan if floor is None else floor}
        values = np.array([values_by_name.get(name, math.nan) for name in self.model.features], np.float64)
        binding_floor = float(floor) if floor and self.model.has_binding_floors else 0.0
        return _find_single_best_bid(*self._tables, values, valuation, binding_floor)

    def shade_grouped_bids(
        self, groups: np.ndarray, valuation: np.ndarray, floor: np.ndarray | None, *, is_sorted: bool = False
    ) -> np.ndarray:
        """Return the optimal bids for requests whose `groups` and binding `floor` the model has already computed.

        Args:
            is_sorted: Whether the requests are sorted by group and then by valuation, which avoids most searches.
        """
        valuation = np.asarray(valuation, np.float64)
        bids = (_find_best_bids_sorted if is_sorted else _find_best_bids)(self.envelopes, groups, valuation)
        if floor is not None:
            _raise_to_floors(bids, self.candidates, self.envelopes, groups, valuation, floor)
        return bids


@jit()
def _write_envelopes(candidates: Candidates, min_valuation: np.ndarray, best_bids: np.ndarray) -> None:
    """Fill the two padded arrays of `Envelopes`, with one row per group. Each row starts with a bid of zero."""
    group_count, bid_count = candidates.win_probability.shape
    probabilities = np.empty(bid_count + 1)  # of the bids on this group's envelope
    probabilities[0] = 0
    for group in range(group_count):
        min_valuation[group, 0] = -math.inf
        last = 0
        for k in range(bid_count):
            bid = candidates.bid[k]
            probability = candidates.win_probability[group, k]
            if probability <= probabilities[last]:
                continue
            while True:  # Pop the bids that this one dominates.
                added_cost = bid * probability - best_bids[group, last] * probabilities[last]
                crossover = added_cost / (probability - probabilities[last])
                if crossover > min_valuation[group, last]:
                    break
                min_valuation[group, last] = math.inf
                last -= 1
            last += 1
            min_valuation[group, last] = crossover
            best_bids[group, last] = bid
            probabilities[last] = probability


@jit(_nrt=False, forceinline=True)
def _search_envelope(envelopes: Envelopes, group: int, valuation: float) -> int:
    start = group * envelopes.width
    return find_last_at_most(envelopes.min_valuation, start, start + envelopes.width, min(valuation, 1e300))


@jit()
def _find_best_bids(envelopes: Envelopes, groups: np.ndarray, valuation: np.ndarray) -> np.ndarray:
    """Return the optimal bid for each of `groups` and `valuation`. Lockstep searches overlap their memory latency."""
    bids = np.empty(len(groups))
    indices = np.empty(min(LOCKSTEP_SIZE, len(groups)), np.uint64)
    for start in range(0, len(groups), LOCKSTEP_SIZE):
        batch_valuation = valuation[start : start + LOCKSTEP_SIZE]
        for i in range(len(batch_valuation)):
            indices[i] = groups[start + i] * envelopes.width
        span = envelopes.width
        while span > 1:
            half = np.uint64(span >> 1)
            for i in range(len(batch_valuation)):
                is_reached = envelopes.min_valuation[indices[i] + half] <= min(batch_valuation[i], 1e300)
                indices[i] += half * np.uint64(is_reached)
            span -= span >> 1
        for i in range(len(batch_valuation)):
            bids[start + i] = envelopes.bid[indices[i]]
    return bids


@jit()
def _find_best_bids_sorted(envelopes: Envelopes, groups: np.ndarray, valuation: np.ndarray) -> np.ndarray:
    bids = np.empty(len(groups))
    group = -1
    index = 0
    next_valuation = 0.0  # from which the envelope's next bid is optimal
    for i in range(len(groups)):
        if groups[i] != group or valuation[i] >= next_valuation:
            group = groups[i]
            index = _search_envelope(envelopes, group, valuation[i])
            is_last = index + 1 == (group + 1) * envelopes.width
            next_valuation = math.inf if is_last else envelopes.min_valuation[index + 1]
        bids[i] = envelopes.bid[np.uint64(index)]
    return bids


@jit()
def _find_single_best_bid(
    branches: tuple, envelopes: tuple, candidates: tuple, values: np.ndarray, valuation: float, floor: float
) -> float:
    groups = np.zeros(1, np.int32)
    traverse_tree(Branches(*branches), values.reshape(len(values), 1), groups)
    valuations = np.full(1, valuation)
    bids = _find_best_bids(Envelopes(*envelopes), groups, valuations)
    _raise_to_floors(bids, Candidates(*candidates), Envelopes(*envelopes), groups, valuations, np.full(1, floor))
    return bids[0]


@jit()
def _raise_to_floors(
    bids: np.ndarray,
    candidates: Candidates,
    envelopes: Envelopes,
    groups: np.ndarray,
    valuation: np.ndarray,
    floor: np.ndarray,
) -> None:
    """Replace each of `bids` that loses to its `floor` by the best that does not, or 0 if none has surplus."""
    for i in range(len(bids)):
        min_bid = float(floor[i]) + candidates.tie_margin
        if bids[i] >= min_bid or floor[i] == 0:
            continue
        bids[i] = 0.0
        if min_bid >= valuation[i] or min_bid > candidates.cap or len(candidates.bid) == 0:
            continue
        # Surplus decreases along the envelope from here, so no bid beyond the next envelope bid can be optimal.
        index = _search_envelope(envelopes, groups[i], valuation[i])
        row_end = (groups[i] + 1) * envelopes.width
        while index < row_end and envelopes.bid[index] < min_bid:
            index += 1
        max_bid = envelopes.bid[index] if index < row_end else valuation[i]

        best_surplus = 0.0
        for k in range(find_last_at_most(candidates.bid, 0, len(candidates.bid), min_bid), len(candidates.bid)):
            bid = max(candidates.bid[k], min_bid)
            if bid > max_bid:
                break
            surplus = (min(valuation[i], 1e300) - bid) * candidates.win_probability[groups[i], k]
            if surplus > best_surplus:
                best_surplus = surplus
                bids[i] = bid
