"""User-defined agents that read external files, print, exit or hang, in studies and in replays."""

import json
import os
import signal
import subprocess
import sys

import pytest
from sklearn.linear_model import LinearRegression

from bidders import Lin, Pid
from learners import from_policy
from rtbcore import InputError, replay
from rtbcore.agents.loading import is_built_in
from rtbcore.engine.ledger import Ledger
from rtbcore.studies import Study, load_study
from rtbcore.studies.plan import hash_agent
from tests import ROOT, STORED
from tests.studies.test_study_faults import CLI_SCRIPT


def start_command(*args):
    command = [sys.executable, "-u", "-c", CLI_SCRIPT, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, encoding="utf-8", **pipes)


def test_stored_runs_of_user_agent_are_reused_only_with_resume(campaigns, user_agent, tmp_path):
    checkpoint = tmp_path / "b0"
    agents = [Lin(), user_agent("Checkpointed")(checkpoint=str(checkpoint))]

    def run_study(b0, **options):
        checkpoint.write_text(b0)
        return Study.run(campaigns[0], agents, seeds=1, out=tmp_path / "s", **options)

    first = run_study("20")
    changed = run_study("2")
    assert (changed.reused, changed.redone) == (1, 1)
    assert first.runs[1]["value"] != changed.runs[1]["value"] == replay(campaigns[0], Lin(b0=2))["value"]
    resumed = run_study("20", resume=True)
    assert (resumed.reused, resumed.resumed, resumed.runs) == (2, 1, changed.runs)
    run_study("damaged")
    assert [result["agent"] for result in load_study(tmp_path / "s").runs] == ["lin"]


@pytest.mark.slow
def test_compare_command_reports_reused_and_rerun_counts(rtb, log_file, user_file, tmp_path):
    args = "compare", "--log", log_file, "--agent", f"{user_file}:Quick", "--seeds", 2
    assert "--out" in rtb(*args, "--resume", fails=True).err
    args += "--out", tmp_path / "s"
    assert "--resume" not in rtb(*args).err
    assert "2 stored run(s) of your own agents were rerun" in rtb(*args).err
    assert "--resume reused 2 run(s)" in rtb(*args, "--resume").err


def test_is_built_in_accepts_saved_policy_and_rejects_subclass(user_agent):
    assert is_built_in(from_policy(STORED / "policy-v1.safetensors"))
    assert not is_built_in(user_agent("Checkpointed")())


@pytest.mark.parametrize(
    "wrap_model", [lambda model: model, lambda model: {(0, 1): model}, lambda model: lambda: model]
)
def test_hash_agent_with_different_fitted_models_differs(user_agent, wrap_model):
    def hash_with_slope(slope):
        agent = user_agent("Quick")()
        agent.model = wrap_model(LinearRegression().fit([[0], [1]], [0, slope]))
        return hash_agent(agent)

    assert hash_with_slope(1) == hash_with_slope(1) != hash_with_slope(2)


@pytest.mark.slow
def test_study_with_user_agent_provides_same_features_as_replay(rtb, log_file, user_file, tmp_path):
    rows = [f"{line} site{row % 3}" for row, line in enumerate(log_file.read_text().splitlines())]
    file = tmp_path / "featured.csv"
    file.write_text("\n".join(["click price pctr domain", *rows]).replace(" ", ","))
    rtb("data", "import", file)
    for data in (["--log", file], ["--campaign", "featured"]):
        args = *data, "--agent", f"{user_file}:Featured", "--json"
        assert rtb("compare", *args).json["runs"][0]["value"] == rtb("replay", *args).json["value"] > 0


@pytest.mark.parametrize("name", ["Exits", "ExitsInFit", "ExitsInTraining"])
def test_sys_exit_in_study_fails_only_that_run(campaigns, user_agent, name):
    study = Study.run(campaigns[0], [user_agent(name)(), Lin()], seeds=1)
    assert [run["agent"] for run in study.runs] == ["lin"]
    (failure,) = study.failures
    assert f"agent {name} failed" in failure["error"]
    assert "sys.exit(" in failure["error"]
    assert "(own.py, line" in failure["error"]


def test_sys_exit_in_replay_is_reported_as_error(rtb, log_file, user_file):
    args = "replay", "--log", log_file, "--agent", f"{user_file}:Exits"
    assert "in episode 1: the code called sys.exit() (own.py, line" in rtb(*args, fails=True).err
    user_file.write_text("raise SystemExit")
    assert "cannot be loaded" in rtb(*args, fails=True).err


@pytest.mark.slow
@pytest.mark.parametrize("command", ["replay", "compare --seeds 2 --jobs 2"])
def test_agent_output_is_redirected_to_stderr(log_file, user_file, command):
    user_file.write_text(user_file.read_text() + "\nprint('from loading')\n")
    out, err = start_command(
        *command.split(), "--log", log_file, "--agent", f"{user_file}:Prints", "--json"
    ).communicate()
    assert json.loads(out)
    for source in ("loading", "Python", "a library"):
        assert f"from {source}" in err


@pytest.mark.parametrize("agent", [Lin(), Pid()])
def test_internal_error_is_not_attributed_to_agent(campaigns, monkeypatch, agent):
    monkeypatch.setattr(Ledger, "close_episode", lambda *args: {}["ours"])
    with pytest.raises(KeyError):
        replay(campaigns[0], agent)
    (failure,) = Study.run(campaigns[0], [agent], seeds=1).failures
    assert failure["error"].startswith("internal error in rtb")


def test_invalid_api_call_is_attributed_to_agent(campaigns):
    class InvalidCaller(Lin):
        def fit(self, task):
            task.curve("no formula")

    with pytest.raises(InputError, match="agent InvalidCaller failed while being fitted"):
        replay(campaigns[0], InvalidCaller())


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals")
def test_sigint_interrupts_infinite_bid_loop(log_file, user_file):
    with start_command("replay", "--log", log_file, "--agent", f"{user_file}:Hangs") as process:
        try:
            assert "bidding\n" in process.stderr
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=20) == 1
            assert process.stderr.read().strip() == "Aborted!"
        finally:
            process.kill()
