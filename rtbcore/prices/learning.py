"""Online updates of the price model from a first-price bidder's own wins and losses.

A bid log has no information on prices outside the range of its bids, where a bidder with another budget operates.
"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from rtbcore.auction.rules import Rules, get_min_winning_bid
from rtbcore.model.requests import Requests
from rtbcore.prices.distribution import compute_kernel_decays, compute_root_prior, count_rows, fit_distribution
from rtbcore.prices.model import MAX_FIT_ROWS, PriceModel
from rtbcore.prices.ranges import UNBOUNDED, PriceRanges, get_competitor_ranges

FIRST_REFIT_REQUESTS = 200  # requests before the first refit; later refits follow each doubling of the count


class PriceLearner:
    """Updates the distributions of `model` with new rows. The groups do not change.

    Learning stops after `MAX_FIT_ROWS` requests, which bounds its time and memory in a long run.
    """

    SAVED_FIELDS: ClassVar = {
        "probabilities": "_probabilities",
        "counts": "_counts",
        "new_counts": "_new_counts",
        "requests": "_requests",
        "next_refit": "_next_refit",
    }

    def __init__(self, model: PriceModel, rules: Rules) -> None:
        self._model = model
        self._probabilities = model.tree.probabilities
        self._counts = model.tree.counts
        self._tie_margin = get_min_winning_bid(0, rules)
        self._new_counts = np.zeros_like(model.tree.counts)  # since the last fit; excludes descendants' rows
        self._requests = 0
        self._next_refit = FIRST_REFIT_REQUESTS

    @property
    def model(self) -> PriceModel:
        """The model with the latest distributions. It is the same object until they change."""
        tree = self._model.tree
        if tree.probabilities is not self._probabilities:
            tree = tree._replace(probabilities=self._probabilities, counts=self._counts)
            self._model = replace(self._model, tree=tree)
        return self._model

    @property
    def is_done(self) -> bool:
        return self._next_refit > MAX_FIT_ROWS

    def observe(self, requests: Requests, bids: np.ndarray, won: np.ndarray, paid: np.ndarray) -> None:
        """Record the `bids` on `requests` (in ticks, not clipped by the budget) and whether each `won`.

        The ticks `paid` are used only for the second-price wins of a mixed log, where they are the market price.
        """
        max_beaten = np.maximum(bids.astype(np.int64) - self._tie_margin, -1)  # the highest price that each bid beats
        ranges = PriceRanges(low=np.where(won, 0, max_beaten + 1), high=np.where(won, max_beaten, UNBOUNDED))
        if requests.first_price is not None:
            is_price_known = won & (requests.first_price == 0)
            ranges = PriceRanges._make(np.where(is_price_known, paid, bound) for bound in ranges)
        if (floor := self.model.get_binding_floors(requests)) is not None:
            ranges = get_competitor_ranges(ranges, floor)
        bins = self.model.bins
        count_rows(
            self._new_counts, self.model.assign_groups(requests), bins.find_bin(ranges.low), bins.find_bin(ranges.high)
        )
        self._requests += len(requests)

    def refit_if_due(self) -> bool:
        """Refit the distributions if enough requests were observed. Return whether `model` was replaced."""
        if self._requests < self._next_refit:
            return False
        self._next_refit = 2 * self._requests
        tree = self.model.tree
        for group in range(len(tree.parents) - 1, 0, -1):  # a group comes after its parent
            self._new_counts[tree.parents[group]] += self._new_counts[group]
        counts = tree.counts + self._new_counts
        self._new_counts[:] = 0

        decays = compute_kernel_decays(self.model.bins)
        probabilities = np.empty_like(tree.probabilities)
        for group, parent in enumerate(tree.parents):
            prior = probabilities[parent] if group else compute_root_prior(self.model.bins)
            probabilities[group] = fit_distribution(prior, counts[group], decays)
        self._probabilities = probabilities
        self._counts = counts
        return True
