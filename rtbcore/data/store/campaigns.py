"""Opening, listing and modifying stored campaigns.

A writer holds the store's one lock, prepares its change in a staging directory, and publishes it by renaming.
Readers take no lock, so a read-only store works, and a replay never waits for an import.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from rtbcore.data.store.entry import (
    IMPORTED_PCTR_COLUMN,
    Entry,
    ScoreColumn,
    map_imported_pctrs,
    open_entry,
    write_entry,
    write_scores,
)
from rtbcore.data.store.home import CAMPAIGN_NAME, get_campaign_directory, get_campaigns_directory, lock_staging_area
from rtbcore.data.store.manifest import MANIFEST, SplitName, SplitRecord, get_split_records, read_manifest
from rtbcore.model.log import (
    Auction,
    Log,
    SplitData,
    Summary,
    convert_to_log_unit,
    find_common_scale,
    has_auctionnet_data,
    rescale_ticks,
)
from rtbcore.model.personal_data import redact_personal_labels
from rtbcore.utils.errors import InputError


class Counts(NamedTuple):
    """The totals of one split of a campaign."""

    auctions: int
    clicks: int | Any  # None for a log with no click column; the published campaigns always have a count
    cost: int | float  # in the log's own price unit


class Listing(NamedTuple):
    """A campaign's metadata, as `rtb data list` shows it."""

    name: str
    source: Literal["real", "simulated"]
    train: Counts | None  # of the whole log, if it is a single one
    test: Counts | None
    problem: str | None = None  # why a stored campaign cannot be opened
    has_pctr: bool = True  # whether it has a pCTR
    has_prices: bool = True  # False for a click log, whose cost is given as 0
    has_value: bool = False  # whether it has a column of expected revenue to bid on
    auction: Auction | None = None  # of a bid log, whose cost is what its wins paid


def list_stored_names() -> list[str]:
    """Return the sorted names of all stored campaigns, including damaged ones."""
    return sorted(path.name for path in get_campaigns_directory().glob("*") if is_stored(path.name))


def is_stored(name: str) -> bool:
    """Return whether the store has the campaign `name`, which may be any string."""
    return bool(CAMPAIGN_NAME.fullmatch(name)) and get_campaign_directory(name).is_dir()


def format_not_stored_error(name: str) -> str:
    """Return the error message for the missing campaign `name`, with the names that are stored."""
    names = list_stored_names()
    contents = f"it has {', '.join(names)}" if names else "it is empty"
    return f"the store has no campaign {name!r} ({contents})"


def open_stored_entry(name: str) -> Entry:
    """Memory-map the stored campaign `name`. Retry if a concurrent import replaces it."""
    directory = get_campaign_directory(name)
    while True:
        manifest = read_manifest(directory)
        try:
            return open_entry(directory, manifest)
        except InputError:
            was_replaced = read_manifest(directory) != manifest
            if not was_replaced:
                raise


def describe_campaign(name: str) -> Listing:
    """Return the listing of the stored campaign `name`. If it cannot be opened, set `problem` instead of raising."""
    train = None
    test = None
    try:
        manifest = read_manifest(get_campaign_directory(name))
        train = _get_counts(manifest["train"], manifest["scale"])
        test = _get_counts(manifest["test"], manifest["scale"])
        entry = open_stored_entry(name)
    except (InputError, OSError) as error:
        return Listing(name, "real", train, test, problem=str(error))
    has_prices = all(split.facts.has_prices for split in (entry.train, entry.test) if isinstance(split, Log))
    replay_log = entry.train if entry.test is None else entry.test
    auction = replay_log.facts.auction if isinstance(replay_log, Log) else None
    return Listing(
        name,
        "simulated" if has_auctionnet_data(entry.train, entry.test) else "real",
        train,
        test,
        has_pctr=entry.has_pctr,
        has_prices=has_prices,
        has_value=entry.has_value,
        auction=auction,
    )


def has_imported_column(name: str, column: str) -> bool:
    """Return whether `column`, "pctr" or "lookalike", of the stored campaign `name` was imported, not fitted."""
    manifest = read_manifest(get_campaign_directory(name))
    has_column = any(column in split["columns"] for split in get_split_records(manifest))
    has_backup = column == "pctr" and IMPORTED_PCTR_COLUMN in manifest["made"]
    return has_backup or (has_column and column not in manifest["made"])


def open_imported_pctrs(name: str) -> list[np.ndarray]:
    """Return the imported pCTRs of each split of the stored campaign `name`, which must have some."""
    return map_imported_pctrs(get_campaign_directory(name), read_manifest(get_campaign_directory(name)))


def validate_name_available(name: str, force: bool) -> None:
    """Raise `InputError` if `name` is invalid, or is already stored and `force` is false."""
    if get_campaign_directory(name).exists() and not force:
        raise InputError(f"the store already has {name!r}; replace it with `force=True`, or choose another `name=`")


