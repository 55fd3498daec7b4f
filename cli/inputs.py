"""Loading of the campaigns that the data options specify."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cli.views.text import print_note

if TYPE_CHECKING:
    from rtbcore import Campaign

LoadResult = TypeVar("LoadResult")


def split_lists(*lists: str) -> list[str]:
    """Split the comma-separated `lists` and return their distinct entries, in order."""
    entries = [entry.strip() for text in lists for entry in text.split(",")]
    return list(dict.fromkeys(filter(None, entries)))


def expand_all(names: Iterable[str], all_names: Iterable[str]) -> list[str]:
    """Return the distinct `names`, with "all" replaced by `all_names`."""
    expanded: list[str] = []
    for name in names:
        expanded += all_names if name == "all" else [name]
    return list(dict.fromkeys(expanded))


@dataclass(frozen=True)
class DataOptions:
    """The unparsed data options. A command loads the data after it has validated its other options."""

    campaign: tuple[str, ...]  # each may be a comma-separated list, or "all" for the nine iPinYou campaigns
    source: str | None
    train: str | None
    test: str | None
    log: tuple[str, ...]
    split: str | None
    columns: dict[str, str]
    per_impression: bool
    micros: bool
    time_unit: str | None
    time_format: str | None
    max_bad_rows: int
    advertiser: str | None
    drop: tuple[str, ...]
    keep: tuple[str, ...]
    include_no_bids: bool

    @property
    def files(self) -> list[str]:
        """The input paths, which no output may overwrite."""
        return [file for file in (self.train, self.test, *self.log) if file]

    @property
    def has_source(self) -> bool:
        """Whether any campaign or file is specified."""
        return bool(self.campaign or self.files)

    def load(self, features: bool = False, needs_pctr: bool = True) -> list[Campaign]:
        """Load all campaigns. Read features, which is slow, only if `features`; require pCTRs if `needs_pctr`."""
        from concurrent.futures import ThreadPoolExecutor

        from rtbcore.data import CAMPAIGNS, load_campaign
        from rtbcore.utils.cores import count_cpu_cores

        load = partial(self._bind_options(load_campaign, features), needs_pctr=needs_pctr)
        with ThreadPoolExecutor(count_cpu_cores()) as pool:  # NumPy releases the GIL while it generates a campaign.
            campaigns = list(pool.map(load, expand_all(split_lists(*self.campaign), CAMPAIGNS)))
        campaigns += [load(log=path) for path in dict.fromkeys(self.log)]
        if not campaigns:
            campaigns = [load()]  # from --train and --test, or raises if neither is given

        if simulated := [campaign.name for campaign in campaigns if campaign.is_synthetic]:
            fetch_command = f"rtb data fetch {' '.join(simulated)}"
            print_note(f"Using synthetic data for {', '.join(simulated)}. For the real log: {fetch_command}")
        for campaign in campaigns:
            _print_campaign_notes(campaign)
        return campaigns

    def load_one(self, features: bool = False, needs_pctr: bool = True) -> Campaign:
        """Load a single campaign as `load` does. Raise UsageError if several are specified."""
        self._require_single_source("this command")
        return self.load(features, needs_pctr)[0]

    def load_pctr_models(self, pctr_columns: list[str], features: bool = False) -> dict[str, Campaign]:
        """Load a single campaign once for each of `pctr_columns`, with that column as its pCTR."""
        from rtbcore.data import load_pctr_models

        self._require_single_source("--pctr")
        name = next(iter(split_lists(*self.campaign)), None)
        models = self._bind_options(load_pctr_models, features)(pctr_columns, name, log=next(iter(self.log), None))
        if models:
            _print_campaign_notes(models[pctr_columns[0]])
        return models

    def _require_single_source(self, subject: str) -> None:
        names = split_lists(*self.campaign)
        if len(names) + len(self.log) > 1 or "all" in names:
            raise click.UsageError(f"{subject} takes one --campaign or one --log")

    def load_for_training(self, features: bool = False) -> list[Campaign]:
        """Load as `load` does, but also accept --train alone, which gives a campaign with an empty test log."""
        from rtbcore.data import Reading, load_training

        if not self.train or self.test or self.campaign or self.log or self.source or self.split:
            return self.load(features)
        campaign = load_training(self.train, Reading(**self._get_reader_options(features)))
        _print_campaign_notes(campaign)
        return [campaign]

    def load_for_validation(self, features: bool = False) -> list[Campaign]:
        """Load campaigns whose test split is held out from the training log. The --test file is not opened."""
        from rtbcore.studies import for_validation

        is_pair = self.train and not (self.campaign or self.log or self.source or self.split)
        inputs = replace(self, test=None) if is_pair else self  # the loader rejects other combinations
        return [for_validation(campaign) for campaign in inputs.load_for_training(features)]

    def _bind_options(self, load: Callable[..., LoadResult], features: bool) -> Callable[..., LoadResult]:
        """Bind to `load` all options except the repeatable --campaign and --log."""
        return partial(
            load,
            source=self.source,
            split=self.split,
            timezone=click.get_current_context().params.get("timezone"),  # the protocol's, for a date in --split
            train=self.train,
            test=self.test,
            **self._get_reader_options(features),
        )

    def _get_reader_options(self, features: bool) -> dict[str, Any]:
        """Return the reader options, as keyword arguments of both `Reading` and the loaders."""
        return {
            "columns": self.columns,
            "per_impression": self.per_impression,
            "micros": self.micros,
            "time_unit": self.time_unit,
            "time_format": self.time_format,
            "max_bad_rows": self.max_bad_rows,
            "advertiser": self.advertiser,
            "include_no_bids": self.include_no_bids,
            "features": features,
            "drop": self.drop,
            "keep": self.keep,
            "note": print_note,
        }


def _print_campaign_notes(campaign: Campaign) -> None:
    """Print the notes that qualify the results on `campaign`."""
    if campaign.is_from_auctionnet:
        print_note(f"{campaign.name} is simulated data, by AuctionNet.")
    _report_outlier_timestamps(campaign)


def _report_outlier_timestamps(campaign: Campaign) -> None:
    """Report the outlier timestamps of `campaign` if the command's protocol is daily."""
    from rtbcore import InputError, Log, make_protocol
    from rtbcore.utils.time_zones import format_timestamp

    if str(click.get_current_context().params.get("protocol")).lower() != "daily":
        return
    for split_name, log in (("training", campaign.train), ("test", campaign.test)):
        if not isinstance(log, Log):
            continue
        try:
            outliers = make_protocol("daily").find_outlier_times(log)
        except InputError:  # no times of day: the code that needs them reports that
            continue
        if len(outliers):
            print_note(
                f"{campaign.name}: the {split_name} split has outlier timestamps ({len(outliers):,}, such as "
                f"{format_timestamp(outliers[0])}). Those auctions join its first or last episode, and add no days."
            )
