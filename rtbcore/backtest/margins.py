"""Marginal cost between budgets, and detection of a budget that exhausts the log's inventory."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from rtbcore.agents.preparation import BID_CEILING_FACTOR, PreparedRun
from rtbcore.auction.totals import Totals
from rtbcore.backtest.metrics import SUM_TOLERANCE
from rtbcore.hindsight.optimum import compute_hindsight_optimum

MAX_UNSPENDABLE_SHARE = 0.01  # share of the budget; in a long log, a short last flight alone leaves less
MAX_UNCONFIRMED_SHARE = 0.5  # of the value; above it, a result reflects the price model more than the log


class BudgetOutcome(NamedTuple):
    """The outcome of one bidder at one budget."""

    budget: float
    spend: float  # money
    value: float
    optimum: float


def compute_unspendable_share(run: PreparedRun, flight_budget: int, optimum: Totals) -> float:
    """Return the share of `flight_budget` (ticks) for which the test log of `run` has no auctions.

    `optimum` is the optimum at that budget. Budget left unspent because of a cap does not count.
    """
    protocol, test = run.task.protocol, run.test
    budget = sum(run.schedule.get_flight_budgets(flight_budget))
    has_caps = protocol.max_spend_per_value is not None or protocol.max_bid is not None
    if test.has_unknown_prices and test.bid is not None:
        # Imputed prices far above all logged bids do not count as inventory; pacers do not bid that high either.
        max_reachable_bid = Fraction(max(BID_CEILING_FACTOR * int(test.bid.max()), 1), test.scale)
        optimum = compute_hindsight_optimum(
            replace(protocol, max_cpc=None, min_roas=None, max_bid=max_reachable_bid), test, flight_budget, run.schedule
        )
    elif has_caps and optimum.cost < budget:
        optimum = compute_hindsight_optimum(
            replace(protocol, max_cpc=None, min_roas=None, max_bid=None), test, flight_budget, run.schedule
        )
    return 1 - optimum.cost / budget if budget else 0.0


def is_inventory_exhausted(unspendable: float, unconfirmed: float | None) -> bool:
    """Return whether the `unspendable` or `unconfirmed` share is too high for a result to reflect the real market."""
    return unspendable > MAX_UNSPENDABLE_SHARE or (unconfirmed or 0) > MAX_UNCONFIRMED_SHARE


def compute_marginal_metrics(outcomes: Sequence[BudgetOutcome], value_is_money: bool) -> list[dict[str, float | None]]:
    """Return `marginal_cpc` for each of `outcomes`, or `marginal_roas` if `value_is_money`."""
    costs = _compute_marginal_costs(outcomes)
    if value_is_money:
        return [{"marginal_cpc": None, "marginal_roas": None if cost is None else 1 / cost} for cost in costs]
    return [{"marginal_cpc": cost} for cost in costs]


def _compute_marginal_costs(outcomes: Sequence[BudgetOutcome]) -> list[float | None]:
    """Return the extra spend per extra unit of value of each of `outcomes`, relative to the next smaller budget.

    An entry is None for the smallest budget, and where the optimum, the value or the spend does not increase.
    """
    costs: list[float | None] = [None] * len(outcomes)
    order = sorted(range(len(outcomes)), key=lambda index: outcomes[index].budget)
    for previous_index, index in pairwise(order):
        smaller = outcomes[previous_index]
        larger = outcomes[index]
        optimum_increases = _is_greater(larger.optimum, smaller.optimum)
        if optimum_increases and _is_greater(larger.value, smaller.value) and larger.spend > smaller.spend:
            costs[index] = (larger.spend - smaller.spend) / (larger.value - smaller.value)
    return costs


def _is_greater(value: float, other: float) -> bool:
    """Return whether `value` exceeds `other` by more than the rounding tolerance."""
    return value > other * (1 + SUM_TOLERANCE)
