"""The runs behind the stored live states. Each is saved after `SAVED_AT` requests, with bids outstanding."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bidders import Pid, Planner
from learners import from_policy
from rtbcore import Live, Log, as_bid_log, make_protocol

STORED = Path(__file__).parents[1] / "stored"
MIDNIGHT = 1_714_953_600_000
DAY = 86_400_000
ROW_COUNT = 1200
SAVED_AT = 605
NAMES = ("planner", "pid", "policy", "target")


def make_log(day):
    """Return a day of auctions. It uses no random generator, whose stream could change."""
    rows = np.arange(ROW_COUNT) + day * ROW_COUNT
    log = Log.of((rows * 37 % 101 + 1) / 5000, rows * 53 % 97 + 1, rows % 40 == 0)
    return replace(
        log, time=MIDNIGHT + rows * (DAY // ROW_COUNT), features={"segment": (rows % 3 + 1).astype(np.uint32)}
    )


def make_model(name):
    """Return the agent and the training log."""
    if name == "planner":
        return Planner(cold_start="segment"), as_bid_log(make_log(0), 40)
    agents = {"pid": Pid(kp=0.1, ki=0.2), "policy": from_policy(STORED / "policy-v2-default.safetensors")}
    return agents.get(name, Planner()), make_log(0)


def make_live(name):
    protocol = {
        "planner": make_protocol("daily", auction="first", delay=1, timezone="+02:00", carry_over=True),
        "pid": make_protocol(max_cpc=1.5, max_bid=80),
        "policy": make_protocol(),
        "target": make_protocol("auctionnet", max_cpc=1.5),
    }[name]
    return Live(*make_model(name), 8000, ROW_COUNT, protocol, seed=3, timeout=600)


def run_requests(live, rows, last_offer=None):
    """Bid on `rows`, and return the offers. The last one stays outstanding."""
    log = make_log(1)
    offers = []
    for row in rows:
        if last_offer is not None:
            price = int(log.price[row - 1])
            live.observe(last_offer >= price, price, bool(log.click[row - 1]), id=row - 1)
        last_offer = live.bid(log.pctr[row], log.time[row], id=row, segment=log.features["segment"][row])
        offers.append(last_offer)
    return offers
