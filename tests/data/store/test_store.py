import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from rtbcore.data import (
    has_imported_column,
    list_campaigns,
    load_campaign,
    open_campaign,
    remove_campaign,
    save_campaign,
    store_scores,
)
from rtbcore.data.store import campaigns as store
from rtbcore.data.store import entry
from rtbcore.model.log import Log, Summary
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import compute_checksum


def build_constant_log(price, rows=4):
    return Log.of([0.5] * rows, [price] * rows, [1] * rows, np.arange(rows))


def snapshot_files(home):
    return {path: path.is_file() and path.read_bytes() for path in (home / "campaigns").rglob("*")}


def edit_manifest(home, **changes):
    path = home / "campaigns/a/entry.json"
    manifest = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(manifest | {"sha256": compute_checksum(manifest)}))


def test_load_campaign_returns_read_only_memory_mapped_columns():
    save_campaign("a", Summary(10, 2, 16, np.array([0, 4, 6])), build_constant_log(2**40))
    campaign = load_campaign("a")
    assert (campaign.train.cost, campaign.train.price_counts.tolist()) == (16, [0, 4, 6])
    test = campaign.test
    assert (test.price.tolist(), test.time.tolist(), test.pctr[0]) == ([2**40] * 4, [0, 1, 2, 3], 0.5)
    assert not test.price.flags.writeable
    assert isinstance(test.price.base.base, np.memmap)


def test_save_over_existing_name_needs_force_and_keeps_open_campaign_valid(home):
    save_campaign("a", build_constant_log(1))
    before = load_campaign("a")
    with pytest.raises(InputError, match="`force=True`"):
        save_campaign("a", build_constant_log(2))
    save_campaign("a", build_constant_log(3), force=True)
    assert (before.test.cost, load_campaign("a").test.cost) == (2, 6)
    assert len(list(home.rglob("train.price.npy"))) == 1


@pytest.mark.parametrize("name", ["a", "new"])
def test_save_with_write_failure_leaves_store_unchanged(home, monkeypatch, name):
    save_campaign("a", build_constant_log(1))
    before = snapshot_files(home)

    def raise_disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="cannot write to the store .*No space"):
        save_campaign(name, build_constant_log(2), force=True)
    assert snapshot_files(home) == before


