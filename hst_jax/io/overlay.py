"""Masks drawn over their images."""

import colorsys

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from hst_jax.labels import IGNORE

Colour = tuple[int, int, int]
Picture = UInt8[np.ndarray, "H W 3"]

RED: Colour = (255, 0, 0)
GREEN: Colour = (0, 255, 0)
_GREY: Colour = (128, 128, 128)


def class_colours(count: int) -> list[Colour]:
    """Black for the background, red, then hues a golden angle apart."""
    hues = np.arange(count - 1) * 0.381966 % 1
    colours = np.rint([colorsys.hsv_to_rgb(hue, 1, 255) for hue in hues]).astype(int).tolist()
    return [(0, 0, 0), *map(tuple, colours)]


def to_bytes(values: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    return np.rint(values * 255).astype(np.uint8)


def paint(
    picture: Picture, mask: Bool[np.ndarray, "H W"], colour: Colour, weight: int = 1
) -> Picture:
    """A copy of the picture with the mask tinted, and outlined on its inside."""
    painted = picture.copy()
    painted[mask] = 0.8 * picture[mask] + 0.2 * np.array(colour)
    width = weight * max(1, round(max(mask.shape) / 250))
    painted[mask & ~ndimage.minimum_filter(mask, 2 * width + 1, mode="constant")] = colour
    return painted


def overlay(image: Float[np.ndarray, "H W 3"], labels: UInt8[np.ndarray, "H W"]) -> Picture:
    """The image with each foreground class in its colour, and ignored pixels in grey."""
    picture, colours = to_bytes(image.clip(0, 1)), [*class_colours(IGNORE), _GREY]
    for label in np.unique(labels[labels > 0]):
        picture = paint(picture, labels == label, colours[label])
    return picture
