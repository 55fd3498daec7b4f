"""Exact random variates for compiled loops, several times as fast as NumPy's `Generator` there.

Each sampler advances `rng`, a SplitMix64 state from `create_stream`: one 64-bit counter in an array, easy to save.
Normal variates use the Marsaglia-Tsang ziggurat, and gamma variates the Marsaglia-Tsang squeeze method.
"""

import math

import numpy as np
from numpy import uint64

from rtbcore.utils.jit import jit

COUNTER_STEP = uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / the golden ratio. It is odd, so the counter visits every value
FLOAT_STEP = 2.0**-52  # turns 52 random bits, which a float holds exactly, into a fraction
MIN_DIVISOR = 1e-300  # prevents division by zero

# The ziggurat covers the right half of the density exp(-x² / 2) with layers of equal area.
LAYER_COUNT = 256  # so that one byte of a draw picks the layer
# The unique pair of values for which the layers end exactly at the mode.
TAIL_START = 3.6541528853610088
LAYER_AREA = 0.00492867323399

# A gamma candidate x is rejected with probability below squeeze × x⁴, which saves two logarithms in most draws.
SQUEEZE = 0.0331  # Marsaglia and Tsang's, which holds for every shape and x
TIGHT_SQUEEZE = 0.18  # times c². Where c·x > -0.5, the series of the logarithm bounds the probability by c²·x⁴ / 6


def _compute_layer_widths() -> np.ndarray:
    """Return the widths from the base upwards, ending with 0 at the mode. The base is widened to include the tail."""
    base_width = LAYER_AREA / math.exp(-(TAIL_START**2) / 2)
    widths = [base_width, TAIL_START]
    while len(widths) < LAYER_COUNT:
        width = widths[-1]
        top = LAYER_AREA / width + math.exp(-(width**2) / 2)
        widths.append(math.sqrt(-2 * math.log(top)))
    return np.array([*widths, 0.0])


LAYER_WIDTHS = _compute_layer_widths()
LAYER_HEIGHTS = np.exp(-(LAYER_WIDTHS**2) / 2)  # the density at each width


def create_stream(*seed: int) -> np.ndarray:
    """Return a new generator state. Different values of `seed`, such as (0, 1) and (0, 2), give independent streams."""
    return np.random.SeedSequence(seed).generate_state(1, uint64)


@jit()
def mix_bits(bits: uint64) -> uint64:
    """Apply the SplitMix64 finalizer to `bits`, so that consecutive inputs give uncorrelated outputs."""
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


@jit(_nrt=False, forceinline=True)
def _next_bits(rng: np.ndarray) -> uint64:
    rng[0] += COUNTER_STEP
    return mix_bits(rng[0])


@jit(_nrt=False, forceinline=True)
def sample_uniform(rng: np.ndarray) -> float:
    """Draw from `rng` a uniform variate strictly between 0 and 1, so that its logarithm is finite."""
    top_52_bits = np.int64(_next_bits(rng) >> uint64(12))  # a signed integer becomes a float faster
    return (float(top_52_bits) + 0.5) * FLOAT_STEP


@jit(_nrt=False, forceinline=True)
def sample_normal(rng: np.ndarray) -> float:
    """Draw from `rng` a standard normal variate by the ziggurat method."""
    while True:
        bits = _next_bits(rng)
        layer = bits & uint64(LAYER_COUNT - 1)
        signed_fraction = float(np.int64(bits) >> 11) * FLOAT_STEP  # a sign and 52 bits, apart from the layer's
        x = signed_fraction * LAYER_WIDTHS[layer]
        if abs(x) < LAYER_WIDTHS[layer + uint64(1)]:  # Within the next layer's width, every point is under the density.
            return x
        x = _sample_wedge_or_tail(rng, layer, x)
        if not math.isnan(x):
            return x


@jit(_nrt=False)
def _sample_wedge_or_tail(rng: np.ndarray, layer: uint64, x: float) -> float:
    """Accept or reject `x` in the wedge of `layer`, which about 1% of draws reach. Return NaN on rejection."""
    if layer > 0:
        height = LAYER_HEIGHTS[layer] + sample_uniform(rng) * (LAYER_HEIGHTS[layer + uint64(1)] - LAYER_HEIGHTS[layer])
        return x if height < math.exp(-x * x / 2) else math.nan
    # The wedge of the base layer represents the tail, which is sampled by rejection from an exponential.
    while True:
        excess = -math.log(sample_uniform(rng)) / TAIL_START
        if -2 * math.log(sample_uniform(rng)) > excess * excess:
            return math.copysign(TAIL_START + excess, x)


@jit(_nrt=False, forceinline=True)
def sample_gamma(rng: np.ndarray, shape: float) -> float:
    """Draw from `rng` a Gamma(`shape`, 1) variate. The names d, c, x, u and v are Marsaglia and Tsang's."""
    # The method needs shape >= 1. A smaller one is drawn at shape + 1 and multiplied by U^(1 / shape).
    d = (shape if shape >= 1 else shape + 1) - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        x = sample_normal(rng)
        u = sample_uniform(rng)
        root = 1 + c * x
        v = root * root * root
        if v <= 0:
            continue
        x_squared = x * x
        squeeze = min(SQUEEZE, TIGHT_SQUEEZE * c * c) if c * x > -0.5 else SQUEEZE
        passes_squeeze = u < 1 - x_squared * x_squared * squeeze
        if passes_squeeze or math.log(u) < x_squared / 2 + d * (1 - v + math.log(v)):
            if shape >= 1:
                return d * v
            return d * v * sample_uniform(rng) ** (1 / shape)


@jit(_nrt=False, forceinline=True)
def sample_beta(rng: np.ndarray, a: float, b: float) -> float:
    """Draw from `rng` a Beta(`a`, `b`) variate, as a ratio of gamma variates."""
    first = sample_gamma(rng, a)
    second = sample_gamma(rng, b)
    return first / (first + second + MIN_DIVISOR)
