"""`rtb replay`: evaluate one agent on one test log, against the baselines and the optimum."""

from __future__ import annotations

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from cli import options
from cli.compiling import precompile_for_log
from cli.inputs import DataOptions
from cli.views.text import print_json, show_progress

if TYPE_CHECKING:
    from rtbcore import Agent, Budget, Campaign, Protocol, Result


@click.command()
@options.data_options
@click.option(
    "--agent", "name", metavar="NAME", help="The bidder: one that `rtb agents` lists, or FILE.py:NAME for your own."
)
@click.option("--policy", type=click.Path(), metavar="FILE", help="Run a policy from `rtb train`, with no training.")
@options.budget_options
@options.protocol_options()
@options.set_option
@options.seed_option
@click.option(
    "--trace", type=click.Path(), metavar="FILE", help="Write a row for each auction to a CSV or Parquet file."
)
@click.option(
    "--by", metavar="FEATURE|advertiser|day|hour", help="Break down the results. Days and hours follow --timezone."
)
@options.report_option
@options.json_option
def replay(
    inputs: DataOptions,
    name: str | None,
    policy: str | None,
    budget: Budget,
    protocol: Protocol,
    settings: tuple[str, ...],
    seed: int,
    trace: str | None,
    by: str | None,
    report: str | None,
    as_json: bool,
) -> None:
    """Fit an agent on the training log, and score its bids on the test log."""
    import rtbcore
    from cli.agent_factory import add_required_columns, list_agent_files, load_policy_agent, make_agent, needs_features
    from cli.outputs import Output, validate_outputs
    from cli.views import export
    from cli.views import replay as views
    from cli.views.breakdown import Breakdown
    from learners import Learner

    if policy is not None:
        agent = load_policy_agent(policy, name, settings)
    elif name is not None:
        agent = make_agent(name, settings)
    else:
        raise click.UsageError("name an agent, as in --agent sac; `rtb agents` lists them")
    input_paths = [*inputs.files, policy, *list_agent_files([agent])]
    validate_outputs(Output(report, export.HTML_SUFFIXES), Output(trace, export.TABLE_SUFFIXES), inputs=input_paths)
    timezone = click.get_current_context().params["timezone"]
    campaign = _load_campaign(inputs, needs_features([agent], protocol), by, timezone)

    will_train = isinstance(agent, Learner) and not agent.weights
    with show_progress() as progress, precompile_for_log(campaign.test, protocol, will_train):
        campaign = add_required_columns(campaign, [agent], progress)
        run_replay = partial(
            rtbcore.replay, campaign, budget=budget, protocol=protocol, seed=seed, saving=False, progress=progress
        )
        result = run_replay(agent, trace=bool(trace or by), saving=True)
        if trace and result.trace:
            result.trace.write(trace)
        results = {agent.name: result}
        shows_baselines = report or not as_json
        if shows_baselines:
            for label, baseline in _build_baselines(result, agent, campaign, has_settings=bool(settings)).items():
                results[label] = run_replay(baseline)
        learner_fields: dict[str, Any] = {}
        untrained = None
        if isinstance(agent, Learner) and isinstance(result.agent, Learner):
            fixed_lambda_result = untrained = run_replay(agent.make_untrained_copy(result.agent.weights))
            if agent.actions == "plan":
                fixed_lambda_result = run_replay(agent.make_fixed_lambda_baseline(result.agent.weights))
            learner_fields["untrained_share_of_optimum"] = untrained["share_of_optimum"]
            learner_fields["beats_holding_lam0"] = beats_fixed_lambda = (
                result.ranking_metric > fixed_lambda_result.ranking_metric
            )
            if not beats_fixed_lambda:
                results[views.FIXED_LAMBDA_LABEL] = fixed_lambda_result

    breakdown = Breakdown(result, by, timezone) if by else None
    if report:
        export.write_text(views.render_page(campaign, results, breakdown, untrained), report)
    if as_json:
        print_json(result.to_dict() | learner_fields | (breakdown.to_json_fields() if breakdown else {}))
    else:
        views.print_results(campaign, results, breakdown, untrained)


def _load_campaign(inputs: DataOptions, agent_needs_features: bool, by: str | None, timezone: str | None) -> Campaign:
    """Load the campaign, with features if the agent or `by` needs them. Validate `by` before any training."""
    from rtbcore.backtest.breakdown import TIME_UNITS, group_auctions
    from rtbcore.utils.time_zones import find_zone

    if by is None:
        return inputs.load_one(features=agent_needs_features)
    features = agent_needs_features or by.lower() not in TIME_UNITS
    campaign = inputs.load_one(features=features)
    if campaign.test.time is None and not features:  # it may have a feature named day or hour
        campaign = inputs.load_one(features=True)
    group_auctions(campaign.test[:1], by, find_zone(timezone or "UTC"))
    return campaign


def _build_baselines(result: Result, agent: Agent, campaign: Campaign, has_settings: bool) -> dict[str, Agent]:
    """Return the baselines for `agent` on `campaign`, by label. `result` is the agent's result."""
    from bidders import Lin, Logged, Planner
    from learners import Learner
    from rtbcore import Log

    has_training_rows = isinstance(campaign.train, Log)
    baselines: dict[str, Agent] = {}
    if campaign.test.is_bid_log:
        if result.gain is not None and not isinstance(agent, Logged):  # comparable at the log's own budget only
            baselines["logged (baseline)"] = Logged()
    elif has_training_rows and (has_settings or not isinstance(agent, Lin)):
        baselines["lin (baseline)"] = Lin()
    if isinstance(agent, Learner) and has_training_rows:
        baselines["planner"] = Planner()
    if isinstance(agent, Planner | Learner) and isinstance(result.agent, Planner | Learner) and result.agent.shading:
        unshaded = copy.copy(agent)
        unshaded.shade = False
        if isinstance(unshaded, Learner) and isinstance(result.agent, Learner):  # reuse the trained policy
            unshaded.weights = result.agent.weights
        baselines[f"{agent.name} (unshaded)"] = unshaded
    return baselines
