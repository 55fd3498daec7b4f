"""Experience for off-policy learning: rollouts of whole flights, n-step returns and the replay buffer."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rtbcore.training.market_simulator import MarketSimulator
from rtbcore.training.observation import PaperObservation
from rtbcore.training.simulator import RewardKind, Simulator

AnySimulator = Simulator | MarketSimulator

MIN_FLIGHT_COUNT = 8  # of each campaign, however many there are
REGRET_LIMIT = 2  # Regret is clipped, so that a rare outlier does not dominate its small differences.
REGRET_SCALE = 10  # scales those differences to a magnitude that a network learns quickly
VALUE_SCALE = 0.1  # scales a flight's total value to such a magnitude

# The factors that bring the entries of the paper's state to a similar size. β matters most: only it shows the pace,
# and is only about 0.01 early in a flight. The scale-free state needs none.
PAPER_INPUT_SCALES = PaperObservation(t=2, budget_left=2, episodes_left=2, beta=30, cpm=1, win_rate=2, value=0.5)


def get_input_scales(simulator: AnySimulator) -> np.ndarray:
    """Return the factor on each entry of the observations of `simulator` during training."""
    scales = np.ones(len(simulator.observation_names), np.float32)
    if simulator.observation_names[: len(PAPER_INPUT_SCALES)] == PaperObservation._fields:
        scales[: len(PAPER_INPUT_SCALES)] = PAPER_INPUT_SCALES
    return scales


def shape_rewards(rewards: np.ndarray, kind: RewardKind) -> np.ndarray:
    """Scale and clip or center the simulator's `rewards` of `kind`, so that they are easier to learn."""
    if kind == "regret":
        return REGRET_SCALE * rewards.clip(-REGRET_LIMIT, REGRET_LIMIT)
    # A baseline episode earns 1. Subtracting that keeps the optimal policy, and makes the returns far smaller.
    return VALUE_SCALE * (rewards - 1)


class Rollout:
    """About `flight_count` training flights, divided evenly among the campaigns, with their history.

    Attributes:
        observations: The latest, with a row for each flight, times their input scales.
        next_observations: Those that followed the last step's actions: for paired actions, two for each flight.
        past_observations: For each episode so far, the observations before it.
        past_actions: For each episode so far, the actions taken.
    """

    def __init__(self, simulators: Sequence[AnySimulator], flight_count: int, rng: np.random.Generator) -> None:
        flights_per_campaign = max(flight_count // len(simulators), MIN_FLIGHT_COUNT)
        self._batches = [simulator.start_flights([rng] * flights_per_campaign) for simulator in simulators]
        self._input_scales = get_input_scales(simulators[0])
        self.observations = self._gather_observations()
        self.past_observations: list[np.ndarray] = []
        self.past_actions: list[np.ndarray] = []

    @property
    def done(self) -> bool:
        """Whether the flights are over. All end on the same step."""
        return self._batches[0].done

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Run each flight's next episode with its entry of `actions`, update `observations`, and return rewards."""
        self.past_observations.append(self.observations)
        self.past_actions.append(actions)
        by_campaign = actions.reshape(len(self._batches), -1, *actions.shape[1:])
        rewards = [batch.step(batch_actions) for batch, batch_actions in zip(self._batches, by_campaign, strict=True)]
        self.next_observations = self.observations = self._gather_observations()
        if actions.ndim > 1:
            paired = [batch.next_observations for batch in self._batches]
            self.next_observations = np.concatenate(paired) * self._input_scales
        return np.concatenate(rewards)

    def _gather_observations(self) -> np.ndarray:
        return np.concatenate([batch.observations for batch in self._batches]) * self._input_scales

    def compute_shares_of_optimum(self) -> np.ndarray:
        """Return each flight's value so far over its optimum."""
        return np.concatenate([batch.compute_shares_of_optimum() for batch in self._batches])


@dataclass
class Return:
    """The partial n-step return of one step of a rollout. Each array has a row for each flight."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # their discounted sum
    discount: float  # of what comes after them


class MultiStepReturns:
    """Buffers each step of a rollout until the rewards of `step_count` episodes are summed, discounted by `gamma`."""

    def __init__(self, step_count: int, gamma: float) -> None:
        self._step_count = step_count
        self._gamma = gamma
        self._pending: deque[Return] = deque()

    def add(self, observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, done: bool) -> list[Return]:
        """Add a step, and return the returns that it completes. `done` completes them all."""
        self._pending.append(Return(observations, actions, rewards=np.zeros_like(rewards), discount=1.0))
        for pending in self._pending:
            pending.rewards += pending.discount * rewards
            pending.discount *= 0.0 if done else self._gamma  # no value follows a flight's last episode
        complete = []
        while self._pending and (done or len(self._pending) == self._step_count):
            complete.append(self._pending.popleft())
        return complete


class Transitions(NamedTuple):
    """Samples from the replay buffer. Each field has a row or an entry for each."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    discounts: Tensor  # γ to the power of the steps summed, or 0 after a flight's last episode


class ReplayBuffer:
    """The latest `capacity` transitions. Each is one row, so that a batch is one gather.

    A transition has one observation, and `branch_count` actions with their rewards and next observations.
    """

    def __init__(self, capacity: int, observation_size: int, branch_count: int = 1) -> None:
        # Of the fields of `Transitions`.
        self._widths = [observation_size, branch_count, branch_count, branch_count * observation_size, 1]
        self._rows = np.empty((capacity, sum(self._widths)), np.float32)
        self._total_count = 0

    def add(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observations: np.ndarray,
        discount: float,
    ) -> None:
        """Store a transition for each row of `observations`, overwriting the oldest ones if the buffer is full."""
        count = len(observations)
        indices = np.arange(self._total_count, self._total_count + count) % len(self._rows)
        discounts = np.full(count, discount, np.float32)
        next_observations = next_observations.reshape(count, -1)
        self._rows[indices] = np.column_stack([observations, actions, rewards, next_observations, discounts])
        self._total_count += count

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        """Draw `count` transitions from `rng`, uniformly and with replacement."""
        size = min(self._total_count, len(self._rows))
        rows = torch.from_numpy(self._rows.take(rng.integers(size, size=count), axis=0))
        observations, actions, rewards, next_observations, discounts = rows.split_with_sizes(self._widths, 1)
        return Transitions(observations, actions.squeeze(1), rewards.squeeze(1), next_observations, discounts[:, 0])
