"""Chooses the folders in which Matchyard keeps its data when no flag names one."""

import os
import sys
from pathlib import Path

_MACOS_DATA, _UNIX_DATA = "Library/Application Support", ".local/share"


def user_data_dir() -> Path:
    """Returns the `matchyard` folder within this user's data folder."""
    if configured := os.environ.get("XDG_DATA_HOME"):
        return Path(configured, "matchyard")
    return Path.home() / (_MACOS_DATA if sys.platform == "darwin" else _UNIX_DATA) / "matchyard"


def default_work_dir(usual: Path) -> Path:
    """Returns `usual`, unless that would be a new folder within macOS's data folder.

    That folder has a space in its name, which breaks many build scripts.
    """
    if sys.platform == "darwin" and usual.is_relative_to(Path.home() / _MACOS_DATA) and not usual.exists():
        return Path.home() / _UNIX_DATA / usual.relative_to(Path.home() / _MACOS_DATA)
    return usual
