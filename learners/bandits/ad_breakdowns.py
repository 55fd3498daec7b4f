"""Detects the breakdown columns of an ad report or log: those over which an ad's counts are split into rows.

A column is an array of codes from 0, one per row.
"""

from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np

from rtbcore.data.logs.leakage import MAX_CLICK_SHARE, compute_explained_entropy_share

MAX_LABELS = 24  # a column with more values, each of which belongs to one ad, holds ids
MAX_INTEGER_COLUMNS = 6  # that are searched for a report's key
MIN_STRATUM_ROWS = 20  # on average in a log; smaller strata have too few actions to compare ads
MAX_TABLE_FACTOR = 24  # entries of a lookup table per row, at five bytes each

Columns = Mapping[str, np.ndarray]


def combine_codes(first: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """Return a code for each row's combination of values in `first` and `others`. With `others`, no code is unused."""
    for codes in others:
        pairs = first.astype(np.int64) * (int(codes.max()) + 1) + codes
        if (max_pair := pairs.max()) < MAX_TABLE_FACTOR * len(pairs):  # A table is faster than sorting.
            is_used = np.zeros(max_pair + 1, bool)
            is_used[pairs] = True
            first = is_used.cumsum(dtype=np.int32).take(pairs) - 1
        else:
            first = np.unique(pairs, return_inverse=True)[1]
    return first


def count_distinct(first: np.ndarray, *others: np.ndarray) -> int:
    """Return the number of distinct combinations of the columns `first` and `others`."""
    return int(np.count_nonzero(np.bincount(combine_codes(first, others))))


def splits_ads(ad: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether the column `codes` has several values for one `ad`."""
    return count_distinct(ad, codes) > count_distinct(ad)


def is_shared(ad: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether at least half of the rows have a value in `codes` that occurs with several values of `ad`."""
    any_ad = np.zeros(codes.max() + 1, ad.dtype)
    any_ad[codes] = ad
    return bool((np.bincount(codes, ad != any_ad[codes]) > 0)[codes].mean() >= 0.5)


def is_id(ad: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether the column `codes` identifies the rows, or many units that each belong to one `ad`."""
    value_count = count_distinct(codes)
    return value_count == len(codes) or (value_count > MAX_LABELS and not is_shared(ad, codes))


def find_integer_key(ad: np.ndarray, labels: Columns, integers: Columns, amounts: np.ndarray) -> list[str]:
    """Return the columns of `integers`, if any, that complete `ad` and `labels` to a key of a report's rows.

    That tells a number such as a day from a metric. Rows that are equal in `amounts` too count as one.
    """
    key = combine_codes(ad, labels.values())
    if not integers or count_distinct(key) == len(key):
        return []
    row_count = count_distinct(key, *integers.values(), *encode_amounts(amounts))
    shared = [name for name, codes in integers.items() if is_shared(ad, codes)][:MAX_INTEGER_COLUMNS]
    for size in range(3):
        for names in sorted(combinations(shared, size), key=lambda names: sum(integers[one].max() for one in names)):
            if count_distinct(key, *(integers[name] for name in names)) == row_count:
                return list(names)
    return []


def encode_amounts(amounts: np.ndarray) -> list[np.ndarray]:
    """Return the impressions and the actions in `amounts` as columns of codes."""
    return [np.unique(values, return_inverse=True)[1] for values in amounts[:2]]


def select_log_breakdowns(ad: np.ndarray, is_click: np.ndarray, days: Columns, labels: Columns) -> list[str]:
    """Return the breakdowns among the `days` and `labels` of a log, as many as leave enough rows in each stratum.

    Days come first, and then the columns that are most associated with the `ad`, since only those can confound.
    """
    ordered = {**days, **dict(sorted(labels.items(), key=lambda item: -_compute_association(ad, item[1])))}
    max_strata = len(ad) / max(MIN_STRATUM_ROWS, 2 * count_distinct(ad))
    stratum = np.zeros_like(ad)
    selected = []
    for name, codes in ordered.items():
        if not splits_ads(ad, codes) or (name in labels and is_id(ad, codes)):
            continue
        refined = combine_codes(stratum, [codes])
        if stratum.max() < refined.max() < max_strata and not is_outcome(codes, is_click):
            stratum = refined
            selected.append(name)
    return selected


def is_outcome(codes: np.ndarray, is_click: np.ndarray) -> bool:
    """Return whether the column `codes` of a log depends on `is_click`, like a conversion or the time of a click."""
    varies_only_with_clicks = not is_click.all() and np.ptp(codes[~is_click]) == 0
    return varies_only_with_clicks or compute_explained_entropy_share(codes, is_click) > MAX_CLICK_SHARE


def compute_design_effect(ad: np.ndarray, stratum: np.ndarray, click: np.ndarray, cluster: np.ndarray) -> float:
    """Return the ratio of the cluster-robust variance of the differences between ads to that of independent rows.

    Args:
        ad: Each row's ad.
        stratum: Each row's stratum.
        click: Each row's click, as 0 or 1.
        cluster: Each row's cluster, such as its user.
    """
    cell = combine_codes(ad, [stratum])
    residual = click - (np.bincount(cell, click) / np.bincount(cell))[cell]
    shares = np.bincount(ad) / len(ad)

    def sum_squared_scores(cluster: np.ndarray) -> float:
        """Return Σ (residual sum of an ad in a cluster - the ad's share × residual sum of the cluster)²."""
        by_ad = np.bincount(combine_codes(cluster, [ad]), residual)
        total = np.bincount(cluster, residual)
        weighted = np.bincount(cluster, residual * shares[ad])
        return float(by_ad @ by_ad - 2 * total @ weighted + (total @ total) * (shares @ shares))

    independent = float(residual**2 @ (1 - 2 * shares[ad] + shares @ shares))
    return sum_squared_scores(cluster) / independent if independent > 0 else 1.0


def _compute_association(ad: np.ndarray, codes: np.ndarray) -> float:
    """Return the G statistic for the independence of the columns `ad` and `codes`, less its degrees of freedom."""

    def sum_n_log_n(column: np.ndarray) -> float:
        counts = np.bincount(column)
        return float(counts @ np.log(np.maximum(counts, 1)))

    joint = sum_n_log_n(combine_codes(ad, [codes])) + len(ad) * np.log(len(ad))
    return 2 * (joint - sum_n_log_n(ad) - sum_n_log_n(codes)) - float(ad.max()) * float(codes.max())
