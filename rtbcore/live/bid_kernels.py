"""The computation of a host's bids: the auction rules' cap and cut, and shading of a single request without arrays.

Compiled functions take plain tuples here, which they receive several times as fast as named tuples.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numba
import numpy as np

from rtbcore.agents.state import Outcomes
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula, compute_formula_bid
from rtbcore.auction.rules import LOST, Rules, get_submitted_bid
from rtbcore.data.logs.hashing import feature_code
from rtbcore.engine.bidding import BatchBidding, Bidding
from rtbcore.engine.per_request import PerRequestAgent
from rtbcore.model.requests import Requests
from rtbcore.prices.shading import Shading
from rtbcore.utils.jit import jit

CODE_COUNT = 2**32  # a code is a uint32


def specialize(function: Any, *arguments: Any) -> Callable[..., Any]:
    """Compile `function` for the types of `arguments`. The result skips type dispatch, which halves a call's time."""
    return function.compile(tuple(map(numba.typeof, arguments)))


@jit()
def compute_bid(pctr: float, lam: float, budget_left: int, formula: tuple, rules: tuple) -> tuple[float, float]:
    """Return `pctr` rounded to float32, as in a log, and the bid of `formula` at `lam` as the `rules` submit it."""
    pctr = np.float64(np.float32(pctr))
    return pctr, get_submitted_bid(compute_formula_bid(pctr, lam, Formula(*formula)), budget_left, Rules(*rules))


@jit()
def submit_bid(offer: float, budget_left: int, rules: tuple) -> float:
    """Return `offer` as the `rules` submit it with `budget_left` ticks."""
    return get_submitted_bid(offer, budget_left, Rules(*rules))


@jit()
def submit_batch(bids: np.ndarray, floors: np.ndarray, budget_left: int, rules_tuple: tuple) -> int:
    """Submit `bids` in place, so that those that reach their `floors` total at most `budget_left` ticks.

    Returns:
        The number of leading bids that are the same as if each had been submitted alone.
    """
    rules = Rules(*rules_tuple)
    uncommitted = budget_left
    unchanged = 0
    for i in range(len(bids)):
        alone = get_submitted_bid(bids[i], budget_left, rules)
        bids[i] = get_submitted_bid(bids[i], uncommitted, rules)
        if unchanged == i and (bids[i] == alone or math.isnan(alone)):
            unchanged += 1
        if bids[i] >= floors[i]:
            uncommitted -= min(int(bids[i]), uncommitted)
    return unchanged


class SingleShading:
    """Computes the bids of a `PerRequestAgent` that only shades, and buffers their outcomes until the episode ends."""

    SAVED_FIELDS: ClassVar = {"outcomes": "_outcomes"}

    def __init__(self, bidding: Bidding, agent: PerRequestAgent, shading: Shading) -> None:
        self.bidding = bidding
        self.agent = agent
        self.shading = shading
        self._outcomes: list[tuple[float, float, int, bool]] = []  # pCTR, bid, ticks paid or LOST, click

    @classmethod
    def create_if_supported(cls, bidding: Bidding, task: Task) -> SingleShading | None:
        """Return None unless `bidding` shades, and a request's valuation is simply its pCTR / λ."""
        if not (isinstance(bidding, BatchBidding) and isinstance(bidding.agent, PerRequestAgent)):
            return None
        agent = bidding.agent
        if agent.agent.shading is None or agent.lookalike or agent.cold_start or np.isfinite(task.cpc_cap):
            return None
        if agent.price_learner:  # It needs each outcome's features.
            return None
        return cls(bidding, agent, agent.agent.shading)

    def compute_bid(self, pctr: np.float32, features: Mapping[str, float], floor: float | None) -> float:
        """Return the bid before the rules cap or cut it. `features` are from `encode_features`."""
        level = self.agent.pctr_level.get_ratio_to(self.shading.model.mean_log_pctr)
        return self.shading.shade_single_bid(
            float(pctr / level), features, floor, valuation=float(pctr) / self.bidding.lam
        )

    def add_outcome(self, pctr: float, bid: float, paid: int, click: bool) -> None:
        """Buffer the outcome of a bid. `paid` is LOST for a loss."""
        self._outcomes.append((pctr, bid, paid, click))

    def flush(self) -> None:
        """Pass the buffered outcomes to the agent as one batch."""
        if not self._outcomes:
            return
        pctr, bids, paid, clicks = map(np.array, zip(*self._outcomes, strict=True))
        self._outcomes.clear()
        won = paid != LOST
        requests = Requests(pctr.astype(np.float32))
        self.bidding.record(Outcomes(requests, bids, won, paid.clip(0), clicks & won, click_known=won))


def encode_features(features: Mapping[str, Any]) -> dict[str, float] | None:
    """Encode one request's `features` as in a `Log`. Return None if any is not a single string, code or quantity."""
    encoded: dict[str, float] = {}
    for name, value in features.items():
        if isinstance(value, str):
            encoded[name.lower()] = feature_code(value)
        elif isinstance(value, int | np.integer):
            encoded[name.lower()] = int(value) % CODE_COUNT
        elif isinstance(value, float | np.floating):
            encoded[name.lower()] = float(np.float32(value))
        else:
            return None
    return encoded
