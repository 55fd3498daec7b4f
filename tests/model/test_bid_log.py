import numpy as np
import pytest

from rtbcore.model.bid_log import as_bid_log
from rtbcore.model.log import Log


@pytest.mark.parametrize("auction", [["first", "second", "first"], np.array([True, False, True])])
def test_as_bid_log_with_a_type_for_each_row_charges_each_by_its_rule(auction):
    log = as_bid_log(Log.of([0.1] * 3, [3, 4, 20], [0] * 3), bids=10, auction=auction)
    assert (log.facts.auction, log.first_price.tolist(), log.price_known.tolist()) == ("mixed", [1, 0, 1], [0, 1, 0])
    assert log.compute_logged_costs().tolist() == [10, 4, 0]
    assert log[1:].first_price.tolist() == [0, 1]
