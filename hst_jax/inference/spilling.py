"""A huge working image waits in a temporary file, and leaves the memory to its mask."""

import mmap
import tempfile

import numpy as np

from hst_jax.data.working import Levels

_HELD_BYTES = 2**28


def spilled(levels: Levels) -> Levels:
    if levels.nbytes <= _HELD_BYTES:
        return levels
    with tempfile.TemporaryFile() as file:
        levels.tofile(file)
        return np.memmap(file, levels.dtype, "r", shape=levels.shape)


def let_go(levels: Levels) -> None:
    """Of a spilled image, what has been read would otherwise stay in this process's memory."""
    if isinstance(levels.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        levels.base.madvise(mmap.MADV_DONTNEED)
