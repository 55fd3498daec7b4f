"""The clearing kernel, and a whole day of `rtb compete`."""

import numpy as np
import pytest

from bench.timing import Baseline
from bidders import Planner
from rtbcore import make_protocol
from rtbcore.competition import simulated_market
from rtbcore.competition.day import get_budget_ticks, run_market_day
from rtbcore.competition.entrants import Entrant
from rtbcore.competition.rules import TICKS_PER_MONEY, clear_step
from rtbcore.competition.warm_up import WarmUp
from rtbcore.utils.display import ignore_progress


def compute_target_bids(day):
    targets = np.array([advertiser.max_cpc for advertiser in day.advertisers])
    return np.floor(day.pctr * targets[:, None] * TICKS_PER_MONEY)


def clear_with_numpy(bids_by_auction):
    """Return the three winners and their prices, ignoring budgets. `bids_by_auction` has NumPy's fastest layout."""
    top_four = np.argpartition(bids_by_auction, -4, axis=1)[:, -4:]
    top_bids = np.take_along_axis(bids_by_auction, top_four, axis=1)
    order = np.argsort(-top_bids, axis=1)
    return np.take_along_axis(top_four, order[:, :3], axis=1), np.take_along_axis(top_bids, order[:, 1:], axis=1)


def make_day_runner(auctions):
    """Return a function that generates a day of `auctions` auctions and runs 48 fitted planners on it."""
    market = simulated_market(days=1, auctions=auctions)
    planner = Entrant(
        Planner(), False, WarmUp(market[0], first_price=False), make_protocol("auctionnet"), ignore_progress
    )

    def run_day():
        day = market[1]
        seats = [planner.create_participant(day, index, seed=0, rotation=0) for index in range(48)]
        played = run_market_day(day, seats, False, np.random.default_rng(0))
        return played.cost.sum() / get_budget_ticks(day).sum()

    for index in range(48):  # Fits the planners before timing.
        planner.create_participant(planner.warm_up.day, index, seed=0, rotation=0)
    return run_day


def test_clearing_is_faster_than_numpy(compare_speed, full_size):
    day = simulated_market(days=1, auctions=500_000 if full_size else 1000)[1]
    bids = compute_target_bids(day)
    bids_by_auction = np.ascontiguousarray(bids.T)
    ours, (_, prices) = compare_speed(
        "clear 500,000 auctions of 48 advertisers",
        lambda: clear_step(bids, get_budget_ticks(day), first_price=False),
        Baseline("NumPy, no budgets", lambda: clear_with_numpy(bids_by_auction), speedup=4, goal=6),
        rounds=3,
    )
    assert (ours.budget_left < 0.01 * get_budget_ticks(day)).any()  # Budgets are exhausted, but not in step 0.
    assert np.array_equal(ours.price[:, day.step(0)].T, prices[day.step(0)])


@pytest.mark.long
def test_day_of_planners_stays_within_time_ratio(compare_speed, full_size):
    """Time a day against NumPy's clearing."""
    auctions = 500_000 if full_size else 480
    bids_by_auction = np.ascontiguousarray(compute_target_bids(simulated_market(1, auctions)[1]).T)
    share_spent, _ = compare_speed(
        "a day of 48 planners, traffic included",
        make_day_runner(auctions),
        Baseline("NumPy's clearing alone", lambda: clear_with_numpy(bids_by_auction), at_most=4.4),
        rounds=3,
    )
    assert share_spent > 0.5


@pytest.mark.long
def test_day_with_tenfold_auctions_scales_linearly(compare_speed, full_size):
    auctions = 500_000 if full_size else 48
    longer, default = compare_speed(
        "that day with ten times the auctions",
        make_day_runner(10 * auctions),
        Baseline("the default day", make_day_runner(auctions), at_most=18, goal=12),
        rounds=1,
    )
    assert min(longer, default) > 0.3
