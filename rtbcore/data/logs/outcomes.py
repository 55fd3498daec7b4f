"""Determines whether a log is a bid log, its auction type, and what each row says of its market price.

Amounts are in the file's unit, and negative where a cell is empty.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rtbcore.data.logs.auction_types import (
    FIRST,
    FIRST_PRICE_SHARE,
    MAX_ROUNDING,
    SECOND,
    UNSTATED,
    CandidateColumns,
    Payments,
    analyze_payments,
    parse_auction_types,
    resolve_auction_types,
)
from rtbcore.data.logs.options import AUCTION_TYPE, BID, CLICK, FLOOR, MIN_BID_TO_WIN, MISSING_AMOUNT, PRICE, WON
from rtbcore.data.logs.units import find_min_scale
from rtbcore.data.logs.validation import has_unit_mismatch
from rtbcore.data.tables.schema import BadRowsError, validate_rows
from rtbcore.model.bid_log import classify_auctions
from rtbcore.model.log import Auction, Log
from rtbcore.utils.errors import InputError

MIN_FIRST_PRICE_SHARE = 0.5  # below this share, a price column cannot be what first-price wins paid
# With no `won` column, rows with no price are lost bids if they are this share. Fewer may be gaps or free wins.
MIN_LOST_SHARE = 0.05
READ_AS_FULL_LOG = 'If each row has its market price and its click, read it with `columns={"won": ""}`'


class Outcomes(NamedTuple):
    """What the rows of a bid log say."""

    bid: np.ndarray  # of a win at first price, what it paid
    won: np.ndarray
    price: np.ndarray  # 0 where it is unknown
    price_known: np.ndarray
    is_first_price: np.ndarray
    floor: np.ndarray | None
    paid_own_bid: float  # the share of the wins that paid their bid, or a fixed ratio of it
    remark: str  # on what was inferred, for the user


def find_outcomes(
    columns: Mapping[str, np.ndarray],
    auction_names: Sequence[str],
    auction: Auction | None,
    candidates: CandidateColumns,
    is_preview: bool = False,
) -> Outcomes | None:
    """Return the outcomes if `columns`, by key, are those of a bid log, and None for a log with every price.

    Args:
        auction_names: The values of its auction type column, which holds indices into them.
        auction: The type to assume if it states none.
        candidates: The columns that may determine the type in a mixed log that states none.
        is_preview: Whether to accept a mixed log in which the types of the losses are unknown.
    """
    paid = columns.get(PRICE.key)
    bid = columns.get(BID.key)
    click = columns.get(CLICK.key, np.zeros(1, np.int8))
    won = _find_wins(columns, click, is_bid_log=auction is not None)
    validate_rows(won & (click < 0), "the click is missing")
    if bid is None and not won.all():
        raise InputError(
            'the log says which auctions were won, but not what was bid; name the bids with `columns={"bid": NAME}`. '
            + READ_AS_FULL_LOG
        )
    payments = None
    has_every_price = paid is not None and won.all() and auction is None
    if paid is not None and bid is not None:
        payments = analyze_payments(bid, paid, np.flatnonzero(won & (paid > 0) & (bid > 0)))
        if payments.proportional_share >= FIRST_PRICE_SHARE or (payments.is_mixed and (paid <= bid).all()):
            has_every_price = False
    if bid is None or has_every_price:
        if paid is not None:
            validate_rows(paid < 0, "the price is missing. If such rows are lost bids, add a column `won` of 0 and 1")
        return None

    if not won.any():
        raise InputError("the bid log has no wins, and so no cost and no clicks; export a log that includes wins")
    validate_rows(
        ~won & (click > 0), f"the bid lost, but has a click; correct the one or the other. {READ_AS_FULL_LOG}"
    )
    validate_rows(won & (bid < 0), "the auction was won, but the bid is missing")
    if paid is not None:
        rounding = MAX_ROUNDING / find_min_scale(paid[won])
        if has_unit_mismatch(bid[won], paid[won]):
            raise InputError(
                "no win paid over 0.1% of its bid, so the bids and the prices are in different units, such as per "
                "thousand and per impression; give both in one unit"
            )
        cause = "the bid won, but the price is above it; give both in one unit and without fees, or remove such rows"
        validate_rows(won & (paid > bid + rounding), f"{cause}. {READ_AS_FULL_LOG}")
    stated = np.zeros(1, np.uint8)
    if AUCTION_TYPE.key in columns:
        stated = parse_auction_types(auction_names, columns[AUCTION_TYPE.key])
    is_first_price, remark = _find_first_price_rows(columns, won, stated, auction, payments, candidates, is_preview)
    first_payments = payments
    if paid is not None and classify_auctions(is_first_price) == "mixed":
        first_payments = analyze_payments(bid, paid, np.flatnonzero(won & is_first_price & (paid > 0) & (bid > 0)))
    if paid is not None and first_payments and is_first_price.any():
        if first_payments.proportional_share < MIN_FIRST_PRICE_SHARE and (won & is_first_price).any():
            raise InputError(
                "the auction type is first price, but most such wins have a price that is no fixed share of their bid. "
                'If that is the minimum bid to win, name its column with `columns={"min_bid_to_win": NAME}`; '
                'if each win paid its bid, leave it out with `columns={"price": ""}`'
            )
        if first_payments.ratio < 1:
            columns = _deduct_fee(columns, won, is_first_price, first_payments.ratio)
            remark += f" First-price wins paid {first_payments.ratio:.1%} of their bids, so bids are read at that rate."
    bid, price = _reconcile_bids_and_prices(columns, won, is_first_price)
    share = payments.proportional_share if payments else 1.0
    is_first_price = np.broadcast_to(is_first_price, len(won))
    return Outcomes(bid, won, np.maximum(price, 0), price >= 0, is_first_price, columns.get(FLOOR.key), share, remark)


def find_common_auction(train: Log, test: Log) -> Auction | None:
    """Return the type that `train` and `test` have as one log, if they were judged differently but are of one kind."""
    if train.facts.auction == test.facts.auction:
        return None
    win_counts, shares = [], []
    for part in (train, test):
        if part.bid is None or (part.won is None and (part.price > part.bid).any()):  # It knows lost auctions' prices.
            return None
        win_counts.append(len(part) if part.won is None else np.count_nonzero(part.won))
        share = part.facts.paid_own_bid
        shares.append(np.mean(part.price == part.bid) if share is None else share)
    if min(shares) < MIN_FIRST_PRICE_SHARE and "first" in (train.facts.auction, test.facts.auction):
        return None  # The market has changed.
    auction = _infer_auction(float(np.average(np.array(shares), weights=np.array(win_counts))))
    return None if auction == "second" and "mixed" in (train.facts.auction, test.facts.auction) else auction


def describe_bid_log(log: Log, has_won_column: bool) -> str:
    """Return the note on the bid log `log`."""
    assert log.won is not None and log.price_known is not None
    types = "first-price and second" if log.facts.auction == "mixed" else log.facts.auction
    bid_count = np.count_nonzero((log.bid != 0) | log.won)
    text = (
        f"a bid log of {types}-price auctions. {np.count_nonzero(log.won):,} of its {bid_count:,} bids won, "
        f"and {np.count_nonzero(log.price_known):,} market prices are known."
    )
    if not has_won_column and not log.won.all():
        text += f" It has no `won` column, so the prices tell which bids lost. {READ_AS_FULL_LOG}."
    return text


def _infer_auction(paid_own_bid: float) -> Auction:
    return "first" if paid_own_bid >= FIRST_PRICE_SHARE else "second"


def _find_first_price_rows(
    columns: Mapping[str, np.ndarray],
    won: np.ndarray,
    stated: np.ndarray,
    auction: Auction | None,
    payments: Payments | None,
    candidates: CandidateColumns,
    is_preview: bool,
) -> tuple[np.ndarray, str]:
    """Return the first-price mask, which may be one value for all rows, and a remark. `stated` has the type codes."""
    bid = columns[BID.key]
    is_first, has_second = stated == FIRST, bool((stated == SECOND).any())
    states_both = has_second and is_first.any()
    is_unstated = (stated == UNSTATED) & ((bid > 0) | won)
    if not states_both:
        auction = "second" if has_second else "first" if is_first.any() else auction
        is_decided = not is_unstated.any() or (auction is not None and not stated.any())
        if is_decided or payments is None or not payments.is_mixed:
            return np.array((auction or _infer_auction(payments.proportional_share if payments else 1)) == "first"), ""
    if not is_unstated.any():
        return is_first, ""
    if payments and payments.is_mixed:
        paid = columns[PRICE.key]
        if resolved := resolve_auction_types(bid, paid, payments, candidates):
            remark = f" The auction types are inferred from {resolved[0]!r}, which decides what a win paid."
            return np.where(stated == UNSTATED, resolved[1], is_first), remark
        if is_preview:
            return np.isin(np.arange(len(won)), payments.rows[payments.is_proportional]), ""
        if not states_both:
            raise InputError(
                f"the log mixes first-price and second-price auctions: {payments.proportional_share:.0%} of its wins "
                f"paid {payments.ratio:.0%} of their bid, and no column tells the type of each row. Add a column "
                '`auction_type` with 1 or 2 in every row, or name it with `columns={"auction_type": NAME}`'
            )
    raise BadRowsError(
        np.flatnonzero(is_unstated), "the auction type is missing in a log that mixes types; fill in 1 or 2"
    )


def _deduct_fee(
    columns: Mapping[str, np.ndarray], won: np.ndarray, is_first_price: np.ndarray, ratio: float
) -> dict[str, np.ndarray]:
    """Return `columns` with the amounts of first-price rows times `ratio`, so that all are net, as the payments are."""
    scale = find_min_scale(columns[PRICE.key][won])
    net_columns = dict(columns)
    for key in {BID.key, MIN_BID_TO_WIN.key, FLOOR.key, PRICE.key} & columns.keys():
        is_gross = is_first_price & (columns[key] > 0) & (~won if key == PRICE.key else True)
        ticks = columns[key] * (ratio * scale)
        ticks = np.floor(ticks) if key == FLOOR.key else np.maximum(np.rint(ticks), 1)
        net_columns[key] = np.where(is_gross, ticks / scale, columns[key])
    return net_columns


def _find_wins(columns: Mapping[str, np.ndarray], click: np.ndarray, is_bid_log: bool) -> np.ndarray:
    """Return the `won` column, or else the wins that the prices show."""
    if WON.key in columns:
        return columns[WON.key] == 1
    paid = columns.get(PRICE.key)
    if paid is None:
        min_bid = columns[MIN_BID_TO_WIN.key]
        validate_rows(min_bid < 0, "the minimum bid to win is missing; add a column `won` of 0 and 1")
        return columns[BID.key] >= min_bid
    is_unpriced = paid < 0 if ((click > 0) & (paid == 0)).any() else paid <= 0  # A click shows that 0 is a free win.
    if not is_bid_log and is_unpriced.mean() < MIN_LOST_SHARE:
        return np.ones(len(paid), bool)
    if BID.key not in columns:
        raise InputError(
            "many rows have no price, and so seem to be lost bids, but the bid column does not hold amounts; "
            f'name the bids with `columns={{"bid": NAME}}`. {READ_AS_FULL_LOG}'
        )
    return ~is_unpriced


def _reconcile_bids_and_prices(
    columns: Mapping[str, np.ndarray], won: np.ndarray, is_first_price: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bids and the market prices with which a replay has the log's own wins at its own cost."""
    missing = np.float64(MISSING_AMOUNT)
    paid = columns.get(PRICE.key, missing)
    bid = np.maximum(columns[BID.key], 0.0)  # A request that got no bid is lost at any price.
    price = np.where(np.where(won, ~is_first_price, paid > bid), paid, missing)
    min_bid = columns.get(MIN_BID_TO_WIN.key)
    if min_bid is not None:
        price = np.where(~won & (min_bid >= bid) & (min_bid > 0), min_bid, price)  # An equal bid lost a tie.
        if not (min_bid[won] > 0).any():  # The exchange tells only losers, and 0 fills the other cells.
            min_bid = None
    if is_first_price.any():
        if min_bid is not None:
            validate_rows(
                won & is_first_price & (min_bid > bid),
                "the bid won, but the minimum bid to win is above it; remove such rows",
            )
        bid = np.where(won & is_first_price & (paid > 0), paid, bid)
    if min_bid is not None:
        price = np.where(won & (price < 0), np.minimum(min_bid, bid), price)
    if not is_first_price.all():
        remedy = 'fill in or remove such rows. If each win paid its bid, say so with `columns={"price": ""}`'
        validate_rows(
            won & ~is_first_price & (price < 0), f"the bid won at second price, but the price is missing; {remedy}"
        )
        bid = np.where(won, np.maximum(bid, price), bid)  # A rounded price may be slightly higher.
    return bid, price
