import math

import numba
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rtbcore import InputError, Log, Rules, clear, run_episode
from rtbcore.auction.clearing import BLOCK_SIZE
from tests.reference import SEEDS


def clear_by_sorting(bids, budgets, exposure, reserve, first_price):
    """Clear each auction by sorting. Return winners, prices and top bids by auction, and the remaining budgets."""
    budgets_left = [int(budget) for budget in budgets]
    winners, prices, top_bids = [], [], []
    for column in np.transpose(bids).tolist():
        ranked_bids = [
            (math.floor(min(bid, budgets_left[advertiser])), advertiser)
            for advertiser, bid in enumerate(column)
            if bid >= 0
        ]
        ranked_bids.sort(key=lambda entry: (-entry[0], entry[1]))
        ranked_bids += [(0, -1)] * (len(exposure) + 1)
        winners.append([])
        prices.append([])
        top_bids.append([bid for bid, _ in ranked_bids[: len(exposure) + 1]])
        for slot, probability in enumerate(exposure):
            own_bid, advertiser = ranked_bids[slot]
            price = own_bid if first_price else ranked_bids[slot + 1][0]
            is_sold = advertiser >= 0 and price > reserve
            winners[-1].append(advertiser if is_sold else -1)
            prices[-1].append(price)
            if is_sold:
                budgets_left[advertiser] -= math.ceil(price * probability)
    return winners, prices, top_bids, budgets_left


