"""Directories, globs and partitioned data sets: which files are read, in what order, and into which split."""

import gzip
import lzma
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from rtbcore import PROTOCOLS, InputError
from rtbcore.data import Reading, import_campaign, import_campaigns, load_campaign, read_log
from rtbcore.data.tables import sources


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_table(*prices, **columns):
    return pd.DataFrame({"click": 0, "price": prices, "pctr": 0.5, **columns})


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif ".parquet" in name:
        content.to_parquet(path)
    elif ".json" in name:
        content.to_json(path, orient="records", lines=True)
    else:
        content.to_csv(path, index=False)


def get_prices(log):
    return log.price.tolist()


@pytest.mark.parametrize("path", ["logs", "logs/*", "lo*/**", "logs.zip"])
@pytest.mark.parametrize(
    "name",
    ["day{}.csv", "{}.csv.gz", "part-{}.json", "d{}.jsonl.gz", "{}/a.parquet", "log_{}.csv", "day{}.theta.txt"],
)
def test_files_without_times_are_read_in_natural_order(path, name):
    for day in (1, 2, 10):
        write_file("logs/" + name.format(day), build_table(day, day + 100))
    for marker in ("_SUCCESS", ".day1.csv.crc", "__MACOSX/day1.csv", "_temporary/0/day1.csv", "README.txt"):
        write_file(f"logs/{marker}", b"\0")
    if path == "logs.zip":
        shutil.make_archive("logs", "zip", "logs")
    campaign = load_campaign(log=path)
    assert (
        get_prices(campaign.train) + get_prices(campaign.test)
        == get_prices(read_log(path))
        == [1, 101, 2, 102, 10, 110]
    )
    assert import_campaign(path, name="a").train == (6, 0, 326)


def test_files_of_mixed_formats_are_read_in_time_order():
    write_file("logs/apr.csv", build_table(4, time="2024-04-01 10:00:00"))
    write_file("logs/feb.parquet", build_table(2, time=pd.Timestamp("2024-02-01")))
    write_file("logs/jan.csv.zip", build_table(1, time="2024-01-01 10:00:00").iloc[:, ::-1])
    write_file("logs/mar.jsonl", build_table(3, time="2024-03-01 10:00:00"))
    assert get_prices(read_log("logs")) == [1, 2, 3, 4]
    assert import_campaign("logs/*").name == "logs"


def test_directory_note_lists_ignored_files_in_one_line():
    for day in range(1, 13):
        write_file(f"logs/day{day}.csv", build_table(day))
    for name in ("day13.csv", "plot.png", "day1.csv.bak", "_SUCCESS"):
        write_file(f"logs/{name}", b"")
    notes = []
    read_log("logs", Reading(note=notes.append))
    assert notes[0] == (
        "logs: reading 12 files, from day1.csv to day12.csv. Ignored: day1.csv.bak, day13.csv, plot.png."
    )
    assert len(notes) == len(set(notes))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("day2.csv", build_table(1, floor=1), "day2.csv has floor, unlike logs.day1.csv"),
        ("day0.csv", build_table(1, time="2024-01-01 10:00"), "day1.csv lacks time, unlike logs.day0.csv"),
        ("day2.csv", build_table(1)[["click", "price"]], "^logs.day2.csv: .*no pCTR"),
        ("day2.csv", build_table(1, -1), "^logs.day2.csv: line 3"),
        ("day2.xlsx", b"PK", "day2.xlsx: the file is a spreadsheet"),
        ("day1 (1).csv", build_table(*range(12)), "would count twice"),
        ("all.parquet", build_table(*range(30)), "would count twice"),
        ("day1.parquet", build_table(1), "may hold the same rows"),
        ("day1.csv.gz", build_table(7), "copies of one file, but differ"),
        ("_delta_log/0.json", b"{}", "Delta table"),
    ],
)
def test_incompatible_file_raises_with_its_name(name, content, cause):
    write_file("logs/day1.csv", build_table(*range(12)))
    write_file(f"logs/{name}", content)
    with pytest.raises(InputError, match=cause):
        load_campaign(log="logs")


