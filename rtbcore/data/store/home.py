"""The store's location, its campaign names, and its writer lock."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from rtbcore.utils.errors import InputError
from rtbcore.utils.files import create_temporary_directory, wrap_write_errors

# Up to 60 characters, which at four bytes each still form a legal file name. The pattern excludes path traversal.
CAMPAIGN_NAME = re.compile(r"\w([\w.-]{0,58}\w)?")
STAGING = ".staging"  # no campaign's name starts with a dot


def store_home() -> Path:
    """Return the store's directory: `RTB_HOME`, or else the platform's user data directory."""
    if home := os.environ.get("RTB_HOME"):
        return Path(home).expanduser()
    from platformdirs import user_data_path

    return user_data_path("rtb", appauthor=False)


def get_campaigns_directory() -> Path:
    """Return the directory that has one subdirectory per campaign."""
    return store_home() / "campaigns"


def get_campaign_directory(name: str) -> Path:
    """Return the directory of the campaign `name`, which need not exist. Raise `InputError` for an invalid `name`."""
    if not CAMPAIGN_NAME.fullmatch(name):
        raise InputError(
            f"{name[:70]!r} cannot name a campaign: use up to 60 letters, digits and '_', "
            "with '-' or '.' only between them"
        )
    return get_campaigns_directory() / name


def wrap_store_errors() -> AbstractContextManager[None]:
    """Return a context manager that converts a write failure to an `InputError` that names the store."""
    return wrap_write_errors(f"to the store {store_home()}")


@contextmanager
def create_workspace() -> Iterator[Path]:
    """Yield a temporary directory in the store, so that a read-only store is detected before slow work."""
    with wrap_store_errors():
        get_campaigns_directory().mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(store_home()) as directory:
            yield directory


@contextmanager
def lock_staging_area() -> Iterator[Path]:
    """Acquire the writer lock, and yield an unused path in which to stage a change.

    The path is on the store's file system, so a rename can publish it. Whatever remains is deleted on exit.
    """
    from filelock import FileLock

    staging = get_campaigns_directory() / STAGING
    with wrap_store_errors():
        get_campaigns_directory().mkdir(parents=True, exist_ok=True)
        with FileLock(store_home() / "campaigns.lock"):
            _delete_path(staging)  # left by a killed process
            try:
                yield staging
            finally:
                _delete_path(staging)


def _delete_path(path: Path) -> None:
    if path.is_symlink() or path.is_file():  # a campaign linked from another disk keeps its files
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
