"""Random training flights: the auctions of each, and the drift of their pCTRs and prices.

The training log is cut into chunks of equal length, and an episode is a few consecutive chunks. The log is circular:
its first chunk follows its last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

# Drift moves log pCTR by whole steps, and the grid of log λ in `regret` has the same steps. So drifted pCTRs win
# what the logged ones win at another point of that grid, and one table serves all levels of drift.
LOG_STEP = math.log(2) / 12  # about 6%


class Drift(NamedTuple):
    """The maximum standard deviations of three kinds of drift, on a logarithmic scale."""

    start: float  # of the offset from the training log
    walk: float  # over a whole flight
    jump: float


PCTR_DRIFT = Drift(start=1.6, walk=0.25, jump=0.9)
PRICE_DRIFT = Drift(start=0.5, walk=0.1, jump=0.15)
JUMP_PROBABILITY = 0.4  # many flights have none, so that a policy does not take all noise for a jump
ALTERNATION_PROBABILITY = 0.08  # that two kinds of traffic alternate
MAX_ALTERNATION_GAP = 1.2  # between their log pCTRs
MAX_PHASE_LENGTH = 12  # episodes; a longer one is like a jump
FLOOR_PROBABILITY = 0.3  # that a flight has a floor which the training log did not have
DAY_SIGMA = 0.15  # the standard deviation of a day's log traffic
EPISODE_SIGMA = 0.15  # that of each episode, in addition
PRIOR_DAY_SHARE = 0.05  # the weight of the expected traffic in the estimate of the remaining auctions, in days
REVERSE_PROBABILITY = 0.5  # so that a trend in the training log occurs in both directions, and is not learned


class UniformDraws(NamedTuple):
    """The uniform variates that determine flights, in the order of drawing. Each has one entry per flight."""

    position: np.ndarray  # in the log
    direction: np.ndarray
    episode_length: np.ndarray
    budget: np.ndarray
    start_scale: np.ndarray
    walk_scale: np.ndarray
    jump_time: np.ndarray
    jump_occurrence: np.ndarray


EPISODE = np.dtype(
    [
        ("first_chunk", np.int32),
        ("chunk_count", np.int32),
        ("pctr_steps", np.int32),  # the log of `pctr_factor`, in LOG_STEPs
        ("price_steps", np.int32),
        ("pctr_factor", float),
        ("price_factor", float),
    ],
    align=True,
)
Schedule: TypeAlias = np.ndarray  # [flight, episode] of EPISODE: the auctions of a batch of flights


def draw_uniforms(generators: Sequence[np.random.Generator]) -> UniformDraws:
    """Draw the variates of one flight from each of `generators`."""
    by_flight = np.array([generator.random(len(UniformDraws._fields)) for generator in generators])
    return UniformDraws._make(by_flight.T)


def add_drift(schedule: Schedule, generators: Sequence[np.random.Generator], draws: UniformDraws) -> None:
    """Add to each flight of `schedule` a drift and possibly an alternation of pCTRs, and an independent price drift."""
    episodes = schedule.shape[1]
    pctr_shift = _draw_drift(PCTR_DRIFT, generators, draws, episodes) + _draw_alternation(generators, episodes)
    price_shift = _draw_drift(PRICE_DRIFT, generators, draw_uniforms(generators), episodes)
    for name, shift in (("pctr", pctr_shift), ("price", price_shift)):
        steps = np.rint(shift / LOG_STEP)
        schedule[f"{name}_steps"] = steps
        schedule[f"{name}_factor"] = np.exp(LOG_STEP * steps)


def _draw_drift(
    sigmas: Drift, generators: Sequence[np.random.Generator], draws: UniformDraws, episodes: int
) -> np.ndarray:
    """Return [flight, episode]: an initial offset, a random walk and possibly a jump, scaled by `sigmas`."""
    normals = np.array([generator.standard_normal(2 + episodes) for generator in generators])
    start_normal = normals[:, 0]
    jump_normal = normals[:, 1]
    walk_normals = normals[:, 2:]

    # The scales are squared, so that most flights drift little and a few drift far.
    start = sigmas.start * draws.start_scale**2 * start_normal
    walk = sigmas.walk * draws.walk_scale[:, None] ** 2 * np.cumsum(walk_normals, axis=1) / math.sqrt(episodes)
    jump = sigmas.jump * jump_normal * (draws.jump_occurrence < JUMP_PROBABILITY)
    after_jump = np.arange(episodes) >= episodes * draws.jump_time[:, None]
    return start[:, None] + walk + after_jump * jump[:, None]


def _draw_alternation(generators: Sequence[np.random.Generator], episodes: int) -> np.ndarray:
    """Return [flight, episode]: a square wave in some flights, and zero in the others."""
    occurrence, gap, length, offset = np.array([generator.random(4) for generator in generators]).T[:, :, None]
    phase_index = np.floor(np.arange(episodes) / MAX_PHASE_LENGTH**length + 2 * offset)
    return (occurrence < ALTERNATION_PROBABILITY) * MAX_ALTERNATION_GAP * gap * (phase_index % 2 - 0.5)


def draw_episode_lengths(generators: Sequence[np.random.Generator], expected: np.ndarray) -> np.ndarray:
    """Return [flight, episode]: the chunk counts of a day, lognormal about those `expected`."""
    episodes = expected.shape[1]
    normals = np.array([generator.standard_normal(1 + episodes) for generator in generators])
    chunks = expected * np.exp(DAY_SIGMA * normals[:, :1] + EPISODE_SIGMA * normals[:, 1:])
    # Rounding the running sum keeps the day's total where episodes have less than a chunk.
    return np.diff(np.ceil(chunks.cumsum(axis=1)), axis=1, prepend=0).astype(np.int64)


def estimate_auctions_left(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return [flight, episodes done]: the remaining `expected` auctions, scaled by the `actual` ones so far."""
    padding = ((0, 0), (1, 0))
    expected_so_far = np.pad(expected.cumsum(axis=1), padding)
    actual_so_far = np.pad(actual.cumsum(axis=1), padding)
    day_total = expected_so_far[:, -1:]
    prior = PRIOR_DAY_SHARE * day_total
    return np.rint((day_total - expected_so_far) * (actual_so_far + prior) / (expected_so_far + prior)).astype(np.int64)
