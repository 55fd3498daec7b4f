"""Settings for both tests and benchmarks. Neither uses the compiled-code cache of the user."""

import os
import sys
from pathlib import Path

import pytest

from cli.process import reduce_gc_frequency

# Persistent between runs and shared by the workers of `pytest -n`, so that each function is compiled once.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).with_name(".numba_cache")))
# Without a bytecode cache, each of the many subprocesses would compile the whole source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# As the `rtb` command does. Idle BLAS threads spin, which slows the other workers of `pytest -n`.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
reduce_gc_frequency()

SCORES_DIRECTORY = Path(__file__).parent / "bench" / "scores"


def pytest_addoption(parser):
    parser.addoption("--scores", action="store_true", help="run only bench/scores, at full size, and print the scores")
    parser.addoption("--full", action="store_true", help="with --benchmark-only, also run the long benchmarks")
    parser.addoption("--update-page", type=Path, help="with --benchmark-only, replace the table in this Markdown file")


def pytest_collection_modifyitems(config, items):
    if config.getoption("scores"):
        config.hook.pytest_deselected(items=[item for item in items if SCORES_DIRECTORY not in item.path.parents])
        items[:] = [item for item in items if SCORES_DIRECTORY in item.path.parents]


def pytest_configure(config):
    config.addinivalue_line("markers", "long: a benchmark that --benchmark-only runs only with --full")
    if (config.option.full or config.option.update_page) and not config.option.benchmark_only:
        raise pytest.UsageError("--full and --update-page require --benchmark-only")
    # Without --benchmark-only the benchmarks run at a small size, where their times mean nothing.
    config.option.benchmark_disable = not config.option.benchmark_only
    if config.option.benchmark_only and not config.option.numprocesses:
        config.option.dist = "no"  # pytest-benchmark refuses to run with the --dist of addopts.


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).resolve().parents[1] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real iPinYou samples (../shared/data) are absent")
    return directory


@pytest.fixture(scope="session")
def suite(real_data):
    """Return the pacing suite: 36 pairs of a campaign and a budget fraction."""
    from rtbcore.data import load_campaign

    files = [*sorted(real_data.glob("samples/*.txt")), real_data / "rlb/2997/test.theta.txt"]
    return [
        (campaign, f"1/{2**k}") for campaign in (load_campaign(log=file) for file in files) for k in range(6, 0, -1)
    ]
