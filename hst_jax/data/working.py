"""A case at the plan's resolution and intensity: what training stores and prediction reads."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float32, Shaped, UInt, UInt8

from hst_jax.config.plan import DEVIATIONS, STANDARD, Plan
from hst_jax.errors import UserError
from hst_jax.io.images import Rows, as_fractions, windowed_rows
from hst_jax.io.raster import MAX_PIXELS
from hst_jax.io.scans import Scan

# 16 bits a channel; or, as shown, 8-bit RGB or one 16-bit channel of grey.
Levels = UInt[np.ndarray, "slices rows columns channels"]
Shape = tuple[int, ...]

_THICK_SLICES = 1.5  # times the spacing within them
_BAND_PIXELS = 2**24  # a larger slice becomes floats piece by piece
_MEASURED_VALUES = 2**21


def working_levels(scan: Scan, plan: Plan) -> Levels:
    """The one resampling, slice by slice, so that only the result is ever whole."""
    axis, shape = slicing_axis(scan.shape, scan.spacing, plan), working_shape(scan, plan)
    if not plan.intensity:
        count, own = scan.values.shape[axis], scan.values.shape[-1]
        if own > (1 if scan.is_volume else 4):
            rules = ",".join([STANDARD] * own)
            raise UserError(
                f"{scan.name} has {own} channels, but the model takes what a viewer shows. To "
                f"train on all of them, add --config.plan.intensity={rules}."
            )
        native = tuple(in_plane(scan.shape, axis).tolist())
        slices = (scan.shown_rows(index, axis) for index in range(count))
        return np.stack([_shown_levels(rows, native, shape) for rows in slices])
    channels = _channels(scan, len(plan.intensity))
    levels = np.empty((scan.values.shape[axis], *shape, len(channels)), np.uint16)
    for channel, (values, rule) in enumerate(zip(channels, plan.intensity, strict=True)):
        window = standard_window(values, plan.reach) if rule == STANDARD else rule
        for index, plane in enumerate(np.moveaxis(values, axis, 0)):
            # Rows that keep their height need no others, so few of them are floats at a time.
            count = -(-4 * plane.size // _BAND_PIXELS) if len(plane) == shape[0] else 1
            whole = (plane, levels[index, ..., channel])
            for part, out in zip(
                *(np.array_split(x, min(count, len(x))) for x in whole), strict=True
            ):
                read = windowed_rows(part, window)
                out[:] = np.rint(65535 * _resized(read, part.shape, out.shape))
    return levels


def working_labels(
    labels: UInt8[np.ndarray, "*slices height width"], shape: Shape, axis: int
) -> UInt8[np.ndarray, "count rows columns"]:
    size, nearest = shape[::-1], cv2.INTER_NEAREST_EXACT
    planes = as_slices(labels, axis)
    return np.stack([cv2.resize(plane, size, interpolation=nearest) for plane in planes])


def slicing_axis(shape: Shape, spacing: Sequence[float] | None, plan: Plan) -> int:
    if plan.as_acquired and len(shape) == 3 and (thickest := thick_axis(spacing)) is not None:
        return thickest
    return plan.axis if len(shape) == 3 else 0


def thick_axis(spacing: Sequence[float] | None) -> int | None:
    """That of a volume's slices, if its spacing shows it."""
    is_shown = spacing and len(spacing) == 3 and max(spacing) > _THICK_SLICES * sorted(spacing)[1]
    return int(np.argmax(spacing or 0)) if is_shown else None


def as_slices(
    mask: Shaped[np.ndarray, "*slices height width"], axis: int
) -> Shaped[np.ndarray, "count rows columns"]:
    """A view of a picture's or a volume's mask as a stack of slices."""
    return mask[None] if mask.ndim == 2 else np.moveaxis(mask, axis, 0)


def in_plane(values: Sequence[float] | np.ndarray, axis: int) -> np.ndarray:
    """The two of a case's lengths or spacings that lie in its slices."""
    return np.delete(values, axis) if len(values) == 3 else np.array(values)


def working_shape(scan: Scan, plan: Plan) -> Shape:
    if not plan.crops:
        return plan.shape
    zoom, axis = np.array(plan.zoom), slicing_axis(scan.shape, scan.spacing, plan)
    if plan.spacing and scan.spacing:
        zoom = in_plane(scan.spacing, axis) / plan.spacing
    shape = np.maximum(np.rint(in_plane(scan.shape, axis) * zoom), 1)
    pixels = shape.prod() * scan.values.shape[axis]
    if pixels > max(MAX_PIXELS, 4 * np.prod(scan.shape)):
        raise UserError(
            f"{scan.name} would have {pixels / 1e6:.0f} million pixels at the working resolution. "
            f"Check that its spacing, {scan.spacing}, is in mm."
        )
    return tuple(shape.astype(int).tolist())


def standard_window(
    values: Shaped[np.ndarray, "slices height width"], reach: float = DEVIATIONS
) -> tuple[float, float]:
    """About the mean. Zeros are left out of it, as they are the blanked surround of many scans."""
    step = int(np.ceil((values.size / _MEASURED_VALUES) ** 0.5))
    measured = values[:, ::step, ::step].astype(np.float64)
    inside = measured[measured != 0]
    if inside.size and inside.std() > 0:
        measured = inside
    mean, deviation = measured.mean(), measured.std() or 1
    return float(mean - DEVIATIONS * deviation), float(mean + reach * deviation)


def with_context(index: int, count: int, plan: Plan) -> list[int]:
    """The slices that the model sees for this one. The outermost stands in for those beyond."""
    return [min(max(index + i, 0), count - 1) for i in range(-plan.context, plan.context + 1)]


def _channels(scan: Scan, count: int) -> list[Shaped[np.ndarray, "slices height width"]]:
    """Pictures are saved as grey or as RGB without a thought, so either stands for the other."""
    values, own = scan.values, scan.values.shape[-1]
    if own != count and (scan.is_volume or {own, count} != {1, 3}):
        raise UserError(f"{scan.name} has {own} channel(s), but the model takes {count}.")
    if own > count:
        return [values.mean(-1, np.float32)]
    return [values[..., channel % own] for channel in range(count)]


def _shown_levels(
    read: Rows, native: Shape, shape: Shape
) -> UInt[np.ndarray, "rows columns channels"]:
    if native == shape and read(slice(1)).dtype == np.uint8:  # as below, without the floats
        image = np.atleast_3d(read(slice(None)))
        return image[..., :1] * np.uint16(257) if (image == image[..., :1]).all() else image
    image = np.atleast_3d(_resized(read, native, shape))
    if np.abs(image - image[..., :1]).max() < 1e-6:
        return np.rint(image[..., :1] * 65535).astype(np.uint16)
    return np.rint(image * 255).astype(np.uint8)


def _resized(read: Rows, native: Shape, shape: Shape) -> Float32[np.ndarray, "rows columns *rgb"]:
    """In [0, 1]. Averaging along an axis that shrinks avoids aliasing; one that grows is linear."""

    def shrunk(part: np.ndarray, rows: int) -> np.ndarray:
        return cv2.resize(part, (min(width, shape[1]), rows), interpolation=cv2.INTER_AREA)

    height, width = native
    step = max(_BAND_PIXELS // width, 1)
    floats = (as_fractions(read(slice(top, top + step))) for top in range(0, height, step))
    image = next(floats) if step >= height else np.vstack([shrunk(x, len(x)) for x in floats])
    small = shrunk(image, min(height, shape[0]))
    return cv2.resize(small, shape[::-1], interpolation=cv2.INTER_LINEAR).clip(0, 1)
