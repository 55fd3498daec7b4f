"""Studies that are interrupted, killed or damaged, or in which a run fails."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from bidders import Lin
from cli.main import main
from rtbcore import InputError
from rtbcore.studies import Study, load_study
from tests import ROOT
from tests.reference import make_random_campaign

# A test runner in the background ignores Ctrl-C, and its children would inherit that.
CLI_SCRIPT = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); from cli.main import main; main()"
)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="requires process groups")
@pytest.mark.parametrize("termination", ["interrupted", "killed"])
def test_workers_exit_silently_when_study_is_terminated(tmp_path, log_file, termination):
    args = ["compare", "--log", log_file, "--agent", "rand", "--seeds", "2000", "--jobs", "2"]
    study = subprocess.Popen(
        [sys.executable, "-c", CLI_SCRIPT, *args],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        while study.poll() is None and not list(tmp_path.glob(".rtb-*/*/0")):
            time.sleep(0.01)
        time.sleep(0.1)  # the workers are now importing
        if termination == "interrupted":
            os.killpg(study.pid, signal.SIGINT)
        else:
            study.kill()
        _, errors = study.communicate(timeout=20)  # waits for every process that shares the pipe
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(study.pid, signal.SIGKILL)
    messages = [line for line in errors.splitlines() if line and not line.startswith("Columns:")]
    assert termination == "killed" or messages == ["Aborted!"]


@pytest.mark.parametrize("content", [None, '{"version": 1e999}'])
def test_study_with_missing_or_corrupt_manifest_reuses_runs(tmp_path, content):
    arguments = make_random_campaign(rows=2000), [Lin(b0=20)]
    manifest = tmp_path / "study.json"
    Study.run(*arguments, seeds=2, out=tmp_path)
    manifest.unlink()
    if content:
        manifest.write_text(content)
    with pytest.raises(InputError, match="running the study again"):
        load_study(tmp_path)
    assert Study.run(*arguments, seeds=2, out=tmp_path).reused == 1


@pytest.mark.slow
def test_killed_study_resumes_from_stored_runs(rtb, log_file, user_file, tmp_path):
    directory = tmp_path / "s"
    args = ["compare", "--log", log_file, "--agent", f"{user_file}:Slow", "--seeds", "12", "--jobs", "1", "--json"]
    process = subprocess.Popen([sys.executable, "-c", CLI_SCRIPT, *args, "--out", directory], cwd=ROOT)
    while len(list(directory.glob("runs/[!.]*.json"))) < 3:
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert 3 <= len(load_study(directory).records) < 12
    resumed = rtb(*args, "--out", directory, "--resume")
    assert "already done" in resumed.err
    assert resumed.json == rtb(*args).json


@pytest.mark.slow
def test_study_with_failed_runs_reports_the_others(log_file, user_file, capsys):
    args = ["compare", "--log", str(log_file), "--agent", f"lin,{user_file}:Broken", "--budget", "1/32,1/2"]
    with pytest.raises(SystemExit) as exit_info:
        main([*args, "--seeds", "2", "--json"])
    out, err = capsys.readouterr()
    assert exit_info.value.code == 1
    assert len(json.loads(out)["runs"]) == 4
    assert len(json.loads(out)["summary"]) == 2
    assert "Failed: 2 run(s) of Broken" in err