@pytest.mark.parametrize("cut", ["neither", "plain", "packed"])
@pytest.mark.parametrize("name", ["day1.csv", "train.csv"])
@pytest.mark.parametrize(("ending", "codec"), [("gz", gzip), ("xz", lzma)])
def test_file_with_compressed_duplicate_is_read_once_in_full(cut, name, ending, codec, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 64)
    text = build_table(*range(100)).to_csv(index=False).encode()
    write_file(f"logs/{name}", text[:300] if cut == "plain" else text)
    write_file(f"logs/{name}.{ending}", codec.compress(text)[: -30 if cut == "packed" else None])
    assert import_campaign("logs").train == (100, 0, 4950)


def test_zip_beside_extracted_files_is_read_once():
    write_file("logs/day1.csv", build_table(1))
    with zipfile.ZipFile("logs/days.zip", "w") as archive:
        archive.write("logs/day1.csv", "day1.csv")
        archive.writestr("day2.csv", build_table(2).to_csv(index=False))
    assert get_prices(read_log("logs")) == [1, 2]


@pytest.mark.parametrize("name", ["part-0.parquet", "part-0.csv", "part-0.json"])
def test_hive_partition_keys_become_columns(name):
    for day, advertiser, site in [(2, 7, "a%20b"), (1, 7, "__HIVE_DEFAULT_PARTITION__"), (1, 8, "c")]:
        write_file(
            f"set/x=1/y=1/site={site}/advertiser={advertiser}/at=2024-01-0{day} 10%3A00/{name}", build_table(day)
        )
    log = read_log("set", Reading(columns={"time": "at"}, advertiser=7, features=True))
    assert get_prices(log) == [1, 2]
    assert log.time.tolist() == [1_704_103_200_000, 1_704_189_600_000]
    site = read_log(build_table(1, 2, site=[None, "a b"]), Reading(features=True)).features["site"]
    assert log.features["site"].tolist() == site.tolist()


@pytest.mark.parametrize(
    ("train", "test", "ignored"),
    [
        (["train.csv"], ["validation.csv"], []),
        (["Training.csv"], ["val.csv"], ["sample_submission.csv"]),
        (["may_train.csv"], ["may_valid.csv"], []),
        (["train.csv"], ["test.csv"], ["validation.csv"]),
        (["train.jsonl"], ["test.parquet"], []),
        (["train/part-0.parquet", "train/part-1.parquet"], ["test/part-0.parquet"], []),
        (["split=train/a.csv"], ["split=test/a.csv", "split=test/b.csv"], []),
        (["train_day2.csv", "train_day10.csv"], ["test_day11.csv"], []),
        (["train_data/a.csv"], ["test_data/a.csv"], []),
        (["train1.csv", "train2.csv"], ["test.csv"], []),
        (["train_1.csv", "train_2.csv"], ["test.csv"], []),
        (["train-00000-of-00002.parquet", "train-00001-of-00002.parquet"], ["test-00000-of-00001.parquet"], []),
    ],
)
def test_directory_with_train_and_test_files_loads_both_splits(train, test, ignored):
    names = train + test + ignored
    for price, name in enumerate(names):
        write_file(f"course/{name}", build_table(price))
    notes = []
    campaign = load_campaign(log="course", note=notes.append)
    assert [names[price] for price in get_prices(campaign.train)] == train
    assert [names[price] for price in get_prices(campaign.test)] == test
    assert notes[0].partition("Ignored: ")[2] == "".join(f"{name}." for name in ignored)
    with pytest.raises(InputError, match="holds a training and a test part"):
        read_log("course")


@pytest.mark.parametrize(
    ("names", "campaigns"),
    [
        (["nike_log.csv", "puma_log.csv"], ["nike_log", "puma_log"]),
        (["dev_log.csv", "prod_log.csv"], ["dev_log", "prod_log"]),
        (["1.theta.txt", "2.theta.txt"], ["1", "2"]),
        (["1/train.csv", "2/train.csv"], ["1", "2"]),
        (["2024-01_a_log.csv", "2024-01_b_log.csv"], ["2024-01_a_log", "2024-01_b_log"]),
        (["2024/01/31/log.csv", "2024/02/01/log.csv"], ["logs"]),
        (["site=a/log.csv", "site=b/log.csv"], ["logs"]),
        (["bid_log_20240131.csv", "bid_log_20240201.csv"], ["logs"]),
        (["ab_test_day1.csv", "ab_test_day2.csv"], ["logs"]),
    ],
)
def test_campaign_files_are_separate_unless_selected_by_glob(names, campaigns):
    for name in names:
        write_file(f"logs/{name}", build_table(1))
    assert [listing.name for listing in import_campaigns("logs")] == campaigns
    assert import_campaign("logs/*", name="joined").train.auctions == 2


