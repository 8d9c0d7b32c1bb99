"""A mask's file as codes, whether it is a picture's or a volume's."""

import collections
import os

import numpy as np
import scipy.ndimage
from jaxtyping import Integer, Shaped

from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.mask_values import Codes, MaskPixels, count_codes
from hst_jax.io.raster import Raster, check_finite, split_channels
from hst_jax.io.volumes.files import open_volume
from hst_jax.io.volumes.volume import Volume, Voxels

_ROUNDING = 0.02  # Labels that were stored with a slope come back this far from whole numbers.
_MOST_LABELS = 200  # More values than these are blur.
_TRACED_VOXELS, _TRACED_VALUES = 2**22, 32


def read_codes(path: str | os.PathLike[str]) -> MaskPixels:
    volume = open_volume(path, is_mask=True)
    return codes_of(volume) if volume else MaskPixels.of(decode(path), path)


def codes_of(volume: Volume) -> MaskPixels:
    if volume.is_picture and volume.channels <= 4:
        return MaskPixels.of(Raster(**split_channels(volume.read()[0], False)), volume.path)
    if volume.channels > 1:
        raise UserError(
            f"{volume.path} has labels in {volume.channels} channels or layers. Save one, with a "
            "number for each class."
        )
    codes = _whole_numbers(volume.read()[..., 0], volume.path)
    counts: collections.Counter[int] = collections.Counter()
    for plane in codes:
        counts.update(dict(zip(*(part.tolist() for part in count_codes(plane)), strict=True)))
    values, totals = np.array(sorted(counts.items())).T
    return MaskVoxels(codes, values, totals, {}, lossy=False)


class MaskVoxels(MaskPixels):
    """A label volume. It is worked on slice by slice, so that no wider copy of it is made."""

    def relabel(self, labels: Shaped[np.ndarray, " distinct"]) -> Codes:
        painted = np.empty(self.codes.shape, np.uint8)
        for index, plane in enumerate(self.codes):
            painted[index] = MaskPixels(plane, self.values, self.counts, {}, False).relabel(labels)
        return painted

    def solid(self) -> list[int]:
        """However thin a structure is, its number was not made by compression."""
        return self.values[
            :: 1 if len(self.values) <= _MOST_LABELS else len(self.values) - 1
        ].tolist()

    def border(self) -> Integer[np.ndarray, " distinct"]:
        """The faces of the volume, but for those that are all of a lone slice."""
        axes = [axis for axis, side in enumerate(self.codes.shape) if side > 1] or [0]
        faces = np.concatenate([np.moveaxis(self.codes, a, 0)[[0, -1]].ravel() for a in axes])
        return np.bincount(np.searchsorted(self.values, faces), minlength=len(self.values))

    def regions(self, background: int) -> tuple[float, bool]:
        step = int(np.ceil((self.codes.size / _TRACED_VOXELS) ** (1 / 3)))
        others = self.values[self.values != background][:_TRACED_VALUES]
        codes = self.codes[::step, ::step, ::step]
        labels = np.where(np.isin(codes, others), np.searchsorted(others, codes) + 1, 0)
        pieces = [
            scipy.ndimage.label(labels[box] == number, np.ones((3, 3, 3)))[1]
            for number, box in enumerate(scipy.ndimage.find_objects(labels), 1)
            if box
        ]
        touch = (labels > 0) & (scipy.ndimage.maximum_filter(labels, 3) > labels)
        return pieces.count(1) / max(len(pieces), 1), bool(touch.any())


def _whole_numbers(voxels: Voxels, name: object) -> Codes:
    """In the narrowest type. Fractions of 1 become shades up to 255, as in a picture."""
    check_finite(voxels, name)
    low, high, scale = float(voxels.min()), float(voxels.max()), 1
    is_float = voxels.dtype.kind == "f"
    if is_float and any(np.abs(plane - np.rint(plane)).max() > _ROUNDING for plane in voxels):
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            raise UserError(
                f"{name} holds fractions, as labels do after linear resampling. Resample it by "
                "nearest neighbour, and save it as whole numbers."
            )
        scale = 255
    fitting = (kind for kind in (np.uint8, np.int16) if _holds(kind, round(low), round(high)))
    dtype = next(fitting, np.int32)
    if not is_float:
        return np.ascontiguousarray(voxels, dtype)
    codes = np.empty(voxels.shape, dtype)
    for index, plane in enumerate(voxels):
        codes[index] = np.rint(plane if scale == 1 else plane.clip(0, 1) * scale)
    return codes


def _holds(kind: type[np.integer], low: int, high: int) -> bool:
    return np.iinfo(kind).min <= low and high <= np.iinfo(kind).max
