"""Tests of reading bid logs."""

import numpy as np
import pandas as pd
import pytest

from bidders import Logged
from rtbcore import InputError, replay
from rtbcore.data import import_campaign, load_campaign
from rtbcore.data.logs.options import Reading
from rtbcore.data.read import read_log

ROW_COUNT = 400


def make_full_log(seed=0):
    rng = np.random.default_rng(seed)
    pctr = rng.uniform(0.05, 0.15, ROW_COUNT).round(4)
    return pd.DataFrame(
        {
            "bid": rng.integers(40, 120, ROW_COUNT),
            "price": rng.integers(1, 200, ROW_COUNT),
            "click": (rng.random(ROW_COUNT) < pctr).astype(int),
            "pctr": pctr,
            "site": rng.choice(["a", "b"], ROW_COUNT),
        }
    )


def make_bid_log(auction="second", lost_price=np.nan, seed=0):
    full = make_full_log(seed)
    won = full.bid >= full.price
    paid = full.price if auction == "second" else full.bid
    return full.assign(won=won.astype(int), price=paid.where(won, lost_price), click=full.click.where(won))


def read_frame(frame, **options):
    return read_log(frame, Reading(note=lambda text: None, **options))


def assert_replay_matches_log(frame, data=None, paid="price", **options):
    campaign = load_campaign(test=frame if data is None else data, **options)
    result = replay(campaign, Logged())
    wins = frame[frame.won == 1]
    assert (result["impressions"], result["clicks"]) == (len(wins), wins.click.sum())
    assert result["cost"] == pytest.approx(wins[paid].sum(), rel=1e-12)
    return campaign.test


@pytest.mark.parametrize("auction", ["first", "second"])
@pytest.mark.parametrize("lost_price", [np.nan, 0, -1])
@pytest.mark.parametrize("has_won", [True, False])
def test_logged_agent_reproduces_bid_log(tmp_path, auction, lost_price, has_won):
    frame = make_bid_log(auction, lost_price)
    (frame if has_won else frame.drop(columns="won")).to_csv(tmp_path / "log.csv", index=False, float_format="%g")
    log = assert_replay_matches_log(frame, tmp_path / "log.csv")
    assert log.facts.auction == auction
    assert log.price_known.sum() == (frame.won.sum() if auction == "second" else 0)
    assert list(log.features) == ["site"]


def test_bid_log_is_read_in_every_format_and_spelling(tmp_path):
    frame = make_bid_log()
    cents = frame.assign(bid=frame.bid / 100 + 0.005, price=frame.price / 100)
    cents.to_parquet(tmp_path / "a.parquet")
    cents.to_json(tmp_path / "b.jsonl", orient="records", lines=True)
    words = cents.assign(won=frame.won.map({1: "Won", 0: "LOST"}), at="Second Price")
    words.rename(columns={"bid": "Bid Price", "won": "is_win"}).to_csv(tmp_path / "c.csv", sep=";", decimal=",")
    for name in ("a.parquet", "b.jsonl", "c.csv"):
        assert assert_replay_matches_log(cents, tmp_path / name).scale == 1000

    frame[["won", "bid", "price", "click", "pctr"]].to_csv(tmp_path / "d.txt", header=False, index=False)
    assert_replay_matches_log(
        frame, tmp_path / "d.txt", columns={"won": 1, "bid": 2, "price": 3, "click": 4, "pctr": 5}
    )
    assert_replay_matches_log(frame, frame.assign(bid=frame.bid / 1e3, price=frame.price / 1e3), per_impression=True)


def test_price_beside_clearing_price_is_read_as_bid():
    frame = make_bid_log(lost_price=0).fillna(0)
    renamed = frame.drop(columns="won").rename(columns={"bid": "price", "price": "clearing_price"})
    with pytest.raises(InputError, match="may be your bid"):
        read_frame(renamed)
    assert_replay_matches_log(frame, renamed, columns={"price": "clearing_price"})


def test_unsorted_bid_log_keeps_outcomes_aligned():
    frame = make_bid_log().assign(time=pd.date_range("2026-01-01", periods=ROW_COUNT, freq="min"))
    log = read_frame(frame[::-1])
    assert log.bid.tolist() == frame.bid.tolist()
    assert log.won.tolist() == frame.won.tolist()


def test_first_price_log_without_price_column_pays_bids(tmp_path):
    frame = make_bid_log("first").drop(columns="price")
    frame.to_csv(tmp_path / "log.csv", index=False)
    assert assert_replay_matches_log(frame, tmp_path / "log.csv", paid="bid").facts.auction == "first"
    with pytest.raises(InputError, match="clearing_price"):
        read_frame(make_bid_log().rename(columns={"price": "clearing_price"}))


@pytest.mark.parametrize("auction", ["first", "second"])
def test_min_bid_to_win_is_read_as_market_price(auction):
    frame = make_bid_log(auction).assign(min_bid_to_win=make_full_log().price)
    log = assert_replay_matches_log(frame)
    assert log.price.tolist() == make_full_log().price.tolist()
    assert not log.has_unknown_prices


