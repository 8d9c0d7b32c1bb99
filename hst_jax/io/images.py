"""The one reader of images, for training, evaluation and prediction."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float32, Shaped
from PIL import Image, ImageOps

from hst_jax.errors import UserError
from hst_jax.io import dicom
from hst_jax.io.decoding import decode, is_dicom
from hst_jax.io.raster import OPAQUE, Raster, check_extent, check_finite, split_channels, upright
from hst_jax.io.volumes.files import open_volume
from hst_jax.io.volumes.series import open_series

Picture = Float32[np.ndarray, "height width 3"]
# Either 8-bit levels, or float32 in [0, 1]; grey or RGB. A twelfth of a Picture's memory at best.
Intensities = Shaped[np.ndarray, "height width *rgb"]
# Read on demand, so that a huge picture is never floats as a whole.
Rows = Callable[[slice], Intensities]

_OVERSHOOT = 0.25  # Cubic resizing and sharpening push floats this far out of [0, 1].
_NEARLY_BLACK = 16  # Fractions that stay below this were never on a scale to 255.


def read_image(path: str | os.PathLike[str], window: Sequence[float] = ()) -> Picture:
    """Read a file as RGB in [0, 1], upright as a viewer shows it.

    `window` is the (low, high) range that becomes black to white in an image of more than 8 bits.
    """
    return as_picture(intensities(decode(path), window, path))


def raster_of(array: Any) -> Raster:
    """An array or a PIL image of 1 to 4 channels, channels last, as a file of the same values."""
    if isinstance(array, Image.Image):
        array = ImageOps.exif_transpose(array)
        array = array.convert("RGB") if array.mode in ("P", "PA", "CMYK", "YCbCr", "HSV") else array
    pixels = np.asarray(array)
    is_flat = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not is_flat or pixels.size == 0 or pixels.dtype.kind not in "buif":
        raise UserError(
            f"An image must be numbers of shape (height, width) or (height, width, 1 to 4 "
            f"channels), but this array is {pixels.dtype} of shape {pixels.shape}. Put channels "
            "last, and pass the pictures of a batch one at a time."
        )
    check_extent("The array", *pixels.shape[:2])
    has_alpha = isinstance(array, Image.Image) or _is_rgba(pixels)
    return Raster(**split_channels(pixels, has_alpha))


def _is_rgba(pixels: Shaped[np.ndarray, "height width *channels"]) -> bool:
    """An array has no tag to say so. Alpha is 8-bit, or opaque in most places that it shows."""
    if pixels.shape[2:] != (4,):
        return False
    last = pixels[..., 3]
    is_opaque = last.max() in OPAQUE and 2 * np.sum(last == last.max()) >= np.count_nonzero(last)
    return bool(pixels.dtype == np.uint8 or is_opaque)


def read_spacing(path: str | os.PathLike[str]) -> tuple[float, ...] | None:
    """Millimetres along each axis. Of pictures, only DICOM's are trusted: DPI is for print."""
    if volume := open_volume(path):
        return None if volume.is_picture else volume.grid.spacing
    return dicom.spacing(dicom.open_dicom(Path(path))) if is_dicom(Path(path)) else None


def read_patient(path: Path) -> str | None:
    """A hash of DICOM's PatientID."""
    if path.is_dir():
        return open_series(path).patient
    return dicom.hashed_patient(dicom.open_dicom(path)) if is_dicom(path) else None


def as_fractions(levels: Shaped[np.ndarray, "*shape"]) -> Float32[np.ndarray, "*shape"]:
    """Unsigned integers over their type's range, or floats in [0, 1]."""
    white = np.float32(np.iinfo(levels.dtype).max if levels.dtype.kind == "u" else 1)
    return np.divide(levels, white, dtype=np.float32, order="C")


def as_picture(levels: Shaped[np.ndarray, "height width *rgb"]) -> Picture:
    picture = as_fractions(levels)
    return picture if picture.shape[2:] == (3,) else cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)


