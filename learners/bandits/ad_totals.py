"""Finds the rows of an ad report that sum other rows. A label is a hint; the sums are the evidence."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from learners.bandits.ad_breakdowns import combine_codes
from learners.bandits.ad_cells import NOT_APPLICABLE
from rtbcore.data.tables.categories import Categories
from rtbcore.data.tables.dialect import TOTAL_LABEL

TOTAL_CELL = re.compile(rf"({TOTAL_LABEL.pattern})(\s*:.*)?", re.IGNORECASE)  # Google Ads writes "Total: Account"
# "Total Gym" may be an ad, so a row with such a word is left out only if it does sum other rows.
TOTAL_WORD = re.compile(r"total|gesamt|итог|всего|[计計]|^(all( ads| campaigns)?|overall|summa(ry)?)$", re.IGNORECASE)
ROUNDING = 0.01  # of a fractional count, per row


def find_total_rows(ads: Categories, labels: Sequence[Categories], counts: np.ndarray) -> np.ndarray:
    """Return the mask of the rows that hold totals or subtotals.

    Args:
        ads: Each row's ad.
        labels: The other columns that are not metrics.
        counts: The impressions and the actions, each by row.
    """
    is_unnamed = _match_rows(ads, NOT_APPLICABLE.__contains__)
    is_total = _match_rows(ads, TOTAL_CELL.fullmatch)  # An account's total also counts ads that are not listed.
    for column in labels if is_unnamed.any() else ():
        is_total |= is_unnamed & _match_rows(column, TOTAL_WORD.search)
    is_total |= _find_section_totals(is_unnamed | _match_rows(ads, TOTAL_WORD.search), is_total, counts)

    for column in [*labels, ads]:
        # A subtotal has the other labels of the rows that it sums, or else sums all rows of its ad.
        outer = np.zeros_like(ads.indices) if column is ads else ads.indices
        inner = combine_codes(outer, (other.indices for other in labels if other is not column))
        for group in (inner, outer) if labels else (outer,):
            for value in list(_find_total_values(column, group, ~is_total, counts)):
                has_value = column.indices == value
                # An ad that is not broken down has only its subtotal.
                is_total |= has_value & (np.bincount(outer, ~has_value & ~is_total) > 0)[outer]
    return is_total


def _match_rows(column: Categories, predicate: Callable[[str], object]) -> np.ndarray:
    return np.array([bool(predicate(name)) for name in column.names])[column.indices]


def _are_equal(counts: np.ndarray, sums: np.ndarray, row_counts: np.ndarray | int) -> np.ndarray:
    tolerance = np.minimum(ROUNDING * (row_counts + 1), 0.5)
    return (counts[0] > 0) & (counts[0] == sums[0]) & (np.abs(counts[1] - sums[1]) <= tolerance)


def _find_section_totals(is_hinted: np.ndarray, is_total: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the mask of the rows in `is_hinted` that sum the section above them, that below them, or all rows."""
    is_detail = ~(is_hinted | is_total)
    section = (~is_detail).cumsum()
    sums = np.array([np.bincount(section, values * is_detail) for values in counts])
    everything = counts[:, ~is_total].sum(axis=1, keepdims=True) - counts
    candidates = (sums[:, section - 1], sums[:, section], sums.sum(axis=1, keepdims=True), everything)
    return is_hinted & np.any([_are_equal(counts, one, len(section)) for one in candidates], axis=0)


def _find_total_values(column: Categories, group: np.ndarray, is_kept: np.ndarray, counts: np.ndarray) -> Iterator[int]:
    """Yield the values of `column` whose rows, among those in `is_kept`, sum the other rows of their `group`."""
    rows = np.flatnonzero(is_kept & (counts[0] > 0))
    if not len(rows):
        return
    group, value, counts = group[rows], column.indices[rows], counts[:, rows]
    other_count = np.bincount(group)[group] - 1
    other_sums = np.array([np.bincount(group, values)[group] for values in counts]) - counts
    is_sum = _are_equal(counts, other_sums, other_count)
    is_bound = (counts >= other_sums).all(axis=0) & (other_count > 0)
    checked, sums, bounds, proofs = (
        np.bincount(value, mask) for mask in (other_count > 0, is_sum, is_bound, is_sum & (other_count > 1))
    )
    for index in np.flatnonzero((checked > 0) & (np.maximum(sums, bounds) == checked)).tolist():
        name = column.names[index]
        is_hinted = name in NOT_APPLICABLE or TOTAL_WORD.search(name)
        # A platform may withhold the smallest rows, so a row that says "Total" or "All" need only bound the others.
        is_labelled = TOTAL_CELL.fullmatch(name) or name.lower() == "all"
        if is_labelled or (sums[index] == checked[index] and proofs[index] >= (1 if is_hinted else 2)):
            yield index
