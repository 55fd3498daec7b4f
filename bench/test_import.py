"""Benchmarks of reading and importing logs against pyarrow, and of opening a stored campaign."""

import itertools
import json
import time
import timeit

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from bench.processes import run_python, run_rtb
from bench.timing import Baseline, TimedResult
from rtbcore.data import Reading, import_campaign, load_campaign, read_log
from rtbcore.data.logs.schema import IPINYOU_RAW as RAW

pytestmark = pytest.mark.long

RAW_IMPORT = """
import json, sys, time
from rtbcore.data import import_campaigns
import_campaigns(sys.argv[1], force=True)  # loads the libraries and the compiled code
start = time.perf_counter()
rows = sum(one.train.auctions for one in import_campaigns(sys.argv[2], force=True))
print(json.dumps([rows, time.perf_counter() - start]))
"""


@pytest.fixture
def theta_file(tmp_path, full_size):
    path = tmp_path / "theta.txt"
    table = make_auctions(3_000_000 if full_size else 30_000, feature_count=0)
    csv.write_csv(table, path, csv.WriteOptions(include_header=False, delimiter=" "))
    return path


def make_auctions(row_count, feature_count):
    """Return a table of auctions. Its features are names, integers, and a few decimals, with 5 to 50,000 values."""
    rng = np.random.default_rng(0)
    pctr = rng.lognormal(-6, 1, row_count).clip(max=1).round(7)
    columns = {
        "click": (rng.random(row_count) < pctr).view(np.int8),
        "price": rng.integers(1, 300, row_count),
        "pctr": pctr,
    }
    for index in range(feature_count):
        values = rng.zipf(1.3, row_count) % (5, 30, 300, 3000, 50_000)[index % 5]
        names = pa.array([f"value-{number}.example" for number in range(values.max() + 1)])
        columns[f"f{index}"] = (names.take(values), values, names.take(values), values / 8)[index % 4]
    return pa.table(columns)


@pytest.mark.parametrize(
    ("kind", "at_most", "goal"), [("plain CSV", 2.5, 1.5), ("bid log", 4, 2.5), ("Parquet", 6, 2.5)]
)
def test_read_log_against_pyarrow(compare_speed, kind, at_most, goal, tmp_path, full_size):
    row_count = (3_000_000 if kind == "plain CSV" else 1_000_000) if full_size else 3000
    table = make_auctions(row_count, feature_count=0 if kind == "plain CSV" else 20)
    if kind == "bid log":
        bid = np.random.default_rng(1).integers(1, 300, row_count)
        won = bid >= table["price"].to_numpy()
        outcomes = {name: pa.array(table[name].to_numpy(), mask=~won) for name in ("click", "price")}
        table = pa.table(
            {name: table[name] for name in table.column_names} | outcomes | {"bid": bid, "won": won.view(np.int8)}
        )
    path = tmp_path / ("log.parquet" if kind == "Parquet" else "log.csv")
    if kind == "Parquet":
        parquet.write_table(table, path)
    else:
        csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))

    read = parquet.read_table if kind == "Parquet" else csv.read_csv
    log, parsed = compare_speed(
        f"read_log: {kind}" + ("" if kind == "plain CSV" else " with 20 features"),
        lambda: read_log(path, Reading(features=True, note=lambda text: None)),
        Baseline("pyarrow reading it", lambda: read(path), at_most=at_most, goal=goal),
        clock=time.perf_counter,
    )
    assert (len(log), len(log.features)) == (len(parsed), 0 if kind == "plain CSV" else 20)


def test_import_campaign_against_pyarrow(compare_speed, theta_file):
    def read():
        return csv.read_csv(
            theta_file, csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter=" ")
        )

    names = map(str, itertools.count())
    imported, table = compare_speed(
        "importing a text file of 3M rows",
        lambda: import_campaign(theta_file, name=next(names)),
        Baseline("pyarrow.csv reading it", read, at_most=2.5, goal=1.5),
        clock=time.perf_counter,
    )
    assert imported.train.cost == table["f1"].to_numpy().sum()


