"""Tests of mixed auction types, requests with no bid and shared requests, from a table and from the store."""

import numpy as np
import pandas as pd
import pytest

from bidders import Logged
from rtbcore import replay
from rtbcore.data import Reading, import_campaign, load_campaign, load_training, open_campaign, read_log, store_scores


def make_bid_log(first_price_sites="", ratio=1.0, row_count=1200):
    rng = np.random.default_rng(0)
    bid, price = rng.uniform(0.4, 1.2, row_count).round(4), rng.uniform(0.01, 2, row_count).round(2)
    site = rng.choice(list("abcd"), row_count)
    paid = np.where(np.isin(site, list(first_price_sites)), np.floor(bid * ratio * 100) / 100, price)
    won = bid >= price
    pctr = rng.uniform(0.01, 0.02, row_count).round(6)
    return pd.DataFrame({"bid": bid, "won": won, "price": np.where(won, paid, np.nan), "pctr": pctr, "site": site})


def load_from_table_and_store(frame, **options):
    import_campaign(frame, name="x", force=True)
    return load_campaign(log=frame, **options), load_campaign("x", **options)


@pytest.mark.parametrize("ratio", [1, 0.85])
@pytest.mark.parametrize(("sites", "auction"), [("", "second"), ("a", "mixed"), ("abc", "mixed"), ("abcd", "first")])
@pytest.mark.parametrize("has_type_column", [False, True])
def test_read_log_finds_type_of_each_row_and_keeps_payments(ratio, sites, auction, has_type_column):
    frame = make_bid_log(sites, ratio)
    is_first = frame.site.isin(list(sites))
    log = read_log(frame.drop(columns="site").assign(at=2 - is_first) if has_type_column else frame)
    assert (log.facts.auction, log.is_first_price.tolist()) == (auction, is_first.tolist())
    assert log.compute_logged_costs() / log.scale == pytest.approx(frame.price.fillna(0))
    losses = is_first & ~frame.won
    assert log.bid[losses] / log.scale == pytest.approx(ratio * frame.bid[losses], abs=0.02)


def test_read_log_with_constant_bid_and_frequent_floor_is_second_price():
    frame = make_bid_log()
    frame = frame.assign(bid=1.2, price=frame.price.clip(lower=0.5))
    assert read_log(frame).facts.auction == "second"


def test_load_campaign_leaves_out_requests_with_no_bid_unless_included():
    frame = make_bid_log("ab")
    frame.loc[~frame.won & (frame.index % 3 == 0), "bid"] = np.nan
    expected = load_campaign(log=frame.dropna(subset="bid"))
    no_bid_count = frame.bid.isna().sum()
    for campaign in load_from_table_and_store(frame):
        for column in ("bid", "first_price"):
            assert getattr(campaign.test, column).tolist() == getattr(expected.test, column).tolist()
        first_row = frame.dropna(subset="bid").index[len(expected.train)]
        assert campaign.test.facts.no_bid_rows == frame.bid[first_row:].isna().sum()
        assert campaign.train.facts.no_bid_rows + campaign.test.facts.no_bid_rows == no_bid_count
    for campaign in load_from_table_and_store(frame, include_no_bids=True):
        assert (len(campaign.test), campaign.test.facts.no_bid_rows) == (600, 0)
    assert load_training(frame, Reading()).train.facts.no_bid_rows == no_bid_count

    store_scores("x", open_campaign("x"), lookalike=(np.zeros(600), np.zeros(600)))
    assert len(load_campaign("x").test) == frame.bid[600:].count()


def test_shared_request_is_offered_to_highest_value_with_logged_outcome():
    frame = make_bid_log().assign(request_id=np.arange(1200) % 400, advertiser=np.repeat(list("xyz"), 400))
    frame["bid_id"] = frame.index
    frame["won"] &= frame.index.isin(frame.groupby("request_id").bid.idxmax())
    frame["price"] = frame.price.where(frame.won)
    best = frame.loc[frame.groupby("request_id").pctr.idxmax()].sort_index()
    wins = frame[frame.won & frame.request_id.isin(best.request_id[200:])]
    for campaign in load_from_table_and_store(frame, advertiser="all"):
        log = campaign.test
        assert log.pctr == pytest.approx(best.pctr[200:])
        assert replay(campaign, Logged())["value"] == pytest.approx(wins.pctr.sum())
        spend = np.bincount(log.logged_advertiser, log.compute_logged_costs()) / log.scale
        assert spend == pytest.approx(wins.groupby("advertiser").price.sum())
    assert len(load_campaign("x", advertiser="y").test) == 200


def test_id_that_is_reused_later_is_another_request():
    frame = make_bid_log().assign(request_id=np.arange(1200) % 400, advertiser=np.repeat(list("xyz"), 400))
    frame["time"] = pd.date_range("2026-01-01", periods=1200, freq="s")
    assert len(load_campaign(log=frame, advertiser="all").test) == 600
