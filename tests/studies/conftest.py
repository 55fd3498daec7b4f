import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from rtbcore.agents.loading import load_agent
from tests import reference


@pytest.fixture(scope="module")
def campaigns():
    return [replace(reference.make_random_campaign(seed, 5000), name=f"c{seed}") for seed in (0, 1)]


@pytest.fixture
def user_file(tmp_path):
    """A copy of user_agents.py, which a test may change or delete."""
    return shutil.copy(Path(__file__).with_name("user_agents.py"), tmp_path / "own.py")


@pytest.fixture
def user_agent(user_file):
    """Return a function that loads the class of a given name from `user_file`."""
    return lambda name: load_agent(f"{user_file}:{name}")
