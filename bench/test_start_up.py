"""End-to-end latency of the main job, and of first runs, which compile. The baseline is importing PyTorch."""

import os
import shutil
import time

import pandas as pd
import pytest

from bench.logged_bids import make_logged_bids
from bench.processes import ROOT, run_python, run_rtb
from bench.timing import Baseline
from rtbcore.data import load_campaign


@pytest.fixture(scope="module", autouse=True)
def require_full_size(full_size):
    if not full_size:
        pytest.skip("only with --benchmark-only")


def make_torch_baseline(at_most, goal):
    return Baseline("import torch", lambda: run_python("import torch"), at_most=at_most, goal=goal)


def get_child_cpu_time():
    times = os.times()
    return times.children_user + times.children_system


def replay(agent):
    return run_rtb("replay", "--campaign", "3358", "--agent", agent).out


def test_sac_replay_with_warm_cache_stays_within_time_ratio(compare_speed):
    first_output = replay("sac")  # compiles
    output, _ = compare_speed(
        "replay --agent sac",
        lambda: replay("sac"),
        make_torch_baseline(at_most=7, goal=5),
        rounds=1,
        clock=get_child_cpu_time,
    )
    assert output == first_output


# The first command of the README and of each guide that has one, with its guarantees for the first and a later run.
FIRST_COMMANDS = {
    "sac": ("replay --campaign 3358 --agent sac", 12, 7),
    "planner": ("replay --campaign 2997 --agent planner", 7, 1.5),
    "first price": ("replay --campaign 2997 --agent planner --auction first", 9, 1.5),
    "a first-price bid log": ("replay --log {tmp}/bids.parquet --agent planner --report {tmp}/r.html", 10, 4),
    "compare": ("compare --campaign all --agent lin,pid,planner --report {tmp}/r.html", 10, 6),
    "compete": ("compete --agent planner,pid,bslb --uncapped bslb --auctions 50000 --report {tmp}/r.html", 15, 10),
    "ads": ("ads --log {root}/examples/ad_report.csv --plot {tmp}/ads.png", 2, 2),
}


@pytest.fixture(scope="module")
def bid_log_directory(tmp_path_factory):
    """Return a directory with a first-price bid log."""
    directory = tmp_path_factory.mktemp("first_runs")
    log = load_campaign("2997", source="simulated").train
    bids = make_logged_bids(log, share=1 / 8)
    won = bids >= log.price
    columns = {"bid": bids, "won": won, "price": bids * won, "click": log.click * won, "pctr": log.pctr}
    pd.DataFrame(columns).assign(request_id=lambda frame: frame.index).to_parquet(directory / "bids.parquet")
    return directory


@pytest.mark.long
@pytest.mark.parametrize("is_first_run", [True, False], ids=["first", "later"])
@pytest.mark.parametrize("name", FIRST_COMMANDS)
def test_first_command_of_guide_stays_within_time_ratio(compare_speed, bid_log_directory, name, is_first_run):
    command, first_limit, later_limit = FIRST_COMMANDS[name]
    args = [word.format(root=ROOT, tmp=bid_log_directory) for word in command.split()]
    cache = bid_log_directory / name

    def run_command():
        if is_first_run:
            shutil.rmtree(cache, ignore_errors=True)
        return run_rtb(*args, NUMBA_CACHE_DIR=cache).out

    if not (is_first_run or cache.exists()):
        run_command()
    limit, goal = (first_limit, 6) if is_first_run else (later_limit, 3)
    claim = f"{name}, {'first' if is_first_run else 'later'} run"
    baseline = make_torch_baseline(limit, goal if goal < limit else None)
    output, _ = compare_speed(claim, run_command, baseline, rounds=1, clock=time.perf_counter)
    if is_first_run:
        assert output == run_rtb(*args, NUMBA_CACHE_DIR=cache).out
