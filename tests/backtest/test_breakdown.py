"""`Result.by` and `rtb replay --by`, against pandas' own grouping of the rows; and the dates of a daily result."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bidders import Lin, Logged
from rtbcore import Campaign, InputError, as_bid_log, make_protocol, replay
from rtbcore.data import load_campaign, save_campaign

ROW_COUNT = 2000
SPECIAL_LABELS = ["=1+1", "<b>x</b>", "a\x1b[2Jb", "Zürich"]


@pytest.fixture
def rows():
    """Return a log whose test split spans New York's change to daylight saving time."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-03-05", periods=ROW_COUNT, freq="5min", tz="UTC"),
            "click": (rng.random(ROW_COUNT) < 0.1).astype(int),
            "price": rng.integers(1, 400, ROW_COUNT) / 4,
            "pctr": rng.uniform(0.05, 0.15, ROW_COUNT).astype(np.float32),
            "site": rng.choice([*SPECIAL_LABELS, ""], ROW_COUNT),
            "city": [f"c{number}" for number in rng.integers(0, 50, ROW_COUNT)],
            "score": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.random(ROW_COUNT)),
            "likes": [["a", "b"]] * ROW_COUNT,
        }
    )


def replay_with_trace(rows, protocol="whole"):
    return replay(load_campaign(log=rows, features=True), Lin(b0=30), "1/4", protocol, trace=True)


