"""The speed and the memory of `Live` with bids by id, and the speed of `Pacer`."""

from time import process_time

import pytest

from bench.processes import run_python
from bench.timing import Baseline, TimedResult
from bidders import Planner
from rtbcore import Live, Pacer
from rtbcore.data import load_campaign

START_MS = 1_700_000_000_000


def test_live_bid_with_id_stays_within_time_ratio(compare_speed, full_size):
    campaign = load_campaign("2997")
    test = campaign.test[: 100_000 if full_size else 2000]
    # 100 requests per second, so that pending bids expire as fast as they arrive.
    times = range(START_MS, START_MS + 10 * len(test), 10)
    requests = list(zip(test.pctr.tolist(), test.price.tolist(), times, map(str, times), strict=True))

    def bid_without_ids(live):
        for pctr, price, time, _ in requests:
            live.observe(live.bid(pctr, time) >= price, price)

    def bid_with_ids(live):
        for pctr, price, time, name in requests:
            live.observe(live.bid(pctr, time, id=name) >= price, price, id=name)

    def time_per_request(host):
        live = Live(Planner(), campaign.train, test.cost // 8, len(test))
        start = process_time()
        host(live)
        return TimedResult(live.totals, (process_time() - start) / len(requests))

    ours, baseline = compare_speed(
        "Live.bid and observe by id",
        lambda: time_per_request(bid_with_ids),
        Baseline("without ids", lambda: time_per_request(bid_without_ids), at_most=3),
        rounds=2,
    )
    assert ours == baseline


@pytest.mark.long
def test_pacer_update_time_is_independent_of_traffic(compare_speed, full_size):
    train = load_campaign("2997").train
    minute_count = 1440 if full_size else 100
    sample = train.pctr[:1000]

    def time_per_update(requests_per_minute):
        budget = 8 * requests_per_minute * minute_count
        pacer = Pacer(Planner(), train, budget, end=START_MS + 60_000 * minute_count)
        start = process_time()
        for minute in range(minute_count):
            count = minute * requests_per_minute
            totals = {"request_count": count, "impression_count": count // 4, "cost": 8 * count, "value": count / 1000}
            pacer.update(START_MS + 60_000 * minute, **totals, pctr_sample=sample)
        return TimedResult(pacer.get_status()["cost"] / budget, (process_time() - start) / minute_count)

    ours, baseline = compare_speed(
        "Pacer.update at 100 million requests a minute",
        lambda: time_per_update(10**8),
        Baseline("at 1,000 a minute", lambda: time_per_update(1000), at_most=1.8, goal=1.2),
        rounds=2,
    )
    assert ours == baseline


MEMORY_SCRIPT = """
import sys
import numpy as np
from bidders import Planner
from rtbcore import Live, Log

DAY, DAYS, MIDNIGHT = 86_400_000, 5, 1_699_920_000_000
daily_requests = int(sys.argv[1]) // DAYS
rng = np.random.default_rng(0)
pctrs, prices = rng.lognormal(-7, 1, 10_000).clip(max=1), rng.lognormal(4, 0.8, 10_000).astype(int)
live = Live(Planner(), Log.of(pctrs, prices, pctrs > 0.01), daily_requests * DAYS * 5, end=MIDNIGHT + DAYS * DAY)
pctrs, prices = pctrs.tolist(), prices.tolist()
for index in range(daily_requests * DAYS):
    name, price = f"request {index}", prices[index % 10_000]
    if live.bid(pctrs[index % 10_000], MIDNIGHT + index * DAY // daily_requests, id=name) >= price:
        live.observe(True, price, id=name)  # There are no loss notices.
    if (index + 1) % daily_requests == 0:
        print(open("/proc/self/status").read().split("VmRSS:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.long
def test_live_memory_is_bounded_after_first_day(memory_limit, full_size):
    run = run_python(MEMORY_SCRIPT, 5_000_000 if full_size else 50_000)
    _, second_day, *_, last_day = (1024 * int(kilobytes) for kilobytes in run.out.split())
    # Eviction starts on the second day. From then on, each resizing of the table of ids moves the total a little.
    max_bytes = 1.15 * second_day
    memory_limit("Live's memory after 5 days, 5M requests", last_day, at_most=max_bytes)
    assert last_day <= max_bytes
