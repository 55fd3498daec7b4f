"""Outlier timestamps."""

import functools
import time

import numpy as np
import pytest

from bidders import Planner
from rtbcore import Live, make_protocol
from rtbcore.live import clock as clock_module
from rtbcore.live.clock import FORWARD_VOTES, Clock
from rtbcore.utils.time_zones import DAY, HOUR, SECOND
from tests import reference
from tests.live.exchange import START, add_times, run_day
from tests.live.test_notices import MIDNIGHT, NOON, make_live

TEST = reference.make_random_campaign(rows=6000).test
TRAIN = add_times(reference.make_random_campaign(rows=6000).train)
BUDGET = TEST.cost // 10
OFFSETS = {
    "two in a row": lambda rng, row: 2 * DAY * (row in (1000, 1001)),
    "hours ahead": lambda rng, row: 3 * HOUR * (1000 <= row < 1005),
    "years ahead": lambda rng, row: 9000 * DAY * (1000 <= row < 1005),
    "long run ahead": lambda rng, row: 2 * DAY * (2000 <= row < 2120),
    "long run behind": lambda rng, row: -2 * DAY * (2000 <= row < 2500),
    "first ahead": lambda rng, row: 900 * DAY * (row < 3),
    "first behind": lambda rng, row: -900 * DAY * (row < 3),
    "first hours behind": lambda rng, row: -3 * HOUR * (row < 3),
    "random run": lambda rng, row: rng.randrange(-9 * DAY, 9 * DAY) * (3000 <= row < 3030),
    "weeks apart": lambda rng, row: 25 * DAY * (row - 2999) * (3000 <= row < 3004),
    "scattered": lambda rng, row: rng.choice([-3 * DAY, 5 * HOUR, 400 * DAY]) * (rng.random() < 0.01),
}
FLIGHTS = {
    "end": {"end": START + DAY},
    "auctions": {"end": START + DAY, "auctions": len(TEST)},
    "daily": {"protocol": "daily"},
}


@functools.cache
def run_day_without_outliers(flight):
    return run_day([Live(Planner(), TRAIN, BUDGET, **FLIGHTS[flight])], TEST)


@pytest.mark.parametrize("offset", OFFSETS.values(), ids=OFFSETS)
@pytest.mark.parametrize("flight", FLIGHTS)
def test_outlier_timestamps_cost_little_value(offset, flight):
    expected = run_day_without_outliers(flight)
    bill = run_day([Live(Planner(), TRAIN, BUDGET, **FLIGHTS[flight])], TEST, offset=offset)
    max_cost = 1.002 * BUDGET
    if offset is OFFSETS["first hours behind"] and flight == "daily":
        max_cost = BUDGET + TEST.price[:3].sum()  # These rows fall in the day before, with its own budget.
    assert bill.cost <= max_cost and bill.value >= 0.97 * expected.value


@pytest.mark.parametrize("options", FLIGHTS.values(), ids=FLIGHTS)
@pytest.mark.parametrize("offset", [-2 * DAY, 3 * HOUR, 2 * DAY])
def test_array_of_outlier_timestamps_costs_little_value(options, offset):
    values = []
    for error in (0, offset):
        live = Live(Planner(), TRAIN, BUDGET, **options)
        for start in range(0, len(TEST), 10):
            rows = np.arange(start, start + 10)
            times = START + rows * DAY // len(TEST) + error * (2000 <= start < 2050)
            live.observe(live.bid(TEST.pctr[rows], times) >= TEST.price[rows], TEST.price[rows])
        assert live.totals.cost + live.totals.budget_left == BUDGET
        values.append(live.totals.value)
    assert values[1] >= 0.97 * values[0]


def test_sparse_arrays_with_earlier_timestamps_cost_little_value():
    values = []
    for error in (0, -2 * DAY):
        live = Live(Planner(), TRAIN, BUDGET, end=START + DAY)
        for start in range(0, len(TEST), 50):
            rows = np.arange(start, start + 50)
            times = START + rows * DAY // len(TEST) + error * (start in (2000, 4000))
            live.observe(live.bid(TEST.pctr[rows], times) >= TEST.price[rows], TEST.price[rows])
        values.append(live.totals.value)
    assert values[1] >= 0.97 * values[0]


