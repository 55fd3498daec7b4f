"""Removal of personal data from category labels, the only cell texts in a `Log`. docs/data.md states the rule."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import compress, islice

import numpy as np

from rtbcore.model.log import CategoryLabels, Log

MIN_SEGMENT_ROWS = 20
MIN_SEGMENT_USERS = 5  # the k of k-anonymity
MIN_ID_COLUMN_VALUES = 10  # fewer unshared values are a category's tail, and no sign of a column of ids
MAX_SHORT_LABEL_LENGTH = 2  # an hour, a weekday or a country code identifies no one, however rare it is
MAX_SAMPLE_ROWS = 2**17  # a longer log is screened on a random sample, whose counts are lower bounds
USER_COLUMN_SAMPLE_LABELS = 50

# An IPv4 address, also masked or in a host name, but no version like Chrome/120.0.0.0; an IPv6, MAC or e-mail address.
USER_ADDRESS = re.compile(
    r"(?<![\d.])(?<![a-z]/)(\d{1,3}[.-]){3}(\d{1,3}|\*|x+)(?!\d)"
    r"|([\da-f]{1,4}:){5}|[\da-f]::|::[\da-f]|([\da-f]{2}-){5}[\da-f]{2}"
    r"|[\w+-](@|%40)[\w-]+\.\w",
    re.IGNORECASE,
)
# An address; a UUID; a URL with a query, a fragment or credentials; a formatted telephone number.
PERSONAL_IDENTIFIER = re.compile(
    rf"{USER_ADDRESS.pattern}"
    r"|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}"
    r"|[?&#;][\w.%-]+=|%3F[\w.-]+%3D|/\S*[?#@]\S"
    r"|\+\d([ ().-]{0,2}\d){7}|\d{3}[ ).-]{1,2}\d{3}[ .-]\d{4}",
    re.IGNORECASE,
)
# A long number, grouped or not, or a long token with a digit. It may identify a creative or a device alike.
OPAQUE_ID = re.compile(r"\d{6}|^(\d[ ()/.-]{0,2}){9,}$|(?=[a-z]*\d)[a-z\d]{12}", re.IGNORECASE)


def redact_personal_labels(log: Log, exempt_features: Collection[str] = (), exempt_advertisers: bool = False) -> Log:
    """Return `log` with only the labels that describe a segment of the traffic. A screened log is returned as it is.

    Args:
        log: The finished columns. Their codes do not change.
        exempt_features: The names of features that keep all their labels.
        exempt_advertisers: Whether advertisers keep names that `pseudonymize_name` would replace.
    """
    if log.facts.labels_are_screened:
        return log
    rows: slice | np.ndarray = slice(None)
    if len(log) > MAX_SAMPLE_ROWS and log.facts.category_labels:
        rows = np.sort(np.random.default_rng(0).choice(len(log), MAX_SAMPLE_ROWS, replace=False, shuffle=False))
    codes = {
        name: feature[rows]
        for name, feature in log.features.items()
        if name in log.facts.category_labels and isinstance(feature, np.ndarray) and feature.dtype.kind == "u"
    }
    labels = {name: log.facts.category_labels[name].decode() for name in codes}
    user_columns = [codes[name] for name in codes if _are_user_addresses(labels[name].values())]
    if log.user is not None:
        user_columns.append(log.user[rows])
    for name in codes.keys() - set(exempt_features):
        labels[name] = _select_segment_labels(labels[name], codes[name], user_columns)

    advertisers = log.facts.advertisers
    if advertisers and not exempt_advertisers:
        advertisers = tuple(map(pseudonymize_name, advertisers))
    value_texts = {name: CategoryLabels.from_mapping(label_by_code) for name, label_by_code in labels.items()}
    facts = replace(log.facts, category_labels=value_texts, advertisers=advertisers, labels_are_screened=True)
    return replace(log, facts=facts)


def pseudonymize_name(name: str) -> str:
    """Return `name`, or a hash of it if it contains a personal identifier such as an e-mail address."""
    if PERSONAL_IDENTIFIER.search(name):
        return f"hash-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name


def _are_user_addresses(labels: Collection[str]) -> bool:
    """Return whether most `labels` are network or e-mail addresses, so that their column distinguishes users."""
    sample = list(islice(labels, USER_COLUMN_SAMPLE_LABELS))
    return sum(bool(USER_ADDRESS.search(label)) for label in sample) > len(sample) / 2


def _select_segment_labels(
    label_by_code: Mapping[int, str], codes: np.ndarray, user_columns: list[np.ndarray]
) -> dict[int, str]:
    """Return the labels of the values in `codes` that many rows, and many users of each user column, share."""
    label_codes = np.array(list(label_by_code), np.uint32)
    row_counts = _count_occurrences(np.sort(codes), label_codes)
    is_shared = row_counts >= MIN_SEGMENT_ROWS
    has_many_users = np.zeros(len(label_codes), bool)
    for users in user_columns:
        has_user = users != 0
        pairs = np.sort(codes[has_user].astype(np.uint64) << 32 | users[has_user])
        user_counts = _count_occurrences(_drop_duplicates(pairs) >> 32, label_codes)
        has_many_users |= user_counts >= MIN_SEGMENT_USERS
        # A user column says nothing of a value on whose rows it is mostly missing, such as a browser without cookies.
        is_covered = 2 * _count_occurrences(pairs >> 32, label_codes) >= row_counts
        min_users = min(MIN_SEGMENT_USERS, len(_drop_duplicates(np.sort(users[has_user]))))
        is_shared &= ~is_covered | (user_counts >= min_users)

    # In a column of ids, most rows have an unshared value. The most frequent is not counted: it may be a bot's.
    top_count = row_counts[is_shared].max(initial=0)
    is_mostly_unshared = 2 * (row_counts[is_shared].sum() - top_count) < np.count_nonzero(codes) - top_count
    is_id_column = is_mostly_unshared and np.count_nonzero(~is_shared) >= MIN_ID_COLUMN_VALUES

    selected = {code: label for code, label in label_by_code.items() if len(label) <= MAX_SHORT_LABEL_LENGTH}
    for (code, label), users_are_many in compress(zip(label_by_code.items(), has_many_users, strict=True), is_shared):
        risk_factors = [not users_are_many, is_id_column, bool(OPAQUE_ID.search(label))]
        if sum(risk_factors) <= 1 and not PERSONAL_IDENTIFIER.search(label):
            selected[code] = label
    return selected


def _count_occurrences(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    return sorted_values.searchsorted(values, side="right") - sorted_values.searchsorted(values)


def _drop_duplicates(sorted_values: np.ndarray) -> np.ndarray:
    return np.append(sorted_values[:1], sorted_values[1:][sorted_values[1:] != sorted_values[:-1]])
