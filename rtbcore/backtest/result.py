"""The result of a replay: its totals by episode and by day, and the metrics derived from them."""

from __future__ import annotations

import math
from collections.abc import Iterator, KeysView
from dataclasses import dataclass
from datetime import date, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.parameters import scale_param_values
from rtbcore.auction.totals import Totals
from rtbcore.backtest.bounds import Estimate, KnownClicks
from rtbcore.backtest.breakdown import compute_breakdown, group_auctions
from rtbcore.backtest.margins import is_inventory_exhausted
from rtbcore.backtest.metrics import Scores, compute_metrics, compute_scores
from rtbcore.backtest.trace import Trace
from rtbcore.model.clicks import Calibration, mask_unknown_clicks
from rtbcore.model.log import convert_to_log_unit
from rtbcore.model.money import to_money
from rtbcore.protocols.protocol import Protocol, format_protocol
from rtbcore.utils.display import escape_control_characters, format_sources, render_html_table
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import SECOND, find_zone

if TYPE_CHECKING:
    import pandas as pd

EPISODE_DTYPE = np.dtype(
    [
        ("auctions", np.int64),
        ("lam", np.float64),
        ("impressions", np.int64),
        ("clicks", np.int64),
        ("cost", np.int64),
        ("value", np.float64),
        ("budget_left", np.int64),
    ]
)


