"""Orbax checkpoints, in `checkpoints/<step>/`, that open on any number of devices or hosts.

Orbax marks a finished checkpoint by a rename on a disk and by a file in a bucket, so a copy from
one to the other loses the mark. Here a checkpoint is whole if it reads and matches its checksum.
That rules out CheckpointManager, which in a bucket overlooks or deletes the unmarked ones.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Array, PyTree, UInt32

from hst_jax import hosts
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.io.writing import is_remote
from hst_jax.sharding import replicated
from hst_jax.training.state import TrainState

_RECORD = "_CHECKPOINT_METADATA"  # Orbax writes it first, and adds the time when it has finished


class Checkpoints:
    """Saves run in the background. Leaving the `with` block waits for the last one."""

    def __init__(self, run_folder: epath.Path, keep: int, mesh: Mesh) -> None:
        self._folder = run_folder / "checkpoints"
        self._keep = keep
        self._replicated = replicated(mesh)
        self._checksum = jax.jit(_checksum, out_shardings=self._replicated)
        self._handler = ocp.StandardCheckpointHandler()
        # The folder and its record come before any array. Made in the background, a folder that
        # fails would leave Orbax's writers waiting for it.
        self._writer = ocp.AsyncCheckpointer(
            self._handler,
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
            checkpoint_metadata_store=ocp.metadata.metadata_store(
                enable_write=True, blocking_write=True
            ),
        )
        self._background = ThreadPoolExecutor(max_workers=1)
        self._saving: Future[None] | None = None
        self._unreadable: set[int] = set()

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(_not_orbaxs)
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        self._background.shutdown(wait=False)
        try:
            if not isinstance(failure, KeyboardInterrupt):  # a second Ctrl-C does not wait
                self.wait()
        finally:
            logging.getLogger("absl").removeFilter(_not_orbaxs)

    def save(self, step: int, state: TrainState) -> None:
        """Returns once Orbax holds the state in host memory, and the next step may donate it."""
        self.wait()
        path, arrays = self._folder / str(step), _by_name(state)
        with self._explaining_failure(step):
            if hosts.is_leader() and step in self._unreadable:
                _remove(path)
                self._unreadable.remove(step)
            self._writer.save(path, {**arrays, "checksum": self._checksum(arrays)}, force=True)
        self._saving = self._background.submit(self._finish, step)

    def wait(self) -> None:
        """Returns when the last save is whole, or raises its failure."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def restore_latest(self, abstract: TrainState) -> TrainState | None:
        """The newest checkpoint that every host can read, or None if no save ever finished."""
        with hosts.together():
            self._remove_temporary()
        damaged = False
        # Only the leader lists: gcsfs would keep serving the others their stale listing.
        for step in reversed(hosts.gather(self._steps() if hosts.is_leader() else None)[0]):
            try:
                return self._restore(step, abstract)
            except _DamagedError as error:
                self._unreadable.add(step)
                if not hosts.gather(hosts.is_leader() and _cut_short(self._folder / str(step)))[0]:
                    damaged = True
                    say(f"Checkpoint {step} is damaged ({error}). Falling back to the one before.")
        if damaged:
            raise UserError(
                f"No checkpoint in {self._folder} can be read. Restore that folder from a copy, "
                "or train anew with another --workdir."
            )
        return None

    def _steps(self) -> list[int]:
        names = [path.name for path in self._folder.iterdir()] if self._folder.exists() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def _finish(self, step: int) -> None:
        """Older checkpoints go only when the new one is whole."""
        with self._explaining_failure(step):
            self._writer.wait_until_finished()
        if hosts.is_leader():
            reached = [saved for saved in self._steps() if saved <= step]
            kept = [saved for saved in reached if saved not in self._unreadable][-self._keep :]
            for old in set(reached) - set(kept):
                _remove(self._folder / str(old))
                self._unreadable.discard(old)

    @contextlib.contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # TensorStore and each bucket client have types of their own
            # Some writes may still be under way. The next start removes what they leave.
            with contextlib.suppress(OSError):
                self._remove_temporary()
            raise UserError(
                f"Could not save step {step} in {self._folder}: {_first_line(error)}\n"
                "Earlier checkpoints are whole. If the disk is full, free some of it and run the "
                "same command again."
            ) from error

    def _restore(self, step: int, abstract: TrainState) -> TrainState:
        target = _by_name(abstract)
        checksum = jax.ShapeDtypeStruct((), jnp.uint32, sharding=self._replicated)
        failure = None
        try:
            # The bare handler asks for no mark, and has no barrier at which a host that meets
            # damage would leave the others waiting.
            arrays = self._handler.restore(
                self._folder / str(step),
                args=ocp.args.StandardRestore({**target, "checksum": checksum}),
            )
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax raises many types, the bare Exception among them
            failure = _first_line(error)
        if failures := [text for text in hosts.gather(failure) if text is not None]:
            raise _DamagedError(failures[0])
        stored = arrays.pop("checksum")
        if np.asarray(stored) != np.asarray(self._checksum(arrays)):
            raise _DamagedError("its checksum differs")
        structure = jax.tree.structure(abstract._replace(length=None))
        return jax.tree.unflatten(structure, [arrays[name] for name in target])

    def _remove_temporary(self) -> None:
        """On a disk, Orbax writes under another name until it has finished."""
        if hosts.is_leader() and self._folder.exists():
            for path in list(self._folder.iterdir()):
                if ocp.path.atomicity.TMP_DIR_SUFFIX in path.name:
                    path.rmtree()


class _DamagedError(Exception):
    pass


def _not_orbaxs(record: logging.LogRecord) -> bool:
    """Orbax logs a failed save with tracebacks, and then raises it for us to explain."""
    return "orbax" not in record.pathname


def _cut_short(path: epath.Path) -> bool:
    """Whether this save provably never finished. In a bucket it has its final name all along."""
    try:
        return json.loads((path / _RECORD).read_bytes())["commit_timestamp_nsecs"] is None
    except FileNotFoundError:  # a bucket with real folders gets the folder before the record
        return is_remote(path) and not any(path.iterdir())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _remove(path: epath.Path) -> None:
    """The record goes last, so that a kill cannot make a save that was cut short look damaged."""
    for part in list(path.iterdir()):
        if part.is_dir():
            part.rmtree()
        elif part.name != _RECORD:
            part.unlink()
    path.rmtree(missing_ok=True)


def _by_name(state: TrainState) -> dict[str, Any]:
    """Flat names, so that a checkpoint does not depend on the classes that hold the state."""
    leaves = jax.tree.leaves_with_path(state._replace(length=None))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _checksum(arrays: PyTree) -> UInt32[Array, ""]:
    """The sum of all numbers' bits: the same in any order, and so under any sharding."""
    words = [leaf.view(f"u{leaf.dtype.itemsize}") for leaf in jax.tree.leaves(arrays)]
    return jnp.stack([array.sum(dtype=jnp.uint32) for array in words]).sum()


def _first_line(error: BaseException) -> str:
    cause = error.__cause__ or error
    return (str(cause).splitlines() or [type(cause).__name__])[0][:200]
