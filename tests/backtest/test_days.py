"""Day boundaries under `daily`: time zones, outlier timestamps, empty days and partially covered days."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bidders import Bslb, Lin, Pid, Planner
from rtbcore import Campaign, InputError, Live, make_protocol, replay, sweep
from rtbcore.data import import_campaigns, load_campaign
from rtbcore.model.log import LogFacts
from rtbcore.protocols.days import prorate_budget
from rtbcore.utils.time_zones import DAY, HOUR, find_zone, to_utc
from tests import reference
from tests.live.test_embedding import run_host

ROWS_PER_DAY = 480
PRICE = 96
DAY_BUDGET = ROWS_PER_DAY * PRICE // 32


def make_eight_day_log(start="2024-03-05"):
    """Build a log from `start` with one auction every three minutes and naive timestamps."""
    rng = np.random.default_rng(0)
    time = pd.date_range(start, periods=8 * ROWS_PER_DAY, freq="3min")
    return pd.DataFrame({"click": 0, "price": PRICE, "pctr": rng.uniform(0.001, 0.1, len(time)), "time": time})


def replay_daily(frame, split=None, **options):
    campaign = load_campaign(log=frame, split=split)
    return replay(campaign, Lin(b0=50), protocol=make_protocol("daily", **options), trace=True)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Shanghai", "-03:30", "America/Los_Angeles"])
def test_daily_interprets_naive_times_in_given_zone(zone):
    frame = make_eight_day_log("2024-05-05")
    result = replay_daily(frame, timezone=zone)
    assert result["budget"] == 4 * DAY_BUDGET
    assert (result.episodes["auctions"] == 5).all()
    in_zone = result.trace.to_frame()["time"].dt.tz_convert(find_zone(zone))
    assert in_zone.dt.tz_localize(None).tolist() == frame["time"][4 * ROWS_PER_DAY :].tolist()


@pytest.mark.parametrize("start", ["2024-03-26", "2024-10-22"])
def test_daily_across_dst_change_keeps_local_days(start):
    result = replay_daily(make_eight_day_log(start), timezone="Europe/Berlin")
    assert result.episodes["auctions"].sum(axis=1).tolist() == [ROWS_PER_DAY] * 4
    assert result["budget"] == 4 * DAY_BUDGET


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Australia/Lord_Howe", "America/Santiago", "Pacific/Chatham"])
def test_to_utc_matches_datetime(zone):
    local = pd.date_range("2024-01-01", "2025-01-01", freq="47min", unit="ms")
    expected = [1000 * time.replace(tzinfo=find_zone(zone)).timestamp() for time in local.to_pydatetime()]
    assert to_utc(local.asi8, find_zone(zone)).tolist() == expected


def test_daily_with_mixed_naive_and_aware_splits_gives_same_value():
    frame = make_eight_day_log()
    zoned = frame.assign(time=frame["time"].dt.tz_localize("Asia/Shanghai"))
    protocol = make_protocol("daily", timezone="Asia/Shanghai")
    values = {
        replay(load_campaign(train=train[:2400], test=test[2400:]), Planner(), protocol=protocol)["value"]
        for train in (frame, zoned)
        for test in (frame, zoned)
    }
    assert len(values) == 1


def test_store_preserves_naive_times():
    import_campaigns(make_eight_day_log(), name="local")
    result = replay(load_campaign("local"), Lin(b0=50), protocol=make_protocol("daily", timezone="+08:00"))
    assert result.episodes["auctions"].sum(axis=1).tolist() == [ROWS_PER_DAY] * 4


def test_daily_treats_format_version_1_times_as_utc():
    campaign = load_campaign(log=make_eight_day_log())
    train, test = (replace(split, facts=LogFacts()) for split in (campaign.train, campaign.test))
    result = replay(Campaign("old", train, test), Lin(b0=50), protocol=make_protocol("daily", timezone="+08:00"))
    assert result.episodes["auctions"].sum(axis=1).tolist() == [320, 480, 480, 480, 160]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_date_only_times_are_rejected_by_daily_only(zone):
    frame = make_eight_day_log()
    frame["time"] = frame["time"].dt.normalize().dt.tz_localize(zone)
    assert replay(load_campaign(log=frame), Lin(b0=50))["auctions"] == 4 * ROWS_PER_DAY
    with pytest.raises(InputError, match="only dates"):
        replay_daily(frame)


@pytest.mark.parametrize(
    "outliers",
    [
        ["2023-03-06 05:00"],
        ["2025-03-06 05:00"],
        ["2024-03-04 05:00"],
        ["1970-01-01"] * 20,
        ["2014-01-01", "2024-02-01", "2024-03-20", "2099-12-31"],
    ],
)
def test_daily_outlier_timestamps_add_no_days(outliers):
    frame = make_eight_day_log()
    frame.loc[100 : 99 + len(outliers), "time"] = pd.to_datetime(outliers)
    result = replay_daily(frame, split="2024-03-09")
    assert result["budget"] == pytest.approx(4 * DAY_BUDGET, rel=0.002)
    assert len(result.episodes) == 4
    assert result["auctions"] == (frame["time"] >= "2024-03-09").sum()


def test_daily_recurring_night_gap_creates_no_outliers():
    frame = make_eight_day_log()
    office_hours = frame[frame["time"].dt.hour.between(9, 16)]
    assert len(replay_daily(office_hours, split="2024-03-08 16:50").episodes) == 5


def test_daily_budget_ignores_empty_training_days():
    frame = make_eight_day_log()
    result = replay_daily(frame[~frame["time"].dt.day.isin([6, 7])], split="2024-03-09")
    assert result["budget"] == 4 * DAY_BUDGET


@pytest.mark.parametrize(
    ("rows", "split", "days"),
    [
        (slice(None), 0.4375, [0.5, 1, 1, 1, 1]),
        (slice(360, -120), "2024-03-10 18:00", [0.25, 1, 0.75]),
        (slice(0, 360), "2024-03-05 12:00", [0.25]),
    ],
)
def test_daily_partial_day_gets_prorated_budget(rows, split, days):
    frame = make_eight_day_log()[rows]
    result = replay_daily(frame, split)
    assert result.flight_budget == DAY_BUDGET
    assert result.trace.budgets.tolist() == [fraction * DAY_BUDGET for fraction in days]
    assert result["budget"] == sum(days) * DAY_BUDGET
    greedy = sweep(load_campaign(log=frame, split=split), [1e-9], protocol="daily").iloc[0]
    assert greedy["budget"] == result["budget"]
    assert greedy["cost"] == sum(fraction * DAY_BUDGET // PRICE * PRICE for fraction in days)


def test_prorated_maximum_budget_is_exact():
    assert prorate_budget(2**62, 95, 96) == 2**62 * 95 // 96


@pytest.mark.parametrize("agent", [Planner(), Pid(kp=0.1, ki=0.2), Bslb()], ids=["planner", "pid", "bslb"])
def test_pacers_on_partial_days_spend_budget_near_optimally(agent):
    log = reference.make_random_log(np.random.default_rng(0), 60_000)
    log = replace(log, time=np.arange(len(log)) * (3 * DAY // len(log)))
    noon_to_noon = Campaign("parts", log[:30_000], log[30_000:50_000])
    result = replay(noon_to_noon, agent, "1/8", "daily")
    assert (result.episodes["cost"].sum(axis=1) > 0.97 * result.flight_budget / 2).all()
    assert result["share_of_optimum"] > 0.96


@pytest.mark.parametrize("agent", [Planner(), Pid(kp=0.1, ki=0.2), Bslb()], ids=["planner", "pid", "bslb"])
def test_pacers_in_low_traffic_hours_spend_budget(agent):
    log = reference.make_random_log(np.random.default_rng(0), 90_000)
    rng = np.random.default_rng(1)
    times = np.sort(rng.integers(3 * DAY, size=len(log)))
    log = replace(log, time=times).where((times % DAY >= 6 * HOUR) | (rng.random(len(log)) < 0.25))
    start, end = log.time.searchsorted([2 * DAY + 2 * HOUR, 2 * DAY + 6 * HOUR])
    result = replay(Campaign("night", log[:start], log[start:end]), agent, "1/16", "daily")
    assert result["share_of_budget"] > 0.95
    assert result["share_of_optimum"] > 0.93


def test_live_with_naive_and_outlier_times_matches_replay():
    campaign = reference.make_timed_campaign(rows=2500)
    times = campaign.test.time.copy()
    times[0] -= 400 * DAY
    times[-1] += 30 * DAY
    local = LogFacts(times_are_utc=False)
    campaign = Campaign("local", replace(campaign.train, facts=local), replace(campaign.test, time=times, facts=local))
    protocol = make_protocol("daily", timezone="Europe/Berlin", carry_over=True)
    result = replay(campaign, Planner(), "1/10", protocol)
    for size in (None, 300):
        live = Live(
            Planner(), campaign.train, result.flight_budget, protocol=protocol, span=protocol.span(campaign.test)
        )
        assert live.totals.budget_left == result.episodes["budget_left"][0, 0] < result.flight_budget
        totals = run_host(live, protocol.in_utc(campaign.test), protocol, size)
        assert (totals.impressions, totals.cost) == (result["impressions"], result["cost"])


def test_live_prorates_daily_budget_only_with_span():
    train = reference.make_timed_campaign().train
    noon = np.datetime64("2024-04-01T12:00")
    for span, budget in ((None, 9600), ((noon, noon + np.timedelta64(6 * HOUR - 1, "ms")), 2400)):
        live = Live(Lin(b0=50), train, 9600, protocol="daily", span=span)
        live.bid(0.01, noon)
        assert live.totals.budget_left == budget
    with pytest.raises(InputError, match="two times"):
        Live(Lin(b0=50), train, 9600, protocol="daily", span=(noon + 1, noon))
