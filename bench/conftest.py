"""Benchmark fixtures. Speed claims are ratios against a baseline that is timed in the same run.

`pytest --benchmark-only` runs them at full size, ends with a table, and fails if a guarantee is not met. Those marked
`long` also need `--full`. Plain `pytest` runs each once at a small size, to check that all candidates agree.

A guarantee lies between the usual ratio and that of code twice as slow. A ratio that depends on the processor or on a
free second core has a looser guarantee, or only a goal.

A benchmark states its claims through the fixtures `compare_speed`, `time_limit` and `memory_limit`. All its
data is simulated, as the table says.
"""

import time
from collections import defaultdict

import numpy as np
import pytest

from bench.table import format_memory, format_table, format_time, make_limit_row, make_ratio_row, update_page
from bench.timing import Comparison
from rtbcore import Log
from rtbcore.data import CAMPAIGNS, load_campaign

ROWS = pytest.StashKey[list]()  # the table rows of one test
TABLE = pytest.StashKey[dict]()  # the rows of the whole run, by topic
HEADLINE = pytest.StashKey[str]()  # the line above the table
FIRST_TOPIC_FILE = "test_kernel.py"  # runs first, so that it is the table's first topic


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Use an empty data store, in which a campaign's name resolves to its synthetic campaign."""
    monkeypatch.setenv("RTB_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def full_size(request):
    """Return whether to run at full size, where the guarantees apply."""
    return request.config.getoption("benchmark_only")


@pytest.fixture(scope="session")
def all_rows(full_size):
    """Return the concatenated training rows of the nine synthetic campaigns: 15.4 million at full size."""
    if full_size:
        logs = [load_campaign(name, source="simulated").train for name in CAMPAIGNS]
    else:
        logs = [load_campaign("2997", source="simulated").train[:30_000]]
    return Log(*(np.concatenate([getattr(log, name) for log in logs]) for name in ("pctr", "price", "click")))


@pytest.fixture
def table_rows(request, benchmark):
    """Collect this test's table rows. `--benchmark-only` runs only tests that depend on the `benchmark` fixture."""
    table_rows = request.node.stash[ROWS] = []
    yield table_rows
    benchmark.extra_info["claims"] = [row._asdict() for row in table_rows]  # for --benchmark-json
    benchmark.skipped = True  # Otherwise it warns about a test that has only limits.


@pytest.fixture
def compare_speed(table_rows, benchmark, full_size):
    """Return a function (claim, ours, *baselines, rounds, clock) that times the candidates and adds a row per baseline.

    That function returns each candidate's last result, ours first, and can be called once per test. A candidate may
    time itself by returning a `TimedResult`. The default `clock` is CPU time, which excludes waiting for a core.
    Candidates that use several threads or a subprocess need `time.perf_counter`.
    """

    def compare(claim, ours, *baselines, rounds=5, clock=time.process_time):
        comparison = Comparison(ours, baselines, clock)
        # At the small size, pytest-benchmark runs one round.
        benchmark.pedantic(comparison.ours.run, setup=comparison.run_baselines, rounds=rounds)
        if full_size:
            comparison.retry_if_failed(rounds)
        for baseline, timer in zip(baselines, comparison.baseline_timers, strict=True):
            table_rows.append(make_ratio_row(claim, comparison.ours.seconds, baseline, timer.seconds))
        benchmark.extra_info["seconds"] = comparison.ours.seconds
        return [timer.result for timer in (comparison.ours, *comparison.baseline_timers)]

    return compare


@pytest.fixture
def time_limit(table_rows):
    """Return a function (claim, seconds, at_most) that adds a row for a time without a baseline."""
    return lambda claim, seconds, at_most: table_rows.append(make_limit_row(claim, seconds, at_most, format_time))


@pytest.fixture
def memory_limit(table_rows):
    """Return a function (claim, size, at_most) that adds a row for a size in bytes."""
    return lambda claim, size, at_most: table_rows.append(make_limit_row(claim, size, at_most, format_memory))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test for a guarantee only after it ends, so that it still checks its results and other claims."""
    if not item.config.getoption("benchmark_only"):
        return (yield)
    topic = item.path.stem.removeprefix("test_").replace("_", " ")
    try:
        outcome = yield
    finally:  # A test that fails for another reason keeps its rows too.
        if table_rows := item.stash.get(ROWS, []):
            item.config.stash.setdefault(TABLE, defaultdict(list))[topic] += table_rows
    if failed := [row for row in table_rows if not row.met]:
        pytest.fail("\n".join(format_table({topic: failed})), pytrace=False)
    return outcome


def pytest_collection_modifyitems(config, items):
    if config.getoption("benchmark_only"):

        def is_selected(item):
            return "benchmark" in item.fixturenames and (config.option.full or not item.get_closest_marker("long"))

        # Deselected rather than skipped, since each skipped test would get a line in the summary.
        config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
        items[:] = filter(is_selected, items)
        items.sort(key=lambda item: item.path.name != FIRST_TOPIC_FILE)


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats():
    """Return no groups, which suppresses pytest-benchmark's own table."""
    return []


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    yield  # Print the table below pytest's own summary.
    if table := config.stash.get(TABLE, None):
        terminalreporter.section("speed and memory, on simulated data")
        if headline := config.stash.get(HEADLINE, None):
            terminalreporter.line(f"{headline}\n", bold=True)
        for line in format_table(table):
            terminalreporter.line(line, red="FAILED" in line)
        verdicts = [row.met for table_rows in table.values() for row in table_rows if row.guarantee]
        terminalreporter.line(f"\n{sum(verdicts)} of {len(verdicts)} guarantees met. Times are the best of their runs.")
        if config.option.update_page:
            update_page(config.option.update_page, table)