def test_outlier_timestamp_keeps_the_estimate_of_unreported_spend():
    live = Live(Planner(), TRAIN, BUDGET, protocol="daily")
    bill = run_day([live], TEST, lambda rng, time: 3 * 3600, lambda rng, row: 2 * DAY * (row == 5500))
    assert bill.cost == pytest.approx(BUDGET, rel=0.02)


def test_outlier_at_the_end_of_a_long_span_keeps_the_spend_of_the_true_day():
    live = make_live(span=(MIDNIGHT, MIDNIGHT + 100 * DAY))
    for offset in (0, 0, 400 * DAY, 1):
        live.observe(live.bid(0.1, NOON + offset) > 0, 20 * (offset == 0))
    assert live.totals.budget_left == 960


@pytest.mark.parametrize("offset", [-DAY, DAY])
def test_bids_outside_the_span_time_out_and_expire(offset):
    live = make_live(span=(MIDNIGHT, MIDNIGHT + DAY - 1))
    assert {live.bid(0.1, NOON + offset + index * 61 * SECOND, id=index) for index in range(50)} == {100}
    assert live.held == 100 and len(live._session.bids.by_id) < 10


@pytest.mark.parametrize(("is_real_time", "expected"), [(True, [0, 0]), (False, [FORWARD_VOTES - 1, 0])])
def test_pauses_after_an_outlier_are_followed(is_real_time, expected, monkeypatch):
    live = make_live()
    no_bid_counts = []
    for now in (NOON, NOON + DAY, NOON + 2 * DAY):
        if is_real_time:
            monkeypatch.setattr(clock_module, "time_ns", lambda now=now: now * 10**6)
        times = [now - 2 * DAY * (now == NOON and index == 150) for index in range(200)]
        no_bid_counts.append(np.isnan([live.bid(0.1, one, id=f"{now} {i}") for i, one in enumerate(times)]).sum())
    assert no_bid_counts[1:] == expected


def test_bid_with_outlier_timestamp_keeps_reserved_budget():
    live = make_live(150)
    times = [NOON, NOON, NOON + 2 * HOUR, NOON + 2 * HOUR, NOON + 1]
    assert [live.bid(0.1, time, id=index) for index, time in enumerate(times)] == [100, 50, 0, 0, 0]


@pytest.mark.parametrize(("carry_over", "next_day_budget"), [(False, 1000), (True, 1920)])
def test_win_at_outlier_timestamp_is_charged_to_the_true_day(carry_over, next_day_budget):
    live = make_live(protocol=make_protocol("daily", carry_over=carry_over))
    for index, offset in enumerate([0, 0, 3 * DAY, 1]):
        live.observe(live.bid(0.1, NOON + offset, id=index) > 0, 20, id=index)
    live.observe(True, 20, id=0)
    assert live.totals[2::2] == (80, 920)
    for index in range(4, 10):
        live.bid(0.1, NOON + DAY, id=index)
    assert live.get_status()["budget"] == next_day_budget


def test_day_that_is_left_by_mistake_keeps_its_spend():
    live = make_live()
    live.observe(live.bid(0.1, NOON) < 0)
    live.observe(live.bid(0.1, NOON + DAY) > 0, 70)
    for offset in (0, DAY, DAY, DAY):
        live.observe(live.bid(0.1, NOON + offset) < 0)
    assert live.totals.budget_left == 930


def test_bids_expire_in_sparse_traffic():
    live = make_live(150)
    assert [live.bid(0.1, NOON + hour * HOUR, id=hour) for hour in range(4)] == [100, 50, 100, 100]


def test_clock_in_real_time_needs_votes_to_pass_the_wall_clock():
    clock = Clock()
    now = round(time.time() * SECOND)
    for timestamp in [now] * 200 + [now + DAY] * (FORWARD_VOTES - 1):
        clock.advance(timestamp)
    assert clock.now == now
    clock.advance(now + DAY)
    assert clock.now == now + DAY
