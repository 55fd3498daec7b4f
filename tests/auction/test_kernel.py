import math
import tracemalloc

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtbcore import ORTB1, ORTB2, Formula, InputError, Log, Rules, run_episode
from rtbcore.auction.formulas import compute_formula_bid, compute_required_valuation
from tests import reference


def assert_totals_equal(actual, expected):
    impressions, clicks, cost, value = expected
    assert (actual.impressions, actual.clicks, actual.cost) == (impressions, clicks, cost)
    assert actual.value == pytest.approx(value, rel=1e-6)


@settings(max_examples=800)
@given(case=reference.edge_cases(), downcast=st.sampled_from([True, True, False]), checked=st.booleans())
def test_run_episode_edge_cases_matches_reference(case, downcast, checked):
    pctr, price, click, lam, budget, formula, rules = case
    log = Log.of(pctr, price, click)
    columns = (log.pctr, log.price, log.click) if downcast else (pctr, price, click)
    actual = run_episode(*columns, lam, budget, formula, rules, checked)
    assert_totals_equal(actual, reference.simulate_episode(*columns, lam, budget, formula, rules))
    assert actual.budget_left == budget - actual.cost >= 0


@pytest.mark.parametrize("pctr", np.random.default_rng(0).uniform(1e-4, 1, 10))
def test_run_episode_equal_pctrs_accumulates_no_rounding_error(pctr):
    log = Log.of(np.full(50_000, pctr), np.ones(50_000, int), np.zeros(50_000))
    value = run_episode(log.pctr, log.price, log.click, 1e-9, math.inf).value
    assert value == pytest.approx(50_000 * float(log.pctr[0]), rel=1e-7)


def test_bid_and_inverse_each_formula_match_published_form():
    pctr, lam, c = 0.003, 2e-5, 47.0
    root = pctr + math.sqrt(c * c * lam * lam + pctr * pctr)
    published = {
        Formula(): pctr / lam,
        Formula(ORTB1, c): math.sqrt(c * pctr / lam + c * c) - c,
        Formula(ORTB2, c): c * ((root / (c * lam)) ** (1 / 3) - (c * lam / root) ** (1 / 3)),
    }
    for formula, expected in published.items():
        assert compute_formula_bid(pctr, lam, formula) == pytest.approx(expected, rel=1e-12)
        assert compute_required_valuation(expected, formula) == pytest.approx(pctr / lam, rel=1e-12)


@pytest.mark.parametrize(
    ("bid_amount", "budget", "rules", "expected_wins"),
    [
        (8, 99, Rules(), 1),
        (8, 99, Rules(ties_win=False), 0),
        (8.5, 99, Rules(ties_win=False), 1),
        (8.5, 99, Rules(ties_win=False, truncate=True), 0),
        (16, 8, Rules(), 1),
        (16, 7, Rules(), 0),
        (16, 15, Rules(cut=False), 0),
        (16, 99, Rules(cap=7), 0),
    ],
)
def test_run_episode_price_8_wins_according_to_rules(bid_amount, budget, rules, expected_wins):
    assert run_episode([bid_amount / 32], [8], [1], 1 / 32, budget, rules=rules).impressions == expected_wins


def test_run_episode_prices_beyond_float_precision_compares_exactly():
    price = np.array([2**60 + 1, 2**60])
    assert run_episode(np.ones(2), price, np.ones(2, bool), 2.0**-60, 2**62).cost == 2**60


@pytest.mark.slow
def test_run_episode_in_njit_code_matches_reference():
    ties_lose, capped_at_20 = Rules(ties_win=False), Rules(cap=20)

    @numba.njit
    def run_compiled(pctr, price, click):
        default = run_episode(pctr, price, click, 1e-4, 5000)
        ortb1 = run_episode(pctr, price, click, 1e-4, default.cost / 2, Formula(ORTB1, 50), ties_lose)
        return default, ortb1, run_episode(pctr, price, click, 1e-4, 900, rules=capped_at_20)

    log = reference.make_random_log(np.random.default_rng(1), 5000)
    columns = log.pctr, log.price, log.click
    default, ortb1, capped = run_compiled(*columns)
    assert_totals_equal(default, reference.simulate_episode(*columns, 1e-4, 5000))
    assert_totals_equal(
        ortb1, reference.simulate_episode(*columns, 1e-4, default.cost // 2, Formula(ORTB1, 50), ties_lose)
    )
    assert_totals_equal(capped, reference.simulate_episode(*columns, 1e-4, 900, rules=capped_at_20))
    with pytest.raises(InputError, match="equal length"):
        run_compiled(log.pctr, log.price[:-1], log.click)


def test_run_episode_strided_columns_matches_reference():
    pctr, price, click, *rest = reference.make_edge_case(3)
    columns = pctr[::2], price[::2].astype(np.uint64), click[::2]
    assert_totals_equal(run_episode(*columns, *rest), reference.simulate_episode(*columns, *rest))


@pytest.mark.parametrize("budget", [0, 100, 10**9])
@pytest.mark.parametrize(
    ("column", "invalid_value", "message"),
    [
        ("pctr", math.nan, "pCTR"),
        ("pctr", 1.5, "pCTR"),
        ("pctr", 1 + 1e-12, "pCTR"),
        ("pctr", -1e-60, "pCTR"),
        ("price", -1, "price"),
    ],
)
def test_run_episode_invalid_row_at_any_budget_raises(column, invalid_value, message, budget):
    columns = {"pctr": np.full(20_000, 0.01), "price": np.full(20_000, 30), "click": np.zeros(20_000, np.uint8)}
    columns[column][-5] = invalid_value
    with pytest.raises(InputError, match=message):
        run_episode(**columns, lam=1e-5, budget=budget)


def test_run_episode_click_above_one_raises():
    with pytest.raises(InputError, match="click"):
        run_episode(np.full(999, 0.01), np.full(999, 30), np.arange(999).astype(np.uint8), 1e-5, 10**9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": [1]}, "equal length"),
        ({"price": [1.5, 2.0]}, "integers"),
        ({"pctr": [[0.1, 0.1]]}, "one-dimensional"),
        ({"click": [0, 256]}, "0 or 1"),
        ({"lam": 0}, "positive"),
        ({"lam": math.nan}, "positive"),
        ({"budget": -1}, "budget"),
        ({"budget": math.nan}, "budget"),
        ({"formula": Formula(ORTB1, -1.0)}, "formula"),
    ],
)
def test_run_episode_invalid_argument_raises(change, message):
    valid_arguments = {"pctr": [0.1, 0.2], "price": [1, 2], "click": [0, 1], "lam": 0.01, "budget": 5}
    with pytest.raises(InputError, match=message):
        run_episode(**valid_arguments | change)


def test_run_episode_long_log_allocates_no_per_row_memory():
    log = reference.make_random_log(np.random.default_rng(2), 500_000)
    run_episode(log.pctr, log.price, log.click, 1e-4, 10**6)
    tracemalloc.start()
    run_episode(log.pctr, log.price, log.click, 1e-4, 10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000
