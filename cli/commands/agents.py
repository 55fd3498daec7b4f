"""`rtb agents`: list agents and their parameters, or check an agent against the contract."""

import click

from cli import options
from cli.process import redirect_stdout_to_stderr
from cli.views.text import print_json, print_lines


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--check",
    is_flag=True,
    help="Check that the named agents are deterministic given the seed, and use only what a live bidder observes.",
)
@options.json_option
def agents(names: tuple[str, ...], check: bool, as_json: bool) -> None:
    """List the agents with their parameters and defaults, or only those named.

    NAME may be FILE.py:NAME for an agent of your own.
    """
    from cli.agent_factory import AGENTS, make_agent
    from cli.views import agents as views
    from rtbcore import check_agent

    if check:
        if not names or as_json:
            raise click.UsageError("--check takes the names of agents, and prints no JSON")
        for name in names:
            with redirect_stdout_to_stderr():
                check_agent(make_agent(name))
            print_lines(f"{name} satisfies the contract under every protocol.")
        return

    descriptions = [views.describe_agent(make_agent(name)) for name in names or AGENTS]
    if as_json:
        print_json(descriptions)
    else:
        views.print_agents(descriptions)
