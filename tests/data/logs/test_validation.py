"""Property tests of a log's invariants: each violation is caught, and a valid log raises no alarm."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtbcore import InputError
from rtbcore.data import Reading, load_campaign, read_log
from rtbcore.data.logs.leakage import has_click_leakage


@st.composite
def auction_frames(draw, min_rows=400):
    """Draw a valid log, whose feature `site` predicts the price and the click without determining them."""
    row_count = draw(st.integers(min_rows, 3000))
    price_sigma = draw(st.floats(0.3, 1))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    site = rng.integers(draw(st.integers(2, 30)), size=row_count)
    pctr = rng.uniform(0.02, 0.1, row_count) * (1 + site % 3)
    return pd.DataFrame(
        {
            "click": (rng.random(row_count) < pctr).astype(int),
            "price": np.ceil(rng.lognormal(3.5 + site % 4 * price_sigma / 2, price_sigma)),
            "pctr": pctr,
            "site": [f"site-{index}" for index in site],
        }
    )


def read_with_notes(data, **options):
    notes = []
    return read_log(data, Reading(features=True, note=notes.append, **options)), "\n".join(notes)


def to_bid_log(frame, seed=0):
    bid = np.random.default_rng(seed).choice(frame.price, len(frame))
    won = bid >= frame.price
    return frame.assign(bid=bid, won=won, price=frame.price.where(won), click=frame.click.where(won))


@given(auction_frames())
def test_valid_log_keeps_all_rows_and_features(frame):
    for valid in (frame, to_bid_log(frame)):
        log, _ = read_with_notes(valid)
        assert (len(log), list(log.features)) == (len(frame), ["site"])
    assert not has_click_leakage(read_with_notes(frame)[0], "site")
    assert len(load_campaign(log=frame).test) > 0


@given(auction_frames(), st.lists(st.integers(0, 399), min_size=1, max_size=300))
def test_exact_duplicates_of_an_id_are_dropped_and_counted(frame, repeated_rows):
    frame["auction_id"] = np.arange(len(frame))
    log, notes = read_with_notes(pd.concat([frame, frame.iloc[repeated_rows]]))
    assert log.price.tolist() == frame.price.tolist()
    assert f"{len(repeated_rows)} rows repeat" in notes


@given(auction_frames(), st.integers(0, 399))
def test_id_with_different_rows_is_refused_only_within_one_advertiser(frame, row):
    frame = frame.assign(auction_id=np.arange(len(frame)), advertiser="a")
    changed = frame.iloc[[row]].assign(price=frame.price[row] + 1)
    with pytest.raises(InputError, match="the id is that of an earlier row"):
        read_with_notes(pd.concat([frame, changed]))
    assert len(read_with_notes(pd.concat([frame, changed.assign(advertiser="b")]))[0]) == len(frame) + 1


@given(auction_frames(), st.floats(0, 0.7), st.booleans())
def test_log_without_ids_that_repeats_itself_is_refused(frame, start_share, has_times):
    if has_times:
        frame["time"] = pd.date_range("2024-03-01", periods=len(frame), freq="min")
    start = int(start_share * len(frame))
    with pytest.raises(
        InputError, match=rf"row {len(frame) + 1:,}: the auctions repeat those from .*row {start + 1:,}\b"
    ):
        read_with_notes(pd.concat([frame, frame.iloc[start:]]))


@given(auction_frames(), st.integers(0, 399), st.sampled_from(["currency", "cur", "unit"]))
def test_second_currency_is_refused(frame, row, name):
    frame[name] = "USD"
    frame.loc[0, name] = "usd"
    read_with_notes(frame)
    frame.loc[row, name] = "JPY"
    with pytest.raises(InputError, match=f"several currencies .* in {name}"):
        read_with_notes(frame)


@pytest.mark.parametrize("currencies", [("US Dollar", "Yen"), ("US$", "JP¥")])
def test_second_currency_without_iso_code_is_refused(currencies):
    frame = pd.DataFrame({"price": [1, 2], "pctr": 0.1, "currency": currencies})
    with pytest.raises(InputError, match="several currencies"):
        read_with_notes(frame)


def test_one_currency_in_several_notations_is_accepted():
    columns = {"currency": ["USD", "N/A"], "currency_name": "US Dollar", "currency_symbol": "$"}
    columns |= {"concurrency": ["low", "high"], "Revenue (Advertiser Currency)": [0.5, 2]}
    assert len(read_with_notes(pd.DataFrame({"price": [1, 2], "pctr": 0.1} | columns))[0]) == 2


@given(auction_frames(min_rows=2000), st.floats(0.6, 0.85))
def test_price_leak_is_removed_when_most_rows_have_one_price(frame, tied_share):
    frame["price"] = frame.price.where(np.random.default_rng(0).random(len(frame)) > tied_share, 1)
    assert list(read_with_notes(frame.assign(extra=frame.price * 0.15))[0].features) == ["site"]


def test_pandas_index_in_parquet_is_not_a_feature(tmp_path):
    frame = pd.DataFrame({"auction_id": "a", "price": 1, "pctr": 0.1}, index=[7, 3, 4])
    frame.to_parquet(tmp_path / "log.parquet")
    log, _ = read_with_notes(tmp_path / "log.parquet")
    assert (len(log), log.features) == (1, {})


@given(auction_frames(), st.sampled_from([10**3, 10**6]))
def test_bids_in_another_unit_than_prices_are_refused(frame, factor):
    frame = to_bid_log(frame)
    with pytest.raises(InputError, match="different units"):
        read_with_notes(frame.assign(bid=frame.bid * factor))


@given(auction_frames(), st.floats(0.01, 0.3))
def test_feature_that_reveals_the_price_is_removed_but_a_floor_stays(frame, fee_rate):
    log, notes = read_with_notes(frame.assign(extra=frame.price * fee_rate + 0.001, floor=frame.price // 2))
    assert list(log.features) == ["site"]
    assert "reveal the win or the price: extra" in notes
    assert log.floor is not None


@given(auction_frames(), st.integers(1, 5))
def test_feature_that_reveals_the_win_is_removed_unless_kept(frame, value_count):
    frame = to_bid_log(frame)
    frame["extra"] = np.where(frame.won, np.arange(len(frame)) % value_count + 1, 0)
    assert list(read_with_notes(frame)[0].features) == ["site"]
    assert list(read_with_notes(frame, keep=["extra"])[0].features) == ["extra", "site"]


@given(auction_frames(min_rows=1000), st.floats(0.5, 1))
def test_feature_set_only_on_clicks_reveals_the_click(frame, set_share):
    rng = np.random.default_rng(0)
    frame["extra"] = frame.click * (rng.random(len(frame)) < set_share) * rng.uniform(1, 60, len(frame))
    assert has_click_leakage(read_with_notes(frame)[0], "extra")


@given(auction_frames(), st.sampled_from(["click", "price", "pctr"]), st.booleans())
def test_sorted_log_is_not_split(frame, column, is_ascending):
    frame.loc[:24, "click"] = 1
    with pytest.raises(InputError, match=f"(?i)sorted by {column}"):
        load_campaign(log=frame.sort_values(column, ascending=is_ascending))


@given(auction_frames(), st.sets(st.integers(0, 399), min_size=1, max_size=5))
def test_sentinel_price_is_refused_or_skipped_by_max_bad_rows(frame, rows):
    frame.loc[sorted(rows), "price"] = 999_999
    with pytest.raises(InputError, match=f"row {min(rows) + 1}: the price is 999,999"):
        read_with_notes(frame)
    assert read_with_notes(frame, max_bad_rows=len(rows))[0].price.tolist() == frame.price.drop(rows).tolist()


def test_real_logs_raise_no_alarm(real_data):
    for file in [*real_data.glob("samples/*.txt"), real_data / "rlb/2997/test.theta.txt"]:
        assert len(load_campaign(log=file).test) > 0
    for file in [real_data / "featured.csv", *real_data.glob("features/*.csv.gz")]:
        log, notes = read_with_notes(file, needs_pctr=False, advertiser="all")
        assert "reveal" not in notes and "repeat" not in notes
        assert [name for name in log.features if name != "usertag" and has_click_leakage(log, name)] == []
