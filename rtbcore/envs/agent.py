"""Adapters from a policy trained on `Bidding-v0` to an agent for replays and studies."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces

from rtbcore.agents.base import EpisodeAgent
from rtbcore.agents.fitting import prepare_agent
from rtbcore.agents.overlap import compute_row_hashes
from rtbcore.agents.parameters import switch
from rtbcore.agents.preparation import prepare_run
from rtbcore.agents.state import State
from rtbcore.agents.task import Task
from rtbcore.envs.core import BiddingCore, build_formula, validate_actions
from rtbcore.envs.wrappers import AnyEnv, WrapperStack, list_wrappers
from rtbcore.model.log import Campaign
from rtbcore.protocols.protocol import Protocol
from rtbcore.training.controller import LambdaController
from rtbcore.training.report import create_report_from_state
from rtbcore.training.simulator import SimulatorOptions
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError


class EnvPolicy(NamedTuple):
    """A trained policy, with the environment settings required to run it on another log."""

    choose: Callable[[Any], Any]  # maps one observation to one action, both outside the wrappers
    wrappers: WrapperStack | None
    options: SimulatorOptions
    explicit_c: float | None  # in the log's own unit
    action_space: spaces.Space[Any]  # inside the wrappers
    row_hashes: tuple[int, ...]  # of the training logs


class PolicyAgent(EpisodeAgent):
    """An agent that runs an environment's policy. λ₀, and c unless explicit, are fitted to the replayed campaign."""

    name = "policy"
    has_ceiling = True
    under_cap = "guard"

    shade: bool | None = switch("under first price, true bids the shaded bid and not the formula")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.policy: EnvPolicy | None = None
        self._last_observation = np.empty(0)

    def fit(self, task: Task) -> None:
        if self.policy is None:
            raise InputError("PolicyAgent.policy is None; create the agent with `as_agent`")
        self.training_row_hashes = frozenset(self.policy.row_hashes)
        formula = build_formula(task, self.policy.options.formula.name, self.policy.explicit_c)
        if self.lookalike is not None and formula != self.resolve_formula(task):
            raise InputError("with `lookalike`, the agent's `formula` and `c` must be those of its environment")
        self.set_formula(formula)
        if self.shade and task.rules.first_price:
            self.shading = task.shading()
        self.controller = LambdaController(task, self.shading or formula, self.policy.options)

    def act(self, state: State) -> float:
        if state.t > 0 and state.auctions == 0:
            # Without feedback λ is unchanged, but the environment still steps, which wrappers or policies may count.
            self._select_action(self._last_observation, state)
        return self.controller.act(state, lambda observation: self._select_action(observation, state))

    def _select_action(self, observation: np.ndarray, state: State) -> np.ndarray:
        self._last_observation = observation
        policy = self.policy
        assert policy is not None
        if policy.wrappers is None:
            action = policy.choose(observation)
        else:
            reports = create_report_from_state(state, self.controller.lam0)
            wrapped = policy.wrappers.transform_observation(observation, reports, is_first=state.t == 0)
            action = policy.wrappers.transform_action(policy.choose(wrapped))
        return validate_actions(action, 1, policy.action_space)


def as_agent(env: AnyEnv, choose: Callable[[Any], Any]) -> PolicyAgent:
    """Return an agent that bids with a policy trained on `env`. A replay rejects test rows that occur in `env`.

    Args:
        env: `Bidding-v0`, single or batched, inside any wrappers. The replay runs copies of the wrappers, so the
            policy receives the same observations as in training.
        choose: A function from one observation to one action, even if `env` is batched.

    Example:
        >>> agent = as_agent(env, lambda observation: model.predict(observation, deterministic=True)[0])
        >>> replay(load_campaign("3358"), agent, "1/8")
    """
    core = getattr(getattr(env, "unwrapped", None), "core", None)
    if not isinstance(core, BiddingCore):
        raise InputError(
            f"{env} is not Bidding-v0, single or natively batched; for a batch of single environments, pass one of them"
        )
    agent = PolicyAgent()
    agent.policy = EnvPolicy(
        # Deep-copying an agent would copy the model behind a bound method; a plain function is shared.
        choose=lambda observation: choose(observation),
        wrappers=WrapperStack(env) if list_wrappers(env) else None,
        options=core.simulators[0].options,
        explicit_c=core.explicit_c,
        action_space=core.action_space,
        row_hashes=tuple(row_hash for task in core.tasks for row_hash in compute_row_hashes(task.log)),
    )
    return agent


class EnvLearner(PolicyAgent):
    """Base class for custom learners. Define `learn`; a study calls it once for all budgets.

    Example:
        >>> class Mine(EnvLearner):
        ...     def learn(self, tasks, seed):
        ...         env = gymnasium.make("rtbcore.envs:Bidding-v0", task=tasks)
        ...         model = PPO("MlpPolicy", env, seed=seed).learn(50_000)
        ...         return as_agent(env, lambda observation: model.predict(observation, deterministic=True)[0])
    """

    trains = True

    def learn(self, tasks: list[Task], seed: int) -> PolicyAgent:
        """Train a policy, and return `as_agent(env, choose)`.

        Args:
            tasks: One for each campaign to train on, for the environment's `task=`. They have no test rows and
                no budget, so each flight samples its own budget.
            seed: The seed for all random numbers in training.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn(self, tasks, seed)")

    def fit(self, task: Task) -> None:
        if self.policy is None:
            self.policy = self._learn_policy([replace(task, budget=0)], task.seed)
        super().fit(task)

    def trained(
        self,
        campaign: Campaign,
        protocol: Protocol,
        seed: int,
        others: Sequence[Campaign] = (),
        progress: Progress = ignore_progress,
    ) -> Self:
        if self.policy is not None:
            return self
        tasks = [
            prepare_run(source, protocol, 0, self, seed=seed, progress=progress).task for source in others or [campaign]
        ]
        learners, learner_tasks = zip(*(prepare_agent(self, task) for task in tasks), strict=True)
        agent = copy.copy(self)
        agent.policy = learners[0]._learn_policy(list(learner_tasks), seed)
        return agent

    def _learn_policy(self, tasks: list[Task], seed: int) -> EnvPolicy:
        agent = self.learn(tasks, seed)
        if not isinstance(agent, PolicyAgent) or agent.policy is None:
            raise InputError(f"`learn` must return `as_agent(env, choose)`, not {type(agent).__name__}")
        return agent.policy
