import json
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from learners import Policy, Sac, from_policy, train
from rtbcore import InputError, replay
from tests import STORED, reference


@pytest.fixture(scope="module")
def policy():
    return train(Sac(updates=800), [reference.make_random_campaign(seed, 50_000) for seed in (1, 2)])


@pytest.mark.slow
def test_policy_on_unseen_campaign_is_near_optimal(policy, tmp_path):
    policy.save(tmp_path / "p")
    new = reference.make_random_campaign(3, 100_000, price_factor=0.5)
    result = replay(new, from_policy(tmp_path / "p"), "1/8")
    assert result["share_of_optimum"] > 0.97
    assert result["params"]["trained_on"] == ["random (SIMULATED data)"] * 2
    assert Policy.load(tmp_path / "p").record() == policy.record()


def test_version_1_curve_is_kept_but_not_shown_as_share_of_optimum(tmp_path):
    old = Policy.load(STORED / "policy-v1.safetensors")
    old.save(tmp_path / "p")
    assert Policy.load(tmp_path / "p").curve == old.curve != []
    assert Policy.load(tmp_path / "p").curve_share_of == "best fixed lambda"
    assert from_policy(old).learning_curve == []
    assert len(from_policy(STORED / "policy-v2.safetensors").learning_curve) == 21


@pytest.mark.parametrize("version", [1, 2])
def test_stored_policy_is_near_optimal(version):
    agent = from_policy(STORED / f"policy-v{version}.safetensors")
    assert replay(reference.make_random_campaign(3, 100_000, price_factor=0.5), agent, "1/8")["share_of_optimum"] > 0.97


@pytest.mark.slow
def test_replay_of_saved_policy_equals_replay_with_training(rtb, log_file, tmp_path):
    data = "--log", log_file
    out = tmp_path / "p.rtb"
    agent = "--agent", "dqn", "--set", "updates=120", "--seed", "2"
    assert "saved" in rtb("train", *data, *agent, "--out", out, "--curve", tmp_path / "c.csv").out
    saved, direct = (
        rtb("replay", *data, *options, "--budget", "1/8", "--json").json for options in (("--policy", out), agent)
    )
    assert (saved["value"], saved["cost"]) == (direct["value"], direct["cost"])
    assert pd.read_csv(tmp_path / "c.csv")["updates"].tolist() == list(range(0, 121, 6))
    assert "trained on rows of this test log" in rtb("replay", *data, "--split", "0.3", "--policy", out, fails=True).err
    assert "not of sac" in rtb("replay", *data, "--agent", "sac", "--policy", out, fails=True).err
    record = rtb("train", "--train", log_file, *agent, "--out", out, "--curve", tmp_path / "c.png", "--json").json
    assert record["trained_on"][0]["auctions"] == 6000


@pytest.mark.parametrize("target", ["learners.rl.updates.Algorithm.update", "os.fsync"])
def test_train_command_when_interrupted_keeps_existing_file(rtb, log_file, tmp_path, monkeypatch, target):
    def interrupt(*args):
        raise KeyboardInterrupt

    (tmp_path / "p").write_text("earlier")
    monkeypatch.setattr(target, interrupt)
    rtb("train", "--log", log_file, "--agent", "dqn", "--set", "updates=5", "--out", tmp_path / "p", fails=True)
    assert (tmp_path / "p").read_text() == "earlier"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: pickle.dumps({"weights": 1}), "not a policy"),
        (lambda content: safetensors.numpy.save({"a": np.ones(2)}), "another program's"),
        (lambda content: safetensors.numpy.save({}, {"rtb-policy": json.dumps({"version": 3})}), "newer rtb"),
        (lambda content: safetensors.numpy.save({}, {"rtb-policy": "["}), "damaged"),
        (lambda content: content[:-4] + b"1234", "checksum"),
    ],
)
def test_load_with_invalid_file_raises_with_cause(policy, tmp_path, corrupt, cause):
    policy.save(tmp_path / "p")
    (tmp_path / "p").write_bytes(corrupt((tmp_path / "p").read_bytes()))
    with pytest.raises(InputError, match=cause):
        from_policy(tmp_path / "p")
