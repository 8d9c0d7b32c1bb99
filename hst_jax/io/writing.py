"""Writing a file so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import uuid
from pathlib import Path

from etils import epath


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def replace_file(path: epath.PathLike, content: bytes, *, shared: bool = False) -> None:
    """Write the file, and any folders above it. An OSError names this path.

    `shared` is for a file that several processes may write at once.
    """
    try:
        if is_remote(path):
            epath.Path(path).write_bytes(content)  # an object appears whole or not at all
        else:
            _write_and_rename(Path(path), content, shared)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def _write_and_rename(path: Path, content: bytes, shared: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Under a fixed name, the next write clears what a killed one has left.
    partial = path.with_name(f".{uuid.uuid4().hex if shared else path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
