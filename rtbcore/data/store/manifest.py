"""The schema, migration and validation of a stored campaign's `entry.json`. `docs/data.md` has the format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from rtbcore.data.store.arrays import ArrayRecord, open_durable_file
from rtbcore.model.log import CategoryLabels, DeliveryPeriod, LogFacts
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import compute_checksum, validate_checksum, validate_keys

MANIFEST = "entry.json"
VERSION = 5  # a new key or column needs a new version, and a step in `_migrate_manifest`

SplitName = Literal["train", "test"]
SPLIT_NAMES: tuple[SplitName, ...] = ("train", "test")

POWER_OF_TEN = re.compile("10{0,18}")  # up to the largest that fits 64 bits
COLUMNS_DIRECTORY_NAME = re.compile("[0-9a-f]{32}")  # a UUID, which excludes path traversal
FRACTION = re.compile(r"[1-9]\d*/[1-9]\d*")

MANIFEST_KEYS = ("version", "edition", "scale", "split", "made", "train", "test", "folder")
SPLIT_KEYS = ("kind", "auctions", "clicks", "cost", "columns", "features", "facts")
ARRAY_KEYS = ("type", "crc32", "mtime_ns")
FEATURE_KEYS = (*ARRAY_KEYS, "name", "offsets", "texts")
PERIOD_KEYS = ("advertiser", "number", "first_time", "last_time", "budgets", "targets")  # in the order of version 3
# The defaults for keys that a log of versions 1 to 3 omits.
VERSION_3_DEFAULT_FACTS: dict[str, Any] = {
    "times_are_utc": True,
    "non_clicks_kept": 1.0,
    "pctr_found_in_per_cent": False,
    "has_prices": True,
    "advertisers": None,
    "auction": None,
    "paid_own_bid": None,
    "prices_filled": False,
    "value_unit": None,
    "auctionnet": [],
}
FACT_KEYS = (*VERSION_3_DEFAULT_FACTS, "labels_are_screened", "has_clicks", "no_bid_rows")

# The exceptions that a missing file, or a manifest with wrong keys or types, raises.
CORRUPTION_ERRORS = (FileNotFoundError, IsADirectoryError, EOFError, ValueError, KeyError, TypeError, AttributeError)


class FeatureRecord(ArrayRecord):
    """The record of a feature's values. Tags have the type "tags", and a second array."""

    name: str
    offsets: NotRequired[ArrayRecord]
    texts: NotRequired[ArrayRecord]  # the `CategoryLabels` of codes; version 1 has none


class SplitRecord(TypedDict):
    """The record of the training or the test split."""

    kind: Literal["log", "summary"]
    auctions: int
    clicks: int
    cost: int  # ticks; of a bid log, what its wins paid
    columns: dict[str, ArrayRecord]
    features: list[FeatureRecord]
    facts: dict[str, Any]  # from `encode_facts`; empty for a summary


