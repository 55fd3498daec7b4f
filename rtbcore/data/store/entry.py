"""The stored form of one campaign: writing its directory, and memory-mapping it as logs.

NAME/entry.json                           the manifest, which names the directory of columns
NAME/COLUMNS/train.price.npy              a file for each split and column
NAME/COLUMNS/train.feature0.npy           features are numbered, since their names may be any text
NAME/COLUMNS/train.feature0.offsets.npy   only for tags
NAME/COLUMNS/train.feature0.texts.npy     only for codes
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import numpy as np

from rtbcore.data.store.arrays import link_or_copy, map_array, save_array
from rtbcore.data.store.manifest import (
    SPLIT_NAMES,
    VERSION,
    FeatureRecord,
    Manifest,
    SplitName,
    SplitRecord,
    decode_facts,
    encode_facts,
    wrap_corruption_errors,
    write_manifest,
)
from rtbcore.model.log import COLUMNS, CategoryLabels, Log, Summary, Tags
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import validate_keys

# The types that each array may have: those that `Log` and `Summary` hold, so that mapping needs no conversion.
TICK_TYPES = ("uint16", "int32", "int64")
COLUMN_TYPES = {
    "pctr": ("float32",),
    "price": TICK_TYPES,
    "click": ("uint8",),
    "time": ("int64",),
    "floor": TICK_TYPES,
    "user": ("uint32",),
    "lookalike": ("float32",),
    "advertiser": ("uint32",),
    "value": ("float64",),
    "revenue": ("float64",),
    "bid": TICK_TYPES,
    "won": ("uint8",),
    "price_known": ("uint8",),
    "first_price": ("uint8",),
    "request": ("uint32",),
    "logged_advertiser": ("uint32",),
    "logged_value_ratio": ("float32",),
    "price_counts": ("int64",),
}
FEATURE_TYPES = ("uint32", "float32")  # codes and quantities
SCORE_TYPES = ("float32",)
TAG_TYPE = "uint32"
OFFSET_TYPE = "int64"
LABEL_TYPE = "uint8"
IMPORTED_PCTR_COLUMN = "own_pctr"  # not a `Log` column: the backup of the imported pCTRs after recalibration

WRITER_THREADS = 4  # Checksumming one file overlaps with disk I/O for another.


class Entry(NamedTuple):
    """A campaign as it is stored. A single log is kept whole, as `train`, and is split when it is used."""

    train: Log | Summary | None
    test: Log | None
    split: str | None = None  # the fraction of a single log that a model was fitted to; no test may start earlier
    edition: str = ""  # new with each import; adding scores keeps it

    @property
    def has_pctr(self) -> bool:
        """Whether every auction has a pCTR."""
        logs = [split for split in (self.train, self.test) if isinstance(split, Log)]
        return all(len(log.pctr) == len(log) for log in logs)

    @property
    def has_value(self) -> bool:
        """Whether it has a column of expected revenue, and so needs no pCTR."""
        return any(isinstance(split, Log) and split.value is not None for split in (self.train, self.test))


class ScoreColumn(NamedTuple):
    """One column of a model's output for one stored split."""

    split_name: SplitName
    name: str  # "pctr", "lookalike" or OWN_PCTR
    values: np.ndarray


def write_entry(staging: Path, entry: Entry, scale: int) -> Path:
    """Write `entry`, at `scale` ticks per price unit, into the new directory `staging`. Return its columns directory.

    Each feature is removed from its log once written, so that the page cache does not double the memory use.
    """
    columns_directory = _create_columns_directory(staging)
    manifest: Manifest = {
        "version": VERSION,
        "edition": columns_directory.name,
        "scale": scale,
        "split": entry.split,
        "made": {},
        "train": _write_split(columns_directory / "train", entry.train),
        "test": _write_split(columns_directory / "test", entry.test),
        "folder": columns_directory.name,
    }
    write_manifest(staging, manifest)
    return columns_directory


