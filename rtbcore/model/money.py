"""Conversion between costs and money. Prices are CPM quotes, so a sum of prices is 1,000 times the spend."""

from typing import Any

IMPRESSIONS_PER_QUOTE = 1000


def to_money(cost: Any, scale: int = 1) -> Any:
    """Convert `cost`, a sum of prices in ticks or an array of them, to money, at `scale` ticks per price unit."""
    return cost / (IMPRESSIONS_PER_QUOTE * scale)


def to_ticks(money: Any, scale: int) -> Any:
    """Convert `money` to an unrounded cost in ticks, at `scale` ticks per price unit."""
    return money * IMPRESSIONS_PER_QUOTE * scale
