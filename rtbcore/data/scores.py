"""Opening a stored campaign for model fitting, and storing the model's score columns."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from rtbcore.data.split import Split, compute_split_fraction, parse_split, resolve_train_fraction, split_entry
from rtbcore.data.store import campaigns as store
from rtbcore.data.store.entry import IMPORTED_PCTR_COLUMN, ScoreColumn
from rtbcore.data.store.manifest import SplitName
from rtbcore.model.log import Campaign, Log, Summary
from rtbcore.utils.errors import InputError

Scores = tuple[np.ndarray, np.ndarray]  # (training scores, test scores)


@dataclass(frozen=True, eq=False)
class StoredCampaign(Campaign):
    """A campaign with the id of its import, and its training fraction."""

    edition: str = ""
    split: Fraction | None = None  # None if it was stored with its own test log


def open_campaign(name: str, split: Split | None = None) -> StoredCampaign:
    """Open a stored campaign for model fitting. Unlike `load_campaign`, this needs no pCTR and allows any split.

    Args:
        name: Its name in the store.
        split: The fraction of a single log's rows to train on, or the date at which the test log starts. The default
            is the recorded split, or else 1/2.

    Returns:
        The campaign to pass to `store_scores`. If it has no pCTR yet, those columns are empty.
    """
    if not store.is_stored(name):
        raise InputError(f"{store.format_not_stored_error(name)}; add it with `rtb data import`")
    entry = store.open_stored_entry(name)
    requested_split = None if split is None else parse_split(split)
    campaign = split_entry(name, entry, requested_split)
    train_fraction = resolve_train_fraction(entry, requested_split) if entry.test is None else None
    return StoredCampaign(name, campaign.train, campaign.test, edition=entry.edition, split=train_fraction)


def store_scores(
    name: str,
    campaign: Campaign,
    *,
    split: Split | None = None,
    pctr: Scores | None = None,
    lookalike: Scores | None = None,
    own_pctr: Scores | None = None,
) -> None:
    """Add a model's scores to a stored campaign, replacing any that those columns had.

    The campaign's split is recorded with them, so that no later test starts among rows that the model has seen.
    So is the negative sampling rate of its training log and its test log.
    If the campaign was replaced or removed since it was opened, this stores nothing and raises `InputError`.

    Args:
        name: Its name in the store.
        campaign: The result of `open_campaign`.
        split: Only a check: if given, it must be the split at which a single log was opened.
        pctr: A probability for each auction, as the pair (training scores, test scores).
        lookalike: Any finite number for each auction, as such a pair.
        own_pctr: The imported pCTRs, to keep beside those that replace them.

    Example:
        campaign = open_campaign("may", split="2/3")
        model = fit(campaign.train)
        store_scores("may", campaign, pctr=(model.predict(campaign.train), model.predict(campaign.test)))
    """
    if not isinstance(campaign, StoredCampaign):
        raise InputError("scores can be stored only for a campaign from open_campaign")
    if split is not None and campaign.split and _resolve_fraction(campaign, split) != campaign.split:
        raise InputError(f"the split is {split}, but campaign {name} was opened at {campaign.split}")

    columns = []
    if pctr is not None:
        columns += _build_score_columns(campaign, "pctr", pctr)
    if lookalike is not None:
        columns += _build_score_columns(campaign, "lookalike", lookalike)
    if own_pctr is not None:
        columns += _build_score_columns(campaign, IMPORTED_PCTR_COLUMN, own_pctr)
    train_fraction = str(campaign.split) if campaign.split else None
    store.save_scores(name, campaign.edition, columns, train_fraction, _get_sampling_rates(campaign))


def load_imported_pctrs(campaign: Campaign) -> Scores:
    """Return the imported pCTRs of `campaign`, from `open_campaign`, even if they have been recalibrated since."""
    if not store.has_imported_column(campaign.name, "pctr"):
        raise InputError(f"{campaign.name} has no pCTRs that came with its log")
    split_pctrs = store.open_imported_pctrs(campaign.name)
    pctr = np.concatenate(split_pctrs)
    test_start = len(pctr) - len(campaign.test)
    return pctr[:test_start], pctr[test_start:]


def _get_sampling_rates(campaign: StoredCampaign) -> dict[SplitName, float]:
    """Return the negative sampling rate of each stored split of `campaign`."""
    rates: dict[SplitName, float] = {}
    if isinstance(campaign.train, Log):
        rates["train"] = campaign.train.facts.non_clicks_kept
    if not campaign.split:  # a single log is stored whole, as the training split
        rates["test"] = campaign.test.facts.non_clicks_kept
    return rates


def _resolve_fraction(campaign: Campaign, split: Split) -> Fraction:
    """Return `split` as a fraction of the single log that `campaign` was split from."""
    logs = (campaign.train, campaign.test)
    log_times = [log.time for log in logs if isinstance(log, Log) and log.time is not None]
    times = np.concatenate(log_times) if log_times else None
    return compute_split_fraction(parse_split(split), times, campaign.test.facts.times_are_utc)


def _build_score_columns(campaign: StoredCampaign, column: str, scores: Scores) -> list[ScoreColumn]:
    """Return `scores` as the column named `column` of each non-empty stored split of `campaign`."""
    train_scores, test_scores = scores
    train = _parse_scores(column, train_scores, campaign.train)
    test = _parse_scores(column, test_scores, campaign.test)
    if campaign.split:  # a single log is stored whole
        return [ScoreColumn("train", column, np.concatenate([train, test]))]
    columns = [ScoreColumn("train", column, train), ScoreColumn("test", column, test)]
    return [candidate for candidate in columns if len(candidate.values)]


def _parse_scores(column: str, values: np.ndarray, split: Log | Summary | None) -> np.ndarray:
    values = np.asarray(values, np.float32)
    row_count = len(split) if isinstance(split, Log) else 0
    if values.shape != (row_count,):
        raise InputError(f"{column} has {values.size:,} values for {row_count:,} auctions")
    if column == "pctr" and not ((values >= 0) & (values <= 1)).all():
        raise InputError(f"pctr must be between 0 and 1, but ranges from {values.min():g} to {values.max():g}")
    if column == "lookalike" and not np.isfinite(values).all():
        raise InputError(f"lookalike must be finite, but has {values[~np.isfinite(values)][0]}")
    return values
