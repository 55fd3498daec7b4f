"""Protocols: named choices of rules, flights and budget."""

import math
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from fractions import Fraction
from numbers import Integral
from types import EllipsisType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rtbcore.auction.rules import Rules
from rtbcore.model.log import MAX_TICKS, Auction, Campaign, Log
from rtbcore.model.market_day import STEPS_PER_DAY
from rtbcore.model.money import to_ticks
from rtbcore.protocols.days import Span, compute_day_edges, find_covered_episodes, find_inlier_span, prorate_budget
from rtbcore.protocols.periods import find_period_span, get_advertiser_target
from rtbcore.stats.row_sampling import sample_column
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY, find_zone, to_utc

Amount = str | float | Fraction  # such as "1/32" or 0.03125

MISSING_TIMES_MESSAGE = (
    "the protocol daily needs training and test rows with times, and these have none; "
    'if a file has them by an unusual name, give `columns={"time": NAME}`'
)
AUCTIONNET = "auctionnet"  # the name of the protocol that follows its offline evaluation
CAP_CHECK_ROWS = 10_000  # the sample size for testing whether most prices exceed a bid cap
MAX_EPISODES = 100_000  # in a flight: more than a day has seconds
MAX_DELAY = 1_000_000  # episodes; far more than any flight has


class Schedule(NamedTuple):
    """The division of a log into flights and episodes. The arrays have shape (flights, episodes + 1)."""

    edges: np.ndarray  # the row at which each episode starts and each flight ends
    covered: list[range]  # each flight's episodes: all, except on a first or last day that the log covers in part
    clock: np.ndarray | None  # under `daily`, the time at which each episode starts and each day ends
    # Each flight's logged spend in ticks, and that of a mean whole flight, if budgets are proportional to those.
    logged_weights: tuple[list[int], int] | None = None

    @property
    def budget_weights(self) -> tuple[list[int], int]:
        """Each flight's weight in the budget, and the weight of a whole flight. By default they count episodes."""
        return self.logged_weights or ([len(episodes) for episodes in self.covered], self.edges.shape[1] - 1)

    def get_flight_budgets(self, budget: int) -> list[int]:
        """Return each flight's ticks, without carry-over, where a whole flight has `budget` ticks."""
        weights, whole_weight = self.budget_weights
        return [prorate_budget(budget, weight, whole_weight) for weight in weights]


