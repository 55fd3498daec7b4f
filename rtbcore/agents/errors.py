"""Conversion of an agent's exceptions to an `InputError` that names the agent, the phase and the source line."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from numba.core.errors import NumbaError

from rtbcore.agents.base import Agent
from rtbcore.utils.errors import InputError

RTBCORE_DIRECTORY = Path(__file__).parents[1]
# An agent calls these packages to backtest or train. They report its mistakes as `InputError`, so any other exception
# from them is a bug in rtb.
INTERNAL_DIRECTORIES = (RTBCORE_DIRECTORY / "engine", RTBCORE_DIRECTORY / "training")
AGENT_ERRORS = (Exception, SystemExit)  # `sys.exit()` ends the agent's run, not the calling program.
MAX_NUMBA_ERROR_LINES = 8  # The first lines give the cause; the rest are Numba internals.


def make_agent_error(agent: Agent, phase: str, error: BaseException) -> InputError:
    """Return the `InputError` that wraps `error`, which `agent` raised in `phase`, such as "in episode 3"."""
    return InputError(f"agent {agent.name} failed {phase}: {describe_error(error)}")


@contextlib.contextmanager
def wrap_agent_errors(agent: Agent, phase: str) -> Iterator[None]:
    """Re-raise an exception in the block as an `InputError` that names `agent` and `phase`, unless it is internal."""
    try:
        yield
    except AGENT_ERRORS as error:
        if _is_internal_error(error):
            raise
        raise make_agent_error(agent, phase, error) from error


def describe_error(error: BaseException) -> str:
    """Return a short description of `error`, with the innermost line of user code in its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, NumbaError):
        lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Failed in")]
        return "Numba cannot compile bid(pctr, auctions_left, budget_left, table):\n" + "\n".join(
            lines[:MAX_NUMBA_ERROR_LINES]
        )
    if isinstance(error, SystemExit):
        cause = f"the code called sys.exit({', '.join(map(repr, error.args))})"
    else:
        cause = f"{type(error).__name__}: {error}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        # Code that was pickled for a study loses its file name, but its module keeps `__file__`.
        file = frame.f_globals.get("__file__") or frame.f_code.co_filename
        if not _is_library_file(file):
            return f"{cause} ({Path(file).name}, line {line})"
    return cause


def _is_internal_error(error: BaseException) -> bool:
    if isinstance(error, InputError | SystemExit):
        return False
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    return any(file.is_relative_to(directory) for file in files for directory in INTERNAL_DIRECTORIES)


def _is_library_file(file: str) -> bool:
    return Path(file).is_relative_to(RTBCORE_DIRECTORY) or "site-packages" in file or "lib/python" in file
