"""`rtb data`: fetch, import, list and remove stored campaigns."""

from typing import Any

import click

from cli import options
from cli.inputs import split_lists
from cli.views import data as views
from cli.views.text import print_json, print_note, show_progress


@click.group()
def data() -> None:
    """Keep logs in the data store (RTB_HOME), where --campaign finds them."""


force_option = click.option("--force", is_flag=True, help="Replace a stored campaign of that name.")


@data.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...|all")
@click.option("--from", "mirror", metavar="DIR|URL", help="A clone or a mirror to use in place of GitHub.")
@force_option
def fetch(ids: tuple[str, ...], mirror: str | None, force: bool) -> None:
    """Download real iPinYou campaigns, such as 3358.

    The click / price / pCTR files come from a pinned commit on GitHub, and are verified before they are stored.
    """
    from rtbcore.data import fetch_campaigns

    with show_progress() as progress:
        stored = fetch_campaigns(split_lists(*ids), mirror=mirror, force=force, progress=progress, note=print_note)
    if stored:
        views.print_stored(stored, "Fetched")
    else:
        print_note("All requested campaigns are already stored; --force fetches them again.")


@data.command("import")
@click.argument("path", required=False, type=click.Path())
@click.option("--train", type=click.Path(), metavar="PATH", help="The training log, or its info.json.")
@click.option("--test", type=click.Path(), metavar="PATH", help="The test log.")
@click.option("--name", metavar="NAME", help="The name for --campaign.  [default: from the file's name]")
@options.reading_options
@force_option
def import_logs(
    path: str | None, train: str | None, test: str | None, name: str | None, reading: dict[str, Any], force: bool
) -> None:
    """Store logs with their features.

    PATH is one log, which is split when it is used: a text, Parquet or JSON lines file, or a directory or quoted
    glob of them. Or it is a directory or zip with the raw iPinYou archive, or with train and test files. Or give
    --train and --test.
    """
    from rtbcore.data import import_campaigns

    with show_progress() as progress:
        stored = import_campaigns(
            path, train=train, test=test, name=name, **reading, force=force, note=print_note, progress=progress
        )
    views.print_stored(stored, "Imported")


@data.command("list")
@options.json_option
def list_store(as_json: bool) -> None:
    """List the stored and the synthetic campaigns."""
    from rtbcore.data import list_campaigns, store_home

    listings = list_campaigns()
    if as_json:
        print_json([views.listing_to_json(listing) for listing in listings])
    else:
        views.print_store(listings)
        print_note(f"The store is {store_home()}. Add real logs with `rtb data fetch` or `rtb data import`.")
    for listing in listings:
        if listing.problem:
            print_note(f"Warning: {listing.problem}")


@data.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a stored campaign. The files that it was imported from are kept."""
    from rtbcore.data import remove_campaign

    remove_campaign(name)
    click.echo(f"Removed {name}.")