def write_scores(
    staging: Path, entry_directory: Path, manifest: Manifest, scores: Iterable[ScoreColumn], train_fraction: str | None
) -> Path:
    """Stage a stored campaign with `scores` added and its other columns hard-linked. Return its columns directory.

    Args:
        staging: The new directory.
        entry_directory: The campaign's current directory.
        manifest: Its manifest, which this updates.
        scores: The columns to add or replace.
        train_fraction: The fraction of a single log that the model was fitted to; None if there is a test split.
    """
    columns_directory = _create_columns_directory(staging)
    for column in scores:
        split_record = manifest[column.split_name]
        if split_record is None:
            raise InputError(f"campaign {entry_directory.name} has no {column.split_name} split to score")
        path = _get_array_path(columns_directory / column.split_name, column.name)
        split_record["columns"][column.name] = save_array(path, column.values, SCORE_TYPES)
        manifest["made"][column.name] = train_fraction

    for old_path in (entry_directory / manifest["folder"]).iterdir():
        new_path = columns_directory / old_path.name
        if not new_path.exists():
            link_or_copy(old_path, new_path)

    # The test split must start after the training rows of every model.
    fractions = [fraction for fraction in manifest["made"].values() if fraction]
    manifest["split"] = max(fractions, key=Fraction, default=None)
    manifest["folder"] = columns_directory.name
    write_manifest(staging, manifest)
    return columns_directory


def open_entry(directory: Path, manifest: Manifest) -> Entry:
    """Memory-map the columns that `manifest` lists for the campaign in `directory`, without reading them."""
    with wrap_corruption_errors(directory):
        columns_directory = directory / manifest["folder"]
        train = _open_split(columns_directory / "train", manifest["train"], manifest["scale"])
        test = _open_split(columns_directory / "test", manifest["test"], manifest["scale"])
        if isinstance(test, Summary) or (test is None and not isinstance(train, Log)):
            raise ValueError("the manifest has no auctions to replay")
        return Entry(train, test, manifest["split"], manifest["edition"])


def map_imported_pctrs(directory: Path, manifest: Manifest) -> list[np.ndarray]:
    """Memory-map the imported pCTRs of each split with rows, of the campaign in `directory` with `manifest`."""
    columns = []
    with wrap_corruption_errors(directory):
        for split_name in SPLIT_NAMES:
            split = manifest[split_name]
            if split is not None and "pctr" in split["columns"]:
                name = IMPORTED_PCTR_COLUMN if IMPORTED_PCTR_COLUMN in split["columns"] else "pctr"
                path = _get_array_path(directory / manifest["folder"] / split_name, name)
                columns.append(map_array(path, split["columns"][name], COLUMN_TYPES["pctr"], split["auctions"]))
    return columns


def get_stored_columns(split: Log | Summary) -> dict[str, np.ndarray | None]:
    """Return the columns of `split` by their stored names."""
    if isinstance(split, Summary):
        return {"price_counts": split.price_counts}
    return {name: getattr(split, name) for name in COLUMNS}


def _create_columns_directory(staging: Path) -> Path:
    """Create a uniquely named directory in `staging`, so that it can coexist with the one that it replaces."""
    directory = staging / uuid4().hex
    directory.mkdir(parents=True)
    return directory


def _get_array_path(stem: Path, name: str) -> Path:
    """Return the path of the array `name`. `stem` is the split's prefix: COLUMNS/train or COLUMNS/test."""
    return Path(f"{stem}.{name}.npy")


def _write_split(stem: Path, split: Log | Summary | None) -> SplitRecord | None:
    if split is None:
        return None
    with ThreadPoolExecutor(WRITER_THREADS) as pool:
        feature_writes = _submit_feature_writes(pool, stem, split) if isinstance(split, Log) else []
        writes = {}
        for name, values in get_stored_columns(split).items():
            if values is not None and len(values):  # a log with no pCTR has an empty column
                writes[name] = pool.submit(save_array, _get_array_path(stem, name), values, COLUMN_TYPES[name])
        # These are summed while the threads write.
        clicks = split.clicks
        cost = split.logged_cost if isinstance(split, Log) and split.is_bid_log else split.cost

    return {
        "kind": "log" if isinstance(split, Log) else "summary",
        "auctions": split.auctions,
        "clicks": clicks,
        "cost": cost,
        "columns": {name: write.result() for name, write in writes.items()},
        "features": [write.result() for write in feature_writes],
        "facts": encode_facts(split.facts) if isinstance(split, Log) else {},
    }