@dataclass(frozen=True)
class Protocol:
    """The configuration of a replay: the auction rules, the division into flights, and the market options.

    Take one from `PROTOCOLS`, or from `make_protocol` to add market options.
    """

    slots: ClassVar[int] = 1  # in an auction; only a competition has more

    name: str
    rules: Rules = field(default_factory=Rules)  # their cap is in the log's own unit here, and not in ticks
    episodes: int = 100  # in a flight, as in Yakovleva et al.
    flight_auctions: int | None = None  # None makes the whole log one flight, unless it is `daily`
    budget_from_test: bool = False  # a share is of the test log's cost, not of the training log's
    daily: bool = False  # each calendar day is a flight, with episodes by the clock
    timezone: str = "UTC"  # of calendar days, and of a log's times that have no zone
    carry_over: bool = False  # a day's unspent budget is added to the next day's
    floors: bool = False  # the price to beat is at least the log's floor
    max_cpc: float | None = None  # money for each expected click
    delay: int = 0  # episodes by which an outcome is late
    max_bid: Fraction | None = None  # a cap on every bid, in the log's own unit
    min_roas: float | None = None  # the minimum value per unit of spend, where value is money
    auction_is_chosen: bool = False  # if False, a bid log is replayed with its logged auction type
    is_mixed: bool = False  # whether each row has its own auction type; `rules.first_price` is then True
    # Whether the caller left these unspecified, so that `resolve_defaults` may set them.
    name_is_open: bool = field(default=False, compare=False)
    episodes_are_open: bool = field(default=False, compare=False)

    @property
    def auction(self) -> Auction:
        """The auction type."""
        if self.is_mixed:
            return "mixed"
        return "first" if self.rules.first_price else "second"

    @property
    def zone(self) -> tzinfo:
        return find_zone(self.timezone)

    @property
    def single_flight(self) -> bool:
        """Whether the whole log shares one budget."""
        return not (self.daily or self.flight_auctions)

    @property
    def uses_periods(self) -> bool:
        """Whether the flights are AuctionNet's periods, for which an advertiser has its own budget and target."""
        return self.name == AUCTIONNET

    @property
    def uses_calendar_days(self) -> bool:
        """Whether the flights are days of a real calendar."""
        return self.daily and not self.uses_periods

    @property
    def has_soft_cap(self) -> bool:
        """Whether `max_cpc` is a target: any agent may exceed it, and that lowers its score."""
        return self.uses_periods and self.max_cpc is not None

    def get_tick_rules(self, scale: int) -> Rules:
        """Return the rules with the bid cap in ticks, for a log with `scale` ticks per price unit."""
        cap = min(self.rules.cap * scale, MAX_TICKS)
        if self.max_bid is not None:
            cap = min(cap, math.floor(self.max_bid * scale))
        return self.rules._replace(cap=cap)

    def resolve_auction_type(self, log: Log) -> "Protocol":
        """Return this protocol with the auction type of `log`, if that is a bid log and no type was specified."""
        if self.auction_is_chosen or self.rules.first_price or log.facts.auction is None:
            return self
        return make_protocol(self, auction=log.facts.auction)

    def resolve_defaults(self, campaign: Campaign) -> "Protocol":
        """Return this protocol with an unspecified auction type, name and AuctionNet target taken from `campaign`."""
        log = campaign.train if len(campaign.test) == 0 and isinstance(campaign.train, Log) else campaign.test
        protocol = self.resolve_auction_type(campaign.test)
        if self.name_is_open and log.facts.auctionnet:
            episodes = STEPS_PER_DAY if self.episodes_are_open else self.episodes
            protocol = replace(protocol, name=AUCTIONNET, daily=True, episodes=episodes, name_is_open=False)
        has_money_values = log.value is not None or log.facts.value_unit is not None
        if protocol.uses_periods and protocol.max_spend_per_value is None and not has_money_values:
            protocol = replace(protocol, max_cpc=get_advertiser_target(log))
        return protocol

    def validate_bid_cap(self, log: Log) -> None:
        """Raise `InputError` if most prices of `log` exceed a published bid cap, which implies another price unit."""
        published = PROTOCOLS.get(self.name)
        if published is None or self.rules.cap != published.rules.cap or self.rules.cap == MAX_TICKS:
            return
        prices = sample_column(log.price, CAP_CHECK_ROWS)
        above_cap_count = np.count_nonzero(prices > self.rules.cap * log.scale)
        if above_cap_count > len(prices) / 2:
            raise InputError(
                f"the protocol {self.name} has a cap of {self.rules.cap} on bids, and "
                f"{above_cap_count / len(prices):.0%} of this log's prices are above it; "
                "choose another `protocol=`, or convert the prices to a larger unit"
            )

    @property
    def max_spend_per_value(self) -> float | None:
        """The cap, whether it was given as `max_cpc` or as `min_roas`."""
        return self.max_cpc if self.min_roas is None else 1 / self.min_roas

    def get_cpc_cap_ticks(self, scale: int, value_unit: float | None = None) -> float:
        """Return the maximum ticks per expected click, or per `value_unit` of money; infinity if there is no cap."""
        cap = self.max_spend_per_value
        return math.inf if cap is None else to_ticks(cap * (value_unit or 1), scale)

    def validate_value_kind(self, is_money: bool) -> None:
        """Raise `InputError` for `min_roas` unless `is_money`, and for `max_cpc` if `is_money`."""
        if self.min_roas is not None and not is_money:
            raise InputError('`min_roas=` needs a column of expected money; name it with `columns={"value": NAME}`')
        if self.max_cpc is not None and is_money:
            raise InputError("with a value column, agents bid on money and not on clicks; cap them with `min_roas=`")

    def market(self) -> dict[str, Any]:
        """Return the options of `make_protocol`, as a result records them."""
        return {
            "auction": self.auction,
            "floors": self.floors,
            "max_cpc": self.max_cpc,
            "min_roas": self.min_roas,
            "max_bid": None if self.max_bid is None else float(self.max_bid),
            "episodes": self.episodes,
            "delay": self.delay,
            "carry_over": self.carry_over,
            "timezone": self.timezone if self.uses_calendar_days else None,
        }

    def in_utc(self, log: Log) -> Log:
        """Return `log` with times in UTC. Times without a zone are interpreted in this protocol's `timezone`."""
        if log.facts.times_are_utc or not self.daily or self.zone == UTC:
            return log
        times = to_utc(_get_valid_times(log), self.zone)
        np.maximum.accumulate(times, out=times)  # Keep the order of rows in an hour that daylight saving skips.
        return replace(log, time=times, facts=replace(log.facts, times_are_utc=True))

    def span(self, log: Log) -> Span:
        """Return the UTC times of the first and last auction of `log` under `daily`, excluding outliers."""
        if self.uses_periods and log.facts.auctionnet:
            return find_period_span(log, _get_valid_times(log))
        return find_inlier_span(_get_valid_times(self.in_utc(log)))

    def find_outlier_times(self, log: Log) -> np.ndarray:
        """Return the timestamps of `log` outside its `span` under `daily`, without time zone conversion."""
        times = _get_valid_times(log)
        span = find_inlier_span(times)
        return times[(times < span.first) | (times > span.last)]

    def compute_episode_offsets(self, auctions: int) -> np.ndarray:
        """Return the row offset of each episode in a flight of `auctions` rows, followed by `auctions`."""
        return np.arange(self.episodes + 1) * auctions // self.episodes

    def make_schedule(self, log: Log) -> Schedule:
        """Divide `log` into flights and episodes.

        A short last flight keeps the episodes of a full one, so some of them are empty. Under `daily`, rows with
        outlier timestamps join the first or the last episode that the log covers.
        """
        if not self.daily:
            row_count = max(len(log), 1)  # an empty log is one empty flight
            flight_auctions = self.flight_auctions or row_count
            flight_starts = np.arange(0, row_count, flight_auctions)
            edges = np.minimum(flight_starts[:, None] + self.compute_episode_offsets(flight_auctions), len(log))
            return Schedule(edges, [range(self.episodes)] * len(edges), clock=None)
        log = self.in_utc(log)
        span = self.span(log)
        clock = compute_day_edges(span.first, span.last, self.zone, self.episodes)
        edges = _get_valid_times(log).searchsorted(clock)
        if self.uses_periods and log.facts.auctionnet:  # A period without rows is not a flight.
            has_rows = edges[:, 0] < edges[:, -1]
            clock, edges = clock[has_rows], edges[has_rows]
        edges[clock <= span.first] = 0
        edges[clock > span.last] = len(log)
        return Schedule(edges, [find_covered_episodes(day, span) for day in clock.tolist()], clock)

    def compute_edges(self, log: Log) -> np.ndarray:
        """Return the `edges` of the schedule of `log`."""
        return self.make_schedule(log).edges


