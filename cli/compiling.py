"""Detection of Numba's first compilation, and precompilation on a second core.

Run as a program, this module compiles what a command needs later into Numba's cache. The subprocess is only
an optimization: the command compiles whatever is still missing.
"""

from __future__ import annotations

import contextlib
import importlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from cli.process import reduce_gc_frequency

if TYPE_CHECKING:
    from rtbcore import Log, Protocol

WARM_UP_ROW_COUNT = 1000
# What the subprocess compiles, in order. It leaves out what the command needs first, such as the price model.
REPLAY_STAGES = ("forecast", "sweep")
TRAINING_STAGES = ("kernel", "training", "sweep", "forecast")
MARKET_STAGES = ("sweep",)


def call_on_first_compile(callback: Callable[[], object]) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that calls `callback` once, when Numba first compiles a cacheable function."""
    from numba.core import event

    class FirstCompileListener(event.Listener):
        was_called = False

        def on_start(self, start_event: Any) -> None:
            if not self.was_called and start_event.data["dispatcher"].stats.cache_path:
                self.was_called = True
                callback()

        def on_end(self, end_event: Any) -> None:
            pass

    return event.install_listener("numba:compile", FirstCompileListener())


@contextlib.contextmanager
def precompile_in_background(stages: Sequence[str], price_dtype: str, first_price: bool) -> Iterator[None]:
    """Start the precompiler at the block's first compilation, if a second core is available.

    Args:
        stages: What to compile, such as `REPLAY_STAGES`.
        price_dtype: The name of the prices' dtype, for which Numba specializes the code.
        first_price: Whether the kernel needs its first-price loop.
    """
    from rtbcore.utils.cores import count_cpu_cores

    with contextlib.ExitStack() as stack:

        def start_precompiler() -> None:
            # -P, or a user's own cli.py would be run.
            command = [sys.executable, "-P", "-m", __name__, price_dtype, "first" if first_price else "second", *stages]
            with contextlib.suppress(OSError):  # such as a limit on processes
                process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                stack.callback(process.wait)
                stack.callback(process.kill)  # safe, since Numba writes cache files atomically
            if "training" in stages:  # Otherwise both processes would next compile the kernel.
                importlib.import_module("torch")

        if count_cpu_cores() > 1:
            stack.enter_context(call_on_first_compile(start_precompiler))
        yield


def precompile_for_log(log: Log, protocol: Protocol, will_train: bool) -> contextlib.AbstractContextManager[None]:
    """Return `precompile_in_background` for runs on `log` under `protocol`, with a training if `will_train`."""
    first_price = protocol.resolve_auction_type(log).rules.first_price
    return precompile_in_background(TRAINING_STAGES if will_train else REPLAY_STAGES, log.price.dtype.name, first_price)


def _precompile(price_dtype: str, auction: str, *stages: str) -> None:
    """Run each of `stages` on a small log with prices of `price_dtype`, under the rules of `auction`."""
    import numpy as np

    from rtbcore import Formula, Log, Task, make_protocol
    from rtbcore.auction.kernel import run_kernel_on_log
    from rtbcore.hindsight.fixed_lambda import compute_sweep_totals
    from rtbcore.pacing.forecast import SpendForecast
    from rtbcore.training.warm_up import compile_training_kernels

    rows = np.arange(1, WARM_UP_ROW_COUNT + 1)
    log = Log((rows / len(rows)).astype(np.float32), rows[::-1].astype(price_dtype), np.zeros(len(rows), np.uint8))
    task = Task(log, make_protocol(auction=auction), len(log), budget=log.cost)
    compile_by_stage: dict[str, Callable[[], object]] = {
        "kernel": lambda: run_kernel_on_log(log, slice(None), 1.0, 0, Formula(), task.rules),
        "sweep": lambda: compute_sweep_totals(log, task.protocol, Formula(), np.ones(1), np.ones(1)),
        "forecast": lambda: SpendForecast(task, Formula()).observe(log.pctr, lam=1.0, cost=0),
        "training": compile_training_kernels,
    }
    for stage in stages:
        compile_by_stage[stage]()


if __name__ == "__main__":
    reduce_gc_frequency()
    _precompile(*sys.argv[1:])
