"""The figure that compares ad agents."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from learners.bandits.runs import AdRuns, find_best_ads
from rtbcore.figures.common import create_panels, escape_text
from rtbcore.intervals import compute_mean_interval

MAX_FIGURE_ADS = 15  # the capacity of a panel; only the best ads are shown
BAR_GROUP_WIDTH = 0.8  # as a fraction of the distance between ads
MAX_LABEL_LENGTH = 28  # in characters; longer labels would shrink the panel
MAX_HORIZONTAL_LABEL_LENGTH = 2  # in characters; longer labels would overlap, and are rotated


def runs_figure(
    results: Sequence[AdRuns], title: str = "Ad agents (SIMULATED clicks)", labels: Sequence[str] = ()
) -> Figure:
    """Plot each agent's cumulative CTR and regret, and its impressions by ad.

    Args:
        results: The result of `run_ads` for each agent, on the same ads.
        title: The figure's title.
        labels: The ads' names; by default their numbers.
    """
    figure, (ctr_axes, regret_axes, ad_axes) = create_panels(title, 3)
    for result in results:
        has_impressions = result.times > 0  # The CTR is undefined before the first impression.
        times = result.times[has_impressions]
        _draw_mean(ctr_axes, times, result.clicks[:, has_impressions] / times, result.agent, max_value=1)
        _draw_mean(regret_axes, times, result.regret[:, has_impressions], result.agent)
    ctr_axes.set(xlabel="impressions", ylabel="cumulative CTR")
    ctr_axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    ctr_axes.set_ylim(bottom=max(ctr_axes.get_ylim()[0], 0))  # Matplotlib's margin would extend below zero.
    regret_axes.set(xlabel="impressions", ylabel="regret, with its 95% interval")
    _draw_impressions(ad_axes, results, labels or [str(ad) for ad in range(len(results[0].rates))])

    lines, agents = ctr_axes.get_legend_handles_labels()
    figure.legend(lines, agents, loc="outside lower center", ncols=len(agents), frameon=False)
    return figure


def truncate_label(ad: str) -> str:
    """Return the axis label of `ad`. A long name is truncated in the middle, since names often differ at the ends."""
    half = MAX_LABEL_LENGTH // 2
    return escape_text(ad if len(ad) <= MAX_LABEL_LENGTH else f"{ad[:half]}…{ad[-half:]}")


def _draw_mean(
    axes: Axes, times: np.ndarray, by_run_and_time: np.ndarray, agent: str, max_value: float = math.inf
) -> None:
    """Plot the mean of `by_run_and_time` over runs, with its 95% interval clipped to [0, `max_value`]."""
    (line,) = axes.plot(times, by_run_and_time.mean(axis=0), label=agent)
    if len(by_run_and_time) > 1:
        low, high = np.array([compute_mean_interval(runs) for runs in by_run_and_time.T]).T.clip(0, max_value)
        axes.fill_between(times, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def _draw_impressions(axes: Axes, results: Sequence[AdRuns], labels: Sequence[str]) -> None:
    """Plot the mean impressions of the best ads as grouped bars, one bar per agent."""
    ads = find_best_ads(results[0].rates, MAX_FIGURE_ADS)
    group_starts = np.arange(len(ads)) - BAR_GROUP_WIDTH / 2
    bar_width = BAR_GROUP_WIDTH / len(results)
    for index, result in enumerate(results):
        centres = group_starts + (index + 0.5) * bar_width
        axes.bar(centres, result.ad_impressions.mean(axis=0)[ads], bar_width)

    axes.set(xlabel="ad" if len(ads) == len(labels) else f"the {len(ads)} best ads", ylabel="mean impressions")
    rotation = 90 if max(map(len, labels)) > MAX_HORIZONTAL_LABEL_LENGTH else 0
    axes.set_xticks(range(len(ads)), [truncate_label(labels[ad]) for ad in ads], rotation=rotation)
