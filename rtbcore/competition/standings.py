"""The result of a competition: a run for each advertiser, day and seed, and each agent's means with intervals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rtbcore.hindsight.frontier import compute_soft_score
from rtbcore.intervals import MIN_SIGN_FLIP_COUNT, compute_mean_interval
from rtbcore.model.market_day import Advertiser
from rtbcore.studies.estimates import classify_difference, compute_campaign_interval
from rtbcore.utils.display import escape_control_characters, render_html_table

if TYPE_CHECKING:
    import pandas as pd

SOURCE = "simulated"  # AuctionNet's files also come from a simulator, so every market is simulated


class DayResult(NamedTuple):
    """The result of one day with one seed. Amounts are in money; spend and value are expectations."""

    day: int
    seed: int
    auctions: int
    advertisers: Sequence[Advertiser]
    agents: Sequence[str]  # the agent's label, by advertiser
    spend: np.ndarray  # by advertiser and step
    total_spend: np.ndarray  # by advertiser; summed in ticks, so that rounding cannot exceed the budget
    value: np.ndarray  # by advertiser and step
    optimum: np.ndarray  # by advertiser
    mean_price: np.ndarray  # by slot and step; NaN where the slot was never sold

    def iter_runs(self) -> Iterator[dict[str, Any]]:
        """Yield a result row for each advertiser."""
        for advertiser_index, advertiser in enumerate(self.advertisers):
            spend = float(self.total_spend[advertiser_index])
            value = float(self.value[advertiser_index].sum())
            score = float(compute_soft_score(value, spend, advertiser.max_cpc))
            optimum = float(self.optimum[advertiser_index])
            yield {
                "source": SOURCE,
                "day": self.day,
                "seed": self.seed,
                "advertiser": advertiser.number,
                "category": advertiser.category,
                "agent": self.agents[advertiser_index],
                "budget": advertiser.budget,
                "max_cpc": advertiser.max_cpc,
                "spend": spend,
                "value": value,
                "score": score,
                "optimum": optimum,
                "share_of_optimum": score / optimum if optimum else None,
            }


@dataclass(frozen=True, repr=False)
class Standings:
    """The result of `compete`.

    Attributes:
        agents: The agents' labels.
        auction: "second" or "first" price.
        without_target: The agents that were not given their advertisers' cost targets.
        strategies: The agents written for AuctionNet's interface, which also reveals the prices of lost auctions.
        dynamics: The argument of `simulated_market`, or None for a market from any other source.
    """

    day_results: Sequence[DayResult]
    agents: Sequence[str]
    auction: str
    without_target: Sequence[str]
    strategies: Sequence[str]
    dynamics: str | None = None

    @cached_property
    def runs(self) -> list[dict[str, Any]]:
        """A row for each advertiser, day and seed. `budget`, `max_cpc` and `spend` are money."""
        return [run for runs in self._runs_by_result for run in runs]

    @cached_property
    def _runs_by_result(self) -> list[list[dict[str, Any]]]:
        return [list(result.iter_runs()) for result in self.day_results]

    @property
    def days(self) -> list[int]:
        """The numbers of the days played."""
        return list(dict.fromkeys(result.day for result in self.day_results))

    @property
    def seeds(self) -> int:
        """The number of seeds per day."""
        return max(result.seed for result in self.day_results) + 1

    @property
    def title(self) -> str:
        """A description of the market, for tables and figures."""
        first = self.day_results[0]
        days = "1 day" if len(self.days) == 1 else f"{len(self.days)} days"
        seeds = "1 seed" if self.seeds == 1 else f"{self.seeds} seeds"
        auctions = round(np.mean([result.auctions for result in self.day_results]))
        dynamics = f"; {self.dynamics} dynamics" if self.dynamics else ""
        return (
            f"SIMULATED market: {len(first.advertisers)} advertisers, {auctions:,} auctions a day, "
            f"{self.auction} price; {days}, {seeds}{dynamics}"
        )

    def frame(self) -> pd.DataFrame:
        """Return the runs as a table."""
        import pandas as pd

        return pd.DataFrame(self.runs)

    def summary(self) -> pd.DataFrame:
        """Return `summary_rows` as a table."""
        import pandas as pd

        return pd.DataFrame(self.summary_rows())

    def summary_rows(self) -> list[dict[str, Any]]:
        """Return a row for each agent, best first, with its means over its runs.

        The 95% intervals generalize over seeds, and from six days on over days. `gap` is the share of the optimum
        minus the best agent's, and `verdict` classifies it as "worse" or "unclear".
        """
        shares = {agent: self._compute_shares(agent) for agent in self.agents}
        ranking = sorted(shares, key=lambda agent: -shares[agent].mean())
        best = ranking[0]
        rows = []
        for agent in ranking:
            runs = [run for run in self.runs if run["agent"] == agent]
            gaps = shares[agent] - shares[best]
            gap_interval = None if agent == best else _compute_interval(gaps, lower_limit=-1)
            rows.append(
                {
                    "source": SOURCE,
                    "agent": agent,
                    "share_of_optimum": float(shares[agent].mean()),
                    "interval": _compute_interval(shares[agent], lower_limit=0),
                    "gap": float(gaps.mean()),
                    "gap_interval": gap_interval,
                    "verdict": None if agent == best else classify_difference(gap_interval),
                    "score": _average_metric(runs, "score"),
                    "optimum": _average_metric(runs, "optimum"),
                    "share_spent": _divide_or_none(_average_metric(runs, "spend"), _average_metric(runs, "budget")),
                    "share_lost_to_target": _divide_or_none(
                        _average_metric(runs, "value") - _average_metric(runs, "score"), _average_metric(runs, "value")
                    ),
                    "has_target": agent not in self.without_target,
                    "sees_lost_prices": agent in self.strategies,
                }
            )
        return rows

    def _compute_shares(self, agent: str) -> np.ndarray:
        """Return the share of the optimum of `agent`, by seed and day, excluding advertisers whose optimum is zero.

        Runs have equal weight, although their number varies by seed and day. So each entry is the linearized ratio
        estimator: the overall mean plus the sum of its runs' residuals divided by the mean run count.
        """
        shares_by_result = [
            [run["share_of_optimum"] for run in runs if run["agent"] == agent and run["optimum"]]
            for runs in self._runs_by_result
        ]
        sums = np.array([sum(shares) for shares in shares_by_result], float)
        counts = np.array([len(shares) for shares in shares_by_result])

        mean = sums.sum() / max(counts.sum(), 1)
        residuals = sums - mean * counts
        mean_count = counts.mean() or 1
        weighted = mean + residuals / mean_count
        return weighted.reshape(-1, self.seeds).T

    def __repr__(self) -> str:
        return escape_control_characters(f"<Standings of {', '.join(self.agents)} in a {self.title}>")

    def _repr_html_(self) -> str:
        keys = ["agent", "share_of_optimum", "score", "optimum", "share_spent", "verdict"]
        return render_html_table(self.title, keys, [[row[key] for key in keys] for row in self.summary_rows()])


def _compute_interval(values: np.ndarray, lower_limit: float) -> list[float] | None:
    """Return the interval of the mean of `values` (seeds × days), clipped to [`lower_limit`, 1].

    With fewer than `MIN_SIGN_FLIP_COUNT` days, the interval applies to those days only.
    """
    _, days = values.shape
    has_enough_days = days >= MIN_SIGN_FLIP_COUNT
    interval = compute_campaign_interval(values) if has_enough_days else compute_mean_interval(values.ravel())
    return None if interval is None else np.clip(interval, lower_limit, 1).tolist()


def _average_metric(runs: list[dict[str, Any]], key: str) -> float:
    return float(np.mean([run[key] for run in runs]))


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
