import subprocess

import pytest

from cli.compiling import REPLAY_STAGES, TRAINING_STAGES, precompile_in_background
from rtbcore.utils.jit import jit


@pytest.fixture
def processes(monkeypatch, tmp_path):
    """The subprocesses started, with two cores and an empty Numba cache."""
    started = []

    class RecordedPopen(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            started.append(self)

    monkeypatch.setattr("subprocess.Popen", RecordedPopen)
    monkeypatch.setattr("rtbcore.utils.cores.count_cpu_cores", lambda: 2)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    return started


def run_compiled_code():
    def return_one():
        return 1

    jit()(return_one)()


@pytest.mark.slow
def test_precompiler_starts_only_on_cache_miss_and_ends_with_block(processes):
    with pytest.raises(KeyboardInterrupt), precompile_in_background(REPLAY_STAGES, "uint16", False):  # noqa: PT012
        run_compiled_code()
        raise KeyboardInterrupt
    (process,) = processes
    assert process.returncode is not None

    with precompile_in_background(REPLAY_STAGES, "uint16", False):
        run_compiled_code()
    assert processes == [process]


@pytest.mark.slow
def test_precompiler_without_second_core_does_not_start(processes, monkeypatch):
    monkeypatch.setattr("rtbcore.utils.cores.count_cpu_cores", lambda: 1)
    with precompile_in_background(REPLAY_STAGES, "uint16", False):
        run_compiled_code()
    assert processes == []


@pytest.mark.slow
def test_precompiler_with_shadowing_user_modules_succeeds(processes, monkeypatch, tmp_path):
    for name in ("cli.py", "bidders.py"):
        (tmp_path / name).write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    with precompile_in_background(TRAINING_STAGES, "uint16", False):
        run_compiled_code()
        assert processes[0].wait() == 0
