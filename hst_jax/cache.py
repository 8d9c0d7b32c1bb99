"""The user's cache: downloads, prepared data and compiled programs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("HST_JAX_CACHE") or platformdirs.user_cache_dir("hst-jax"))
