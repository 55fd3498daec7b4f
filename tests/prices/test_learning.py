from dataclasses import replace

import numpy as np
import pytest

from bidders import Planner
from rtbcore import Live, PriceModel, Requests, Rules, as_bid_log, make_protocol, replay
from rtbcore.prices.learning import PriceLearner
from tests.prices.markets import make_slot_campaign


@pytest.fixture(scope="module")
def campaign():
    """Return a campaign whose training split is a bid log of high bids, with no information on low prices."""
    full = make_slot_campaign(rows=10_000)
    return replace(full, train=as_bid_log(full.train, np.random.default_rng(0).integers(50, 90, 10_000), "first"))


@pytest.mark.parametrize("ties_win", [True, False])
def test_price_learner_bids_outside_training_range_corrects_win_probability(campaign, ties_win):
    initial_model, test = PriceModel.fit(campaign.train), campaign.test
    learner = PriceLearner(initial_model, Rules(ties_win=ties_win, first_price=True))
    bids = np.random.default_rng(1).integers(5, 30, len(test))
    learner.observe(Requests.of(test), bids, bids >= test.price + (not ties_win), paid=bids)
    assert learner.refit_if_due() and not learner.refit_if_due()
    errors = [
        model.win_chance(Requests.of(test), 15).mean() - (test.price <= 15).mean()
        for model in (initial_model, learner.model)
    ]
    assert abs(errors[1]) < 0.02 < abs(errors[0])
    assert learner.model.tree.counts[0].sum() == 20_000 and initial_model.tree.counts[0].sum() == 10_000


def test_price_learning_in_replay_and_live_agrees_and_raises_value(campaign, monkeypatch):
    protocol, test = make_protocol(auction="first"), campaign.test
    result = replay(campaign, Planner(), "1/32", protocol)
    live, start = Live(Planner(), campaign.train, result.flight_budget, len(test), protocol), 0
    while start < len(test):
        rows = test[start : start + 60]
        bids = live.bid(rows.pctr, features=rows.features, exact=True)
        live.observe(bids >= rows.price[: len(bids)], bids)
        start += len(bids)
    assert (live.totals.impressions, live.totals.cost) == (result["impressions"], result["cost"])
    monkeypatch.setattr(PriceLearner, "is_done", True)
    assert result["value"] > 1.03 * replay(campaign, Planner(), "1/32", protocol)["value"]
