"""The algorithms of the learners: the exploration and the losses of each.

`share_done` is always the share of the training's updates that is done, from 0 to 1.
"""

from abc import ABC, abstractmethod
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, mse_loss

from learners.rl.experience import Rollout, Transitions
from learners.rl.network import Networks
from learners.rl.policy import compute_action_scores
from learners.rl.settings import TrainingSettings

ZERO = torch.zeros(())


class Batch(NamedTuple):
    """The inputs of one update. Each field has a row or an entry for each transition."""

    observations: Tensor
    actions: Tensor
    targets: Tensor  # of temporal-difference learning
    noise: Tensor | None = None  # standard normal, for a continuous policy


class Algorithm(ABC):
    """The networks of one training, and the rule that updates them. The first network is the one that acts.

    `update` runs on one thread, and meanwhile the methods that act and make batches run on another. Only those may use
    `rng` and the target networks, and only `update` may use the online networks.
    """

    network_count = 1
    branch_count = 1  # the actions that are simulated from each state

    def __init__(
        self, settings: TrainingSettings, observation_size: int, action_count: int, rng: np.random.Generator
    ) -> None:
        self.settings = settings
        self.rng = rng
        self.sizes = [observation_size, *settings.hidden_sizes, action_count]
        self.networks = Networks(self.network_count, self.sizes, rng)

    @abstractmethod
    def sample_actions(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        """Return an exploratory action for each row of `scores`, the first network's outputs."""

    def select_best_actions(self, scores: np.ndarray) -> np.ndarray:
        """Return the greedy action for each row of `scores`."""
        return scores.argmax(axis=1)

    @abstractmethod
    def estimate_values(self, observations: Tensor, share_done: float) -> Tensor:
        """Return the state value of each of `observations`, by the target networks."""

    @abstractmethod
    def compute_losses(self, batch: Batch, share_done: float) -> dict[str, Tensor]:
        """Return the losses of `networks` on `batch`, by name."""

    @abstractmethod
    def make_batches(self, transitions: Transitions, share_done: float) -> list[Batch]:
        """Compute the targets of all `transitions` in one pass, and split them into batches."""

    def update(self, batch: Batch, share_done: float) -> dict[str, float]:
        """Take one gradient step on `batch`, and return the losses before it."""
        losses = self.compute_losses(batch, share_done)
        self.networks.take_gradient_step(list(losses.values()), self.compute_learning_rate(share_done))
        return {name: loss.item() for name, loss in losses.items()}

    def compute_learning_rate(self, share_done: float) -> float:
        """Return a rate that decays linearly to zero, so that the last checkpoints converge."""
        return self.settings.learning_rate * (1 - share_done)

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray, raw_rewards: np.ndarray) -> np.ndarray:
        """Return the rewards to learn from for a step. Most algorithms use the simulator's `raw_rewards`."""
        return raw_rewards

    def on_rollout_end(self, rollout: Rollout) -> None:  # noqa: B027
        """Learn from the whole flights of `rollout`. Most algorithms need only the replay buffer."""

    def update_reward_model(self, share_done: float) -> dict[str, float]:
        """Take a gradient step of the model behind `compute_rewards`, if there is one, and return its losses."""
        return {}


