"""No output overwrites an input or another output, or widens a file's permissions."""

import os
import shutil
from pathlib import Path

import pytest

from tests import EXAMPLES, STORED

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, file modes and HOME")
REPLAY = "replay --agent const --json"
TRAIN = "train --log x.csv --agent dqn --set updates=2"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, log_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    text = "click,price,pctr\n" + log_file.read_text().replace(" ", ",")
    for name in ("x.csv", "pair/train.csv", "pair/test.csv", "days/may/1.csv", "study/runs.csv", "ads.html"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("link.csv").symlink_to("pair/test.csv")
    Path("hard.csv").hardlink_to("x.csv")
    Path("days/may/2.csv").symlink_to(tmp_path / "x.csv")
    shutil.copy(EXAMPLES / "my_pacer.py", "mine.py")
    Path("mine.html").symlink_to("mine.py")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{REPLAY} --log pair --trace pair/test.csv", "an input"),
        (f"{REPLAY} --log pair --trace link.csv", "an input"),
        (f"{REPLAY} --log=~/x.csv --trace x.csv", "an input"),
        (f"{REPLAY} --log x.csv --trace=~/pair/../x.csv", "an input"),
        (f"{REPLAY} --log x.csv --trace hard.csv", "an input"),
        (f"{REPLAY} --log days --trace x.csv", "an input"),
        ("sweep --log days/*/*.csv --out days/may/1.csv", "an input"),
        ("compare --agent lin --log study/runs.csv --out study", "an input"),
        ("ads --log ads.html --report ads.html", "an input"),
        ("replay --log x.csv --agent mine.py:MyPacer --report mine.html", "an input"),
        ("compare --agent lin --log x.csv --out home/campaigns/new", "data store"),
        ("compare --agent lin --log x.csv --out new.csv --csv new.csv", "another output"),
        (f"{TRAIN} --out same.csv --curve same.csv", "another output"),
        (f"{TRAIN} --out same.csv --curve pair/../same.csv", "another output"),
        (f"{TRAIN} --out mine.py", "not a policy"),
        (f"{TRAIN} --out pair/test.csv", "not a policy"),
    ],
)
def test_output_that_would_overwrite_data_fails_without_writing(rtb, command, cause):
    before = read_all_files()
    assert cause in rtb(*command.split(), fails=True).err
    assert read_all_files() == before


@pytest.mark.slow
def test_output_from_earlier_run_is_overwritten(rtb):
    shutil.copy(STORED / "policy-v1.safetensors", "policy")
    rtb(*TRAIN.split(), "--out", "policy")
    assert Path("policy").read_bytes() != (STORED / "policy-v1.safetensors").read_bytes()
    rtb("compare", "--agent", "lin", "--log", "pair", "--out=~/kept")
    Path("pair/report.html").write_text("old")
    command = "compare --agent lin --log pair --out kept --csv kept/runs.csv --report pair/report.html"
    rtb(*command.split())
    assert Path("pair/report.html").read_text() == Path("kept/report.html").read_text()


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_overwritten_file_keeps_mode(rtb, mode):
    trace = Path("trace.csv")
    trace.touch()
    trace.chmod(mode)
    rtb(*REPLAY.split(), "--log", "x.csv", "--trace", trace)
    assert trace.stat().st_size > 0
    assert trace.stat().st_mode & 0o777 == mode


def test_overwritten_campaign_keeps_modes(rtb, home):
    rtb("data", "import", "x.csv")
    for path in (home / "campaigns" / "x").rglob("*"):
        path.chmod(path.stat().st_mode & 0o700)
    rtb("data", "import", "x.csv", "--force")
    assert {path.stat().st_mode & 0o077 for path in (home / "campaigns" / "x").rglob("*")} == {0}
