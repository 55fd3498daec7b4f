"""Tuning with `rtb compare`."""

import shutil

import pytest

from bidders import Lin, Pid
from rtbcore import Campaign, InputError, make_protocol, replay
from rtbcore.data import load_campaign
from rtbcore.studies import for_validation
from tests import STORED
from tests.reference import make_random_campaign


def test_compare_validate_scores_last_training_rows_without_opening_test_log(rtb, log_file, tmp_path):
    (tmp_path / "test.txt").write_bytes(b"\0 no log")
    expected = replay(load_campaign(log=log_file, split="2/3"), Lin())
    for test_args in ([], ["--test", tmp_path / "test.txt"]):
        (run,) = rtb("compare", "--train", log_file, *test_args, "--agent", "lin", "--validate", "--json").json["runs"]
        assert (run["campaign"], run["value"]) == ("auctions.txt (validation)", expected["value"])


def test_compare_validate_on_single_log_ignores_test_rows(rtb, log_file):
    args = "compare", "--log", log_file, "--agent", "lin,pid", "--validate", "--json"
    before = rtb(*args).json
    lines = log_file.read_text().splitlines(keepends=True)
    other_log = make_random_campaign(seed=1, rows=len(lines)).train[len(lines) // 2 :]
    other_rows = zip(other_log.click, other_log.price, other_log.pctr, strict=True)
    other_lines = [f"{click} {price} {pctr}\n" for click, price, pctr in other_rows]
    assert other_lines != lines[len(lines) // 2 :]
    log_file.write_text("".join(lines[: len(lines) // 2] + other_lines))
    assert rtb(*args).json == before


def test_for_validation_without_training_rows_raises(log_file):
    with pytest.raises(InputError, match="needs that log's rows"):
        for_validation(Campaign("x", None, load_campaign(log=log_file).test))


def test_compare_setting_with_value_list_creates_agent_per_value(rtb, log_file):
    runs = rtb("compare", "--log", log_file, "--agent", "lin,pid", "--set", "b0=20, 40,20", "--json").json["runs"]
    assert [run["agent"] for run in runs] == ["lin b0=20", "lin b0=40", "pid"]
    assert runs[1]["value"] == replay(load_campaign(log=log_file), Lin(b0=40))["value"]


@pytest.mark.slow
def test_compare_saved_policy_matches_replay(rtb, log_file, tmp_path):
    policy = STORED / "policy-v1.safetensors"
    same_name_policy = shutil.copy(policy, tmp_path)
    runs = rtb("compare", "--log", log_file, "--policy", policy, "--policy", same_name_policy, "--json").json["runs"]
    assert [run["agent"] for run in runs] == [f"policy {policy}", f"policy {same_name_policy}"]
    assert runs[0]["value"] == rtb("replay", "--log", log_file, "--policy", policy, "--json").json["value"]
    assert "saved policy" in rtb("compare", "--log", log_file, "--policy", policy, "--set", "c=1", fails=True).err


def test_episodes_option_in_replay_and_compare_sets_episode_count(rtb, log_file):
    expected = replay(load_campaign(log=log_file), Pid(), protocol=make_protocol(episodes=7))
    assert expected.episodes.shape == (1, 7)
    args = "--log", log_file, "--agent", "pid", "--episodes", 7
    assert rtb("replay", *args, "--json").json["value"] == expected["value"]
    assert rtb("compare", *args, "--json").json["runs"][0]["value"] == expected["value"]
    assert "7 episodes" in rtb("compare", *args).out
    assert "--episodes must be" in rtb("replay", *args[:-1], 0, fails=True).err
