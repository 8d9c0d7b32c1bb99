"""Keeping a second run out of a folder that a live run uses."""

import contextlib
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from hst_jax.errors import UserError
from hst_jax.io.writing import is_remote
from hst_jax.parallel import repeating

LOCK_NAME = ".lock"


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[None]:
    """A killed run leaves nothing that must be removed by hand."""
    folder.mkdir(parents=True, exist_ok=True)
    with heartbeat(folder) if is_remote(folder) else _file_lock(folder):
        yield


@contextlib.contextmanager
def _file_lock(folder: epath.Path) -> Iterator[None]:
    try:
        held = filelock.FileLock(folder / LOCK_NAME).acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(folder) from None
    with held:
        yield


@contextlib.contextmanager
def heartbeat(folder: epath.Path, period: float = 5.0) -> Iterator[None]:
    """Buckets have no locks. A live run keeps rewriting a file; a dead run's stays as it is."""
    path = folder / LOCK_NAME

    def beat() -> bytes:
        token = uuid.uuid4().bytes
        path.write_bytes(token)
        return token

    def stays(token: bytes, seconds: float) -> None:
        time.sleep(seconds)
        if path.exists() and path.read_bytes() != token:
            raise _in_use(folder)

    if path.exists():
        stays(path.read_bytes(), 3 * period)
    stays(beat(), period / 2)  # of two runs that start together, the later writer goes on

    def try_to_beat() -> None:
        with contextlib.suppress(OSError):  # one missed beat must not end them all
            beat()

    try:
        with repeating(try_to_beat, period):
            yield
    finally:
        path.unlink(missing_ok=True)


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"{folder} is in use by a live run. Stop that run, or give another --workdir.")