class Manifest(TypedDict):
    """All of `entry.json` but its checksum, in the newest format."""

    version: int
    edition: str  # new with each import; adding scores keeps it
    scale: int  # ticks in one unit of the log's own prices
    split: str | None  # the largest training fraction in `made`, such as "1/2"
    made: dict[str, str | None]  # the columns that a model wrote, each with the model's training fraction
    train: SplitRecord | None
    test: SplitRecord | None
    folder: str  # the name of the columns directory; each change creates a new one


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` as `entry.json` into the unpublished `directory`."""
    with open_durable_file(directory / MANIFEST) as file:
        file.write(json.dumps({**manifest, "sha256": compute_checksum(manifest)}, indent=2).encode())


def read_manifest(directory: Path) -> Manifest:
    """Read, migrate and validate the manifest in `directory`, without opening other files."""
    with wrap_corruption_errors(directory):
        document = json.loads((directory / MANIFEST).read_bytes())
        if _get_nonnegative_int(document, "version") > VERSION:
            raise InputError(
                f"the stored campaign {directory.name!r} has format version {document['version']}, "
                f"but this rtb reads up to {VERSION}; upgrade rtb, or import it again with `force=True`"
            )
        validate_checksum(document, is_required=document["version"] >= 4)
        document.pop("sha256", None)
        manifest = _migrate_manifest(document)
        if not POWER_OF_TEN.fullmatch(str(_get_nonnegative_int(manifest, "scale"))):
            raise ValueError(f"scale {manifest['scale']!s:.30} is not a power of ten")
        if not COLUMNS_DIRECTORY_NAME.fullmatch(manifest["folder"]):
            raise ValueError(f"the columns directory has the wrong name {manifest['folder'][:40]!r}")
        _validate_fractions(manifest)
        _validate_counts(manifest)
        _validate_manifest_keys(manifest)
        return manifest


def _migrate_manifest(document: dict[str, Any]) -> Manifest:
    """Convert `document`, a manifest of any version, to the newest version."""
    if document["version"] < 4:  # versions 2 and 3 only added optional keys
        document = {"edition": document["folder"], "made": {}, "split": None} | document | {"version": 4}
        for split in filter(None, (document["train"], document["test"])):
            for feature in split.setdefault("features", []):
                if feature["type"] == "tags":
                    feature.setdefault("offsets", {"type": "int64"})
            split.setdefault("facts", {})
            if split["kind"] == "log":
                facts = VERSION_3_DEFAULT_FACTS | split["facts"]
                periods = [dict(zip(PERIOD_KEYS, period, strict=True)) for period in facts["auctionnet"]]
                split["facts"] = facts | {"auctionnet": periods, "labels_are_screened": False, "has_clicks": True}
    if document["version"] < 5:  # version 5 also added optional columns
        document["version"] = 5
        for split in filter(None, (document["train"], document["test"])):
            if split["kind"] == "log":
                split["facts"]["no_bid_rows"] = 0
    return cast(Manifest, document)


def encode_facts(facts: LogFacts) -> dict[str, Any]:
    """Return the stored form of `facts`, without the category labels, which have files of their own."""
    return {
        "times_are_utc": facts.times_are_utc,
        "non_clicks_kept": facts.non_clicks_kept,
        "pctr_found_in_per_cent": facts.pctr_found_in_per_cent,
        "has_prices": facts.has_prices,
        "has_clicks": facts.has_clicks,
        "advertisers": facts.advertisers,
        "labels_are_screened": facts.labels_are_screened,
        "auction": facts.auction,
        "no_bid_rows": facts.no_bid_rows,
        "paid_own_bid": facts.paid_own_bid,
        "prices_filled": facts.prices_filled,
        "value_unit": facts.value_unit,
        "auctionnet": [
            {
                "advertiser": period.advertiser,
                "number": period.number,
                "first_time": period.first_time,
                "last_time": period.last_time,
                "budgets": period.budgets,
                "targets": period.targets,
            }
            for period in facts.auctionnet
        ],
    }


def decode_facts(record: Mapping[str, Any], value_texts: Mapping[str, CategoryLabels]) -> LogFacts:
    """Return the facts that `encode_facts` stored as `record`, with the category labels `value_texts`."""
    return LogFacts(
        times_are_utc=record["times_are_utc"],
        non_clicks_kept=record["non_clicks_kept"],
        pctr_found_in_per_cent=record["pctr_found_in_per_cent"],
        has_prices=record["has_prices"],
        has_clicks=record["has_clicks"],
        advertisers=None if record["advertisers"] is None else tuple(record["advertisers"]),
        category_labels=value_texts,
        labels_are_screened=record["labels_are_screened"],
        auction=record["auction"],
        no_bid_rows=record["no_bid_rows"],
        paid_own_bid=record["paid_own_bid"],
        prices_filled=record["prices_filled"],
        value_unit=record["value_unit"],
        auctionnet=tuple(
            DeliveryPeriod(
                advertiser=str(period["advertiser"]),
                number=int(period["number"]),
                first_time=int(period["first_time"]),
                last_time=int(period["last_time"]),
                budgets=tuple(map(float, period["budgets"])),
                targets=tuple(map(float, period["targets"])),
            )
            for period in record["auctionnet"]
        ),
    )


def get_split_records(manifest: Manifest) -> list[SplitRecord]:
    """Return the split records that `manifest` has."""
    return [split for split in (manifest["train"], manifest["test"]) if split is not None]


@contextmanager
def wrap_corruption_errors(directory: Path) -> Iterator[None]:
    """Convert an error in reading the campaign in `directory` to an `InputError` with a remedy."""
    try:
        yield
    except InputError:  # a ValueError too, but it has its own message
        raise
    except CORRUPTION_ERRORS as error:
        cause = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"the stored campaign {directory.name!r} is damaged ({cause}); "
            f"import it again with `force=True`, or run `rtb data remove {directory.name}`"
        ) from None
    except OSError as error:  # An operating system error does not imply corruption.
        raise InputError(f"cannot open the stored campaign {directory}: {error.strerror or error}") from None


def _validate_manifest_keys(manifest: Manifest) -> None:
    validate_keys(manifest, MANIFEST_KEYS)
    for split in get_split_records(manifest):
        validate_keys(split, SPLIT_KEYS)
        validate_keys(split["facts"], FACT_KEYS)
        for period in split["facts"].get("auctionnet", []):
            validate_keys(period, PERIOD_KEYS)
        for column in split["columns"].values():
            validate_keys(column, ARRAY_KEYS)
        for feature in split["features"]:
            validate_keys(feature, FEATURE_KEYS)
            for array in filter(None, (feature.get("offsets"), feature.get("texts"))):
                validate_keys(array, ARRAY_KEYS)


def _validate_fractions(manifest: Manifest) -> None:
    for fraction in (manifest["split"], *manifest["made"].values()):
        if fraction and not (FRACTION.fullmatch(fraction) and Fraction(fraction) < 1):
            raise ValueError(f"split {fraction[:40]!r} is not a fraction between 0 and 1")


def _validate_counts(manifest: Manifest) -> None:
    splits = get_split_records(manifest)
    if not splits:
        raise ValueError("train and test are both null")
    for split in splits:
        if _get_nonnegative_int(split, "clicks") > _get_nonnegative_int(split, "auctions"):
            raise ValueError(f"clicks {split['clicks']} exceeds auctions {split['auctions']}")
        _get_nonnegative_int(split, "cost")


def _get_nonnegative_int(record: Mapping[str, object], key: str) -> int:
    """Return `record[key]`. Raise `ValueError` unless it is an integer >= 0."""
    value = record[key]
    if type(value) is not int or value < 0:  # `isinstance` would let JSON's true and false pass
        raise ValueError(f"{key} in {MANIFEST} is {value!r:.40}, but must be an integer >= 0")
    return value