def assert_grouped_by(frame, result, labels):
    groups = result.trace.to_frame().groupby(np.asarray(labels)[ROW_COUNT // 2 :])
    frame = frame.set_index("group").sort_index()
    assert frame["auctions"].to_dict() == groups.size().to_dict()
    assert frame["impressions"].to_dict() == groups["won"].sum().to_dict()
    assert frame["clicks"].to_dict() == groups["click"].sum().to_dict()
    assert frame["spend"].to_dict() == pytest.approx((groups["cost"].sum() / 1000).to_dict())
    assert frame["cpc"].to_dict() == pytest.approx((groups["cost"].sum() / 1000 / groups["value"].sum()).to_dict())
    assert_totals_match(frame, result)


def assert_totals_match(frame, result):
    for key in ("auctions", "impressions", "clicks", "spend", "value"):
        assert frame[key].sum() == pytest.approx(result[key])
    assert frame["share_of_spend"].sum() == pytest.approx(1)


def test_by_categorical_feature_sorts_labels_by_descending_spend(rows):
    result = replay_with_trace(rows)
    frame = result.by("Site")
    assert_grouped_by(frame, result, rows["site"].replace("", "(missing)"))
    assert frame["spend"].is_monotonic_decreasing


def test_by_with_top_aggregates_tail(rows):
    result = replay_with_trace(rows)
    frame = result.by("city", top=5)
    assert list(frame["group"]) == [*result.by("city")["group"][:5], "(others)"]
    assert_totals_match(frame, result)


@pytest.mark.parametrize(("by", "time_format"), [("day", "%Y-%m-%d"), ("hour", "%H:00")])
@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata"])
def test_by_day_or_hour_uses_time_zone(rows, by, time_format, zone):
    labels = rows["time"].dt.tz_convert(zone).dt.strftime(time_format)
    whole = replay_with_trace(rows)
    assert_grouped_by(whole.by(by, timezone=zone), whole, labels)
    daily = replay_with_trace(rows, make_protocol("daily", timezone=zone))
    assert_grouped_by(daily.by(by), daily, labels)


@pytest.mark.parametrize("protocol", ["whole", make_protocol("daily", timezone="+08:00")])
def test_by_hour_keeps_naive_times(rows, protocol):
    rows["time"] = rows["time"].dt.tz_localize(None)
    result = replay_with_trace(rows, protocol)
    assert_grouped_by(result.by("hour", timezone="+08:00"), result, rows["time"].dt.strftime("%H:00"))


def test_by_numeric_feature_bins_into_deciles(rows):
    result = replay_with_trace(rows)
    frame = result.by("score")
    scores = rows["score"][ROW_COUNT // 2 :].astype(np.float32)
    assert list(frame.iloc[-1][["group", "auctions"]]) == ["(missing)", scores.isna().sum()]
    ranges = frame[:-1]
    assert len(ranges) == 10 and np.ptp(ranges["auctions"]) <= 1
    for label, auctions in zip(ranges["group"], ranges["auctions"], strict=True):
        assert scores.between(*map(np.float32, label.split(" to "))).sum() == auctions
    assert_totals_match(frame, result)


def test_by_on_bid_log_computes_ecpc_from_labeled_wins(rows):
    full = load_campaign(log=rows.assign(channel="web"), features=True)
    campaign = Campaign("kept", as_bid_log(full.train, 3000), as_bid_log(full.test, 3000))
    for agent in (Logged(), Lin(b0=60)):
        result = replay(campaign, agent, "4", trace=True)
        assert list(result.by("channel")["ecpc"]) == [pytest.approx(result["ecpc"])]


def test_by_on_stored_campaign_uses_labels_or_requests_reimport(rows):
    campaign = load_campaign(log=rows, features=True)
    save_campaign("named", campaign.train, campaign.test)
    stored = replay(load_campaign("named"), Lin(b0=30), "1/4", trace=True)
    pd.testing.assert_frame_equal(stored.by("site"), replay_with_trace(rows).by("site"))

    save_campaign(
        "hashed", campaign.train, replace(campaign.test, facts=replace(campaign.test.facts, category_labels={}))
    )
    with pytest.raises(InputError, match="import the campaign again"):
        replay(load_campaign("hashed"), Lin(b0=30), trace=True).by("site")


def test_by_unsupported_key_or_missing_trace_raises(rows):
    for log_frame, by, message in [
        (rows, "likes", "holds tags"),
        (rows, "town", "no feature 'town'; choose from day, hour, city"),
        (rows.drop(columns="time"), "day", "no times"),
        (rows.assign(time=rows["time"].dt.floor("D")), "hour", "only dates"),
    ]:
        with pytest.raises(InputError, match=message):
            replay_with_trace(log_frame).by(by)
    with pytest.raises(InputError, match="trace=True"):
        replay(load_campaign(log=rows), Lin(b0=30)).by("day")


def test_to_frame_under_daily_has_dates_and_start_times(rows):
    frame = replay_with_trace(rows, make_protocol("daily", timezone="America/New_York")).to_frame()
    midnights = frame[frame["episode"] == 1]
    assert list(midnights["date"]) == ["2024-03-08", "2024-03-09", "2024-03-10", "2024-03-11"]
    assert list(midnights["start"].astype(str))[-2:] == ["2024-03-10 00:00:00-05:00", "2024-03-11 00:00:00-04:00"]
    assert str(frame["start"][49]) == "2024-03-08 12:15:00-05:00"


def test_replay_command_by_day_accepts_timezone_without_daily(rtb, rows, tmp_path):
    rows.to_parquet(tmp_path / "log.parquet")
    options = ["--agent", "lin", "--set", "b0=30", "--by", "day", "--timezone", "+08:00", "--json"]
    document = rtb("replay", "--log", tmp_path / "log.parquet", *options).json
    days = rows["time"][ROW_COUNT // 2 :].dt.tz_convert("+08:00").dt.strftime("%Y-%m-%d")
    assert {row["group"]: row["auctions"] for row in document["breakdown"]} == days.value_counts().to_dict()


@pytest.mark.slow
def test_daily_report_escapes_labels_and_shows_dates(rtb, rows, tmp_path):
    rows.to_parquet(tmp_path / "log.parquet")
    options = ["--agent", "lin", "--protocol", "daily", "--by", "site", "--report", tmp_path / "report.html"]
    out = rtb("replay", "--log", tmp_path / "log.parquet", *options).out
    assert "a\\x1b[2Jb" in out and "\x1b" not in out
    assert "4 days, 2024-03-08 to 2024-03-11" in out

    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>" not in page
    assert "<td>2024-03-09</td>" in page
    links = re.findall(r'download="([\w.]+)" href="[^,]+,([^"]+)"', page)
    saved = {name: base64.b64decode(content) for name, content in links}
    assert "'=1+1" in list(pd.read_csv(io.BytesIO(saved["breakdown.csv"]))["group"])
    assert b"2024-03-09 00:15:00+00:00" in saved["episodes.csv"]
    assert b"12:00" in saved["episodes.svg"] and b"2024-03-09" in saved["days.svg"]


def test_by_hour_without_times_uses_hour_feature_in_numeric_order(rows):
    result = replay_with_trace(rows.assign(hour=rows["time"].dt.hour).drop(columns="time"))
    assert list(result.by("hour", top=5)["group"]) == [str(hour) for hour in range(24)]
