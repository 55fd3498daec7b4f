"""Process-wide settings of the `rtb` command: the garbage collector, the open-file limit and the standard streams."""

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Iterator

GC_THRESHOLD = 100_000  # allocations between collections, or a few megabytes; Python's default is 700
MAX_OPEN_FILES = 10_240  # the maximum on macOS
STDOUT_FD = 1
STDERR_FD = 2


def reduce_gc_frequency() -> None:
    """Collect garbage less often: scanning Numba's and PyTorch's long-lived objects takes a sixth of a short run."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the collections at exit, when the operating system frees all memory anyway


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files. Each memory-mapped column holds one, and shells allow as few as 256."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        new_limit = MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, MAX_OPEN_FILES)
        if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def configure_stream_encoding() -> None:
    """Use UTF-8 for output to pipes and files. On Windows their default code page cannot encode λ."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect standard output, of subprocesses too, to standard error, so that user code cannot corrupt results."""
    sys.stdout.flush()
    original_fd = os.dup(STDOUT_FD)
    os.dup2(STDERR_FD, STDOUT_FD)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original_fd, STDOUT_FD)
        os.close(original_fd)
