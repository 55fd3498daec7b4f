import importlib
import sys

import pytest

from rtbcore.agents.loading import load_class, restore_sibling_imports

STRATEGY = """
{imports}

class Mine:
    owner = settings.OWNER
    def reset(self): ...
    def bidding(self, *_): ...
"""


@pytest.fixture(autouse=True)
def unload_starter_kits(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in list(sys.modules):
        if name.startswith("starter_kit"):
            del sys.modules[name]


def write_kit(directory, imports, has_inits):
    """Write a package like AuctionNet's starter kit to `directory`, and return its strategy directory."""
    strategy_directory = directory / "starter_kit" / "strategy"
    strategy_directory.mkdir(parents=True)
    (strategy_directory.parent / "settings.py").write_text(f"OWNER = {directory.name!r}")
    (strategy_directory / "sibling.py").write_text("from .. import settings")
    (strategy_directory / "mine.py").write_text(STRATEGY.format(imports=imports))
    if has_inits:
        (strategy_directory.parent / "__init__.py").touch()
        (strategy_directory / "__init__.py").write_text("from .mine import Mine as PlayerBiddingStrategy")
    return strategy_directory


@pytest.mark.parametrize("has_inits", [False, True])
@pytest.mark.parametrize(
    "imports",
    [
        "import starter_kit.settings as settings",
        "from starter_kit import settings",
        "from .. import settings",
        "from .sibling import settings",
    ],
)
def test_load_class_copies_of_package_import_own_modules(tmp_path, imports, has_inits):
    for owner in ("ann", "bob v1.2"):
        strategy_directory = write_kit(tmp_path / owner, imports, has_inits)
        assert load_class(f"{strategy_directory / 'mine.py'}:Mine").owner == owner


@pytest.mark.parametrize("has_inits", [False, True])
def test_restore_sibling_imports_after_other_load_restores_modules(tmp_path, has_inits):
    loaded = []
    for owner in ("ann", "bob"):
        strategy_directory = write_kit(tmp_path / owner, "from starter_kit import settings", has_inits)
        strategy = load_class(f"{strategy_directory / 'mine.py'}:Mine")
        loaded.append((strategy, sys.modules["starter_kit.settings"]))
    for strategy, settings in loaded:
        restore_sibling_imports(strategy)
        assert importlib.import_module("starter_kit.settings") is settings
        assert importlib.import_module("starter_kit.strategy.sibling").settings is settings


def test_load_class_alias_in_package_returns_strategy(tmp_path):
    strategy_directory = write_kit(tmp_path / "ann", "from starter_kit import settings", has_inits=True)
    assert load_class(f"{strategy_directory / '__init__.py'}:PlayerBiddingStrategy").owner == "ann"


def test_load_class_sibling_module_does_not_shadow_installed_package(tmp_path):
    for owner in ("ann", "bob"):
        strategy_directory = write_kit(tmp_path / owner, "import pytest\nfrom .. import settings", has_inits=False)
        (strategy_directory / "pytest.py").write_text("raise RuntimeError")
        assert load_class(f"{strategy_directory / 'mine.py'}:Mine").owner == owner
    assert sys.modules["pytest"] is pytest
