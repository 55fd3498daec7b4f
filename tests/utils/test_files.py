import os
import subprocess
import sys

import pytest

from rtbcore.utils.files import LOCK_FILE, SCRATCH_PREFIX, write_atomically

WRITER = """
import os, sys
from rtbcore.utils.files import write_atomically as write

with write(sys.argv[1]) as temporary:
    temporary.write_text("x")
    if sys.argv[2] == "killed":
        os.kill(os.getpid(), 9)
"""


def write_in_subprocess(path, outcome):
    subprocess.run([sys.executable, "-c", WRITER, path, outcome])


@pytest.mark.slow
def test_atomic_write_removes_orphaned_directory_and_keeps_locked_one(tmp_path):
    with write_atomically(tmp_path / "live") as temporary:
        temporary.write_text("mine")
        write_in_subprocess(tmp_path / "out", "killed")
        assert len(list(tmp_path.glob(".*"))) == 2
        write_in_subprocess(tmp_path / "out", "survives")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"live": "mine", "out": "x"}


def test_atomic_write_removes_unclaimed_directory_after_timeout(tmp_path):
    for name in ("old", "just-made"):
        (tmp_path / f"{SCRATCH_PREFIX}{name}").mkdir()
        (tmp_path / f"{SCRATCH_PREFIX}{name}" / LOCK_FILE).touch()
    os.utime(tmp_path / f"{SCRATCH_PREFIX}old", (0, 0))
    with write_atomically(tmp_path / "a.txt") as temporary:
        temporary.write_text("a")
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{SCRATCH_PREFIX}just-made", "a.txt"]
