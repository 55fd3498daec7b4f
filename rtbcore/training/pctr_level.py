"""The observation "level-aware": what a bidder can tell from the pCTRs of all requests and the value of its wins.

The *level* of some requests is the log of their pCTRs' power mean with exponent ½, over the training log's. It has
far less sampling error than spend, and unlike the arithmetic mean it is not dominated by a few requests. Multiplying
all pCTRs and λ by one factor changes no bid, so this observation gives λ relative to the level.
"""

import math
from typing import Any

import numpy as np

from rtbcore.training.observation import (
    DECAYS,
    EXTRAS_START,
    LAM_RISE_SCALE,
    LONG,
    MEDIUM,
    OBSERVATION_LIMIT,
    SHORT,
    FlightStats,
    LevelObservation,
    ScaleFreeObservation,
    write_clipped,
)
from rtbcore.utils.jit import jit

WHOLE = len(DECAYS)  # a further window: the flight so far
LEVEL_DECAYS = (*DECAYS, 1.0)
ERROR_DECAY = 0.9  # of the mean squared errors, per episode
PAID_DECAYS = (0.5, 0.9)
PAID_PRIOR = 0.1  # in episodes at λ₀ on the training log; it dominates while few auctions have been won
MIN_LEVEL = -8.0  # for requests whose pCTRs are all zero
LEVEL_SCALE = 1.8
PAID_SCALE = 3.0
MAX_SAMPLE_SIZE = 20_000  # of an episode's requests: the level's sampling error is then about 1%

LOG_LAM_INDEX = ScaleFreeObservation._fields.index("log_lam")
LAM_RISE_INDICES = tuple(ScaleFreeObservation._fields.index(f"lam_rise_{name}") for name in ("short", "medium", "long"))

# One flight's decayed sums.
LEVEL_STATS = np.dtype(
    [
        ("auctions", float, len(LEVEL_DECAYS)),
        ("level", float, len(LEVEL_DECAYS)),  # counted once for each auction
        ("squared_error", float, len(DECAYS)),  # of each window's mean level, as a prediction of the next episode's
        ("cost", float, len(PAID_DECAYS)),  # over that of an episode at λ₀ on the training log
        ("valuation", float, len(PAID_DECAYS)),  # value / λ, likewise
    ],
    align=True,
)


def compute_mean_root(pctr: np.ndarray) -> float:
    """Return the mean square root of `pctr`, from a systematic sample if it is long."""
    step = (len(pctr) // MAX_SAMPLE_SIZE) | 1  # odd, so that it does not follow two alternating kinds of request
    return float(np.sqrt(pctr[::step]).mean(dtype=float))


def compute_levels(mean_roots: Any, training_mean_root: float) -> Any:
    """Return the level of requests with `mean_roots`, one or an array of results of `compute_mean_root`."""
    return 2 * np.log(np.maximum(mean_roots / (training_mean_root or 1), math.exp(MIN_LEVEL / 2)))


@jit(_nrt=False)
def write_level_observation(
    out: np.ndarray,
    sums: Any,
    stats: FlightStats,
    level: float,
    auctions: int,
    cost: int,
    value: float,
    pending_log_lam: float,
) -> None:
    """Add a reported episode to `sums`, and complete the `ScaleFreeObservation` in `out` to a level-aware one.

    Args:
        sums: The flight's record of LEVEL_STATS.
        level: Of the episode's `auctions` requests.
        cost: The episode's, in ticks, like `value` in expected clicks.
        pending_log_lam: The mean log λ of the episodes that are not yet reported, or else this episode's.
    """
    for window in range(len(DECAYS)):
        if sums.auctions[window] > 0:
            squared_error = (level - sums.level[window] / sums.auctions[window]) ** 2
            sums.squared_error[window] += (1 - ERROR_DECAY) * (squared_error - sums.squared_error[window])
    for window, decay in enumerate(LEVEL_DECAYS):
        sums.auctions[window] = decay * sums.auctions[window] + auctions
        sums.level[window] = decay * sums.level[window] + auctions * level
    for window, decay in enumerate(PAID_DECAYS):
        sums.cost[window] = decay * sums.cost[window] + cost * stats.episodes / stats.budget
        sums.valuation[window] = decay * sums.valuation[window] + value / stats.baseline_value * stats.lam0 / stats.lam

    def compute_rise(window: int) -> float:
        return level - sums.level[window] / sums.auctions[window]

    def compute_paid_share(window: int) -> float:
        return PAID_SCALE * math.log((sums.cost[window] + PAID_PRIOR) / (sums.valuation[window] + PAID_PRIOR))

    def subtract_clipped(index: int, amount: float) -> None:
        out[index] = min(max(out[index] - amount, -OBSERVATION_LIMIT), OBSERVATION_LIMIT)

    subtract_clipped(LOG_LAM_INDEX, level)
    for window, index in enumerate(LAM_RISE_INDICES):
        subtract_clipped(index, LAM_RISE_SCALE * compute_rise(window))
    observation = LevelObservation(
        level_rise_short=LEVEL_SCALE * compute_rise(SHORT),
        level_rise_medium=LEVEL_SCALE * compute_rise(MEDIUM),
        level_rise_long=LEVEL_SCALE * compute_rise(LONG),
        level_rise_whole=LEVEL_SCALE * compute_rise(WHOLE),
        level_error_short=LEVEL_SCALE * math.sqrt(sums.squared_error[SHORT]),
        level_error_long=LEVEL_SCALE * math.sqrt(sums.squared_error[LONG]),
        paid_share_short=compute_paid_share(0),
        paid_share_long=compute_paid_share(1),
        pending_lam_rise=LAM_RISE_SCALE * (pending_log_lam - math.log(stats.lam)),
    )
    write_clipped(out[EXTRAS_START:], observation)
