"""The output of `rtb data`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cli.views.flags import rewrite_as_flags
from cli.views.text import print_note, print_table

if TYPE_CHECKING:
    from rtbcore.data import Counts, Listing


def print_store(listings: list[Listing]) -> None:
    """Print `listings` as the table of `rtb data list`."""
    any_simulated = any(listing.source == "simulated" for listing in listings)
    _print_listings(listings, "Campaigns, including synthetic ones" if any_simulated else "Campaigns")


def print_stored(stored: list[Listing], title: str) -> None:
    """Print the newly `stored` campaigns under `title`, and suggest the next command."""
    from rtbcore.data import CAMPAIGNS

    _print_listings(stored, title)
    if any(listing.source == "simulated" for listing in stored):
        print_note("The log is simulated data, by AuctionNet.")
    name = stored[0].name if len(stored) == 1 else "NAME"
    if not all(listing.has_prices for listing in stored):
        print_note(f"Fit a click model to it with `rtb ctr {name}`.")
        return
    if not all(listing.has_pctr or listing.has_value for listing in stored):
        print_note(f"There is no pCTR yet: fit one with `rtb ctr {name}`, or import again with --column pctr=NAME.")
    print_note(f"Use it with --campaign {name}.")
    if any(listing.name in CAMPAIGNS for listing in stored):
        print_note("The import replaces the synthetic campaign, which --source simulated still selects.")


def listing_to_json(listing: Listing) -> dict[str, Any]:
    """Return the `rtb data list --json` entry of `listing`."""
    entry = {
        "name": listing.name,
        "source": listing.source,
        "train": _counts_to_json(listing.train, listing.has_prices),
        "test": _counts_to_json(listing.test, listing.has_prices),
        "has_pctr": listing.has_pctr,
    }
    if listing.auction:
        entry["auction"] = listing.auction
    if listing.problem:
        entry["problem"] = rewrite_as_flags(listing.problem)
    return entry


def _counts_to_json(counts: Counts | None, has_prices: bool) -> dict[str, Any] | None:
    if counts is None:
        return None
    return {"auctions": counts.auctions, "clicks": counts.clicks, "cost": counts.cost if has_prices else None}


def _print_listings(listings: list[Listing], title: str) -> None:
    rows = []
    for listing in listings:
        source = "imported" if listing.source == "real" else listing.source  # the origin of a file is unknown
        if listing.problem:
            rows.append([listing.name, source, "unusable"])
            continue
        # A single log is stored whole, and split when it is used.
        splits = {"train": listing.train, "test": listing.test} if listing.test else {"whole": listing.train}
        for split_name, counts in splits.items():
            if counts:
                cost = f"{counts.cost:,}" if listing.has_prices else "no prices"
                if listing.auction:
                    split_name += ", bid log at " + (
                        "first and second price" if listing.auction == "mixed" else f"{listing.auction} price"
                    )
                clicks = "unknown" if counts.clicks is None else f"{counts.clicks:,}"
                rows.append([listing.name, source, split_name, f"{counts.auctions:,}", clicks, cost])
    print_table(title, ["name", "source", "split", "auctions", "clicks", "cost"], rows, text_column_count=3)
