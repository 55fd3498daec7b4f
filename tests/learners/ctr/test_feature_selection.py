from dataclasses import replace

import numpy as np
import pytest

from learners.ctr.feature_selection import filter_user_features, select_features
from rtbcore import InputError, Log
from rtbcore.model.log import Tags

ROWS = 4000
RNG = np.random.default_rng(0)
SITE = RNG.integers(1, 9, ROWS).astype(np.uint32)
CLICK = RNG.random(ROWS) < np.where(SITE == 1, 0.5, 0.02)
NOISE = RNG.random(ROWS).astype(np.float32)


def run_selection(features, tags=True, keep=(), drop=()):
    log = replace(Log.of(np.zeros(ROWS), np.ones(ROWS, int), CLICK), features={"site": SITE, **features})
    notes = []
    return select_features(log, tags=tags, keep=keep, drop=drop, note=notes.append), notes


@pytest.mark.parametrize(
    "leak",
    [
        CLICK * NOISE,
        (CLICK * NOISE * 1e6).astype(np.uint32),
        (CLICK & (NOISE < 0.2)).astype(np.uint32),
        np.where(CLICK, NOISE, np.nan),
        np.where(CLICK & (NOISE < 0.5), np.nan, NOISE),
        NOISE - CLICK,
    ],
    ids=["seconds", "whole milliseconds", "a conversion", "only known on clicks", "only missing on clicks", "shifted"],
)
def test_select_features_with_leak_excludes_and_reports_it_unless_kept(leak):
    names, (note,) = run_selection({"dwell": leak})
    assert names == ["site"]
    assert "Left out dwell" in note
    assert run_selection({"dwell": leak}, keep=["Dwell"]) == (["dwell", "site"], [])


def test_select_features_with_rare_or_predictive_values_keeps_them():
    features = {"id": np.arange(ROWS, dtype=np.uint32), "score": NOISE + (SITE == 1), "url": SITE * 999 + SITE[::-1]}
    assert run_selection(features) == (["id", "score", "site", "url"], [])


def test_select_features_with_leaking_tags_reports_but_keeps_them():
    names, (note,) = run_selection({"interests": Tags(np.arange(ROWS + 1), CLICK.astype(np.uint32))})
    assert names == ["interests", "site"]
    assert "tags in interests" in note


def test_feature_name_patterns_match_only_whole_words():
    assert run_selection({"funnel_stage": SITE, "ad_tag": SITE, "usertag": SITE}, tags=False)[0] == [
        "funnel_stage",
        "site",
    ]
    user_names = ["useragent", "device_type", "devicetype", "geo.city", "segment2", "ip"]
    assert filter_user_features([*user_names, "opacity", "velocity", "stage", "ad_age"]) == user_names


def test_select_features_with_drop_excludes_known_and_rejects_unknown_names():
    assert run_selection({"size": NOISE}, drop=["site"])[0] == ["size"]
    with pytest.raises(InputError, match="the features are site"):
        run_selection({}, drop=["sight"])
