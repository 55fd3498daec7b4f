"""The entry points of studies: `Study.run`, `compare`, `load_study` and `for_validation`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

from rtbcore.agents.base import Agent
from rtbcore.agents.loading import is_built_in
from rtbcore.data.split import split_entry
from rtbcore.data.store.entry import Entry
from rtbcore.model.log import Campaign, Log
from rtbcore.prices.imputation import impute_prices
from rtbcore.protocols.budget import DEFAULT_BUDGET, Budget
from rtbcore.protocols.protocol import Amount, Protocol, format_protocol, make_protocol
from rtbcore.studies.executors import run_jobs
from rtbcore.studies.jobs import Failure
from rtbcore.studies.plan import JobGroup, Plan, PlannedRun
from rtbcore.studies.records import Record
from rtbcore.studies.storage import Manifest, StudyStorage
from rtbcore.studies.summary import SummaryRow, flatten_row, render_summary_html, summarise_records
from rtbcore.utils.cores import count_cpu_cores
from rtbcore.utils.display import Progress, escape_control_characters, format_sources, ignore_progress
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File, normalize_json

if TYPE_CHECKING:
    import pandas as pd

MAX_RUNS = 1_000_000  # all their records are held in memory
DEFAULT_SEEDS = 5
MAX_SERIAL_JOBS = 100  # this many replays take about a second, as does starting worker processes
VALIDATION_TRAIN_SHARE = Fraction(2, 3)  # of the training rows; the remainder still suffices to rank hyperparameters


@dataclass(frozen=True, repr=False)
class Study:
    """The runs of campaigns × agents × budgets × seeds. Make one with `Study.run` or `load_study`."""

    records: list[Record]  # of the finished runs, by campaign, agent, budget and seed
    failures: list[dict[str, Any]]  # for each run that failed, its campaign, agent, budget, seed and `error`
    baseline: str
    reused: int = 0  # the number of records read from the output directory
    resumed: int = 0  # the number of reused records that belong to user-defined agents
    redone: int = 0  # the number of stored runs of user-defined agents that were rerun because `resume` was off

    @classmethod
    def run(
        cls,
        campaigns: Campaign | Sequence[Campaign],
        agents: Sequence[Agent] | Mapping[str, Agent],
        budgets: Sequence[Budget | Amount] = (DEFAULT_BUDGET,),
        seeds: int | Sequence[int] = DEFAULT_SEEDS,
        protocol: str | Protocol | None = None,
        *,
        baseline: str | None = None,
        train_on_others: bool = False,
        out: File | None = None,
        resume: bool = False,
        jobs: int | None = None,
        scheduler: str | None = None,
        progress: Progress = ignore_progress,
    ) -> Study:
        """Replay each agent on each campaign, at each budget and with each seed. Runs fail independently.

        Args:
            campaigns: One or several. Those with the same name are numbered.
            agents: A list, or a dict from labels to agents where two have the same name.
            budgets: Shares such as "1/32", or `Budget`s.
            seeds: A list of seeds, or a number N for 0 to N − 1.
            protocol: A name in `PROTOCOLS`, or one from `make_protocol`.
            baseline: The agent with which the summary compares the others. By default logged on bid logs, or else
                lin, or else the first.
            train_on_others: Whether, for each campaign, learners are trained on all the others instead.
            out: A directory in which to store each run on completion. Stored runs of built-in agents are reused.
            resume: Whether to reuse your own agents' runs in `out` too. Set it only if none of their dependencies
                has changed, such as a module that they import or a file that they read.
            jobs: The number of local processes. By default all cores, unless the study is small.
            scheduler: The address of a Dask scheduler, to use instead of local processes.
            progress: A callback that receives the number of completed runs.

        Example:
            >>> Study.run(load_campaign("2997"), [Lin(), Planner()], ["1/64", "1/16"], out="kept").summary()
        """
        if jobs and scheduler:
            raise InputError("give `jobs=` or `scheduler=`, not both")
        if resume and not out:
            raise InputError("`resume=True` needs the study's directory: give `out=DIR`")
        agents = _label_agents(agents)
        protocol = make_protocol(protocol)
        plan = Plan(
            campaigns=_prepare_campaigns(campaigns, agents.values(), protocol),
            agents=agents,
            budgets=list(dict.fromkeys(map(Budget.of, budgets))),
            seeds=range(seeds) if isinstance(seeds, int) else seeds,
            protocol=protocol,
            train_on_others=train_on_others,
        )
        _validate_plan(plan)
        on_bid_logs = all(campaign.test.is_bid_log for campaign in plan.campaigns)
        baseline = _choose_baseline(baseline, agents, on_bid_logs)

        storage = StudyStorage(out) if out else None
        runs = plan.list_runs(hash_contents=storage is not None)
        completed: dict[str, Record] = {}
        if storage:
            completed = {run.key: record for run in runs if (record := storage.read_run(run.key))}
            storage.initialize(Manifest(baseline, [run.key for run in runs]))

        # A user-defined agent may depend on code or files outside its key, so only `resume` reuses its runs.
        user_agent_labels = {label for label, agent in agents.items() if not is_built_in(agent)}
        stored_user_keys = [run.key for run in runs if run.key in completed and run.agent in user_agent_labels]
        if storage and not resume:
            for key in stored_user_keys:
                storage.archive_run(key)
                del completed[key]
        reused = len(completed)

        groups = plan.group_runs(run for run in runs if run.key not in completed)
        workers = jobs or _choose_worker_count(groups)
        failed: dict[str, dict[str, Any]] = {}
        for finished in run_jobs([group.job for group in groups], plan.campaigns, workers, scheduler):
            for run, outcome in groups[finished.job].pair_outcomes(finished.outcomes):
                if isinstance(outcome, Failure):
                    failed[run.key] = {**run.get_identifiers(), "error": outcome.cause}
                    continue
                completed[run.key] = _complete_record(outcome, run, agents[run.agent])
                if storage:
                    storage.write_run(run.key, completed[run.key])
            progress("Comparing", len(completed) + len(failed), len(runs))

        return cls(
            records=[completed[run.key] for run in runs if run.key in completed],
            failures=[failed[run.key] for run in runs if run.key in failed],
            baseline=baseline,
            reused=reused,
            resumed=len(stored_user_keys) if resume else 0,
            redone=0 if resume else len(stored_user_keys),
        )

    @property
    def runs(self) -> list[dict[str, Any]]:
        """The runs as `rtb replay --json` prints them, with the budget as it was given in `budget_label`."""
        return [record["result"] for record in self.records]

    @property
    def title(self) -> str:
        """A description of the data and the protocol, for a table or a figure."""
        runs = self.runs
        if not runs:
            return "no finished runs"
        terms = dict.fromkeys(format_protocol(run["protocol"], market=run) for run in runs)  # may vary by campaign
        parts = [
            format_sources({run["campaign"]: run["source"] for run in runs}),
            f"protocol {' or '.join(terms)}",
            f"budget {', '.join(dict.fromkeys(run['budget_label'] for run in runs))}",
        ]
        if seeds := {record["result"]["seed"] for record in self.records if record["draws"]}:
            parts.append("1 seed" if len(seeds) == 1 else f"{len(seeds)} seeds")
        return ", ".join(parts)

    def frame(self) -> pd.DataFrame:
        """Return a row for each finished run."""
        import pandas as pd

        return pd.DataFrame(self.runs)

    def summary(self) -> pd.DataFrame:
        """Return a row for each agent, the best first.

        An interval is two columns, such as `clicks_low` and `clicks_high`. Those that start with `versus_` hold the
        differences from the baseline.

        Example:
            >>> study.summary()[["agent", "share_of_optimum", "versus_runs_won"]].to_latex(escape=True)
        """
        import pandas as pd

        frame = pd.DataFrame(map(flatten_row, self.summary_rows()))
        counts = frame.filter(regex="_(won|lost|tied)$")  # the baseline has none, which would make them floats
        return frame.astype(dict.fromkeys(counts, "Int64"))

    def summary_rows(self) -> list[SummaryRow]:
        """Return the `summary` of `rtb compare --json`, including `by_campaign`, `by_budget` and `versus_next`."""
        return summarise_records(self.records, self.baseline)

    def by_budget(self) -> pd.DataFrame:
        """Return a row for each agent and budget, with its `marginal_cpc`."""
        import pandas as pd

        return pd.DataFrame(
            {"agent": row["agent"], "source": row["source"], "budget_label": label, **means}
            for row in self.summary_rows()
            for label, means in row["by_budget"].items()
        )

    def __repr__(self) -> str:
        failed = f", {len(self.failures):,} failed" if self.failures else ""
        agents = ", ".join(dict.fromkeys(run["agent"] for run in self.runs))
        description = f" of {agents} on {self.title}" if self.records else ""
        return escape_control_characters(f"<Study: {len(self.records):,} runs{description}{failed}>")

    def _repr_html_(self) -> str | None:
        summary = self.summary_rows()
        failed = f"; {len(self.failures):,} runs failed" if self.failures else ""
        return render_summary_html(self.title + failed, summary, self.baseline) if summary else None


def compare(
    campaigns: Campaign | Sequence[Campaign],
    agents: Sequence[Agent] | Mapping[str, Agent],
    budgets: Sequence[Budget | Amount] = (DEFAULT_BUDGET,),
    seeds: int | Sequence[int] = DEFAULT_SEEDS,
    protocol: str | Protocol | None = None,
    *,
    baseline: str | None = None,
    train_on_others: bool = False,
    out: File | None = None,
    resume: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> pd.DataFrame:
    """Run a study, and return it as a table.

    Args:
        campaigns: One or several.
        agents: A list, or a dict from labels to agents.
        budgets: Shares such as "1/32", or `Budget`s.
        seeds: A list of seeds, or their number.
        protocol: A name in `PROTOCOLS`, or one from `make_protocol`.
        baseline, train_on_others, out, resume, jobs, scheduler, progress: As for `Study.run`.

    Returns:
        A row for each run, with the metrics of a replay. Runs that failed come last, with their cause in `error`.

    Example:
        >>> frame = compare(load_campaign("2997"), [Lin(), Planner()], ["1/64", "1/16"], seeds=3)
        >>> frame.groupby("agent")["share_of_optimum"].mean()
    """
    import pandas as pd

    study = Study.run(
        campaigns,
        agents,
        budgets,
        seeds,
        protocol,
        baseline=baseline,
        train_on_others=train_on_others,
        out=out,
        resume=resume,
        jobs=jobs,
        scheduler=scheduler,
        progress=progress,
    )
    return pd.DataFrame(study.runs + study.failures)


def load_study(path: File) -> Study:
    """Load the last study run in the directory `path`. Unfinished runs are listed as failures."""
    storage = StudyStorage(path)
    manifest = storage.read_manifest()
    records = []
    failures = []
    for key in manifest.runs:
        if record := storage.read_run(key):
            records.append(record)
        else:
            failures.append({"run": key, "error": "unfinished or damaged"})
    return Study(records, failures, manifest.baseline, reused=len(records))


def _label_agents(agents: Sequence[Agent] | Mapping[str, Agent]) -> dict[str, Agent]:
    if isinstance(agents, Mapping):
        return dict(agents)
    by_name = {agent.name: agent for agent in agents}
    if len(by_name) < len(agents):
        raise InputError(
            f"duplicate agent names in {[agent.name for agent in agents]}; give a dict from labels to agents"
        )
    return by_name


def _prepare_campaigns(
    campaigns: Campaign | Sequence[Campaign], agents: Collection[Agent], protocol: Protocol
) -> list[Campaign]:
    """Give `campaigns` unique names, impute censored prices, and drop the large features that no agent reads."""
    features_read = {(getattr(agent, "cold_start", None) or "").lower() for agent in agents}
    may_read_any = protocol.rules.first_price or not all(map(is_built_in, agents))  # shading reads them too

    def prepare_log(log: Log) -> Log:
        if log.value is None:  # with a value column, the price model needs the values as a replay scales them
            log = impute_prices(log)  # once, and not in each job
        if may_read_any or log.is_bid_log:
            return log
        return replace(log, features={name: column for name, column in log.features.items() if name in features_read})

    name_counts = Counter[str]()
    prepared = []
    for campaign in [campaigns] if isinstance(campaigns, Campaign) else campaigns:
        name_counts[campaign.name] += 1
        count = name_counts[campaign.name]
        name = campaign.name if count == 1 else f"{campaign.name} ({count})"
        train = prepare_log(campaign.train) if isinstance(campaign.train, Log) else campaign.train
        prepared.append(Campaign(name, train, prepare_log(campaign.test), campaign.source))
    return prepared


def _validate_plan(plan: Plan) -> None:
    if not 0 < plan.size <= MAX_RUNS:
        raise InputError(
            f"a study needs a campaign, an agent, a budget and a seed, and at most {MAX_RUNS:,} runs; "
            f"got {plan.size:,} runs"
        )
    if plan.train_on_others and len(plan.campaigns) < 2:
        raise InputError(f"training on the other campaigns needs at least two campaigns; got {len(plan.campaigns)}")


def _choose_baseline(requested: str | None, agents: Mapping[str, Agent], on_bid_logs: bool) -> str:
    if not requested:
        defaults = ["logged", "lin"] if on_bid_logs else ["lin"]
        return next(name for name in [*defaults, *agents] if name in agents)
    if requested not in agents:
        raise InputError(f"the baseline {requested!r} is not among the agents: {', '.join(agents)}")
    return requested


def _choose_worker_count(groups: Sequence[JobGroup]) -> int:
    training_count = sum(group.trains for group in groups)
    return count_cpu_cores() if training_count > 1 or len(groups) > MAX_SERIAL_JOBS else 1


def _complete_record(record: Record, run: PlannedRun, agent: Agent) -> Record:
    """Add the identifiers and inputs of `run` to `record`, normalized as if read back from disk."""
    result = record["result"] | run.get_identifiers()
    return normalize_json(
        {"result": result, "detail": record["detail"], "made_by": run.made_by, "draws": agent.draws()}
    )


def for_validation(campaign: Campaign) -> Campaign:
    """Split the training log of `campaign`: two thirds for fitting, the last third for scoring. Drop the test log.

    The returned campaign's name ends in "(validation)", to distinguish its results from test results.

    Example:
        >>> compare(for_validation(load_campaign("2997")), {"20": Lin(b0=20), "40": Lin(b0=40)})
    """
    if not isinstance(campaign.train, Log) or len(campaign.train) < 2:
        raise InputError(f"{campaign.name}: validation divides the training log, so it needs that log's rows")
    split = split_entry(f"{campaign.name} (validation)", Entry(campaign.train, test=None), VALIDATION_TRAIN_SHARE)
    return replace(split, source=campaign.source)
