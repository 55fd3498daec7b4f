"""Gymnasium environments. `gymnasium.make("rtbcore.envs:Bidding-v0")` imports this, which registers them."""

import gymnasium

from rtbcore.envs.agent import EnvLearner, as_agent

__all__ = ["EnvLearner", "as_agent"]

gymnasium.register(
    "Bidding-v0",
    entry_point="rtbcore.envs.bidding:BiddingEnv",
    vector_entry_point="rtbcore.envs.vector:BiddingVectorEnv",
)
gymnasium.register("AdServer-v0", entry_point="rtbcore.envs.ads:AdServerEnv")
