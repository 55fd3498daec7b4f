import logging

import numpy as np
import pandas as pd
import pytest

from rtbcore import Campaign, Log, optimum, replay
from rtbcore.data import Reading, import_campaign, list_campaigns, load_campaign, open_campaign, read_log
from rtbcore.utils.errors import InputError

ROW_COUNT = 40
PRICES = 10 + np.arange(ROW_COUNT) * 37 % 90
CLICKS = (np.arange(ROW_COUNT) == 7).astype(int)
POSITIONS = {"click": 1, "price": 2, "pctr": 3}


def make_auctions(**columns):
    return pd.DataFrame({"click": CLICKS, "price": PRICES, "pctr": 0.01} | columns)


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="log.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_file


@pytest.fixture(params=["frame", "csv", "parquet"])
def save_frame(request, tmp_path):
    """Return a function that saves a DataFrame in the parametrized format, or returns it unchanged."""

    def save(frame):
        if request.param == "frame":
            return frame
        path = tmp_path / f"log.{request.param}"
        getattr(frame, f"to_{request.param}")(path, index=False)
        return path

    return save


def test_load_campaign_with_two_files_reports_columns_once(write_file):
    frame = make_auctions(site="a", row_id=1, city="x").rename(columns={"price": "win_price"})
    train = write_file(frame.to_csv(index=False), "train.csv")
    test = write_file(frame[frame.columns[::-1]].to_csv(index=False), "test.csv")
    notes = []
    load_campaign(train=train, test=test, features=True, drop=["city"], note=notes.append)
    assert [note for note in notes if "site" in note or "row_id" in note] == [
        "Columns: click=click, price=win_price, pctr=pctr. Features: site. Ignored: city.",
        "Not kept as features, since they may be known only after the bid: row_id. `keep=[NAME]` keeps one.",
    ]


def test_load_campaign_logs_columns_at_info_level(caplog):
    with caplog.at_level(logging.INFO, "rtbcore.data"):
        load_campaign(log=make_auctions(site="a"))
    assert "Columns: click=click, price=price, pctr=pctr. Features: site." in caplog.messages
    assert {record.levelname for record in caplog.records} == {"INFO"}


def test_import_command_reports_columns_on_stderr(rtb, write_file):
    path = write_file(make_auctions(site="a", cost_centre="b").to_csv(index=False))
    result = rtb("data", "import", path, "--name", "x", "--drop", "Site", "--keep", "cost_centre")
    assert "Features: cost_centre. Ignored: site." in result.err
    assert list(open_campaign("x").train.features) == ["cost_centre"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": ["sight"]}, "no column 'sight' for `drop=`; there are click, floor, pctr, price, site"),
        ({"keep": "price"}, "'price' is the price, which no bidder knows beforehand"),
        ({"drop": ["floor"]}, "'floor' is the floor column"),
        ({"drop": ["site"], "keep": ["SITE"]}, "both"),
    ],
)
def test_read_log_with_invalid_keep_or_drop_raises(options, message):
    with pytest.raises(InputError, match=message):
        read_log(make_auctions(site="a", floor=1), Reading(**options))


@pytest.mark.parametrize("name", ["impressions", "Impr.", "imp_count", "numImps"])
def test_read_log_with_aggregated_rows_raises(save_frame, name):
    report = save_frame(make_auctions(**{name: np.arange(ROW_COUNT) + 1}))
    with pytest.raises(InputError, match=f"'{name}' has counts such as 2, so the rows seem to be totals"):
        read_log(report)
    assert len(read_log(report, Reading(drop=[name]))) == ROW_COUNT
    assert len(read_log(save_frame(make_auctions(**{name: 1})))) == ROW_COUNT


@pytest.mark.parametrize(
    ("bid", "name", "paid"),
    [
        (300, "clearing_price", PRICES),
        (300, "Media cost", PRICES / 1000),
        (100 + np.arange(ROW_COUNT), "paid", PRICES),
        (np.arange(ROW_COUNT) + 30, "secondPrice", PRICES),
    ],
)
def test_read_log_with_ambiguous_price_column_raises(save_frame, bid, name, paid):
    data = save_frame(make_auctions(price=bid, **{name: paid}))
    with pytest.raises(InputError, match=f"'price' and '{name}' could both be the market price"):
        read_log(data)
    log = read_log(data, Reading(columns={"price": name}))
    np.testing.assert_allclose(log.price / log.scale, paid)
    assert read_log(data, Reading(columns={"price": "price"})).cost == np.broadcast_to(bid, ROW_COUNT).sum()