@given(
    seed=SEEDS,
    advertiser_count=st.integers(1, 18),
    slot_count=st.integers(1, 9),
    auction_count=st.sampled_from([1, 40, 300, BLOCK_SIZE + 70]),
    max_bid=st.sampled_from([4, 30, 10**12]),
    special_bid=st.sampled_from([np.nan, -1, -0.5, np.inf, 0]),
    reserve_index=st.integers(0, 2),
    first_price=st.booleans(),
)
@example(
    seed=0,
    advertiser_count=18,
    slot_count=9,
    auction_count=BLOCK_SIZE + 70,
    max_bid=30,
    special_bid=0,
    reserve_index=2,
    first_price=False,
)
def test_clear_random_markets_matches_reference(
    seed, advertiser_count, slot_count, auction_count, max_bid, special_bid, reserve_index, first_price
):
    """Cover ties, budgets that are exhausted at any stage, and fewer advertisers than slots."""
    rng = np.random.default_rng(seed)
    bids = rng.integers(0, max_bid, (advertiser_count, auction_count)) + rng.choice(
        [0, 0.5], (advertiser_count, auction_count)
    )
    bids[rng.random(bids.shape) < 0.1] = special_bid
    budgets = np.minimum(rng.random(advertiser_count) ** 3 * max_bid * auction_count, 2**46)
    exposure = np.append(1, rng.random(slot_count - 1)).cumprod()
    reserve = [-1, 0, max_bid // 4][reserve_index]

    winners, prices, top_bids, budgets_left = clear_by_sorting(bids, budgets, exposure, reserve, first_price)
    cleared = clear(bids, budgets, exposure, reserve, first_price)
    assert cleared.winner.T.tolist() == winners
    assert cleared.price.T.tolist() == prices
    assert cleared.top_bids.T.tolist() == top_bids
    assert cleared.budget_left.tolist() == budgets_left
    assert min(budgets_left) >= 0


@pytest.mark.parametrize("first_price", [False, True])
@pytest.mark.parametrize("ties_win", [False, True])
def test_clear_one_slot_and_fixed_competitor_matches_run_episode(first_price, ties_win):
    rng = np.random.default_rng(0)
    pctr = (rng.integers(0, 60, 5000) / 1024).astype(np.float32)  # exact, so that bids are whole and often tie
    price = rng.integers(0, 60, 5000).astype(np.uint16)
    budget = 30_000
    rules = Rules(ties_win=ties_win, first_price=first_price)
    log = Log.of(pctr, price, np.zeros(5000))
    replayed = run_episode(log.pctr, log.price, log.click, 1 / 1024, budget, rules=rules)

    own_index = 0 if ties_win else 1
    bids = np.empty((2, 5000))
    budgets = np.full(2, math.inf)
    bids[own_index], bids[1 - own_index], budgets[own_index] = pctr * 1024, price, budget
    cleared = clear(bids, budgets, first_price=first_price)
    won = cleared.winner[0] == own_index
    assert replayed.budget_left < 60
    assert cleared.budget_left[own_index] == replayed.budget_left
    assert won.sum() == replayed.impressions
    assert pctr[won].sum() == pytest.approx(replayed.value)


@pytest.mark.slow
@pytest.mark.parametrize("period", [7, 8])
def test_clear_auctionnet_bids_reproduces_logged_slots_and_costs(real_data, period):
    import pandas as pd

    from rtbcore.competition.rules import TICKS_PER_MONEY, clear_step

    rows = pd.read_csv(real_data / f"auctionnet/period-{period}.csv.gz")
    by_advertiser = rows.pivot(index="advertiserNumber", columns=["timeStepIndex", "pvIndex"])
    budgets = by_advertiser["budget"].to_numpy()[:, 0] * TICKS_PER_MONEY
    cleared = clear_step(by_advertiser["bid"].to_numpy() * TICKS_PER_MONEY, budgets, first_price=False)

    has_slot = cleared.winner[:, None] == np.arange(48)[:, None]
    assert np.array_equal(np.tensordot([1, 2, 3], has_slot, 1), by_advertiser["adSlot"])
    cost = (has_slot * cleared.price[:, None]).sum(axis=0) / TICKS_PER_MONEY
    assert np.abs(cost - by_advertiser["cost"].to_numpy()).max() <= 1 / TICKS_PER_MONEY
    least_winning_cost = by_advertiser["leastWinningCost"].to_numpy()[0]
    assert np.abs(cleared.top_bids[-1] / TICKS_PER_MONEY - least_winning_cost).max() <= 1 / TICKS_PER_MONEY


@pytest.mark.slow
def test_clear_in_njit_code_returns_outcome():
    @numba.njit
    def simulate(bids, budgets):
        by_default = clear(bids, budgets)
        return by_default.budget_left, clear(bids, budgets, (1.0, 0.5), reserve=1).winner

    budgets_left, winner = simulate(np.array([[5.0, 1], [3, 4], [2, 2]]), np.full(3, 9.0))
    assert budgets_left.tolist() == [6, 7, 9]
    assert winner.tolist() == [[0, 1], [1, -1]]


@pytest.mark.slow
def test_clear_integer_lists_returns_remaining_budgets():
    assert clear([[5, 1], [3, 4], [2, 2]], budgets=[9, 9, 9], exposure=[1, 0.5]).budget_left.tolist() == [6, 6, 8]


def test_clear_zero_or_one_auction_leaves_input_budgets_unchanged():
    budgets = np.array([7.0, 8.0])
    assert clear(np.empty((2, 0)), budgets).winner.shape == (1, 0)
    assert clear(np.array([[3.0], [2.0]]), budgets).budget_left.tolist() == [5, 8]
    assert budgets.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budgets": np.ones(3)}, "a row for each budget"),
        ({"bids": np.ones(2)}, "a row for each budget"),
        ({"budgets": np.array([1, -1.0])}, "zero or more"),
        ({"budgets": np.array([1, np.nan])}, "zero or more"),
        ({"exposure": []}, "at least one slot"),
        ({"exposure": [1, 80]}, "between 0 and 1"),
        ({"bids": np.full((2, 5), np.inf), "budgets": np.full(2, np.inf)}, r"below 2\*\*47"),
        ({"bids": np.ones((40_000, 1)), "budgets": np.ones(40_000)}, "at most 32,767"),
    ],
)
def test_clear_invalid_argument_raises(changes, message):
    with pytest.raises(InputError, match=message):
        clear(**{"bids": np.ones((2, 5)), "budgets": np.ones(2)} | changes)
