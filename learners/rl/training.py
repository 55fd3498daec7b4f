"""The training loop that all learners share. What differs between them is in `learners.rl.updates`.

Training runs in rounds on two threads. While one takes a round's gradient steps, the other simulates flights and makes
the next round's batches. They exchange data only between rounds, so the result does not depend on their timing.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from learners.rl.continuous import PairedSoftActorCritic
from learners.rl.experience import (
    AnySimulator,
    MultiStepReturns,
    ReplayBuffer,
    Rollout,
    get_input_scales,
    shape_rewards,
)
from learners.rl.policy import (
    LearningCurve,
    Weights,
    compute_action_scores,
    create_middle_action_weights,
    select_checkpoint,
)
from learners.rl.settings import Checkpoint, TrainingSettings
from learners.rl.updates import (
    Algorithm,
    Batch,
    DeepQLearning,
    DeepQLearningWithRewardNet,
    SoftActorCritic,
    SoftActorCriticWithV,
)

ALGORITHMS: dict[str, type[Algorithm]] = {
    "dqn": DeepQLearning,
    "drlb": DeepQLearningWithRewardNet,
    "sac": SoftActorCritic,
    "sac-with-v": SoftActorCriticWithV,
    "paired-sac": PairedSoftActorCritic,
}

# Two streams of random numbers from one seed.
TRAINING_STREAM = 0
EVALUATION_STREAM = 1

FLIGHT_COUNT = 128  # in a rollout; one step of them all costs a fraction of an update
ROUND_UPDATES = 10  # at most; the activations of so many batches still fit the processor's cache
CHECKPOINT_COUNT = 20  # enough to draw a curve; each costs a rollout

Losses = dict[str, float]  # by network


class TrainingResult(NamedTuple):
    """The result of a training."""

    weights: Weights  # of the checkpoint kept, which may be the initial policy
    curve: LearningCurve


@contextlib.contextmanager
def use_one_thread() -> Iterator[None]:
    """Limit PyTorch and BLAS to one thread: fastest for these networks, and reproducible on any number of cores."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


class Collector:
    """Runs training flights on `simulators`, keeps their transitions, and makes batches for `algorithm`."""

    def __init__(self, algorithm: Algorithm, simulators: Sequence[AnySimulator]) -> None:
        settings = algorithm.settings
        self._algorithm = algorithm
        self._simulators = simulators
        self._buffer = ReplayBuffer(settings.buffer_size, len(simulators[0].observation_names), algorithm.branch_count)
        self._returns = MultiStepReturns(settings.return_steps, settings.gamma)
        self._rollout = Rollout(simulators, FLIGHT_COUNT, algorithm.rng)

    def run_steps(self, weights: Weights, step_count: int, share_done: float) -> None:
        """Run `step_count` episodes of every flight with the policy `weights` and exploration, and store them."""
        algorithm = self._algorithm
        for _ in range(step_count):
            if self._rollout.done:
                self._rollout = Rollout(self._simulators, FLIGHT_COUNT, algorithm.rng)
            rollout = self._rollout
            observations = rollout.observations
            actions = algorithm.sample_actions(compute_action_scores(weights, observations), share_done)
            rewards = algorithm.compute_rewards(observations, actions, rollout.step(actions))
            rewards = shape_rewards(rewards, algorithm.settings.reward)
            for past in self._returns.add(observations, actions, rewards, rollout.done):
                self._buffer.add(
                    past.observations, past.actions, past.rewards, rollout.next_observations, past.discount
                )
            if rollout.done:
                algorithm.on_rollout_end(rollout)

    def collect_batches(self, weights: Weights, updates: range) -> tuple[list[Batch], list[Losses]]:
        """Run a step for each of `updates`, and return a batch for each, and the losses of any reward model."""
        algorithm, settings = self._algorithm, self._algorithm.settings
        share_done = updates.start / settings.updates
        self.run_steps(weights, len(updates), share_done)
        losses = [algorithm.update_reward_model(share_done) for _ in updates]
        transitions = self._buffer.sample(len(updates) * settings.batch_size, algorithm.rng)
        return algorithm.make_batches(transitions, share_done), losses


