"""Only labels that describe a segment of the traffic reach a log, the store or a report."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rtbcore.data import import_campaign, load_campaign, open_campaign, save_campaign
from rtbcore.model import personal_data
from tests import STORED

ROW_COUNT = 2000
SITES = {f"site{number}.example" for number in range(4)}
IDENTIFIERS = [
    "203.0.113.{}",
    "203.0.{}.*",
    "203.0.113.{}:443",
    "host-203-0-113-{}.isp.example",
    "2001:db8::{}",
    "00:00:5e:00:53:1{}",
    "user{}@mail.example",
    "Ann <user{}@mail.example>",
    "0000aaaa-000{}-4bbb-8ccc-dddddddddddd",
    "https://shop.example/?token=t{}",
    "shop.example/cart;session=s{}",
    "+1 202 555 010{}",
    "(202) 555-010{}",
]
OPAQUE_IDS = ["2025550100{}", "48151{}", "020 7946 000{}", "9774d56d682e549{}", "https://shop.example/r/Xk3pQzLmWvTb{}"]


def build_frame(**columns):
    rng = np.random.default_rng(0)
    sites = rng.choice(sorted(SITES), ROW_COUNT)
    return pd.DataFrame({"click": rng.integers(0, 2, ROW_COUNT), "price": 5, "pctr": 0.5, "site": sites, **columns})


def build_column(template, value_count):
    return [template.format(row % value_count) for row in range(ROW_COUNT)]


def import_labels(frame, **options):
    import_campaign(frame, name="a", force=True, **options)
    return {name: set(texts.decode().values()) for name, texts in open_campaign("a").test.facts.category_labels.items()}


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("template", IDENTIFIERS)
@pytest.mark.parametrize("user_column", [{}, {"user": range(ROW_COUNT)}], ids=["no user column", "rotating cookies"])
@pytest.mark.parametrize("value_count", [1, 3, 8])
def test_identifier_with_many_rows_has_no_label(template, user_column, value_count):
    assert import_labels(build_frame(x=build_column(template, value_count), **user_column)) == {
        "site": SITES,
        "x": set(),
    }


@pytest.mark.parametrize("template", OPAQUE_IDS)
def test_opaque_id_has_label_only_if_many_users_share_it(template):
    ids = build_column(template, 8)
    assert import_labels(build_frame(x=ids))["x"] == set()
    assert import_labels(build_frame(x=ids, user=build_column("u{}", 8)))["x"] == set()
    assert import_labels(build_frame(x=ids, user=build_column("u{}", 101)))["x"] == set(ids)


@pytest.mark.parametrize(("name", "template"), [("user", "u{}"), ("y", "203.0.113.{}"), ("y", "u{}@mail.example")])
@pytest.mark.parametrize("user_count", [2, 30])
def test_value_of_one_user_has_no_label(name, template, user_count):
    columns = {name: build_column(template, user_count), "x": build_column("Ann {}", user_count)}
    labels = import_labels(build_frame(**columns))
    assert (labels["x"], labels["site"]) == (set(), SITES)


def test_bot_in_column_of_rare_values_has_no_label():
    names = np.where(np.arange(ROW_COUNT) < 1400, "crawler", build_column("name{}", 200))
    assert import_labels(build_frame(x=names))["x"] == set()


@pytest.mark.parametrize(
    "label",
    ["1920x1080", "2025-03-03", "com.example.app2", "Mozilla/5.0 (X11; Linux) Chrome/120.0.0.0", "news.example/sport"],
)
def test_segment_keeps_its_label(label):
    assert import_labels(build_frame(x=label))["x"] == {label}


def test_segment_without_user_ids_keeps_its_label():
    browsers = ["safari", "chrome"] * (ROW_COUNT // 2)
    users = [None if browser == "safari" else f"u{row}" for row, browser in enumerate(browsers)]
    assert import_labels(build_frame(x=browsers, user=users))["x"] == {"safari", "chrome"}


def test_rare_value_has_label_only_if_short():
    assert import_labels(build_frame(x=["rare", "LI", *["common"] * (ROW_COUNT - 2)]))["x"] == {"LI", "common"}


def test_screening_of_long_log_uses_sample(monkeypatch):
    monkeypatch.setattr(personal_data, "MAX_SAMPLE_ROWS", 500)
    frame = build_frame(x=build_column("Ann {}", 10), user=build_column("u{}", 10), y=build_column("slot {}", 3))
    assert import_labels(frame) == {"site": SITES, "x": set(), "y": set(frame["y"])}


def test_keep_exempts_column_also_when_saved_again():
    frame = build_frame(**{"Client IP": build_column("203.0.113.{}", 200), "x": "ann@mail.example"})
    assert import_labels(frame, keep=["client_ip"]) == {"site": SITES, "client ip": set(frame["Client IP"]), "x": set()}
    save_campaign("b", open_campaign("a").test)
    assert len(open_campaign("b").test.facts.category_labels["client ip"].decode()) == 200


def test_advertiser_named_by_address_is_stored_as_hash_and_still_selectable(home):
    frame = build_frame(advertiser=["ann@mail.example", "Acme"] * (ROW_COUNT // 2))
    import_campaign(frame, name="a", advertiser="all")
    assert b"ann@" not in read_all_files(home)
    assert [len(load_campaign("a", advertiser=name).test) for name in ("ann@mail.example", "Acme")] == [500, 500]
    import_campaign(frame, name="b", advertiser="all", keep=["advertiser"])
    assert set(open_campaign("b").test.facts.advertisers) == {"ann@mail.example", "Acme"}


def test_saving_old_campaign_again_purges_its_labels(home):
    shutil.copytree(STORED / "store-v2-downsampled", home / "campaigns/a")
    assert b"203.0.113" in read_all_files(home)
    old = open_campaign("a")
    save_campaign("a", old.train, old.test, force=True)
    assert b"203.0.113" not in read_all_files(home)
    assert open_campaign("a").test.facts == replace(old.test.facts, labels_are_screened=True)


@pytest.mark.parametrize("source", [("--campaign", "log"), ("--log", "log.csv")])
def test_commands_write_no_identifier(rtb, home, monkeypatch, source):
    monkeypatch.chdir(home.parent)
    addresses = build_column("203.0.113.{}", 40)
    build_frame(x=addresses, tags=[f"{address},ann@mail.example" for address in addresses]).to_csv(
        "log.csv", index=False
    )
    rtb("data", "import", "log.csv", "--name", "log")
    replay = ["replay", *source, "--agent", "lin", "--set", "b0=30", "--json", "--trace", home / "trace.csv", "--by"]
    assert {row["group"] for row in rtb(*replay, "site").json["breakdown"]} == SITES
    written = read_all_files(home) + rtb(*replay, "x").out.encode()
    assert b"203.0.113" not in written and b"ann@" not in written
    assert "--keep x" in rtb("replay", *source, "--agent", "const", "--by", "x").out
