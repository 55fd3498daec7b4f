"""`sweep`: a grid search over fixed λs and budgets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from rtbcore.agents.base import EpisodeAgent
from rtbcore.agents.fitting import fit_formula_by_win_curve
from rtbcore.agents.preparation import PreparedRun, prepare_run
from rtbcore.agents.state import State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import LINEAR, Formula
from rtbcore.backtest.margins import (
    BudgetOutcome,
    compute_marginal_metrics,
    compute_unspendable_share,
    is_inventory_exhausted,
)
from rtbcore.backtest.metrics import compute_metrics, compute_scores
from rtbcore.backtest.replay import replay_run
from rtbcore.hindsight.fixed_lambda import SweepTotals, compute_sweep_totals
from rtbcore.hindsight.optimum import compute_optimum_components, sum_totals
from rtbcore.model.log import Campaign, Log
from rtbcore.protocols.budget import DEFAULT_BUDGET, Budget
from rtbcore.protocols.protocol import Amount, Protocol, Schedule
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

MAX_PAIRS = 1_000_000  # each pair is one row of the result
DEFAULT_LAMBDA_COUNT = 200  # enough for a smooth plot
LAMBDA_MARGIN = 4  # factor by which the grid extends past the λs that spend the budgets in training, to allow for drift
METRIC_COLUMNS = (
    "impressions",
    "clicks",
    "cost",
    "spend",
    "share_of_budget",
    "value",
    "optimum",
    "share_of_optimum",
    "cpc",
    "cpc_overrun",
    "expected_roas",  # with a value column
    "score",  # this and the next under a soft cap
    "expected_score",
)


class FixedLambdaAgent(EpisodeAgent):
    """Bids with the fixed λ and formula of one pair of a sweep."""

    lam: float  # in the kernel's unit: normalized value per tick
    bid_formula: Formula

    def resolve_formula(self, task: Task) -> Formula:
        return self.bid_formula

    def act(self, state: State) -> float:
        return self.lam


def sweep(
    campaign: Campaign,
    lambdas: ArrayLike | None = None,
    budgets: Sequence[Budget | Amount] = (DEFAULT_BUDGET,),
    formula: str = "linear",
    c: float | None = None,
    protocol: str | Protocol | None = None,
    *,
    progress: Progress = ignore_progress,
) -> pd.DataFrame:
    """Replay the test log at every pair of a fixed λ and a budget, on all cores.

    Args:
        campaign: The logs. The training log determines only the budgets and the defaults of `lambdas` and `c`.
        lambdas: The λs to try, in value per unit of the log's prices. By default a grid that spans `budgets`.
        budgets: Shares such as "1/32", or `Budget`s.
        formula: "linear", "ortb1" or "ortb2".
        c: An ORTB formula's constant, in the log's own unit. By default it is fitted to the training prices.
        protocol: A name in `PROTOCOLS`, or one from `make_protocol`.
        progress: A callback for the progress through the log.

    Returns:
        A row for each pair, by budget and then by λ, with the metrics of a replay. `log_ran_out` applies to
        a budget. Each budget's `best` row also has its `marginal_cpc`, and on a bid log `value_low`,
        `value_high` and `unconfirmed`.
    """
    import pandas as pd

    if not budgets:
        raise InputError("`budgets` is empty; give at least one budget")
    run = prepare_run(campaign, protocol, Budget.of(budgets[0]))
    task, protocol = run.task, run.task.protocol
    budget_kinds = {Budget.of(budget).follows_logged_spend(campaign, protocol) for budget in budgets}
    if len(budget_kinds) > 1 and not protocol.single_flight:
        raise InputError("`budgets` mixes money with shares of each flight's logged spend; sweep each kind separately")
    labels = [Budget.of(budget).resolve_default(run.campaign, protocol).label for budget in budgets]
    flight_budgets = [Budget.of(budget).compute_ticks(run.campaign, protocol) for budget in budgets]
    test = run.test
    if not isinstance(task.train, Log) and lambdas is None:
        raise InputError("give λ with `lambdas=`; the default grid requires training rows, and there are none")
    if task.train is None and c is None and formula != "linear":
        raise InputError("give c with `c=`; fitting c requires a training log, and there is none")

    bid_formula = fit_formula_by_win_curve(task, formula, None if c is None else c * test.scale)
    value_unit = task.value_unit or 1
    if lambdas is None:
        lambdas = _make_lambda_grid(flight_budgets, task, bid_formula) * value_unit
    lambdas = np.asarray(lambdas, np.float64).ravel()
    if not (0 < len(lambdas) * len(budgets) <= MAX_PAIRS and (lambdas > 0).all()):
        raise InputError(
            f"a sweep takes positive λs, and from 1 to {MAX_PAIRS:,} pairs; "
            f"got {len(lambdas) * len(budgets):,} pairs, with a minimum λ of {lambdas.min(initial=np.inf):g}"
        )

    repeat_per_lambda = partial(np.repeat, repeats=len(lambdas))
    pair_lambdas = np.tile(lambdas, len(budgets))
    pair_budgets = repeat_per_lambda(flight_budgets)
    kernel_lambdas = pair_lambdas / test.scale / value_unit
    segment_totals = [
        compute_sweep_totals(
            segment, protocol, bid_formula, kernel_lambdas, pair_budgets, partial(progress, "Sweeping"), schedule
        )
        for segment, schedule in _split_scoring_segments(run)
    ]
    won = SweepTotals._make(map(sum, zip(*segment_totals, strict=True)))
    optimum_components = [compute_optimum_components(protocol, test, ticks, run.schedule) for ticks in flight_budgets]
    optima = list(map(sum_totals, optimum_components))
    optimal_objectives = [optimum.value * value_unit for optimum in optima]
    scores = None
    if protocol.has_soft_cap:
        scores = compute_scores(segment_totals, task.cpc_cap)
        optimal_objectives = [compute_scores(components, task.cpc_cap).expected for components in optimum_components]
    metrics = compute_metrics(
        won._replace(value=won.value * value_unit),
        auctions=len(test),
        budget=repeat_per_lambda([sum(run.schedule.get_flight_budgets(ticks)) for ticks in flight_budgets]),
        optimum=repeat_per_lambda(optimal_objectives),
        scale=test.scale,
        max_cpc=protocol.max_spend_per_value,
        has_clicks=test.facts.has_clicks,
        value_is_money=task.value_unit is not None,
        scores=scores,
    )
    frame = pd.DataFrame(
        {
            "campaign": campaign.name,
            "source": campaign.source,
            "protocol": protocol.name,
            **protocol.market(),
            "formula": formula,
            "c": np.nan if bid_formula.kind == LINEAR else bid_formula.c / test.scale,
            "budget_label": repeat_per_lambda(labels),
            "budget": metrics["budget"],
            "lam": pair_lambdas,
            **{name: metrics[name] for name in METRIC_COLUMNS if name in metrics},
        }
    )

    best_rows = _find_best_rows(metrics, budget_count=len(budgets))
    best = frame.loc[best_rows, ["budget", "spend", "value", "optimum"]]
    frame["best"] = frame.index.isin(best_rows)
    margins = compute_marginal_metrics(
        [BudgetOutcome(**row) for row in best.to_dict("records")], task.value_unit is not None
    )
    frame = frame.join(pd.DataFrame(margins, best_rows, dtype=float))
    unconfirmed = [0.0] * len(budgets)
    if test.has_unknown_prices:
        agents = [FixedLambdaAgent(lam=lam, bid_formula=bid_formula) for lam in kernel_lambdas[best_rows]]
        results = [replay_run(run, *pair).to_dict() for pair in zip(agents, flight_budgets, strict=True)]
        unconfirmed = [result["unconfirmed"] for result in results]
        ranges = pd.DataFrame([result["value_range"] for result in results], best_rows, ["value_low", "value_high"])
        frame = frame.join(ranges.assign(unconfirmed=unconfirmed))
    unspendable = map(partial(compute_unspendable_share, run), flight_budgets, optima)
    frame["log_ran_out"] = repeat_per_lambda(list(map(is_inventory_exhausted, unspendable, unconfirmed)))
    return frame


def _split_scoring_segments(run: PreparedRun) -> list[tuple[Log, Schedule]]:
    """Return the separately scored segments of `run.test`: each flight under a soft cap, or else the whole log."""
    schedule = run.schedule
    if not run.task.protocol.has_soft_cap:
        return [(run.test, schedule)]
    weights, whole_weight = schedule.budget_weights
    return [
        (run.test[edges[0] : edges[-1]], Schedule(edges[None] - edges[0], [covered], None, ([weight], whole_weight)))
        for edges, covered, weight in zip(schedule.edges, schedule.covered, weights, strict=True)
        if edges[0] < edges[-1]
    ]


def _find_best_rows(metrics: dict[str, Any], budget_count: int) -> np.ndarray:
    """Return the index of the best row of `metrics` for each of `budget_count` budgets.

    The best row has the highest value within any CPC or ROAS cap, or else the smallest overrun. Under a soft cap it
    has the highest expected score.
    """
    penalized_value = np.where(metrics["cpc_overrun"] > 0, -metrics["cpc_overrun"], metrics["value"])
    objective = metrics.get("expected_score", penalized_value).reshape(budget_count, -1)
    return np.arange(budget_count) * objective.shape[1] + objective.argmax(axis=1)


def _make_lambda_grid(flight_budgets: Sequence[int], task: Task, formula: Formula) -> np.ndarray:
    """Return a geometric grid of λs (log's unit) around those that spend `flight_budgets` (ticks) in training."""
    curve = task.curve(formula)
    min_lambda = curve.lam_for(max(flight_budgets) / task.auctions)
    max_lambda = curve.lam_for(min(flight_budgets) / task.auctions)
    return np.geomspace(min_lambda / LAMBDA_MARGIN, max_lambda * LAMBDA_MARGIN, DEFAULT_LAMBDA_COUNT) * task.scale