def _get_valid_times(log: Log) -> np.ndarray:
    """Return the timestamps of `log`. Raise `InputError` if they are missing, unsorted or only dates."""
    times = log.time
    if times is None or len(log) == 0:
        raise InputError(MISSING_TIMES_MESSAGE)
    if not log.is_sorted_by_time:
        raise InputError("the protocol daily needs the rows in the order of their times")
    if _has_only_dates(times) and not log.facts.auctionnet:
        raise InputError(
            "the protocol daily needs each auction's time of day, and this log has only dates; "
            "add a column named time or hour, or choose another protocol"
        )
    return times


def _has_only_dates(times: np.ndarray) -> bool:
    """Return whether all `times` are midnight. In another zone, that is one time of day shared by several rows."""
    time_of_day = times[0] % DAY
    if len(times) == 1 or times[-1] % DAY != time_of_day:
        return False
    could_be_midnight = time_of_day == 0 or times[0] == times[1]
    return bool(could_be_midnight and (times % DAY == time_of_day).all())


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("whole"),
        Protocol("paper", Rules(ties_win=False, cut=False)),  # Yakovleva et al.
        Protocol("rlb", Rules(cap=300), episodes=10, flight_auctions=1000),  # Cai et al. 2017
        Protocol("zhang", Rules(ties_win=False, truncate=True), budget_from_test=True),  # Zhang et al. 2014
        Protocol("daily", episodes=96, daily=True),  # an episode is a quarter of an hour
        Protocol(AUCTIONNET, episodes=STEPS_PER_DAY, daily=True),  # Su et al. 2024
    )
}
DEFAULT_PROTOCOL = replace(PROTOCOLS["whole"], name_is_open=True, episodes_are_open=True)


