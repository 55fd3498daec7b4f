"""Whole commands as a user runs them, on a long log and on two cores."""

import json
import shutil
import time

import numpy as np
import pytest

from bench.processes import run_rtb
from bench.timing import Baseline
from rtbcore import Log
from rtbcore.data import load_campaign, save_campaign
from rtbcore.utils.cores import count_cpu_cores

pytestmark = pytest.mark.long

BASELINE_COMMAND = "replay --agent lin"
# Each command, and the guarantee and the goal for the ratio of its time to that of the baseline command.
COMMANDS = {
    "planner": ("replay --agent planner", 1.7, 1.5),
    "planner, first price, cap, delay": ("replay --agent planner --auction first --max-cpc 50 --delay 3", 3.3, 3),
    "rlb": ("replay --agent rlb", 7, 5),
    "sac, training included": ("replay --agent sac", 7, 6),
    "a sweep of 400 pairs": ("sweep --budget 1/64,1/8", 3.3, 3),
}
LONG_LOG_ROWS = 150_000_000
STUDY_UPDATES = 4000  # per training. In a much shorter study, worker start-up outweighs the second core


def run_command(command, campaign, home):
    return run_rtb(*command.split(), "--campaign", campaign, "--json", RTB_HOME=home)


@pytest.fixture(scope="module")
def store(tmp_path_factory, full_size):
    """Create a data store with the campaigns "long" and "short". A run on "short" compiles a command's code."""
    if not full_size:
        pytest.skip("only with --benchmark-only")
    home = tmp_path_factory.mktemp("home")
    log = load_campaign("3358", source="simulated").train
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RTB_HOME", str(home))
        for name, rows in (("short", 20_000), ("long", LONG_LOG_ROWS)):
            save_campaign(name, Log(*(np.resize(column, rows) for column in (log.pctr, log.price, log.click))))
    run_command(BASELINE_COMMAND, "short", home)
    yield home
    shutil.rmtree(home)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_on_long_log_stays_within_time_and_memory_limits(compare_speed, memory_limit, store, name):
    command, at_most, goal = COMMANDS[name]
    run_command(command, "short", store)
    ours, _ = compare_speed(
        f"150M rows: {name}",
        lambda: run_command(command, "long", store),
        Baseline(BASELINE_COMMAND, lambda: run_command(BASELINE_COMMAND, "long", store), at_most=at_most, goal=goal),
        rounds=1,
        clock=time.perf_counter,
    )
    memory_limit("its peak memory", ours.peak, at_most=2e9)  # of which the mapped log is 1.05 GB


def test_study_on_two_cores_is_faster_than_on_one(compare_speed, full_size):
    """Time a study including the start-up of its processes."""
    if not full_size or count_cpu_cores() < 2:
        pytest.skip("only with --benchmark-only, and on two cores or more")

    def run_study(jobs, seeds=4, updates=STUDY_UPDATES):
        command = (
            f"compare --campaign 2997 --agent sac,dqn --seeds {seeds} --set updates={updates} --jobs {jobs} --json"
        )
        return json.loads(run_rtb(*command.split()).out)

    run_study(jobs=1, seeds=1, updates=10)  # compiles
    parallel, serial = compare_speed(
        "a study of 8 trainings on two cores",
        lambda: run_study(jobs=2),
        Baseline("on one", lambda: run_study(jobs=1), goal=1.7),
        rounds=1,
        clock=time.perf_counter,
    )
    assert parallel["runs"] == serial["runs"]
