from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rtbcore.data import Reading, import_campaign, load_campaign, open_campaign, read_log, save_campaign, store_scores
from rtbcore.model.log import LogFacts
from rtbcore.utils.errors import InputError


def build_pooled_frame(advertisers="aaaabbbb", name="advertiser"):
    rows = np.arange(len(advertisers))
    tags = [f"{row},x" if row % 2 else "" for row in rows]
    return pd.DataFrame({"click": 0, "price": rows + 10, "pctr": 0.1, "tags": tags, name: list(advertisers)})


def get_prices(campaign):
    return campaign.train.price.tolist(), campaign.test.price.tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("advertiser", {}),
        ("Advertiser ID", {"drop": ["advertiser_id"]}),
        ("brand", {"columns": {"advertiser": "brand"}}),
    ],
)
def test_load_pooled_log_requires_and_applies_advertiser(name, options):
    frame = build_pooled_frame(name=name)
    assert import_campaign(frame, name="x", **options).train.auctions == 8
    for data in ({"name": "x"}, {"log": frame, "features": True, **options}):
        with pytest.raises(InputError, match=r"several advertisers \(a, b\)"):
            load_campaign(**data)
        with pytest.raises(InputError, match="no advertiser c, but a, b"):
            load_campaign(**data, advertiser="c")
        assert get_prices(load_campaign(**data, advertiser="all")) == ([10, 11, 12, 13], [14, 15, 16, 17])
        selected = load_campaign(**data, advertiser="b")
        assert get_prices(selected) == ([14, 15], [16, 17])
        tags = selected.test.features["tags"]
        assert np.diff(tags.offsets).tolist() == [0, 2]
        assert (
            tags.values[-2:].tolist() == read_log(frame, Reading(features=True)).features["tags"].values[-2:].tolist()
        )


def test_splits_with_different_advertisers_raise():
    with pytest.raises(InputError, match=r"several advertisers \(a, b\)"):
        load_campaign(train=build_pooled_frame("aa"), test=build_pooled_frame("bb"))


def test_empty_advertiser_cell_is_not_counted():
    assert get_prices(load_campaign(log=build_pooled_frame(["a", None]))) == ([10], [11])


def test_campaign_without_advertiser_names_uses_advertiser_feature():
    log = read_log(build_pooled_frame(), Reading(features=True))
    save_campaign("old", replace(log, advertiser=None, facts=LogFacts()))
    with pytest.raises(InputError, match="holds 2 advertisers"):
        load_campaign("old")
    assert get_prices(load_campaign("old", advertiser="b")) == ([14, 15], [16, 17])


def test_advertiser_test_log_excludes_fitted_rows():
    import_campaign(build_pooled_frame("aaabbbab"), name="x")
    store_scores("x", open_campaign("x"), pctr=(np.full(4, 0.2), np.full(4, 0.2)))
    assert get_prices(load_campaign("x", advertiser="a")) == ([10, 11, 12], [16])


@pytest.mark.parametrize(
    "command", ["replay --agent lin --log", "sweep --log", "compare --agent lin --log", "train --agent sac --train"]
)
def test_bidding_command_on_pooled_log_fails(rtb, tmp_path, command):
    build_pooled_frame().to_csv(tmp_path / "x.csv", index=False)
    out = ["--out", tmp_path / "policy.safetensors"] if command.startswith("train") else []
    assert "--advertiser all" in rtb(*command.split(), tmp_path / "x.csv", *out, fails=True).err
