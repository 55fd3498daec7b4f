"""Baseline agents that ignore the pCTR. Every other agent should outperform them."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from bidders.request_draw import hash_to_uniform
from rtbcore import AuctionAgent, Log, Task, param, rehearse
from rtbcore.utils.jit import jit

CANDIDATE_COUNT = 400  # geometrically spaced candidate bids: about 2% apart where prices reach 300
MAX_PRICE_FACTOR = 4  # candidates reach this multiple of the maximum price, at which `rand` still loses some auctions
# Finer ticks widen the gaps between candidates. If prices exceed this many ticks, the gap is also bisected, so that the
# bid does not depend on the prices' decimal places.
BISECTION_THRESHOLD = 1000
REFINEMENT_FACTORS = np.array([0.8, 0.9, 1, 1.1, 1.3])  # multiples of the estimate to replay


class AmountTable(NamedTuple):
    amount: float
    seed: int


class Const(AuctionAgent):
    """Bids one amount on every auction."""

    name = "const"
    random = False
    under_cap = "refuse"
    amount: float | None = param(None, "the bid", unit="price", allow_zero=True)

    @staticmethod
    @jit()
    def bid(pctr: float, auctions_left: int, budget_left: int, table: AmountTable) -> float:
        return table.amount

    def fit(self, task: Task) -> None:
        seed = task.seed % 2**63  # compiled code takes an int64

        def evaluate_amount(amount: float) -> float:
            self.table = AmountTable(float(amount), seed)
            return rehearse(self, task)

        if self.amount is None:
            amount = self._estimate_amount(task)
            if isinstance(task.train, Log):  # There are training rows to replay.
                candidates = np.append((amount * REFINEMENT_FACTORS).round(), [amount - 1, amount + 1])
                amount = max(np.unique(candidates), key=evaluate_amount)
            self.amount = float(amount)
        self.table = AmountTable(float(self.amount), seed)

    def compute_expected_costs(self, amount: float, prices: np.ndarray, first_price: bool) -> np.ndarray:
        """Return the expected cost of an auction at each of `prices`, given `amount`. All are in ticks."""
        paid = amount if first_price else prices
        return paid * (prices <= amount)

    def _estimate_amount(self, task: Task) -> float:
        """Return the minimum amount in ticks that spends the budget on `task`'s price histogram, or else the most."""
        prices, counts = task.price_counts()
        probabilities = counts / counts.sum()
        first_price_share = float(task.rules.first_price)
        if isinstance(task.train, Log) and task.train.first_price is not None:
            first_price_share = float(task.train.first_price.mean())
        shares = {True: first_price_share, False: 1 - first_price_share}

        def compute_rate(amount: float) -> float:
            return sum(
                share * self.compute_expected_costs(amount, prices, first_price) @ probabilities
                for first_price, share in shares.items()
                if share
            )

        amounts = np.unique(np.geomspace(1, MAX_PRICE_FACTOR * float(prices[-1]) + 1, CANDIDATE_COUNT).round())
        rates = [compute_rate(amount) for amount in amounts]
        best_index = min(int(np.searchsorted(rates, task.rate)), int(np.argmax(rates)))
        if prices[-1] <= BISECTION_THRESHOLD or best_index == 0:
            return amounts[best_index]
        gap = range(int(amounts[best_index - 1]), int(amounts[best_index]))
        target_rate = min(task.rate, rates[best_index])
        return float(gap.start + bisect_left(gap, target_rate, key=lambda amount: compute_rate(float(amount))))


class Rand(Const):
    """Bids a random amount, uniform from zero to a bound."""

    name = "rand"
    amount: float | None = param(None, "the bound", unit="price", allow_zero=True)

    @staticmethod
    @jit()
    def bid(pctr: float, auctions_left: int, budget_left: int, table: AmountTable) -> float:
        return table.amount * hash_to_uniform(table.seed, pctr, auctions_left)

    def compute_expected_costs(self, amount: float, prices: np.ndarray, first_price: bool) -> np.ndarray:
        win_probabilities = np.maximum(1 - prices / amount, 0)
        paid = (amount + prices) / 2 if first_price else prices
        return paid * win_probabilities
