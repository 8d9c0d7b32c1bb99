"""Each connected part of a mask, measured."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int32, UInt8, UInt16

from hst_jax.metrics.lesions import label_components

CERTAIN = 65535  # a probability of 1, in a map of certainties

_PIXELS_AT_ONCE = 2**20
_FEW_POINTS = 100  # comparing all pairs of these is quicker than finding their hull


class Lesion(NamedTuple):
    label: int
    pixels: int  # or voxels
    size: float  # area or volume: in mm² or mm³ with a spacing, else in pixels
    diameter: float  # the longest, between the middles of two pixels' faces: in mm, or pixels
    centre: tuple[float, ...]  # of mass, as indices into the labels
    confidence: float  # its class's mean probability


def measure_lesions(
    labels: UInt8[np.ndarray, "*shape"],
    certainty: UInt16[np.ndarray, "*shape"],
    classes: Sequence[int],
    spacing: Sequence[float],
) -> list[Lesion]:
    """Class by class, the largest first."""
    own = (_of_class(labels, certainty, label, np.array(spacing, float)) for label in classes)
    return [each for found in own for each in sorted(found, key=lambda x: (-x.pixels, x.centre))]


def _of_class(
    labels: UInt8[np.ndarray, "*shape"],
    certainty: UInt16[np.ndarray, "*shape"],
    label: int,
    spacing: Float[np.ndarray, " axes"],
) -> Iterator[Lesion]:
    box, numbers, sizes = label_components(labels == label)
    if len(sizes) == 1:
        return
    runs = np.concatenate(list(_runs(numbers, certainty[box])))
    runs = runs[np.argsort(runs[:, 0], kind="stable")]
    for own in np.split(runs, np.flatnonzero(np.diff(runs[:, 0])) + 1):
        lengths, pixels = own[:, 1], int(sizes[own[0, 0]])
        first = own[:, 3:] + np.array([side.start for side in box], float)
        last = first.copy()
        last[:, -1] += lengths - 1
        yield Lesion(
            label,
            pixels,
            size=pixels * float(spacing.prod()),
            diameter=_diameter(np.concatenate([first, last]) * spacing, spacing),
            centre=tuple((lengths @ (first + last) / (2 * pixels)).tolist()),
            confidence=float(own[:, 2].sum() / (CERTAIN * pixels)),
        )


def _runs(
    numbers: Int32[np.ndarray, "*box"], certainty: UInt16[np.ndarray, "*box"]
) -> Iterator[Int[np.ndarray, "runs fields"]]:
    """Each stretch of a row in one component: its number, length, summed certainty and start."""
    step = max(_PIXELS_AT_ONCE // numbers[0].size, 1)
    for top in range(0, len(numbers), step):
        block = numbers[top : top + step]
        changes = np.ones(block.shape, bool)
        np.not_equal(block[..., 1:], block[..., :-1], out=changes[..., 1:])
        starts = np.flatnonzero(changes)
        sums = np.add.reduceat(certainty[top : top + step].ravel(), starts, dtype=np.int64)
        first, *others = np.unravel_index(starts, block.shape)
        lengths = np.diff(starts, append=block.size)
        runs = np.column_stack([block.ravel()[starts], lengths, sums, top + first, *others])
        yield runs[runs[:, 0] > 0]


def _diameter(centres: Float[np.ndarray, "n axes"], spacing: Float[np.ndarray, " axes"]) -> float:
    """The farthest two faces are opposite ones, which adds a pixel along one of the axes."""
    from scipy import spatial

    if len(centres) > _FEW_POINTS:  # QJ jiggles the points, so that a flat lesion has a hull too
        centres = centres[spatial.ConvexHull(centres, qhull_options="QJ").vertices]
    faces = (centres[:, None] + np.diag(spacing)).reshape(-1, len(spacing))
    step = max(_PIXELS_AT_ONCE // len(faces), 1)
    parts = (centres[start : start + step] for start in range(0, len(centres), step))
    return max(float(spatial.distance.cdist(part, faces).max()) for part in parts)
