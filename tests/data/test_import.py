import bz2
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rtbcore.data import import_campaign, import_campaigns, load_campaign, open_campaign
from rtbcore.data.logs.schema import IPINYOU_PREPARED as PREPARED
from rtbcore.data.logs.schema import IPINYOU_RAW as RAW
from rtbcore.data.store import campaigns as store
from rtbcore.data.tables import sources
from rtbcore.model.log import Tags
from rtbcore.utils.errors import InputError

FEATURES = {"weekday", "hour", *(name.lower() for name in RAW[4:])} - {"bidprice", "payprice"}
NOON = 1_706_702_400_000  # 2024-01-31 12:00 UTC


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(bz2.compress(text.encode()) if name.endswith("bz2") else text.encode())
    return name


def format_raw_line(bid, second, price, advertiser=7, creative="c", tags="null", extra=()):
    """Return a raw iPinYou line. Its user agent has an unmatched quote, which must not open a quoted cell."""
    cells = dict.fromkeys(RAW, "1") | {"bidid": bid, "timestamp": f"201306061200{second:02}000", "useragent": '"x'}
    cells |= {"payprice": price, "advertiser": advertiser, "creative": creative, "usertag": tags, "slotprice": 5}
    return "\t".join(map(str, [*cells.values(), *extra])) + "\n"


@pytest.fixture
def archive():
    rows = (
        format_raw_line("a", 9, 10, tags="1,2")
        + format_raw_line("b", 3, 20)
        + format_raw_line("a", 5, 30, creative="d", tags="2")
        + format_raw_line("e", 1, 4, 8)
    )
    write_file("all/training2nd/imp.20130606.txt.bz2", rows)
    write_file("all/training2nd/clk.20130606.txt.bz2", format_raw_line("a", 11, 0) * 2)
    write_file("all/testing2nd/leaderboard.test.data.20130613_15.txt", format_raw_line("t", 1, 50, extra=(2, 0)))
    for ignored_name in ("training1st/imp.20130311.txt", "training2nd/bid.20130606.txt"):
        write_file(f"all/{ignored_name}", "not read")
    return "all"


@pytest.mark.parametrize("zipped", [False, True])
def test_import_raw_archive_joins_clicks_sorts_and_groups_by_advertiser(archive, zipped):
    stored = import_campaigns(shutil.make_archive("x", "zip", ".", archive) if zipped else archive)
    assert [(listing.name, listing.train, listing.test) for listing in stored] == [
        ("7", (3, 1, 60), (1, 1, 50)),
        ("8", (1, 0, 4), None),
    ]
    log = open_campaign("7").train
    assert (log.price.tolist(), log.click.tolist(), log.floor.tolist()) == ([20, 30, 10], [0, 0, 1], [5] * 3)
    assert (log.time[0], set(log.features)) == (1_370_520_003_000, FEATURES)
    tags = log.features["usertag"]
    assert tags.offsets.tolist() == [0, 0, 1, 3] and tags.values[0] == tags.values[2] != tags.values[1]


def test_import_prepared_log_has_same_codes_as_raw_log(archive):
    import_campaign(archive, advertiser=8)
    text = "\t".join(PREPARED) + "\n" + ("0\t4\t12\t" + format_raw_line("e", 1, 4, 8, extra=(0, 0))) * 2
    import_campaign(write_file("p.log.txt", text))
    raw_features = store.open_stored_entry("8").train.features
    prepared_features = open_campaign("p").train.features
    assert set(raw_features) == set(prepared_features)
    assert all(raw_features[name][0] == prepared_features[name][0] for name in FEATURES - {"usertag"})


def test_import_archive_with_error_stores_nothing(archive):
    import_campaign(write_file("8.txt", "0 1 0.5\n"))
    with pytest.raises(InputError, match="already has '8'"):
        import_campaigns(archive)
    with pytest.raises(InputError, match="clicks in other files"):
        import_campaign("all/training2nd/imp.20130606.txt.bz2")
    Path("all/training2nd/clk.20130606.txt.bz2").unlink()
    with pytest.raises(InputError, match="clicks are missing"):
        import_campaigns(archive, force=True)
    assert store.list_stored_names() == ["8"]


