from dataclasses import replace

import numpy as np
import pytest

from bidders import Planner
from rtbcore import Campaign, PriceModel, Requests, Rules, make_protocol, replay
from rtbcore.model.log import MAX_TICKS
from rtbcore.prices.shading import Shading
from tests.prices.markets import make_slot_campaign, make_slot_log

FIRST_PRICE = make_protocol(auction="first")


@pytest.mark.parametrize("cap", [MAX_TICKS, 45, 0])
@pytest.mark.parametrize("ties_win", [True, False])
@pytest.mark.parametrize(("floors", "unit"), [(False, 1), (True, 1), (True, 3)])
def test_shading_any_rules_matches_brute_force(floors, unit, ties_win, cap):
    model = PriceModel.fit(make_slot_log(rows=6000, floors=floors, unit=unit))
    requests = Requests.of(make_slot_log(1, rows=300, floors=floors, unit=unit))
    valuation = np.random.default_rng(0).lognormal(4, 1.5, len(requests)) * unit
    bids = Shading(model, Rules(ties_win=ties_win, cap=cap, first_price=True)).shade_bids(requests, valuation)

    def compute_surplus(bid):
        beaten = bid - (not ties_win)
        return (valuation - bid) * np.where(beaten < 0, 0, model.win_chance(requests, np.maximum(beaten, 0)))

    every_bid = np.arange(min(cap, model.bins.max_prices[-1] + 1) + 1)
    best = np.max([compute_surplus(bid) for bid in every_bid], axis=0)
    np.testing.assert_allclose(compute_surplus(bids.astype(int)), best, rtol=1e-9, atol=1e-12)
    assert ((bids % 1 == 0) & (bids <= cap) & (bids <= valuation)).all()


def compute_score(campaign, agent=None):
    return replay(campaign, agent or Planner(), "1/8", FIRST_PRICE)["share_of_optimum"]


def select_features(campaign, *names):
    logs = (
        replace(log, features={name: log.features[name] for name in names}) for log in (campaign.train, campaign.test)
    )
    return Campaign("fewer", *logs, "simulated")


def test_shading_gains_from_informative_features_and_ignores_noise():
    campaign = make_slot_campaign()
    pooled = compute_score(select_features(campaign))
    assert compute_score(campaign) > pooled + 0.05
    assert compute_score(select_features(campaign, "noise")) == pytest.approx(pooled, abs=0.005)
    assert pooled > compute_score(campaign, Planner(shade=False)) + 0.03


def test_shading_rescaled_pctrs_keeps_score():
    campaign = select_features(make_slot_campaign())
    train, test = (
        replace(log, price=(log.price * (log.pctr / 0.007) ** 0.7).astype(int))
        for log in (campaign.train, campaign.test)
    )
    baseline = compute_score(Campaign("same", train, test))
    assert compute_score(Campaign("lower", train, replace(test, pctr=test.pctr / 4))) > baseline - 0.01


@pytest.mark.parametrize("floors", [False, True])
def test_shading_sorted_requests_matches_unsorted_path(floors):
    log = make_slot_log(floors=floors)
    shading = Shading(PriceModel.fit(log), Rules(first_price=True))
    groups = shading.model.assign_groups(Requests.of(log))
    order = np.lexsort((log.pctr, groups))
    floor = log.floor[order] if floors else None
    for lam in (1e-9, 1e-5, 1e-4, 1.0):
        arguments = (groups[order], log.pctr[order] / lam, floor)
        assert np.array_equal(
            shading.shade_grouped_bids(*arguments, is_sorted=True), shading.shade_grouped_bids(*arguments)
        )
