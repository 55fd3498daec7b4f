"""The published experiments: the agents of each, and the rows of its result tables."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bidders import Lin
from cli import published
from cli.agent_factory import AgentSpec, find_agent
from learners import Dqn, Sac
from rtbcore import Campaign
from rtbcore.data import CAMPAIGNS
from rtbcore.data.datasets.ad_scenarios import SCENARIOS
from rtbcore.intervals import compute_mean_interval
from rtbcore.studies import Study
from rtbcore.studies.estimates import classify_regret, estimate_seed_mean
from rtbcore.studies.records import Record
from rtbcore.studies.summary import summarise_records
from rtbcore.utils.display import Progress

Row = dict[str, Any]  # as `rtb reproduce --json` prints it

# Any other label is the name of a built-in agent with default parameters.
VARIANTS = {
    "dqn": AgentSpec(Dqn, {"recipe": "paper"}),
    "dqn+ortb1": AgentSpec(Dqn, {"recipe": "paper", "formula": "ortb1"}),
    "sac": AgentSpec(Sac, {"recipe": "paper", "formula": "linear"}),
    "sac+ortb1": AgentSpec(Sac, {"recipe": "paper"}),
    "dqn+lal": AgentSpec(Dqn, {"recipe": "paper", "lookalike": "zscore"}),
    "sac+ortb1+lal": AgentSpec(Sac, {"recipe": "paper", "lookalike": "zscore"}),
    "our sac": AgentSpec(Sac),
}

THOMPSON_AGENTS = ["thompson", "thompson-thesis"]
THOMPSON_BASELINES = ["ucb", "epsilon-greedy", "softmax"]
THOMPSON_IMPRESSIONS = (10_000, 100_000, 500_000)  # the three horizons in Haider's thesis


class PaperTable(NamedTuple):
    """A published table to reproduce."""

    name: str
    agents: Sequence[str]  # labels
    paper_metrics: Sequence[str] = ("clicks", "ecpc")

    @property
    def metrics(self) -> list[str]:
        """The paper's metrics, and the metric by which agents are ranked."""
        return [*self.paper_metrics, "share_of_optimum"]


CAI = PaperTable(published.CAI_TABLE, ["mcpc", "lin", "ss-mdp", "rlb"], ["impressions", "clicks", "cost"])
TABLE_IV = PaperTable("IV", ["dqn", "dqn+ortb1", "sac", "sac+ortb1"])
TABLE_V = PaperTable("V", ["dqn", "dqn+ortb1", "sac", "dqn+lal", "sac+ortb1+lal"])
TABLE_VI = PaperTable("VI", ["lin", "rand", "drlb", "sac+ortb1"], ["impressions", "share_of_budget"])
TABLE_VII = PaperTable("VII", ["lin", "rlb", "cmdp", "drlb", "sac+ortb1", "our sac", "planner"])
TABLE_X = PaperTable("X", ["lin", "drlb", "sac+ortb1", "our sac"])
YAKOVLEVA_NOTES = ("Means over seeds, under protocol paper. Learners follow the paper's recipe, except our sac.",)
INTERVALS_NOTE = "A campaign's 95% intervals apply to that log only, and cover the seeds and the sampling error."


@dataclass(frozen=True)
class Experiment:
    """A comparison of bidders: one study, whose runs fill one or two tables."""

    tables: Sequence[PaperTable]
    protocol: str = "paper"
    train_on_others: bool = False
    variants: dict[str, AgentSpec] = field(default_factory=VARIANTS.copy)
    notes: Sequence[str] = YAKOVLEVA_NOTES

    def get_agent_specs(self) -> dict[str, AgentSpec]:
        """Return the agents of all tables, by label."""
        labels = [label for table in self.tables for label in table.agents]
        return {label: self.variants.get(label) or AgentSpec(find_agent(label)) for label in labels}


def build_bidding_experiment(name: str, campaigns: Sequence[Campaign]) -> Experiment:
    """Build the experiment `name`, with the tables that `campaigns` have the data for."""
    if name == "rlb":
        return _build_rlb_experiment(campaigns)
    if name == "sac-ablation":
        return _build_sac_ablation(campaigns)
    if name == "sac-comparison":
        return Experiment([TABLE_VI, TABLE_VII])
    note = "Learners were trained on the other campaigns. lin, and their λ₀, are fitted on each one's training log."
    return Experiment([TABLE_X], train_on_others=True, notes=[note, *YAKOVLEVA_NOTES])


