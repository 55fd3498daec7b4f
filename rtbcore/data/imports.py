"""Import of a user's logs, with their features, into the store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rtbcore.data.find import LazyCampaign, find_campaigns, find_paired_campaign, validate_single_campaign
from rtbcore.data.logs.options import Reading
from rtbcore.data.read import Data, get_label
from rtbcore.data.store import campaigns as store
from rtbcore.data.store.campaigns import Listing
from rtbcore.utils.display import Progress, ignore_progress, inherit_keyword_signature
from rtbcore.utils.errors import InputError


def import_campaigns(
    path: Data | None = None,
    *,
    train: Data | None = None,
    test: Data | None = None,
    name: str | None = None,
    force: bool = False,
    columns: Mapping[str, str] | None = None,
    per_impression: bool = False,
    micros: bool = False,
    time_unit: str | None = None,
    time_format: str | None = None,
    max_bad_rows: int = 0,
    advertiser: str | int | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    note: Callable[[str], None] = Reading.note,
    progress: Progress = ignore_progress,
    several: bool = True,
) -> list[Listing]:
    """Read logs once and keep them in the store, where `load_campaign` and the commands open them by name.

    Give either `path`, or `train` and `test`. Features are kept, and a pCTR is optional: `rtb ctr` can fit one.
    A log with no prices is stored as a click log, for click models only.
    No campaign becomes visible before all are written.

    Args:
        path: One log, which is stored whole and split when it is used: a file, a DataFrame, or a directory, a zip or
            a glob of its files. Or a directory or a zip with the raw iPinYou archive, or with the training and test
            files of any number of campaigns.
        train: The training log, as a path or a DataFrame, or its `info.json`.
        test: The log to replay.
        name: What to call the campaign, if the data holds just one. The default comes from the file's name.
        force: Replace stored campaigns of the same names.
        columns: The header names of columns that are not recognised, such as {"price": "paid"}. An empty name
            leaves an optional column out. In a file with no header, a name is a position from 1.
        per_impression: The prices are for one impression, and not for a thousand.
        micros: Money is in millionths. It combines with `per_impression`.
        time_unit: "s", "ms", "us" or "ns", for times that are counted from any start.
        time_format: The `strptime` format of the times, for dates that are ambiguous.
        max_bad_rows: The number of malformed rows that may be skipped in each log. A note says how many were.
        advertiser: Whose rows, or whose campaign, to take from data that holds several.
        drop: The names of features to leave out.
        keep: The names of columns to keep as features, though they are named like an outcome or a row's id.
            They also keep the labels that would be withheld as personal data.
        note: Called with each remark on the reading, such as the column mapping. By default routine remarks are
            logged at level INFO, and the others at WARNING.
        progress: Called with the number of files read of a raw iPinYou archive, and their total.
        several: Whether the data may hold more than one campaign.

    Returns:
        A listing of each campaign that was stored.

    Example:
        import_campaigns("wins.csv.gz", name="may", columns={"price": "paid"}, per_impression=True)
    """
    if path is not None and (train is not None or test is not None):
        raise InputError("give either one PATH, or `train=` and `test=`, but not both")
    data_arguments = [data for data in (path, test, train) if data is not None]
    if not data_arguments:
        raise InputError("name the data to import: PATH, or `train=FILE` with `test=FILE`")
    main_data = data_arguments[0]  # the one that error messages name
    reading = Reading(
        columns=columns or {},
        per_impression=per_impression,
        micros=micros,
        time_unit=time_unit,
        time_format=time_format,
        max_bad_rows=max_bad_rows,
        advertiser=advertiser,
        features=True,
        needs_pctr=False,
        needs_price=False,
        drop=drop,
        keep=keep,
        note=note,
    )

    # Validate each name before the slow read. Saving validates it again, under the lock.
    validate_name = partial(store.validate_name_available, force=force)
    if name is not None:
        validate_name(str(name))
    if path is None:
        campaigns = [find_paired_campaign(train, test, reading)]
    else:
        campaigns = find_campaigns(path, reading, validate_name if name is None else None, progress)

    if name is not None or not several:
        validate_single_campaign(campaigns, main_data)
    if name is not None:
        campaigns = [LazyCampaign(str(name), campaigns[0].read)]
    for campaign in campaigns:
        if not campaign.name:
            raise InputError(f"{get_label(main_data)} suggests no name for the campaign; give one with `name=`")
        validate_name(campaign.name)
    return _read_and_save(campaigns, force)


@inherit_keyword_signature(import_campaigns, without=["several"])
def import_campaign(path: Data | None = None, **options: Any) -> Listing:
    """Import the single campaign at `path`. `options` are those of `import_campaigns`."""
    (listing,) = import_campaigns(path, **options, several=False)
    return listing


def _read_and_save(campaigns: list[LazyCampaign], force: bool) -> list[Listing]:
    """Read and store `campaigns`: one before locking the store, or several in turn under the lock to save memory."""
    entries = ((campaign.name, campaign.read()) for campaign in campaigns)
    if len(campaigns) == 1:
        return store.save_entries(list(entries), force)
    return store.save_entries(entries, force)
