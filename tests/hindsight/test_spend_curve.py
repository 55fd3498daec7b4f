import numpy as np
import pytest

from rtbcore import ORTB1, ORTB2, Formula, spend_curve
from tests import reference


@pytest.mark.parametrize("formula", [Formula(), Formula(ORTB1, 40.0), Formula(ORTB2, 40.0)])
def test_spend_curve_each_formula_matches_unbudgeted_reference(formula):
    log = reference.make_random_log(np.random.default_rng(3), 3000)
    curve = spend_curve(log, formula)
    for lam, cost, value in list(zip(curve.lam, curve.cost, curve.value, strict=True))[::20]:
        _, _, expected_cost, expected_value = reference.simulate_episode(
            log.pctr, log.price, log.click, lam, 10**9, formula
        )
        assert (cost * 3000, value * 3000) == pytest.approx((expected_cost, expected_value), rel=1e-3)
