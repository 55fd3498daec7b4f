"""The benchmark harness must tolerate a load spike, and still fail code that is too slow."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench import timing
from bench.processes import ROOT
from bench.timing import MAX_RETRIES, Baseline, Comparison, TimedResult


class StubCandidate:
    """A candidate that reports the given `seconds` in order, and then repeats the last."""

    def __init__(self, *seconds):
        self.seconds = itertools.chain(seconds, itertools.repeat(seconds[-1]))
        self.call_count = 0

    def __call__(self):
        self.call_count += 1
        return TimedResult(None, next(self.seconds))


def run_comparison(ours, baseline, monkeypatch):
    monkeypatch.setattr(timing, "RETRY_DELAY", 0)
    comparison = Comparison(ours, [baseline])
    comparison.run_baselines()
    comparison.ours.run()
    comparison.retry_if_failed(rounds=1)
    return comparison


def test_comparison_with_met_guarantee_and_missed_goal_runs_once(monkeypatch):
    ours = StubCandidate(1)
    assert run_comparison(ours, Baseline("other", StubCandidate(3), speedup=3, goal=9), monkeypatch).meets_guarantees()
    assert ours.call_count == 1


def test_comparison_with_load_spike_passes_on_retry(monkeypatch):
    assert run_comparison(
        StubCandidate(9, 1), Baseline("other", StubCandidate(3), speedup=3), monkeypatch
    ).meets_guarantees()


@pytest.mark.parametrize("target", [{"speedup": 3}, {"at_most": 0.3}])
def test_comparison_with_slow_code_misses_even_if_baseline_slows_in_retries(target, monkeypatch):
    ours = StubCandidate(1)
    assert not run_comparison(
        ours, Baseline("other", StubCandidate(2.9, 100), **target), monkeypatch
    ).meets_guarantees()
    assert ours.call_count == 1 + MAX_RETRIES


def test_comparison_past_retry_timeout_retries_once(monkeypatch):
    clock = itertools.count(step=timing.RETRY_TIMEOUT * 0.6)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(clock), sleep=lambda seconds: None))
    ours = StubCandidate(9)
    assert not run_comparison(ours, Baseline("other", StubCandidate(3), speedup=3), monkeypatch).meets_guarantees()
    assert ours.call_count == 2


@pytest.mark.slow
def test_benchmark_run_with_failed_guarantee_fails_and_prints_one_table(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark is disabled in an xdist worker.
    shutil.copy(Path(__file__).with_name("sample_benchmarks.py"), tmp_path / "test_some_topic.py")
    command = [sys.executable, "-X", "utf8", "-m", "pytest", "-p", "bench.conftest", "--benchmark-only", tmp_path]
    page = tmp_path / "page.md"
    page.write_text("Before\n\n| old |\n| --- |\n\nAfter\n")
    command += ["-p", "conftest", f"--update-page={page}"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")

    assert process.returncode == pytest.ExitCode.TESTS_FAILED
    _, table = process.stdout.split("on simulated data")
    *lines, last = (" ".join(line.split()) for line in table.splitlines()[1:])
    assert lines == [
        "claim ours baseline baseline time ratio guarantee goal",
        "SOME TOPIC",
        "fast code 2.00 ms a loop 10.0 ms 5.00× as fast ≥3×",
        "slow code 2.00 s reading 1.00 s 2.00× as long ≤1.5× FAILED",
        "fair code 2.00 s it 1.00 s 2.00× as long ≤3× ≤1× not reached",
        "large data 5.00 GB ≤4.00 GB FAILED",
        "",
        "2 of 4 guarantees met. Times are the best of their runs.",
    ]
    assert "2 failed, 2 passed, 2 deselected in" in last
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n\n| claim |")
    assert text.endswith("| ≤4.00 GB FAILED |\n\nAfter\n")
    assert "StdDev" not in process.stdout  # a column of pytest-benchmark's own table
