import numpy as np
import pytest

from rtbcore.hindsight.frontier import compute_soft_score


@pytest.mark.parametrize(
    ("value", "cost", "target", "score"),
    [(4, 100, 50, 4), (4, 200, 50, 4), (4, 400, 50, 1), (0, 10, 50, 0), (0, 0, 50, 0), (3, 0, 0, 3), (0, 1, np.inf, 0)],
)
def test_soft_score_penalises_only_cost_above_target(value, cost, target, score):
    assert float(compute_soft_score(value, cost, target)) == score


def test_soft_score_array_arguments_broadcasts():
    scores = compute_soft_score([[2], [4]], [100, 400], 50)
    assert scores.tolist() == [[2, 2 / 16], [4, 1]]
