import pandas as pd
import pytest

from rtbcore.data import Reading, read_log
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import HOUR

NOON = 1_706_702_400_000  # 2024-01-31 12:00 UTC


@pytest.fixture
def read_times(tmp_path):
    """Return a function that parses `cells` as the time column of a log, in milliseconds since the epoch."""

    def read(*cells):
        path = tmp_path / "log.tsv"
        path.write_text("click\tprice\tpctr\ttime\n" + "".join(f"0\t1\t0.5\t{cell}\n" for cell in cells))
        return read_log(path).time

    return read


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31 12:00", "2024-01-31T12:00:00Z", "2024-01-31T13:00:00+01:00", "2024-01-31 12:00:00 UTC"),
        *("2024/01/31 12:00", "31/01/2024 12:00", "1/31/24 12:00 PM", "31.01.2024 12:00:00", "Jan 31, 2024 12:00"),
        *("20240131120000", "20240131120000000", "2024013112", NOON // 1000, NOON / 1000, NOON, NOON * 10**6),
    ],
)
def test_timestamp_in_any_format_parses_to_same_time(read_times, cell):
    assert read_times(cell).tolist() == [NOON]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024"], "day or the month first"),
        (["13/02/2024", "02/13/2024"], "others? times have the month first"),
        (["45322.5"], "spreadsheet's serial number"),
        (["12:00:01"], "no full date"),
        (["20240231120000"], "is no date"),
        (["2024-01-31", ""], "(line 3|row 2): the time is missing"),
        ([NOON, NOON // 1000], "not in the unit"),
    ],
)
def test_ambiguous_or_invalid_timestamp_raises(read_times, cells, message):
    with pytest.raises(InputError, match=message):
        read_times(*cells)


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31 20:00:00 GMT+8", "2024-01-31 20:00 UTC+08:00", "31/01/2024 07:00 GMT-5", "2024/01/31 17:45+0545"),
        *("2024-01-31 20:00:00 +0800 CST", "Wed Jan 31 2024 20:00:00 GMT+0800 (China Standard Time)"),
        *("Wed Jan 31 04:00:00 PST 2024", "1/31/2024 7:00 AM EST", "Wed, 31 Jan 2024 12:00:00 GMT"),
        *("2024-01-31 13:00:00.000 Europe/Berlin", "2024-01-31T13:00+01:00[Europe/Berlin]", "20240131T200000+0800"),
        "Jan 31, 2024 8 PM GMT+8",
    ],
)
def test_timestamp_with_zone_converts_to_utc(read_times, cell):
    assert read_times(cell).tolist() == [NOON]


def read_columns(time_unit=None, **columns):
    frame = pd.DataFrame(columns).assign(click=0, price=1, pctr=0.5)
    return read_log(frame, Reading(time_unit=time_unit, features=True))


@pytest.mark.parametrize(
    ("cell", "is_utc"),
    [
        *((cell, False) for cell in ("2024-01-31 12:00", "31/01/2024 12:00 PM", "20240131120000", "2401311200")),
        *((cell, True) for cell in ("2024-01-31T12:00Z", "31/01/2024 12:00 UTC", NOON)),
    ],
)
def test_times_are_utc_only_with_zone_or_epoch(cell, is_utc):
    log = read_columns(time=[cell])
    assert (log.time.tolist(), log.facts.times_are_utc) == ([NOON], is_utc)


@pytest.mark.parametrize(
    "time_format", ["%y-%m-%d", "%y/%m/%d", "%y.%m.%d", "%y-%b-%d", "%d-%m-%y", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y"]
)
@pytest.mark.parametrize(("first", "days"), [("2024-03-11", 4), ("2023-12-31", 2)])
def test_two_digit_year_is_detected_at_either_end(read_times, time_format, first, days):
    times = pd.date_range(f"{first} 12:00", periods=days, unit="ms")
    assert read_times(*times.strftime(f"{time_format} %H:%M")).tolist() == times.asi8.tolist()


@pytest.mark.parametrize("hours", [[0, 13], ["00", "13"], [0.0, 13.0], ["0:00", "13:00"]])
@pytest.mark.parametrize("name", ["date", "time"])
def test_hour_column_completes_date_and_remains_feature(name, hours):
    log = read_columns(**{name: ["2024-01-31"] * 2, "Hour": hours})
    assert log.time.tolist() == [NOON - 12 * HOUR, NOON + HOUR]
    assert "hour" in log.features


def test_hour_column_does_not_shift_full_timestamps():
    assert read_columns(time=["2024-01-31 12:00"], hour=[12]).time.tolist() == [NOON]


@pytest.mark.parametrize(("unit", "per_second"), [("s", 1), ("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_time_unit_parses_offsets_from_any_origin(unit, per_second):
    from_start = read_columns(unit, time=[0, 608 * per_second])
    assert (from_start.time.tolist(), from_start.facts.times_are_utc) == ([0, 608_000], False)
    from_1970 = read_columns(unit, time=[NOON // 1000 * per_second])
    assert (from_1970.time.tolist(), from_1970.facts.times_are_utc) == ([NOON], True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": ["2024-01-31 12:00 CST"]}, "ambiguous zone CST"),
        ({"time": ["2024-01-31 12:00+08:00", "2024-01-31 13:00"]}, "(line 3|row 2): .*has no zone"),
        ({"time": ["GMT+8 2024-01-31 20:00"]}, "unusual place"),
        ({"time": ["24-03-05 12:00"]}, "year or the day first"),
        ({"date": ["2024-01-31"] * 2, "hour": [23, 24]}, "(line 3|row 2): .*no hour from 0 to 23"),
        ({"time": [608]}, "time_unit="),
        ({"time": ["2024-01-31"], "time_unit": "s"}, "no plain number"),
        ({"time": [NOON * 1000], "time_unit": "s"}, "thousands of years"),
        ({"step": [1], "time_unit": "s"}, "needs a column of times"),
        ({"time": [1], "time_unit": "days"}, "one of s, ms, us, ns"),
    ],
)
def test_ambiguous_zone_year_hour_or_unit_raises(options, message):
    with pytest.raises(InputError, match=message):
        read_columns(**options)
