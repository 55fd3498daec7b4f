"""Reinforcement-learning bidders and click models. PyTorch is imported only for training."""

from learners.ctr.scores import with_lookalike, with_pctr, with_recalibrated_pctr
from learners.rl.agents import Dqn, Drlb, Learner, Sac, from_policy, train
from learners.rl.policy import Policy
from learners.rl.settings import Checkpoint

__all__ = [
    "Checkpoint",
    "Dqn",
    "Drlb",
    "Learner",
    "Policy",
    "Sac",
    "from_policy",
    "train",
    "with_lookalike",
    "with_pctr",
    "with_recalibrated_pctr",
]
