"""Comparison of pCTR models: each agent bids on each model's pCTRs, and observed clicks or revenue decide.

Expected clicks cannot rank the models: they are summed from a model's own pCTRs, so they reward overprediction.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.model.clicks import compute_calibration
from rtbcore.model.log import Campaign, Log
from rtbcore.prices.imputation import impute_prices
from rtbcore.protocols.budget import DEFAULT_BUDGET, Budget
from rtbcore.protocols.protocol import Amount, Protocol, make_protocol
from rtbcore.studies.estimates import estimate_clicks
from rtbcore.studies.records import Record, get_won_clicks, get_won_revenue
from rtbcore.studies.study import DEFAULT_SEEDS, Study
from rtbcore.utils.display import Progress, format_sources, ignore_progress, render_html_table
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File


@dataclass(frozen=True, repr=False)
class PctrComparison:
    """The result of `compare_pctrs`. docs/guides/compare.md lists the keys of `summary`."""

    study: Study  # in which each model is a campaign, of that name
    campaign: str
    decided_by: str  # "clicks" or "revenue"
    calibration: dict[str, float | None]  # by model, before rescaling: the sum of test pCTRs divided by the clicks
    summary: list[dict[str, Any]]  # a row for each agent, budget and model

    @property
    def runs(self) -> list[dict[str, Any]]:
        """As in a `Study`, with the model's name under the key `pctr`."""
        return [
            self._label_with_model(run) | {"calibration": self.calibration[run["campaign"]]} for run in self.study.runs
        ]

    @property
    def failures(self) -> list[dict[str, Any]]:
        """As in a `Study`, with the model's name under the key `pctr`."""
        return [self._label_with_model(failure) for failure in self.study.failures]

    def __repr__(self) -> str:
        return f"<PctrComparison of {list(self.calibration)} on {self._format_source()!r}, by {self.decided_by}>"

    def _repr_html_(self) -> str:
        keys = ["agent", "budget_label", "pctr", "spend", self.decided_by]
        rows = []
        for row in self.summary:
            versus = row["versus"] or {}
            bounds = versus.get("interval") or (None, None)
            rows.append([*(row[key] for key in keys), versus.get("difference"), *bounds, versus.get("verdict")])
        headings = [*keys, "difference", "95% interval from", "to", "verdict"]
        return render_html_table(f"pCTR models on {self._format_source()}, each against the first", headings, rows)

    def _format_source(self) -> str:
        runs = self.study.runs
        return format_sources({self.campaign: runs[0]["source"]}) if runs else self.campaign

    def _label_with_model(self, run: dict[str, Any]) -> dict[str, Any]:
        return run | {"campaign": self.campaign, "pctr": run["campaign"]}