class DiscreteAlgorithm(Algorithm):
    """An algorithm for an ordered set of actions.

    With *paired actions*, each state is also stepped with a second action nearby, in the same market. The critics then
    fit the mean and the difference of the two targets. Most of the market's randomness cancels in the difference.
    """

    # The rows combine a pair's two errors. A policy depends only on the differences of Q, so those weigh most.
    PAIR_COMBINATIONS = torch.tensor([[0.09, 0.09], [1.6, -1.6]])
    MEAN_EXTRA_DISTANCE = 2.5  # between a pair's action indices, beyond 1
    RANDOM_ACTION_PROBABILITY = 0.05  # so that flights also meet states that need a large correction

    def __init__(
        self, settings: TrainingSettings, observation_size: int, action_count: int, rng: np.random.Generator
    ) -> None:
        super().__init__(settings, observation_size, action_count, rng)
        self.branch_count = 2 if settings.has_paired_actions else 1

    @abstractmethod
    def explore(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        """Return an exploratory action for each row of `scores`."""

    def sample_actions(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        actions = self.explore(scores, share_done)
        if self.branch_count == 1:
            return actions
        flight_count, action_count = scores.shape
        occurrence, choice, direction, distance = self.rng.random((4, flight_count))
        actions = np.where(occurrence < self.RANDOM_ACTION_PROBABILITY, (choice * action_count).astype(int), actions)
        offsets = np.copysign(1.5 - self.MEAN_EXTRA_DISTANCE * np.log1p(-distance), direction - 0.5).astype(int)
        is_outside = (actions + offsets < 0) | (actions + offsets >= action_count)
        second_actions = (actions + np.where(is_outside, -offsets, offsets)).clip(0, action_count - 1)
        return np.column_stack([actions, second_actions])

    def make_batches(self, transitions: Transitions, share_done: float) -> list[Batch]:
        """Return batches whose `actions` and `targets` are (branch, batch)."""
        count, size = transitions.observations.shape
        next_values = self.estimate_values(transitions.next_observations.reshape(-1, size), share_done).view(count, -1)
        targets = torch.addcmul(transitions.rewards.view(count, -1), transitions.discounts[:, None], next_values)
        batch_size = self.settings.batch_size
        fields = (field.t().split(batch_size, 1) for field in (transitions.actions.view(count, -1).long(), targets))
        return list(map(Batch, transitions.observations.contiguous().split(batch_size), *fields))

    def compute_q_loss(self, q: Tensor, batch: Batch) -> Tensor:
        """Return the Huber loss of `q`, which is (actions, batch) or a stack of such, at the actions of `batch`."""
        errors = q.gather(-2, batch.actions.expand(*q.shape[:-2], -1, -1)) - batch.targets
        if self.branch_count == 2:
            errors = self.PAIR_COMBINATIONS @ errors
        return huber_loss(errors, ZERO.expand_as(errors))


class DeepQLearning(DiscreteAlgorithm):
    """DQN (Mnih et al. 2015): one network gives each action's Q, and exploration is ε-greedy."""

    # ε falls from nearly always random to nearly always greedy in the first 30% of the training.
    INITIAL_EPSILON = 0.95
    FINAL_EPSILON = 0.05
    EPSILON_SLOPE = 3

    def explore(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        flight_count, action_count = scores.shape
        is_random = self.rng.random(flight_count) < self.compute_epsilon(scores, share_done)
        random_actions = self.rng.integers(action_count, size=flight_count)
        return np.where(is_random, random_actions, scores.argmax(axis=1))

    def compute_epsilon(self, scores: np.ndarray, share_done: float) -> float | np.ndarray:
        """Return the probability of a random action: one for all rows of `scores`, or one for each."""
        return max(self.INITIAL_EPSILON - self.EPSILON_SLOPE * share_done, self.FINAL_EPSILON)

    def estimate_values(self, observations: Tensor, share_done: float) -> Tensor:
        return self.networks.evaluate_target(observations).amax(0)

    def compute_losses(self, batch: Batch, share_done: float) -> dict[str, Tensor]:
        return {"q": self.compute_q_loss(self.networks(batch.observations), batch)}


class DeepQLearningWithRewardNet(DeepQLearning):
    """DRLB (Wu et al. 2018): DQN whose reward comes from a second network.

    That network is fitted to the best return of any flight in which the same action followed the same observation.
    """

    MAX_PAIRS = 100_000  # of observation and action; the least recently seen are evicted
    DECIMALS = 2  # observations are continuous, so those that agree this far count as the same
    MULTIMODAL_EPSILON = 0.5  # the paper's

    def __init__(
        self, settings: TrainingSettings, observation_size: int, action_count: int, rng: np.random.Generator
    ) -> None:
        super().__init__(settings, observation_size, action_count, rng)
        self.reward_network = Networks(1, self.sizes, rng)
        self._best_returns: dict[bytes, float] = {}  # by the bytes of a pair, the latest seen last
        # The same as a table to draw from. Its columns are the observation, the action and the best return.
        self._widths = [observation_size, 1, 1]
        self._examples = np.empty((0, sum(self._widths)), np.float32)

    def compute_epsilon(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        """Return ε, raised for rows of `scores` that are not unimodal over the ordered actions, as a true Q is."""
        slopes = np.diff(scores, axis=1)
        has_fallen = np.logical_or.accumulate(slopes < 0, axis=1)
        rises_again = (has_fallen & (slopes > 0)).any(axis=1)
        return np.maximum(super().compute_epsilon(scores, share_done), self.MULTIMODAL_EPSILON * rises_again)

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray, raw_rewards: np.ndarray) -> np.ndarray:
        """Return the reward network's predictions, in place of `raw_rewards`."""
        by_action = compute_action_scores(self.reward_network.copy_policy_weights(), observations)
        return by_action[np.arange(len(actions)), actions]

    def on_rollout_end(self, rollout: Rollout) -> None:
        """Record each flight's return, its share of the optimum, for each observation and action of `rollout`."""
        observations = np.concatenate(rollout.past_observations).round(self.DECIMALS)
        actions = np.concatenate(rollout.past_actions)
        pairs = np.column_stack([observations, actions]).astype(np.float32)
        returns = np.tile(rollout.compute_shares_of_optimum(), len(rollout.past_actions))

        for pair, flight_return in zip(map(bytes, pairs), returns.tolist(), strict=True):
            previous_best = self._best_returns.pop(pair, flight_return)  # popped, so that it moves to the end
            self._best_returns[pair] = max(previous_best, flight_return)
        for pair in list(islice(self._best_returns, max(len(self._best_returns) - self.MAX_PAIRS, 0))):
            del self._best_returns[pair]

        stored_pairs = np.frombuffer(b"".join(self._best_returns), np.float32).reshape(len(self._best_returns), -1)
        self._examples = np.column_stack([stored_pairs, list(self._best_returns.values())]).astype(np.float32)

    def update_reward_model(self, share_done: float) -> dict[str, float]:
        rows = torch.from_numpy(self._examples[self.rng.integers(len(self._examples), size=self.settings.batch_size)])
        observations, actions, best_returns = rows.split_with_sizes(self._widths, 1)
        predicted = self.reward_network(observations).gather(0, actions.long().t())
        loss = mse_loss(predicted, best_returns.t())
        self.reward_network.take_gradient_step(loss, self.compute_learning_rate(share_done))
        return {"reward": loss.item()}


class SoftActorCritic(DiscreteAlgorithm):
    """Discrete SAC. Its networks are the actor, which gives each action's logit, and two critics, which give Q."""

    network_count = 3
    TEMPERATURES = (0.3, 0.05)  # the entropy's weight at the start and at the end, where the policy is nearly greedy

    def explore(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        return (scores + self.rng.gumbel(size=scores.shape)).argmax(axis=1)  # a draw from softmax(scores)

    def compute_soft_values(self, logits: Tensor, q: Tensor, share_done: float) -> Tensor:
        """Return the exact mean of `q` under the policy `logits`, plus the policy's weighted entropy."""
        initial, final = self.TEMPERATURES
        temperature = initial * (final / initial) ** share_done
        log_probabilities = logits.log_softmax(-2)
        # The gradient through this second log π has the mean zero, so it is left out.
        soft_q = torch.add(q, log_probabilities.detach(), alpha=-temperature)
        return (log_probabilities.exp() * soft_q).sum(-2)

    def estimate_values(self, observations: Tensor, share_done: float) -> Tensor:
        logits, q1, q2 = self.networks.evaluate_target(observations)
        # The lower of two critics is taken, because each alone tends to overestimate.
        return self.compute_soft_values(logits, torch.minimum(q1, q2), share_done)

    def compute_losses(self, batch: Batch, share_done: float) -> dict[str, Tensor]:
        logits, q = self.networks(batch.observations).split_with_sizes([1, 2])
        actor_values = self.compute_soft_values(logits, q.detach().amin(0), share_done)
        return {"q": self.compute_q_loss(q, batch), "actor": -actor_values.mean()}


class SoftActorCriticWithV(SoftActorCritic):
    """SAC in its first form, as in Yakovleva et al. Its networks are the actor, Q and V.

    Stacked networks have the same shape, so V is the first output of the third, whose others go unused.
    """

    TEMPERATURES = (0.1, 0.01)

    def estimate_values(self, observations: Tensor, share_done: float) -> Tensor:
        return self.networks.evaluate_target(observations)[2, 0]

    def compute_losses(self, batch: Batch, share_done: float) -> dict[str, Tensor]:
        logits, q, v = self.networks(batch.observations)
        actor_values = self.compute_soft_values(logits, q.detach(), share_done)
        v_loss = huber_loss(v[0], actor_values.detach())
        return {"q": self.compute_q_loss(q, batch), "v": v_loss, "actor": -actor_values.mean()}
