"""Errors, compilation, atomic writes, threads, time zones and formatting."""
