"""Fitting an agent, and the c of an ORTB formula, to a task. A copy is fitted, so the original agent stays reusable."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from rtbcore.agents.base import Agent, AuctionAgent, BatchAgent, EpisodeAgent
from rtbcore.agents.errors import wrap_agent_errors
from rtbcore.agents.lookalike import Lookalike
from rtbcore.agents.parameters import scale_param_values
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula
from rtbcore.auction.rules import Rules
from rtbcore.hindsight.spend_curve import spend_curve
from rtbcore.model.log import Log
from rtbcore.utils.errors import InputError

AgentT = TypeVar("AgentT", bound=Agent)

WIN_CURVE_POWERS = {"ortb1": 1, "ortb2": 2}  # of the bid and of c, in the win curve that each formula assumes
WIN_CURVE_BID_COUNT = 301  # one for each integer price of iPinYou's range, 0 to 300
RELATIVE_C_GRID = np.geomspace(1e-4, 10, 2001)  # as multiples of the maximum price, in steps of 0.6%


def fit_agent(agent: AgentT, task: Task) -> AgentT:
    """Return a copy of `agent` that is fitted to `task`."""
    if not isinstance(agent, EpisodeAgent | BatchAgent | AuctionAgent):
        raise InputError(f"{agent!r} is not an instance of EpisodeAgent, BatchAgent or AuctionAgent")
    _validate_cap_support(agent, task)
    with wrap_agent_errors(agent, "while being fitted"):
        agent_copy, agent_task = prepare_agent(agent, task)
        agent_copy.fit(agent_task)
    return agent_copy


def drop_unsupported_soft_cap(agent: Agent, task: Task) -> Task:
    """Return `task` without its soft CPC cap if `agent` cannot enforce one. The score still penalizes any excess."""
    if not (task.protocol.has_soft_cap and isinstance(agent, Agent)):
        return task
    lacks_rows = agent.under_cap == "guard" and not isinstance(task.train, Log)
    if agent.under_cap == "refuse" or lacks_rows:
        return replace(task, protocol=replace(task.protocol, max_cpc=None))
    return task


def _validate_cap_support(agent: Agent, task: Task) -> None:
    if task.cpc_cap == math.inf:
        return
    cap_option = "`max_cpc=`" if task.protocol.max_cpc else "`min_roas=`"
    if agent.under_cap == "refuse":
        raise InputError(
            f"agent {agent.name} sets no λ, and so cannot keep {cap_option}; leave that out, or take planner or pid"
        )
    if agent.under_cap == "guard" and not isinstance(task.train, Log):
        raise InputError(f"agent {agent.name} needs training rows to keep {cap_option}, and there are none")


def prepare_agent(agent: AgentT, task: Task) -> tuple[AgentT, Task]:
    """Return a copy of `agent` with its parameters in ticks, and the version of `task` to pass to its `fit`.

    For a lookalike agent, the weights are folded into that task's training pCTRs.
    """
    agent = copy.deepcopy(agent)
    params = agent.params(task.scale)
    if task.value_unit:
        if isinstance(agent, EpisodeAgent) and agent.cold_start is not None:
            raise InputError(
                f"cold_start={agent.cold_start!r} compares clicks with pCTRs, and with a value column "
                "agents bid on money"
            )
        params = scale_param_values(agent, params, 1 / task.value_unit)
    vars(agent).update(params)
    if isinstance(agent, EpisodeAgent) and agent.lookalike is not None:
        lookalike = Lookalike(agent.lookalike, task.log)
        formula = agent.resolve_formula(task)
        agent.set_formula(formula)  # The folded pCTRs are specific to this formula, so `fit` must keep it.
        task = replace(task, train=lookalike.fold_weights(task.log, formula))
    return agent, task


def fit_formula_by_win_curve(task: Task, name: str, c: float | None = None) -> Formula:
    """Return the formula `name`. If it needs `c` (in ticks) and that is None, fit it to the win curve of `task`."""
    if c is None and name in WIN_CURVE_POWERS:
        c = _fit_win_curve_c(task, name)
    return Formula.named(name, c)


def _fit_win_curve_c(task: Task, name: str) -> float:
    """Return Zhang et al.'s c for the formula `name`, in ticks.

    The win probability of a bid b is modelled as b / (c + b), or as b² / (c² + b²) for "ortb2", and fitted by least
    squares to the empirical CDF of the training prices of `task`.
    """
    prices, counts = task.price_counts()
    max_price = max(float(prices[-1]), 1.0)
    bids = np.linspace(0, max_price, WIN_CURVE_BID_COUNT)
    beaten_price_counts = np.searchsorted(prices, bids, side="right")
    win_rates = np.append(0, np.cumsum(counts))[beaten_price_counts] / counts.sum()

    power = WIN_CURVE_POWERS[name]
    c_candidates = max_price * RELATIVE_C_GRID
    curves = bids**power / (c_candidates[:, None] ** power + bids**power)
    squared_errors = ((curves - win_rates) ** 2).sum(axis=1)
    return float(c_candidates[squared_errors.argmin()])


def fit_formula_by_value(
    name: str, c_candidates: Iterable[float], log: Log, rules: Rules, rates: Sequence[float], cpc_cap: float = math.inf
) -> Formula:
    """Return the formula `name` with the c that maximizes the value won on `log` under `rules`.

    Args:
        c_candidates: In ticks. The first wins a tie.
        rates: Budgets per auction, in ticks. The objective is the sum of the values at these.
        cpc_cap: The maximum cost per expected click, in ticks.
    """

    def compute_value(formula: Formula) -> float:
        curve = spend_curve(log, formula, rules)
        max_rate = curve.get_max_rate(cpc_cap)
        return sum(curve.interpolate_value(min(rate, max_rate)) for rate in rates)

    return max((Formula.named(name, c) for c in c_candidates), key=compute_value)
