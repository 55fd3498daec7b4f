"""Times our code against baselines, reliably enough for a shared machine.

Contention only adds time, so the minimum is the best estimate of the true time. The candidates run interleaved, so that
contention slows them equally. After a failed guarantee all are timed again. A minimum
cannot fall below the true time, so code that is too slow still fails.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

MAX_RETRIES = 8  # after a failed guarantee
RETRY_TIMEOUT = 10  # in seconds; no retry starts after it, so a long comparison gets only one
RETRY_DELAY = 1  # in seconds, since one load spike can cover a whole comparison of milliseconds


class TimedResult(NamedTuple):
    """The return value of a candidate that times itself, to exclude its setup."""

    result: object
    seconds: float


class Baseline(NamedTuple):
    """A baseline that our code is timed against, and the limits on the ratio of their times.

    Attributes:
        name: The label in the table.
        run: Does the work and returns its result.
        speedup: The guaranteed minimum ratio of the baseline's time to ours.
        at_most: The guaranteed maximum ratio of our time to the baseline's, instead of `speedup`.
        goal: A ratio that is shown and fails nothing: a maximum if `at_most` is given, and otherwise a speedup.
    """

    name: str
    run: Callable[[], object]
    speedup: float | None = None
    at_most: float | None = None
    goal: float | None = None

    @property
    def guarantee(self):
        return self.speedup if self.at_most is None else self.at_most

    def meets_limit(self, limit, our_seconds, baseline_seconds):
        """Return whether the times meet `limit`, which is `guarantee` or `goal`. None is always met."""
        if limit is None:
            return True
        if self.at_most is None:
            return baseline_seconds >= limit * our_seconds
        return our_seconds <= limit * baseline_seconds


class Timer:
    """Times the callable `work` with `clock`, and holds its minimum time and its last result."""

    def __init__(self, work, clock):
        self.work = work
        self.clock = clock
        self.seconds = math.inf
        self.result = None

    def run(self):
        start = self.clock()
        result = self.work()
        seconds = self.clock() - start
        if isinstance(result, TimedResult):
            result, seconds = result
        self.result = result
        self.seconds = min(self.seconds, seconds)


class Comparison:
    """Our code against one or more baselines, each with its own `Timer`."""

    def __init__(self, ours, baselines, clock=time.process_time):
        self.baselines = baselines
        self.ours = Timer(ours, clock)
        self.baseline_timers = [Timer(baseline.run, clock) for baseline in baselines]

    def run_baselines(self):
        for timer in self.baseline_timers:
            timer.run()

    def meets_guarantees(self):
        pairs = zip(self.baselines, self.baseline_timers, strict=True)
        return all(
            baseline.meets_limit(baseline.guarantee, self.ours.seconds, timer.seconds) for baseline, timer in pairs
        )

    def retry_if_failed(self, rounds):
        deadline = time.perf_counter() + RETRY_TIMEOUT
        for _ in range(MAX_RETRIES):
            if self.meets_guarantees() or time.perf_counter() > deadline:
                return
            time.sleep(RETRY_DELAY)
            for _ in range(rounds):
                self.run_baselines()
                self.ours.run()