class DailyTotals(NamedTuple):
    """Totals of a replay under `daily`, with one array entry per day."""

    budget: np.ndarray  # money, including carry-over
    spend: np.ndarray
    impressions: np.ndarray
    value: np.ndarray
    clicks: np.ndarray  # NaN if the log has no click column


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The result of `replay`. `result["clicks"]` is one metric, `to_dict` returns all, and `to_frame` the episodes."""

    campaign: str
    source: str  # "real" or "simulated"
    agent: Agent  # the fitted copy
    protocol: Protocol
    seed: int
    scale: int  # ticks per unit of the log's prices
    flight_budget: int  # ticks per full flight
    total_budget: int  # ticks over all flights, prorated for partially covered days
    episodes: np.ndarray  # totals in ticks, indexed by flight and episode; see `to_frame`
    optimum: Totals  # the totals of the hindsight optimum
    calibration: Calibration | None  # of the whole test log, if it has pCTRs
    unspendable_share: float  # the share of the budget for which the log has no auctions
    trace: Trace | None = None
    estimate: Estimate | None = None  # if some prices are censored
    known_clicks: KnownClicks | None = None  # on a bid log
    value_unit: float | None = None  # the task's. Values and λs here are in money already, and the agent's are not
    revenue: float | None = None  # of the auctions won, if the log has that column
    clock: np.ndarray | None = None  # under `daily`, from `Protocol.clock`
    optimum_scores: Scores | None = None  # under a soft cap
    has_clicks: bool = True  # if the test log has no click column, `episodes` and the totals count 0 clicks
    end_times: np.ndarray | None = None  # of a single flight: each episode's last timestamp, if the log has times
    no_bid_rows: int = 0  # the requests with no bid that were left out of both splits
    logged_value: float | None = None  # of a bid log's own wins, if each flight's budget is its logged spend
    saving: float | None = None  # the share of the logged spend that the agent does not need to win `logged_value`

    @property
    def totals(self) -> Totals:
        """The agent's totals over all flights, with the cost in ticks."""
        return sum_episodes(self.episodes)

    @property
    def gain(self) -> float | None:
        """The value over the logged value, minus 1. None unless the budget is a bid log's own."""
        return self.totals.value / self.logged_value - 1 if self.logged_value else None

    @property
    def scores(self) -> Scores | None:
        """The agent's scores under a soft cap, or else None."""
        if not self.protocol.has_soft_cap:
            return None
        flights = (Totals._make(flight[name].sum() for name in Totals._fields) for flight in self.episodes)
        return compute_scores(flights, self.protocol.get_cpc_cap_ticks(self.scale))

    @property
    def ranking_metric(self) -> float:
        """The metric that ranks agents: the value, or under a soft cap the expected score."""
        return float(self["expected_score" if self.protocol.has_soft_cap else "value"])

    @property
    def dates(self) -> list[str]:
        """Each flight's ISO date in the protocol's time zone under `daily`, or else an empty list."""
        midnights = [] if self.clock is None else self.clock[:, 0].tolist()
        return [datetime.fromtimestamp(time // SECOND, self.protocol.zone).date().isoformat() for time in midnights]

    @property
    def title(self) -> str:
        """A description of the agent, data and protocol, as the title of a table or figure."""
        description = format_protocol(self.protocol.name, self.protocol.market())
        return f"{self.agent.name} on {format_sources({self.campaign: self.source})}, protocol {description}"

    def to_dict(self) -> dict[str, Any]:
        """Return the settings and metrics that `rtb replay --json` prints. Prices are in the log's own unit."""
        params = self.agent.params(1 / self.scale)
        bid_log_fields = {"gain": self.gain, "saving": self.saving, "no_bid_rows": self.no_bid_rows}
        return {
            "campaign": self.campaign,
            "source": self.source,
            "agent": self.agent.name,
            "protocol": self.protocol.name,
            **self.protocol.market(),
            "tick": convert_to_log_unit(1, self.scale),
            "seed": self.seed,
            "params": scale_param_values(self.agent, params, self.value_unit) if self.value_unit else params,
            **self._compute_metrics(self.totals, self.known_clicks, self.revenue, self.scores),
            "value_range": list(self.estimate.value_range) if self.estimate else None,
            "unconfirmed": self.estimate.unconfirmed if self.estimate else None,
            **(bid_log_fields if self.known_clicks else {}),
            "log_ran_out": is_inventory_exhausted(
                self.unspendable_share, self.estimate.unconfirmed if self.estimate else None
            ),
        }

    def get_optimum_metrics(self) -> dict[str, Any]:
        """Return the metrics of the hindsight optimum."""
        metrics = self._compute_metrics(self.optimum, known_clicks=None, revenue=None, scores=self.optimum_scores)
        if self.known_clicks:  # the optimum's labeled wins are not computed
            metrics |= {"ctr": None, "ecpc": None}
        if self.revenue is not None:  # the optimum's revenue is not computed
            metrics |= {"revenue": None, "roas": None}
        return metrics

    def to_frame(self) -> pd.DataFrame:
        """Return one row per episode, with prices in the log's own unit. Flights and episodes count from 1.

        Under `daily` it also has each episode's `date`, and its `start` as a time in the protocol's zone.
        """
        import pandas as pd

        flight, episode = np.indices(self.episodes.shape).reshape(2, -1) + 1
        frame = pd.DataFrame({"source": self.source, "flight": flight, "episode": episode})
        if self.clock is not None:
            frame["date"] = np.repeat(self.dates, self.protocol.episodes)
            starts = pd.to_datetime(self.clock[:, :-1].ravel(), unit="ms", utc=True)
            frame["start"] = starts.tz_convert(self.protocol.zone)
        frame = frame.join(pd.DataFrame(self.episodes.ravel()))
        frame["clicks"] = mask_unknown_clicks(frame["clicks"], self.has_clicks)
        if self.scale != 1:
            frame[["cost", "budget_left"]] /= self.scale
            frame["lam"] *= self.scale
        return frame

    def by(self, what: str, *, timezone: str | None = None, top: int | None = None) -> pd.DataFrame:
        """Break the result down by a feature, the day or the hour. This requires a trace.

        Args:
            what: "day", "hour", or the name of a feature. A numeric feature is binned into deciles.
            timezone: The zone of the days and hours; by default the protocol's. Times with no zone are local to it.
            top: The number of feature values to keep. The rest are summed in one row, "(others)".

        Returns:
            One row per `group`, with metrics that sum to the result's. Feature values are sorted by descending spend.

        Example:
            >>> campaign = load_campaign(log="wins.csv")
            >>> replay(campaign, Planner(), trace=True).by("region", top=10)
        """
        if self.trace is None:
            raise InputError("a breakdown needs each auction's outcome: replay with `trace=True`")
        zone = find_zone(timezone) if timezone else self.protocol.zone
        return compute_breakdown(self.trace, group_auctions(self.trace.log, what, zone), top)

    def keys(self) -> KeysView[str]:
        """Return the keys of `to_dict`, so that `dict(result)` equals `to_dict()`."""
        return self.to_dict().keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        metrics = self.to_dict()
        share = metrics["share_of_optimum"]
        score = "" if share is None else f"{share:.2%} of the optimum, "
        clicks = f"{metrics['clicks']:,} clicks" if self.has_clicks else "clicks unknown"
        totals = f"{clicks}, spend {metrics['spend']:,.6g}"
        return escape_control_characters(f"<Result: {self.title}: {score}{totals}>")

    def _repr_html_(self) -> str:
        agent_metrics = self.to_dict()
        rows = [
            [name, agent_metrics[name], optimal]
            for name, optimal in self.get_optimum_metrics().items()
            if agent_metrics[name] is not None
        ]
        return render_html_table(self.title, ["", self.agent.name, "optimum"], rows)

    def _compute_metrics(
        self, won: Totals, known_clicks: KnownClicks | None, revenue: float | None, scores: Scores | None
    ) -> dict[str, Any]:
        metrics = compute_metrics(
            won,
            auctions=int(self.episodes["auctions"].sum()),
            budget=self.total_budget,
            optimum=self.optimum_scores.expected if self.optimum_scores else self.optimum.value,
            scale=self.scale,
            max_cpc=self.protocol.max_spend_per_value,
            has_clicks=self.has_clicks,
            known_clicks=known_clicks,
            value_is_money=self.value_unit is not None,
            revenue=revenue,
            scores=scores,
        )
        numbers = {name: _convert_to_scalar(metric) for name, metric in metrics.items()}
        return {**numbers, "calibration": self.calibration.ratio if self.calibration else None}


def sum_episodes(episodes: np.ndarray) -> Totals:
    """Return the totals of `episodes`, an array of `EPISODE_DTYPE`."""
    return Totals._make(episodes[name].sum().item() for name in Totals._fields)


def _convert_to_scalar(metric: Any) -> float | None:
    number = np.asarray(metric).item()
    return None if math.isnan(number) else number


def compute_daily_totals(result: Result) -> DailyTotals:
    """Sum the episodes of `result` by day."""
    episodes = result.episodes
    first_episodes = episodes[:, 0]
    return DailyTotals(
        budget=to_money(first_episodes["budget_left"] + first_episodes["cost"], result.scale),
        spend=to_money(episodes["cost"].sum(axis=1), result.scale),
        impressions=episodes["impressions"].sum(axis=1),
        value=episodes["value"].sum(axis=1),
        clicks=mask_unknown_clicks(episodes["clicks"].sum(axis=1), result.has_clicks),
    )


def format_date_range(first: str, last: str) -> str:
    """Format the ISO dates `first` and `last` as "4 days, 2024-03-09 to 2024-03-12", or as one date if equal."""
    day_count = (date.fromisoformat(last) - date.fromisoformat(first)).days + 1
    return first if day_count == 1 else f"{day_count:,} days, {first} to {last}"
