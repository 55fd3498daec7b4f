"""Builds c_host.c, and calls it with the address of the kernel. It needs a C compiler.

python examples/c_host.py
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from rtbcore.c_api import HEADER, episode_address

AUCTIONS, BUDGET = 1_000_000, 2_000_000


def main():
    rng = np.random.default_rng(0)
    pctr = np.minimum(rng.lognormal(-7, 1, AUCTIONS), 1).astype(np.float32)
    price, click = rng.lognormal(4, 0.8, AUCTIONS).astype(np.int32), rng.random(AUCTIONS) < pctr
    with tempfile.TemporaryDirectory() as build_directory:
        source, library = Path(__file__).with_suffix(".c"), Path(build_directory) / "host.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-I", HEADER.parent, source, "-o", library, "-lm"], check=True)
        run_flight = ctypes.CDLL(str(library)).run_flight
    budget_left, clicks = ctypes.c_int64(BUDGET), ctypes.c_int64(0)
    kernel, columns = ctypes.c_void_p(episode_address()), (pctr.ctypes, price.ctypes, click.ctypes)
    status = run_flight(kernel, *columns, ctypes.c_int64(AUCTIONS), ctypes.byref(budget_left), ctypes.byref(clicks))
    print(f"Simulated flight, status {status}: {clicks.value} clicks, and spent {1 - budget_left.value / BUDGET:.1%}")


if __name__ == "__main__":
    main()
