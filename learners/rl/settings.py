"""The settings and checkpoints of the training loop, and the recipes that supply a learner's default parameters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rtbcore.training.simulator import RewardKind

RECIPES: dict[str, dict[str, Any]] = {
    "default": {
        "state": "level-aware",
        "actions": "extra-wide",
        "reward": "regret",
        "drift": True,
        # An episode's regret already counts its effect on the rest of the flight, so little is left to credit.
        "gamma": 0.1,
        "memory": 300_000,
        "target_period": 50,
        "return_steps": 1,
        "updates": 1500,  # More updates or units score no better.
        "units": 32,
        "learning_rate": 0.012,
    },
    "paper": {
        # The values of Yakovleva et al.
        "state": "paper",
        "actions": "paper",
        "reward": "paper",
        "drift": False,
        "gamma": 1.0,
        "memory": 100_000,
        # Ours. With γ = 1 the cost of spending early shows only at a flight's end. One-step targets, with a copy
        # every 100 updates as in the paper, propagate that too slowly and accumulate too much error.
        "target_period": 20,
        "return_steps": 20,
        "updates": 6000,
        "units": 64,
        "learning_rate": 0.003,
    },
    # For `sac` under a soft target, where it replaces the default recipe.
    "market": {
        "state": "market",
        "actions": "market",
        "reward": "regret",
        "drift": True,
        "gamma": 0.9,
        "memory": 40_000,
        "target_period": 20,
        "return_steps": 1,
        "updates": 8000,
        "units": 64,
        "learning_rate": 0.004,
    },
}

DEFINING_PARAMETERS = ("state", "actions", "reward")
MARKET_FIXED_PARAMETERS = (*DEFINING_PARAMETERS, "drift", "return_steps")  # the recipe market accepts no other values


def get_recipe_defaults(recipe: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the value in `recipe` of each parameter that is None in `given`."""
    values = RECIPES[recipe]
    if recipe == "default" and given["actions"] == "plan":
        values = values | {"state": "forecast"}  # the only one that shows the plan
    return {name: value for name, value in values.items() if given[name] is None}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The hyperparameters of one training. `Learner` declares their defaults and limits, and fills this in."""

    algorithm: str  # a key of `learners.rl.training.ALGORITHMS`
    action_count: int  # the outputs of the network that acts
    reward: RewardKind
    updates: int
    batch_size: int
    buffer_size: int
    hidden_sizes: tuple[int, ...]
    learning_rate: float
    gamma: float
    target_period: int
    return_steps: int

    @property
    def has_paired_actions(self) -> bool:
        """Whether discrete actions are paired. That needs a one-step reward that shows an action's whole effect."""
        return self.reward == "regret" and self.return_steps == 1


class Checkpoint(NamedTuple):
    """The progress of a training. The first is of the initial policy, which holds λ₀ or follows the plan."""

    updates: int  # done so far
    score: float  # the share of the optimum on held-out training rows
    losses: dict[str, float]  # each network's mean since the last checkpoint: "q", "actor", "v" or "reward"
