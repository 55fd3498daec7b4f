"""Reinforcement learning: SAC, DQN and DRLB, their training loop and their policy files."""
