"""An opened volume: what its header tells, and how to read its voxels and to write its like."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from hst_jax.errors import UserError
from hst_jax.io.volumes.grid import Grid

Values = Shaped[np.ndarray, "slices height width channels"]
Voxels = Shaped[np.ndarray, "slices height width"]

MAX_VOXELS = 600_000_000  # of all channels together
_CHUNK = 2**24


@dataclasses.dataclass(frozen=True)
class Volume:
    path: Path
    grid: Grid
    channels: int
    read_stored: Callable[[], Values]
    suffix: str  # of what `encode` gives
    encode: Callable[[Voxels], bytes]  # a file on this grid, from voxels in the stored order
    modality: str = ""
    patient: str | None = None  # hashed
    is_picture: bool = False  # one plane, in a form that the pictures' decoders do not take

    def __post_init__(self) -> None:
        check_size(self.path, self.size)

    @property
    def size(self) -> int:
        return math.prod(self.grid.stored_shape) * self.channels

    def read(self) -> Values:
        """In physical units and the standard orientation."""
        with reading(self.path):
            values = self.read_stored()
        if values.dtype.kind not in "buif":
            raise UserError(f"{self.path} holds no real numbers. Save their magnitude.")
        if not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder("="))
        return self.grid.to_standard(values)

    def as_picture(self, channels: int) -> "Volume":
        """A bare stack with that many planes, first or last, as one picture's channels."""
        shape = list(self.grid.stored_shape)
        is_bare = not (self.grid.is_placed or self.modality or self.is_picture)
        if not is_bare or self.channels > 1 or channels not in (shape[0], shape[2]):
            return self
        axis = 0 if shape[0] == channels else 2
        del shape[axis]
        return dataclasses.replace(
            self,
            grid=Grid.bare((1, *shape)),
            channels=channels,
            read_stored=lambda: np.moveaxis(self.read_stored()[..., 0], axis, -1)[None],
            is_picture=True,
        )


def require_same_grid(volume: Volume, image: Volume) -> None:
    """For a mask, or a further channel."""
    if misfit := volume.grid.misfit(image.grid):
        remedy = (
            "Export it with that scan as its reference, and in the same format if that has no "
            "positions."
        )
        if volume.grid.stored_shape == image.grid.stored_shape:
            remedy += (
                " But if it has only lost its header, do not resample it: save its voxels with the "
                "scan's header, as SimpleITK's CopyInformation does."
            )
        raise UserError(f"{volume.path} is not on the grid of {image.path}: {misfit}. {remedy}")


def viewing_axis(shape: Sequence[int]) -> int:
    """The axial one, unless the volume is a slab across another."""
    return int(np.argmin(shape)) if 2 * min(shape) <= np.median(shape) else 0


def check_size(name: object, size: int) -> None:
    if not size:
        raise UserError(f"{name} holds no voxels. Export it again, or remove it.")
    if size > MAX_VOXELS:
        raise UserError(
            f"{name} has {size / 1e6:,.0f} million voxels, and the limit is "
            f"{MAX_VOXELS // 10**6} million. Crop it, or cut it into parts."
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each format's library has exceptions of its own.
        cause = getattr(error, "strerror", "") or " ".join(str(error).split())
        raise UserError(f"{path} cannot be read ({cause}). Copy or export it again.") from None


def filled(
    read: Callable[[int], bytes], shape: Sequence[int], dtype: Any
) -> Shaped[np.ndarray, "..."]:
    """An array from a stream, piece by piece, so that its bytes are held only once."""
    values = np.empty(shape, dtype)
    space, done = values.reshape(-1).view(np.uint8), 0
    while done < len(space):
        if not (piece := read(min(_CHUNK, len(space) - done))):
            raise EOFError("the file is truncated")
        space[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
        done += len(piece)
    read(1)  # A compressed stream compares its checksum at its end.
    return values


def rescaled(stored: Values, slopes: Any, intercepts: Any) -> Values:
    """By one slope and intercept, or one for each slice. CT's whole numbers stay 16-bit."""
    slopes, intercepts = (np.broadcast_to(each, len(stored)) for each in (slopes, intercepts))
    if (slopes == 1).all() and not intercepts.any():
        return stored
    ends = np.outer([stored.min(), stored.max()], slopes) + intercepts
    is_whole = stored.dtype.kind in "ui" and not np.any([slopes % 1, intercepts % 1])
    dtype = np.int16 if is_whole and -(2**15) <= ends.min() <= ends.max() < 2**15 else np.float32
    in_place = stored.itemsize == np.dtype(dtype).itemsize
    values = stored.view(dtype) if in_place else np.empty_like(stored, dtype)
    for index, plane in enumerate(stored):
        values[index] = plane * np.float64(slopes[index]) + intercepts[index]
    return values
