import numpy as np
import pytest

from rtbcore import ORTB1, ORTB2, PROTOCOLS, Formula
from rtbcore.hindsight.fixed_lambda import compute_sweep_totals
from tests import reference


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole", "paper", "rlb", "zhang"])
@pytest.mark.parametrize("formula", [Formula(), Formula(ORTB1, 40.0), Formula(ORTB2, 40.0)])
@pytest.mark.parametrize("min_pairs", [0, 100], ids=["index", "kernel"])
def test_sweep_totals_each_pair_matches_reference(name, formula, min_pairs, monkeypatch):
    monkeypatch.setattr("rtbcore.hindsight.fixed_lambda.MIN_PAIRS_TO_SORT", min_pairs)
    monkeypatch.setattr("rtbcore.hindsight.fixed_lambda.SECTION_CHUNKS", 1)
    protocol = PROTOCOLS[name]
    rng = np.random.default_rng(0)
    log = reference.make_random_log(rng, 26_500)
    flights = [log[edges[0] : edges[-1]] for edges in protocol.compute_edges(log)]
    lambdas = np.geomspace(1e-5, 1e-3, 7)
    budgets = rng.permutation(np.geomspace(50, 5e5, 7).astype(int))

    totals = compute_sweep_totals(log, protocol, formula, lambdas, budgets)

    for pair, (lam, budget) in enumerate(zip(lambdas, budgets.tolist(), strict=True)):
        runs = [
            reference.simulate_episode(f.pctr, f.price, f.click, lam, budget, formula, protocol.rules) for f in flights
        ]
        actual = [totals.impressions[pair], totals.clicks[pair], totals.cost[pair], totals.value[pair]]
        assert actual == pytest.approx(np.sum(runs, axis=0), rel=1e-7)
