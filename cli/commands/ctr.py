"""`rtb ctr`: fit pCTRs and lookalike scores for a stored log, or evaluate and recalibrate its own pCTRs."""

import click

from cli import options
from cli.views.text import describe_campaigns, print_json, print_note, show_progress


@click.command()
@click.argument("name")
@options.split_option
@click.option(
    "--kept",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="RATE",
    help="The share of non-clicks that negative down-sampling kept. It is stored, and click rates are corrected.",
)
@click.option(
    "--sampled",
    type=click.Choice(["train", "both"], case_sensitive=False),
    help="Which splits of the log were down-sampled.  [default: inferred from their click rates]",
)
@click.option("--tags/--no-tags", default=True, help="Whether the models may use user tags.")
@click.option("--keep", multiple=True, metavar="NAME", help="Use a feature despite suspected target leakage.")
@click.option("--drop", multiple=True, metavar="NAME", help="Exclude a feature.")
@click.option("--only-lookalike", is_flag=True, help="Store lookalike scores, and keep the log's pCTRs.")
@click.option("--recalibrate", is_flag=True, help="Calibrate the log's own pCTRs to its clicks; needs no features.")
@click.option("--restore", is_flag=True, help="Undo --recalibrate.")
@click.option("--force", is_flag=True, help="Replace pCTRs that came with the log.")
@options.plot_option("the calibration")
@options.json_option
def ctr(
    name: str,
    split: str | None,
    kept: float | None,
    sampled: str | None,
    tags: bool,
    keep: tuple[str, ...],
    drop: tuple[str, ...],
    only_lookalike: bool,
    recalibrate: bool,
    restore: bool,
    force: bool,
    plot: str | None,
    as_json: bool,
) -> None:
    """Fit pCTRs and lookalike scores on a stored log's training split, and store them with it.

    A log with its own pCTRs and no features has them evaluated, and --recalibrate corrects them.
    """
    from cli.outputs import Output, validate_outputs
    from cli.views import export
    from cli.views.ctr import describe_down_sampling, print_quality
    from learners.ctr.scores import has_features, quality, restore_imported_pctrs, score_stored_campaign
    from rtbcore.model.clicks import compute_calibration, count_labeled_rows

    validate_outputs(Output(plot, export.IMAGE_SUFFIXES))
    if restore:
        if kept or sampled or keep or drop or only_lookalike or recalibrate or not tags:
            raise click.UsageError("--restore fits nothing, so it takes no option of a fit")
        campaign = restore_imported_pctrs(name, split)
    else:
        with show_progress() as progress:
            campaign = score_stored_campaign(
                name,
                split,
                kept=kept,
                sampled=sampled,
                tags=tags,
                keep=keep,
                drop=drop,
                only_lookalike=only_lookalike,
                recalibrate=recalibrate,
                force=force,
                note=print_note,
                progress=progress,
            )
    if down_sampling := describe_down_sampling(campaign):
        print_note(down_sampling)
    if not campaign.test.facts.has_clicks and (restore or recalibrate or force or has_features(campaign)):
        if as_json:
            unknown_quality = dict.fromkeys(("auc", "log_loss", "calibration", "bins"))
            print_json({"campaign": campaign.name, "source": campaign.source, **unknown_quality})
        print_note(f"Stored. The test split of {name} has no click column, so the pCTRs are not evaluated or plotted.")
        return
    test_quality = quality(campaign.test)

    title = f"pCTRs of {describe_campaigns(campaign)} on its {count_labeled_rows(campaign.test):,} test auctions"
    if campaign.test.is_bid_log:
        title += " that were won"
    if plot:
        from rtbcore.figures.calibration import plot_calibration

        export.write_figure(plot_calibration(test_quality, title), plot)
    if as_json:
        print_json({"campaign": campaign.name, "source": campaign.source, **test_quality})
    else:
        print_quality(test_quality, title)

    stored_note = f"Stored. Replay it with --campaign {name}." if campaign.test.facts.has_prices else "Stored."
    if restore:
        print_note(f"{name} has the pCTRs that it was imported with.")
    elif recalibrate or (force and not has_features(campaign)):
        print_note(f"{stored_note} `rtb ctr {name} --restore` restores the log's own pCTRs.")
    elif has_features(campaign):
        print_note(stored_note)
    elif compute_calibration(campaign.test).is_miscalibrated:
        print_note(f"The pCTRs are miscalibrated beyond sampling error. `rtb ctr {name} --recalibrate` corrects them.")
    else:
        print_note("The pCTRs agree with the clicks within sampling error, and are unchanged.")
