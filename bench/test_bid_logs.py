"""The time and memory of replaying a bid log, whose censored prices must be imputed."""

import json
import shutil
import time

import numpy as np
import pytest

from bench.logged_bids import make_logged_bids
from bench.processes import run_rtb
from bench.timing import Baseline
from rtbcore import as_bid_log
from rtbcore.data import save_campaign

pytestmark = pytest.mark.long

LOGGED_SHARE = 1 / 16  # the second-price cost of the logged wins, as a fraction of the log's total cost


@pytest.fixture(scope="module")
def bids(all_rows, full_size):
    if not full_size:
        pytest.skip("only with --benchmark-only")
    return make_logged_bids(all_rows, LOGGED_SHARE)


@pytest.mark.parametrize("auction", ["second", "first"])
def test_replay_of_long_bid_log_meets_guarantees(compare_speed, memory_limit, all_rows, bids, auction, tmp_path):
    save_campaign("prices", all_rows)
    save_campaign("bids", as_bid_log(all_rows, bids, auction))

    def replay(name):
        return run_rtb("replay", "--campaign", name, "--agent", "planner", "--auction", auction, "--json")

    estimate, _ = compare_speed(
        f"replay of a {auction}-price bid log, 15M rows",
        lambda: replay("bids"),
        Baseline("with every price", lambda: replay("prices"), at_most=4.5, goal=3),
        rounds=3,  # the first compiles
        clock=time.perf_counter,
    )
    memory_limit("its peak memory", estimate.peak, at_most=3e9)
    shutil.rmtree(tmp_path / "home")
    low, high = json.loads(estimate.out)["value_range"]
    assert 0 < low < high


def test_replay_of_mixed_bid_log_is_near_first_price_time(compare_speed, all_rows, bids, tmp_path):
    first_price = np.random.default_rng(0).random(len(all_rows)) < 0.5  # the worst case for branch prediction
    save_campaign("first", as_bid_log(all_rows, bids, "first"))
    save_campaign("mixed", as_bid_log(all_rows, bids, np.where(first_price, "first", "second")))

    def replay(name):
        return run_rtb("replay", "--campaign", name, "--agent", "planner", "--json")

    estimate, _ = compare_speed(
        "replay of a mixed bid log, 15M rows",
        lambda: replay("mixed"),
        Baseline("of a first-price one", lambda: replay("first"), at_most=2, goal=1.5),
        rounds=3,  # the first compiles
        clock=time.perf_counter,
    )
    shutil.rmtree(tmp_path / "home")
    assert json.loads(estimate.out)["auction"] == "mixed"
