import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtbcore import Log, make_protocol
from rtbcore.hindsight import frontier as frontier_module
from rtbcore.hindsight.frontier import compute_best_score, compute_frontier, compute_soft_score
from rtbcore.hindsight.optimum import compute_hindsight_optimum
from tests.reference import SEEDS

EXPOSURE = np.array([1, 0.8, 0.48])


@st.composite
def markets(draw, auction_count=30):
    """Draw pCTRs and slot prices with zero-value auctions, free slots, ties and unavailable slots."""
    rng = np.random.default_rng(draw(SEEDS))
    pctr = (rng.integers(0, 9, auction_count) / 8).astype(np.float32)
    prices = np.sort(rng.integers(0, 20, (3, auction_count)), axis=0)[::-1].astype(float)
    prices[rng.random(prices.shape) < 0.1] = np.inf
    return pctr, prices


def solve_linear_programme(pctr, prices, budget):
    """Return the maximum value within `budget`, buying slot fractions that sum to at most 1 per auction."""
    from scipy.optimize import linprog

    is_available = np.isfinite(prices)
    values = (EXPOSURE[:, None] * pctr).ravel()
    costs = (EXPOSURE[:, None] * np.where(is_available, prices, 0)).ravel()
    one_slot = np.tile(np.eye(len(pctr)), 3)
    limits = np.append(np.ones(len(pctr)), budget)
    bounds = [(0, int(allowed)) for allowed in is_available.ravel()]
    return -linprog(-values, np.vstack([one_slot, costs]), limits, bounds=bounds).fun


@pytest.mark.parametrize("budget", [0, 7, 60, 10_000])
@settings(max_examples=3)
@given(market=markets())
def test_frontier_random_market_matches_linear_programme(market, budget):
    pctr, prices = market
    cost, value = compute_frontier(pctr, prices, EXPOSURE, budget)
    assert cost[-1] <= budget
    for spend in np.linspace(0, min(budget, 500), 6):
        assert np.interp(spend, cost, value) == pytest.approx(solve_linear_programme(pctr, prices, spend), abs=1e-7)


@settings(max_examples=20)
@given(market=markets(), budget=st.sampled_from([30, 150, 10_000]), target=st.sampled_from([1, 4, 8, 14, 100]))
def test_best_score_random_market_matches_grid_search(market, budget, target):
    pctr, prices = market
    cost, value = compute_frontier(pctr, prices, EXPOSURE, budget)
    spends = np.append(0, cost[-1] * np.geomspace(1e-4, 1, 200_000))  # a low target peaks at a low spend
    grid_max = compute_soft_score(np.interp(spends, cost, value), spends, target).max()
    assert grid_max - 1e-9 <= compute_best_score(pctr, prices, EXPOSURE, budget, target) <= grid_max * 1.0001


@pytest.mark.parametrize("target", [2, 6, 12, 50])
def test_best_score_one_slot_matches_replay_optimum(target):
    rng = np.random.default_rng(0)
    log = Log.of(rng.random(200), rng.integers(1, 20, 200), np.zeros(200), time=np.arange(200) * 400_000)
    protocol = make_protocol("auctionnet", max_cpc=target / 1000)
    replayed = compute_hindsight_optimum(protocol, log, 900)
    best = compute_best_score(
        log.pctr, log.price[None], [1], protocol.make_schedule(log).get_flight_budgets(900)[0], target
    )
    assert best == pytest.approx(compute_soft_score(replayed.value, replayed.cost, target), rel=1e-3)


def test_best_score_all_prices_above_target_is_positive():
    """A hard cap of 10 would buy nothing here."""
    pctr = np.ones(4, np.float32)
    assert compute_best_score(pctr, np.full((1, 4), 20.0), [1], budget=60, max_cpc=10) == pytest.approx(3 / 4)


@pytest.mark.parametrize("margin", [frontier_module.SAMPLE_MARGIN, 0.3])
def test_frontier_sampled_cutoff_matches_full_sort(monkeypatch, margin):
    rng = np.random.default_rng(0)
    pctr = rng.random(40_000, np.float32)
    prices = np.sort(rng.random((3, 40_000)), axis=0)[::-1]
    monkeypatch.setattr(frontier_module, "SAMPLE_MARGIN", margin)
    sampled = compute_frontier(pctr, prices, EXPOSURE, 900)
    monkeypatch.setattr(frontier_module, "SAMPLE_SIZE", 10**9)
    assert np.allclose(sampled, compute_frontier(pctr, prices, EXPOSURE, 900), rtol=1e-12)
