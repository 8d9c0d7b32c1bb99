"""Cache entries that are either whole or absent, however a process ends."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from hst_jax.cache import cache_folder
from hst_jax.config.data import DataSettings
from hst_jax.io.writing import is_remote, replace_file

# Raise this when a change would decode, audit or prepare the same files differently.
READER_VERSION = 2


def local_cache(settings: DataSettings) -> Path:
    is_local = settings.cache_dir and not is_remote(settings.cache_dir)
    return (Path(settings.cache_dir).expanduser() if is_local else cache_folder()).absolute()


def digest_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def key_of(*parts: Any) -> str:
    """A name in the cache. What a run stores must use `digest_of`, which outlives the readers."""
    return digest_of(READER_VERSION, *parts)


def stamp(path: Path) -> list[Any]:
    """Changes when the file does. The change time catches edits that put the old date back."""
    try:
        status = path.stat()
    except OSError:
        return [str(path)]
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def built_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Have `build` fill a folder, unless that has been done. Other processes wait for it."""
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return folder
        for abandoned in folder.parent.glob(f".{folder.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex}")
        partial.mkdir()
        try:
            build(partial)
            partial.rename(folder)
        except OSError as error:
            if error.errno and not error.filename:  # as of a write to a full disk
                error.filename = str(folder)
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def recall(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def remember(path: Path, entries: dict[str, Any]) -> None:
    replace_file(path, json.dumps(entries).encode(), shared=True)
