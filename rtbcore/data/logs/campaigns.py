"""Finds the campaigns in a directory or a zip by the names of its files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rtbcore.data.tables.listing import TABLE_EXTENSIONS, get_relative_path, is_data_file, remove_duplicate_files
from rtbcore.data.tables.sources import DECOMPRESSORS, Source, get_extension, get_uncompressed_name
from rtbcore.utils.errors import InputError

MAX_NAME_LENGTH = 60  # the longest that the store takes

Role = Literal["train", "test", "validation", "whole", "summary"]  # a "whole" log is named as no part
# Of two such words in a name, the one that comes first here counts.
ROLE_WORDS: dict[str, Role] = {
    "train": "train",
    "test": "test",
    "training": "train",
    "testing": "test",
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "holdout"), "validation"),
}
LOG_KINDS = ("theta", "log", "yzx")  # of several files with the same auctions, the first is the most useful
# Words in a file's name that say nothing of which campaign it holds.
GENERIC_WORDS = {
    *("train", "test", "info", "json", "zip"),
    *LOG_KINDS,
    *TABLE_EXTENSIONS,
    *(suffix.removeprefix(".") for suffix in DECOMPRESSORS),
}
# Generic words that are joined to a name by _ or -, as in theta_3358, may-train or train-00000-of-00002.
JOINED_GENERIC_WORD = re.compile(r"theta_|\d+-of-\d+|(^|[_-])(train|test)(?![^\W_])[_-]?", re.IGNORECASE)
ROLE_WORD = re.compile(rf"(^|[_.-])({'|'.join(ROLE_WORDS)})(?![^\W\d_])[_-]?", re.IGNORECASE)
# train_1.csv or train003.csv. The id of a campaign is longer, as in train_3358.csv.
NUMBERED_PART = re.compile(rf"({'|'.join(ROLE_WORDS)})[_-]?(\d\d?|0\d+)\.", re.IGNORECASE)
# What tells the shards of one log apart, and not campaigns: a date, or a number as in day3 or part-0001.
SHARD_NUMBER = re.compile(
    r"(?<![^\W_])(20\d\d[-_]?[01]\d|\d\d[-_]\d\d[-_]20\d\d|(date|day|hour|week|month|part|chunk|shard|batch|log)[-_]?\d)"
    r"[\d_T-]*",
    re.IGNORECASE,
)
DATE_DIRECTORIES = re.compile(r"/20\d\d(/\d\d?)+(?=/|$)")  # 2024/01/31


class CampaignFiles(NamedTuple):
    """The files to read for one campaign. Either part may have none."""

    train: list[Source]  # a log's, or a summary
    test: list[Source]


class _ClassifiedFile(NamedTuple):
    """A file, and what its path says of it."""

    file: Source
    role: Role
    campaign: str


def suggest_name(path: Source) -> str:
    """Return the campaign that a file's name, or else its directory's, suggests. "" if neither does.

    3358.theta.txt, test.theta_3358.txt and 3358/test.theta.txt all give 3358.
    """
    return _remove_generic_words(path.name) or _get_directory_name(Path(str(path)).parent)


def _remove_generic_words(name: str) -> str:
    words = re.split(r"[^\w-]+", JOINED_GENERIC_WORD.sub(".", name))
    kept = [word for word in words if word and word.lower() not in GENERIC_WORDS]
    return "-".join(kept)[:MAX_NAME_LENGTH].strip("-")


def find_campaign_files(files: Sequence[Source], root: Path) -> dict[str, CampaignFiles]:
    """Return each campaign's training and test files, by its name. Empty if `root` holds only one log."""
    named = _classify_by_name(files)
    if not any(map(_has_train_and_test, _group_by_campaign(named).values())):
        named = _classify_by_directory(files, root) or named
    campaigns = _group_by_campaign(named)
    if len(campaigns) > 1:
        campaigns.pop("all", None)  # make-ipinyou-data's copy of all the others
    if not any(map(_has_train_and_test, campaigns.values())):
        joined = _group_by_campaign([one._replace(campaign=_get_unsharded_name(one)) for one in named])
        if any(map(_has_train_and_test, joined.values())):
            campaigns = joined
        elif len(joined) == 1 and _are_shards(named):
            return {}
    chosen = {name: _select_best_files(campaigns[name]) for name in sorted(campaigns)}
    return {name: pair for name, pair in chosen.items() if pair.train or pair.test}


def _classify_by_directory(files: Sequence[Source], root: Path) -> list[_ClassifiedFile]:
    """Return the files in directories such as train/ and test/, or split=train/ and split=test/, if there are both."""
    named = []
    for file in files:
        directories = get_relative_path(file, root).split("/")[:-1]
        for depth, directory in reversed(list(enumerate(directories))):
            role = _find_role(directory)
            if role and is_data_file(file):
                has_own_name = _rank_kind(file) < len(LOG_KINDS) and not SHARD_NUMBER.search(file.name)
                own_name = _remove_generic_words(file.name) if has_own_name else ""
                named.append(
                    _ClassifiedFile(file, role, own_name or _get_directory_name(root.joinpath(*directories[:depth])))
                )
                break
    return named if _has_train_and_test(named) else []


