"""The agent contract: base classes, the task and state that an agent receives, fitting and loading."""
