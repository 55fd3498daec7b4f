import numpy as np
import pandas as pd
import pytest

from bidders import Planner
from rtbcore import InputError, Live, make_protocol, replay
from rtbcore.data import feature_code, load_campaign
from tests.prices.markets import make_slot_log


@pytest.fixture(scope="module")
def frame():
    log = make_slot_log(rows=4000, floors=True)
    pctr = log.pctr * np.where(np.arange(len(log)) < 2500, 1, 0.3) * np.sqrt(log.price / log.max_price)
    slots = [f"Slot {code}" for code in log.features["slot"]]
    columns = {"click": log.click, "price": log.price, "pctr": pctr, "floor": log.floor}
    return pd.DataFrame(columns | {"slot": slots, "width": log.features["slot"] % 2 * 428 + 300})


def test_feature_code_equals_code_in_log(frame):
    features = load_campaign(log=frame, features=True).train.features
    for name in ("slot", "width"):
        assert features[name].tolist() == [feature_code(value) for value in frame[name][:2000]]
    assert feature_code("") == 0


@pytest.mark.slow
@pytest.mark.parametrize("terms", [{}, {"delay": 2}, {"protocol": "rlb"}])
@pytest.mark.parametrize("as_given", [lambda value: value, lambda value: [value]], ids=["single", "list"])
def test_bid_on_text_features_equals_replay(frame, terms, as_given):
    campaign = load_campaign(log=frame, features=True)
    protocol = make_protocol(auction="first", **terms)
    result = replay(campaign, Planner(), "1/4", protocol, trace=True)
    live = Live(Planner(), campaign.train, result.flight_budget, len(campaign.test), protocol)
    bids = []
    for row in frame[2000:].itertuples():
        features = {"Slot": as_given(row.slot), "width": as_given(str(row.width))}
        bid = live.bid(as_given(row.pctr), features=features, floor=as_given(row.floor))
        live.observe(bid >= row.price, click=row.click)
        bids.append(bid)
    expected = result.trace.to_frame()["bid"].to_numpy()
    np.testing.assert_array_equal(np.ravel(bids), np.where(expected < frame["floor"][2000:], np.nan, expected))
    assert live.totals.clicks == result["clicks"]


def test_bid_with_unknown_feature_type_raises(frame):
    live = Live(Planner(), load_campaign(log=frame).train, 1000, 100, make_protocol(auction="first"))
    with pytest.raises(InputError, match="texts, codes or quantities"):
        live.bid(0.01, features={"slot": None})
