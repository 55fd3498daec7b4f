"""A simulated exchange that bills wins and delivers their notices."""

import heapq
import math
import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rtbcore.utils.time_zones import DAY, SECOND

START = 20_000 * DAY


class Bill(NamedTuple):
    impressions: int
    cost: int
    value: float


def add_times(log):
    """Return `log` with its auctions spread over the day before `START`."""
    return replace(log, time=START - DAY + np.arange(len(log)) * DAY // len(log))


def run_day(lives, log, delay=lambda rng, time: 0, offset=lambda rng, row: 0, **options):
    """Offer the auctions of `log`, spread over one day, to `lives` in turn, and return what they are billed.

    Args:
        delay: Returns a notice's delay in seconds, given the milliseconds since the start.
        offset: Returns the error of a row's timestamp in milliseconds.
        options: `fee_rate`; `repeat_rate`, the share of notices sent twice; `loss_rate`, the share of losses notified;
            `seed`; and `on_request`, which is called with the cost billed so far.
    """
    rng = random.Random(options.get("seed", 0))
    notices = []
    bill = Bill(0, 0, 0.0)

    def deliver_until(now):
        while notices and notices[0][0] <= now:
            _, row, recipient, won, cost = heapq.heappop(notices)
            lives[recipient].observe(won, cost, id=row)

    for row, (pctr, price) in enumerate(zip(log.pctr.tolist(), log.price.tolist(), strict=True)):
        time = row * DAY // len(log)
        deliver_until(time)
        options.get("on_request", int)(bill.cost)
        won = lives[row % len(lives)].bid(pctr, START + time + offset(rng, row), id=row) >= price
        cost = math.ceil(price * (1 + options.get("fee_rate", 0)))
        if won:
            bill = Bill(bill.impressions + 1, bill.cost + cost, bill.value + pctr)
        if won or rng.random() < options.get("loss_rate", 0):
            recipient = rng.randrange(len(lives))
            for _ in range(1 + (rng.random() < options.get("repeat_rate", 0))):
                heapq.heappush(notices, (time + SECOND * delay(rng, time), row, recipient, won, cost))
    deliver_until(math.inf)
    return bill
