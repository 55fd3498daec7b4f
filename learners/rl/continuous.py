"""SAC for one continuous action from −1 to 1, with paired actions."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from learners.rl.experience import Transitions
from learners.rl.settings import TrainingSettings
from learners.rl.updates import Algorithm, Batch

LOG_STD_OFFSET = -1.0  # added to the actor's second output, so that exploration starts moderate
MAX_LOG_STD = 1.0

# A critic's Q is a weighted sum of a constant and of smooth steps in the action: tanh(STEP_SLOPE × (action − centre)).
STEP_CENTRES = torch.tensor([-math.inf, *np.linspace(-1, 1, 7).tolist()])[:, None]
STEP_SLOPE = 4.0
STEP_HEIGHTS = torch.where(STEP_CENTRES.isinf(), 1.0, 0.3)  # An action changes Q less than the state does.


def _evaluate_basis(actions: Tensor) -> Tensor:
    """Return the critics' basis functions at `actions`. The last two axes are the function and the batch."""
    return (actions - STEP_CENTRES).mul_(STEP_SLOPE).tanh_() * STEP_HEIGHTS


def _sample_policy(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the actions of the actor's `outputs` for the standard normal `noise`, and −log π up to a constant."""
    mean, log_std = outputs[0], (outputs[1] + LOG_STD_OFFSET).clamp(max=MAX_LOG_STD)
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    return unsquashed.tanh(), torch.add(log_std, unsquashed.cosh().log(), alpha=-2)


class PairedSoftActorCritic(Algorithm):
    """SAC with a tanh-squashed Gaussian policy. Its networks are the actor and two critics.

    Each state is stepped twice, with opposite exploration noise and the same random outcomes. The critics fit the mean
    and the difference of the two targets. In the difference, most of the market's randomness cancels.

    A critic outputs the weights of basis functions of the action, so one forward pass serves both actions and the
    actor's loss. Stacked networks have the same shape, so only the actor's first two outputs are used.
    """

    network_count = 3
    branch_count = 2
    INITIAL_TEMPERATURE = 0.008  # the entropy's weight
    FINAL_TEMPERATURE = 0.002
    DIFFERENCE_SCALE = 6.0  # of the targets' difference, against their mean
    REWARD_SCALE = 3.0  # for rewards that are shares of a whole day's optimum

    def __init__(
        self, settings: TrainingSettings, observation_size: int, action_count: int, rng: np.random.Generator
    ) -> None:
        super().__init__(settings, observation_size, len(STEP_CENTRES), rng)

    def sample_actions(self, scores: np.ndarray, share_done: float) -> np.ndarray:
        std = np.exp(np.minimum(scores[:, 1:2] + LOG_STD_OFFSET, MAX_LOG_STD))
        noise = std * self.rng.standard_normal(std.shape, np.float32)
        return np.tanh(scores[:, :1] + np.hstack([noise, -noise]))

    def select_best_actions(self, scores: np.ndarray) -> np.ndarray:
        return np.tanh(scores[:, :1])

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray, raw_rewards: np.ndarray) -> np.ndarray:
        return self.REWARD_SCALE * raw_rewards

    def _compute_temperature(self, share_done: float) -> float:
        return self.INITIAL_TEMPERATURE + share_done * (self.FINAL_TEMPERATURE - self.INITIAL_TEMPERATURE)

    def estimate_values(self, observations: Tensor, share_done: float) -> Tensor:
        """Return the soft value of each of `observations`. Consecutive pairs share their policy noise."""
        noise = torch.from_numpy(self.rng.standard_normal(len(observations) // 2, np.float32).repeat(2))
        outputs = self.networks.evaluate_target(observations)
        actions, entropy = _sample_policy(outputs[0], noise)
        q = (outputs[1:] * _evaluate_basis(actions)).sum(1).amin(0)
        return torch.add(q, entropy, alpha=self._compute_temperature(share_done))

    def make_batches(self, transitions: Transitions, share_done: float) -> list[Batch]:
        """Return batches whose `targets` are each pair's mean and scaled difference.

        Their `actions` hold the same two combinations of the basis functions, and their `noise` the actor's.
        """
        count, size = transitions.observations.shape
        next_values = self.estimate_values(transitions.next_observations.reshape(2 * count, size), share_done)
        targets = torch.addcmul(transitions.rewards, transitions.discounts[:, None], next_values.view(count, 2))
        combinations = torch.tensor([[0.5, 0.5], [self.DIFFERENCE_SCALE, -self.DIFFERENCE_SCALE]])
        basis = torch.tensordot(combinations, _evaluate_basis(transitions.actions.t().contiguous()[:, None]), 1)
        noise = torch.from_numpy(self.rng.standard_normal(count, np.float32))
        batch_size = self.settings.batch_size
        fields = (field.split(batch_size, -1) for field in (basis, combinations @ targets.t(), noise))
        return list(map(Batch, transitions.observations.contiguous().split(batch_size), *fields))

    def compute_losses(self, batch: Batch, share_done: float) -> dict[str, Tensor]:
        assert batch.noise is not None
        outputs, basis_weights = self.networks(batch.observations)[:, None].split_with_sizes([1, 2])
        q = (basis_weights * batch.actions).sum(2)
        actions, entropy = _sample_policy(outputs[0, 0], batch.noise)
        actor_q = (basis_weights.detach().mean(0) * _evaluate_basis(actions)).sum(1)
        actor_values = torch.add(actor_q, entropy, alpha=self._compute_temperature(share_done))
        return {"q": huber_loss(q, batch.targets.expand_as(q)), "actor": -actor_values.mean()}
