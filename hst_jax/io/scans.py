"""A case's image: a volume, or a picture as a stack of one slice."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.images import Intensities, Rows, own_range, raster_of, shown_rows, windowed_rows
from hst_jax.io.names import dimensions, some
from hst_jax.io.raster import Raster, check_finite, split_channels, upright
from hst_jax.io.volumes.files import Source, open_volume, paths_of
from hst_jax.io.volumes.volume import Values, Volume, check_size, require_same_grid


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
        return self.shown_rows(index, axis)(slice(None))

    def shown_rows(self, index: int, axis: int) -> Rows:
        if self.raster:
            return shown_rows(self.raster, self.window, self.name)
        return windowed_rows(np.moveaxis(self.values, axis, 0)[index, ..., 0], self._shown_range)

    @functools.cached_property
    def _shown_range(self) -> Sequence[float]:
        if self.values.dtype == np.uint8:
            return 0, 255
        return self.window or own_range(self.values[..., 0])


def read_scan(source: Source, window: Sequence[float] = (), picture_channels: int = 0) -> Scan:
    """A file, the folder of a DICOM series, or one of those for each channel.

    A bare stack of `picture_channels` planes, in a TIFF or an array, is a picture's channels.
    """
    first, *others = paths_of(source)
    if others:
        return _joined([first, *others], window)
    if volume := open_volume(first):
        return scan_of(volume.as_picture(picture_channels), window)
    return _picture(decode(first), window, str(first))


def scan_of(volume: Volume, window: Sequence[float] = ()) -> Scan:
    name, values = str(volume.path), volume.read()
    if volume.is_picture and volume.channels > 4:
        return Scan(name, values, window=window, raster=_shown_raster(values))
    if volume.is_picture:
        return _picture(_shown_raster(values), window, name)
    modalities = (volume.modality,) * volume.channels if volume.modality else ()
    return Scan(name, values, volume.grid.spacing, modalities, window)


def scan_from_array(
    array: Any,
    window: Sequence[float] = (),
    *,
    volume: bool = False,
    spacing: Sequence[float] | None = None,
    picture_channels: int = 0,
) -> Scan:
    """A picture, read as a file of the same values would be; or a volume, taken as it is.

    A volume is (slices, height, width), with any channels last, in the standard orientation.
    A picture may have more than four channels only if that is `picture_channels`.
    """
    name, spacing = "The array", None if spacing is None else tuple(map(float, spacing))
    if spacing is not None and (len(spacing) != 2 + volume or not all(mm > 0 for mm in spacing)):
        raise UserError(f"spacing is {spacing}, but must be {2 + volume} lengths in mm.")
    if not volume and picture_channels > 4 and np.shape(array)[2:] == (picture_channels,):
        values = np.asarray(array)[None]
        return Scan(name, values, spacing, window=window, raster=_shown_raster(values))
    if not volume:
        return dataclasses.replace(_picture(raster_of(array), window, name), spacing=spacing)
    values = np.asarray(array)
    if values.ndim not in (3, 4) or values.dtype.kind not in "buif":
        raise UserError(
            "A volume must be numbers of shape (slices, height, width), with any channels last, "
            f"but this array is {values.dtype} of shape {values.shape}."
        )
    check_size(name, values.size)
    return Scan(name, values.reshape(*values.shape[:3], -1), spacing, window=window)


def _picture(raster: Raster, window: Sequence[float], name: str) -> Scan:
    values = raster.pixels if raster.palette is None else raster.palette[raster.pixels]
    values = np.atleast_3d(values if raster.extra is None else np.dstack([values, raster.extra]))
    if raster.rescale != (1, 0):
        values = values.astype(np.float32) * raster.rescale[0] + raster.rescale[1]
    if raster.inverted:
        values = ~values if values.dtype.kind in "bu" else -values
    values = upright(values, raster.orientation)[None]
    modalities = (raster.modality,) * values.shape[-1] if raster.modality else ()
    return Scan(name, values, raster.spacing, modalities, window, raster)


def _shown_raster(values: Values) -> Raster:
    """A viewer shows no more than four channels."""
    return Raster(**split_channels(values[0, ..., :4], has_alpha=False))


def _joined(paths: Sequence[Path], window: Sequence[float]) -> Scan:
    volumes = [volume for path in paths if (volume := open_volume(path))]
    check_size(some(paths), sum(volume.size for volume in volumes) or 1)
    for volume in volumes[1:]:
        require_same_grid(volume, volumes[0])
    scans = [read_scan(path, window) for path in paths]
    first = scans[0]
    for scan in scans:
        if scan.shape != first.shape:
            raise UserError(
                f"{scan.name} is {dimensions(scan.shape)}, but {first.name}, another channel of "
                f"its case, is {dimensions(first.shape)}. Export them at one size."
            )
    planes = [plane for scan in scans for plane in np.moveaxis(scan.values, -1, 0)]
    values = np.moveaxis(np.stack(planes), 0, -1)
    named = [name for s in scans for name in s.modalities or [""] * s.values.shape[-1]]
    raster = None if first.is_volume else _shown_raster(values)
    return Scan(first.name, values, first.spacing, tuple(named) * any(named), window, raster)
