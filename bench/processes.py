"""Runs Python in a subprocess, like a user's command, and measures its time and peak memory."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
RTB_SCRIPT = "from cli.main import main; main()"
# Reads VmHWM, since getrusage's peak is inherited from the parent process.
PRINT_PEAK_SCRIPT = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
"""


class ProcessResult(NamedTuple):
    """A process's standard output, wall time in seconds, and peak resident memory in bytes."""

    out: str
    seconds: float
    peak: int


def run_python(code, *args, **environment):
    """Run `code` with the arguments `args` and the additional `environment` variables. It can import from `bench`."""
    if sys.platform != "linux":
        pytest.skip("reads the peak memory from /proc")
    command = [sys.executable, "-c", PRINT_PEAK_SCRIPT + code, *map(str, args)]
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in environment.items()}
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, env=variables)
    seconds = time.perf_counter() - start
    assert process.returncode == 0, process.stderr
    return ProcessResult(process.stdout, seconds, peak=1024 * int(process.stderr.split()[-1]))


def run_rtb(*args, **environment):
    return run_python(RTB_SCRIPT, *args, **environment)
