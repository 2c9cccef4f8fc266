"""Where Gearshift keeps its files."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """Engines and converted weights: large, and safe to delete."""
    return _folder("GEARSHIFT_CACHE_DIR", platformdirs.user_cache_dir("gearshift"))


def state_dir() -> Path:
    """Engine logs, and what has been measured."""
    return _folder("GEARSHIFT_STATE_DIR", platformdirs.user_state_dir("gearshift"))


def _folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or usual).expanduser().absolute()
