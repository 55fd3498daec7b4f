"""Bidding inside hosts that own the request loop: `Live` for one process, and `Pacer` for any number."""

from rtbcore.live.live import Live
from rtbcore.live.pacer import Pacer

__all__ = ["Live", "Pacer"]
