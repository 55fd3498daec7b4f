"""Logs with several advertisers. A replay must select one, or an agent may train on one and bid for another."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rtbcore.data.logs.hashing import feature_code
from rtbcore.data.logs.options import ADVERTISER
from rtbcore.data.tables.schema import format_names, normalize_name
from rtbcore.model.bid_log import set_auction_types
from rtbcore.model.log import Campaign, Log, Summary
from rtbcore.model.personal_data import pseudonymize_name
from rtbcore.utils.errors import InputError


def validate_single_advertiser(campaign: Campaign) -> None:
    """Raise `InputError` if the two splits of `campaign` together have more than one advertiser."""
    logs = _get_nonempty_logs(campaign.train, campaign.test)
    names = _get_advertiser_names(logs)
    if len(names) > 1:
        description = f"several advertisers ({format_names(names)})"
    elif len(codes := _find_distinct_codes(logs)) > 1:
        description = f"{len(codes):,} advertisers"
    else:
        return
    raise InputError(
        f"{campaign.name} holds {description}, whose prices and click rates may differ; "
        'choose one with `advertiser=ID`, or pool them on purpose with `advertiser="all"`'
    )


def select_advertiser(
    name: str, train: Log | Summary | None, test: Log | None, advertiser: str
) -> tuple[Log | Summary | None, Log | None]:
    """Return `train` and `test` of the stored campaign `name` with only the rows of `advertiser`."""
    logs = _get_nonempty_logs(train, test)
    names = _get_advertiser_names(logs)
    if pseudonymize_name(advertiser) in names:
        advertiser = pseudonymize_name(advertiser)
    if names and advertiser not in names:
        raise InputError(f"campaign {name} has no advertiser {advertiser}, but {format_names(names)}")

    def select_rows(log: Log, split_label: str) -> Log:
        mask = _compute_advertiser_mask(log, advertiser)
        if mask is None:
            raise InputError(f"campaign {name} has no advertiser column, so leave `advertiser=` out")
        if not mask.any():
            raise InputError(
                f"advertiser {advertiser} has no auctions in {split_label} of campaign {name}; "
                "to give it a campaign of its own, import its file again with `advertiser=ID`"
            )
        selected_log = log if mask.all() else log.where(mask)
        if selected_log.first_price is not None:
            selected_log = set_auction_types(selected_log, selected_log.is_first_price)
        facts = replace(selected_log.facts, advertisers=(advertiser,))
        return replace(selected_log, advertiser=None, request=None, logged_advertiser=None, facts=facts)

    if isinstance(train, Log):
        train = select_rows(train, "the log" if test is None else "the training log")
    return train, None if test is None else select_rows(test, "the test log")


def _get_nonempty_logs(*splits: Log | Summary | None) -> list[Log]:
    return [split for split in splits if isinstance(split, Log) and len(split)]


def _get_advertiser_names(logs: list[Log]) -> set[str]:
    """Return the advertiser names that `logs` record, except the empty name."""
    return {name for log in logs for name in log.facts.advertisers or () if name}


def _find_advertiser_feature(log: Log) -> np.ndarray | None:
    """Return the advertiser feature of `log`, if any. Store format 1 records advertisers only as hashed codes."""
    if log.facts.advertisers is None:
        for name, feature in log.features.items():
            if normalize_name(name) in ADVERTISER.patterns and isinstance(feature, np.ndarray):
                return feature
    return None


def _find_distinct_codes(logs: list[Log]) -> set[int]:
    distinct: set[int] = set()
    for log in logs:
        codes = _find_advertiser_feature(log)
        if codes is not None:
            is_constant = codes.min() == codes.max()  # most are, and this is much faster than sorting
            distinct.update(np.unique(codes[:1] if is_constant else codes).tolist())
    return distinct - {0}  # the code of an empty cell


def _compute_advertiser_mask(log: Log, advertiser: str) -> np.ndarray | None:
    """Return the mask of the rows of `advertiser` in `log`, or None if `log` has no advertiser column."""
    if names := log.facts.advertisers:
        if log.advertiser is None or advertiser not in names:
            return np.full(len(log), advertiser in names)
        return log.advertiser == names.index(advertiser)
    codes = _find_advertiser_feature(log)
    if codes is None:
        return None
    return codes == feature_code(advertiser)
