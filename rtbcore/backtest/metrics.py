"""Metrics and scores of a result, vectorized to serve both one replay and all pairs of a sweep."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rtbcore.auction.totals import Totals
from rtbcore.backtest.bounds import KnownClicks
from rtbcore.hindsight.fixed_lambda import SweepTotals
from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.model.clicks import mask_unknown_clicks
from rtbcore.model.log import convert_to_log_unit
from rtbcore.model.money import to_money

# Relative overruns of a CPC cap.
MAX_RANKED_OVERRUN = 0.02  # a run with a larger overrun is ranked separately from those within the cap
MIN_REPORTED_OVERRUN = 0.0005  # a smaller one would print as 0.0%
SUM_TOLERANCE = 1e-6  # relative difference between two sums of the same pCTRs; the kernel adds in float32


class Scores(NamedTuple):
    """AuctionNet's scores: scalars for a replay, arrays for the pairs of a sweep."""

    realized: Any  # from the sampled conversions
    expected: Any  # from the expected conversions, so free of sampling error


def compute_scores(flights: Iterable[Totals | SweepTotals], target_cpa: float) -> Scores:
    """Score the totals of each of `flights` separately and sum. `target_cpa` is in ticks per conversion."""
    flights = list(flights)
    return Scores(
        realized=sum(compute_soft_score(won.clicks, won.cost, target_cpa) for won in flights),
        expected=sum(compute_soft_score(won.value, won.cost, target_cpa) for won in flights),
    )


def compute_metrics(
    won: Totals | SweepTotals,
    auctions: int,
    budget: Any,
    optimum: Any,
    scale: int,
    max_cpc: float | None,
    has_clicks: bool,
    known_clicks: KnownClicks | None = None,
    value_is_money: bool = False,
    revenue: float | None = None,
    scores: Scores | None = None,
) -> dict[str, Any]:
    """Compute the metrics defined in docs/replay.md, elementwise if the arguments hold arrays.

    A ratio with a zero denominator is NaN.

    Args:
        won: The totals, in ticks.
        auctions: The row count of the test log.
        budget: The total budget of all flights, in ticks.
        optimum: The maximum value attainable with `budget`; or with `scores`, the maximum expected score.
        scale: Ticks per unit of the log's prices.
        max_cpc: The cap on spend per expected click, in money; or per unit of value, if that is money.
        has_clicks: Whether the test log has a click column. If not, the metrics derived from clicks are NaN.
        known_clicks: The wins that have a click label, if some have none.
        value_is_money: Whether agents bid on a value column.
        revenue: The realized revenue of the labeled wins, if known.
        scores: The scores under a soft cap. `share_of_optimum` then refers to the expected score.
    """
    labeled = known_clicks or won
    clicks = mask_unknown_clicks(won.clicks, has_clicks)
    value = _clip_rounding_error(won.value, optimum)
    objective = value if scores is None else _clip_rounding_error(scores.expected, optimum)
    cost = convert_to_log_unit(won.cost, scale)
    spend = to_money(won.cost, scale)
    labeled_spend = to_money(labeled.cost, scale)
    cpc = _divide(spend, value)
    optional: dict[str, Any] = {}
    if value_is_money:
        optional |= {"cpc": np.full_like(cpc, np.nan), "expected_roas": _divide(value, spend)}
    if revenue is not None:
        optional |= {"revenue": revenue, "roas": _divide(revenue, labeled_spend)}
    if scores is not None:
        optional |= {"score": mask_unknown_clicks(scores.realized, has_clicks), "expected_score": objective}
    return {
        "auctions": auctions,
        "impressions": won.impressions,
        "clicks": clicks,
        "cost": cost,
        "budget": convert_to_log_unit(budget, scale),
        "spend": spend,
        "share_of_budget": _divide(won.cost, budget),
        "ecpc": _divide(labeled_spend, clicks),
        "ecpi": _divide(spend, won.impressions),
        "win_rate": _divide(won.impressions, auctions),
        "ctr": _divide(clicks, labeled.impressions),
        "cpm": _divide(cost, won.impressions),
        "value": value,
        "optimum": optimum,
        "share_of_optimum": _divide(objective, optimum),
        "cpc": cpc,
        "cpc_overrun": _compute_overrun(spend, cpc, max_cpc),
    } | optional


def _clip_rounding_error(metric: Any, optimum: Any) -> np.ndarray:
    """Clip `metric` to `optimum` where it exceeds it by rounding error only."""
    is_close = np.isclose(metric, optimum, rtol=SUM_TOLERANCE, atol=0)
    return np.where(is_close, np.minimum(metric, optimum), metric)


def _divide(numerator: Any, denominator: Any) -> np.ndarray:
    denominator = np.asarray(denominator, np.float64)
    return np.asarray(numerator, np.float64) / np.where(denominator == 0, np.nan, denominator)


def _compute_overrun(spend: Any, cpc: np.ndarray, max_cpc: float | None) -> np.ndarray:
    """Return the relative excess of `cpc` over `max_cpc`: 0 if `spend` is 0, and NaN without a cap."""
    if max_cpc is None:
        return np.full_like(cpc, np.nan)
    return np.where(spend == 0, 0.0, np.maximum(cpc / max_cpc - 1, 0))
