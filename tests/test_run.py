"""`./run`, in a temporary directory with a fake pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="./run needs bash")]

ROOT = Path(__file__).parents[1]
# Records its last argument, the install target, and then evaluates $PIP_SCRIPT.
FAKE_PIP = '#!/usr/bin/env bash\necho "${@: -1}" >> installs\necho Collecting\neval "$PIP_SCRIPT"\n'
PACKAGES = ".venv/lib/python3/site-packages"


@pytest.fixture
def start_run(tmp_path):
    """Return a function that starts `./run tool`. Every tool only prints "done", and nothing is installed."""
    for file in ("run", "setup.cfg", "constraints.txt"):
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / PACKAGES).mkdir(parents=True)
    (tmp_path / ".venv/bin").mkdir()
    for name in ("python", "pip", "rtb", "pytest", "mkdocs"):
        program = tmp_path / ".venv/bin" / name
        program.write_text(FAKE_PIP if name == "python" else "#!/bin/sh\necho done\n")
        program.chmod(0o755)

    def start_run(tool, pip_script=""):
        env = os.environ | {"PYTHON": sys.executable, "PIP_SCRIPT": pip_script}
        pipe = subprocess.PIPE
        return subprocess.Popen(["./run", tool], cwd=tmp_path, env=env, stdout=pipe, stderr=pipe, text=True)

    return start_run


def read_installed_extras(directory):
    return [line.partition("[")[2].rstrip("]") for line in (directory / "installs").read_text().splitlines()]


def test_run_with_repeated_tools_installs_each_extra_once(start_run, tmp_path):
    out, err = start_run("rtb").communicate()
    assert out == "done\n"
    assert "Collecting" in err
    for tool in ("rtb", "pytest", "mkdocs", "pytest", "rtb"):
        assert start_run(tool).communicate()[0] == "done\n"
    assert read_installed_extras(tmp_path) == ["", "dev", "docs"]


def test_run_started_concurrently_installs_once(start_run, tmp_path):
    processes = [start_run("rtb", pip_script="sleep 0.3") for _ in range(2)]
    assert [run.communicate()[0] for run in processes] == ["done\n", "done\n"]
    assert read_installed_extras(tmp_path) == [""]


def test_run_after_install_that_wrote_nothing_does_not_reinstall(start_run, tmp_path):
    start_run("rtb").communicate()
    assert start_run("pytest", pip_script="exit 1").communicate()[0] == ""
    assert start_run("rtb").communicate()[0] == "done\n"
    assert read_installed_extras(tmp_path) == ["", "dev"]


def test_run_after_partial_install_reinstalls(start_run, tmp_path):
    start_run("rtb").communicate()
    start_run("pytest", pip_script=f"sleep 0.1; mkdir {PACKAGES}/half.dist-info; kill -9 $$").communicate()
    assert start_run("rtb").communicate()[0] == "done\n"
    assert read_installed_extras(tmp_path) == ["", "dev", ""]
    assert not (tmp_path / PACKAGES / "half.dist-info").exists()
