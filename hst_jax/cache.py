"""The user's cache: downloads, prepared data and compiled programs."""

import os
import tempfile
from pathlib import Path

import platformdirs

from hst_jax.console import say
from hst_jax.errors import UserError


def cache_folder() -> Path:
    if chosen := os.environ.get("HST_JAX_CACHE"):
        return Path(chosen)
    ensure_user_cache()
    return Path(platformdirs.user_cache_dir("hst-jax"))


def ensure_user_cache() -> None:
    """Give a user without a home, as in a container, a cache that the libraries follow too."""
    home = Path(os.path.expanduser("~"))
    has_home = home.is_absolute() and (os.path.isdir(home / ".cache") or os.access(home, os.W_OK))
    if has_home or os.environ.get("XDG_CACHE_HOME"):
        return
    folder = Path(tempfile.gettempdir(), f"hst-jax-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    # The cache holds compiled programs, so whoever can write to it can run code as this user.
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise UserError(
            f"This user has no home folder to keep a cache in, and others can write to {folder}. "
            "Set XDG_CACHE_HOME to a folder of your own."
        )
    say(f"This user has no home folder, so the cache is {folder}. XDG_CACHE_HOME moves it.")
    os.environ["XDG_CACHE_HOME"] = str(folder)