def test_two_versions_of_one_split_raise():
    for version in ("v1", "v2"):
        write_file(f"logs/{version}/3358/train.csv", build_table(1))
    with pytest.raises(InputError, match="the same part of one campaign"):
        import_campaigns("logs")


def test_splits_accept_globs_and_reject_shared_files():
    for day in (1, 2, 3, 4):
        write_file(f"logs/day{day}.csv", build_table(day))
    campaign = load_campaign(train="logs/day[12].csv", test="logs/day[34].csv")
    assert (get_prices(campaign.train), get_prices(campaign.test)) == ([1, 2], [3, 4])
    with pytest.raises(InputError, match="day4.csv is in both"):
        load_campaign(train="logs", test="logs/day4.csv")


def test_existing_path_with_glob_characters_is_literal():
    write_file("wins [May]/a.csv", build_table(1))
    assert get_prices(read_log("wins [May]/a.csv")) == get_prices(read_log("wins [May]/*.csv")) == [1]
    with pytest.raises(InputError, match="no file matches"):
        read_log("*.tsv")


@pytest.mark.parametrize("keys", [["click"], ["site"], ["site", "click"], ["date", "click"], ["click", "week"]])
def test_partitions_without_times_are_interleaved_in_stable_order(keys):
    rows = pd.RangeIndex(2000).to_series()
    frame = build_table(*rows, click=(rows % 5 == 0).astype(int), site=rows % 2)
    if "date" in keys:
        frame["date"] = (rows // 400 + 1).map("2024-01-0{}".format)
    frame["week"] = rows // 400 + 8
    frame.to_parquet("set", partition_cols=keys)
    campaign = load_campaign(log="set", features=True)
    assert campaign.train.clicks == pytest.approx(200, abs=30)
    assert (campaign.train.price % 2).mean() == pytest.approx(0.5, abs=0.05)
    order = get_prices(campaign.train) + get_prices(campaign.test)
    assert sorted(order) == list(rows)
    assert [price for price in order if price % 10 == 0] == list(range(0, 2000, 10))
    if {"date", "week"} & set(keys):
        assert [price // 400 for price in order] == list(rows // 400)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
@pytest.mark.parametrize(
    "directory", ["year={y}/month={m}/day={d}", "Day={d}/Month={m}/Year={y}", "dt={y}-{m:02}-{d:02}"]
)
def test_date_partition_keys_become_timestamps(directory, name):
    for price, (y, m, d) in enumerate([(2023, 12, 31), (2024, 1, 2)]):
        write_file(f"set/{directory.format(y=y, m=m, d=d)}/hour=7/{name}", build_table(price))
    log = read_log("set")
    assert get_prices(log) == [0, 1]
    assert log.time.astype("datetime64[ms]").astype("datetime64[h]").astype(str).tolist() == [
        "2023-12-31T07",
        "2024-01-02T07",
    ]


@pytest.mark.parametrize("command", [["data", "import"], ["replay", "--agent", "lin", "--log"], ["sweep", "--log"]])
def test_shell_expanded_glob_error_suggests_quotes(rtb, command):
    write_file("logs/day1.csv", build_table(1))
    write_file("logs/day2.csv", build_table(2))
    assert "quote the glob" in rtb(*command, "logs/day1.csv", "logs/day2.csv", fails=True).err


@pytest.mark.parametrize("outlier", ["2023-01-01 05:00:00", "2025-01-01 05:00:00"])
def test_daily_replay_reports_outlier_timestamp(rtb, outlier):
    times = [*pd.date_range("2024-01-01", periods=192, freq="30min").astype(str), outlier]
    write_file("wins.csv", build_table(*range(193), time=times))
    assert f"(1, such as {outlier})" in rtb("replay", "--log", "wins.csv", "--agent", "lin", "--protocol", "daily").err


@pytest.mark.parametrize(
    "names",
    [
        ["jan", "feb", "mar", "apr"],
        ["wins December 2023", "wins January 2024", "wins February 2024"],
        ["30-01-2024", "31-01-2024", "01-02-2024"],
        ["12_31_2023", "01_01_2024", "01_02_2024"],
        ["28feb", "29feb", "1mar"],
    ],
)
def test_files_without_times_are_ordered_by_dates_in_names(names):
    for index, name in enumerate(names):
        write_file(f"logs/{name}.csv.bz2", build_table(index))
    assert get_prices(read_log("logs")) == list(range(len(names)))


@pytest.mark.parametrize("repeated", [slice(60, None), slice(5, None, 3), slice(None, None, -1)])
def test_overlapping_files_raise(repeated):
    frame = build_table(*range(100), time=pd.date_range("2024-01-01", periods=100, freq="min"))
    write_file("logs/a.csv", frame[:80])
    write_file("logs/b.csv", frame[repeated])
    with pytest.raises(InputError, match=r"b\.csv: line .* repeat those from .*a\.csv"):
        read_log("logs")
    write_file("logs/b.csv", frame[repeated].assign(pctr=0.25))  # other auctions at the same times
    assert len(read_log("logs")) == 80 + len(frame[repeated])


@pytest.mark.parametrize("names", [("neg", "pos"), ("other", "clicked")])
def test_split_of_log_sorted_by_click_raises(names):
    for click, name in enumerate(names):
        write_file(f"logs/{name}.csv", build_table(*range(30), click=click))
    with pytest.raises(InputError, match="sorted by click"):
        load_campaign(log="logs")


def test_totals_row_after_first_block_raises(monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 200)
    write_file("wins.csv", build_table(*range(100), sum(range(100))))
    with pytest.raises(InputError, match=r"line 102: .* row of totals"):
        read_log("wins.csv")


@pytest.mark.parametrize("time", ["2024-03-05-14-03-09", "2024-03-05_14-03-09", "2024-03-05 14.03.09"])
def test_time_without_colons_is_parsed(time):
    write_file("wins.csv", build_table(1, time=time))
    assert read_log("wins.csv").time[0] == pd.Timestamp("2024-03-05 14:03:09").value // 10**6


@pytest.mark.parametrize("placeholder", ["1970-01-01 00:00:00", "2024-12-01 00:00:00"])
def test_repeated_placeholder_timestamp_adds_no_flights(placeholder):
    times = [*pd.date_range("2024-01-01", periods=960, freq="15min").astype(str), *[placeholder] * 40]
    write_file("wins.csv", build_table(*range(1000), time=times))
    assert len(PROTOCOLS["daily"].compute_edges(read_log("wins.csv"))) == 10


@pytest.mark.parametrize("first", ['"2024-01-31T08:00:00+08:00"', "null"])
def test_nested_json_timestamps_keep_zone_and_text(first):
    row = '{"click": 0, "price": 5, "pctr": 0.5, "event": {"time": "2024-01-31T08:00:00+08:00", "seen": %s}}\n'
    write_file("a.jsonl", (row % first + row % '"2024-01-31"').encode())
    log = read_log("a.jsonl", Reading(columns={"time": "event.time"}, features=True, keep=["event.seen"]))
    assert log.facts.times_are_utc
    assert log.time.tolist() == [1_706_659_200_000] * 2
    assert "2024-01-31" in log.facts.category_labels["event.seen"].decode().values()


def test_json_with_lone_surrogate_is_read_as_text():
    write_file("a.jsonl", rb'{"click": 0, "price": 5, "pctr": 0.5, "title": "cut \ud83d"}')
    log = read_log("a.jsonl", Reading(features=True, keep=["title"]))
    assert list(log.facts.category_labels["title"].decode().values()) == [r"cut \ud83d"]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.jsonl"])
def test_encrypted_zip_raises_with_remedy(name):
    write_file(name, build_table(5))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(name)
        archive.getinfo(name).flag_bits |= 1  # says that it is encrypted
    with pytest.raises(InputError, match=r"password.*unpack the zip first"):
        read_log("a.zip")