def intensities(raster: Raster, window: Sequence[float], name: object) -> Intensities:
    return shown_rows(raster, window, name)(slice(None))


def shown_rows(raster: Raster, window: Sequence[float], name: object) -> Rows:
    """What a viewer would show of a raster, upright and on the whole picture's scale."""
    pixels = raster.pixels if raster.palette is None else raster.palette[raster.pixels]
    for part in (pixels, raster.extra):
        if part is not None:
            check_finite(part, name)
    shown = _shown(pixels, raster, window)
    if raster.extra is None:
        return shown
    extra = _shown(raster.extra, raster, window)  # It measures something else, on its own scale.
    return lambda rows: _composite(shown(rows), extra(rows))


def _shown(
    pixels: Shaped[np.ndarray, "height width *rgb"], raster: Raster, window: Sequence[float]
) -> Rows:
    slope, intercept = raster.rescale
    is_rescaled = raster.rescale != (1, 0)
    values = pixels.astype(np.float32) * slope + intercept if is_rescaled else pixels
    if window and (values.itemsize > 1 or values.dtype == np.int8):
        scale = _through(window)
    elif raster.voi_window:
        scale = raster.voi_window
    elif raster.voi_lut:
        scale = _scale_for(values := raster.voi_lut(values))
    else:
        scale = _through(own_range(values)) if is_rescaled else _scale_for(values)

    def read(rows: slice) -> Intensities:
        shown = scale(upright(values, raster.orientation)[rows])
        return (255 if shown.dtype == np.uint8 else 1) - shown if raster.inverted else shown

    return read


def _composite(first: Intensities, extra: Shaped[np.ndarray, "height width"]) -> Picture:
    """Two channels as red and green, or a fourth in grey over the first three."""
    picture, last = as_picture(first), as_picture(extra)
    if first.ndim == 3:
        return (2 * picture + last) / 3
    picture[..., 1], picture[..., 2] = last[..., 0], 0
    return picture


def _scale_for(
    pixels: Shaped[np.ndarray, "height width *rgb"],
) -> Callable[[np.ndarray], Intensities]:
    if pixels.dtype == np.uint8:
        return np.asarray
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind in "bf" and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return _through((0, 1))
    was_cast = low >= 0 and high <= 255 and (pixels.itemsize > 2 or pixels.dtype.kind == "f")
    if was_cast and ((pixels.ndim == 3 and high > _NEARLY_BLACK) or _are_multiples(pixels, 1)):
        return _through((0, 255))
    if pixels.dtype == np.uint16 and _are_multiples(pixels, 257):  # 8 bits, widened by an editor
        return lambda part: (part // 257).astype(np.uint8)
    return _through(own_range(pixels))


def _are_multiples(pixels: Shaped[np.ndarray, "height width *rgb"], factor: int) -> bool:
    return not any((row % factor).any() for row in pixels)


def _through(window: Sequence[float]) -> Callable[[np.ndarray], Intensities]:
    return functools.partial(windowed, window=window)


def windowed_rows(plane: Shaped[np.ndarray, "height width"], window: Sequence[float]) -> Rows:
    return lambda rows: windowed(plane[rows], window)


def own_range(pixels: Shaped[np.ndarray, "..."]) -> tuple[float, float]:
    """Lowest to highest, unless a few hot pixels or a burnt-in mark would flatten the rest."""
    low, high = float(pixels.min()), float(pixels.max())
    step = max(1, round(pixels.size**0.5 / 1000))
    inner_low, inner_high = np.percentile(pixels[::step, ::step].astype(np.float32), (0.5, 99.5))
    if 0 < inner_high - inner_low < (high - low) / 8:
        return float(inner_low), float(inner_high)
    return low, high if high > low else low + 1


def windowed(
    pixels: Shaped[np.ndarray, "height width *rgb"], window: Sequence[float]
) -> Intensities:
    low, high = window
    values = pixels.astype(np.float32)
    values -= low
    values /= high - low
    return values.clip(0, 1, out=values)