def make_protocol(
    protocol: str | Protocol | None = None,
    *,
    auction: str | None = None,
    floors: bool | None = None,
    max_cpc: Amount | EllipsisType | None = ...,
    min_roas: Amount | EllipsisType | None = ...,
    max_bid: Amount | EllipsisType | None = ...,
    episodes: int | None = None,
    delay: int | None = None,
    timezone: str | EllipsisType | None = ...,
    carry_over: bool | None = None,
) -> Protocol:
    """Return a named protocol with the given market options applied.

    An option that is left out stays as `protocol` has it. `floors=False`, `max_cpc=None`, `min_roas=None`,
    `max_bid=None`, `delay=0`, `timezone=None` and `carry_over=False` switch one off.

    Args:
        protocol: A name in `PROTOCOLS`, or a protocol to start from. By default it is "whole", and "auctionnet" on
            AuctionNet's logs.
        auction: "second", where the winner pays the market price, or "first", where it pays its own bid.
            "mixed" uses each row's own type, which only a mixed bid log has.
            By default it is a bid log's own type, and otherwise "second".
        floors: Whether the price to beat is at least the log's floor.
        max_cpc: A cap on spend per expected click, in money. Under "auctionnet" it is a soft target, and by default
            the advertiser's own.
        min_roas: That cap for a log with a value column: the minimum value per unit of spend.
        max_bid: A cap on every bid, in the log's own unit. The optimum keeps it too.
        episodes: The number of episodes in a flight, and so how often an agent may change λ.
            Under `daily` they divide the day.
        delay: The feedback delay of wins, spend and clicks, in episodes.
        timezone: The zone of `daily`'s days: a name such as "Asia/Shanghai", or an offset such as "+08:00".
            A log's times that have no zone are local to it.
        carry_over: Under `daily`, whether a day's unspent budget is added to the next day's.

    Example:
        >>> replay(campaign, Planner(), protocol=make_protocol("daily", auction="first", delay=3))
    """
    if protocol is None:
        protocol = DEFAULT_PROTOCOL
    if isinstance(protocol, str):
        if protocol.lower() not in PROTOCOLS:
            raise InputError(f"unknown protocol {protocol!r}: choose from {', '.join(PROTOCOLS)}")
        protocol = PROTOCOLS[protocol.lower()]
    if auction not in (None, "first", "second", "mixed"):
        raise InputError(f"`auction=` must be first or second (price), or mixed, not {auction!r}")
    if delay is not None and not (isinstance(delay, Integral) and 0 <= delay <= MAX_DELAY):
        raise InputError(f"`delay=` must be a whole number of episodes from 0 to a million, not {delay!r}")
    has_timezone = timezone is not ... and bool(timezone)
    if (has_timezone or carry_over) and not protocol.uses_calendar_days:
        raise InputError('a time zone and carry-over belong to the protocol daily: add `protocol="daily"`')

    changes: dict[str, Any] = {}
    if auction:
        changes["rules"] = protocol.rules._replace(first_price=auction != "second")
        changes["is_mixed"] = auction == "mixed"
        changes["auction_is_chosen"] = True
    if floors is not None:
        changes["floors"] = bool(floors)
    if max_cpc is None:
        changes["max_cpc"] = None
    elif max_cpc is not ...:
        changes["max_cpc"] = float(parse_positive_fraction(max_cpc, "`max_cpc=`"))
    if min_roas is not ...:
        changes["min_roas"] = None if min_roas is None else float(parse_positive_fraction(min_roas, "`min_roas=`"))
    if max_bid is not ...:
        changes["max_bid"] = None if max_bid is None else parse_positive_fraction(max_bid, "`max_bid=`")
    if episodes is not None:
        max_episodes = protocol.flight_auctions or MAX_EPISODES
        if not (isinstance(episodes, Integral) and 1 <= episodes <= max_episodes):
            raise InputError(f"`episodes=` must be a whole number from 1 to {max_episodes:,}, not {episodes!r}")
        changes["episodes"] = int(episodes)
        changes["episodes_are_open"] = False
    if delay is not None:
        changes["delay"] = int(delay)
    if timezone is not ...:
        changes["timezone"] = timezone or Protocol.timezone
        find_zone(changes["timezone"])  # Reject an unknown zone now, not during a replay.
    if carry_over is not None:
        changes["carry_over"] = bool(carry_over)
    protocol = replace(protocol, **changes)
    if protocol.max_cpc and protocol.min_roas:
        raise InputError("give `max_cpc=` or `min_roas=`, not both")
    return protocol


