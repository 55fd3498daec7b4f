"""`rtb price`: evaluate a log's price model against the pooled histogram."""

from dataclasses import replace

import click

from cli import options
from cli.inputs import DataOptions
from cli.views.text import describe_campaigns, print_json, print_note


@click.command()
@click.argument("name", required=False)
@options.data_options
@options.plot_option("observed against predicted win rates")
@options.json_option
def price(name: str | None, inputs: DataOptions, plot: str | None, as_json: bool) -> None:
    """Fit a price model on the training split, and evaluate it on the test split.

    NAME is a stored campaign or an iPinYou id. The log needs no pCTR, and may be a bid log. Nothing is stored: a
    replay under first price fits the same model automatically.
    """
    from cli.outputs import Output, validate_outputs
    from cli.views import export
    from cli.views.price import describe_censoring, print_quality
    from rtbcore import price_quality

    if name is not None:
        inputs = replace(inputs, campaign=(name, *inputs.campaign))
    validate_outputs(Output(plot, export.IMAGE_SUFFIXES), inputs=inputs.files)
    campaign = inputs.load_one(features=True, needs_pctr=False)
    quality = price_quality(campaign)

    title = f"Prices of {describe_campaigns(campaign)} on its {quality.auctions:,} test auctions"
    if plot:
        from rtbcore.figures.calibration import plot_win_rates

        export.write_figure(plot_win_rates(quality.trial, title, campaign.test.is_bid_log), plot)
    if as_json:
        print_json(quality.to_dict())
    else:
        print_quality(quality, title)
    if quality.unknown_prices:
        print_note(describe_censoring(quality))
