"""The constrained MDP of Du et al. (2017): one linear programme gives a fixed bid for each range of pCTR."""

from typing import NamedTuple

import numpy as np

from bidders.request_draw import hash_to_uniform
from rtbcore import AuctionAgent, InputError, Log, Task, param
from rtbcore.auction.rules import get_min_winning_bid
from rtbcore.utils.jit import jit

SAMPLE_SIZE = 1_000_000  # sample size for a longer log
TOP_BIN_HALVINGS = 4  # much of the value is in the last few per mille of the pCTRs
SOLVER_UNIT = 1000  # all value and all cost are scaled to this, which suits the solver's tolerances


class BidsByBin(NamedTuple):
    """The policy. At a vertex of the linear programme, a bin mixes at most two bids."""

    edges: np.ndarray  # the pCTR boundaries between bins
    primary_bid: np.ndarray
    secondary_bid: np.ndarray
    primary_probability: np.ndarray


class Cmdp(AuctionAgent):
    """A bid for each pCTR bin, from a linear programme that holds the expected cost to the budget."""

    name = "cmdp"
    random = False
    under_cap = "refuse"
    bins: int = param(60, "pCTR bins; the highest is divided further", at_most=1000)
    levels: int = param(100, "bids to choose from, at quantiles of the price", at_most=1000)

    @staticmethod
    @jit()
    def bid(pctr: float, auctions_left: int, budget_left: int, table: BidsByBin) -> float:
        pctr_bin = np.searchsorted(table.edges, pctr, side="right")
        if hash_to_uniform(0, pctr, auctions_left) < table.primary_probability[pctr_bin]:
            return table.primary_bid[pctr_bin]
        return table.secondary_bid[pctr_bin]

    def fit(self, task: Task) -> None:
        log = task.log.sample(SAMPLE_SIZE)
        edges = self._compute_bin_edges(log)
        prices = self._select_candidate_prices(log, task.rules.cap)
        probabilities = _solve_bid_probabilities(log, edges, prices, task)

        bid_order = np.argsort(-probabilities, axis=1)
        bids = get_min_winning_bid(prices, task.rules).astype(np.float64)
        self.table = BidsByBin(
            edges=edges,
            primary_bid=bids[bid_order[:, 0]],
            secondary_bid=bids[bid_order[:, min(1, len(bids) - 1)]],
            primary_probability=probabilities.max(axis=1),
        )

    def _compute_bin_edges(self, log: Log) -> np.ndarray:
        uniform_quantiles = np.arange(1, self.bins) / self.bins
        top_quantiles = 1 - 0.5 ** np.arange(1, TOP_BIN_HALVINGS + 1) / self.bins
        return np.unique(np.quantile(log.pctr, np.append(uniform_quantiles, top_quantiles))).astype(np.float64)

    def _select_candidate_prices(self, log: Log, cap: int) -> np.ndarray:
        quantiles = np.quantile(log.price, np.linspace(0, 1, self.levels + 1), method="lower").astype(np.int64)
        return np.unique(np.append(0, np.minimum(quantiles, cap)))


def _solve_bid_probabilities(log: Log, edges: np.ndarray, bids: np.ndarray, task: Task) -> np.ndarray:
    """Return the probability of each of `bids` (ticks) in each pCTR bin that maximises value within the budget."""
    from scipy import sparse
    from scipy.optimize import linprog

    bin_count = len(edges) + 1
    column_count = len(bids) + 1  # the last holds the prices above every bid
    row_cells = np.searchsorted(edges, log.pctr, side="right") * column_count + np.searchsorted(bids, log.price)

    def sum_wins(column: np.ndarray) -> np.ndarray:
        by_min_winning_bid = np.bincount(row_cells, column, bin_count * column_count).reshape(bin_count, column_count)
        return by_min_winning_bid.cumsum(axis=1)[:, :-1]

    value = sum_wins(log.pctr)
    first_price = np.full(len(log), task.rules.first_price) if log.first_price is None else log.first_price
    cost = sum_wins(first_price) * bids.astype(np.float64) + sum_wins(log.price * (first_price == 0))
    budget = min(task.rate * len(log), cost[:, -1].sum())

    cost_unit = max(log.cost, 1) / SOLVER_UNIT
    solution = linprog(
        -SOLVER_UNIT * value.ravel() / (value[:, -1].sum() or 1),
        A_ub=cost.reshape(1, -1) / cost_unit,
        b_ub=[budget / cost_unit],
        A_eq=sparse.kron(sparse.eye(bin_count), np.ones((1, len(bids)))),  # each bin's probabilities sum to 1
        b_eq=np.ones(bin_count),
    )
    if not solution.success:
        raise InputError(f"the linear programme of cmdp failed: {solution.message}")
    return solution.x.reshape(value.shape)
