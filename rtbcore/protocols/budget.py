"""Budgets: a share or an amount of money, and the ticks that it gives each flight."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from rtbcore.model.clicks import undo_negative_sampling
from rtbcore.model.log import MAX_TICKS, Campaign, Log, Summary
from rtbcore.model.money import to_ticks
from rtbcore.protocols.days import mask_logged_episodes
from rtbcore.protocols.periods import get_advertiser_budget
from rtbcore.protocols.protocol import MISSING_TIMES_MESSAGE, Amount, Protocol, parse_positive_fraction
from rtbcore.utils.errors import InputError

DEFAULT_SHARE = "1/32"  # that of the published tables
# A share of this size never binds, even under first price or at higher prices. A larger one is probably meant as money.
MAX_SHARE = 8
DEFAULT_SHARE_OF_SPEND = "1"  # on a bid log, so that the default compares agents at the logged spend
MAX_SHARE_OF_SPEND = 100  # A bidder rarely buys less than 1% of the inventory.
ADVERTISER_BUDGET_LABEL = "own"  # one label for all AuctionNet advertisers' budgets, so that tables group them


@dataclass(frozen=True)
class Budget:
    """A share of what all auctions would cost, or an amount of money for each flight.

    On a bid log a share is of what each flight of the test part really spent.
    Wherever a `Budget` is taken, a bare number or text is a share.

    Example:
        >>> compare(campaign, agents, budgets=["1/64", Budget.money(50)])
    """

    amount: Fraction
    is_money: bool
    label: str = field(compare=False)  # as it was typed, for tables

    @classmethod
    def share(cls, share: Amount) -> Budget:
        """Return a budget of `share`, such as "1/32" or 0.03125. The protocol determines the reference cost."""
        return cls(parse_positive_fraction(share, "the budget share"), is_money=False, label=str(share))

    @classmethod
    def money(cls, money: Amount) -> Budget:
        """Return a budget of `money` per flight, in the unit of `spend`: a thousandth of the sum of the prices paid."""
        return cls(parse_positive_fraction(money, "the budget"), is_money=True, label=str(money))

    @classmethod
    def of(cls, budget: Budget | Amount | None) -> Budget:
        """Convert `budget` to a `Budget`: a number or string is a share, and None is `DEFAULT_BUDGET`."""
        if isinstance(budget, Budget):
            return budget
        return DEFAULT_BUDGET if budget is None else cls.share(budget)

    def resolve_default(self, campaign: Campaign, protocol: Protocol) -> Budget:
        """Return this budget, with `DEFAULT_BUDGET` resolved to a share or money for `campaign` and `protocol`."""
        if self != DEFAULT_BUDGET:
            return self
        if protocol.resolve_defaults(campaign).uses_periods and (money := get_advertiser_budget(campaign.test)):
            return replace(Budget.money(money), label=ADVERTISER_BUDGET_LABEL)
        return Budget.share(DEFAULT_SHARE_OF_SPEND if campaign.test.is_bid_log else DEFAULT_SHARE)

    def follows_logged_spend(self, campaign: Campaign, protocol: Protocol) -> bool:
        """Return whether this is a share of each flight's logged spend, for `campaign` under `protocol`."""
        return campaign.test.is_bid_log and not self.resolve_default(campaign, protocol).is_money

    def compute_ticks(self, campaign: Campaign, protocol: Protocol) -> int:
        """Return a whole flight's ticks, rounded down. `campaign` and `protocol` are as `prepare_run` resolves them."""
        budget = self.resolve_default(campaign, protocol)
        amount = budget.amount
        if budget.is_money:
            exact_ticks = to_ticks(amount, campaign.test.scale)
        elif campaign.test.is_bid_log:
            self._validate_share(MAX_SHARE_OF_SPEND, "what the logged bidder spent")
            exact_ticks = amount * _compute_flight_spend(campaign, protocol)
        else:
            self._validate_share(MAX_SHARE, "the cost of the whole market")
            exact_ticks = amount * _estimate_flight_cost(campaign, protocol)
        return min(math.floor(exact_ticks), MAX_TICKS)

    def _validate_share(self, max_share: int, basis: str) -> None:
        if self.amount > max_share:
            raise InputError(
                f"the budget is a share, so {self.label} is {self.label} times {basis}; "
                f"for an amount of money, give `money={self.label}`"
            )


DEFAULT_BUDGET = Budget(Fraction(0), is_money=False, label="default")  # a sentinel: no valid share is zero


def _compute_flight_spend(campaign: Campaign, protocol: Protocol) -> int:
    """Return the mean logged spend of the test split of `campaign` per whole flight of `protocol`, in ticks."""
    test = campaign.test
    if test.logged_cost == 0:
        raise InputError(
            f"{campaign.name}: the logged bids spent nothing in the test part, and the budget is a share of that; "
            "give `money=`, or another `split=`"
        )
    flight_count = Fraction(sum(map(len, protocol.make_schedule(test).covered)), protocol.episodes)
    return math.ceil(test.logged_cost / flight_count)


def _estimate_flight_cost(campaign: Campaign, protocol: Protocol) -> Fraction:
    """Return the expected cost in ticks of winning every auction of a flight, which a budget share multiplies."""
    basis = campaign.test if protocol.budget_from_test else campaign.train
    if basis is None or basis.auctions == 0:
        raise InputError(
            f"{campaign.name} has no training log, whose cost the budget is a share of: "
            "give one, or give the budget as money"
        )
    if (
        isinstance(basis, Log) and basis.has_unknown_prices
    ):  # The test split is not a bid log here, so it has all prices.
        basis = campaign.test
    if isinstance(basis, Log):
        basis = undo_negative_sampling(basis, restore_row_count=protocol.daily)
    if protocol.daily:
        return basis.cost / _count_training_days(basis, protocol)
    auctions = protocol.flight_auctions or len(campaign.test)
    return Fraction(basis.cost * auctions, basis.auctions)


def _count_training_days(train: Log | Summary, protocol: Protocol) -> Fraction:
    """Return the number of days in `train`. Empty days are excluded, and partly covered ones count as fractions."""
    if not isinstance(train, Log):
        raise InputError(MISSING_TIMES_MESSAGE)
    schedule = protocol.make_schedule(train)
    is_logged = mask_logged_episodes(np.diff(schedule.edges), schedule.covered)
    return Fraction(int(is_logged.sum()), protocol.episodes)
