"""Metrics of a log's pCTRs: AUC, log loss and calibration."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rtbcore import Log
from rtbcore.model.clicks import compute_calibration, select_known_clicks
from rtbcore.stats.row_sampling import sample_column

CALIBRATION_BINS = 10
QUANTILE_SAMPLE_ROWS = 1_000_000  # enough for accurate quantiles, and avoids another full sort
# A pCTR of 0 on a click, or of 1 on a non-click, would make the log loss infinite.
MIN_PCTR = 1e-15
MAX_PCTR = 1 - 1e-7  # about the largest float32 below 1


def quality(log: Log, kept: float | None = None) -> dict[str, Any]:
    """Compute the AUC, the log loss and the calibration of a log's pCTRs.

    Args:
        log: Auctions with pCTRs and clicks, usually a test part.
        kept: The share of non-clicks that down-sampling left. Each counts 1 / kept times, as in the whole traffic.
            The default is the rate that the log records.

    Returns:
        The `auc`; the `log_loss`, in nats per row; the `calibration`, which is predicted over actual clicks; and
        `bins`, with the `predicted` and the `actual` click rate and the `clicks` of each decile of the pCTRs.
        The AUC is None unless there are both clicks and non-clicks, and the calibration is None without a click.
    """
    log.require_clicks("measuring pCTRs")
    log = select_known_clicks(log)
    if kept is not None:
        log = replace(log, facts=replace(log.facts, non_clicks_kept=kept))
    # One sort serves all metrics. scikit-learn's `roc_auc_score` and `log_loss` together take about seven times as
    # long, and its `calibration_curve` takes no weights. The tests use them as reference implementations.
    is_click = log.click.view(bool)
    pctrs = ValuesByClass(
        clicks=np.sort(log.pctr[is_click]), non_clicks=np.sort(log.pctr[~is_click]), kept=log.facts.non_clicks_kept
    )
    return {
        "auc": _compute_auc(pctrs),
        "log_loss": _compute_log_loss(pctrs),
        "calibration": compute_calibration(log).ratio,
        "bins": _compute_calibration_bins(pctrs, sample=sample_column(log.pctr, QUANTILE_SAMPLE_ROWS)),
    }


class ValuesByClass(NamedTuple):
    """Values for the clicks and the non-clicks of a log that kept the fraction `kept` of its non-clicks."""

    clicks: np.ndarray
    non_clicks: np.ndarray
    kept: float

    def count_rows(self) -> float:
        """Return the row count before down-sampling."""
        return len(self.clicks) + len(self.non_clicks) / self.kept

    def sum_weighted(self) -> float:
        """Return the sum of the values, weighted to undo the down-sampling."""
        return float(self.clicks.sum(dtype=np.float64) + self.non_clicks.sum(dtype=np.float64) / self.kept)


def _compute_auc(sorted_pctrs: ValuesByClass) -> float | None:
    """Return the probability that a click has a higher pCTR than a non-click, with ties counted as half."""
    clicks = sorted_pctrs.clicks
    non_clicks = sorted_pctrs.non_clicks
    if not len(clicks) or not len(non_clicks):
        return None
    below = np.searchsorted(non_clicks, clicks, "left")
    below_or_tied = np.searchsorted(non_clicks, clicks, "right")
    ranks = (below + below_or_tied) / 2
    return float(ranks.mean() / len(non_clicks))


def _compute_log_loss(pctrs: ValuesByClass) -> float:
    log_likelihood = ValuesByClass(
        clicks=np.log(pctrs.clicks.clip(min=MIN_PCTR), dtype=np.float64),
        non_clicks=np.log1p(-pctrs.non_clicks.clip(0, MAX_PCTR)),
        kept=pctrs.kept,
    )
    return -log_likelihood.sum_weighted() / log_likelihood.count_rows()


def _compute_calibration_bins(sorted_pctrs: ValuesByClass, sample: np.ndarray) -> list[dict[str, float]]:
    """Return the predicted and actual click rates in the quantile bins of `sample`. Tied pCTRs merge bins."""
    inner_quantiles = np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1]
    edges = np.unique(np.quantile(sample, inner_quantiles))

    def split_into_bins(pctrs: np.ndarray) -> list[np.ndarray]:
        return np.split(pctrs, np.searchsorted(pctrs, edges))

    bins = []
    for clicks, non_clicks in zip(
        split_into_bins(sorted_pctrs.clicks), split_into_bins(sorted_pctrs.non_clicks), strict=True
    ):
        in_bin = ValuesByClass(clicks, non_clicks, sorted_pctrs.kept)
        if row_count := in_bin.count_rows():
            bins.append(
                {
                    "predicted": in_bin.sum_weighted() / row_count,
                    "actual": len(clicks) / row_count,
                    "clicks": len(clicks),
                }
            )
    return bins
