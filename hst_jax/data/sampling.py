"""Where a training example is taken from: which case, which slice and, for a crop, which place."""

import math

import cv2
import numpy as np

from hst_jax.config.augmentation import Augmentation
from hst_jax.config.plan import Plan
from hst_jax.data.augment import Image, Mask, augment
from hst_jax.data.prepare import PreparedSplit
from hst_jax.data.working import with_context

_JITTER = 0.3  # of a crop's side; without it, a model would learn that the centre is foreground


class Sampler:
    def __init__(self, source: PreparedSplit, plan: Plan, limits: Augmentation) -> None:
        self._source, self._plan, self._limits = source, plan, limits
        pixels = np.array([sample.class_pixels for sample in source.samples])
        holders = (np.flatnonzero(column) for column in pixels.T)
        self._holders = [(n, cases) for n, cases in enumerate(holders) if n and len(cases)]
        # How far from a crop's centre the warp can reach.
        farthest = math.hypot(*plan.shape) / 2 + math.sqrt(2) * limits.shift * max(plan.shape)
        self._reach = math.ceil((1 + limits.scale) * farthest + limits.elastic * max(plan.shape))

    def __len__(self) -> int:
        return len(self._source)

    def example(
        self, case: int, rng: np.random.Generator, half_size: bool = False
    ) -> tuple[Image, Mask]:
        """From this case, unless the draw is for the foreground."""
        plan, point = self._plan, None
        if plan.foreground and self._holders and rng.random() < plan.foreground:
            case, point = self._labelled_point(rng)
        levels, labels = self._source.levels(case), self._source.labels(case)
        index = int(rng.integers(len(levels)) if point is None else point[0])
        region: tuple[slice, ...] = ()
        centre = None
        if plan.crops:
            centre = self._centre(np.array(levels.shape[1:3]), point, rng)
            corner = np.maximum(centre.astype(int) - self._reach, 0)
            ends = centre.astype(int) + self._reach + 2
            region, centre = tuple(map(slice, corner, ends)), centre - corner
        seen = [levels[each][region] for each in with_context(index, len(levels), plan)]
        image = self._widened(np.concatenate(seen, -1) if plan.context else seen[0])
        example = augment(image, labels[index][region], self._limits, rng, plan.shape, centre)
        return _halved(*example) if half_size else example

    def _labelled_point(self, rng: np.random.Generator) -> tuple[int, np.ndarray | None]:
        """Every class is as likely as any other, however rare or small."""
        label, cases = self._holders[rng.integers(len(self._holders))]
        case = int(cases[rng.integers(len(cases))])
        points = self._source.points(case)
        points = points[points[:, 0] == label, 1:]
        return case, points[rng.integers(len(points))] if len(points) else None

    def _centre(
        self, lengths: np.ndarray, point: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        """A crop stays within its slice, and holds a smaller slice in its middle."""
        sides = np.array(self._plan.shape)
        draw = rng.random(2)
        aim = draw * lengths if point is None else point[1:] + (2 * draw - 1) * _JITTER * sides
        corner = np.clip(np.rint(aim - sides / 2), 0, np.maximum(lengths - sides, 0))
        return corner - np.maximum(sides - lengths, 0) // 2 + (sides - 1) / 2

    def _widened(self, image: Image) -> Image:
        source, slices = self._source, 2 * self._plan.context + 1
        if (image.dtype, image.shape[-1]) == (source.dtype, source.channels * slices):
            return image
        colours = np.repeat(image, source.channels * slices // image.shape[-1], -1)
        return colours * np.uint16(65535 // np.iinfo(image.dtype).max)


def _halved(image: Image, mask: Mask) -> tuple[Image, Mask]:
    """At this ratio a bilinear sample is the mean of four pixels, for any number of channels."""
    size = [-(-side // 2) for side in mask.shape[::-1]]
    halved_mask = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return np.atleast_3d(cv2.resize(image, size)), halved_mask
