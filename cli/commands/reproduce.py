"""`rtb reproduce`: rerun the published experiments under one set of rules."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from cli import options, published
from cli.inputs import DataOptions
from cli.views.text import print_json, print_note, print_tables, show_progress

if TYPE_CHECKING:
    from cli.outputs import StudyOutputs

EXPERIMENT_NAMES = ("rlb", "sac-ablation", "sac-comparison", "new-ads", "thompson")
THOMPSON_OPTIONS = ("--runs", "--report", "--csv", "--plot", "--json")


@click.command()
@click.argument("name", type=click.Choice(EXPERIMENT_NAMES, case_sensitive=False))
@options.data_options
@options.set_option
@options.seeds_option
@options.execution_options
@click.option("--runs", type=click.IntRange(2), default=100, metavar="R", help="Runs for thompson.  [default: 100]")
@options.baseline_option
@options.report_option
@options.csv_option
@options.plot_option("the paper's figures")
@options.json_option
def reproduce(
    name: str,
    inputs: DataOptions,
    settings: tuple[str, ...],
    seeds: int,
    execution: options.ExecutionOptions,
    runs: int,
    baseline: str | None,
    report: str | None,
    csv: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Run a published comparison, on all nine campaigns unless others are named.

    Published results are shown only for campaigns that use the real log.

    \b
        rlb             Cai et al.'s four agents on campaign 2997
        sac-ablation    Yakovleva et al., tables IV and V
        sac-comparison  their tables VI and VII
        new-ads         their table X: policies trained without the campaign
        thompson        Haider's claim that Thompson sampling wins
    """
    from cli.outputs import StudyOutputs

    outputs = StudyOutputs(report, csv, plot, output_directory=execution["out"])
    given_flags = _list_given_flags()
    if name == "thompson":
        if unused := [flag for flag in given_flags if flag not in THOMPSON_OPTIONS]:
            raise click.UsageError(f"thompson takes only {', '.join(THOMPSON_OPTIONS)}, not {', '.join(unused)}")
        _reproduce_thompson(runs, outputs, as_json)
    elif "--runs" in given_flags:
        raise click.UsageError(f"--runs is for thompson; {name} takes --seeds")
    else:
        _reproduce_bidding(name, inputs, settings, seeds, execution, baseline, outputs, as_json)


def _list_given_flags() -> list[str]:
    """List the flags given on the command line, including those set to their default value."""
    context = click.get_current_context()
    return [
        option.opts[0]
        for option in context.command.params
        if isinstance(option, click.Option)
        and context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
    ]


def _reproduce_bidding(
    name: str,
    inputs: DataOptions,
    settings: tuple[str, ...],
    seeds: int,
    execution: options.ExecutionOptions,
    baseline: str | None,
    outputs: StudyOutputs,
    as_json: bool,
) -> None:
    from cli.agent_factory import add_required_columns, make_labeled_agents
    from cli.experiments import INTERVALS_NOTE, build_bidding_experiment, build_table_rows
    from cli.views import export
    from cli.views import reproduce as views
    from cli.views.study import report_study_status
    from rtbcore.studies import Study

    outputs.validate(inputs.files)
    if not inputs.has_source:
        default_campaigns = (published.CAI_CAMPAIGN,) if name == "rlb" else published.CAMPAIGNS
        inputs = replace(inputs, campaign=default_campaigns)
    with show_progress() as progress:
        campaigns = inputs.load(features=name == "sac-ablation")  # for the lookalike agents of its table V
        experiment = build_bidding_experiment(name, campaigns)
        agents = make_labeled_agents(experiment.get_agent_specs(), settings)
        campaigns = [add_required_columns(campaign, agents.values(), progress) for campaign in campaigns]
        study = Study.run(
            campaigns,
            agents,
            seeds=seeds,
            protocol=experiment.protocol,
            baseline=baseline,
            train_on_others=experiment.train_on_others,
            **execution,
            progress=progress,
        )

    all_rows = []
    tables = []
    for paper_table in experiment.tables:
        rows = build_table_rows(paper_table, study, campaigns)
        all_rows += rows
        tables.append(views.build_bidding_table(paper_table, rows))
    notes = [*experiment.notes, INTERVALS_NOTE]
    summary = study.summary_rows()

    if as_json:
        study_fields = {"runs": study.runs, "summary": summary, "failures": study.failures}
        print_json({"name": name, "rows": all_rows, "notes": notes, **study_fields})
    else:
        views.print_comparison(tables, study, summary)
        for line in notes:
            print_note(line)
    if summary:
        outputs.write_report(lambda: views.render_bidding_page(name, tables, notes, study))
    if study.runs:
        outputs.write_tables(study.frame)
    if study.runs and outputs.plot:
        from rtbcore import figures

        export.write_figure(figures.campaigns(study), outputs.plot)
    report_study_status(study)


def _reproduce_thompson(runs: int, outputs: StudyOutputs, as_json: bool) -> None:
    from cli.experiments import run_thompson_experiment
    from cli.views import export
    from cli.views import reproduce as views

    outputs.validate(inputs=[])
    with show_progress() as progress:
        rows = run_thompson_experiment(runs, progress)
    table = views.build_thompson_table(rows, runs)

    if as_json:
        print_json({"name": "thompson", "rows": rows, "notes": [views.THOMPSON_NOTE]})
    else:
        print_tables([table])
        print_note(views.THOMPSON_NOTE)
    outputs.write_report(lambda: views.render_thompson_page(rows, table))
    outputs.write_tables(lambda: views.build_thompson_frame(rows))
    if outputs.plot:
        export.write_figure(views.plot_thompson_regret(rows, table.title), outputs.plot)
