"""Discovery of campaigns in a file, a pair of files, a directory, a zip, a glob or a DataFrame."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from rtbcore.data.logs.campaigns import find_campaign_files, suggest_name
from rtbcore.data.logs.options import Reading
from rtbcore.data.read import Data, read_splits
from rtbcore.data.store.entry import Entry
from rtbcore.data.tables.listing import TableFiles, get_root, is_glob, list_files, report_files, select_table_files
from rtbcore.data.tables.schema import format_names
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

MAX_NAME_STEM_LENGTH = 40  # of the 60 in a campaign's name, which leaves space for an advertiser's id


class LazyCampaign(NamedTuple):
    """A campaign whose read is deferred, so that its name is validated first and only one is in memory at a time."""

    name: str  # derived from the path; empty if there is none
    read: Callable[[], Entry]


def find_campaigns(
    data: Data,
    reading: Reading,
    validate_name: Callable[[str], None] | None = None,
    progress: Progress = ignore_progress,
) -> list[LazyCampaign]:
    """Return the campaigns, at least one, in a file, a directory, a zip, a glob or a DataFrame.

    Args:
        data: A path or a DataFrame.
        reading: How to read it.
        validate_name: Called with each new advertiser of a raw iPinYou archive. It may raise to abort the read.
        progress: Called with the progress of reading such an archive.
    """
    if not isinstance(data, str | PathLike):
        return [_defer_reading("", read_splits, data, None, reading)]
    path = Path(data).expanduser()
    files = list_files(path)
    if files == [path]:  # neither a directory nor a zip
        return [find_paired_campaign(path, None, reading)]

    from rtbcore.data.datasets.ipinyou import is_archive, read_archive  # It loads pyarrow.

    if is_archive(files):
        readers = read_archive(path, files, reading, validate_name or (lambda name: None), progress)
        return [_defer_reading(name, build) for name, build in readers.items()]

    files_by_name = find_campaign_files(files, get_root(path))
    has_both_splits = any(pair.train and pair.test for pair in files_by_name.values())
    if not files_by_name or (is_glob(path) and not has_both_splits):
        log = select_table_files(path, files, reading)
        name_source = log.files[0] if len(files) == 1 else path
        return [_defer_reading(_derive_campaign_name(name_source, reading.advertiser), read_splits, log, None, reading)]

    requested = str(reading.advertiser)
    if requested in files_by_name:  # Here the advertiser selects files, not rows.
        files_by_name = {requested: files_by_name[requested]}
        reading = replace(reading, advertiser=None)
    if len(files) > 1:
        report_files(path, files, [file for pair in files_by_name.values() for file in chain(*pair)], reading)
    return [
        _defer_reading(
            name,
            read_splits,
            TableFiles(train, path) if train else None,
            TableFiles(test, path) if test else None,
            reading,
        )
        for name, (train, test) in files_by_name.items()
    ]


def find_paired_campaign(train: Data | None, test: Data | None, reading: Reading) -> LazyCampaign:
    """Return the campaign of `train` and `test`, named after `test`. Either may be None."""
    name = _derive_campaign_name(train if test is None else test, reading.advertiser)
    return _defer_reading(name, read_splits, train, test, reading)


def validate_single_campaign(campaigns: list[LazyCampaign], data: Data) -> None:
    """Raise `InputError` if `data` has more than one of `campaigns`."""
    if len(campaigns) > 1:
        names = format_names(campaign.name for campaign in campaigns)
        raise InputError(
            f"{data} holds several campaigns ({names}); choose one with `advertiser=`, "
            "or read the files as one log with a glob"
        )


def _defer_reading(name: str, read: Callable[..., tuple[Any, Any]], *arguments: Any) -> LazyCampaign:
    return LazyCampaign(name, lambda: Entry(*read(*arguments)))


def _derive_campaign_name(data: Data, advertiser: str | int | None) -> str:
    is_frame = hasattr(data, "columns")
    if is_frame:
        return ""
    name = suggest_name(get_root(Path(data).expanduser()).absolute() if isinstance(data, str | PathLike) else data)
    if name and advertiser is not None:
        return f"{name[:MAX_NAME_STEM_LENGTH]}-{advertiser}"
    return name
