"""The episode kernel: the totals that one λ wins on a sequence of auctions, at memory bandwidth.

A running budget prevents vectorisation. So each block of auctions is first totalled by a vectorised loop, as if the
budget were constant. That total is accepted if the budget cannot have changed an outcome and no outcome was ambiguous
in float32. Any other block is retried in small sub-blocks, and a sub-block that also fails is settled sequentially.
"""

from typing import Literal, TypeAlias

import numpy as np
from numpy import int64

from rtbcore.auction.formulas import (
    C_RANGE,
    FORMULAS,
    LAST_KIND,
    LINEAR,
    Formula,
    compute_formula_bid,
    compute_required_valuation,
    invert_formula,
    is_valid_c,
)
from rtbcore.auction.rules import LOST, Rules, get_min_winning_bid, get_row_rules, settle_auction
from rtbcore.auction.totals import ZERO_TOTALS, Totals, add_totals
from rtbcore.auction.vectorised import (
    INT32_MAX,
    ROUNDING_MARGIN,
    compute_win_boundary,
    is_block_unaffordable,
    sum_capped_wins,
    sum_uncapped_wins,
)
from rtbcore.auction.vectorised_first_price import sum_first_price_wins
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit, jit_inner

BLOCK_SIZE = 8192  # auctions: enough to amortise a loop's set-up, and few enough to stay in cache for a retry
SUBBLOCK_SIZE = 256  # auctions: few enough to settle sequentially at little cost

# Outside these limits the win boundary would exceed float32's range.
MIN_VECTORISED_LAMBDA = 1e-18
MAX_VECTORISED_LAMBDA = 1e18
MIN_VECTORISED_C = 1e-9
MAX_VECTORISED_C = 1e9

NO_ERROR, INVALID_LAMBDA, INVALID_BUDGET, INVALID_FORMULA = range(4)
INVALID_FORMULA_MESSAGE = f"formula.kind must be one of {', '.join(FORMULAS).upper()}, and formula.c {C_RANGE}"

# Whether the kernel is compiled with its first-price loop. Numba prunes a branch for None, but not for False.
FirstPriceLoop: TypeAlias = Literal[True] | None


def select_first_price_loop(rules: Rules) -> FirstPriceLoop:
    """Return True if `rules` need the first-price loop, which doubles the compile time, and otherwise None."""
    return True if rules.first_price else None


def run_kernel_on_log(log: Log, rows: slice, lam: float, budget: int, formula: Formula, rules: Rules) -> Totals:
    """Run the kernel on `rows` of `log`, whose pCTRs are already validated, at `lam` with `budget` ticks."""
    pctr, price, click = log.pctr[rows], log.price[rows], log.click[rows]
    if rules.first_price and log.first_price is not None and not log.first_price[rows].all():
        # The vectorised loops assume one auction type.
        return settle_sequentially(pctr, price, click, lam, budget, formula, rules, log.first_price[rows])
    checked = True
    return run_kernel(pctr, price, click, lam, budget, formula, rules, checked, select_first_price_loop(rules))