def test_read_directory_against_single_file(compare_speed, tmp_path, full_size):
    days = 1000 if full_size else 3
    log = load_campaign("2997").train[: 15_000 if full_size else 100]
    seconds = np.linspace(0, 86_399, len(log)).astype("timedelta64[s]")
    times_of_day = [str(time)[-8:] for time in np.datetime64("2021-01-01") + seconds]
    header = "time,click,price,pctr\n"
    columns = zip(times_of_day, log.click, log.price, log.pctr, strict=True)
    rows = "".join(f"DATE {clock},{click},{price},{pctr:.6f}\n" for clock, click, price, pctr in columns)
    directory = tmp_path / "days"
    directory.mkdir()
    with (tmp_path / "all.csv").open("w") as combined_file:
        combined_file.write(header)
        for date in np.datetime64("2021-01-01") + np.arange(days):
            text = rows.replace("DATE", str(date))
            (directory / f"{date}.csv").write_text(header + text)
            combined_file.write(text)

    from_directory, from_file = compare_speed(
        "reading 1,000 daily files",
        lambda: read_log(directory),
        Baseline("one file", lambda: read_log(tmp_path / "all.csv"), at_most=2.5, goal=1.5),
        clock=time.perf_counter,
    )
    assert len(from_directory) == days * len(log)
    for column in ("time", "click", "price", "pctr"):
        assert np.array_equal(getattr(from_directory, column), getattr(from_file, column))


def test_load_campaign_meets_time_limit(time_limit, theta_file):
    rows = import_campaign(theta_file, name="a").train.auctions
    seconds = min(timeit.repeat(lambda: load_campaign("a"), number=1, repeat=20))
    time_limit("opening 3M stored rows", seconds, at_most=0.01)
    assert len(load_campaign("a").test) == rows // 2


def make_raw_lines(row_count):
    """Return unsorted iPinYou rows of realistic width with eight tags. One advertiser is the worst case for memory."""
    lines = []
    for a, b in np.random.default_rng(0).integers(2**62, size=(row_count, 2)).tolist():
        cells = dict.fromkeys(RAW, a % 300)
        cells |= dict.fromkeys(("bidid", "url", "creative", "keypage"), f"{a:016x}{b:016x}")
        cells |= {"timestamp": f"201306{6 + a % 7:02}{a % 24:02}{b % 60:02}{a % 59:02}{b % 1000:03}", "advertiser": 7}
        cells |= {"useragent": f"Mozilla/5.0 (Windows NT 6.1) AppleWebKit/537.1 (KHTML, like Gecko) Chrome/{b % 99}"}
        cells |= {"ipinyouid": f"{b:x}", "usertag": ",".join(str(10_000 + (b >> n) % 64) for n in range(8))}
        lines.append("\t".join(map(str, cells.values())) + "\n")
    return lines


def write_archive(directory, lines, days):
    """Write `days` hard links to one file of `lines`, so that 15M rows take little time and disk space."""
    directory.mkdir()
    for kind, rows in (("imp", lines), ("clk", lines[:: min(len(lines) // 10, 1000)])):
        (directory / kind).write_text("".join(rows))
        for day in range(days):
            (directory / f"{kind}.{20130000 + day}.txt").hardlink_to(directory / kind)
    return directory


def parse_with_pyarrow(directory):
    """Parse each file in `directory` on all cores, and return the impression count."""
    rows = 0
    for file in directory.glob("*.txt"):
        table = csv.read_csv(file, csv.ReadOptions(column_names=RAW), csv.ParseOptions(delimiter="\t"))
        if file.name.startswith("imp"):
            rows += len(table)
    return rows


@pytest.mark.slow
def test_raw_import_meets_time_and_memory_limits(compare_speed, memory_limit, tmp_path, full_size):
    lines = make_raw_lines(100_000 if full_size else 100)
    warmup_directory = write_archive(tmp_path / "warm", lines[:100], 1)
    few_days = write_archive(tmp_path / "few", lines, 15 if full_size else 1)
    many_days = write_archive(tmp_path / "many", lines, 150 if full_size else 10)

    def time_raw_import(directory):
        process = run_python(RAW_IMPORT, warmup_directory, directory)
        rows, seconds = json.loads(process.out)
        return TimedResult((rows, process.peak), seconds)

    (many, peak), (few, _), parsed = compare_speed(
        "raw import of 15M rows",
        lambda: time_raw_import(many_days),
        Baseline("a tenth of the rows", lambda: time_raw_import(few_days), at_most=18, goal=14),
        # We keep all rows, and pyarrow drops each day's. So the ratio depends on the cost of page faults.
        Baseline("pyarrow.csv parsing them", lambda: parse_with_pyarrow(many_days), at_most=5, goal=2),
        clock=time.perf_counter,
        rounds=1,
    )
    memory_limit("its peak memory", peak, at_most=4e9)
    if full_size:
        memory_limit("the peak memory of rtb ctr on them", run_rtb("ctr", "7", "--json").peak, at_most=4e9)
    assert many == parsed == 10 * few