def _build_rlb_experiment(campaigns: Sequence[Campaign]) -> Experiment:
    experiment = Experiment([CAI], protocol="rlb", notes=[])
    if any(_find_ipinyou_id(campaign) != published.CAI_CAMPAIGN for campaign in campaigns):
        return experiment
    note = (
        f"lin has the published b0 of {published.CAI_B0}. Equal results need Cai et al.'s pCTRs; fetched ones differ."
    )
    return replace(experiment, variants={"lin": AgentSpec(Lin, {"b0": published.CAI_B0})}, notes=[note])


def _build_sac_ablation(campaigns: Sequence[Campaign]) -> Experiment:
    if all(map(_supports_lookalike, campaigns)):
        tables = [TABLE_IV, TABLE_V]
        note = "Table V's data is private, so it has no published results here. lal is lookalike=zscore."
    else:
        tables = [TABLE_IV]
        note = "Table V is omitted, since lookalike needs user features and a log here has none."
    return Experiment(tables, notes=[note, *YAKOVLEVA_NOTES])


def _supports_lookalike(campaign: Campaign) -> bool:
    return campaign.is_synthetic or bool(campaign.test.features) or campaign.test.lookalike is not None


def _find_ipinyou_id(campaign: Campaign) -> str | None:
    """Identify `campaign` by its test log's totals. Its name is not enough: a sample may be stored under an id."""
    counts = (len(campaign.test), campaign.test.clicks, campaign.test.cost)
    return next((name for name, known in CAMPAIGNS.items() if known.test == counts), None)


def build_table_rows(table: PaperTable, study: Study, campaigns: Sequence[Campaign]) -> list[Row]:
    """Return the mean over seeds, with its interval, of each metric of `table` per campaign and agent of `study`.

    Published values are included only for those of `campaigns` that are the real iPinYou log.
    """
    real_ids = {campaign.name: _find_ipinyou_id(campaign) for campaign in campaigns if campaign.source == "real"}
    sources = {run["campaign"]: run["source"] for run in study.runs}
    records = defaultdict(list)
    for record in study.records:
        records[record["result"]["campaign"], record["result"]["agent"]].append(record)

    rows = []
    for campaign, source in sources.items():
        real_id = real_ids.get(campaign)
        for agent in table.agents:
            row: Row = {"table": table.name, "campaign": campaign, "source": source, "agent": agent}
            agent_records = records[campaign, agent]
            for metric in table.metrics:
                row[metric] = _compute_mean([record["result"][metric] for record in agent_records])
                row[f"{metric}_interval"] = _compute_interval(agent_records, metric)
                published_value = published.get_published_value(table.name, metric, real_id, agent) if real_id else None
                if published_value is not None:
                    row[f"published_{metric}"] = published_value
            rows.append(row)
    return rows


def _compute_interval(records: Sequence[Record], metric: str) -> list[float] | None:
    """Return the interval of `metric` as `rtb compare` computes it for `records`, or else the interval over seeds."""
    if not records:
        return None
    (summary,) = summarise_records(records, baseline="")
    if f"{metric}_interval" in summary:
        return summary[f"{metric}_interval"]
    if len(records) == 1:
        return None
    low, high = estimate_seed_mean(np.array([record["result"][metric] for record in records], float)).get_interval()
    return [max(low, 0), high]


def _compute_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean of the `values` that are not None. If all are equal, an int stays an int."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return known[0] if len(set(known)) == 1 else float(np.mean(known))


def run_thompson_experiment(run_count: int, progress: Progress) -> list[Row]:
    """Simulate `run_count` runs per scenario and horizon of Haider's thesis; return mean regrets and verdicts."""
    from learners.bandits import run_ads

    cases = [(scenario, impressions) for scenario in SCENARIOS for impressions in THOMPSON_IMPRESSIONS]
    rows = []
    for scenario, impressions in cases:
        row: Row = {"scenario": scenario, "source": "simulated", "impressions": impressions}
        final_regrets = {}
        for agent in THOMPSON_AGENTS + THOMPSON_BASELINES:
            regrets = run_ads(agent, scenario, impressions, run_count).regret[:, -1]
            row[agent] = {"regret": float(regrets.mean()), "regret_interval": compute_mean_interval(regrets, lowest=0)}
            final_regrets[agent] = regrets
        baseline_regrets = [final_regrets[baseline] for baseline in THOMPSON_BASELINES]
        for agent in THOMPSON_AGENTS:
            row[agent]["verdict"] = classify_regret(final_regrets[agent], baseline_regrets)
        rows.append(row)
        progress("Running the scenarios", len(rows), len(cases))
    return rows
