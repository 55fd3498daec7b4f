"""Back-tests: replay, sweep, their results and metrics."""
