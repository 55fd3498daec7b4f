import pytest
from hypothesis import given, settings

from rtbcore import Log, optimum, run_episode
from tests import reference


@pytest.mark.slow
@settings(max_examples=150)
@given(case=reference.edge_cases())
def test_optimum_edge_cases_matches_reference_and_bounds_kernel(case):
    pctr, price, click, lam, budget, formula, rules = case
    log = Log.of(pctr, price, click)[:2000]
    best = optimum(log, budget)
    assert best.value == pytest.approx(reference.compute_optimum(log, budget), rel=1e-9)
    assert best.cost <= budget
    assert run_episode(log.pctr, log.price, log.click, lam, budget, formula, rules).value <= best.value * (1 + 1e-6)
