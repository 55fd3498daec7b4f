"""Loading a campaign by name, from a pair of files or from one log; listing and removing named campaigns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from rtbcore.data.datasets.published import CAMPAIGNS
from rtbcore.data.datasets.synthetic import simulate
from rtbcore.data.find import find_campaigns, find_paired_campaign, validate_single_campaign
from rtbcore.data.logs.options import Reading, matches_column_name
from rtbcore.data.offers import select_offers, split_offers
from rtbcore.data.pooled import select_advertiser, validate_single_advertiser
from rtbcore.data.read import Data, get_label, read_log
from rtbcore.data.split import (
    ParsedSplit,
    Split,
    SplitTime,
    parse_split,
    resolve_train_fraction,
    split_entry,
    validate_no_split,
    validate_no_training_overlap,
)
from rtbcore.data.store import campaigns as store
from rtbcore.data.store.campaigns import Listing
from rtbcore.data.store.entry import Entry
from rtbcore.data.store.home import get_campaign_directory
from rtbcore.data.tables.schema import find_column_indices, format_names
from rtbcore.model.log import Campaign, Log
from rtbcore.utils.display import inherit_keyword_signature
from rtbcore.utils.errors import InputError

DEFAULT_PCTR_COLUMN = "pctr"  # refers to the campaign's own pCTRs, whatever their name in the file


def load_campaign(
    name: str | None = None,
    *,
    source: str | None = None,
    split: Split | None = None,
    timezone: str | None = None,
    train: Data | None = None,
    test: Data | None = None,
    log: Data | None = None,
    columns: Mapping[str, str] | None = None,
    per_impression: bool = False,
    micros: bool = False,
    time_unit: str | None = None,
    time_format: str | None = None,
    max_bad_rows: int = 0,
    advertiser: str | int | None = None,
    include_no_bids: bool = False,
    features: bool = True,
    needs_pctr: bool = True,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    note: Callable[[str], None] = Reading.note,
) -> Campaign:
    """Load a campaign to replay from exactly one of: `name`, `test` with `train`, or `log`.

    Args:
        name: A stored campaign, or else the synthetic campaign of that name. See `list_campaigns`.
        source: With `name`: "real" never falls back to a synthetic campaign, and "simulated" ignores real data.
        split: The fraction of a single log's rows to train on, such as 0.5 or "2/3", or the date or time at which the
            test log starts. The default is 1/2, or the split that a stored log's models were fitted to. AuctionNet's
            is between two periods. It is an error for data that has its own test log.
        timezone: The zone of a date in `split` that names none, if the log's times have zones. UTC by default.
        train: The training log, as a path or a DataFrame, or its `info.json`. Some agents need none.
        test: The log to replay.
        log: One log to split in two: a file, a directory or a glob. Or a directory or a zip that holds a campaign.
        columns: The header names of columns that are not recognised, such as {"price": "paid"}. An empty name
            leaves an optional column out. In a file with no header, a name is a position from 1. A stored campaign
            takes only "pctr", to bid on another of its columns.
        per_impression: The prices are for one impression, and not for a thousand.
        micros: Money is in millionths. It combines with `per_impression`.
        time_unit: "s", "ms", "us" or "ns", for times that are counted from any start.
        time_format: The `strptime` format of the times, for dates that are ambiguous.
        max_bad_rows: The number of malformed rows that may be skipped in each log. A note says how many were.
        advertiser: Whose rows, or whose campaign, to take from data that holds several. Such data is rejected
            without it. "all" pools the rows of all advertisers, and offers a request that they share once, to the
            row of highest value.
        include_no_bids: Also offer the requests on which a bid log made no bid.
        features: False skips the other columns, which is faster; shading and lookalike use them as features.
            A stored campaign always has its own.
        needs_pctr: False takes a log with no pCTRs too, which serves a price model and no replay.
        drop: The names of features to leave out.
        keep: The names of columns to keep as features, though they are named like an outcome or a row's id.
            They also keep the labels that would be withheld as personal data.
        note: Called with each remark on the reading, such as the column mapping. By default routine remarks are
            logged at level INFO, and the others at WARNING.

    Returns:
        The campaign, with both splits at the same scale. Its `source` says whether it is real or simulated.

    Example:
        load_campaign("3358")
        load_campaign(train="info.json", test="test.theta.txt")
        load_campaign(log="wins.csv", split="2/3", columns={"price": "paid"})
    """
    _validate_data_arguments(name, train, test, log)
    requested_split = None if split is None else parse_split(split, timezone)
    reading = Reading(
        columns=columns or {},
        per_impression=per_impression,
        micros=micros,
        time_unit=time_unit,
        time_format=time_format,
        max_bad_rows=max_bad_rows,
        advertiser=advertiser,
        include_no_bids=include_no_bids,
        features=features,
        needs_pctr=needs_pctr,
        drop=drop,
        keep=keep,
        note=note,
    )
    if name is not None:
        pctr = reading.columns.get("pctr") if store.is_stored(str(name)) and source != "simulated" else None
        has_other_columns = len(reading.columns) > (1 if pctr else 0)
        if has_other_columns or any((per_impression, micros, time_unit, time_format, max_bad_rows, drop, keep)):
            raise InputError(
                "`columns=`, `per_impression=`, `micros=`, `time_unit=`, `time_format=`, `max_bad_rows=`, `drop=` and "
                "`keep=` go with files, not with `name=CAMPAIGN`"
            )
        return _validate_advertisers(_load_by_name(str(name), source, requested_split, reading), reading)

    if source is not None:
        raise InputError("`source=` goes with `name=CAMPAIGN`; files are read as they are")
    if log is not None:
        found = find_campaigns(log, reading)
        validate_single_campaign(found, log)
        return _validate_advertisers(_split_offers(get_label(log), found[0].read(), requested_split, reading), reading)

    if test is None:
        raise InputError("`train=` needs `test=`; to split one file in two, give it as `log=`")
    validate_no_split(requested_split, "`test=` is already the test log")
    return _validate_advertisers(
        _split_offers(get_label(test), find_paired_campaign(train, test, reading).read(), None, reading), reading
    )


@inherit_keyword_signature(load_campaign)
def load_pctr_models(
    pctrs: Sequence[str],
    name: str | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    note: Callable[[str], None] = Reading.note,
    **options: Any,
) -> dict[str, Campaign]:
    """Load one campaign per column of `pctrs`, with that column as its pCTR and none of them as a feature.

    Args:
        pctrs: The columns' names. In a stored campaign, "pctr" is its own.
        name, columns, note, options: As for `load_campaign`.

    Returns:
        The campaigns by column, for `rtbcore.studies.compare_pctrs`.

    Example:
        load_pctr_models(["old", "new"], log="auctions.csv")
    """
    columns = Reading(columns or {}).columns
    for key in ("pctr", "value"):
        if columns.get(key):
            raise InputError(f'agents bid on the models that are compared; leave `columns={{"{key}": NAME}}` out')
    if name is not None and (not store.is_stored(str(name)) or options.get("source") == "simulated"):
        raise InputError(f"pCTR models come from a file or a stored campaign, and {name} names no real one")
    if note != Reading.note and len(pctrs) > 1:
        note = cache(note)  # Files are read once per model; the cache deduplicates the notes.
        note(f"The models are {', '.join(pctrs)}. Each is read as the pCTR in turn, and none is used as a feature.")

    def drop_model_columns(log: Log) -> Log:
        features = log.features.items()
        remaining_features = {key: feature for key, feature in features if not matches_column_name(key, pctrs)}
        return replace(log, features=remaining_features)

    models = {}
    for pctr in pctrs:
        campaign = load_campaign(name, columns={**columns, "pctr": pctr}, note=note, **options)
        train = drop_model_columns(campaign.train) if isinstance(campaign.train, Log) else campaign.train
        models[pctr] = replace(campaign, train=train, test=drop_model_columns(campaign.test))
    return models


def load_training(train: Data, reading: Reading) -> Campaign:
    """Return a campaign for training: all of `train`, read with the options `reading`, and an empty test log."""
    log = read_log(train, reading)
    return _validate_advertisers(select_offers(Campaign(get_label(train), train=log, test=log[:0]), reading), reading)


def list_campaigns() -> list[Listing]:
    """List the stored campaigns, then the synthetic campaigns that they do not replace.

    Returns:
        Each one's name, source and totals. A stored campaign that cannot be opened is listed with its `problem`.
    """
    return [_get_listing(name) for name in list_known_names()]


def remove_campaign(name: str) -> None:
    """Delete a stored campaign, even a damaged one. The files that it was imported from stay.

    Args:
        name: Its name in the store. If that is an iPinYou id, the name refers to the synthetic campaign again.
    """
    if not get_campaign_directory(name).exists():
        hint = "; a synthetic campaign takes no space and cannot be removed" if name in CAMPAIGNS else ""
        raise InputError(store.format_not_stored_error(name) + hint)
    store.delete_campaign(name)


def _split_offers(name: str, entry: Entry, split: ParsedSplit | None, reading: Reading) -> Campaign:
    """Return `entry` as the campaign `name`, divided at `split`, with the auctions that `reading` offers."""
    campaign = split_entry(name, entry, split)
    validate_no_training_overlap(campaign, entry)
    if entry.split and reading.advertiser is not None:  # Its models were fitted to the pooled rows.
        train, test = select_advertiser(name, campaign.train, campaign.test, str(reading.advertiser))
        assert test is not None
        return select_offers(Campaign(name, train, test), reading)
    if entry.test is not None:
        return select_offers(campaign, reading)
    assert isinstance(entry.train, Log)
    is_boundary_fixed = entry.split or isinstance(split, SplitTime)
    train_fraction = None if is_boundary_fixed else resolve_train_fraction(entry, split)
    return split_offers(campaign, entry.train, train_fraction, reading)


def _validate_advertisers(campaign: Campaign, reading: Reading) -> Campaign:
    if not reading.pools_advertisers:
        validate_single_advertiser(campaign)
    return campaign


def _validate_data_arguments(name: str | None, train: Data | None, test: Data | None, log: Data | None) -> None:
    argument_names = []
    if name is not None:
        argument_names.append("`name=CAMPAIGN`")
    if train is not None or test is not None:
        argument_names.append("`train=`/`test=`")
    if log is not None:
        argument_names.append("`log=`")
    if not argument_names:
        raise InputError("name the data: `name=CAMPAIGN`, `train=FILE` with `test=FILE`, or `log=FILE`")
    if len(argument_names) > 1:
        raise InputError(f"{' and '.join(argument_names)} each name the data; give only one")


def _load_by_name(name: str, source: str | None, split: ParsedSplit | None, reading: Reading) -> Campaign:
    advertiser = reading.advertiser
    if source not in (None, "real", "simulated"):
        raise InputError(f"`source=` is {source!r}, but must be real or simulated")
    stored_source = store.describe_campaign(name).source if source and store.is_stored(name) else None
    if source == "simulated" and stored_source != "simulated":
        return _load_synthetic(name, split, advertiser)
    if source == "real" and stored_source == "simulated":
        raise InputError(f"campaign {name} was simulated by AuctionNet, and has no real data; leave `source=` out")
    if store.is_stored(name):
        return _load_stored(name, split, reading)
    if name not in CAMPAIGNS:
        is_path_like = "/" in name or "." in name
        hint = "; a file goes with `log=`" if is_path_like else ""
        raise InputError(f"unknown campaign {name!r}; the known ones are {', '.join(list_known_names())}{hint}")
    if source == "real":
        raise InputError(f"the store has no real data for campaign {name}; get it with `rtb data fetch {name}`")
    return _load_synthetic(name, split, advertiser)


def _load_synthetic(name: str, split: ParsedSplit | None, advertiser: str | int | None) -> Campaign:
    if advertiser is not None:
        raise InputError(f"the simulated campaign {name} has no advertiser column, so leave `advertiser=` out")
    validate_no_split(split, f"the simulated campaign {name} already has a training and a test log")
    return simulate(name)


def _load_stored(name: str, split: ParsedSplit | None, reading: Reading) -> Campaign:
    advertiser = reading.advertiser
    entry = store.open_stored_entry(name)
    if pctr := reading.columns.get("pctr"):
        entry = _select_pctr_column(entry, pctr, name)
    for log in (entry.train, entry.test):
        if isinstance(log, Log):
            log.require_prices(f"campaign {name}")
    # Select the advertiser before splitting, as for a file, unless models were fitted to the pooled rows.
    if advertiser is not None and not entry.split:
        train, test = select_advertiser(name, entry.train, entry.test, str(advertiser))
        entry = entry._replace(train=train, test=test)
    campaign = _split_offers(name, entry, split, reading)
    if reading.needs_pctr and not (entry.has_pctr or entry.has_value):
        if campaign.test.features:
            raise InputError(f"campaign {name} has no pCTR yet; run `rtb ctr {name}` to fit one to its features")
        raise InputError(
            f"campaign {name} has no pCTR, and no features to fit one to; "
            'import it again with `columns={"pctr": NAME}`'
        )
    return campaign


def list_known_names() -> list[str]:
    """Return every name that `load_campaign` accepts, with the stored ones first."""
    stored = store.list_stored_names()
    return stored + [name for name in CAMPAIGNS if name not in stored]


def _get_listing(name: str) -> Listing:
    if store.is_stored(name):
        return store.describe_campaign(name)
    published = CAMPAIGNS[name]
    return Listing(name, "simulated", published.train, published.test)


def _select_pctr_column(entry: Entry, column: str, name: str) -> Entry:
    """Return `entry`, of the campaign `name`, with the feature `column` moved to its pCTR."""
    if column.lower() == DEFAULT_PCTR_COLUMN and entry.has_pctr:
        return entry

    def select_pctr_column(log: Log) -> Log:
        features = dict(log.features)
        names = list(features)
        indices = find_column_indices(names, column)
        if not indices:
            choices = [DEFAULT_PCTR_COLUMN] if entry.has_pctr else []
            choices += [other for other in names if _is_probability_column(features[other])]
            raise InputError(
                f"campaign {name} has no column {column!r}; those that can be pCTRs are: "
                f"{format_names(choices) or 'none'}. The one that was imported as the pCTR is called "
                f"{DEFAULT_PCTR_COLUMN}, and one that the import left out needs `keep=[NAME]` there"
            )
        pctr = features.pop(names[indices[0]])
        if not (isinstance(pctr, np.ndarray) and _is_probability_column(pctr)):
            raise InputError(f"campaign {name}: {column} is no pCTR, which is a decimal from 0 to 1 in every row")
        return replace(log, pctr=pctr, features=features)

    train = select_pctr_column(entry.train) if isinstance(entry.train, Log) else entry.train
    return entry._replace(train=train, test=None if entry.test is None else select_pctr_column(entry.test))


def _is_probability_column(feature: object) -> bool:
    if not (isinstance(feature, np.ndarray) and feature.dtype == np.float32):  # codes or tags
        return False
    return bool(((feature >= 0) & (feature <= 1)).all())