@use_one_thread()
def learn(
    settings: TrainingSettings,
    simulators: Sequence[AnySimulator],
    held_out: Sequence[AnySimulator],
    seed: int,
    report_progress: Callable[[int, int], None],
    callback: Callable[[Checkpoint], object],
) -> TrainingResult:
    """Train one policy, off-policy: for each update, one episode of many training flights is simulated.

    A training flight is a random window of a training log, with a random budget. An action changes its λ, from the
    second episode on. `rtbcore.training.simulator` has the details.

    Args:
        settings: The hyperparameters.
        simulators: One for each campaign. They differ only in their logs and their formulas' c.
        held_out: The same on other rows. Checkpoints are scored on these.
        seed: It determines the initial weights, the flights, the exploration and the batches.
        report_progress: Called periodically with the number of updates done and their total.
        callback: Called at each checkpoint.
    """
    rng = np.random.default_rng([seed, TRAINING_STREAM])
    observation_size = len(simulators[0].observation_names)
    algorithm = ALGORITHMS[settings.algorithm](settings, observation_size, settings.action_count, rng)
    networks = algorithm.networks
    collector = Collector(algorithm, simulators)
    checkpoints = set(np.linspace(0, settings.updates, CHECKPOINT_COUNT + 1).astype(int).tolist())
    curve: LearningCurve = []
    checkpoint_weights: list[Weights] = []

    def score_checkpoint(updates_done: int, weights: Weights, losses: list[Losses]) -> Checkpoint:
        curve.append((updates_done, evaluate_policy(algorithm, weights, held_out, seed)))
        checkpoint_weights.append(weights)
        return Checkpoint(*curve[-1], _average_losses(losses))

    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as worker:
        weights = networks.copy_policy_weights()
        # The initial policy, and the baseline to beat, needs no training.
        pending_scores = [worker.submit(score_checkpoint, 0, create_middle_action_weights(weights), [])]
        collector.run_steps(weights, simulators[0].episodes, 0)  # so that the first updates see all stages of a flight
        rounds = _plan_rounds(settings, checkpoints)
        updates = next(rounds)
        batches, losses = collector.collect_batches(weights, updates)
        for next_updates in itertools.chain(rounds, [range(0)]):
            collected = worker.submit(collector.collect_batches, weights, next_updates) if next_updates else None
            for index, batch in zip(updates, batches, strict=True):
                losses.append(algorithm.update(batch, index / settings.updates))
            weights = networks.copy_policy_weights()
            batches, reward_losses = collected.result() if collected else ([], [])
            if updates.stop % settings.target_period == 0:
                networks.update_target()
            if updates.stop in checkpoints:
                pending_scores.append(worker.submit(score_checkpoint, updates.stop, weights, losses))
                losses = []
            while pending_scores and (pending_scores[0].done() or not next_updates):
                callback(pending_scores.pop(0).result())
            losses += reward_losses
            report_progress(updates.stop, settings.updates)
            updates = next_updates

    best_weights = checkpoint_weights[select_checkpoint(curve)]
    best_weights[0] *= get_input_scales(simulators[0])[:, None]  # so that the policy takes unscaled observations
    return TrainingResult(best_weights, curve)


def _plan_rounds(settings: TrainingSettings, checkpoints: set[int]) -> Iterator[range]:
    """Yield the update indices of each round. A round ends at each of `checkpoints` and each target update too."""
    start = 0
    for stop in range(1, settings.updates + 1):
        if stop - start == ROUND_UPDATES or stop % settings.target_period == 0 or stop in checkpoints:
            yield range(start, stop)
            start = stop


def _average_losses(losses: list[Losses]) -> Losses:
    names = dict.fromkeys(name for update in losses for name in update)
    return {name: fmean(update[name] for update in losses if name in update) for name in names}


def evaluate_policy(algorithm: Algorithm, weights: Weights, simulators: Sequence[AnySimulator], seed: int) -> float:
    """Return the mean share of the optimum of the greedy policy `weights`, on flights that `seed` determines."""
    rollout = Rollout(simulators, FLIGHT_COUNT, np.random.default_rng([seed, EVALUATION_STREAM]))
    while not rollout.done:
        rollout.step(algorithm.select_best_actions(compute_action_scores(weights, rollout.observations)))
    return float(rollout.compute_shares_of_optimum().mean())
