"""`rtb train`: train one policy for all budgets, on one or more campaigns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from cli import options
from cli.compiling import precompile_for_log
from cli.inputs import DataOptions
from cli.views.text import describe_campaigns, print_json, print_note, show_progress

if TYPE_CHECKING:
    from rtbcore import Protocol


@click.command()
@options.data_options
@click.option("--agent", "name", required=True, metavar="NAME", help="The learner: sac, dqn or drlb.")
@click.option("--out", required=True, type=click.Path(), metavar="FILE", help="The policy file to write.")
@click.option(
    "--curve",
    type=click.Path(),
    metavar="FILE",
    help="Write the learning curve to a CSV, Parquet, PNG, SVG or PDF file.",
)
@options.protocol_options(exclude=["carry_over"])
@options.set_option
@options.seed_option
@options.json_option
def train(
    inputs: DataOptions,
    name: str,
    out: str,
    curve: str | None,
    protocol: Protocol,
    settings: tuple[str, ...],
    seed: int,
    as_json: bool,
) -> None:
    """Train a learner and save its policy, for `rtb replay --policy`.

    --campaign takes several names, or `all`, and --log may be repeated.
    """
    import learners
    from cli.agent_factory import add_required_columns, list_agent_files, make_agent, needs_features
    from cli.outputs import Output, validate_outputs
    from cli.views import export
    from cli.views import train as views
    from learners.rl.policy import validate_output_path

    agent = make_agent(name, settings)
    if not isinstance(agent, learners.Learner):
        raise click.UsageError(f"{agent.name} has no policy to save: `rtb replay` fits it. Train sac, dqn or drlb")
    curve_output = Output(curve, export.TABLE_SUFFIXES + export.IMAGE_SUFFIXES)
    validate_outputs(Output(out), curve_output, inputs=[*inputs.files, *list_agent_files([agent])])
    validate_output_path(out)
    campaigns = inputs.load_for_training(features=needs_features([agent], protocol))

    with show_progress() as progress, precompile_for_log(campaigns[0].test, protocol, will_train=True):
        campaigns = [add_required_columns(campaign, [agent], progress) for campaign in campaigns]
        policy = learners.train(agent, campaigns, protocol, seed=seed, progress=progress)
    policy.save(out)

    data_name = describe_campaigns(*campaigns)
    if curve:
        views.write_curve(policy, data_name, curve)
    if as_json:
        print_json(policy.record() | {"beats_start": views.beats_untrained(policy)})
    else:
        views.print_curve(policy, data_name)
    print_note(f"Wrote {out}. Run it with: rtb replay --campaign NAME --policy {out}")
