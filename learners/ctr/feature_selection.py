"""Feature selection for click models: the user's choices, target leakage, and the features that describe the user."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable

from rtbcore import InputError, Log
from rtbcore.data.logs.leakage import has_click_leakage
from rtbcore.model.clicks import select_known_clicks
from rtbcore.model.log import Tags

# Feature names are lower case, so "deviceType" is one word. This pattern matches such compound words.
USER_WORD_PATTERN = re.compile(
    r"(user|geo|audience)?(user|tag|segment|interest|region|city|cities|country|countries|device|browser|gender)s?"
    r"(id|type|name|code|agent|make|model|family|version|language|group|list|age|os|ip)?s?"
)
USER_NAMES = ("ip", "os", "age")  # only as a whole name: "ad_age" is not the user's
TAG_WORD_PATTERN = re.compile(r"(user)?tags?(id|list)?s?")


def select_features(
    train: Log, *, tags: bool, keep: Collection[str], drop: Collection[str], note: Callable[[str], None]
) -> list[str]:
    """Return the sorted names of the features of `train` to fit on. The other arguments are those of `with_pctr`."""
    kept = _resolve_feature_names(train, keep, "keep")
    dropped = _resolve_feature_names(train, drop, "drop")
    if conflicting := kept & dropped:
        raise InputError(f"`keep=` and `drop=` both name {', '.join(sorted(conflicting))}")
    if not tags:
        dropped |= {name for name in train.features if _is_tag_feature(train, name)} - kept
    names = sorted(train.features.keys() - dropped)  # Sorting makes the scores independent of column order.
    if not names:
        raise InputError("`drop=` leaves no feature" if drop else "the log has no features but tags")

    labelled_log = select_known_clicks(train)
    for name in [name for name in names if name not in kept and has_click_leakage(labelled_log, name)]:
        if isinstance(train.features[name], Tags):  # Published results on iPinYou use such a tag.
            note(f"Some tags in {name} occur only on clicked rows. They are used; `drop={name}` leaves them out.")
        else:
            note(
                f"Left out {name}: its values determine clicks (target leakage), so it seems known only after the bid. "
                f"If a bidder knows it before it bids, use `keep={name}`."
            )
            names.remove(name)
    if not names:
        raise InputError("every feature reveals the click; name any that a bidder knows with `keep=NAME`")
    return names


def filter_user_features(names: Iterable[str]) -> list[str]:
    """Return those of the feature `names` that describe the user."""
    return [name for name in names if name in USER_NAMES or _has_word(name, USER_WORD_PATTERN)]


def _is_tag_feature(log: Log, name: str) -> bool:
    return isinstance(log.features[name], Tags) or _has_word(name, TAG_WORD_PATTERN)


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word) for word in re.findall("[a-z]+", name.lower()))


def _resolve_feature_names(log: Log, names: Collection[str], parameter: str) -> set[str]:
    """Return the features of `log` in `names`, ignoring case. Errors cite the name `parameter`."""
    by_lower_case = {name.lower(): name for name in log.features}
    requested = [name.strip().lower() for name in ([names] if isinstance(names, str) else names)]
    for name in requested:
        if name not in by_lower_case:
            raise InputError(f"`{parameter}=` names {name!r}, but the features are {', '.join(log.features)}")
    return {by_lower_case[name] for name in requested}
