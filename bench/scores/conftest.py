"""The long runs behind the scores in docs/results.md. They measure how well agents bid, and not how fast.

`pytest --scores` runs them at full size, prints their figures, and fails if a score misses its target. Plain `pytest`
runs each at a small size. They need the real iPinYou samples, and are skipped without them.
"""

import pytest

SUMMARY_LINES = []


@pytest.fixture(scope="session")
def full(request):
    """Whether to run at full size, where the targets count."""
    return request.config.getoption("scores")


@pytest.fixture
def report():
    """Return a function that adds a line to the terminal summary."""
    return SUMMARY_LINES.append


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("scores"):
        terminalreporter.section("scores")
        for line in SUMMARY_LINES:
            terminalreporter.line(line)
