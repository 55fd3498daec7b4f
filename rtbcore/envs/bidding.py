"""`Bidding-v0`: a reset starts a flight on the training log, and a step is one episode."""

from typing import Any

import numpy as np
from gymnasium import Env

from rtbcore.envs.agent import PolicyAgent, as_agent
from rtbcore.envs.core import BiddingCore, Campaigns, Info, convert_to_scalars
from rtbcore.training.controller import ChooseAction
from rtbcore.utils.display import inherit_keyword_signature


class BiddingEnv(Env[np.ndarray, Any]):
    """Simulates one training flight at a time. `BiddingCore` lists the options.

    Attributes:
        observation_names: The names of the observation's entries, in order.

    Example:
        >>> env = gymnasium.make("rtbcore.envs:Bidding-v0", campaign="2997", budget="1/8")
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    """

    @inherit_keyword_signature(BiddingCore)
    def __init__(self, campaign: Campaigns = None, render_mode: None = None, **options: Any) -> None:
        self.core = BiddingCore(campaign, **options)
        self.observation_names = self.core.observation_names
        self.observation_space = self.core.observation_space
        self.action_space = self.core.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Info]:
        """Start a flight, sampled with `seed`. The info's `source` says whether the log is real or simulated."""
        super().reset(seed=seed)
        observations, columns = self.core.reset([self.np_random])
        return observations[0], convert_to_scalars(columns)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        """Run one episode with `action`. A flight terminates after its last episode, and is never truncated."""
        observations, rewards, terminated, columns = self.core.step(action)
        return observations[0], rewards.item(), terminated, False, convert_to_scalars(columns)

    def agent(self, choose: ChooseAction) -> PolicyAgent:
        """Return an agent whose policy is `choose(observation)`. For a wrapped environment, use `as_agent`."""
        return as_agent(self, choose)