@pytest.mark.parametrize(
    "texts",
    [
        {"imp.20130606.txt": "cut", "imp.20130606.txt.bz2": "whole"},
        {"imp.20130606.txt": "whole", "imp.20130606.txt.bz2": "whole"},
        {"imp.20130606.sample.txt": "whole"},
        {"IMP_20130606 (1).tsv": "whole"},
        {"imp.20130606.sample.txt": "cut", "imp.20130606.txt": "whole"},
    ],
)
def test_import_archive_with_duplicate_day_reads_complete_copy_once(texts):
    rows = {"cut": format_raw_line("a", 1, 10), "whole": format_raw_line("a", 1, 10) + format_raw_line("b", 2, 20)}
    for name, text in texts.items():
        write_file(f"raw/{name}", rows[text])
    write_file("raw/clk.20130606.sample.txt", format_raw_line("b", 3, 0))
    notes = []
    assert import_campaign("raw", note=notes.append).train == (2, 1, 30)
    assert all(name in notes[0] for name in texts)


def test_import_directory_of_theta_files_stores_each_campaign():
    for name in ("train.theta_1.txt", "test.theta_1.txt", "2/train.theta.txt", "2/test.theta.txt"):
        write_file(f"logs/{name}", "0 5 0.5\n" * (1 + ("train" in name)))
    write_file("logs/2/test.yzx.txt", "not read")
    write_file("logs/3.theta.txt", "0 -5 0.5\n")
    with pytest.raises(InputError, match="3.theta.txt: line 1"):
        import_campaigns("logs")
    assert store.list_stored_names() == []
    Path("logs/3.theta.txt").unlink()
    stored = import_campaigns("logs")
    assert [(listing.name, listing.train.cost, listing.test.cost) for listing in stored] == [
        ("1", 10, 5),
        ("2", 10, 5),
    ]
    assert load_campaign(log="logs", advertiser=2).train.cost == 10


def test_load_without_pctr_names_command_to_run():
    write_file("y.yzx.txt", "0 5 0:1 17:1\n1 6 0:1\n")
    with pytest.raises(InputError, match="rtb data import.*rtb ctr"):
        load_campaign(log="y.yzx.txt")
    import_campaign("y.yzx.txt")
    with pytest.raises(InputError, match="`rtb ctr y`"):
        load_campaign("y")
    assert open_campaign("y").test.features["index"].offsets.tolist() == [2, 3]


def test_import_auctionnet_period_converts_prices_and_times():
    header = "deliveryPeriodIndex,advertiserNumber,timeStepIndex,pValue,cost,conversionAction,leastWinningCost\n"
    write_file("period-7.csv", header + "7.0,0.0,1.0,0.1,0,0.0,0.25\n7,1,0,0.2,0,0,9\n7.0,0.0,0.0,0.5,1,1.0,0.0625\n")
    with pytest.raises(InputError, match=r"several advertisers \(0, 1\)"):
        load_campaign(log="period-7.csv")
    listing = import_campaign("period-7.csv", advertiser=0, columns={"click": "conversionAction"})
    log = store.open_stored_entry(listing.name).train
    assert (log.price.tolist(), log.scale, log.click.tolist(), log.features) == ([625, 2500], 10, [1, 0], {})
    assert log.time.tolist() == [7 * 86_400_000, 7 * 86_400_000 + 1_800_000]


