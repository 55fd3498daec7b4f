"""The action spaces of a policy. Each action is a factor on λ."""

from typing import Literal

import numpy as np

from rtbcore.training.observation import FlightStats
from rtbcore.utils.jit import jit

ActionKind = Literal["extra-wide", "wide", "plan", "paper", "multipliers", "continuous"]

# The factor of each action, by discrete action space.
ACTION_FACTORS = {
    # From steps fine enough for a steep spend curve, to one that follows a fourfold change of the pCTRs at once.
    "extra-wide": np.exp([-1.3, -0.7, -0.33, -0.15, -0.07, -0.03, -0.012, 0, 0.012, 0.03, 0.07, 0.15, 0.33, 0.7, 1.3]),
    # Fine steps to hold a spend rate, and large ones to correct a wrong λ₀ in a few episodes.
    "wide": np.exp([-0.5, -0.2, -0.08, -0.03, -0.01, 0, 0.01, 0.03, 0.08, 0.2, 0.5]),
    # Of the planned λ, not of the last one.
    "plan": np.exp([-0.4, -0.22, -0.12, -0.06, -0.025, 0, 0.025, 0.06, 0.12, 0.22, 0.4]),
    "paper": 1 + np.array([-8, -3, -1, 0, 1, 3, 8]) / 100,
    "multipliers": np.linspace(1.4, 2.6, 7),  # of λ₀, not of the last λ
}
FROM_LAM0 = ("multipliers", "plan")  # the kinds whose factor does not apply to the last λ
CONTINUOUS_STEP = 0.5  # an action of ±1 changes log λ by this, as far as the largest "wide" action does

# Bounds on λ / λ₀, so that a long run of random actions leaves λ finite.
MIN_LAM_RATIO = 1e-3
MAX_LAM_RATIO = 1e3


def get_default_lam0_factor(kind: ActionKind) -> float:
    """Return the factor on λ₀ at which the middle action of `kind` spends the budget. Multipliers all exceed 1."""
    return 1 / float(np.median(ACTION_FACTORS[kind])) if kind == "multipliers" else 1.0


def decode_actions(kind: ActionKind, actions: np.ndarray) -> np.ndarray:
    """Return the factor on λ for each of `actions`, which are of the action space `kind`."""
    if kind == "continuous":
        return np.exp(CONTINUOUS_STEP * np.clip(actions, -1, 1).astype(np.float64))
    return ACTION_FACTORS[kind][actions]


@jit()
def set_lambda(stats: FlightStats, t: int, factor: float, is_from_lam0: bool) -> float:
    """Store the λ of episode `t` in `stats`, and return it.

    `factor` multiplies the last λ, or λ₀ if `is_from_lam0`. Episode 0 ignores it, since nothing has been observed.
    """
    if t == 0:
        lam = stats.lam0
    elif is_from_lam0:
        lam = factor * stats.lam0
    else:
        lam = factor * stats.lam
    stats.lam = min(max(lam, stats.lam0 * MIN_LAM_RATIO), stats.lam0 * MAX_LAM_RATIO)
    return stats.lam
