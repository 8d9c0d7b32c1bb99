"""What a model says about one case."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int, UInt8, UInt16

from hst_jax.data.working import Shape, in_plane
from hst_jax.errors import UserError
from hst_jax.inference.lesions import CERTAIN, Lesion, measure_lesions
from hst_jax.inference.upsampling import Planes, Upsampler, View
from hst_jax.metrics.lesions import label_components
from hst_jax.runs.cleanup import Cleanup

Plane = Float32[np.ndarray, "rows columns"]

_VALUES_AT_ONCE = 2**18  # more would leave the cache
_PIXELS_AT_ONCE = 2**20


class _Decided(NamedTuple):
    labels: np.ndarray
    certainty: np.ndarray
    expected_pixels: Float[np.ndarray, " foreground_classes"]  # the sums of the probabilities


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Logits at the working resolution, read out at `shape`: a picture's, or a volume's."""

    views: Sequence[View]
    shape: Shape
    axis: int = 0  # along which a volume was sliced
    spacing: tuple[float, ...] | None = None  # in mm, for each axis of `shape`

    def at(self, shape: Shape) -> "Prediction":
        return self if shape == self.shape else Prediction(self.views, shape, self.axis)

    @property
    def plain(self) -> "Prediction":
        """Without the run's clean-up: the likeliest class of each pixel."""
        views = [view._replace(cleanup=Cleanup()) for view in self.views]
        return dataclasses.replace(self, views=views)

    def bands(self) -> Iterator[tuple[tuple[Any, ...], Planes]]:
        """The views' mean probabilities piece by piece, each after its index into `shape`."""
        height, width = in_plane(self.shape, self.axis).tolist()
        readers = [Upsampler(view, height, width) for view in self.views]
        step = max(_VALUES_AT_ONCE // (width * self.views[0].shape[-1]), 1)
        for index in range(self.shape[self.axis] if len(self.shape) == 3 else 1):
            for top in range(0, height, step):
                rows = slice(top, min(top + step, height))
                total = readers[0].read(index, rows)
                for reader in readers[1:]:
                    total += reader.read(index, rows)
                place: list[Any] = [rows, slice(None)]
                place[self.axis : self.axis] = [index] * (len(self.shape) - 2)
                yield tuple(place), total / len(readers) if readers[1:] else total

    @property
    def labels(self) -> UInt8[np.ndarray, "*shape"]:
        """0 is the background."""
        return self._decided.labels

    @property
    def certainty(self) -> UInt16[np.ndarray, "*shape"]:
        """The probability of each pixel's label, times 65535."""
        return self._decided.certainty

    @functools.cached_property
    def probabilities(self) -> Float32[np.ndarray, "k *shape"]:
        """The foreground's alone for two classes, else each class's."""
        whole = np.empty((self.views[0].shape[-1], *self.shape), np.float32)
        for place, planes in self.bands():
            whole[:, *place] = planes
        return whole

    @property
    def uncertainty(self) -> Float32[np.ndarray, "*shape"]:
        """Each pixel's entropy: 0 where one class is certain, 1 where all are equally likely."""
        whole = np.empty(self.shape, np.float32)
        for place, planes in self.bands():
            whole[place] = entropy(planes)
        return whole

    @property
    def class_pixels(self) -> Int[np.ndarray, " foreground_classes"]:
        return self._totals[0]

    @property
    def confidence(self) -> float:
        """What orders cases for review.

        An empty mask is as sure as its least sure pixel, so that a near miss ranks as doubtful.
        """
        if not self.class_pixels.any():
            return float(self.certainty.min() / CERTAIN)
        return self.expected_dice

    @property
    def mean_probability(self) -> float:
        """The chosen class's, over the predicted foreground."""
        pixels, right = self._totals
        return float(right.sum() / max(pixels.sum(), 1))

    @property
    def expected_dice(self) -> float:
        """The mask's Dice against the probabilities, averaged over the classes that it holds."""
        pixels, right = self._totals
        dice = 2 * right / np.maximum(pixels + self._decided.expected_pixels, 1)
        return float(dice.sum() / max(np.count_nonzero(pixels), 1))

    def lesions(self, spacing: Sequence[float] | None = None) -> list[Lesion]:
        """The connected parts of each class. `spacing`, in mm an axis, replaces the file's."""
        steps = spacing_for(self.shape, (self.spacing or (1,)) if spacing is None else spacing)
        present = (np.flatnonzero(self.class_pixels) + 1).tolist()
        return measure_lesions(self.labels, self.certainty, present, steps)

    def working_pixel(self, view: View) -> float:
        """Its size in pixels of `shape`."""
        return float(in_plane(self.shape, self.axis).prod() / math.prod(view.shape[:2]))

    @functools.cached_property
    def _decided(self) -> _Decided:
        return self.decide(self.bands())

    def decide(self, bands: Iterable[tuple[tuple[Any, ...], Planes]]) -> _Decided:
        """From `bands()`, which a caller may read on the way, and so spare a pass."""
        threshold = statistics.median(view.cleanup.threshold for view in self.views)
        labels, certainty = np.empty(self.shape, np.uint8), np.empty(self.shape, np.uint16)
        expected = np.zeros(max(self.views[0].shape[-1] - 1, 1))
        for place, planes in bands:
            likeliest, chance, background = contest(planes)
            wins = chance > threshold / (1 - threshold) * background
            labels[place] = likeliest * wins
            certainty[place] = np.where(wins, chance, background) * CERTAIN + 0.5
            expected += planes[-len(expected) :].sum((1, 2))
        for label in range(1, len(expected) + 1):
            self._remove_components(label, labels, certainty)
        return _Decided(labels, certainty, expected)

    def _remove_components(
        self,
        label: int,
        labels: UInt8[np.ndarray, "*shape"],
        certainty: UInt16[np.ndarray, "*shape"],
    ) -> None:
        """An ensemble removes what more than half of its members would."""
        single = statistics.median_low(label in view.cleanup.single for view in self.views)
        smallest = statistics.median_low(
            sum(view.cleanup.smallest[label - 1 : label]) * self.working_pixel(view)
            for view in self.views
        )
        if not (single or smallest):
            return
        box, numbers, sizes = label_components(labels == label)
        dropped = (sizes > 0) & (sizes < max(smallest, single * sizes.max()))
        for part in _parts(numbers.shape) if dropped.any() else ():
            gone = dropped[numbers[part]]
            labels[box][part][gone] = 0
            certainty[box][part][gone] ^= CERTAIN  # one minus it

    @functools.cached_property
    def _totals(self) -> tuple[np.ndarray, np.ndarray]:
        """Each foreground class's pixels, and the sum of their probabilities."""
        count = len(self._decided.expected_pixels) + 1
        pixels, right = np.zeros(count, int), np.zeros(count)
        for part in _parts(self.shape):
            labels = self.labels[part].ravel()
            # By runs of one label, which are far fewer than the pixels.
            starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
            sums = np.add.reduceat(self.certainty[part].ravel(), starts, dtype=np.int64)
            np.add.at(pixels, labels[starts], np.diff(starts, append=len(labels)))
            np.add.at(right, labels[starts], sums / CERTAIN)
        return pixels[1:], right[1:]


def spacing_for(shape: Shape, spacing: Sequence[float]) -> tuple[float, ...]:
    """One length stands for all axes."""
    steps = tuple(map(float, np.ravel(spacing)))
    if len(steps) not in (1, len(shape)) or not all(0 < mm < math.inf for mm in steps):
        raise UserError(f"The spacing must be the mm along each of {len(shape)} axes, not {steps}.")
    return steps * (len(shape) // len(steps))


def contest(planes: Planes) -> tuple[UInt8[np.ndarray, "rows columns"], Plane, Plane]:
    """The likeliest foreground class, its probability, and the background's."""
    if len(planes) == 1:
        return np.ones(planes[0].shape, np.uint8), planes[0], 1 - planes[0]
    highest = planes[1:].max(0)
    # NumPy's argmax is slow along the first axis. Of equals, this too gives the first.
    ranks = np.arange(len(planes) - 1, 0, -1, dtype=np.uint8)[:, None, None]
    best = ((planes[1:] == highest) * ranks).max(0)
    return ranks[0] - best + 1, highest, planes[0]


def entropy(planes: Planes) -> Plane:
    """Over its largest possible value."""
    classes = np.concatenate([1 - planes, planes]) if len(planes) == 1 else planes
    terms = classes * np.log(np.maximum(classes, 1e-30))
    return np.clip(terms.sum(0) / -math.log(len(classes)), 0, 1)


def _parts(shape: Shape) -> list[slice]:
    step = max(_PIXELS_AT_ONCE // math.prod(shape[1:]), 1)
    return [slice(top, top + step) for top in range(0, shape[0], step)]
