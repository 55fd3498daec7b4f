"""Splitting a single log at a date."""

from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

from rtbcore.data import import_campaigns, load_campaign, open_campaign, store_scores
from rtbcore.utils.errors import InputError


def build_hourly_frame(zone=None):
    time = pd.date_range("2024-03-05", periods=101, freq="h", tz=zone)
    return pd.DataFrame({"click": 1, "price": 10, "pctr": 0.01, "time": time})


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        ("2024-03-07", 48),
        ("20240307", 48),
        ("7 March 2024", 48),
        (date(2024, 3, 7), 48),
        ("2024-03-07 05:30", 54),
        (datetime(2024, 3, 7, 5), 53),
        (np.datetime64("2024-03-07T05:00"), 53),
    ],
)
def test_split_at_date_starts_test_log_there(split, rows):
    assert len(load_campaign(log=build_hourly_frame(), split=split).train) == rows


@pytest.mark.parametrize(
    ("log_zone", "split", "timezone", "rows"),
    [
        ("Asia/Shanghai", "2024-03-07", None, 56),
        ("Asia/Shanghai", "2024-03-07", "Asia/Shanghai", 48),
        ("Asia/Shanghai", "2024-03-07T00:00+08:00", "-05:00", 48),
        (None, "2024-03-07", "Asia/Shanghai", 48),
        (None, "2024-03-07T00:00Z", "Asia/Shanghai", 56),
    ],
)
def test_split_with_naive_time_uses_timezone(log_zone, split, timezone, rows):
    assert len(load_campaign(log=build_hourly_frame(log_zone), split=split, timezone=timezone).train) == rows


def test_replay_command_splits_in_protocol_timezone(rtb):
    import_campaigns(build_hourly_frame("Asia/Shanghai"), name="zoned")
    days = "--protocol", "daily", "--timezone", "+08:00"
    result = rtb("replay", "--campaign", "zoned", "--split", "2024-03-07", *days, "--agent", "lin", "--json").json
    assert result["auctions"] == 101 - 48


@pytest.mark.parametrize(
    ("frame", "split", "cause"),
    [
        (build_hourly_frame(), "2024-03-05", "runs from 2024-03-05 00:00:00 to 2024-03-09 04:00:00"),
        (build_hourly_frame(), "2025-01-01", "leaves one split empty"),
        (build_hourly_frame(), "07/03/2024", "a date such as"),
        (build_hourly_frame(), "2024-03-07T00:00+08:00", "times have no zone"),
        (build_hourly_frame().drop(columns="time"), "2024-03-07", "has no times"),
    ],
)
def test_split_at_ambiguous_or_out_of_range_date_raises(frame, split, cause):
    with pytest.raises(InputError, match=cause):
        load_campaign(log=frame, split=split)


@pytest.mark.parametrize("fitted_split", ["2024-03-07 02:00", 0.5])
def test_split_before_recorded_split_raises(fitted_split):
    import_campaigns(build_hourly_frame(), name="scored")
    campaign = open_campaign("scored", fitted_split)
    store_scores("scored", campaign, split=fitted_split, pctr=(np.zeros(50), np.zeros(51)))
    for split in (None, 0.5, "2024-03-07 02:00"):
        assert len(load_campaign("scored", split=split).train) == 50
    for split in (0.49, "2024-03-07 01:00"):
        with pytest.raises(InputError, match="seen those rows, up to 2024-03-07 01:00:00"):
            load_campaign("scored", split=split)
