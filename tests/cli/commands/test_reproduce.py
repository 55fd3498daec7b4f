"""`rtb reproduce`."""

import json

import numpy as np
import pytest

from rtbcore.studies import load_study
from tests import reference


@pytest.mark.slow
def test_reproduce_shows_published_results_only_for_real_log(rtb, real_data):
    directory = real_data / "rlb" / "2997"
    real = rtb(
        "reproduce", "rlb", "--train", directory / "info.json", "--test", directory / "test.theta.txt", "--json"
    ).json
    assert (
        [row["clicks"] for row in real["rows"]] == [row["published_clicks"] for row in real["rows"]] == [48, 71, 80, 78]
    )
    simulated = rtb("reproduce", "rlb").out
    assert "SIMULATED" in simulated
    assert "published" not in simulated
    rtb("data", "import", real_data / "samples" / "2997.theta.txt")
    assert "published" not in rtb("reproduce", "rlb").out


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("sac-ablation", 9), ("sac-comparison", 11), ("new-ads", 8)])
def test_reproduce_synthetic_campaigns_fill_all_table_rows(rtb, name, rows):
    campaigns = "2997,2261" if name == "new-ads" else "2997"
    document = rtb(
        "reproduce", name, "--campaign", campaigns, "--set", "updates=2", "--seeds", 1, "--jobs", 1, "--json"
    ).json
    assert len(document["rows"]) == rows
    assert all(row["source"] == "simulated" and row["share_of_optimum"] > 0 for row in document["rows"])
    assert not [key for row in document["rows"] for key in row if "published" in key]


@pytest.mark.slow
def test_reproduce_new_ads_resumed_in_parallel_gives_same_result(rtb, log_file, tmp_path):
    other_file = tmp_path / "other.txt"
    log = reference.make_random_campaign(seed=1, rows=6000).train
    np.savetxt(other_file, np.column_stack([log.click, log.price, log.pctr]), fmt="%g")
    directory = tmp_path / "study"
    args = "reproduce", "new-ads", "--log", log_file, "--log", other_file, "--set", "updates=2", "--seeds", 1
    first_run = rtb(*args, "--out", directory, "--jobs", 1, "--json")

    run_files = {file: json.loads(file.read_text())["result"] for file in directory.glob("runs/*.json")}
    for file, result in run_files.items():
        if result["agent"] == "drlb":
            file.unlink()
    resumed = rtb(*args, "--out", directory, "--jobs", 2, "--json")
    assert "6 of 8 runs were already done" in resumed.err
    assert resumed.json == first_run.json
    assert load_study(directory).runs[1]["params"]["trained_on"] == ["other.txt"]


@pytest.mark.slow
def test_reproduce_rlb_has_intervals_and_outputs_of_compare(rtb, log_file, tmp_path):
    document = rtb(
        "reproduce", "rlb", "--log", log_file, "--plot", tmp_path / "p.pdf", "--out", tmp_path / "s", "--json"
    ).json
    summary = {row["agent"]: row for row in document["summary"]}
    assert {row["agent"]: row["clicks_interval"] for row in document["rows"]} == {
        agent: row["clicks_interval"] for agent, row in summary.items()
    }
    assert summary["rlb"]["versus_baseline"]["scope"] == "this log"
    assert (tmp_path / "p.pdf").read_bytes().startswith(b"%PDF")
    assert "Cai et al." in (tmp_path / "s" / "report.html").read_text()


@pytest.mark.slow
def test_reproduce_thompson_has_lower_regret_than_softmax(rtb, tmp_path):
    rows = rtb("reproduce", "thompson", "--runs", 2, "--csv", tmp_path / "t.csv", "--json").json["rows"]
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 1 + 12 * 5
    assert len(rows) == 12
    assert all(row["thompson"]["regret"] < row["softmax"]["regret"] for row in rows)


@pytest.mark.parametrize("args", ["thompson --seeds 5", "thompson --jobs 2", "thompson --split 0.5", "rlb --runs 100"])
def test_reproduce_inapplicable_option_fails(rtb, args):
    name, flag, value = args.split()
    assert flag in rtb("reproduce", name, flag, value, fails=True).err