def describe_cap(value_is_money: bool) -> str:
    """Return the name of the cap on spend per value for messages: min ROAS if `value_is_money`, else the CPC cap."""
    return "the spend that min ROAS allows" if value_is_money else "the cap on cost per click"


def format_protocol(name: str, market: dict[str, Any]) -> str:
    """Format the protocol `name` and its non-default `market` options, as in "daily (UTC), first price"."""
    labels = [f"{name} ({market['timezone']})" if market.get("timezone") else name]
    if name in PROTOCOLS and market.get("episodes") not in (None, PROTOCOLS[name].episodes):
        labels.append("1 episode" if market["episodes"] == 1 else f"{market['episodes']:,} episodes")
    if market.get("carry_over"):
        labels.append("carry-over")
    if market.get("auction") == "first":
        labels.append("first price")
    if market.get("auction") == "mixed":
        labels.append("mixed first and second price")
    if market.get("floors"):
        labels.append("floors")
    if market.get("max_cpc"):
        labels.append(f"{'target' if name == AUCTIONNET else 'max CPC'} {market['max_cpc']:g}")
    if market.get("min_roas"):
        labels.append(f"min ROAS {market['min_roas']:g}")
    if market.get("max_bid"):
        labels.append(f"max bid {market['max_bid']:g}")
    if market.get("delay"):
        labels.append(f"delay {market['delay']}")
    return ", ".join(labels)


def parse_positive_fraction(amount: Amount, description: str) -> Fraction:
    """Parse `amount` exactly, so that a budget that is rounded down loses no tick. `description` names it in errors."""
    text = str(amount)
    try:
        # Validate as floats first, since Fraction would expand an exponent of any size.
        if all(0 < float(part) < math.inf for part in text.split("/")):
            return Fraction(text.replace(" ", ""))
    except ValueError:
        pass
    raise InputError(f"{description} must be a positive number such as 1/32 or 0.03125, not {text!r}")
