from dataclasses import replace

import numpy as np
import pytest

from rtbcore import PriceModel, Requests, as_bid_log
from rtbcore.prices.imputation import impute_max_prices, impute_min_prices, impute_prices
from tests.prices.markets import make_noisy_bids, make_slot_log


@pytest.mark.parametrize("floors", [False, True])
@pytest.mark.parametrize("auction", ["second", "first"])
def test_imputation_on_bid_log_respects_row_bounds(auction, floors):
    log = make_slot_log(floors=floors)
    bids = make_noisy_bids(log)
    bid_log = as_bid_log(log, bids, auction)
    lower_bound, imputed, upper_bound = (
        impute_min_prices(bid_log),
        impute_prices(bid_log),
        impute_max_prices(bid_log, 10**6),
    )
    for filled in (lower_bound, imputed, upper_bound):
        assert ((bids >= filled.price) == (bids >= log.price)).all()
        assert (filled.price == log.price)[bid_log.price_known == 1].all()
    for between in (imputed, log):
        assert ((lower_bound.price <= between.price) & (between.price <= upper_bound.price)).all()


@pytest.mark.parametrize("auction", ["second", "first"])
def test_imputation_on_lost_auctions_follows_model_distribution(auction):
    log = make_slot_log(rows=60_000)
    bid_log = as_bid_log(log, make_noisy_bids(log), auction)
    model, sampled = PriceModel.fit(bid_log), impute_prices(bid_log).price
    lost, requests = bid_log.won == 0, Requests.of(bid_log)
    at_most_the_bid = model.win_chance(requests, bid_log.bid)
    for price_limit in model.bins.max_prices[model.bins.find_bin(np.array([20, 35, 80]))]:
        expected = np.maximum(model.win_chance(requests, price_limit) - at_most_the_bid, 0) / (1 - at_most_the_bid)
        assert (sampled <= price_limit)[lost].mean() == pytest.approx(expected[lost].mean(), abs=0.015)
        assert (sampled <= price_limit).mean() == pytest.approx((log.price <= price_limit).mean(), abs=0.02)


def test_imputation_different_censored_prices_gives_same_log():
    log = make_slot_log(rows=3000)
    bids = make_noisy_bids(log)
    other = replace(
        log, price=np.where(bids >= log.price, log.price // 2, log.price + 50), click=log.click | (bids < log.price)
    )
    a, b = (impute_prices(as_bid_log(source_log, bids, "first")) for source_log in (log, other))
    assert (a.price == b.price).all() and (a.click == b.click).all()
