"""The rules of AuctionNet's market (Su et al. 2024): the tick size, the clearing and counterfactual slot prices."""

import math

import numpy as np

from rtbcore.auction.clearing import Clearing, clear
from rtbcore.model.log import MAX_TICKS
from rtbcore.model.money import to_ticks
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.jit import jit

# A tick is 1e-8 of money: small enough that ties are rare, while prices still fit in 32 bits.
SCALE = 100_000  # ticks in one unit of a price per thousand impressions, as in a `Log`
TICKS_PER_MONEY = to_ticks(1, SCALE)

# Slot 1 is always shown, slot 2 with probability 0.8, and slot 3 with probability 0.6 given that slot 2 was.
EXPOSURE = np.array([1.0, 0.8, 0.48])
RESERVE = round(0.0001 * TICKS_PER_MONEY)  # a slot whose price is no higher stays unsold


class CompetitionProtocol(Protocol):
    """The protocol `auctionnet` with several slots. An episode's requests arrive at once, before its λ is set."""

    slots = len(EXPOSURE)


def convert_to_ticks(budget: float) -> int:
    """Convert `budget` from money to ticks, rounding down."""
    return min(int(budget * TICKS_PER_MONEY), MAX_TICKS)


def clear_step(bids: np.ndarray, budgets: np.ndarray, first_price: bool) -> Clearing:
    """Clear `bids` subject to `budgets`, both in ticks, with this market's exposure and reserve price."""
    return clear(bids, budgets, EXPOSURE, RESERVE, first_price)


def compute_slot_prices(
    top_bidders: np.ndarray, top_bids: np.ndarray, advertiser_index: int, first_price: bool
) -> np.ndarray:
    """Return the minimum price in ticks of each slot for the advertiser at `advertiser_index`, given its rivals' bids.

    The shape is (slots, auctions). `top_bidders` and `top_bids` are as in a `Clearing`. Under second price, a slot
    whose price would not exceed the reserve cannot be won, and its price is infinite.
    """
    prices = np.empty((len(EXPOSURE), top_bids.shape[1]))
    _write_prices(top_bidders, top_bids, advertiser_index, RESERVE + 1.0 if first_price else math.inf, prices)
    return prices


@jit()
def _write_prices(
    top_bidders: np.ndarray, top_bids: np.ndarray, advertiser_index: int, price_at_reserve: float, out: np.ndarray
) -> None:
    is_ahead = np.zeros(out.shape[1], np.bool_)  # whether the advertiser's bid ranked at this slot or above
    for slot in range(len(out)):
        bidders = top_bidders[slot]
        same_rank = top_bids[slot]
        next_rank = top_bids[slot + 1]
        prices = out[slot]
        for i in range(len(prices)):
            is_ahead[i] |= bidders[i] == advertiser_index
            rival_bid = same_rank[i] + is_ahead[i] * (next_rank[i] - same_rank[i])  # a branch would not vectorise
            prices[i] = float(rival_bid) if rival_bid > RESERVE else price_at_reserve
