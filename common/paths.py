"""Where Matchyard keeps things unless told otherwise."""

import os
import sys
from pathlib import Path


def user_data_dir() -> Path:
    """The `matchyard` folder within this user's data folder."""
    if configured := os.environ.get("XDG_DATA_HOME"):
        return Path(configured, "matchyard")
    base = "Library/Application Support" if sys.platform == "darwin" else ".local/share"
    return Path.home() / base / "matchyard"
