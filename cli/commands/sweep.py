"""`rtb sweep`: replay a grid of fixed λs and budgets."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import click

from cli import options
from cli.inputs import DataOptions
from cli.views.text import print_json, show_progress

if TYPE_CHECKING:
    import numpy as np

    from rtbcore import Budget, Protocol


@click.command()
@options.data_options
@click.option(
    "--formula",
    type=click.Choice(["linear", "ortb1", "ortb2"], case_sensitive=False),
    default="linear",
    show_default=True,
    help="The bid as a function of pCTR and λ.",
)
@click.option("--c", type=float, help="The constant c of the ORTB formulas.  [default: fitted on the training prices]")
@click.option(
    "--lambdas",
    metavar="LOW:HIGH:COUNT",
    help="Try COUNT values of λ, log-spaced from LOW to HIGH.  [default: 200 that suit the budgets]",
)
@options.budgets_options
@options.protocol_options(exclude=["delay"])
@click.option("--out", type=click.Path(), metavar="FILE", help="Write all pairs to a CSV or Parquet file.")
@options.plot_option("all pairs")
@options.json_option
def sweep(
    inputs: DataOptions,
    formula: str,
    c: float | None,
    lambdas: str | None,
    budgets: list[Budget],
    protocol: Protocol,
    out: str | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Replay the test log at each pair of a fixed λ and a budget."""
    import rtbcore
    from cli.outputs import Output, validate_outputs
    from cli.views import export
    from cli.views import sweep as views

    lams = _parse_lambdas(lambdas) if lambdas else None
    validate_outputs(Output(out, export.TABLE_SUFFIXES), Output(plot, export.IMAGE_SUFFIXES), inputs=inputs.files)
    campaign = inputs.load_one()

    with show_progress() as progress:
        frame = rtbcore.sweep(campaign, lams, budgets, formula, c, protocol, progress=progress)

    title = views.format_title(frame, campaign, protocol)
    if out:
        export.write_table(frame, out)
    if plot:
        from rtbcore.figures.common import plot_sweep

        export.write_figure(plot_sweep(frame, title), plot)
    if as_json:
        print_json(frame.to_dict("records"))
    else:
        views.print_sweep(frame, title, protocol)


def _parse_lambdas(text: str) -> np.ndarray:
    import numpy as np

    from rtbcore.backtest.sweep import MAX_PAIRS

    try:
        low, high, count = map(float, text.split(":"))
        if 0 < low <= high < math.inf and 1 <= count <= MAX_PAIRS and count.is_integer():
            return np.geomspace(low, high, int(count))
    except ValueError:
        pass
    constraint = f"0 < LOW ≤ HIGH and a COUNT from 1 to {MAX_PAIRS:,}, such as 1e-5:1e-3:100"
    raise click.BadParameter(f"{text!r} is not LOW:HIGH:COUNT with {constraint}", param_hint="--lambdas")
