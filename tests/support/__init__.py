"""What the tests share: simulated and real engines, and a gateway to run them in."""

import os
from pathlib import Path

import platformdirs

# Engines, weights and tools that are slow to make. Kept between runs, apart from a user's cache.
DEV_CACHE = Path(
    os.environ.get("GEARSHIFT_DEV_CACHE") or platformdirs.user_cache_dir("gearshift-dev")
)
