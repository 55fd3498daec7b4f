"""Scoring of campaigns: predicted or recalibrated pCTRs, and lookalike scores. Models see only the training split."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from learners.ctr.click_model import FOLD_COUNT, Scores, predict_log_odds, recalibrate_log_odds
from learners.ctr.down_sampling import set_down_sampling
from learners.ctr.feature_selection import filter_user_features, select_features
from learners.ctr.metrics import quality
from rtbcore import Campaign, InputError, Log
from rtbcore.data import has_imported_column, open_campaign, store_scores
from rtbcore.data.datasets.synthetic import SLOT_FEATURE, add_user_features
from rtbcore.data.scores import load_imported_pctrs
from rtbcore.data.split import Split
from rtbcore.model.clicks import count_labeled_rows
from rtbcore.utils.display import Progress, ignore_progress

__all__ = [
    "has_features",
    "quality",
    "restore_imported_pctrs",
    "score_stored_campaign",
    "with_lookalike",
    "with_pctr",
    "with_recalibrated_pctr",
]

MAX_LOG_ODDS = 60  # exp overflows a float32 at 88, and the down-sampling correction needs a margin
log_warning = logging.getLogger("learners.ctr").warning


def with_pctr(
    campaign: Campaign,
    *,
    kept: float | None = None,
    sampled: str | None = None,
    tags: bool = True,
    keep: Collection[str] = (),
    drop: Collection[str] = (),
    note: Callable[[str], None] = log_warning,
    progress: Progress = ignore_progress,
) -> Campaign:
    """Return a copy of `campaign` with pCTRs predicted from its features. The store is not changed.

    Args:
        campaign: Its training and test splits must share a feature. Features with target leakage are excluded.
        kept: The fraction of non-clicks that down-sampling kept. The pCTRs are corrected to the unsampled traffic.
            The default is the rate that the campaign records, or else 1.
        sampled: The splits that were down-sampled, "train" or "both". By default, inferred from their click rates.
        tags: Whether the model may use tags. Some tags nearly determine the click.
        keep: Features to use even if they seem to leak the click.
        drop: Features to exclude.
        note: Called with a message for each feature that leaks the click.
        progress: Called during fitting and scoring.
    """
    campaign = set_down_sampling(campaign, kept, sampled)
    train = _get_featured_training_log(campaign)
    feature_names = select_features(train, tags=tags, keep=keep, drop=drop, note=note)
    return _set_pctr(predict_log_odds(train, campaign.test, feature_names, progress, "pCTRs"), campaign)


def with_recalibrated_pctr(campaign: Campaign, *, kept: float | None = None, sampled: str | None = None) -> Campaign:
    """Return a copy of `campaign` with its pCTRs calibrated to the training clicks by Platt scaling.

    The order of the pCTRs is preserved, and no features are needed. `kept` and `sampled` are those of `with_pctr`.
    """
    campaign = set_down_sampling(campaign, kept, sampled)
    train = _get_training_log(campaign)
    if not len(train.pctr) or not len(campaign.test.pctr):
        raise InputError(f"{campaign.name} has no pCTRs to recalibrate")
    return _set_pctr(recalibrate_log_odds(train, campaign.test), campaign)


def with_lookalike(
    campaign: Campaign,
    *,
    tags: bool = True,
    keep: Collection[str] = (),
    drop: Collection[str] = (),
    note: Callable[[str], None] = log_warning,
    progress: Progress = ignore_progress,
) -> Campaign:
    """Return a copy of `campaign` with lookalike scores: each user's log odds of being among the training clickers.

    The model uses the features whose names refer to the user, or all if there are none. A synthetic campaign without
    users is given simulated users. The other arguments are those of `with_pctr`.
    """
    if campaign.is_synthetic and campaign.test.features.keys() <= {SLOT_FEATURE}:
        campaign = add_user_features(campaign)
    feature_names = select_features(_get_featured_training_log(campaign), tags=tags, keep=keep, drop=drop, note=note)
    return _fit_lookalike(feature_names, campaign, progress)


def score_stored_campaign(
    name: str,
    split: Split | None = None,
    *,
    kept: float | None = None,
    sampled: str | None = None,
    tags: bool = True,
    keep: Collection[str] = (),
    drop: Collection[str] = (),
    only_lookalike: bool = False,
    recalibrate: bool = False,
    force: bool = False,
    note: Callable[[str], None] = log_warning,
    progress: Progress = ignore_progress,
) -> Campaign:
    """Fit the pCTR and lookalike models on a stored campaign, store the scores and sampling rate, and return it.

    Imported lookalike scores are never replaced. A log with pCTRs and no features keeps its pCTRs, unless
    `recalibrate` or `force` is set. The arguments not listed are those of `with_pctr`.

    Args:
        name: The name of the stored campaign.
        split: The fraction of a single log's rows to train on, or the date at which its test split starts.
        only_lookalike: Keep the campaign's current pCTRs.
        recalibrate: Recalibrate the imported pCTRs instead of fitting on features. See `restore_imported_pctrs`.
        force: Replace pCTRs even if they were imported.
    """
    campaign = set_down_sampling(open_campaign(name, split), kept, sampled)
    if recalibrate or (len(campaign.test.pctr) and not has_features(campaign)):
        if only_lookalike or keep or drop:
            reason = "`recalibrate=True` uses none" if recalibrate else f"{name} has none in both its parts"
            raise InputError(f"`only_lookalike=True`, `keep=` and `drop=` need features, and {reason}")
        if recalibrate or force:
            return _recalibrate_stored(name, campaign)
        if kept is not None:
            store_scores(name, campaign)
        return campaign

    train = _get_featured_training_log(campaign)
    if only_lookalike and not len(campaign.test.pctr):
        raise InputError(f"{name} has no pCTRs yet, so leave `only_lookalike=True` out")
    if not only_lookalike and not force and has_imported_column(name, "pctr"):
        raise InputError(
            f"{name} came with its own pCTRs: `force=True` replaces them, and `only_lookalike=True` keeps them "
            "and measures them; `recalibrate=True` corrects them"
        )

    feature_names = select_features(train, tags=tags, keep=keep, drop=drop, note=note)
    pctr = None
    lookalike = None
    if not only_lookalike:
        campaign = _set_pctr(predict_log_odds(train, campaign.test, feature_names, progress, "pCTRs"), campaign)
        pctr = _get_column(campaign, "pctr")
    if not has_imported_column(name, "lookalike"):
        campaign = _fit_lookalike(feature_names, campaign, progress)
        lookalike = _get_column(campaign, "lookalike")
    store_scores(name, campaign, pctr=pctr, lookalike=lookalike)
    return campaign


def restore_imported_pctrs(name: str, split: Split | None = None) -> Campaign:
    """Undo recalibration: restore the imported pCTRs of the stored campaign `name`, and return it."""
    campaign = open_campaign(name, split)
    imported = Scores(*load_imported_pctrs(campaign))
    if isinstance(campaign.train, Log):
        store_scores(name, campaign, pctr=imported, own_pctr=imported)
        return _replace_column(campaign, "pctr", imported)
    return campaign  # Without training rows, they cannot have been recalibrated.


def has_features(campaign: Campaign) -> bool:
    """Return whether the training and test splits of `campaign` share a feature."""
    return bool(_find_shared_features(campaign))


def _recalibrate_stored(name: str, campaign: Campaign) -> Campaign:
    """Recalibrate the stored campaign `name` from its imported pCTRs, so that earlier fits have no effect."""
    _get_training_log(campaign)
    imported = Scores(*load_imported_pctrs(campaign))
    campaign = with_recalibrated_pctr(_replace_column(campaign, "pctr", imported))
    store_scores(name, campaign, pctr=_get_column(campaign, "pctr"), own_pctr=imported)
    return campaign


def _find_shared_features(campaign: Campaign) -> list[str]:
    if not isinstance(campaign.train, Log):
        return []
    return [name for name in campaign.train.features if name in campaign.test.features]


def _get_featured_training_log(campaign: Campaign) -> Log:
    """Return the validated training log of `campaign`, with only the features that the test log has too."""
    shared = _find_shared_features(campaign)
    if not shared:
        raise InputError(f"{campaign.name} has no features in both its parts to fit a model on")
    train = _get_training_log(campaign)
    return replace(train, features={name: train.features[name] for name in shared})


def _get_training_log(campaign: Campaign) -> Log:
    """Return the training log of `campaign`. Raise `InputError` if it has too few clicks or non-clicks for a fit."""
    train = campaign.train
    if not isinstance(train, Log):
        raise InputError(f"{campaign.name} has no training rows to fit a model on")
    train.require_clicks("fitting a pCTR or lookalike model", f"the training part of {campaign.name}")
    labelled_count = count_labeled_rows(train)
    non_clicks = labelled_count - train.clicks
    if min(train.clicks, non_clicks) < FOLD_COUNT:
        raise InputError(
            f"the training part of {campaign.name} has {train.clicks} clicks in {labelled_count:,} auctions; "
            f"a model needs at least {FOLD_COUNT} clicks and {FOLD_COUNT} non-clicks"
        )
    return train


def _set_pctr(log_odds: Scores, campaign: Campaign) -> Campaign:
    """Return `campaign` with pCTRs from `log_odds`, corrected in both splits for the training split's sampling."""
    kept = _get_training_log(campaign).facts.non_clicks_kept
    pctr = Scores(
        train=_correct_negative_sampling(log_odds.train, kept), test=_correct_negative_sampling(log_odds.test, kept)
    )
    return _replace_column(campaign, "pctr", pctr)


def _fit_lookalike(feature_names: list[str], campaign: Campaign, progress: Progress) -> Campaign:
    feature_names = filter_user_features(feature_names) or feature_names
    log_odds = predict_log_odds(
        _get_featured_training_log(campaign), campaign.test, feature_names, progress, "lookalike scores"
    )
    return _replace_column(campaign, "lookalike", log_odds)


def _correct_negative_sampling(log_odds: np.ndarray, kept: float) -> np.ndarray:
    """Convert `log_odds` to click probabilities in the unsampled traffic, which has 1 / `kept` times the non-clicks."""
    odds_against = np.exp(-log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))
    return 1 / (1 + odds_against / np.float32(kept))


def _get_column(campaign: Campaign, name: str) -> Scores:
    return Scores(train=getattr(campaign.train, name), test=getattr(campaign.test, name))


def _replace_column(campaign: Campaign, name: str, scores: Scores) -> Campaign:
    train: Any = campaign.train
    test: Any = campaign.test
    return replace(campaign, train=replace(train, **{name: scores.train}), test=replace(test, **{name: scores.test}))