def test_price_of_lost_auction_is_known_only_above_bid():
    frame = pd.DataFrame({"bid": 50, "won": [1, 0, 0, 0], "price": [20, 80, 50, 30], "click": 0, "pctr": 0.1})
    log = assert_replay_matches_log(frame)
    assert log.price_known.tolist() == [1, 1, 0, 0]
    assert log.price[1] == 80


def discount_wins(frame, share):
    wins = frame.index[frame.won == 1]
    frame.loc[wins[: round(share * len(wins))], "price"] -= 5
    return frame


def test_log_with_few_discounted_wins_is_first_price():
    assert assert_replay_matches_log(discount_wins(make_bid_log("first"), 0.04)).facts.auction == "first"


def test_auction_type_column_overrides_inference():
    assert read_frame(discount_wins(make_bid_log("first"), 0.2).assign(at=1)).facts.auction == "first"
    assert read_frame(make_bid_log("first").assign(auction_type=2.0)).facts.auction == "second"


def test_train_and_test_share_auction_type_and_scale():
    train = make_bid_log("first")
    test = discount_wins(make_bid_log("first", seed=1), 0.07)
    test.loc[test.won == 0, "bid"] -= 1
    campaign = load_campaign(train=train, test=test.assign(bid=test.bid + 0.5 * (test.won == 0).astype(float)))
    assert campaign.train.facts.auction == campaign.test.facts.auction == "first"
    assert campaign.train.bid.tolist() == (10 * train.bid).tolist()
    assert load_campaign(train=make_bid_log(), test=make_bid_log(seed=1).query("won == 1")).test.is_bid_log


def test_wins_only_log_is_bid_log_only_at_first_price():
    assert read_frame(make_bid_log("first").query("won == 1").drop(columns="won")).facts.auction == "first"
    assert not read_frame(make_bid_log().query("won == 1")).is_bid_log


def test_full_log_keeps_numeric_bids_and_price_scale():
    full = make_full_log()
    log = read_frame(full.assign(bid=full.bid + 0.75, at="noon"))
    assert (log.is_bid_log, log.scale, log.features) == (False, 1, {})
    assert log.bid.tolist() == full.bid.tolist()
    assert read_frame(full.assign(bid="a81")).bid is None
    assert not read_frame(full.assign(price=full.price.where(full.index % 50 > 0, 0))).is_bid_log


def test_features_that_leak_outcome_are_dropped():
    frame = make_bid_log()
    frame = frame.assign(loss_reason=(1 - frame.won) * 102, viewed=frame.site.where(frame.won == 1))
    assert list(read_frame(frame).features) == ["site"]
    assert list(read_frame(frame, keep=["viewed"]).features) == ["site", "viewed"]


def test_pctr_unit_detection_ignores_lost_auctions():
    rows = np.arange(20_000)
    won = rows % 100 == 0
    frame = pd.DataFrame({"bid": 50, "won": won, "price": 20 * won, "click": rows % 1000 == 0, "pctr": 0.1})
    assert read_frame(frame).pctr[0] == np.float32(0.1)


def make_bid_log_with_cells(won, **cells):
    frame = make_bid_log()
    for name, value in cells.items():
        frame.loc[frame.index[frame.won == won][0], name] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (make_bid_log_with_cells(won=1, price=np.nan), "won at second price, but the price is missing"),
        (make_bid_log_with_cells(won=1, price=500), "the price is above it"),
        (make_bid_log_with_cells(won=1, click=np.nan), "the click is missing"),
        (make_bid_log_with_cells(won=0, click=1), "lost, but has a click"),
        (make_bid_log().query("won == 0"), "the bid log has no wins"),
        (make_bid_log().drop(columns="bid"), "not what was bid"),
        (discount_wins(make_bid_log("first"), 0.3), "mixes first-price and second-price"),
        (make_bid_log().assign(at=[1, 2, 2, None] * (ROW_COUNT // 4)), "row 4: the auction type is missing"),
        (make_bid_log().assign(at=3), "must be 1 or first"),
        (make_bid_log().assign(at=1), "min_bid_to_win"),
        (
            make_full_log().assign(price=make_full_log().price.where(make_full_log().index != 7)),
            "row 8: the price is missing",
        ),
    ],
)
def test_inconsistent_bid_log_raises(frame, message):
    with pytest.raises(InputError, match=message):
        read_frame(frame)


def test_import_preserves_bid_log_columns():
    frame = make_bid_log("first")
    notes = []
    listing = import_campaign(frame, name="mine", note=notes.append)
    assert (listing.auction, listing.train.cost) == ("first", frame.price.sum())
    assert any("a bid log of first-price auctions" in note for note in notes)
    stored = load_campaign("mine").test
    assert stored.facts.auction == "first"
    assert stored.bid.tolist() == frame.bid[ROW_COUNT // 2 :].tolist()
    assert stored.won.tolist() == frame.won[ROW_COUNT // 2 :].tolist()
