"""A case's image: a volume, or a picture as a stack of one slice."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from hst_jax.io.decoding import decode
from hst_jax.io.images import Intensities, intensities, own_range, raster_of, windowed
from hst_jax.io.raster import Raster, check_finite, upright

Values = Shaped[np.ndarray, "slices height width channels"]


@dataclasses.dataclass(frozen=True)
class Scan:
    """A picture is upright. A volume's axes point to the head, the back and the patient's left."""

    name: str  # for messages
    values: Values  # in the file's physical units, such as HU
    spacing: tuple[float, ...] | None = None  # in mm, for each axis of `shape`
    modalities: tuple[str, ...] = ()  # each channel's, such as "CT" or "MR"; "" or none if untold
    window: Sequence[float] = ()  # the values to show as black and white
    raster: Raster | None = None  # a picture's

    def __post_init__(self) -> None:
        check_finite(self.values, self.name)

    @property
    def is_volume(self) -> bool:
        return self.raster is None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its mask."""
        return self.values.shape[0 if self.is_volume else 1 : 3]

    def shown(self, index: int = 0, axis: int = 0) -> Intensities:
        """One slice as a viewer shows it: a volume's first channel, in one window throughout."""
        if self.raster:
            return intensities(self.raster, self.window, self.name)
        return windowed(np.moveaxis(self.values, axis, 0)[index, ..., 0], self._shown_range)

    @functools.cached_property
    def _shown_range(self) -> Sequence[float]:
        if self.values.dtype == np.uint8:
            return 0, 255
        return self.window or own_range(self.values[..., 0])


def read_scan(path: str | os.PathLike[str], window: Sequence[float] = ()) -> Scan:
    return _picture(decode(path), window, str(path))


def scan_from_array(array: Any, window: Sequence[float] = ()) -> Scan:
    """A picture, read as a file of the same values would be."""
    return _picture(raster_of(array), window, "The array")


def _picture(raster: Raster, window: Sequence[float], name: str) -> Scan:
    values = raster.pixels if raster.palette is None else raster.palette[raster.pixels]
    values = np.atleast_3d(values if raster.extra is None else np.dstack([values, raster.extra]))
    if raster.rescale != (1, 0):
        values = values.astype(np.float32) * raster.rescale[0] + raster.rescale[1]
    if raster.inverted:
        values = ~values if values.dtype.kind in "bu" else -values
    values = upright(values, raster.orientation)[None]
    return Scan(name, values, raster.spacing, window=window, raster=raster)
