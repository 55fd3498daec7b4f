"""Pins the stored formats. Never change an expected value here or in `stored/expected`: users' files depend on it.

The expected contents of a sample are what the release that wrote it, or a later release, read from it.
"""

import dataclasses
import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from bidders import Lin
from learners import Policy, from_policy
from learners.bandits import AdAgent
from rtbcore import Campaign, InputError, Log, Protocol, Rules, make_protocol, replay
from rtbcore.agents.overlap import compute_row_hashes
from rtbcore.data import feature_code, has_imported_column, open_campaign, save_campaign, store_scores
from rtbcore.data.store import campaigns as store
from rtbcore.data.store.entry import get_stored_columns
from rtbcore.data.store.manifest import encode_facts
from rtbcore.model.log import COLUMNS, LogFacts, Summary, Tags
from rtbcore.stats import random_streams
from rtbcore.studies import Study, load_study
from tests import STORED


def list_samples(pattern):
    return sorted(path.name for path in STORED.glob(pattern))


def read_expected(sample):
    return json.loads((STORED / "expected" / f"{sample.partition('.')[0]}.json").read_text())


def describe_array(values):
    if isinstance(values, Tags):
        return {"offsets": describe_array(values.offsets), "values": describe_array(values.values)}
    return None if values is None else [values.dtype.name, *values.tolist()]


def describe_split(split):
    if split is None:
        return None
    if isinstance(split, Summary):
        return [split.auctions, split.clicks, split.cost, describe_array(split.price_counts), split.scale]
    facts = split.facts
    since_version_5 = {
        "first_price": describe_array(split.first_price),
        "request": describe_array(split.request),
        "logged_advertiser": describe_array(split.logged_advertiser),
        "logged_value_ratio": describe_array(split.logged_value_ratio),
        "no_bid_rows": facts.no_bid_rows,
    }
    return {key: value for key, value in since_version_5.items() if value} | {
        "scale": split.scale,
        "pctr": describe_array(split.pctr),
        "price": describe_array(split.price),
        "click": describe_array(split.click),
        "time": describe_array(split.time),
        "floor": describe_array(split.floor),
        "user": describe_array(split.user),
        "lookalike": describe_array(split.lookalike),
        "advertiser": describe_array(split.advertiser),
        "value": describe_array(split.value),
        "revenue": describe_array(split.revenue),
        "bid": describe_array(split.bid),
        "won": describe_array(split.won),
        "price_known": describe_array(split.price_known),
        "features": {name: describe_array(feature) for name, feature in split.features.items()},
        "labels": {name: labels.decode() for name, labels in facts.category_labels.items()},
        "labels_are_screened": facts.labels_are_screened,
        "times_are_utc": facts.times_are_utc,
        "non_clicks_kept": facts.non_clicks_kept,
        "pctr_found_in_per_cent": facts.pctr_found_in_per_cent,
        "has_prices": facts.has_prices,
        "has_clicks": facts.has_clicks,
        "advertisers": facts.advertisers,
        "auction": facts.auction,
        "paid_own_bid": facts.paid_own_bid,
        "prices_filled": facts.prices_filled,
        "value_unit": facts.value_unit,
        "auctionnet": facts.auctionnet,
    }


def describe_campaign(name):
    entry = store.open_stored_entry(name)
    contents = {
        "train": describe_split(entry.train),
        "test": describe_split(entry.test),
        "split": entry.split,
        "edition": entry.edition,
        "own_pctr": list(map(describe_array, store.open_imported_pctrs(name)))
        if has_imported_column(name, "pctr")
        else None,
        "has_own_lookalike": has_imported_column(name, "lookalike"),
    }
    return json.loads(json.dumps(contents))


def describe_policy(policy):
    return {
        "agent": policy.agent,
        "params": policy.params,
        "protocol": policy.protocol,
        "seed": policy.seed,
        "trained_on": policy.trained_on,
        "curve": list(map(list, policy.curve)),
        "curve_share_of": policy.curve_share_of,
        "marks": policy.marks,
        "weights": [f"{w.dtype} {w.shape} {hashlib.sha256(w.tobytes()).hexdigest()}" for w in policy.weights],
    }


def describe_ad_agent(agent):
    state = agent.state()
    contents = {key: state[key] for key in ("name", "params", "ads", "retired", "settings", "counts", "stream")}
    selections = []
    for step in range(20):
        selections.append(agent.select())
        agent.update(selections[-1], click=step % 7 == 0)
    return contents | {"selections": selections}


