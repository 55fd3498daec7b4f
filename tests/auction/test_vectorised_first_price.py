import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtbcore import Formula, Log, Rules, run_episode
from rtbcore.auction.formulas import FORMULAS, compute_required_valuation
from tests import reference

FIRST_PRICE = Rules(first_price=True)
ROW_COUNT = 64  # enough for SIMD, and few enough that most runs have no ambiguous bid


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("max_price", [300, 60_000, 10**9])
@settings(max_examples=150)
@given(
    seed=reference.SEEDS,
    log_c=st.floats(-4, 1),
    max_pctr=st.floats(0.001, 1),
    log_noise=st.floats(-8, -4),
    ties_win=st.booleans(),
)
def test_first_price_bid_near_whole_tick_rounds_down_exactly(
    name, max_price, seed, log_c, max_pctr, log_noise, ties_win
):
    rng = np.random.default_rng(seed)
    formula = Formula.named(name, max_price * 10**log_c)
    lam = max_pctr / compute_required_valuation(float(max_price), formula)
    whole_bids = rng.integers(max_price + 1, size=ROW_COUNT)
    pctr = np.array([lam * compute_required_valuation(float(bid), formula) for bid in whole_bids])
    pctr *= 1 + rng.normal(size=ROW_COUNT) * 10**log_noise
    price = (whole_bids - rng.integers(2, size=ROW_COUNT)).clip(min=0)
    log = Log.of(pctr.clip(max=1), price, np.zeros(ROW_COUNT))
    rules = FIRST_PRICE._replace(ties_win=ties_win)

    actual = run_episode(log.pctr, log.price, log.click, lam, math.inf, formula, rules)
    impressions, _, cost, _ = reference.simulate_episode(log.pctr, log.price, log.click, lam, 2**62, formula, rules)
    assert (actual.impressions, actual.cost) == (impressions, cost)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("pctr", [0, 1e-45, 1e-30])
def test_first_price_underflowing_bid_wins_free_auction(name, pctr):
    log = Log.of(np.full(ROW_COUNT, pctr), np.zeros(ROW_COUNT, int), np.zeros(ROW_COUNT))
    for lam in np.geomspace(1e-3, 1e17, 30):
        actual = run_episode(log.pctr, log.price, log.click, lam, math.inf, Formula.named(name, 3.3), FIRST_PRICE)
        assert (actual.impressions, actual.cost) == (ROW_COUNT, 0)