def _classify_by_name(files: Sequence[Source]) -> list[_ClassifiedFile]:
    """Return the files whose names state their split. "dev" or "val" counts only beside a training file."""
    tables = [file for file in files if get_extension(file) in (*TABLE_EXTENSIONS, "json")]
    roles = [_find_role(get_uncompressed_name(file)) for file in tables]
    has_training_file = "train" in roles
    named = []
    for file, role in zip(tables, roles, strict=True):
        if get_uncompressed_name(file) == "info.json":
            named.append(_ClassifiedFile(file, "summary", suggest_name(file)))
        elif role and (role != "validation" or has_training_file) and is_data_file(file):
            named.append(_ClassifiedFile(file, role, _get_name_without_role(file)))
        elif _rank_kind(file) < len(LOG_KINDS) and is_data_file(file):
            named.append(_ClassifiedFile(file, "whole", suggest_name(file)))
    return named


def _find_role(name: str) -> Role | None:
    words = _split_words(name)
    return next((role for word, role in ROLE_WORDS.items() if word in words), None)


def _get_name_without_role(file: Source) -> str:
    if {"train", "test"} & set(_split_words(file.name)):
        return suggest_name(file)
    return _remove_generic_words(ROLE_WORD.sub(".", file.name)) or _get_directory_name(Path(str(file)).parent)


def _get_directory_name(directory: Path) -> str:
    return _remove_generic_words(directory.absolute().name)


def _get_unsharded_name(named: _ClassifiedFile) -> str:
    """Return the campaign of train_day1.csv, train2.csv or 2024-01-31/log.csv, if these are shards of a log."""
    if NUMBERED_PART.match(named.file.name) or not _remove_generic_words(ROLE_WORD.sub(".", named.file.name)):
        own_name = ""
    else:
        own_name = _remove_generic_words(SHARD_NUMBER.sub("", named.campaign).strip("_-"))
    return own_name or _get_directory_name(_get_base_directory(named.file))


def _get_base_directory(file: Source) -> Path:
    """Return the directory of `file`, without the directories that only divide a log: day3, site=a or 2024/01/31."""
    directory = Path(DATE_DIRECTORIES.sub("", Path(str(file)).absolute().parent.as_posix()))
    while "=" in directory.name or SHARD_NUMBER.fullmatch(directory.name):
        directory = directory.parent
    return directory


def _are_shards(named: Sequence[_ClassifiedFile]) -> bool:
    """Return whether the files have several names. Otherwise they may be one log in several kinds."""
    return len({one.campaign for one in named if one.role != "summary"}) > 1


def _group_by_campaign(named: Sequence[_ClassifiedFile]) -> dict[str, list[_ClassifiedFile]]:
    campaigns = defaultdict(list)
    for one in named:
        campaigns[one.campaign].append(one)
    return campaigns


def _has_train_and_test(named: Sequence[_ClassifiedFile]) -> bool:
    roles = {one.role for one in named}
    return bool(roles & {"train", "whole", "summary"}) and bool(roles & {"test", "validation"})


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _rank_kind(file: Source) -> int:
    """Return the index of the file's kind in LOG_KINDS. A file of no named kind comes last."""
    words = _split_words(file.name)
    for rank, kind in enumerate(LOG_KINDS):
        if kind in words:
            return rank
    return len(LOG_KINDS)


def _select_best_files(named: Sequence[_ClassifiedFile]) -> CampaignFiles:
    """Return both parts in one kind: the most useful that the test part comes in."""

    def get_files(role: Role) -> list[Source]:
        return [one.file for one in named if one.role == role]

    train = get_files("train") or get_files("whole")
    test = get_files("test")
    if train and not test:
        test = get_files("validation")
    best = min(map(_rank_kind, test or train), default=0)
    train = remove_duplicate_files([file for file in train if _rank_kind(file) == best])
    test = remove_duplicate_files([file for file in test if _rank_kind(file) == best])
    for part in (train, test):
        _validate_one_directory(part)
    if test and not train:
        train = remove_duplicate_files(get_files("summary"))
    return CampaignFiles(train, test)


def _validate_one_directory(part: Sequence[Source]) -> None:
    """Raise `InputError` for two versions of a `part`, such as v1/3358/train.txt and v2/3358/train.txt."""
    if len(set(map(_get_base_directory, part))) > 1:
        raise InputError(f"{part[0]} and {part[-1]} would be the same part of one campaign; import them one by one")
