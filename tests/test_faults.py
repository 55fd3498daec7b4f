"""The Numba cache on a full disk and with corrupt files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

resource = pytest.importorskip("resource")


def start_python(code, *args, **options):
    command = [sys.executable, "-c", code, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], text=True, **pipes, **options)


@pytest.mark.slow
def test_jit_with_full_or_corrupt_cache_recompiles(tmp_path):
    code = "from rtbcore.auction.formulas import compute_required_valuation as f, Formula; f(0.5, Formula())"
    code += "; print(len(f.stats.cache_hits))"
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); "

    def run(code):
        return start_python(code, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}).communicate()

    assert run(limit_file_size + code) == ("0\n", "")
    assert (indexes := list(tmp_path.rglob("*.nbi")))
    for index in indexes:
        index.write_bytes(b"")
    assert [run(code), run(code)] == [("0\n", ""), ("1\n", "")]
