"""Negative down-sampling: its rate, and whether it applies to the training split only or to both splits."""

from __future__ import annotations

import math
from dataclasses import replace

from rtbcore import Campaign, InputError, Log
from rtbcore.model.clicks import count_labeled_rows

CTR_DRIFT_STD = 0.2  # the typical change of the log click rate from a training to a test period
MIN_LOG_LIKELIHOOD_RATIO = math.log(50)  # the log likelihood ratio by which one hypothesis must beat the other


def set_down_sampling(campaign: Campaign, kept: float | None, sampled: str | None = None) -> Campaign:
    """Return a copy of `campaign` whose splits record their down-sampling rate, so that click counts are corrected.

    Args:
        campaign: The campaign. Unless `sampled` is given, its click rates must show which splits were sampled.
        kept: The fraction of non-clicks that were kept. With None, `campaign` is returned unchanged.
        sampled: The splits that were sampled: "train" or "both".
    """
    if sampled not in (None, "train", "both"):
        raise InputError(f"`sampled=` is {sampled!r}, but must be train or both")
    if kept is None:
        if sampled:
            raise InputError("`sampled=` requires `kept=RATE`")
        return campaign
    if not 0 < kept <= 1:
        raise InputError(f"`kept=` is {kept}, but the share of non-clicks kept must be above 0 and at most 1")

    train = campaign.train
    test = campaign.test
    if not isinstance(train, Log):
        if kept < 1 and sampled != "both":
            raise InputError(f"{campaign.name} has no training rows; if its test part was sampled, add `sampled=both`")
        return replace(campaign, test=_set_sampling_rate(test, kept))

    is_single_log = getattr(campaign, "split", None) is not None  # The store has one rate for a single log.
    if sampled is None:
        sampled = "both" if kept == 1 else _infer_sampled_splits(train, test, kept)
    if sampled is None and not is_single_log:
        raise InputError(
            f"{train.clicks:,} clicks in {len(train):,} training rows and {test.clicks:,} in {len(test):,} test rows "
            "don't show whether the test part was down-sampled too; add `sampled=train` or `sampled=both`"
        )
    if sampled == "train" and is_single_log:
        raise InputError(
            f"{campaign.name} is one log, but only its training rows seem down-sampled; import its parts with "
            "`train=` and `test=`, or add `sampled=both`"
        )
    test_kept = 1.0 if sampled == "train" else kept
    return replace(campaign, train=_set_sampling_rate(train, kept), test=_set_sampling_rate(test, test_kept))


def _set_sampling_rate(log: Log, kept: float) -> Log:
    return replace(log, facts=replace(log.facts, non_clicks_kept=kept))


def _infer_sampled_splits(train: Log, test: Log, kept: float) -> str | None:
    """Return "train" or "both" by a likelihood-ratio test on the click rates, or None if it is inconclusive.

    Sampling both splits leaves their click odds equal. Sampling only `train` multiplies its odds by 1 / `kept`.
    """
    train.require_clicks("`kept=`", "the training part")
    if not test.facts.has_clicks:
        return None
    log_odds_ratio = 0.0
    variance = CTR_DRIFT_STD**2
    for sign, log in ((1, train), (-1, test)):
        clicks = log.clicks + 0.5  # The continuity correction keeps the logarithm finite.
        non_clicks = count_labeled_rows(log) - log.clicks + 0.5
        log_odds_ratio += sign * math.log(clicks / non_clicks)
        variance += 1 / clicks + 1 / non_clicks
    log_likelihood_ratio = (log_odds_ratio**2 - (log_odds_ratio + math.log(kept)) ** 2) / (2 * variance)
    if abs(log_likelihood_ratio) < MIN_LOG_LIKELIHOOD_RATIO:
        return None
    return "train" if log_likelihood_ratio > 0 else "both"
