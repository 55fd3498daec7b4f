"""Selects the auctions that a replay offers: those that could have been bought, each of them once."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

import numpy as np

from rtbcore.data.logs.options import Reading
from rtbcore.model.log import BID_COLUMNS, Campaign, Log
from rtbcore.utils.errors import InputError

OUTCOME_COLUMNS = (*BID_COLUMNS, "price", "floor", "click", "revenue")


def select_offers(campaign: Campaign, reading: Reading) -> Campaign:
    """Return `campaign` with the rows of each split that `reading` offers. See `_select_rows`."""

    def select_split(log: Log) -> Log:
        offered, _, is_no_bid = _select_rows(log, reading)
        if len(log) and not len(offered):
            raise InputError(f"{campaign.name}: one split has no bid; choose another `split=`")
        return _add_no_bid_count(offered, is_no_bid)

    train = select_split(campaign.train) if isinstance(campaign.train, Log) else campaign.train
    return replace(campaign, train=train, test=select_split(campaign.test))


def split_offers(campaign: Campaign, log: Log, train_fraction: Fraction | None, reading: Reading) -> Campaign:
    """Return `campaign`, a split of the single `log`, with the rows that `reading` offers.

    It is split again at `train_fraction` of those rows. If that is None, the boundary stays where it is.
    """
    offered, is_offered, is_no_bid = _select_rows(log, reading)
    if offered is log:
        return campaign
    rows = np.flatnonzero(is_offered)
    boundary = len(log) - len(campaign.test)
    if train_fraction is not None:
        boundary = int(rows[int(train_fraction * len(rows))]) if len(rows) else 0
    train_row_count = int(rows.searchsorted(boundary))
    if not 0 < train_row_count < len(rows):
        raise InputError(
            f"{campaign.name}: `split=` leaves one split with none of the {len(rows):,} auctions that were bid on; "
            "choose another"
        )
    return Campaign(
        campaign.name,
        _add_no_bid_count(offered[:train_row_count], is_no_bid[:boundary]),
        _add_no_bid_count(offered[train_row_count:], is_no_bid[boundary:]),
    )


def _add_no_bid_count(log: Log, is_no_bid: np.ndarray) -> Log:
    count = int(np.count_nonzero(is_no_bid))
    return replace(log, facts=replace(log.facts, no_bid_rows=log.facts.no_bid_rows + count)) if count else log


def _select_rows(log: Log, reading: Reading) -> tuple[Log, np.ndarray, np.ndarray]:
    """Return the offered rows of `log`, their mask, and the mask of the rows that were left out for having no bid."""
    is_no_bid = np.zeros(len(log), bool)
    if log.bid is not None and log.won is not None and not reading.include_no_bids:
        is_no_bid = (log.bid == 0) & (log.won == 0)
    is_offered = ~is_no_bid
    if log.request is not None and log.advertiser is not None:
        log, is_offered = _merge_shared_requests(log, is_offered)
    return log if is_offered.all() else log.where(is_offered), is_offered, is_no_bid


def _merge_shared_requests(log: Log, is_eligible: np.ndarray) -> tuple[Log, np.ndarray]:
    """Return `log`, and the mask `is_eligible` with only the row of highest value of each request.

    In a bid log that row takes the outcome of the request's logged row: the win, or else the highest bid.
    """
    assert log.request is not None and log.advertiser is not None
    request = log.request
    values = log.values if len(log.values) else np.ones(len(log), np.float32)
    rows = np.flatnonzero(is_eligible & (request > 0))

    def find_best_rows(scores: np.ndarray) -> np.ndarray:
        """Return the first of `rows` with the highest of `scores` in each request, in the order of the requests."""
        order = rows[np.lexsort((-scores[rows], request[rows]))]
        return order[np.diff(request[order], prepend=0) > 0]

    merged = replace(log, request=None)
    if log.bid is not None and log.won is not None:
        logged_rows = find_best_rows(np.where(log.won, np.inf, log.bid))
        # Each further win of one request paid for another impression, and so stays an auction of its own.
        rows = rows[(log.won[rows] == 0) | np.isin(rows, logged_rows)]
    best_rows = find_best_rows(values)
    if log.is_bid_log:
        sources = np.arange(len(log))
        sources[best_rows] = logged_rows
        merged = replace(
            merged,
            **{name: column[sources] for name in OUTCOME_COLUMNS if (column := getattr(log, name)) is not None},
            logged_advertiser=log.advertiser[sources],
            logged_value_ratio=np.divide(values[sources], values, out=np.ones(len(log), np.float32), where=values > 0),
        )
    is_offered = is_eligible.copy()
    is_offered[rows] = False
    is_offered[best_rows] = True
    return merged, is_offered