@pytest.mark.parametrize(
    "other", [{"cost": PRICES / 1000}, {"clearing_price": PRICES}, {"spend": PRICES * CLICKS}, {"bid_price": 300}]
)
def test_read_log_with_consistent_cost_column_uses_price(other):
    assert read_log(make_auctions(**other)).cost == PRICES.sum()


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("0\t32\t0.05\t0\n1\t2\t0.25\t3\n", POSITIONS),
        ("Export of 2024\n\nx y;0,05;32;no;\nz;0,25;2;yes;7\n", {"click": 4, "price": 3, "pctr": 2}),
        ("32  0.05 0\n2 0.25   1\n", {"click": 3, "price": 1, "pctr": 2}),
        ("0,1,2\n0,32,0.05\n1,2,0.25\n", {"click": 0, "price": 1, "pctr": 2}),  # pandas' header: these are names
    ],
)
def test_read_log_without_header_selects_columns_by_position(write_file, text, columns):
    log = read_log(write_file(text), Reading(columns=columns, features=True))
    assert (log.click.tolist(), log.price.tolist(), log.pctr[1], log.features) == ([0, 1], [32, 2], 0.25, {})


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("0 32 0.05 0\n", POSITIONS | {"pctr": 5}, "numbered from 1 to 4"),
        ("0 32 0.05 0\n", {"click": 1, "pctr": 3}, "give the position of the price too"),
        ("0 x 0.05 0\n1 2 0.25 3\n", POSITIONS, "line 1: the price is 'x'"),
        ("0 32 0.05\n1 2 0.25 3\n1 2 0.25 3\n", POSITIONS, "line 1: expected 4 values"),
        ("a,b,c\n0,32,0.05\n", POSITIONS, "Positions are for files with no header"),
    ],
)
def test_read_log_with_invalid_positions_raises(write_file, text, columns, message):
    with pytest.raises(InputError, match=message):
        read_log(write_file(text), Reading(columns=columns))


@pytest.mark.parametrize("last_row", [f"Total,1,{PRICES.sum()},0.4\n", "Grand total:,1,55.5,0.01\n,,,\n", "SUM,,,"])
def test_read_log_drops_labelled_totals_row(write_file, last_row):
    notes = []
    text = make_auctions(site="a")[["site", "click", "price", "pctr"]].to_csv(index=False) + last_row
    log = read_log(write_file(text), Reading(note=notes.append))
    assert (len(log), log.clicks, log.cost) == (ROW_COUNT, 1, PRICES.sum())
    assert any("last row is left out" in note for note in notes)


def test_read_log_keeps_rows_with_total_as_feature_value(write_file):
    assert len(read_log(write_file(make_auctions(brand="Total").to_csv(index=False)))) == ROW_COUNT


@pytest.mark.parametrize("clicks", [CLICKS, 0])
def test_read_log_with_unlabelled_totals_row_raises(save_frame, clicks):
    frame = make_auctions(click=clicks)
    frame.loc[ROW_COUNT] = frame.sum()
    with pytest.raises(InputError, match=f"(row {ROW_COUNT + 1}|line {ROW_COUNT + 2}): .* row of totals"):
        read_log(save_frame(frame))


def test_click_log_is_stored_and_rejected_for_bidding(save_frame):
    from bidders import Const
    from rtbcore.studies import compare

    notes = []
    listing = import_campaign(save_frame(make_auctions(site="a").drop(columns="price")), name="c", note=notes.append)
    assert listing == list_campaigns()[0] and not listing.has_prices and listing.train[:2] == (ROW_COUNT, 1)
    assert any('`columns={"price": NAME}`' in note for note in notes)
    campaign = open_campaign("c")
    operations = [
        lambda: load_campaign("c"),
        lambda: replay(campaign, Const()),
        lambda: compare(campaign, [Const()], jobs=1),
        lambda: optimum(campaign.test, 9),
    ]
    for operation in operations:
        with pytest.raises(InputError, match="click log with no prices"):
            operation()


@pytest.mark.slow
def test_commands_fit_click_log_and_list_null_cost(rtb, write_file):
    path = write_file("Clicks by site\nclick,site\n" + "0,a\n0,a\n0,b\n1,b\n" * 50)
    assert "no prices" in rtb("data", "import", path, "--name", "c").out
    assert rtb("ctr", "c", "--json").json["auc"] > 0.8
    assert rtb("data", "list", "--json").json[0]["train"] == {"auctions": 200, "clicks": 50, "cost": None}


def test_import_click_log_with_malformed_first_row_raises(write_file):
    with pytest.raises(InputError, match="line 2: the click is '-'"):
        import_campaign(write_file("click,site\n-,text\n0,a\n"), name="c")


def test_import_with_header_like_title_finds_price_column(write_file):
    assert import_campaign(write_file("Clicks,May\nclick,price\n0,70\n"), name="c").train.cost == 70


@pytest.mark.parametrize("name", ["paid", "Media Cost", "eCPM"])
def test_import_with_unrecognized_price_name_raises(name):
    frame = make_auctions().rename(columns={"price": name})
    with pytest.raises(InputError, match=f"but it has {name}; name the market price"):
        import_campaign(frame, name="c")
    assert not import_campaign(frame, name="c", columns={"price": ""}).has_prices


@pytest.mark.parametrize(("train_scale", "test_scale"), [(1, 100), (100, 1), (10, 10**9)])
def test_campaign_with_different_scales_uses_finer_scale(train_scale, test_scale):
    def make_log(scale):
        return Log(np.float32([0.1]), np.int64([70 * scale]), np.uint8([0]), scale=scale, floor=np.int64([scale]))

    campaign = Campaign("x", make_log(train_scale), make_log(test_scale))
    expected_scale = max(train_scale, test_scale)
    for log in (campaign.train, campaign.test):
        assert (log.scale, log.cost, log.floor[0]) == (expected_scale, 70 * expected_scale, expected_scale)
