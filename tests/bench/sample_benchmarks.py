"""Benchmarks with fixed times, which `test_timing.py` runs in a subprocess. They are not collected directly."""

import pytest

from bench import timing
from bench.timing import Baseline, TimedResult

timing.RETRY_DELAY = 0


def test_guarantee_met(compare_speed):
    compare_speed(
        "fast code", lambda: TimedResult(0, 0.002), Baseline("a loop", lambda: TimedResult(0, 0.01), speedup=3)
    )


def test_guarantee_failed(compare_speed):
    compare_speed("slow code", lambda: TimedResult(0, 2), Baseline("reading", lambda: TimedResult(0, 1), at_most=1.5))


def test_goal_not_reached(compare_speed):
    compare_speed("fair code", lambda: TimedResult(0, 2), Baseline("it", lambda: TimedResult(0, 1), at_most=3, goal=1))


@pytest.mark.long
def test_long_benchmark(compare_speed):
    raise AssertionError


def test_memory_limit_exceeded(memory_limit):
    memory_limit("large data", 5e9, at_most=4e9)


def test_without_benchmark_fixture():
    raise AssertionError