@jit(_nrt=False)  # it owns no array, so its slices need no reference counts
def run_kernel(
    pctr: np.ndarray,
    price: np.ndarray,
    click: np.ndarray,
    lam: float,
    budget: int,
    formula: Formula,
    rules: Rules,
    checked: bool,
    first_price_loop: FirstPriceLoop,
) -> Totals:
    """Bid `formula` at `lam` on every auction. `rtbcore.run_episode` wraps this function and documents its arguments.

    Args:
        first_price_loop: From `select_first_price_loop`, or True if the rules are unknown at compile time.
    """
    if not len(pctr) == len(price) == len(click):
        raise InputError("pctr, price and click must be of equal length")
    error_code = validate_arguments(lam, budget, formula, rules)
    if error_code == INVALID_LAMBDA:
        raise InputError("lam (λ) must be a positive number")
    if error_code == INVALID_BUDGET:
        raise InputError("budget and rules.cap must be between 0 and 2**62 ticks")
    if error_code == INVALID_FORMULA:
        raise InputError(INVALID_FORMULA_MESSAGE)
    is_lam_in_range = MIN_VECTORISED_LAMBDA < lam < MAX_VECTORISED_LAMBDA
    is_c_in_range = MIN_VECTORISED_C < formula.c < MAX_VECTORISED_C
    if not (is_lam_in_range and is_c_in_range):
        return settle_sequentially(pctr, price, click, lam, budget, formula, rules, None)

    boundary = compute_win_boundary(lam, formula, rules)
    tie_margin = get_min_winning_bid(0, rules)
    use_quadratic_loop = invert_formula(formula).cube == 0 and rules.cap == MAX_TICKS
    totals = ZERO_TOTALS
    budget_exhausted = False  # set by the first sub-block whose wins exceed the budget
    start = 0
    subblocks_end = 0  # the end of the last block that is processed in sub-blocks
    while start < len(price):
        end = start + (SUBBLOCK_SIZE if start < subblocks_end else BLOCK_SIZE)
        pctrs, prices, clicks = pctr[start:end], price[start:end], click[start:end]
        can_be_split = len(prices) > SUBBLOCK_SIZE
        budget_left = budget - totals.cost
        max_price = min(min(budget_left, rules.cap) - tie_margin, INT32_MAX)  # that a bid can still win

        if budget_exhausted and is_block_unaffordable(pctrs, prices, max_price, checked):
            start = end
            continue
        if budget_exhausted and can_be_split:  # Few auctions are affordable, so most sub-blocks are skipped.
            subblocks_end = end
            continue

        if first_price_loop is not None and rules.first_price:
            block = sum_first_price_wins(pctrs, prices, clicks, lam, formula, rules)
        elif use_quadratic_loop and not budget_exhausted:
            block = sum_uncapped_wins(pctrs, prices, clicks, boundary)
        else:
            block = sum_capped_wins(pctrs, prices, clicks, boundary, max_price)

        if block.is_certain and fits_budget(block.totals, block.max_pctr, lam, budget_left, formula, rules):
            block_totals = block.totals
        elif can_be_split:
            subblocks_end = end
            continue
        else:
            if block.is_certain:  # Then the budget check failed.
                budget_exhausted = True
            block_totals = settle_sequentially(pctrs, prices, clicks, lam, budget_left, formula, rules, None)
        totals = add_totals(totals, block_totals)
        start = end
    return totals


@jit_inner()
def validate_arguments(lam: float, budget: int, formula: Formula, rules: Rules) -> int:
    """Return the error code for an episode's arguments, or NO_ERROR. C callers cannot handle an exception."""
    if not lam > 0:
        return INVALID_LAMBDA
    if not (0 <= budget <= MAX_TICKS and 0 <= rules.cap <= MAX_TICKS):
        return INVALID_BUDGET
    if not (LINEAR <= formula.kind <= LAST_KIND and is_valid_c(formula.c)):
        return INVALID_FORMULA
    return NO_ERROR


@jit_inner()
def fits_budget(totals: Totals, max_pctr: float, lam: float, budget_left: int, formula: Formula, rules: Rules) -> bool:
    """Return whether `totals`, computed without a budget, are unchanged under a budget of `budget_left` ticks.

    They are if the budget after all those wins is large enough that no winning bid was clipped too low or withheld.
    """
    if rules.cut:
        required_slack = get_min_winning_bid(0, rules)
    else:
        max_bid = min(compute_formula_bid(max_pctr, lam, formula) * (1 + ROUNDING_MARGIN), float(MAX_TICKS))
        required_slack = min(int(max_bid) + 1, rules.cap)
    return totals.impressions == 0 or totals.cost + required_slack <= budget_left


@jit(_nrt=False)
def settle_sequentially(
    pctr: np.ndarray,
    price: np.ndarray,
    click: np.ndarray,
    lam: float,
    budget: int,
    formula: Formula,
    rules: Rules,
    first_price: np.ndarray | None,
) -> Totals:
    """Settle the auctions one at a time, exactly, with `first_price` as in `get_row_rules`. Reject an invalid row."""
    impressions = clicks = cost = 0
    value = 0.0
    for i in range(len(price)):
        row_pctr = np.float64(pctr[i])
        market_price = int64(price[i])
        clicked = int64(click[i])
        if not 0 <= row_pctr <= 1:
            raise InputError("pctr contains a pCTR that is NaN or outside 0..1")
        if market_price < 0:
            raise InputError("price contains a value that is negative or exceeds 63 bits")
        if not 0 <= clicked <= 1:
            raise InputError("click contains a value other than 0 or 1")

        # Skip two kinds of certain loss without computing the bid, which needs roots.
        if market_price > budget - cost:
            continue
        if row_pctr / lam < compute_required_valuation(float(market_price), formula) * (1 - ROUNDING_MARGIN):
            continue

        row_rules = get_row_rules(rules, first_price, i)
        paid = settle_auction(compute_formula_bid(row_pctr, lam, formula), market_price, budget - cost, row_rules)
        if paid != LOST:
            impressions += 1
            clicks += clicked
            cost += paid
            value += row_pctr
    return Totals(impressions, clicks, cost, value)
