import math
from dataclasses import replace

import numpy as np
import pytest

from rtbcore import Campaign, InputError, PriceModel, Requests, as_bid_log, price_quality
from rtbcore.prices.ranges import PriceRanges
from tests.prices.markets import make_noisy_bids, make_slot_campaign


def transform_splits(campaign, transform):
    return replace(campaign, train=transform(campaign.train), test=transform(campaign.test))


def test_anlp_known_prices_equals_mean_negative_log_likelihood():
    campaign = make_slot_campaign(rows=70_000)  # more than one batch
    quality = price_quality(campaign)
    price = campaign.test.price.astype(np.int64)
    probabilities = PriceModel.fit(campaign.train).compute_likelihood(
        Requests.of(campaign.test), PriceRanges(price, price)
    )
    assert quality.anlp == pytest.approx(-np.log(probabilities).mean(), abs=1e-3)
    shares = np.bincount(price) / len(price)
    assert quality.anlp_pooled == pytest.approx(-np.log(shares[price]).mean(), abs=0.02)
    assert quality.anlp < quality.anlp_pooled - 0.5
    assert quality.features[0] == "slot"


@pytest.mark.parametrize("floors", [False, True])
@pytest.mark.parametrize("scale", [100, 10**6])
def test_anlp_decimal_prices_uses_whole_unit_steps(scale, floors):
    whole = price_quality(make_slot_campaign(floors=floors))
    fine = make_slot_campaign(unit=scale, floors=floors)
    with_decimals = price_quality(transform_splits(fine, lambda log: replace(log, scale=scale)))
    assert with_decimals.anlp == pytest.approx(whole.anlp, abs=0.06)
    assert with_decimals.anlp_pooled == pytest.approx(whole.anlp_pooled, abs=0.06)
    in_ticks = price_quality(fine)
    assert in_ticks.anlp == with_decimals.anlp_by_tick > whole.anlp + math.log(scale) / 2


@pytest.mark.parametrize("factor", [0.25, 0.999, 3])
def test_anlp_rescaled_pctrs_is_unchanged(factor):
    campaign = transform_splits(
        make_slot_campaign(), lambda log: replace(log, pctr=log.features["slot"] / np.float32(1e3), features={})
    )
    shifted = replace(campaign, test=replace(campaign.test, pctr=campaign.test.pctr * factor))
    assert "pCTR" in price_quality(campaign).features
    assert price_quality(shifted).anlp == pytest.approx(price_quality(campaign).anlp, abs=0.1)


@pytest.mark.parametrize("auction", ["first", "second"])
def test_price_quality_bid_log_uses_censored_ranges_and_logged_bids(auction):
    campaign = transform_splits(make_slot_campaign(), lambda log: as_bid_log(log, make_noisy_bids(log), auction))
    quality = price_quality(campaign)
    trial = quality.trial
    assert np.array_equal(trial.bid, campaign.test.bid) and np.array_equal(trial.won, campaign.test.won)
    assert quality.unknown_prices == (len(trial.won) if auction == "first" else np.count_nonzero(~trial.won))
    assert trial.win_probability.mean() == pytest.approx(trial.won.mean(), abs=0.02)
    assert quality.anlp < quality.anlp_pooled
    if auction == "first":
        log_loss = -np.log(np.where(trial.won, trial.win_probability, 1 - trial.win_probability)).mean()
        assert quality.anlp == pytest.approx(log_loss, abs=0.02)


def test_price_quality_without_training_rows_raises():
    with pytest.raises(InputError, match="training rows"):
        price_quality(Campaign("x", None, make_slot_campaign(rows=10).test))
