"""Random changes to a training example. Image and mask always move together."""

import cv2
import numpy as np
from jaxtyping import Float, UInt, UInt8

from hst_jax.config.augmentation import Augmentation

Image = UInt[np.ndarray, "s s channels"]  # grey or RGB, over the whole range of its type
Mask = UInt8[np.ndarray, "s s"]

_LUMA = np.array([0.299, 0.587, 0.114])


def augment(
    image: Image, mask: Mask, limits: Augmentation, rng: np.random.Generator
) -> tuple[Image, Mask]:
    # Colour first, so that the corners which the warp uncovers stay black.
    if rng.random() < limits.probability:
        image = _recolour(image, limits, rng)
    motion = _motion(len(mask), limits, rng)
    return (
        cv2.warpAffine(image, motion, mask.shape, flags=cv2.INTER_LINEAR).reshape(image.shape),
        cv2.warpAffine(mask, motion, mask.shape, flags=cv2.INTER_NEAREST),
    )


def _motion(side: int, limits: Augmentation, rng: np.random.Generator) -> Float[np.ndarray, "2 3"]:
    """Flips, turns, scale and shift as one affine map, so that pixels are resampled once."""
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
        shift = rng.uniform(-limits.shift, limits.shift, 2) * side
    centre = np.full(2, (side - 1) / 2)
    return np.column_stack([linear, centre + shift - linear @ centre])


def _recolour(image: Image, limits: Augmentation, rng: np.random.Generator) -> Image:
    """Hue, saturation, contrast and brightness as one affine map of the channels."""
    spans = np.array([limits.brightness, limits.contrast, limits.saturation])
    brightness, contrast, saturation = rng.uniform(1 - spans, 1 + spans)
    angle = 2 * np.pi * rng.uniform(-limits.hue, limits.hue)
    colour, grey = np.eye(1), (means := cv2.mean(image))[0]
    if image.shape[-1] == 3:
        hue_turn, _ = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))  # about the grey axis
        colour = (saturation * np.eye(3) + (1 - saturation) * _LUMA) @ hue_turn
        grey = _LUMA @ means[:3]
    matrix = np.column_stack([contrast * colour, np.full(len(colour), (1 - contrast) * grey)])
    return cv2.transform(image, brightness * matrix).reshape(image.shape)  # it saturates