def build_log(start, row_count, price_level=1):
    """Build a log of `row_count` rows without random numbers, since NumPy may change its generators' streams."""
    index = np.arange(start, start + row_count)
    pctr = (index * 7919 % 997 + 1) / 2**16
    price = (index * 104_729 % 211 + 5) * np.where(index % row_count < row_count // 2, 1, price_level)
    return Log.of(pctr, price, index % 131 == 0)


def compute_bids(sample):
    """Return every 500th bid of the policy `sample` in a flight whose prices double halfway."""
    logs, protocol = [build_log(0, 20_000), build_log(20_000, 20_000, price_level=2)], None
    agent = from_policy(dataclasses.replace(Policy.load(STORED / sample), marks=[]))
    if agent.recipe == "market":  # Each log is one day, and the pCTRs follow a slow wave.
        times, wave = np.arange(20_000) * 4320, np.float32(1 + np.sin(np.arange(20_000) / 1500) / 2)
        logs = [
            dataclasses.replace(log, time=times + day * 86_400_000, pctr=log.pctr * wave)
            for day, log in enumerate(logs)
        ]
        protocol = make_protocol("auctionnet", max_cpc=5)
    return replay(Campaign("fixed", *logs), agent, "1/8", protocol, trace=True).trace.bids[::500].tolist()


def change_each_character(text):
    """Yield `text` with one character replaced or deleted. A digit is replaced by every other digit."""
    for index, character in enumerate(text):
        replacements = "0123456789" if character.isdigit() else chr(ord(character) ^ 1) + "1"
        for replacement in {*replacements, " ", ""} - {character}:
            yield text[:index] + replacement + text[index + 1 :]


def test_every_expected_file_has_its_sample():
    samples = [name for prefix in ("store", "policy", "ad-agent") for name in list_samples(f"{prefix}-*")]
    samples += [name.replace("-v2", "") for name in list_samples("live-state-v2-*")]  # shared by both versions
    assert list_samples("expected/*") == sorted(f"{name.partition('.')[0]}.json" for name in samples)


@pytest.mark.parametrize("sample", list_samples("store-*"))
def test_stored_campaign_opens_with_expected_contents(home, sample):
    shutil.copytree(STORED / sample, home / "campaigns/a")
    assert describe_campaign("a") == read_expected(sample)


@pytest.mark.parametrize("sample", list_samples("store-*"))
def test_adding_scores_writes_newest_version_and_keeps_contents(home, sample):
    shutil.copytree(STORED / sample, home / "campaigns/a")
    store_scores("a", open_campaign("a"))
    assert json.loads((home / "campaigns/a/entry.json").read_text())["version"] == 5
    assert describe_campaign("a") == read_expected(sample)


def test_saving_writes_keys_of_newest_sample(home):
    shutil.copytree(STORED / "store-v5", home / "campaigns/a")
    save_campaign("b", store.open_stored_entry("a").train)
    sample, saved = (json.loads((home / "campaigns" / name / "entry.json").read_text()) for name in "ab")
    assert (saved.keys(), saved["version"]) == (sample.keys(), sample["version"])
    assert saved["train"]["facts"] == sample["train"]["facts"]
    assert describe_campaign("b")["train"] == read_expected("store-v5")["train"]


def test_every_column_and_fact_has_stored_key():
    assert len(get_stored_columns(build_log(0, 1))) == len(COLUMNS)
    assert len(encode_facts(LogFacts())) == len(dataclasses.fields(LogFacts)) - 1  # the labels have their own files


@pytest.mark.parametrize(
    "path", [[], ["train"], ["train", "facts"], ["train", "columns"], ["train", "features", 0, "texts"]]
)
def test_unknown_manifest_key_is_refused(home, path):
    file = shutil.copytree(STORED / "store-v2", home / "campaigns/a") / "entry.json"
    record = manifest = json.loads(file.read_text())
    for key in path:
        record = record[key]
    record["extra"] = {"type": "uint8"}
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="unknown key 'extra'"):
        store.open_stored_entry("a")


@pytest.mark.slow
def test_no_changed_character_in_manifest_loads_other_values(home):
    file = shutil.copytree(STORED / "store-v4", home / "campaigns/a") / "entry.json"
    original = json.loads(file.read_text())
    for text in change_each_character(json.dumps(original)):
        with file.open("r+") as opened:  # truncating to zero would flush to the disk each time
            opened.write(text)
            opened.truncate()
        try:
            store.read_manifest(file.parent)
        except InputError:
            continue
        assert json.loads(text) == original


@pytest.mark.parametrize("sample", list_samples("ad-agent-*"))
def test_stored_ad_state_opens_with_expected_contents(sample):
    agent = AdAgent.from_state(json.loads((STORED / sample).read_text()))
    assert agent.state()["version"] == 4
    assert agent.adjusts_totals == (sample >= "ad-agent-v4")
    assert describe_ad_agent(agent) == read_expected(sample)


def test_no_changed_character_in_ad_state_loads_other_values():
    original_text = (STORED / "ad-agent-v4.json").read_text()
    original = json.loads(original_text)
    assert AdAgent.from_state(original).state() == original
    for text in change_each_character(original_text):
        try:
            agent = AdAgent.from_state(json.loads(text))
        except (json.JSONDecodeError, InputError):
            continue
        assert agent.state() == original


