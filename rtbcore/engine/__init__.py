"""Runs a fitted agent: on a log in a replay, or inside a host."""
