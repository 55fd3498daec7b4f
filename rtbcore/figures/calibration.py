"""The calibration figures of a price model and of a click model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rtbcore.figures.common import create_panels
from rtbcore.intervals import Z_CRITICAL
from rtbcore.prices.quality import TrialBids

BIN_COUNT = 10  # quantile bins per curve
MODEL_STYLE = {"color": "C0", "marker": "o"}
POOLED_STYLE = {"color": "C1", "marker": "s", "linestyle": "--"}
TIER_COLORS = ("C2", "C4", "C3")  # by tercile of the predicted median price


def plot_win_rates(trial: TrialBids, title: str, bids_are_logged: bool) -> Figure:
    """Plot the observed against the predicted win rates of `trial`, and both against the bid by price tercile."""
    bids = "the logged bids" if bids_are_logged else "bids drawn from the training prices"
    figure, (calibration_axes, curve_axes) = create_panels(f"{title}, at {bids}", 2, width=5.2, height=4.2)
    _draw_calibration(calibration_axes, trial)
    _draw_win_curves(curve_axes, trial)
    return figure


def _draw_calibration(axes: Axes, trial: TrialBids) -> None:
    axes.plot([0, 1], [0, 1], color="grey", linewidth=1, label="calibrated")
    for label, win_probability, style in (
        ("price model", trial.win_probability, MODEL_STYLE),
        ("pooled histogram", trial.pooled_win_probability, POOLED_STYLE),
    ):
        bins = _assign_quantile_bins(win_probability, BIN_COUNT)
        predicted, observed = _average_by_bin(win_probability, bins), _average_by_bin(trial.won, bins)
        axes.plot(predicted, observed, markersize=4, label=label, **style)  # type: ignore[arg-type]
    axes.set(xlabel="predicted win rate", ylabel="observed win rate")
    axes.legend(frameon=False)


def _draw_win_curves(axes: Axes, trial: TrialBids) -> None:
    """Draw the win rate against the bid per price tercile, where a calibrated pooled histogram can still be biased."""
    tiers = _assign_quantile_bins(trial.median_price, len(TIER_COLORS))
    for tier in np.unique(tiers):
        tier_trial = TrialBids._make(column[tiers == tier] for column in trial)
        bins = _assign_quantile_bins(tier_trial.bid, BIN_COUNT)
        bid = _average_by_bin(tier_trial.bid, bins)
        label = f"observed, at an expected price of {np.median(tier_trial.median_price):,.6g}"
        axes.plot(bid, _average_by_bin(tier_trial.win_probability, bins), color=TIER_COLORS[tier])
        axes.plot(bid, _average_by_bin(tier_trial.won, bins), "o", color=TIER_COLORS[tier], markersize=4, label=label)
    bins = _assign_quantile_bins(trial.bid, BIN_COUNT)
    pooled = _average_by_bin(trial.pooled_win_probability, bins)
    axes.plot(_average_by_bin(trial.bid, bins), pooled, "--", color=POOLED_STYLE["color"], label="pooled histogram")
    axes.set(xlabel="bid", ylabel="win rate")
    model_legend_line = Line2D([], [], color="grey", label="price model")
    axes.legend(handles=[model_legend_line, *axes.get_legend_handles_labels()[0]], frameon=False, fontsize="small")


def _assign_quantile_bins(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the quantile bin index of each of `values`. Ties share a bin, so there may be under `bin_count` bins."""
    edges = np.quantile(values, np.arange(1, bin_count) / bin_count)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def _average_by_bin(values: np.ndarray, bins: np.ndarray) -> np.ndarray:
    return np.bincount(bins, values) / np.bincount(bins)


def plot_calibration(quality: Mapping[str, Any], title: str) -> Figure:
    """Plot a reliability diagram under `title`: the observed against the predicted click rate per decile."""
    predicted = np.array([decile["predicted"] for decile in quality["bins"]])
    observed = np.array([decile["actual"] for decile in quality["bins"]])
    clicks = np.array([decile["clicks"] for decile in quality["bins"]])

    figure, (axes,) = create_panels(title, 1)
    axes.plot(predicted, predicted, color="grey", linewidth=1, label="calibrated")
    has_click = clicks > 0  # a logarithmic axis cannot show a rate of 0
    rate = observed[has_click]
    factor = np.exp(
        Z_CRITICAL / np.sqrt(clicks[has_click])
    )  # the logarithm of a count n has a standard error of 1 / √n
    errors = [rate - rate / factor, rate * factor - rate]
    axes.errorbar(predicted[has_click], rate, errors, fmt="o", label="deciles with a click, 95% interval")

    axes.set(xscale="log", yscale="log", xlabel="predicted click rate", ylabel="observed click rate")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.legend(frameon=False)
    return figure
