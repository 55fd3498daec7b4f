"""One market day: in each step every participant bids, the auctions are cleared, and each observes its outcome."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rtbcore.auction.clearing import NO_ADVERTISER, Clearing
from rtbcore.auction.totals import Totals
from rtbcore.competition.rules import EXPOSURE, clear_step, convert_to_ticks
from rtbcore.model.market_day import MarketDay
from rtbcore.utils.time_zones import DAY

NO_SLOT = 0  # slot numbers start at 1, as in AuctionNet


class SlotOutcomes(NamedTuple):
    """One advertiser's outcome in each auction of a step."""

    slot: np.ndarray  # from 1, or NO_SLOT
    price: np.ndarray  # ticks, also where the ad was not shown; 0 with no slot
    shown: np.ndarray  # booleans, sampled from the slot's exposure probability
    converted: np.ndarray  # booleans, sampled from the pCTR where the ad was shown


class StepOutcome:
    """A cleared step. Costs and values are expectations; impressions and conversions are sampled."""

    def __init__(self, pctr: np.ndarray, budgets: np.ndarray, clearing: Clearing, rng: np.random.Generator) -> None:
        self.clearing = clearing
        advertiser_count, auctions = pctr.shape
        is_sold = clearing.winner != NO_ADVERTISER
        winner = np.maximum(clearing.winner, 0).astype(np.intp)  # an unsold slot adds zero to advertiser 0
        winners_pctr = pctr[winner, np.arange(auctions)] * is_sold
        # One draw serves all slots of an auction, since a slot is shown only if the one above it is.
        self._shown = is_sold & (rng.random(auctions, np.float32) < EXPOSURE[:, None])
        self._converted = self._shown & (rng.random(winner.shape, np.float32) < winners_pctr)

        self.cost = budgets - clearing.budget_left
        self.value = np.bincount(winner.ravel(), (winners_pctr * EXPOSURE[:, None]).ravel(), advertiser_count)
        self._impressions = np.bincount(winner.ravel(), self._shown.ravel(), advertiser_count)
        self._conversions = np.bincount(winner[self._converted], minlength=advertiser_count)

    def get_totals(self, advertiser_index: int) -> Totals:
        """Return the step's totals for the advertiser at `advertiser_index`."""
        return Totals(
            impressions=int(self._impressions[advertiser_index]),
            clicks=int(self._conversions[advertiser_index]),
            cost=int(self.cost[advertiser_index]),
            value=float(self.value[advertiser_index]),
        )

    def get_slot_outcomes(self, advertiser_index: int) -> SlotOutcomes:
        """Return the per-auction outcomes of the advertiser at `advertiser_index`."""
        is_own = self.clearing.winner == advertiser_index
        slot_numbers = np.arange(1, len(is_own) + 1)
        return SlotOutcomes(
            slot=slot_numbers @ is_own,
            price=(self.clearing.price * is_own).sum(axis=0),
            shown=(self._shown & is_own).any(axis=0),
            converted=(self._converted & is_own).any(axis=0),
        )


class Participant(Protocol):
    """Bids for one advertiser for one day, and exposes to its agent only what the agent may observe."""

    def write_bids(self, t: int, out: np.ndarray) -> None:
        """Fill `out` with the bids for step `t`, in ticks."""

    def observe_step(self, t: int, outcome: StepOutcome) -> None:
        """Process the `outcome` of step `t`."""


class DayAccounts(NamedTuple):
    """The accounts of a day, in ticks."""

    cost: np.ndarray  # by advertiser and step; expected, like the value
    value: np.ndarray
    mean_price: np.ndarray  # by slot and step, over the slots sold; NaN if there was none
    top_bidders: np.ndarray  # as in a `Clearing`, for all the day's auctions
    top_bids: np.ndarray


def get_budget_ticks(day: MarketDay) -> np.ndarray:
    """Return each advertiser's budget on `day`, rounded down to ticks."""
    return np.array([convert_to_ticks(advertiser.budget) for advertiser in day.advertisers])


def compute_step_times(day: MarketDay) -> list[int]:
    """Return the start of each step and the end of `day`, in Unix milliseconds. Day 0 is 1970-01-01."""
    return [day.number * DAY + t * DAY // day.steps for t in range(day.steps + 1)]


def run_market_day(
    day: MarketDay, participants: Sequence[Participant], first_price: bool, rng: np.random.Generator
) -> DayAccounts:
    """Run all steps of `day`, with one of `participants` per advertiser. `rng` samples impressions and conversions."""
    slot_count = len(EXPOSURE)
    accounts = DayAccounts(
        cost=np.zeros((len(participants), day.steps), np.int64),
        value=np.zeros((len(participants), day.steps)),
        mean_price=np.full((slot_count, day.steps), np.nan),
        top_bidders=np.empty((slot_count, day.auctions), np.int16),
        top_bids=np.empty((slot_count + 1, day.auctions), np.int64),
    )
    budgets = get_budget_ticks(day)
    bid_buffer = np.empty(len(participants) * int(np.diff(day.step_starts).max()))
    for t in range(day.steps):
        auctions = day.step(t)
        pctr = day.pctr[:, auctions]
        bids = bid_buffer[: pctr.size].reshape(pctr.shape)
        for participant, own_bids in zip(participants, bids, strict=True):
            participant.write_bids(t, own_bids)

        clearing = clear_step(bids, budgets, first_price)
        outcome = StepOutcome(pctr, budgets, clearing, rng)
        budgets = clearing.budget_left
        for participant in participants:
            participant.observe_step(t, outcome)

        accounts.cost[:, t] = outcome.cost
        accounts.value[:, t] = outcome.value
        accounts.mean_price[:, t] = _compute_mean_prices(clearing)
        accounts.top_bidders[:, auctions] = clearing.top_bidders
        accounts.top_bids[:, auctions] = clearing.top_bids
    return accounts


def _compute_mean_prices(clearing: Clearing) -> np.ndarray:
    is_sold = clearing.winner != NO_ADVERTISER
    with np.errstate(invalid="ignore"):
        return (clearing.price * is_sold).sum(axis=1) / np.count_nonzero(is_sold, axis=1)