@pytest.mark.slow
@pytest.mark.parametrize("step", ["rename", "replace"])
def test_save_killed_midway_leaves_store_unchanged_and_next_save_cleans_up(home, step):
    save_campaign("a", build_constant_log(1))
    script = f"""
import os, pathlib
from rtbcore.data import save_campaign
from rtbcore.model.log import Log
pathlib.Path.{step} = lambda *args: os._exit(9)
save_campaign("a", Log.of([0.5], [7], [0]), force=True)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert (store.list_stored_names(), load_campaign("a").test.cost) == (["a"], 2)
    save_campaign("a", build_constant_log(3), force=True)
    assert len(list(home.rglob("train.price.npy"))) == 1


def test_concurrent_saves_of_one_name_store_exactly_one():
    def try_save(price):
        try:
            return save_campaign("a", build_constant_log(price)).train.cost
        except InputError:
            return None

    with ThreadPoolExecutor(4) as pool:
        saved_costs = [cost for cost in pool.map(try_save, range(1, 5)) if cost]
    assert saved_costs == [2 * load_campaign("a").test.cost]


def test_load_during_replacement_returns_new_campaign(monkeypatch):
    save_campaign("a", build_constant_log(1))

    def open_after_replacement(directory, manifest):
        monkeypatch.setattr(store, "open_entry", entry.open_entry)
        save_campaign("a", build_constant_log(5), force=True)
        return entry.open_entry(directory, manifest)

    monkeypatch.setattr(store, "open_entry", open_after_replacement)
    assert load_campaign("a").test.cost == 10


@pytest.mark.parametrize("name", ["", ".", "..", "../a", "a/b", "a\\b", ".staging", "a\n", "a" * 61])
def test_invalid_campaign_name_raises_without_creating_store(home, name):
    with pytest.raises(InputError, match="cannot name a campaign"):
        save_campaign(name, build_constant_log(1), force=True)
    with pytest.raises(InputError, match="cannot name a campaign"):
        remove_campaign(name)
    assert not home.exists()


def find_price_file(home):
    return next(home.rglob("train.price.npy"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda home: find_price_file(home).unlink(), "train.price.npy is missing"),
        (lambda home: find_price_file(home).write_bytes(find_price_file(home).read_bytes()[:-1]), "truncated"),
        (lambda home: find_price_file(home).write_bytes(b""), "truncated"),
        (lambda home: np.save(find_price_file(home), np.array([None] * 4)), "not an array"),
        (lambda home: np.save(find_price_file(home), np.zeros(3, np.uint16)), "does not hold 4 values"),
        (lambda home: (home / "campaigns/a/entry.json").write_text("{"), "damaged"),
        (lambda home: edit_manifest(home, folder=".."), "wrong name"),
        (lambda home: edit_manifest(home, scale=3), "power of ten"),
        (lambda home: edit_manifest(home, train={}), "lacks 'clicks'"),
        (lambda home: edit_manifest(home, version=6), "version 6.*upgrade rtb"),
    ],
)
def test_damaged_entry_raises_on_load_and_is_listed_and_removable(home, damage, cause):
    save_campaign("a", build_constant_log(1))
    damage(home)
    with pytest.raises(InputError, match=cause):
        load_campaign("a")
    assert "'a'" in list_campaigns()[0].problem
    remove_campaign("a")
    assert snapshot_files(home) == {}


def test_recorded_split_is_default_and_minimum(home):
    save_campaign("a", build_constant_log(1, 10))
    edit_manifest(home, split="7/10")
    assert [len(load_campaign("a", split=split).train) for split in (None, 0.8)] == [7, 8]
    with pytest.raises(InputError, match="at least 7/10"):
        load_campaign("a", split=0.5)


def build_constant_scores(value, campaign):
    return tuple(np.full(len(split), value, np.float32) for split in (campaign.train, campaign.test))


def test_store_scores_replaces_only_given_columns_and_records_largest_split(home):
    save_campaign("a", build_constant_log(1, 10))
    inode = find_price_file(home).stat().st_ino
    late = open_campaign("a", 0.8)
    store_scores(
        "a", late, split=0.8, pctr=build_constant_scores(0.25, late), lookalike=build_constant_scores(-1, late)
    )
    early = open_campaign("a", 0.3)
    store_scores("a", early, pctr=build_constant_scores(0.125, early))
    test = load_campaign("a").test
    assert (test.pctr.tolist(), test.lookalike.tolist()) == ([0.125] * 2, [-1] * 2)
    store_scores("a", early, lookalike=build_constant_scores(2, early))
    assert (
        len(load_campaign("a").train),
        find_price_file(home).stat().st_ino,
        has_imported_column("a", "lookalike"),
    ) == (
        3,
        inode,
        False,
    )


def test_store_scores_for_replaced_campaign_raises():
    save_campaign("a", build_constant_log(1), build_constant_log(2))
    campaign = open_campaign("a")
    save_campaign("a", build_constant_log(3), build_constant_log(4), force=True)
    with pytest.raises(InputError, match="replaced"):
        store_scores("a", campaign, pctr=build_constant_scores(0.25, campaign))
    assert load_campaign("a").test.pctr[0] == 0.5


def test_save_campaign_keeps_features_of_argument():
    log = replace(Log.of([0.5, 0.25], [7, 9], [0, 1]), features={"site": np.array([3, 4], np.uint32)})
    save_campaign("a", log, log)
    stored = store.open_stored_entry("a")
    assert [split.features["site"].tolist() for split in (log, stored.train, stored.test)] == [[3, 4]] * 3
