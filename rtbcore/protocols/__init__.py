"""Flights, budgets and calendar days: the configuration of a replay."""
