"""Masks drawn over their images."""

import colorsys

import cv2
import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8
from scipy import ndimage

from hst_jax.labels import IGNORE

Colour = tuple[int, int, int]
Picture = UInt8[np.ndarray, "H W 3"]

RED: Colour = (255, 0, 0)
GREEN: Colour = (0, 255, 0)
_GREY: Colour = (128, 128, 128)
_PIXELS_AT_ONCE = 2**20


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
    width = weight * _line_width(mask.shape)
    painted[mask & ~ndimage.minimum_filter(mask, 2 * width + 1, mode="constant")] = colour
    return painted


def overlay(image: Shaped[np.ndarray, "H W *rgb"], labels: UInt8[np.ndarray, "H W"]) -> Picture:
    """Each class painted in its colour, and ignored pixels in grey, on bytes or on fractions."""
    picture, reach = np.empty((*labels.shape, 3), np.uint8), _line_width(labels.shape)
    square = np.ones((2 * reach + 1,) * 2, np.uint8)
    step = max(_PIXELS_AT_ONCE // labels.shape[1], 8 * reach)
    for top in range(0, len(labels), step):
        rows, above = slice(top, top + step), min(top, reach)
        band, own, shown = picture[rows], labels[rows], image[rows]
        band[:] = np.atleast_3d(shown if shown.dtype == np.uint8 else to_bytes(shown.clip(0, 1)))
        if not own.any():
            continue
        around = np.ascontiguousarray(labels[top - above : top + step + reach])
        lowest = cv2.erode(around, square, borderType=cv2.BORDER_CONSTANT, borderValue=0)
        is_edge = (lowest != cv2.dilate(around, square))[above : above + len(own)]
        colours = cv2.LUT(cv2.merge([own] * 3), _COLOURS)
        cv2.copyTo(cv2.addWeighted(band, 0.8, colours, 0.2, 0), own, band)
        cv2.copyTo(colours, own * is_edge, band)
    return picture


def _line_width(shape: tuple[int, ...]) -> int:
    return max(1, round(max(shape) / 250))


_COLOURS = np.array([[*class_colours(IGNORE), _GREY]], np.uint8)
