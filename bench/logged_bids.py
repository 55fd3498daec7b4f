"""Synthetic logged bids, with which the benchmarks convert a fully priced log to a bid log."""

import numpy as np

MAX_BID = 400
BID_NOISE_STD = 0.3  # the standard deviation of the lognormal noise on a linear bidder's bids


def make_logged_bids(log, share):
    """Return the bids of a noisy linear bidder whose wins cost the fraction `share` of `log`, by bisection on λ."""
    valuation = log.pctr * np.exp(np.random.default_rng(0).normal(0, BID_NOISE_STD, len(log)))
    low = 1e-12
    high = 1.0
    for _ in range(50):
        lam = np.sqrt(low * high)
        bids = np.minimum(np.floor(valuation / lam), MAX_BID)
        if log.price[bids >= log.price].sum(dtype=np.int64) > share * log.cost:
            low = lam
        else:
            high = lam
    return bids