def save_campaign(name: str, train: Log | Summary | None, test: Log | None = None, *, force: bool = False) -> Listing:
    """Store real auctions that you hold in memory, so that `load_campaign` and the commands find them by name.

    Category labels that may be personal data are not stored, unless `keep=` named their column when it was read.

    Args:
        name: Up to 60 letters, digits and "_", with "-" or "." between them.
        train: The training log, its summary, or None. With no `test` it is the whole log, which is split when used.
        test: The log to replay.
        force: Replace a stored campaign of that name.

    Returns:
        The listing of what was stored.

    Example:
        save_campaign("june", Log.of(pctr, price, click))
    """
    validate_name_available(name, force)  # before the store is made or locked
    (listing,) = save_entries([(name, Entry(_copy_shallow(train), _copy_shallow(test)))], force)
    return listing


def save_entries(entries: Iterable[tuple[str, Entry]], force: bool) -> list[Listing]:
    """Store `entries`, pairs of a name and an entry. None is visible before all are written. `force` overwrites.

    `entries` may be lazy, so that only one at a time is in memory. Their logs are left without features.
    """
    with lock_staging_area() as staging:
        columns_directories = {}
        for name, entry in entries:
            validate_name_available(name, force)
            columns_directories[name] = _stage_entry(staging / name, entry)
            del entry  # Free its memory before the next is read.

        for name, columns_directory in columns_directories.items():
            directory = get_campaign_directory(name)
            if directory.exists():
                _replace_entry(directory, staging / name, columns_directory)
            else:
                (staging / name).rename(directory)
        return [describe_campaign(name) for name in columns_directories]


def save_scores(
    name: str,
    edition: str,
    scores: Iterable[ScoreColumn],
    train_fraction: str | None,
    non_clicks_kept: Mapping[SplitName, float],
) -> None:
    """Add `scores` to the campaign `name`, if it is still the `edition` that was scored. See `write_scores`."""
    directory = get_campaign_directory(name)
    with lock_staging_area() as staging:
        manifest = read_manifest(directory) if directory.exists() else None
        if manifest is None or manifest["edition"] != edition:
            raise InputError(f"campaign {name} was replaced or removed while it was scored; nothing was stored")
        for split_name, sampling_rate in non_clicks_kept.items():
            split = manifest[split_name]
            if split is not None and split["kind"] == "log":
                split["facts"]["non_clicks_kept"] = sampling_rate
        columns_directory = write_scores(staging, directory, manifest, scores, train_fraction)
        _replace_entry(directory, staging, columns_directory)


def delete_campaign(name: str) -> None:
    """Remove the campaign `name` with one rename. Its files are deleted with the staging directory."""
    directory = get_campaign_directory(name)
    with lock_staging_area() as staging:
        if directory.exists():  # Another process may have removed it.
            directory.rename(staging)


def _copy_shallow(split: SplitData) -> SplitData:
    """Return a copy of `split` that shares its columns, so that `save_entries` can clear its features."""
    return replace(split, features=dict(split.features)) if isinstance(split, Log) else split


def _get_counts(split: SplitRecord | None, scale: int) -> Counts | None:
    if split is None:
        return None
    clicks = split["clicks"] if split["facts"].get("has_clicks", True) else None  # a summary has no facts
    return Counts(split["auctions"], clicks, convert_to_log_unit(split["cost"], scale))


def _stage_entry(staging: Path, entry: Entry) -> Path:
    """Write `entry` to `staging`, with screened labels and a common scale. Return its columns directory."""
    replay_log = entry.train if entry.test is None else entry.test
    if not isinstance(replay_log, Log) or not len(replay_log):
        raise InputError("a campaign needs auctions to replay: add a test log (`test=`)")
    scale = find_common_scale(entry.train, entry.test)
    train = rescale_ticks(_redact_split_labels(entry.train), scale, staging.name)
    test = rescale_ticks(_redact_split_labels(entry.test), scale, staging.name)
    return write_entry(staging, Entry(train, test), scale)


def _redact_split_labels(split: SplitData) -> SplitData:
    return cast(SplitData, redact_personal_labels(split)) if isinstance(split, Log) else split


def _copy_permissions(directory: Path, manifest: Path, columns_directory: Path) -> None:
    """Copy the permissions of the files in `directory` to their replacements, `manifest` and `columns_directory`."""
    if (directory / MANIFEST).is_file():
        shutil.copymode(directory / MANIFEST, manifest)
    for old_columns in filter(Path.is_dir, directory.iterdir()):
        for new_path in columns_directory.iterdir():
            if (old_columns / new_path.name).exists():
                shutil.copymode(old_columns / new_path.name, new_path)
        shutil.copymode(old_columns, columns_directory)


def _replace_entry(directory: Path, staging: Path, columns_directory: Path) -> None:
    """Move `columns_directory` into `directory`, then swap the manifest, since directories cannot swap atomically."""
    _copy_permissions(directory, staging / MANIFEST, columns_directory)
    columns_directory.rename(directory / columns_directory.name)
    (staging / MANIFEST).replace(directory / MANIFEST)
    for old_path in directory.iterdir():
        if old_path.name not in (columns_directory.name, MANIFEST):
            shutil.rmtree(old_path, ignore_errors=True)  # Windows keeps files that a replay has mapped
