"""Click statistics of the traffic that a log samples, and the calibration of its pCTRs.

Negative sampling keeps every click but only a fraction of the other rows, so each non-click represents several
auctions. A bid log has click labels only for its wins. All ratios of clicks to auctions, cost or pCTRs are here.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rtbcore.model.log import Campaign, Log, Summary
from rtbcore.model.values import has_unnormalized_values, normalize_campaign_values

MISCALIBRATION_Z_SCORE = 3  # Calibrated pCTRs exceed it in about one log of 400.


class Calibration(NamedTuple):
    """The predicted and the observed number of clicks."""

    predicted: float
    clicks: int

    @property
    def ratio(self) -> float | None:
        """Predicted over actual clicks; None without a click."""
        return self.predicted / self.clicks if self.clicks else None

    @property
    def is_miscalibrated(self) -> bool:
        """Whether the difference exceeds the sampling error of the click count."""
        # Anscombe transform: the root of a Poisson count plus 3/8 has a standard error near 1/2, even for small counts.
        difference = math.sqrt(self.clicks + 3 / 8) - math.sqrt(self.predicted + 3 / 8)
        return abs(difference) > MISCALIBRATION_Z_SCORE / 2


def compute_calibration(log: Log) -> Calibration:
    """Return the pCTR sum and the clicks of the labeled rows of `log`, both reweighted to the full traffic."""
    if not log.facts.has_clicks:
        return Calibration(0.0, 0)
    if log.won is not None:
        return Calibration(_sum_over_traffic(log, log.compute_logged_pctrs()), log.clicks)
    return Calibration(_sum_over_traffic(log, log.pctr, log.pctr_sum), log.clicks)


def mask_unknown_clicks(metric: Any, has_clicks: bool) -> Any:
    """Return `metric`, a number or array derived from clicks, or NaN in its shape unless `has_clicks`."""
    return metric if has_clicks else np.full(np.shape(metric), np.nan)


def select_known_clicks(log: Log) -> Log:
    """Return the rows of `log` that have a click label: a copy of the wins of a bid log, and otherwise all rows."""
    return log if log.won is None or log.won.all() else log.where(log.won.view(bool))


def count_labeled_rows(log: Log) -> int:
    """Return the number of rows of `log` that have a click label."""
    return len(log) if log.won is None else int(np.count_nonzero(log.won))


def estimate_ctr(split: Log | Summary) -> float:
    """Estimate the clicks per auction of the full traffic from `split`. Without a click, return the mean pCTR."""
    if isinstance(split, Summary):
        return split.clicks / split.auctions
    if not split.clicks:
        return split.pctr_sum / len(split)
    if split.is_bid_log:  # Its wins are a biased sample, but they measure the miscalibration of the pCTRs.
        return _estimate_total_clicks(split) / _sum_over_traffic(split, np.ones(len(split), np.uint8))
    non_clicks = len(split) - split.clicks
    return split.clicks / (split.clicks + non_clicks / split.facts.non_clicks_kept)


def estimate_cpc(split: Log | Summary) -> float:
    """Estimate the cost per click, in ticks, of winning the full traffic. `split` must have a click."""
    cost = split.cost if isinstance(split, Summary) else _sum_over_traffic(split, split.price, split.cost)
    return cost / (_estimate_total_clicks(split) if isinstance(split, Log) and split.is_bid_log else split.clicks)


def _estimate_total_clicks(bid_log: Log) -> float:
    """Estimate the clicks of winning every auction of `bid_log`: its pCTR sum, recalibrated on the wins."""
    ratio = compute_calibration(bid_log).ratio
    return _sum_over_traffic(bid_log, bid_log.pctr, bid_log.pctr_sum) / ratio if ratio else bid_log.clicks


def convert_to_agent_view(campaign: Campaign) -> Campaign:
    """Return `campaign` with the quantity that agents bid on in its `pctr` columns."""
    campaign = _adjust_pctr_for_sampling(campaign)
    return (
        normalize_campaign_values(campaign)
        if has_unnormalized_values(campaign.test) or has_unnormalized_values(campaign.train)
        else campaign
    )


def compute_test_calibration(campaign: Campaign) -> Calibration | None:
    """Return the calibration of the test log of `campaign` on its sampled rows, or None if it has no pCTRs."""
    test = _adjust_pctr_for_sampling(campaign).test
    return compute_calibration(test) if len(test.pctr) and test.facts.value_unit is None else None


def _adjust_pctr_for_sampling(campaign: Campaign) -> Campaign:
    """Return `campaign` with each pCTR conditioned on inclusion by the negative sampling of its test log.

    A replay treats the sampled rows as the full traffic, and a sampled row is more likely to be a click than its pCTR
    states. After this adjustment the value won equals the expected clicks, so agents and CPC caps compare clicks and
    pCTRs on one scale. Monetary values are scaled by the same factor.
    """
    sampling_rate = campaign.test.facts.non_clicks_kept
    if sampling_rate == 1:
        return campaign

    def adjust_log(log: Log) -> Log:
        inclusion_probability = log.pctr + (1 - log.pctr) * np.float32(sampling_rate)
        return replace(
            log,
            pctr=log.pctr / inclusion_probability,
            value=None if log.value is None else log.value / inclusion_probability,
            facts=replace(log.facts, non_clicks_kept=log.facts.non_clicks_kept / sampling_rate),
        )

    train = adjust_log(campaign.train) if isinstance(campaign.train, Log) else campaign.train
    return replace(campaign, train=train, test=adjust_log(campaign.test))


def undo_negative_sampling(log: Log, restore_row_count: bool) -> Log:
    """Restore the original click rate of `log`, so that a λ wins the same fraction of it as of the full traffic.

    If `restore_row_count`, non-clicks are repeated up to the original auction count, which a daily budget needs.
    Otherwise clicks are subsampled at the rate of the non-clicks.
    """
    sampling_rate = log.facts.non_clicks_kept
    if sampling_rate == 1:
        return log
    is_resampled = log.click == 0 if restore_row_count else log.click == 1
    repeats_per_row = 1 / sampling_rate if restore_row_count else sampling_rate
    # Rounding the cumulative counts instead of each row preserves the total.
    cumulative_counts = np.rint(np.arange(np.count_nonzero(is_resampled) + 1) * repeats_per_row)
    repeat_counts = np.ones(len(log), np.int64)
    repeat_counts[is_resampled] = np.diff(cumulative_counts)
    return replace(log.repeat_rows(repeat_counts), facts=replace(log.facts, non_clicks_kept=1.0))


def _sum_over_traffic(log: Log, column: np.ndarray, cached_sum: float | None = None) -> float:
    """Return the sum of `column`, reweighted to the full traffic. `cached_sum` is its unweighted sum, if known."""
    if log.facts.non_clicks_kept == 1:
        return float(column.sum(dtype=np.float64)) if cached_sum is None else cached_sum
    row_weights = np.where(log.click, 1.0, 1 / log.facts.non_clicks_kept)
    return float(column @ row_weights)