def test_ad_state_survives_json_writer_that_reorders_keys_and_respells_numbers():
    state = AdAgent.from_counts("thompson", {"é": (900, 9)}).state()
    text = json.dumps(state, sort_keys=True, indent=1, ensure_ascii=False).replace(".0,", ",")
    assert AdAgent.from_state(json.loads(text)).state() == state


def test_unknown_ad_state_key_is_refused():
    with pytest.raises(InputError, match="unknown key 'extra'"):
        AdAgent.from_state(json.loads((STORED / "ad-agent-v2.json").read_text()) | {"extra": 1})


@pytest.mark.parametrize("sample", list_samples("policy-*"))
def test_stored_policy_opens_and_saves_with_expected_contents(sample, tmp_path):
    policy = Policy.load(STORED / sample)
    policy.save(tmp_path / "policy")
    assert describe_policy(policy) == describe_policy(Policy.load(tmp_path / "policy")) == read_expected(sample)["file"]


@pytest.mark.parametrize("sample", list_samples("policy-*"))
def test_stored_policy_makes_expected_bids(sample):
    assert compute_bids(sample) == pytest.approx(read_expected(sample)["bids"], rel=1e-6)


def test_saving_policy_writes_header_of_newest_sample(tmp_path):
    def read_header(path):
        with safetensors.safe_open(path, "np") as file:
            return file.metadata()

    Policy.load(STORED / "policy-v2-default.safetensors").save(tmp_path / "policy")
    assert read_header(tmp_path / "policy") == read_header(STORED / "policy-v2-default.safetensors")


def test_unknown_policy_key_is_refused(tmp_path, monkeypatch):
    policy = Policy.load(STORED / "policy-v2.safetensors")
    record = policy.record() | {"extra": 1}
    with monkeypatch.context() as patch:
        patch.setattr(Policy, "record", lambda self: record)
        policy.save(tmp_path / "policy")
    with pytest.raises(InputError, match="unknown key 'extra'"):
        Policy.load(tmp_path / "policy")


def read_study_file(path):
    return {key: value for key, value in json.loads(path.read_text()).items() if key not in ("version", "sha256")}


@pytest.mark.parametrize(("sample", "agents"), [("study-v1", ["lin", "rand"]), ("study-v1-learner", ["lin", "sac"])])
def test_stored_study_opens_with_contents_of_its_files(sample, agents):
    study = load_study(STORED / sample)
    keys = read_study_file(STORED / sample / "study.json")["runs"]
    assert study.records == [read_study_file(STORED / sample / "runs" / f"{key}.json") for key in keys]
    assert (study.baseline, study.failures) == ("lin", [])
    assert sorted(row["agent"] for row in study.summary_rows()) == agents


def test_new_study_has_keys_of_newest_sample(tmp_path):
    def list_keys(record):
        return {key: list_keys(value) if isinstance(value, dict) else None for key, value in record.items()}

    campaign = Campaign("fixed", build_log(0, 2000), build_log(2000, 2000))
    Study.run(campaign, [Lin()], seeds=1, out=tmp_path, jobs=1)
    (record,) = load_study(tmp_path).records
    assert list_keys(record) == list_keys(load_study(STORED / "study-v1-learner").records[0])
    protocol = record["made_by"]["protocol"]
    field_count = len(dataclasses.fields(Protocol)) - 1  # `is_mixed` is stored in the rules
    assert (len(protocol), len(protocol["rules"])) == (field_count, len(Rules()))


def test_feature_code_returns_pinned_hashes():
    cells = ["", "null", "7", "07", "7.0", "a", "Zürich", "1234567", "12345678", "news.example/a/long/path"]
    assert [feature_code(cell) for cell in cells] == [
        0,
        0,
        3645262826,
        3645262826,
        3645262826,
        2192678300,
        3032201707,
        185555130,
        3450627319,
        1006930319,
    ]


def test_random_stream_returns_pinned_values():
    assert [int(random_streams.create_stream(*seed)[0]) for seed in [(0,), (1,), (0, 1)]] == [
        15793235383387715774,
        7434755675892716031,
        5836529245451711556,
    ]
    rng = random_streams.create_stream(0)
    assert [random_streams.sample_uniform(rng) for _ in range(2)] == [0.023278059725723055, 0.3999828085671887]
    values = [
        random_streams.sample_normal(rng),
        random_streams.sample_gamma(rng, 0.3),
        random_streams.sample_gamma(rng, 5.0),
        random_streams.sample_beta(rng, 2.0, 300.0),
    ]
    assert values == pytest.approx(
        [0.8753527954579373, 0.10475632128925107, 3.669567352245795, 0.005096692357303524], rel=1e-12
    )
    assert int(rng[0]) == 5027860625589684666


def test_row_hashes_returns_pinned_hashes():
    assert compute_row_hashes(build_log(0, 34)) == [5945293934333554289, 9633340284811919360, 6113931613653008384]
