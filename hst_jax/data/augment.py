"""Random changes to a training example. Image and mask always move together."""

import functools
from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt, UInt8

from hst_jax.config.augmentation import Augmentation
from hst_jax.io.images import as_fractions

Image = UInt[np.ndarray, "_ _ _"]  # rows, columns, channels; over the whole range of its type
Mask = UInt8[np.ndarray, "_ _"]

_LUMA = np.array([0.299, 0.587, 0.114])
_KNOTS = 4  # along each side of the elastic field
_DEGRADED_SHARE = 0.2  # of the examples, for each of gamma, blur and noise


def augment(
    image: Image,
    mask: Mask,
    limits: Augmentation,
    rng: np.random.Generator,
    shape: tuple[int, ...] = (),
    centre: Float[np.ndarray, "2"] | None = None,
) -> tuple[Image, Mask]:
    """An example of this `shape` about this (row, column); by default, the whole image."""
    shape = shape or mask.shape
    centre = (np.array(mask.shape) - 1) / 2 if centre is None else centre
    # Intensities first, so that the corners which the warp uncovers stay black.
    if rng.random() < limits.probability:
        image = _recolour(image, limits, rng)
    image = _degrade(image, limits, rng)
    motion = _motion(np.array(shape[::-1]), centre[::-1], limits, rng)
    warp: Callable[..., np.ndarray] = functools.partial(_warp, motion, shape)
    if limits.elastic and rng.random() < _DEGRADED_SHARE:
        warp = functools.partial(_bend, _bent_places(motion, shape, limits.elastic, rng))
    return warp(image, cv2.INTER_LINEAR).reshape(*shape, -1), warp(mask, cv2.INTER_NEAREST)


def _warp(motion: np.ndarray, shape: tuple[int, ...], pixels: np.ndarray, way: int) -> np.ndarray:
    return cv2.warpAffine(pixels, motion, shape[::-1], flags=way)


def _bend(places: np.ndarray, pixels: np.ndarray, way: int) -> np.ndarray:
    return cv2.remap(pixels, places, None, way)  # type: ignore[call-overload]


def _bent_places(
    motion: Float[np.ndarray, "2 3"], shape: tuple[int, ...], limit: float, rng: np.random.Generator
) -> Float[np.ndarray, "rows columns 2"]:
    """The (x, y) that each pixel comes from, under the motion and a smooth random field."""
    knots = rng.uniform(-limit, limit, (_KNOTS, _KNOTS, 2)).astype(np.float32) * max(shape)
    places: np.ndarray = cv2.resize(knots, shape[::-1], interpolation=cv2.INTER_CUBIC)
    places += np.moveaxis(np.indices(shape, np.float32)[::-1], 0, -1)
    return cv2.transform(places, cv2.invertAffineTransform(motion))


def _degrade(image: Image, limits: Augmentation, rng: np.random.Generator) -> Image:
    """As another scanner or camera might have taken it."""
    gamma, blur, noise = (
        limit * rng.uniform(-1, 1) if limit and rng.random() < _DEGRADED_SHARE else 0
        for limit in (limits.gamma, limits.blur, limits.noise)
    )
    if not (gamma or blur or noise):
        return image
    values = as_fractions(image)
    if gamma:
        values **= np.exp(gamma)
    if blur:
        values = cv2.GaussianBlur(values, (0, 0), abs(blur)).reshape(image.shape)
    if noise:
        values += noise * rng.standard_normal(values.shape, np.float32)
    return np.rint(values.clip(0, 1) * np.iinfo(image.dtype).max).astype(image.dtype)


def _motion(
    sides: Int[np.ndarray, "2"],
    centre: Float[np.ndarray, "2"],
    limits: Augmentation,
    rng: np.random.Generator,
) -> Float[np.ndarray, "2 3"]:
    """Flips, turns, scale and shift as one affine map of (x, y), so pixels are resampled once."""
    flips = (limits.flip_horizontal, limits.flip_vertical)
    linear = np.diag([-1.0 if allowed and rng.random() < 0.5 else 1.0 for allowed in flips])
    if limits.quarter_turns:
        linear = np.linalg.matrix_power([[0, -1], [1, 0]], int(rng.integers(4))) @ linear
    shift = np.zeros(2)
    if rng.random() < limits.probability:
        angle = np.radians(rng.uniform(-limits.rotation, limits.rotation))
        zoom = (1 + limits.scale) ** rng.uniform(-1, 1)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        linear = zoom * turn @ linear
        shift = rng.uniform(-limits.shift, limits.shift, 2) * sides
    return np.column_stack([linear, (sides - 1) / 2 + shift - linear @ centre])


def _recolour(image: Image, limits: Augmentation, rng: np.random.Generator) -> Image:
    """Hue, saturation, contrast and brightness as one affine map of the channels."""
    spans = np.array([limits.brightness, limits.contrast, limits.saturation])
    brightness, contrast, saturation = rng.uniform(1 - spans, 1 + spans)
    angle = 2 * np.pi * rng.uniform(-limits.hue, limits.hue)
    if image.shape[-1] == 3:
        hue_turn, _ = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))  # about the grey axis
        colour = (saturation * np.eye(3) + (1 - saturation) * _LUMA) @ hue_turn
        pixels, grey = image, _LUMA @ cv2.mean(image)[:3]
    else:
        pixels = image.reshape(len(image), -1)
        colour, grey = np.eye(1), cv2.mean(pixels)[0]
    matrix = np.column_stack([contrast * colour, np.full(len(colour), (1 - contrast) * grey)])
    return cv2.transform(pixels, brightness * matrix).reshape(image.shape)  # it saturates