def compare_pctrs(
    models: Mapping[str, Campaign],
    agents: Sequence[Agent] | Mapping[str, Agent],
    budgets: Sequence[Budget | Amount] = (DEFAULT_BUDGET,),
    seeds: int | Sequence[int] = DEFAULT_SEEDS,
    protocol: str | Protocol | None = None,
    *,
    out: File | None = None,
    resume: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> PctrComparison:
    """Compare each model with the first, by the observed clicks or revenue that agents win with it.

    Each model is first rescaled to predict the number of training clicks, so that its scale has no effect.
    Of a bid log, only the won auctions are replayed. Any value column is ignored.

    Args:
        models: By name, the same campaign with each model's pCTRs, as from `rtbcore.data.load_pctr_models`.
        agents: A list, or a dict from labels to agents.
        budgets: Shares such as "1/32", or `Budget`s.
        seeds: A list of seeds, or their number.
        protocol: A name in `PROTOCOLS`, or one from `make_protocol`.
        out, resume, jobs, scheduler, progress: As for `Study.run`.

    Example:
        >>> models = load_pctr_models(["old", "new"], log="auctions.csv")
        >>> compare_pctrs(models, [Planner()]).summary[1]["versus"]["verdict"]
    """
    _validate_models(models)
    first = next(iter(models.values()))
    protocol = make_protocol(protocol).resolve_defaults(first)
    if protocol.min_roas is not None:
        raise InputError("models are compared by bidding on their pCTRs, so `min_roas=` has no value to cap")

    campaigns = [_calibrate_campaign(name, campaign) for name, campaign in models.items()]
    study = Study.run(
        campaigns,
        agents,
        budgets,
        seeds,
        protocol,
        out=out,
        resume=resume,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )
    test = campaigns[0].test
    calibrations = {name: compute_calibration(campaign.test).ratio for name, campaign in models.items()}
    return PctrComparison(
        study=study,
        campaign=first.name,
        decided_by="clicks" if test.revenue is None else "revenue",
        calibration=calibrations,
        summary=_summarise_models(study.records, calibrations, test),
    )


def _validate_models(models: Mapping[str, Campaign]) -> None:
    if len(models) < 2:
        raise InputError("comparing pCTR models takes at least two different columns, as in `pctr=old,new`")
    first = next(iter(models.values())).test
    for name, campaign in models.items():
        test = campaign.test
        for split in (campaign.train, test if test.revenue is None else None):
            if isinstance(split, Log):
                split.require_clicks("comparing pCTR models", campaign.name)
        if not (np.array_equal(test.price, first.price) and np.array_equal(test.click, first.click)):
            raise InputError(f"model {name} has different test auctions from the first model; use one log for all")


def _calibrate_campaign(name: str, campaign: Campaign) -> Campaign:
    """Return `campaign` renamed to `name`, with its pCTRs calibrated on the training clicks."""
    train = campaign.train
    if not (isinstance(train, Log) and train.clicks):
        raise InputError("comparing pCTR models needs training rows with a click, to calibrate the models")
    calibration_ratio = compute_calibration(train).ratio
    if not calibration_ratio:
        raise InputError(f"the model {name} is 0 on all the training rows whose click is known")

    def calibrate_log(log: Log) -> Log:
        pctr = np.minimum(log.pctr.astype(np.float64) / calibration_ratio, 1).astype(np.float32)
        return _select_won_auctions(replace(log, pctr=pctr, value=None))

    return Campaign(name, calibrate_log(train), calibrate_log(campaign.test), campaign.source)


def _select_won_auctions(log: Log) -> Log:
    """Return the won auctions of the bid log `log` as an ordinary log; return any other log unchanged.

    Lost auctions have no click labels, so replaying them would favour the model that made the logged bids.
    """
    if log.won is None:
        return log
    # Impute censored prices without the pCTR, so that all models face the same prices.
    price = impute_prices(replace(log, pctr=np.zeros_like(log.pctr))).price
    return replace(log, price=price, bid=None, won=None, price_known=None).where(log.won.view(bool))


def _summarise_models(
    records: Sequence[Record], calibrations: Mapping[str, float | None], test: Log
) -> list[dict[str, Any]]:
    """Summarise `records`, omitting any agent and budget for which the models finished different seeds."""
    cases: dict[tuple[str, str], dict[str, list[Record]]] = defaultdict(lambda: {model: [] for model in calibrations})
    for record in records:
        result = record["result"]
        cases[result["agent"], result["budget_label"]][result["campaign"]].append(record)

    first = next(iter(calibrations))
    rows = []
    for (agent, budget), by_model in cases.items():
        if len({tuple(record["result"]["seed"] for record in runs) for runs in by_model.values()}) > 1:
            continue
        for model, runs in by_model.items():
            names = {"agent": agent, "budget_label": budget, "pctr": model, "source": runs[0]["result"]["source"]}
            versus = None if model == first else {"pctr": first, **_compare_models(runs, by_model[first], test)}
            rows.append({**names, "calibration": calibrations[model], **_compute_means(runs, test), "versus": versus})
    return rows


def _average_metric(runs: Sequence[Record], metric: str) -> float:
    return float(np.mean([record["result"][metric] for record in runs]))


def _compute_means(runs: Sequence[Record], test: Log) -> dict[str, float | None]:
    clicks = _average_metric(runs, "clicks")
    spend = _average_metric(runs, "spend")
    means = {"clicks": clicks, "spend": spend, "ecpc": spend / clicks if clicks else None}
    if test.revenue is not None:
        revenue = _average_metric(runs, "revenue")
        means |= {"revenue": revenue, "roas": revenue / spend if spend else None}
    return means


def _get_gains(runs: Sequence[Record], test: Log) -> np.ndarray:
    """Return the clicks or revenue that `runs` won: shape (seeds, auctions of `test` with a click or revenue)."""
    return np.array(
        [get_won_clicks(run) if test.revenue is None else get_won_revenue(run, test) for run in runs], float
    )


def _compare_models(runs: Sequence[Record], baseline_runs: Sequence[Record], test: Log) -> dict[str, Any]:
    """Compare `runs` with `baseline_runs`, paired by seed and auction. A lead must persist at equal spend."""
    gains = _get_gains(runs, test)
    baseline_gains = _get_gains(baseline_runs, test)
    difference = estimate_clicks(gains - baseline_gains)
    too_few_seeds = len(runs) == 1 and runs[0]["draws"]
    verdict = "unclear" if too_few_seeds else difference.classify()

    spend = _average_metric(runs, "spend")
    baseline_spend = _average_metric(baseline_runs, "spend")
    if verdict == "better" and spend > baseline_spend:
        gains *= baseline_spend / spend
    if verdict == "worse" and baseline_spend > spend:
        baseline_gains *= spend / baseline_spend
    is_due_to_spend = verdict != "unclear" and estimate_clicks(gains - baseline_gains).classify() != verdict
    return {
        "difference": difference.mean,
        "interval": None if too_few_seeds else difference.get_interval(),
        "verdict": "unclear" if is_due_to_spend else verdict,
        "lead_is_bought": is_due_to_spend,
    }
