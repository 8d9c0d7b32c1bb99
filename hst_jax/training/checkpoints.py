"""Orbax checkpoints, in `checkpoints/<step>/`, that open on any number of devices or hosts."""

from typing import Any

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
from hst_jax.files import is_remote
from hst_jax.sharding import replicated
from hst_jax.training.state import TrainState


class Checkpoints:
    def __init__(self, run_folder: epath.Path, keep: int, mesh: Mesh) -> None:
        self._folder = run_folder / "checkpoints"
        self._keep = keep
        self._replicated = replicated(mesh)
        self._checksum = jax.jit(_checksum, out_shardings=self._replicated)

    def steps(self) -> list[int]:
        names = [path.name for path in self._folder.iterdir()] if self._folder.exists() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, step: int, state: TrainState) -> None:
        """Older checkpoints go only when the new one is whole."""
        arrays = _by_name(state)
        try:
            ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(
                self._folder / str(step), {**arrays, "checksum": self._checksum(arrays)}, force=True
            )
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self._remove_unfinished()
            raise UserError(
                f"Could not save step {step} in {self._folder}: {_first_line(error)}\n"
                "Earlier checkpoints are whole. If the disk is full, free some of it and run the "
                "same command again."
            ) from error
        if hosts.is_leader():
            for old in [saved for saved in self.steps() if saved <= step][: -self._keep]:
                (self._folder / str(old)).rmtree()

    def restore_latest(self, abstract: TrainState) -> TrainState | None:
        """The newest checkpoint that every host can read, or None if none was ever saved."""
        with hosts.together():
            self._remove_unfinished()
        # Only the leader lists: gcsfs would keep serving the others their stale listing.
        steps = hosts.gather(self.steps() if hosts.is_leader() else None)[0]
        for step in reversed(steps):
            try:
                return self._restore(step, abstract)
            except _DamagedError as error:
                say(f"Checkpoint {step} is damaged ({error}). Falling back to the one before.")
        if steps:
            raise UserError(
                f"No checkpoint in {self._folder} can be read. Restore that folder from a copy, "
                "or train anew with another --workdir."
            )
        return None

    def _restore(self, step: int, abstract: TrainState) -> TrainState:
        target = _by_name(abstract)
        checksum = jax.ShapeDtypeStruct((), jnp.uint32, sharding=self._replicated)
        # Without Orbax's barriers, so that a host which meets damage leaves no other waiting.
        alone = ocp.options.MultiprocessingOptions(
            primary_host=None, active_processes={jax.process_index()}
        )
        reader = ocp.Checkpointer(ocp.StandardCheckpointHandler(), multiprocessing_options=alone)
        failure = None
        try:
            arrays = reader.restore(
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
        return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in target])

    def _remove_unfinished(self) -> None:
        if hosts.is_leader() and self._folder.exists():
            for path in list(self._folder.iterdir()):
                # On a disk Orbax renames a finished folder. In a bucket it adds a file to it.
                in_bucket = is_remote(path) and path.name.isdecimal()
                if ".orbax-checkpoint-tmp" in path.name or (
                    in_bucket and not (path / "commit_success.txt").exists()
                ):
                    path.rmtree()


class _DamagedError(Exception):
    pass


def _by_name(state: TrainState) -> dict[str, Any]:
    """Flat names, so that a checkpoint does not depend on the classes that hold the state."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _checksum(arrays: PyTree) -> UInt32[Array, ""]:
    """The sum of all 32-bit words: the same in any order, and so under any sharding."""
    words = [jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(arrays)]
    return jnp.stack([array.sum() for array in words]).sum()


def _first_line(error: BaseException) -> str:
    cause = error.__cause__ or error
    return (str(cause).splitlines() or [type(cause).__name__])[0][:200]
