"""The reports' figures, as Matplotlib figures. They need no display, and leave no state in pyplot.

Example:
    >>> from rtbcore import figures
    >>> figures.summary(study).savefig("summary.pdf")
"""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
from matplotlib.figure import Figure

from rtbcore.backtest.result import Result
from rtbcore.competition.standings import Standings
from rtbcore.figures.common import plot_sweep
from rtbcore.figures.market import plot_competition
from rtbcore.figures.runs import plot_campaigns, plot_days, plot_episodes, plot_mean_learning_curves, plot_summary
from rtbcore.protocols.budget import DEFAULT_SHARE
from rtbcore.studies.records import Record, build_record
from rtbcore.studies.study import Study
from rtbcore.utils.display import format_sources
from rtbcore.utils.errors import InputError

__all__ = ["campaigns", "competition", "days", "episodes", "learning", "summary", "sweep"]

Replays = Result | Mapping[str, Result]  # one result, or results of the same campaign and budget by label


def summary(study: Study) -> Figure:
    """Plot each agent's share of the optimum in `study`, and its clicks (against the budget, if there are several)."""
    rows = study.summary_rows()
    if not rows:
        raise InputError("there is nothing to draw: the study has no campaign and budget that all its agents finished")
    return plot_summary(rows, study.title)


def episodes(runs: Study | Replays, campaign: str | None = None, budget: str | None = None) -> Figure:
    """Plot cumulative spend against uniform pacing, λ, and cumulative clicks and value, by episode.

    Args:
        runs: A result, a dict from labels to results, or a study. For a study, the first seed is plotted.
        campaign: The name of one of the study's campaigns; by default the first.
        budget: The label of one of its budgets; by default 1/32, or else the first.
    """
    if not isinstance(runs, Study):
        if campaign or budget:
            raise InputError("`campaign=` and `budget=` choose among the runs of a study, and a result has only one")
        return plot_episodes(_to_records(runs), _format_title(runs))

    records = _filter_records(runs.records, "campaign", campaign)
    records = _filter_records(_filter_by_budget(records, budget), "seed", None)
    run = records[0]["result"]
    data = format_sources({run["campaign"]: run["source"]})
    return plot_episodes(records, f"{data}, budget {run['budget_label']}, seed {run['seed']}")


def campaigns(study: Study, budget: str | None = None) -> Figure:
    """Plot cumulative clicks and value by episode, as in Yakovleva et al.: a row per campaign, averaged over seeds.

    Args:
        study: The study to plot.
        budget: The label of one of its budgets; by default 1/32, or else the first.
    """
    records = _filter_by_budget(study.records, budget)
    return plot_campaigns(records, replace(study, records=records).title)


def learning(runs: Study | Replays) -> Figure:
    """Plot each learner's learning curve in `runs`; for a study, the mean over campaigns and seeds."""
    figure = plot_mean_learning_curves(_to_records(runs), f"Learning curves: {_format_title(runs)}")
    if figure is None:
        raise InputError("there is nothing to draw: none of these agents has a learning curve")
    return figure


def days(results: Replays) -> Figure:
    """Plot spend and value by date. `results` is a result under the daily protocol, or a dict of them by label."""
    by_label = _index_by_label(results)
    if not all(result.protocol.daily for result in by_label.values()):
        raise InputError('only a replay with `protocol="daily"` has days to draw')
    return plot_days(by_label, _format_title(results))


def sweep(frame: pd.DataFrame) -> Figure:
    """Plot value, clicks and spend against λ. `frame` is the result of `rtbcore.sweep`."""
    return plot_sweep(frame, format_sources(dict(zip(frame["campaign"], frame["source"], strict=True))))


def competition(standings: Standings) -> Figure:
    """Plot prices, spend and scores by hour. `standings` is the result of `rtbcore.competition.compete`."""
    return plot_competition(standings)


def _index_by_label(results: Replays) -> Mapping[str, Result]:
    return {results.agent.name: results} if isinstance(results, Result) else results


def _to_records(runs: Study | Replays) -> list[Record]:
    if isinstance(runs, Study):
        return runs.records
    records = []
    for label, result in _index_by_label(runs).items():
        record = build_record(result)
        record["result"]["agent"] = label
        records.append(record)
    return records


def _format_title(runs: Study | Replays) -> str:
    if isinstance(runs, Study | Result):
        return runs.title
    return format_sources({result.campaign: result.source for result in runs.values()})


def _filter_by_budget(records: list[Record], budget: str | None) -> list[Record]:
    if budget is None and any(record["result"]["budget_label"] == DEFAULT_SHARE for record in records):
        budget = DEFAULT_SHARE
    return _filter_records(records, "budget_label", budget)


def _filter_records(records: list[Record], key: str, requested: object) -> list[Record]:
    """Return the `records` whose result has `requested` under `key`. None selects the first record's value."""
    available = list(dict.fromkeys(record["result"][key] for record in records))
    if not available:
        raise InputError("there is nothing to draw: the study has no finished run")
    if requested is None:
        requested = available[0]
    if requested not in available:
        raise InputError(f"the study has no run with {key} {requested!r}; it has {', '.join(map(str, available))}")
    return [record for record in records if record["result"][key] == requested]
