"""An auction's threshold: the λ below which it is won. It is unique, since every formula decreases in λ.

Thresholds are stored as float32 bits. As integers they sort like the floats, and their leading bits are histogram
bin indices, evenly spaced in log λ, with no logarithm to compute.
"""

import numpy as np

from rtbcore.auction.formulas import Formula, compute_required_valuation
from rtbcore.utils.jit import jit, jit_inner

INFINITY_BITS = 0x7F800000  # float32 infinity, the highest threshold
BIN_SHIFT = 18  # keeps 5 of the 23 mantissa bits: 32 bins per doubling of λ
BIN_COUNT = (INFINITY_BITS >> BIN_SHIFT) + 1
BIN_MIN_LAMBDA = (np.arange(BIN_COUNT, dtype=np.uint32) << BIN_SHIFT).view(np.float32).astype(np.float64)


@jit_inner()
def compute_threshold_bits(pctr: float, price: float, formula: Formula) -> int:
    """Return the float32 bits of the λ at which `formula` bids exactly `price` ticks for `pctr`."""
    lam = np.float64(pctr) / compute_required_valuation(np.float64(price), formula) if pctr > 0 else 0.0
    return np.float32(lam).view(np.int32)  # type: ignore[return-value]


@jit()
def compute_threshold_histogram(pctr: np.ndarray, price: np.ndarray, formula: Formula) -> tuple[np.ndarray, np.ndarray]:
    """Return the cost in ticks and the value of the auctions in each threshold bin under `formula`."""
    cost = np.zeros(BIN_COUNT, np.int64)
    value = np.zeros(BIN_COUNT)
    for i in range(len(price)):
        # An unsigned index avoids Numba's wraparound check.
        row_bin = np.uint32(compute_threshold_bits(pctr[i], price[i], formula) >> BIN_SHIFT)
        cost[row_bin] += price[i]
        value[row_bin] += pctr[i]
    return cost, value
