"""The figure of a competition: prices, spend and scores by hour."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rtbcore.competition.standings import DayResult, Standings
from rtbcore.figures.common import create_panels, escape_text, get_line_style
from rtbcore.hindsight.frontier import compute_soft_score

HOURS_PER_DAY = 24
SLOT_GREYS = ("0.1", "0.45", "0.7")  # distinct from the agents' colours


def plot_competition(standings: Standings) -> Figure:
    """Plot `standings`, averaged over days and seeds, and for each agent over its advertisers."""
    figure, (price_axes, spend_axes, score_axes) = create_panels(standings.title, 3)
    contests = standings.day_results
    step_count = contests[0].spend.shape[1]
    hours = np.linspace(0, HOURS_PER_DAY, step_count + 1)
    _draw_prices(price_axes, standings, hours)

    agents = np.concatenate([contest.agents for contest in contests])
    spend_shares = np.concatenate([_compute_spend_shares(contest) for contest in contests])
    score_shares = np.concatenate([_compute_score_shares(contest) for contest in contests])
    for agent in standings.agents:
        for axes, shares in ((spend_axes, spend_shares), (score_axes, score_shares)):
            means = np.ma.masked_invalid(shares[agents == agent]).mean(axis=0)
            axes.plot(
                hours, np.ma.append(0, means), label=escape_text(agent), **get_line_style(agent, standings.agents)
            )
    for axes, label in ((spend_axes, "budget spent"), (score_axes, "cumulative score / the day's optimum")):
        axes.set(ylabel=label, ylim=(0, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in figure.axes:
        axes.set(xlabel="hour of the day", xticks=range(0, HOURS_PER_DAY + 1, 6))
    figure.legend(*score_axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _draw_prices(axes: Axes, standings: Standings, hours: np.ndarray) -> None:
    prices = np.ma.masked_invalid([contest.mean_price for contest in standings.day_results]).mean(axis=0)
    midpoints = (hours[:-1] + hours[1:]) / 2
    for slot, (price, grey) in enumerate(zip(prices, SLOT_GREYS, strict=True), start=1):
        axes.plot(midpoints, price, color=grey, label=f"slot {slot}")
    axes.set_ylabel("mean price of an impression")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="lower left")


def _compute_spend_shares(contest: DayResult) -> np.ndarray:
    """Return the fraction of the budget spent, by advertiser and step; NaN if the budget is 0."""
    budgets = np.array([advertiser.budget or np.nan for advertiser in contest.advertisers])
    return contest.spend.cumsum(axis=1) / budgets[:, None]


def _compute_score_shares(contest: DayResult) -> np.ndarray:
    """Return the cumulative score over the optimum, by advertiser and step; NaN if the optimum is 0."""
    targets = np.array([advertiser.max_cpc for advertiser in contest.advertisers])
    scores = compute_soft_score(contest.value.cumsum(axis=1), contest.spend.cumsum(axis=1), targets[:, None])
    return scores / np.where(contest.optimum > 0, contest.optimum, np.nan)[:, None]
