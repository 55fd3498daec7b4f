"""A learner of your own: PPO with a Gaussian policy, on many training flights at once.

rtb compare --campaign 2259,2997,3358 --agent examples/my_learner.py:Ppo,lin,pid --budget 1/32,1/8 --seeds 3
"""

import gymnasium
import torch
from torch import nn

from rtbcore import param
from rtbcore.envs import EnvLearner, as_agent

FLIGHTS = 64  # stepped together
GAMMA = 0.5  # the regret already counts an episode's effect on the rest of the flight
ACTION_STD = 0.15  # the standard deviation of the exploration noise
CLIP = 0.2  # how far PPO lets an update move an action's probability


class Ppo(EnvLearner):
    rollouts: int = param(15, "batches of flights to learn from")
    learning_rate: float = param(3e-3, "Adam's")

    def learn(self, tasks, seed):
        envs = gymnasium.make_vec("rtbcore.envs:Bidding-v0", FLIGHTS, task=tasks, actions="continuous", drift=True)
        torch.set_num_threads(1)  # fastest for so small a network
        torch.manual_seed(seed)
        actor = nn.Sequential(nn.Linear(envs.single_observation_space.shape[0], 32), nn.Tanh(), nn.Linear(32, 1))
        optimizer = torch.optim.Adam(actor.parameters(), self.learning_rate)

        def policy(states):
            return torch.distributions.Normal(0.3 * actor(torch.as_tensor(states)), ACTION_STD, validate_args=False)

        for rollout in range(self.rollouts):
            states, actions, returns = collect_rollout(envs, policy, seed=(seed * self.rollouts + rollout) * FLIGHTS)
            advantages = returns - returns.mean(dim=1, keepdim=True)  # the other flights are the baseline
            advantages /= advantages.std()
            old_log_probs = policy(states).log_prob(actions).detach()
            for _ in range(8):
                ratios = (policy(states).log_prob(actions) - old_log_probs).exp()
                loss = -torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return as_agent(envs, lambda state: policy(state).mean.detach().numpy())


def collect_rollout(envs, policy, seed):
    """Run `policy` for one flight in each of `envs`. Return states, actions and returns, by episode and flight."""
    states, actions, returns = [], [], []
    state, _ = envs.reset(seed=seed)
    is_done = False
    while not is_done:
        states.append(torch.as_tensor(state))
        actions.append(policy(state).sample())
        state, reward, terminated, _, _ = envs.step(actions[-1].numpy())
        returns.append(torch.as_tensor(reward).float().clamp(-2, 2)[:, None])  # outliers must not dominate
        is_done = terminated.all()
    for t in reversed(range(len(returns) - 1)):
        returns[t] += GAMMA * returns[t + 1]
    return torch.stack(states), torch.stack(actions), torch.stack(returns)
