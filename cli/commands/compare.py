"""`rtb compare`: compare agents or pCTR models, with confidence intervals."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from cli import options
from cli.compiling import precompile_for_log
from cli.inputs import DataOptions, expand_all, split_lists
from cli.views.text import print_json, show_progress

if TYPE_CHECKING:
    from cli.outputs import StudyOutputs
    from rtbcore import Agent, Budget, Protocol


@click.command()
@options.data_options
@click.option(
    "--agent",
    "names",
    multiple=True,
    metavar="NAME,...",
    help="The agents to compare, or `all`. With --pctr the default is planner.",
)
@options.policies_option
@click.option(
    "--pctr",
    metavar="COLUMN,...",
    multiple=True,
    help="Compare the pCTR models in these columns, by observed clicks or revenue.",
)
@options.budgets_options
@options.protocol_options()
@options.set_option
@options.seeds_option
@options.execution_options
@click.option("--validate", is_flag=True, help="Score on the last third of the training log, and not on the test log.")
@options.baseline_option
@options.report_option
@options.csv_option
@options.plot_option("the summary")
@options.json_option
def compare(
    inputs: DataOptions,
    names: tuple[str, ...],
    policies: tuple[str, ...],
    pctr: tuple[str, ...],
    budgets: list[Budget],
    protocol: Protocol,
    settings: tuple[str, ...],
    seeds: int,
    execution: options.ExecutionOptions,
    validate: bool,
    baseline: str | None,
    report: str | None,
    csv: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Run campaigns × agents × budgets × seeds, and report which differences are significant.

    --campaign takes several names, or `all`, and --log may be repeated. A setting goes to every agent that has
    its parameter, and AGENT.KEY=VALUE to one. KEY=A,B runs the agent once with each value.
    """
    from cli.agent_factory import add_required_columns, list_agent_files, needs_features
    from cli.outputs import StudyOutputs
    from cli.views import export
    from cli.views import study as views
    from rtbcore.studies import Study

    if not (names or policies or pctr):
        raise click.UsageError("Missing option '--agent'.")
    if pctr and (baseline or report or plot or validate):
        raise click.UsageError(
            "--pctr compares each model with the first, and takes no --baseline, --report, --plot or --validate"
        )
    if not (names or policies):
        names = ("planner",)
    agents = _build_agents(names, policies, settings, protocol, on_bid_logs=False)
    outputs = StudyOutputs(report, csv, plot, output_directory=execution["out"])
    outputs.validate(inputs=[*inputs.files, *policies, *list_agent_files(agents.values())])
    if pctr:
        _compare_pctr_models(inputs, split_lists(*pctr), agents, budgets, seeds, protocol, execution, outputs, as_json)
        return
    load = inputs.load_for_validation if validate else inputs.load
    campaigns = load(features=needs_features(agents.values(), protocol))
    if all(campaign.test.is_bid_log for campaign in campaigns):
        agents = _build_agents(names, policies, settings, protocol, on_bid_logs=True)
    elif protocol.max_cpc and all(protocol.resolve_defaults(campaign).has_soft_cap for campaign in campaigns):
        agents = _build_agents(names, policies, settings, protocol.resolve_defaults(campaigns[0]), on_bid_logs=False)

    with show_progress() as progress, precompile_for_log(campaigns[0].test, protocol, will_train=False):
        campaigns = [add_required_columns(campaign, agents.values(), progress) for campaign in campaigns]
        study = Study.run(
            campaigns, agents, budgets, seeds, protocol, baseline=baseline, **execution, progress=progress
        )
    summary = study.summary_rows()

    if as_json:
        print_json({"runs": study.runs, "summary": summary, "failures": study.failures})
    elif summary:
        views.print_summary(study, summary)
    if summary:
        outputs.write_report(lambda: views.render_page(study))
    if study.runs:
        outputs.write_tables(study.frame)
    if summary and plot:
        from rtbcore import figures

        export.write_figure(figures.summary(study), plot)
    views.report_study_status(study)


def _build_agents(
    names: tuple[str, ...], policies: tuple[str, ...], settings: tuple[str, ...], protocol: Protocol, on_bid_logs: bool
) -> dict[str, Agent]:
    """Create the agents by label. "all" expands to those that support `protocol`, plus logged if `on_bid_logs`."""
    from cli.agent_factory import AGENTS, load_policy_agents, make_variants

    if not names:
        return load_policy_agents(policies, settings, used_labels=())
    has_cap = bool(protocol.max_cpc or protocol.min_roas) and not protocol.has_soft_cap
    supported = [name for name, agent_class in AGENTS.items() if not (has_cap and agent_class.under_cap == "refuse")]
    supported = [name for name in supported if on_bid_logs or name != "logged"]
    agents = make_variants(expand_all(split_lists(*names), supported), settings)
    return agents | load_policy_agents(policies, settings=(), used_labels=agents)


def _compare_pctr_models(
    inputs: DataOptions,
    columns: list[str],
    agents: dict[str, Agent],
    budgets: list[Budget],
    seeds: int,
    protocol: Protocol,
    execution: options.ExecutionOptions,
    outputs: StudyOutputs,
    as_json: bool,
) -> None:
    """Run `agents` with each of `columns` as the pCTR, print the comparison, and write its runs to `outputs`."""
    import pandas as pd

    from cli.agent_factory import add_required_columns, needs_features
    from cli.views.pctr_models import print_comparison
    from cli.views.study import report_study_status
    from rtbcore.studies import compare_pctrs

    models = inputs.load_pctr_models(columns, features=needs_features(agents.values(), protocol))
    with show_progress() as progress:
        models = {name: add_required_columns(model, agents.values(), progress) for name, model in models.items()}
        comparison = compare_pctrs(models, agents, budgets, seeds, protocol, **execution, progress=progress)

    if as_json:
        document = {"runs": comparison.runs, "decided_by": comparison.decided_by}
        print_json(document | {"summary": comparison.summary, "failures": comparison.failures})
    elif comparison.summary:
        print_comparison(comparison, next(iter(models.values())))
    if comparison.runs:
        outputs.write_tables(lambda: pd.DataFrame(comparison.runs))
    report_study_status(comparison.study)
