"""The test for a feature that reveals an auction's outcome, and so cannot have been known before the bid.

One statistic serves the click, the win and the price: the share of a binary outcome's entropy that is removed by the
feature values on which the outcome (almost) never varies. A predictive feature shifts probabilities; a leak makes them
0 or 1. Each row is judged by the other rows of its value, so rare values prove nothing.
"""

import math

import numpy as np

from rtbcore.model.log import Log, Tags
from rtbcore.stats.row_sampling import sample_row_indices

MIN_EVIDENCE = math.log(1e6)  # in nats, against a feature that is merely predictive
MAX_EXCEPTION_RATE = 0.02  # relative to the outcome's own rate
BIN_COUNT = 16  # of a quantity, within each class of the outcome
SAMPLE_ROWS = 10_000
# The shares of the entropy above which a feature is a leak. No legitimate feature rules clicks in or out, but a site
# may always be too expensive to win, and a few slots may each have their own range of prices.
MAX_CLICK_SHARE = 0.03
MAX_WIN_SHARE = 0.35
MAX_PRICE_SHARE_OF_CATEGORIES = 0.85
MAX_PRICE_SHARE_OF_QUANTITIES = 0.5
PRICE_QUANTILES = np.array([4, 2, 6, 1, 3, 5, 7]) / 8
MIN_PRICE_THRESHOLDS = 5


def has_click_leakage(log: Log, name: str) -> bool:
    """Return whether the feature `name` reveals the clicks of `log`, all of which must be known."""
    feature = log.features[name]
    is_click = log.click.view(bool)
    if isinstance(feature, Tags):
        is_click = np.repeat(is_click, np.diff(feature.offsets))
        feature = feature.values[feature.offsets[0] : feature.offsets[-1]]
    return compute_explained_entropy_share(feature, is_click) > MAX_CLICK_SHARE


def find_auction_leaks(log: Log, names: list[str]) -> list[str]:
    """Return those of the features `names` that reveal which bids of `log` won, or its known prices."""
    rows = sample_row_indices(len(log), SAMPLE_ROWS)
    won = None if log.won is None else log.won[rows].view(bool)
    is_priced = (
        np.full(len(log.price[rows]), log.facts.has_prices)
        if log.price_known is None
        else log.price_known[rows].view(bool)
    )
    prices = log.price[rows][is_priced]
    thresholds = list(dict.fromkeys(np.quantile(prices, PRICE_QUANTILES))) if len(prices) else []
    if 0 < len(thresholds) < MIN_PRICE_THRESHOLDS:  # Most rows have one price, such as a floor.
        thresholds = list(dict.fromkeys(np.quantile(np.unique(prices), PRICE_QUANTILES, method="lower")))

    def reveals_price(values: np.ndarray) -> bool:
        max_share = MAX_PRICE_SHARE_OF_QUANTITIES if values.dtype.kind == "f" else MAX_PRICE_SHARE_OF_CATEGORIES
        slack = (1 - max_share) * len(thresholds)
        for threshold in thresholds:
            slack -= 1 - compute_explained_entropy_share(values, prices > threshold)
            if slack < 0:
                return False
        return len(thresholds) >= MIN_PRICE_THRESHOLDS

    leaks = []
    for name in names:
        feature = log.features[name]
        values = (
            (feature.offsets[1:][rows] > feature.offsets[:-1][rows]).view(np.uint8)
            if isinstance(feature, Tags)
            else feature[rows]
        )
        if (won is not None and compute_explained_entropy_share(values, won) > MAX_WIN_SHARE) or reveals_price(
            values[is_priced]
        ):
            leaks.append(name)
    return leaks


def compute_explained_entropy_share(values: np.ndarray, outcome: np.ndarray) -> float:
    """Return the share of the entropy of the Boolean `outcome` that `values` determine, or 0 without evidence."""
    positive_count = np.count_nonzero(outcome)
    if not 0 < positive_count < len(outcome):
        return 0.0
    if values.dtype.kind == "f":
        values = _bin_quantities(values, outcome)
    distinct, counts = np.unique(values, return_counts=True)
    positive_values, positive_counts = np.unique(values[outcome], return_counts=True)
    positives = np.zeros(len(distinct), np.int64)
    positives[distinct.searchsorted(positive_values)] = positive_counts

    rate = positive_count / len(outcome)
    information = evidence = 0.0
    for hits, probability in ((positives, rate), (counts - positives, 1 - rate)):
        # A row is predicted to be a hit if the other rows of its value have almost no misses.
        misses = counts - hits
        allowed = MAX_EXCEPTION_RATE * (1 - probability) * (counts - 1)
        correct = hits[(counts > 1) & (misses <= allowed)].sum()
        wrong = misses[(counts > 1) & (misses - 1 <= allowed)].sum()
        if correct and wrong <= 5 * MAX_EXCEPTION_RATE * (1 - probability) * (correct + wrong):
            information += _compute_log_likelihood_ratio(correct, wrong, probability)
            # A legitimate value may raise a probability to its root: from 0.1% to 3%, or from 98% to 99%.
            evidence += _compute_log_likelihood_ratio(correct, wrong, math.sqrt(probability))
    entropy = -positive_count * math.log(rate) - (len(outcome) - positive_count) * math.log1p(-rate)
    return min(information / entropy, 1.0) if evidence > MIN_EVIDENCE else 0.0


def _compute_log_likelihood_ratio(hits: int, misses: int, probability: float) -> float:
    """Return the nats by which the observed share of `hits` explains the counts better than `probability` does."""
    total = hits + misses
    return sum(
        count * math.log(count / total / p) for count, p in ((hits, probability), (misses, 1 - probability)) if count
    )


def _bin_quantities(values: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Return the bin of each of `values`. Each edge is a bin of its own, and so is NaN."""
    classes = [values[mask][sample_row_indices(int(mask.sum()), SAMPLE_ROWS)] for mask in (outcome, ~outcome)]
    finite = [np.sort(one[~np.isnan(one)]) for one in classes]
    edges = np.unique(
        [edge for one in finite if len(one) for edge in one[np.linspace(0, len(one) - 1, BIN_COUNT + 1, dtype=int)]]
    )
    bins = edges.searchsorted(values, "left") + edges.searchsorted(values, "right")
    return np.where(np.isnan(values), -1, bins).astype(np.int16)
