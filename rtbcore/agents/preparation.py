"""`prepare_run`: the one step from a campaign, a protocol and a budget to the inputs of the engine."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.task import Task
from rtbcore.auction.rules import get_min_winning_bid
from rtbcore.model.clicks import convert_to_agent_view, undo_negative_sampling
from rtbcore.model.log import MAX_TICKS, Campaign, Log, Summary, downcast_ticks
from rtbcore.model.values import choose_value_unit, has_unnormalized_values, normalize_values
from rtbcore.prices.imputation import impute_prices
from rtbcore.protocols.budget import Budget
from rtbcore.protocols.days import compute_mean_traffic
from rtbcore.protocols.protocol import MISSING_TIMES_MESSAGE, Protocol, Schedule, make_protocol
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

BID_CEILING_FACTOR = 2  # the bid ceiling as a multiple of the maximum training price: headroom for price drift


@dataclass(frozen=True, eq=False)
class PreparedRun:
    """The result of `prepare_run`. `test` and `schedule` are computed on first use, since training needs neither."""

    task: Task  # all that an agent may see; it holds the resolved protocol and the budget in ticks
    campaign: Campaign  # with what agents bid on in `pctr`, and the prices and times as logged
    original: Campaign  # as the caller gave it
    follows_logged_spend: bool = False  # whether each flight's budget is proportional to its logged spend

    @cached_property
    def test(self) -> Log:
        """The test log as the engine takes it."""
        if self.task.protocol.is_mixed and self.campaign.test.facts.auction is None:
            raise InputError(
                "auction is 'mixed', but the test log has no auction type for each row; give `auction=` first or second"
            )
        return _prepare_log(self.campaign.test, self.task.protocol)

    @cached_property
    def schedule(self) -> Schedule:
        """The flights and episodes of `test`."""
        protocol = self.task.protocol
        schedule = protocol.make_schedule(self.test)
        if not self.follows_logged_spend:
            return schedule
        mean_cost = Budget.share(1).compute_ticks(self.original, protocol)
        return schedule._replace(logged_weights=(self.compute_logged_costs(schedule), mean_cost))

    def compute_logged_costs(self, schedule: Schedule) -> list[int]:
        """Return the ticks that the logged bids paid in each flight of `schedule`. The test log must be a bid log."""
        return [self.original.test[start:end].logged_cost for start, end in schedule.edges[:, [0, -1]].tolist()]

    @property
    def has_censored_prices(self) -> bool:
        """Whether either split has imputed prices, so that a result is an estimate."""
        return any(isinstance(log, Log) and log.has_unknown_prices for log in (self.campaign.train, self.test))

    @property
    def has_censored_clicks(self) -> bool:
        """Whether `test` has clicks only where the logged bid won."""
        return self.test.is_bid_log

    def replace_market(self, campaign: Campaign, protocol: Protocol, agent: Agent) -> PreparedRun:
        """Return this run with other prices. `campaign` and `protocol` derive from its own, and so are resolved."""
        task = _make_task(campaign.train, replace(self.task, protocol=protocol, progress=ignore_progress), agent)
        return replace(self, task=task, campaign=campaign)


def prepare_run(
    data: Campaign | Log | Summary | None,
    protocol: str | Protocol | None,
    budget: Budget | int = 0,
    agent: Agent | None = None,
    *,
    auction_count: int = 0,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> PreparedRun:
    """Resolve the protocol, negative sampling, value unit, censored prices, time zone, flights and budget.

    Args:
        data: A campaign; or only a training split, where a host or a competition supplies the auctions.
        protocol: What it leaves open is taken from the logs.
        budget: A `Budget`, or the ticks of a whole flight. With 0, each training flight draws its own.
        agent: If it has a bid ceiling, the task gets that.
        auction_count: The auctions to expect in a single flight, if `data` is not a campaign.
        seed: The task's random seed.
        progress: The task's progress callback.
    """
    protocol = make_protocol(protocol)
    if isinstance(data, Campaign):
        protocol = protocol.resolve_defaults(data)
        original, campaign = data, convert_to_agent_view(data)
        auction_count, scale = len(campaign.test), campaign.test.scale
    else:
        scale = data.scale if data else 1
        empty_log = Log(np.empty(0, np.float32), np.empty(0, np.uint16), np.empty(0, np.uint8), scale=scale)
        original = campaign = Campaign("", data, empty_log)
    ticks = budget.compute_ticks(campaign, protocol) if isinstance(budget, Budget) else budget
    if isinstance(data, Campaign):
        for log in (campaign.train, campaign.test):
            if isinstance(log, Log):
                protocol.validate_bid_cap(log)
    task = Task(None, protocol, auction_count, ticks, scale, seed, progress, value_unit=campaign.test.facts.value_unit)
    follows_logged_spend = isinstance(budget, Budget) and budget.follows_logged_spend(campaign, protocol)
    return PreparedRun(_make_task(campaign.train, task, agent), campaign, original, follows_logged_spend)


def _make_task(train: Log | Summary | None, template: Task, agent: Agent | None) -> Task:
    """Return `template` with the prepared `train` and all that follows from it."""
    protocol, value_unit, down_sampled = template.protocol, template.value_unit, None
    if isinstance(train, Log):
        if has_unnormalized_values(train):
            train = normalize_values(train, choose_value_unit(train))
        value_unit = train.facts.value_unit
        protocol = protocol.resolve_auction_type(train)
        train = _prepare_log(train, protocol)
        if train.facts.non_clicks_kept < 1:
            down_sampled = train
            train = undo_negative_sampling(train, restore_row_count=protocol.daily)
    protocol.validate_value_kind(is_money=value_unit is not None)
    task = replace(template, train=train, protocol=protocol, value_unit=value_unit, down_sampled=down_sampled)
    if protocol.daily:  # A live bidder knows the clock, but not how many auctions a day will bring.
        traffic = _estimate_traffic(train, protocol)
        task = replace(task, traffic=traffic, auctions=max(round(traffic.sum()), 1))
    ceiling = _compute_bid_ceiling(task) if isinstance(agent, Agent) and agent.has_ceiling else MAX_TICKS
    return replace(task, auctions=protocol.flight_auctions or task.auctions, ceiling=ceiling)


def _prepare_log(log: Log, protocol: Protocol) -> Log:
    """Return `log` with censored prices imputed, any floors folded into the prices, and times in UTC.

    The result has the column `first_price` if and only if `protocol` is mixed.
    """
    log = impute_prices(log)
    log.require_prices()
    if protocol.is_mixed != (log.first_price is not None):
        first_price = np.full(len(log), log.facts.auction == "first", np.uint8) if protocol.is_mixed else None
        log = replace(log, first_price=first_price, facts=replace(log.facts, auction=protocol.auction))
    if protocol.floors:
        if log.floor is None:
            raise InputError(
                "floors are switched on, and the log has no floor column. If the file has one under another name, "
                'read it with `columns={"floor": NAME}`'
            )
        log = replace(log, price=downcast_ticks(np.maximum(log.price, log.floor)))
    return protocol.in_utc(log)


def _estimate_traffic(train: Log | Summary | None, protocol: Protocol) -> np.ndarray:
    """Return the auctions in each episode of a mean day of `train`, or ones if it is empty."""
    if train is None or train.auctions == 0:
        return np.ones(protocol.episodes)
    if not isinstance(train, Log):
        raise InputError(MISSING_TIMES_MESSAGE)
    schedule = protocol.make_schedule(train)
    return compute_mean_traffic(np.diff(schedule.edges), schedule.covered)


def _compute_bid_ceiling(task: Task) -> int:
    """Return the ticks at which a pacer's bids stop; they would grow without bound where the budget cannot be spent.

    The ceiling is twice the highest training price, unless the protocol has `max_bid`. Under first price it is at
    most the bid that wins every training auction, since a higher one costs more and wins no more.
    """
    max_price = _find_max_price(task.train)
    if max_price is None:
        return MAX_TICKS
    ceiling = max(BID_CEILING_FACTOR * max_price, 1) if task.protocol.max_bid is None else MAX_TICKS
    if task.rules.first_price:
        highest_price = task.train.max_price if isinstance(task.train, Log) else max_price
        ceiling = min(ceiling, get_min_winning_bid(highest_price, task.rules))
    return min(ceiling, MAX_TICKS)


def _find_max_price(train: Log | Summary | None) -> int | None:
    """Return the highest known price or winning bid of `train` in ticks, or None if it has no prices."""
    if train is None or train.auctions == 0:
        return None
    if isinstance(train, Summary):
        counts = train.price_counts
        return None if counts is None or not counts.any() else int(np.flatnonzero(counts)[-1]) * train.scale
    if train.bid is None or train.won is None or train.price_known is None:
        return train.max_price
    if not (train.won.any() or train.price_known.any()):
        return int(train.bid.max())
    return int(max((train.price * train.price_known).max(), (train.bid * train.won).max()))
