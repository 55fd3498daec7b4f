"""Stateless pseudo-random numbers for compiled bid functions."""

import numpy as np

from rtbcore.stats.random_streams import mix_bits
from rtbcore.utils.jit import jit

# Large odd numbers, so that neighbouring counts and seeds give unrelated keys.
COUNT_MULTIPLIER = 0x1E3779B97F4A7C15
SEED_MULTIPLIER = 0x2545F4914F6CDD1D
FLOAT_BITS = 53  # the precision of a float64


@jit()
def hash_to_uniform(seed: int, pctr: float, auctions_left: int) -> float:
    """Hash `seed`, `pctr` and `auctions_left` to a pseudo-random number that is uniform in [0, 1)."""
    pctr_bits = np.float64(pctr).view(np.int64)
    key = np.uint64(auctions_left * COUNT_MULTIPLIER + pctr_bits + seed * SEED_MULTIPLIER)
    return float(mix_bits(key) >> np.uint64(64 - FLOAT_BITS)) / 2.0**FLOAT_BITS