def _submit_feature_writes(pool: ThreadPoolExecutor, stem: Path, log: Log) -> list[Future[FeatureRecord]]:
    """Submit a write of each feature of `log` to `pool`. Tags are the largest, so they go first to balance the load."""
    names = list(log.features)
    tags_first = sorted(names, key=lambda name: not isinstance(log.features[name], Tags))
    writes = {name: pool.submit(_write_feature, stem, names.index(name), name, log) for name in tags_first}
    return [writes[name] for name in names]


def _write_feature(stem: Path, index: int, name: str, log: Log) -> FeatureRecord:
    assert isinstance(log.features, dict)
    feature = log.features.pop(name)
    path = _get_array_path(stem, f"feature{index}")
    if not isinstance(feature, Tags):
        record: FeatureRecord = {"name": name, **save_array(path, feature, FEATURE_TYPES)}
        if feature.dtype.kind == "u" and (labels := log.facts.category_labels.get(name)):
            record["texts"] = save_array(_get_array_path(stem, f"feature{index}.texts"), labels.encoded, (LABEL_TYPE,))
        return record

    # A slice shares the tag values of the whole log; store only its own range.
    start = feature.offsets[0]
    stop = feature.offsets[-1]
    rebased_offsets = feature.offsets - start if start else feature.offsets
    offsets = save_array(_get_array_path(stem, f"feature{index}.offsets"), rebased_offsets, (OFFSET_TYPE,))
    values = save_array(path, feature.values[start:stop], (TAG_TYPE,))
    return {"name": name, **values, "type": "tags", "offsets": offsets}


def _open_split(stem: Path, split: SplitRecord | None, scale: int) -> Log | Summary | None:
    if split is None:
        return None
    if split["kind"] == "summary":
        price_counts = _map_columns(stem, split, length=None).get("price_counts")
        return Summary(split["auctions"], split["clicks"], split["cost"], price_counts, scale)
    if split["kind"] != "log":
        raise ValueError(f"the {stem.name} split has kind {split['kind']!r}; expected log or summary")

    columns = _map_columns(stem, split, length=split["auctions"])
    if "won" in columns and not {"bid", "price_known"} <= columns.keys():
        raise ValueError(f"the {stem.name} split has only some of a bid log's columns")
    if ("first_price" in columns) != (split["facts"]["auction"] == "mixed"):
        raise ValueError(f"the {stem.name} split must have the column first_price exactly if its auction is mixed")
    return Log(
        pctr=columns.pop("pctr", np.empty(0, np.float32)),
        price=columns.pop("price"),
        click=columns.pop("click"),
        **{name: columns[name] for name in COLUMNS if name in columns},
        scale=scale,
        features={
            record["name"]: _map_feature(stem, index, record, split["auctions"])
            for index, record in enumerate(split["features"])
        },
        facts=decode_facts(split["facts"], _map_category_labels(stem, split)),
    )


def _map_category_labels(stem: Path, split: SplitRecord) -> dict[str, CategoryLabels]:
    labels_by_feature = {}
    for index, record in enumerate(split["features"]):
        if "texts" in record:
            path = _get_array_path(stem, f"feature{index}.texts")
            labels_by_feature[record["name"]] = CategoryLabels(
                map_array(path, record["texts"], (LABEL_TYPE,), length=None)
            )
    return labels_by_feature


def _map_columns(stem: Path, split: SplitRecord, length: int | None) -> dict[str, np.ndarray]:
    """Memory-map the columns of `split` under `stem`, except `IMPORTED_PCTR_COLUMN`."""
    records = split["columns"]
    validate_keys(records, [*COLUMN_TYPES, IMPORTED_PCTR_COLUMN])
    return {
        name: map_array(_get_array_path(stem, name), records[name], types, length)
        for name, types in COLUMN_TYPES.items()
        if name in records
    }


def _map_feature(stem: Path, index: int, record: FeatureRecord, row_count: int) -> np.ndarray | Tags:
    path = _get_array_path(stem, f"feature{index}")
    if record["type"] != "tags":
        return map_array(path, record, FEATURE_TYPES, length=row_count)

    offsets = map_array(
        _get_array_path(stem, f"feature{index}.offsets"), record["offsets"], (OFFSET_TYPE,), length=row_count + 1
    )
    values_record = record.copy()
    values_record["type"] = TAG_TYPE
    values = map_array(path, values_record, (TAG_TYPE,), length=int(offsets[-1]))
    return Tags(offsets, values)