@pytest.mark.parametrize("form", ["frame", "a.csv", "a.csv.gz", "a.csv.zip", "a.parquet", "semicolons.csv"])
def test_load_table_in_each_format_gives_same_log(form, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 200)
    frame = pd.DataFrame(
        {
            "Clicked": [True, False, False, False],
            "paid": np.float32([0.007, 0.00125, 0.002, 0.002]),
            "PCTR": [0.5, 0.25, 0.125, 0.125],
            "Timestamp": pd.to_datetime([NOON + 1000, NOON, NOON + 1000, NOON + 2000], unit="ms"),
            "Floor": [0.00001, None, 0, 0],
            "User ID": ["u", "v", "u", None],
            "Site": pd.Categorical(["a", None, "b", "a"]),
            "Width": [300, None, 728, 300],
            "Score": [1, None, 2, 2.5],
            "Seen": [["x", "y"], [], ["y"], ["x"]],
            "auction_id": [1, 2, 3, 4],
            "bidPrice": 9,
            "click_time": ["now", None, None, None],
        }
    )
    if form.endswith("parquet"):
        frame.to_parquet(form)
    elif form != "frame":
        frame.to_csv(form, **({"sep": ";", "decimal": ","} if "semi" in form else {}))
    notes = []
    options = {"columns": {"price": "paid"}, "per_impression": True, "features": True, "note": notes.append}
    log = load_campaign(test=frame if form == "frame" else form, **options).test
    assert (log.price.tolist(), log.floor.tolist(), log.scale) == ([125, 700, 200, 200], [0, 1, 0, 0], 100)
    assert (log.click.tolist(), (log.time - NOON).tolist()) == ([0, 1, 0, 0], [0, 1000, 1000, 2000])
    assert log.user[0] != log.user[1] == log.user[2] != log.user[3] == 0
    assert list(log.features) == ["score", "seen", "site", "width"]
    score, seen, site, width = log.features.values()
    assert site[0] == width[0] == 0 and site[1] == site[3] != site[2] and width[1] == 27_808_147
    np.testing.assert_array_equal(score, [np.nan, 1, 2, 2.5])
    assert isinstance(seen, Tags) and seen.offsets.tolist() == [0, 0, 2, 3, 4]
    assert "click_time" in notes[-2] and "sorted" in notes[-1]


def test_feature_type_is_same_in_both_splits():
    train, test = (write_file(f"{n}.csv", f"click,price,pctr,x\n0,1,0.5,{x}\n") for n, x in (("a", 1.5), ("b", 2)))
    assert load_campaign(train=train, test=test).test.features["x"].tolist() == [2.0]
    assert load_campaign(train=train, test=test, features=False).test.features == {}


@pytest.mark.slow
def test_column_option_maps_names_and_rejects_unknown_ones(rtb):
    write_file("a.csv", "y,won at,p,time\n1,0.002,0.5,3\n0,0.004,0.25,4\n")
    assert "--column click=NAME" in rtb("data", "import", "a.csv", fails=True).err
    options = [word for pair in ("click=y", "price=won at", "PCTR=p", "time=") for word in ("--column", pair)]
    result = rtb("replay", "--log", "a.csv", *options, "--per-impression", "--agent", "const", "--budget", 1, "--json")
    assert result.json["budget"] == 2  # the training auction's 0.002, as a CPM quote
    assert "no column 'z'" in rtb("data", "import", "a.csv", *options, "--column", "user=z", fails=True).err
    assert "the keys are" in rtb("data", "import", "a.csv", "--column", "cost=p", fails=True).err


REAL = {
    "raw": {
        "1458": [(10_567, 5, 734_928), None],
        "2259": [None, (4_171, 0, 430_744)],
        "2821": [(10_000, 3, 875_561), None],
        "3358": [(6_024, 11, 550_235), None],
        "3386": [(9_872, 6, 762_619), None],
        "3427": [(8_964, 5, 729_635), None],
        "3476": [(6_573, 5, 521_756), None],
    },
    "prepared": {"1458": [(99, 0, 5_283), None], "2259": [(8_355, 5, 779_283), (4_171, 0, 430_744)]},
    "prepared/2259/test.yzx.txt.gz": {"2259": [(20_000, 5, 1_977_412), None]},
    "rlb": {"2997": [(312_437, 1_386, 19_689_072), (156_063, 530, 8_617_148)]},
    "featured.csv": {"featured": [(9_930, 1_986, 826_385), None]},
}


@pytest.mark.slow
@pytest.mark.parametrize("path", REAL)
def test_import_real_files_matches_expected_counts(real_data, path):
    assert {listing.name: [listing.train, listing.test] for listing in import_campaigns(real_data / path)} == REAL[path]
    if path == "featured.csv":
        assert set(open_campaign("featured").train.features) == FEATURES


def test_import_real_samples_reads_all_rows(real_data):
    assert [listing.train.auctions for listing in import_campaigns(real_data / "samples")] == [100_000] * 5
