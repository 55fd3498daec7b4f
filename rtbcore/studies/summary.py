"""A study's summary: each agent's means, its differences from the baseline and the next best, and their tables."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rtbcore.backtest.margins import BudgetOutcome, compute_marginal_metrics
from rtbcore.backtest.metrics import MAX_RANKED_OVERRUN
from rtbcore.intervals import MIN_SIGN_FLIP_COUNT
from rtbcore.studies.estimates import (
    TOLERANCE,
    classify_difference,
    compute_campaign_interval,
    compute_clicks_interval,
    estimate_clicks,
)
from rtbcore.studies.records import Record, get_won_clicks, has_own_budget, is_logged_baseline
from rtbcore.utils.display import render_html_table

SummaryRow = dict[str, Any]  # one agent's entry in the `summary` that `rtb compare --json` prints
Summary = Sequence[SummaryRow]

SCORE_KEYS = ("expected_score", "score")  # metrics that exist only under a soft cap
RunResult = dict[str, Any]  # from `Result.to_dict`; results stored by earlier releases lack some keys
NESTED_KEYS = ("by_budget", "by_campaign", "versus_baseline", "versus_next")
INTERVAL_SUFFIXES = ("_interval", "_range")  # of keys that hold a lower and an upper bound
SCOPE_LABELS = {"this log": "on this log only", "these logs": "on these logs only", "campaigns": "across campaigns"}


class Case(NamedTuple):
    """A campaign and a budget, on which each agent runs once per seed."""

    campaign: str
    budget: str  # its label


@dataclass(frozen=True)
class AgentRuns:
    """One agent's runs, on the cases that all agents finished."""

    cases: list[Case]
    by_seed: list[list[Record]]  # indexed by seed and case; a deterministic agent has one seed

    @property
    def results(self) -> list[dict[str, Any]]:
        """The results of all seeds and cases."""
        return [record["result"] for records in self.by_seed for record in records]

    @property
    def too_few_seeds(self) -> bool:
        """Whether the agent is stochastic, and has too few seeds and campaigns to estimate its seed variance."""
        return len(self.by_seed) == 1 and self.by_seed[0][0]["draws"] and len(self.campaigns) < MIN_SIGN_FLIP_COUNT

    def get_metric(self, name: str) -> np.ndarray:
        """Return the metric `name` of each result, with 0 for None: shape (seeds, cases)."""
        return np.array([[record["result"][name] or 0 for record in records] for records in self.by_seed], float)

    @cached_property
    def campaigns(self) -> dict[str, list[int]]:
        """The indices of each campaign's cases, by its name."""
        indices = defaultdict(list)
        for index, case in enumerate(self.cases):
            indices[case.campaign].append(index)
        return indices

    def average_by_campaign(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, of shape (seeds, cases), over each campaign's budgets: shape (seeds, campaigns)."""
        return np.column_stack([values[:, indices].mean(axis=1) for indices in self.campaigns.values()])

    def mean(self, values: np.ndarray) -> float:
        """Average `values`, of shape (seeds, cases), weighting campaigns equally."""
        return float(self.average_by_campaign(values).mean())

    @cached_property
    def known_spend(self) -> float:
        """The mean spend on the auctions whose click is known, which on most logs are all."""
        records = [record for records in self.by_seed for record in records]
        return float(np.mean([record["detail"].get("known_spend", record["result"]["spend"]) for record in records]))

    @property
    def has_clicks(self) -> bool:
        """Whether every campaign's test log has a click column."""
        return all(result["clicks"] is not None for result in self.results)

    @property
    def has_unlabeled_wins(self) -> bool:
        """Whether the agent won auctions that a bid log lost. Those have no click label and count as unclicked."""
        return self.known_spend < self.get_metric("spend").mean() * (1 - TOLERANCE)

    @cached_property
    def share_of_optimum(self) -> np.ndarray:
        """For each seed, the mean over the campaigns."""
        return self.average_by_campaign(self.get_metric("share_of_optimum")).mean(axis=1)

    @cached_property
    def click_weights(self) -> np.ndarray:
        """For each seed and each click of each campaign, the share of all cases that won it: shape (seeds, clicks)."""
        weights = []
        for records in self.by_seed:
            by_campaign: dict[str, Any] = defaultdict(float)
            for case, record in zip(self.cases, records, strict=True):
                by_campaign[case.campaign] += get_won_clicks(record) / len(self.cases)
            weights.append(np.concatenate(list(by_campaign.values())))
        return np.array(weights)


def summarise_records(records: Sequence[Record], baseline: str) -> list[SummaryRow]:
    """Return a row per agent in `records`, compared with `baseline`: best first, and CPC cap violators last.

    If logged is among the agents on a bid log, budgets other than the log's own appear only in the other agents'
    `by_budget`. If the log's own budget was not run, logged has no row.
    """
    logged = [record for record in records if is_logged_baseline(record)]
    logged_agents = {record["result"]["agent"] for record in logged}
    other_cases = {_get_case(record) for record in logged if not has_own_budget(record)}
    compared = [record for record in records if _get_case(record) not in other_cases]
    if {case.campaign for case in other_cases} - {record["result"]["campaign"] for record in compared}:
        records = compared = [record for record in records if record["result"]["agent"] not in logged_agents]

    runs = _group_comparable_runs(compared)
    all_runs = _group_comparable_runs(records)
    rows = [
        _summarise_agent(agent, agent_runs, agent_runs if agent in logged_agents else all_runs[agent])
        for agent, agent_runs in runs.items()
    ]
    rows.sort(key=lambda row: (row["over_cap"], -row["share_of_optimum"]))
    ranked = {row["agent"] for row in rows if not row["over_cap"]}  # cap violators are not comparable

    def compare_with(agent: str, other: str | None) -> dict[str, Any] | None:
        if other is None or other == agent or not {agent, other} <= ranked:
            return None
        return {"agent": other, **_compare_agents(runs[agent], runs[other])}

    for rank, row in enumerate(rows):
        next_best = rows[rank + 1]["agent"] if rank + 1 < len(rows) else None
        row["versus_baseline"] = compare_with(row["agent"], baseline)
        row["versus_next"] = compare_with(row["agent"], next_best)
    return rows


def format_agent_label(row: SummaryRow) -> str:
    """Return the agent's name in `row` for tables and figures, marked if it violated its cap."""
    if not row["over_cap"]:
        return row["agent"]
    return f"{row['agent']} ({'below min ROAS' if 'expected_roas' in row else 'over the cap'})"


def sort_budget_labels(summary: Summary) -> list[str]:
    """Return the budget labels of `summary` in ascending order of budget."""
    amounts = {label: means["budget"] for row in summary for label, means in row["by_budget"].items()}
    return sorted(amounts, key=lambda label: amounts[label])


def describe_scope(summary: Summary) -> str:
    """Return the phrase for what the intervals and verdicts of `summary` apply to, such as "across campaigns"."""
    return SCOPE_LABELS[_get_scope(len(summary[0]["by_campaign"]))]


def format_summary_title(title: str, summary: Summary) -> str:
    """Return the study's `title`, with the budgets that the means of `summary` cover if those are not all."""
    budgets = summary[0]["budgets"]
    return (
        title
        if len(budgets) == len(sort_budget_labels(summary))
        else f"{title}; means at budget {', '.join(budgets)} only"
    )


def _get_scope(campaign_count: int) -> str:
    if campaign_count >= MIN_SIGN_FLIP_COUNT:
        return "campaigns"
    return "this log" if campaign_count == 1 else "these logs"


def _get_case(record: Record) -> Case:
    return Case(record["result"]["campaign"], record["result"]["budget_label"])


def _group_comparable_runs(records: Sequence[Record]) -> dict[str, AgentRuns]:
    """Group `records` by agent, keeping only the cases that every agent finished with all its seeds."""
    by_agent: dict[str, dict[tuple[Case, int], Record]] = defaultdict(dict)
    for record in records:
        result = record["result"]
        by_agent[result["agent"]][_get_case(record), result["seed"]] = record
    finished = [case_and_seed for agent_records in by_agent.values() for case_and_seed in agent_records]
    seeds = list(dict.fromkeys(seed for _, seed in finished))
    all_cases = dict.fromkeys(case for case, _ in finished)

    def get_seeds(agent: str) -> list[int]:
        first = next(iter(by_agent[agent].values()))
        return seeds if first["draws"] else [first["result"]["seed"]]

    def is_complete(case: Case) -> bool:
        return all(
            (case, seed) in agent_records for agent, agent_records in by_agent.items() for seed in get_seeds(agent)
        )

    cases = [case for case in all_cases if is_complete(case)]
    if not cases:
        return {}
    return {
        agent: AgentRuns(cases, by_seed=[[agent_records[case, seed] for case in cases] for seed in get_seeds(agent)])
        for agent, agent_records in by_agent.items()
    }


def _summarise_agent(agent: str, runs: AgentRuns, budget_runs: AgentRuns) -> SummaryRow:
    """Return the row of `agent`: `by_budget` from `budget_runs`, and all other metrics from `runs`."""
    results = runs.results
    shares_of_budget = runs.get_metric("share_of_budget")
    shares_of_optimum = runs.get_metric("share_of_optimum")
    overruns = [result["cpc_overrun"] for result in results if result.get("cpc_overrun") is not None]
    hard_overruns = [result.get("cpc_overrun") or 0 for result in results if "score" not in result]
    return {
        "agent": agent,
        "runs": len(results),
        "budgets": list(dict.fromkeys(case.budget for case in runs.cases)),
        "source": " and ".join(sorted({result["source"] for result in results})),
        "share_of_optimum": runs.mean(shares_of_optimum),
        "share_of_optimum_interval": _compute_share_interval(runs, shares_of_optimum),
        "share_of_budget": runs.mean(shares_of_budget),
        "share_of_budget_interval": _compute_share_interval(runs, shares_of_budget),
        "worst_seed": float(runs.share_of_optimum.min()),
        "least_share_of_budget": float(shares_of_budget.min()),
        "worst_cpc_overrun": max(overruns, default=None),
        "over_cap": max(hard_overruns, default=0) > MAX_RANKED_OVERRUN,  # a score already penalizes its overrun
        "spend": float(runs.get_metric("spend").mean()),
        **_summarise_clicks(runs),
        **_summarise_value_bounds(results),
        "by_budget": _summarise_by_budget(budget_runs.results),
        **_summarise_monetary_metrics(runs),
        **{key: _average_if_known(results, key) for key in SCORE_KEYS if all(key in result for result in results)},
        "by_campaign": _summarise_by_campaign(runs),
    }


def _summarise_clicks(runs: AgentRuns) -> dict[str, Any]:
    """Return the mean clicks and the eCPC with their intervals; all None unless every log has a click column."""
    clicks = estimate_clicks(runs.click_weights)
    min_clicks, max_clicks = compute_clicks_interval(clicks, campaign_count=len(runs.campaigns))

    def compute_ecpc(click_count: float) -> float | None:
        return runs.known_spend / click_count if click_count else None

    metrics = {
        "clicks": clicks.mean,
        "clicks_interval": [min_clicks, max_clicks],
        "ecpc": compute_ecpc(clicks.mean),
        "ecpc_interval": [compute_ecpc(max_clicks), compute_ecpc(min_clicks)],
    }
    return metrics if runs.has_clicks else dict.fromkeys(metrics)


def _summarise_monetary_metrics(runs: AgentRuns) -> dict[str, float | None]:
    """Return the metrics of the value column and of the revenue column, each only if all `runs` have it."""
    spend = runs.get_metric("spend")
    metrics: dict[str, float | None] = {}
    if all("expected_roas" in result for result in runs.results):
        value = runs.get_metric("value")
        metrics["value"] = float(value.mean())
        metrics["expected_roas"] = float(value.sum() / spend.sum()) if spend.any() else None
    if all("revenue" in result for result in runs.results):
        metrics["revenue"] = float(runs.get_metric("revenue").mean())
        # Weight each run's own ROAS, whose denominator on a bid log is only part of the spend.
        metrics["roas"] = float(np.average(runs.get_metric("roas"), weights=spend)) if spend.any() else None
    return metrics


def _compute_share_interval(runs: AgentRuns, shares: np.ndarray) -> list[float] | None:
    """Return the interval of `shares`, clipped to [0, 1], or to their maximum if a cap violation raises it above 1."""
    if runs.too_few_seeds:
        return None
    return np.clip(compute_campaign_interval(runs.average_by_campaign(shares)), 0, max(shares.max(), 1)).tolist()


def _summarise_by_campaign(runs: AgentRuns) -> dict[str, dict[str, float | None]]:
    """Return each campaign's means over the budgets and seeds of `runs`."""
    shares = runs.average_by_campaign(runs.get_metric("share_of_optimum")).mean(axis=0).tolist()
    means = {}
    for share, (name, indices) in zip(shares, runs.campaigns.items(), strict=True):
        results = [records[index]["result"] for records in runs.by_seed for index in indices]
        means[name] = {"share_of_optimum": share, "clicks": _average_if_known(results, "clicks")}
    return means


def _compare_agents(runs: AgentRuns, other_runs: AgentRuns) -> dict[str, Any]:
    """Compare `runs` with `other_runs`, paired by campaign, budget and seed, and for clicks also by auction.

    The single run of a deterministic agent is paired with each seed of a stochastic one.
    """
    shares, other_shares = runs.get_metric("share_of_optimum"), other_runs.get_metric("share_of_optimum")
    differences = shares - other_shares
    campaign_differences = runs.average_by_campaign(differences)
    clicks = estimate_clicks(runs.click_weights - other_runs.click_weights)

    share_interval = click_interval = None
    if not (runs.too_few_seeds or other_runs.too_few_seeds):
        # Student's interval over the seeds is unbounded, but neither agent can exceed the optimum.
        max_share = max(shares.max(), other_shares.max(), 1)
        limits = shares.min() - max_share, max_share - other_shares.min()
        share_interval = np.clip(compute_campaign_interval(campaign_differences), *limits).tolist()
        # Small counts can agree on all campaigns by chance, so the sampling error sets the minimum width.
        bounds = clicks.get_interval()
        if len(runs.campaigns) > 1:
            click_differences = runs.get_metric("clicks") - other_runs.get_metric("clicks")
            bounds += compute_campaign_interval(runs.average_by_campaign(click_differences))
        click_interval = [min(bounds), max(bounds)]
    fewer_clicks = runs if clicks.mean < 0 else other_runs
    clicks_verdict = "unclear" if fewer_clicks.has_unlabeled_wins else classify_difference(click_interval)
    click_metrics = {"clicks": clicks.mean, "clicks_interval": click_interval, "clicks_verdict": clicks_verdict}

    return {
        "scope": _get_scope(len(runs.campaigns)),
        "share_of_optimum": runs.mean(differences),
        "share_of_optimum_interval": share_interval,
        "share_of_optimum_verdict": classify_difference(share_interval),
        **(click_metrics if runs.has_clicks else dict.fromkeys(click_metrics)),
        **_count_wins("runs", differences),
        **_count_wins("campaigns", campaign_differences.mean(axis=0)),
    }


def _count_wins(prefix: str, differences: np.ndarray) -> dict[str, int]:
    won = int((differences > TOLERANCE).sum())
    lost = int((differences < -TOLERANCE).sum())
    return {f"{prefix}_won": won, f"{prefix}_lost": lost, f"{prefix}_tied": differences.size - won - lost}


def _summarise_by_budget(runs: Sequence[RunResult]) -> dict[str, dict[str, Any]]:
    """Return the means of `runs` and the marginal costs, by budget label. docs/guides/compare.md lists the keys."""
    runs_by_label = defaultdict(list)
    for run in runs:
        runs_by_label[run["budget_label"]].append(run)
    entries = {budget: _compute_budget_means(budget_runs) for budget, budget_runs in runs_by_label.items()}
    outcomes = [BudgetOutcome(row["budget"], row["spend"], row["value"], row["optimum"]) for row in entries.values()]
    for entry, margin in zip(
        entries.values(), compute_marginal_metrics(outcomes, _has_monetary_value(runs)), strict=True
    ):
        entry |= margin
    return entries


def _summarise_value_bounds(results: Sequence[RunResult]) -> dict[str, Any]:
    """Return the mean value bounds and unconfirmed share of `results`, or {} if no run had censored prices."""
    if not any(result.get("value_range") for result in results):
        return {}
    ranges = [result.get("value_range") or [result["value"]] * 2 for result in results]
    return {
        "value": float(np.mean([result["value"] for result in results])),
        "value_range": np.mean(ranges, axis=0).tolist(),
        "unconfirmed": float(np.mean([result.get("unconfirmed") or 0 for result in results])),
    }


def _average_if_known(runs: Sequence[RunResult], key: str) -> float | None:
    """Return the mean of the metric `key` over `runs`, or None if any run lacks a value."""
    values = [run[key] for run in runs]
    return None if None in values else fmean(values)


def _compute_budget_means(runs: Sequence[RunResult]) -> dict[str, Any]:
    keys = ("share_of_optimum", "budget", "spend", "share_of_budget", "value", "optimum")
    means: dict[str, Any] = {key: fmean(run[key] or 0 for run in runs) for key in keys}
    means["clicks"] = _average_if_known(runs, "clicks")
    means["cpc"] = None
    if _has_monetary_value(runs):
        means["expected_roas"] = means["value"] / means["spend"] if means["spend"] else None
    elif means["value"]:
        means["cpc"] = means["spend"] / means["value"]
    means |= _summarise_value_bounds(runs) or {"value_range": None, "unconfirmed": None}
    means["ran_out_on"] = list(dict.fromkeys(run["campaign"] for run in runs if run.get("log_ran_out")))
    means["log_ran_out"] = bool(means["ran_out_on"])
    return means


def _has_monetary_value(runs: Sequence[RunResult]) -> bool:
    return any("expected_roas" in run for run in runs)


def flatten_row(row: SummaryRow) -> dict[str, Any]:
    """Flatten `row` to scalar cells. Differences from the baseline get the prefix `versus_`."""
    metrics = {key: value for key, value in row.items() if key not in NESTED_KEYS}
    metrics["budgets"] = ", ".join(row["budgets"])
    metrics |= {f"versus_{key}": value for key, value in (row["versus_baseline"] or {}).items()}
    return split_interval_bounds(metrics)


def split_interval_bounds(metrics: dict[str, Any]) -> dict[str, Any]:
    """Split each interval in `metrics` into two keys: `clicks_interval` into `clicks_low` and `clicks_high`."""
    cells = {}
    for key, value in metrics.items():
        if key.endswith(INTERVAL_SUFFIXES):
            name = key.rpartition("_")[0]
            cells[f"{name}_low"], cells[f"{name}_high"] = value or (None, None)
        else:
            cells[key] = value
    return cells


def render_summary_html(title: str, summary: Summary, baseline: str) -> str:
    """Render the main metrics of `summary`, and each agent's difference from `baseline`, under `title`."""
    headings = ["agent", "% of the optimum", "clicks", "eCPC", f"points against {baseline}", "verdict", "runs won–lost"]
    rows = []
    for row in summary:
        cells = [format_agent_label(row), _format_share(row), row["clicks"], row["ecpc"]]
        if versus := row["versus_baseline"]:
            runs = f"{versus['runs_won']}–{versus['runs_lost']}"
            cells += [_format_share(versus, sign="+"), versus["share_of_optimum_verdict"], runs]
        else:
            cells += [None, None, None]
        rows.append(cells)
    caption = f"{format_summary_title(title, summary)}. The intervals and the verdicts are {describe_scope(summary)}."
    return render_html_table(caption, headings, rows)


def _format_share(metrics: dict[str, Any], sign: str = "") -> str:
    """Format the share of the optimum in `metrics` as a percentage, with its interval unless the width is zero."""
    mean = f"{100 * metrics['share_of_optimum']:{sign}.2f}"
    low, high = metrics["share_of_optimum_interval"] or (0, 0)
    return mean if low == high else f"{mean} ({100 * low:{sign}.2f} to {100 * high:{sign}.2f})"
