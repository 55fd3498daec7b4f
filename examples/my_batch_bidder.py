"""An agent that bids a whole episode at once, with a scikit-learn model of the price.

rtb replay --campaign 2997 --agent examples/my_batch_bidder.py:MyBatchBidder --auction first
"""

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from rtbcore import BatchAgent, Requests
from rtbcore.data import feature_code


class MyBatchBidder(BatchAgent):
    """Bids `margin` times the predicted price, on requests whose valuation is at least that bid."""

    margin: float = 1.2
    blocked_domain: str = "example.com"

    def fit(self, task):
        train = task.log[-100_000:]
        self.categories = [name for name, column in train.features.items() if is_category(column)]
        encoder = OneHotEncoder(min_frequency=20, handle_unknown="infrequent_if_exist")
        self.model = make_pipeline(encoder, Ridge()).fit(self.build_matrix(Requests.of(train)), np.log1p(train.price))
        self.lam0 = task.best_lambda()

    def build_matrix(self, requests):
        constant = np.zeros(len(requests))  # so that a log with no features has a column too
        return np.column_stack([constant, *(requests.features[name] for name in self.categories)])

    def bids(self, requests, state):
        spend_ratio = (state.auctions_left / state.flight.auctions) / (
            (state.budget_left + 1) / (state.flight.budget + 1)
        )
        valuation = requests.pctr / (self.lam0 * max(spend_ratio, 0.01) ** 3)
        bids = self.margin * np.exp(self.model.predict(self.build_matrix(requests)))
        should_bid = valuation >= bids
        if "domain" in requests.features:
            should_bid &= requests.features["domain"] != feature_code(self.blocked_domain)
        return np.where(should_bid, bids, 0)


def is_category(column):
    """Return whether `column` is categorical, as opposed to a quantity or tags."""
    return isinstance(column, np.ndarray) and column.dtype == np.uint32
