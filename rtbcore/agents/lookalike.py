"""Lookalike bidding (Yakovleva et al.): each bid is weighted by the user's similarity to the training clickers."""

from dataclasses import replace

import numpy as np

from rtbcore.auction.formulas import Formula, compute_required_valuation
from rtbcore.model.log import Log
from rtbcore.model.requests import Requests
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

# "bid" is "zscore" with the weight applied to the bid, not the pCTR. "p70" is "zscore" with another observation for
# learners.
VARIANTS = ("zscore", "minmax", "bid", "p70")


class Lookalike:
    """Normalizes lookalike scores to weights, by their training mean and standard deviation, or minimum and range."""

    def __init__(self, variant: str, train: Log) -> None:
        scores = get_lookalike_scores(train)
        self.applies_to_bid = variant == "bid"
        if variant == "minmax":
            self.offset = float(scores.min())
            self.scale = float(np.ptp(scores))
        else:
            self.offset = float(scores.mean(dtype=np.float64))
            self.scale = float(scores.std(dtype=np.float64))
        if not self.scale > 0:
            raise InputError("all lookalike scores of the training log are equal")

    def compute_weights(self, scores: np.ndarray) -> np.ndarray:
        """Return a non-negative weight for each of `scores`."""
        return np.maximum((scores.astype(np.float64) - self.offset) / self.scale, 0)

    def fold_weights(self, train: Log, formula: Formula) -> Log:
        """Return `train` with pCTRs that win the same auctions under `formula` without weights, for fitting agents.

        Its `lookalike` column holds the weights in place of the scores.
        """
        weights = self.compute_weights(get_lookalike_scores(train))
        factors = _convert_to_pctr_factors(weights, train.price, formula) if self.applies_to_bid else weights
        pctr = np.minimum(train.pctr * factors, 1).astype(np.float32)
        return replace(train, pctr=pctr, lookalike=weights.astype(np.float32))


def get_lookalike_scores(log: Log | Requests) -> np.ndarray:
    """Return the `lookalike` column of `log`. Raise `InputError` if it is missing."""
    if log.lookalike is None:
        raise InputError(
            "there are no lookalike scores: learners.with_lookalike(campaign) makes them from a log's features, "
            "and Live.bid takes each request's as lookalike="
        )
    return log.lookalike


@jit()
def _convert_to_pctr_factors(weights: np.ndarray, price: np.ndarray, formula: Formula) -> np.ndarray:
    """Return the pCTR factors that are equivalent to the bid `weights` under `formula`.

    A bid times w reaches `price` where the unweighted bid reaches `price` / w, which needs less pCTR by this factor.
    """
    factors = weights.copy()
    for i in range(len(price)):
        if price[i] > 0 and weights[i] > 0:
            factors[i] = compute_required_valuation(float(price[i]), formula) / compute_required_valuation(
                price[i] / weights[i], formula
            )
    return factors


@jit()
def summarize_weights(weights: np.ndarray, percentile: bool) -> float:
    """Return the mean of the won auctions' `weights`, or their 70th percentile if `percentile`, for an observation."""
    if len(weights) == 0:
        return 0.0
    if percentile:
        return np.sort(weights)[70 * (len(weights) - 1) // 100]
    return weights.mean()
