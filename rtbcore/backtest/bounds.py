"""Worst-case and best-case bounds of a replay on a bid log with censored prices."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from rtbcore.agents.preparation import BID_CEILING_FACTOR
from rtbcore.auction.rules import LOST, get_min_winning_bid
from rtbcore.backtest.trace import Trace
from rtbcore.model.log import MAX_TICKS, Campaign, Log
from rtbcore.prices.imputation import impute_max_prices, impute_min_prices
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.jit import jit


class KnownClicks(NamedTuple):
    """Totals of the won auctions that have a click label, because the logged bid also won them."""

    impressions: int
    cost: int  # ticks


class Estimate(NamedTuple):
    """The uncertainty of a replay on a log with censored prices."""

    value_range: tuple[float, float]  # worst-case and best-case bounds over the censored prices
    unconfirmed: float  # share of the value from wins that the log cannot confirm


def iter_bounding_markets(campaign: Campaign, protocol: Protocol) -> Iterator[tuple[Campaign, Protocol]]:
    """Yield `campaign` with censored prices at their minimum, then at their maximum, each with its `protocol`."""
    yield _map_splits(campaign, impute_min_prices), protocol

    # An unwinnable price is one tick above a bid cap, which is set above every pacer's own bid ceiling.
    max_price = max(_get_max_observed_price(log) for log in (campaign.train, campaign.test) if isinstance(log, Log))
    cap = min(BID_CEILING_FACTOR * max_price + 1, MAX_TICKS - 1, protocol.get_tick_rules(campaign.test.scale).cap)
    unwinnable_price = max(cap, max_price) + 1
    capped_protocol = replace(protocol, max_bid=Fraction(cap, campaign.test.scale))
    yield _map_splits(campaign, partial(impute_max_prices, unwinnable_price=unwinnable_price)), capped_protocol


def _get_max_observed_price(log: Log) -> int:
    """Return the maximum of the uncensored prices and logged bids of `log`, in ticks."""
    if log.bid is None or log.price_known is None:
        return log.max_price
    return int(max(log.bid.max(initial=0), (log.price * log.price_known).max(initial=0)))


def _map_splits(campaign: Campaign, transform: Callable[[Log], Log]) -> Campaign:
    train = transform(campaign.train) if isinstance(campaign.train, Log) else campaign.train
    return replace(campaign, train=train, test=transform(campaign.test))


def count_labeled_wins(trace: Trace) -> KnownClicks:
    """Return the count and cost of the wins in `trace` that have a click label."""
    labeled = trace.paid != LOST
    if trace.log.won is not None:
        labeled &= trace.log.won.view(bool)
    return KnownClicks(int(np.count_nonzero(labeled)), int(trace.paid.sum(where=labeled)))


def compute_unconfirmed_share(trace: Trace) -> float:
    """Return the share of the value in `trace` from unconfirmed wins.

    A win is confirmed if its price is uncensored, or if the bid beats a logged bid that won.
    """
    log = trace.log
    if log.bid is None or log.won is None or log.price_known is None:
        return 0.0
    # In a first-price auction, the amount paid equals the submitted bid.
    submitted_bids = trace.paid if trace.rules.first_price else trace.bids
    if log.first_price is not None:
        submitted_bids = np.where(log.first_price, trace.paid, trace.bids)
    tie_margin = get_min_winning_bid(0, trace.rules)
    return _unconfirmed_share_kernel(
        log.pctr, trace.paid, submitted_bids, log.bid, log.won, log.price_known, tie_margin, trace.rules.cap
    )


@jit()
def _unconfirmed_share_kernel(
    pctr: np.ndarray,
    paid: np.ndarray,
    submitted_bids: np.ndarray,
    logged_bid: np.ndarray,
    logged_won: np.ndarray,
    price_known: np.ndarray,
    tie_margin: int,
    cap: int,
) -> float:
    value = 0.0
    unconfirmed = 0.0
    for row in range(len(pctr)):
        if paid[row] != LOST:
            value += pctr[row]
            beats_logged_bid = min(submitted_bids[row], cap) >= logged_bid[row] + tie_margin
            if not (price_known[row] or (logged_won[row] and beats_logged_bid)):
                unconfirmed += pctr[row]
    return unconfirmed / value if value else 0.0
