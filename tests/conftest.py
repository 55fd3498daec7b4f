import functools
import json
from types import SimpleNamespace

import hypothesis
import pytest

# Seeded and quick. There is no deadline, since a first example may wait for Numba to compile.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_synthetic_campaigns():
    """Generate each synthetic campaign once. They are deterministic and immutable."""
    from rtbcore.data import load

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "simulate", functools.cache(load.simulate))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty data store for each test."""
    monkeypatch.setenv("RTB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def rtb(capsys):
    """rtb(*args) runs the command in this process. With --json, `.json` is what it printed."""
    from cli.main import main

    def run(*args, fails=False):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, err
        assert not (fails and out)
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in args and not fails else None)

    return run


@pytest.fixture
def log_file(tmp_path):
    from tests.reference import make_random_campaign

    log, path = make_random_campaign(rows=6000).train, tmp_path / "auctions.txt"
    path.write_text("".join(f"{c} {p} {t}\n" for c, p, t in zip(log.click, log.price, log.pctr, strict=True)))
    return path
