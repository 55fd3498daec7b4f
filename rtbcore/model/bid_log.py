"""Bid logs: one bidder's record of its bids and their outcomes, in which many market prices are censored.

A bid log is a `Log` with the columns `bid`, `won` and `price_known`, and an auction type in its facts. A censored
`price` holds the bound that the outcome implies: one tick above a losing bid, or the winning bid at first price.
A replay replaces those bounds with imputed prices: see `rtbcore.prices`.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from rtbcore.model.log import MAX_TICKS, Auction, Log, downcast_ticks
from rtbcore.utils.errors import InputError


def as_bid_log(log: Log, bids: ArrayLike, auction: Auction | ArrayLike = "second") -> Log:
    """Return the bid log that a bidder would have recorded on `log`, which must have every price.

    The bidder observes the click only on a win, and the market price only on a second-price win.

    Args:
        log: The auctions.
        bids: The bidder's bids, in ticks: one for each auction or one for all. They are rounded down, and win ties.
            NaN is no bid, which counts as a bid of zero.
        auction: "second" or "first": whether the winner pays the market price or its own bid. For a mixed log,
            one of the two for each auction, or a boolean mask of the first-price auctions.

    Example:
        >>> bid_log = as_bid_log(campaign.test, bids=campaign.test.pctr * 30_000, auction="first")
    """
    if log.is_bid_log or not log.facts.has_prices:
        raise InputError("as_bid_log takes a log with every price, but `log` is a bid log or has no prices")
    is_first_price = _parse_auction_types(auction, len(log))
    bid_values = np.nan_to_num(np.asarray(bids, np.float64), nan=0.0)
    if bid_values.shape not in ((), (len(log),)) or not ((bid_values >= 0) & (bid_values <= MAX_TICKS)).all():
        raise InputError(
            f"bids has shape {bid_values.shape}; give one bid, or one for each of the {len(log):,} auctions, "
            "from 0 to 2**62 ticks"
        )
    bid = np.broadcast_to(bid_values, len(log)).astype(np.int64)
    won = bid >= log.price
    return attach_bid_outcomes(log, bid, won, price_known=won & ~is_first_price, is_first_price=is_first_price)


def attach_bid_outcomes(
    log: Log, bid: np.ndarray, won: np.ndarray, price_known: np.ndarray, is_first_price: np.ndarray
) -> Log:
    """Return `log` as a bid log with `bid` in integer ticks and the masks `won`, `price_known` and `is_first_price`.

    Prices are kept only where `price_known`, and clicks and revenue only where `won`. A known price must not exceed
    a winning bid, and is raised by one tick if it ties with a losing bid. At first price, a winning bid is the cost.
    """
    price_bound = bid.astype(np.int64) + ~won
    price = np.where(price_known, log.price, price_bound)
    np.maximum(price, price_bound, out=price, where=~won)
    bid_log = replace(
        log,
        price=downcast_ticks(price),
        click=log.click & won,
        revenue=None if log.revenue is None else log.revenue * won,
        bid=downcast_ticks(bid),
        won=won.view(np.uint8),
        price_known=price_known.view(np.uint8),
    )
    return set_auction_types(bid_log, is_first_price)


def restore_logged_rows(log: Log) -> Log:
    """Return `log` with the advertiser and the valuation of each logged bid, where shared requests were merged."""
    if (ratio := log.logged_value_ratio) is None:
        return log
    return replace(
        log,
        pctr=log.pctr * ratio if len(log.pctr) else log.pctr,
        value=None if log.value is None else log.value * ratio,
        advertiser=log.logged_advertiser,
        logged_advertiser=None,
        logged_value_ratio=None,
    )


def set_auction_types(log: Log, is_first_price: np.ndarray) -> Log:
    """Return `log` with the auction type of the mask `is_first_price`, which becomes a column only if it varies."""
    auction = classify_auctions(is_first_price)
    first_price = is_first_price.astype(np.uint8) if auction == "mixed" else None
    return replace(log, first_price=first_price, facts=replace(log.facts, auction=auction))


def classify_auctions(is_first_price: np.ndarray) -> Auction:
    """Return the auction type of a log whose first-price auctions are the mask `is_first_price`."""
    return "second" if not is_first_price.any() else "first" if is_first_price.all() else "mixed"


def _parse_auction_types(auction: ArrayLike, row_count: int) -> np.ndarray:
    """Return the first-price mask that `auction` gives for all `row_count` rows, or for each."""
    types = np.asarray(auction)
    if types.shape not in ((), (row_count,)):
        raise InputError(f"auction has shape {types.shape}; give one type, or one for each of {row_count:,} auctions")
    if types.ndim and types.dtype == bool:
        return types
    if not (is_valid := np.isin(types, ("first", "second"))).all():
        raise InputError(f"auction is {types[~is_valid].tolist()[0]!r}, but must be first or second (price)")
    return np.asarray(types == "first")
