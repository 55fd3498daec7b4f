"""Impressions and clicks by ad, from a caller's mapping or from a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rtbcore.utils.errors import InputError

MAX_COUNT = 10**15  # a float still counts this many exactly

Ad = Any  # an ad's name: a str or an int
CountsByAd = Mapping[Ad, tuple[int, float]]  # (impressions, clicks)


class Counts(NamedTuple):
    """How often an ad was shown and clicked. A platform may attribute a fraction of a conversion."""

    impressions: int
    clicks: float


@dataclass(frozen=True, eq=False)
class AdReport(Mapping[str, Counts]):
    """A mapping from each ad to its total counts, with the rows that `rank_ads` compares within strata.

    Attributes:
        totals: The mapping itself.
        ad_index: Each row's index into the keys.
        stratum: Each row's code for its values in the columns `adjusted_for`.
        amounts: Arrays by row: the impressions, the actions and, if the report has it, the cost.
        metric: The header of the column of actions.
        adjusted_for: The headers of the breakdown columns.
        design_effect: The factor by which correlated rows, such as those of one user, inflate the variance.
        names: The names of the ads whose keys are ids.
        groups: With the column `by`, the report of each of its values.
    """

    totals: dict[str, Counts]
    ad_index: np.ndarray
    stratum: np.ndarray
    amounts: np.ndarray
    metric: str
    adjusted_for: list[str]
    design_effect: float
    names: dict[str, str]
    groups: dict[str, AdReport] = field(default_factory=dict)

    def __getitem__(self, ad: str) -> Counts:
        return self.totals[ad]

    def __iter__(self) -> Iterator[str]:
        return iter(self.totals)

    def __len__(self) -> int:
        return len(self.totals)

    def __repr__(self) -> str:
        return f"AdReport({self.totals})"


def parse_counts(counts: CountsByAd) -> tuple[np.ndarray, np.ndarray]:
    """Validate `counts`, and return its impressions and its clicks as arrays in the order of its keys."""
    try:
        table = np.array(list(counts.values()), float).reshape(len(counts), 2)
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputError('counts must map each ad to (impressions, clicks), as in {"red": (9000, 90)}') from None
    impressions, clicks = table.T
    is_integer = (table == np.floor(table)).all(axis=1)
    is_valid = is_integer & (clicks >= 0) & (clicks <= impressions) & (impressions <= MAX_COUNT)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise InputError(
            f"the ad {list(counts)[index]!r} has {clicks[index]:g} clicks in {impressions[index]:g} impressions, "
            "but counts must be integers from 0 to 1e15, with no more clicks than impressions"
        )
    return impressions, clicks
