import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rtbcore
from rtbcore.utils.jit import jit, jit_inner

# A compiled caller, its callee two directories away, and a constant from a file with no compiled code.
FILES = {
    "upper/caller.py": "from rtbcore.utils.jit import jit\nfrom rtbcore.lower.deep.callee import callee\n"
    "@jit()\ndef caller():\n    return callee()\n",
    "lower/deep/callee.py": "from rtbcore.utils.jit import jit\nfrom rtbcore.lower import constant\n"
    "@jit()\ndef callee():\n    return constant.FACTOR * 10\n",
    "lower/constant.py": "FACTOR = 1\n",
    "unrelated.py": "",
}
CALL = "from rtbcore.upper.caller import caller; print(caller(), sum(caller.stats.cache_hits.values()))"


@pytest.mark.slow
def test_jit_cache_is_invalidated_only_by_imported_files(tmp_path):
    package = tmp_path / "rtbcore"

    def write(name, source):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(source)

    def get_result_and_cache_hits():
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output([sys.executable, "-c", CALL], cwd=tmp_path, env=env, text=True).split()

    for name, source in (FILES | {"__init__.py": "", "utils/__init__.py": ""}).items():
        write(name, source)
    shutil.copy(Path(rtbcore.__file__).parent / "utils/jit.py", package / "utils")

    assert get_result_and_cache_hits() == ["10", "0"]
    write("unrelated.py", "EDITED = True\n")
    assert get_result_and_cache_hits() == ["10", "1"]
    write("lower/deep/callee.py", FILES["lower/deep/callee.py"].replace("10", "20"))
    assert get_result_and_cache_hits() == ["20", "0"]
    write("lower/constant.py", "FACTOR = 3\n")
    assert get_result_and_cache_hits() == ["60", "0"]


@jit_inner()
def add(a, b):
    return a + b


@pytest.mark.slow
def test_jit_inner_with_literals_compiles_once_and_runs_in_python():
    @jit(cache=False)
    def caller(a):
        return add(a, 1) * add(a, 2) * add(a, b=3)

    assert caller(1) == 24
    assert len(add.compiled.signatures) == 1
    assert add("a", "b") == "ab"


@pytest.mark.slow
def test_jit_cache_with_mismatched_signature_is_ignored(tmp_path, monkeypatch):
    def create_function():
        def double(number):
            return 2 * number

        return jit()(double)

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert [create_function()(1), create_function()(0.25)] == [2, 0.5]
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    shutil.copy(for_integers, for_floats)  # as when two processes save at once

    double = create_function()
    assert double(0.25) == 0.5
    assert not double.stats.cache_hits
