import math

import numpy as np
import pytest
from hypothesis import given, settings

from rtbcore import Formula, Log, Rules, run_episode
from rtbcore.auction.formulas import compute_required_valuation
from rtbcore.hindsight.lambda_index import build_index, run_indexed_episode, search_index, write_rows_won
from tests import reference


def sample_boundary_lambdas(log, formula, rng):
    """Return, for three auctions, the λ that bids exactly the price or one tick more, and its adjacent floats."""
    if len(log) == 0:
        return []
    lambdas = []
    for row in rng.integers(0, len(log), 3):
        bid = max(float(log.price[row]) + rng.integers(2), 1.0)
        exact = float(log.pctr[row]) / compute_required_valuation(bid, formula)
        if exact > 0:
            lambdas += [exact, np.nextafter(exact, 0), np.nextafter(exact, 1)]
    return lambdas


@pytest.mark.slow
def test_indexed_episode_boundary_lambdas_matches_kernel():
    resolved_count = 0

    @settings(max_examples=250)
    @given(case=reference.edge_cases(), seed=reference.SEEDS)
    def check_case(case, seed):
        nonlocal resolved_count
        pctr, price, click, case_lam, case_budget, formula, rules = case
        log = Log.of(pctr, price, click)
        rng = np.random.default_rng(seed)
        edges = np.sort([0, len(log), *rng.integers(0, len(log) + 1, 2)])
        index = build_index(log, edges, formula, rules)
        lambdas = [case_lam, 1e-40, np.inf, *sample_boundary_lambdas(log, formula, rng)]
        for episode_index in range(3):
            episode_log = log[edges[episode_index] : edges[episode_index + 1]]
            for lam in lambdas:
                for budget in (case_budget, 0, 2**62):
                    actual = run_indexed_episode(index, episode_index, lam, budget)
                    expected = run_episode(
                        episode_log.pctr, episode_log.price, episode_log.click, lam, budget, formula, rules
                    )
                    counts = actual.impressions, actual.clicks, actual.cost
                    assert counts == (expected.impressions, expected.clicks, expected.cost), (seed, lam, budget)
                    assert math.isclose(actual.value, expected.value, rel_tol=1e-6, abs_tol=1e-12)
                if resolved_count <= 1000:
                    is_resolved, totals = search_index(index, index.ranking, episode_index, lam, 2**62)
                    resolved_count += is_resolved and totals.cost > 0

    check_case()
    assert resolved_count > 1000  # The index resolved these queries without the kernel fallback.


@pytest.mark.parametrize("rules", [Rules(), Rules(first_price=True)], ids=["sorted", "without keys"])
def test_write_rows_won_no_budget_lists_rows_with_bid_at_least_price(rules):
    log = reference.make_random_log(np.random.default_rng(0), 3000)
    index = build_index(log, [0, 1000, 3000], Formula(), rules)
    lam = 1e-4
    rows = np.empty(2000, np.int64)
    count = write_rows_won(index, index.ranking, 1, lam, rows)
    expected = [row for row in range(1000, 3000) if float(log.pctr[row]) / lam >= log.price[row]]
    assert 0 < count < 2000
    assert sorted(rows[:count]) == expected
