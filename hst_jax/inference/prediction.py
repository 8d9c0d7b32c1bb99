"""What a model says about one case."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Float16, Float32, UInt8
from scipy import special

from hst_jax.data.working import Shape, in_plane
from hst_jax.inference.windows import Band

Planes = Float32[np.ndarray, "k rows columns"]  # the foreground's alone, or each class's

_VALUES_AT_ONCE = 2**21


class View(NamedTuple):
    """The logits of one model under one flip."""

    bands: Callable[[], Iterable[Band]]  # each call starts anew, and may run the model again
    shape: Shape  # of a working slice's logits: rows, columns, k

    @classmethod
    def of(cls, logits: Float[np.ndarray, "rows columns k"]) -> "View":
        return cls(lambda: [logits], logits.shape)


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Logits at the working resolution, read out at `shape`: a picture's, or a volume's."""

    views: Sequence[View]
    shape: Shape
    axis: int = 0  # along which a volume was sliced

    def at(self, shape: Shape) -> "Prediction":
        return self if shape == self.shape else dataclasses.replace(self, shape=shape)

    def bands(self) -> Iterator[tuple[tuple[Any, ...], Planes]]:
        """The views' mean probabilities piece by piece, each after its index into `shape`."""
        height, width = in_plane(self.shape, self.axis).tolist()
        readers = [_Upsampler(view, height, width) for view in self.views]
        step = max(_VALUES_AT_ONCE // (width * self.views[0].shape[-1]), 1)
        for index in range(self.shape[self.axis] if len(self.shape) == 3 else 1):
            for top in range(0, height, step):
                rows = slice(top, min(top + step, height))
                total = _probabilities(readers[0].read(index, rows))
                for reader in readers[1:]:
                    total += _probabilities(reader.read(index, rows))
                place: list[Any] = [rows, slice(None)]
                place[self.axis : self.axis] = [index] * (len(self.shape) - 2)
                yield tuple(place), total / len(readers) if readers[1:] else total

    @property
    def labels(self) -> UInt8[np.ndarray, "*shape"]:
        """A probability above 0.5 for one foreground class, and the largest for more."""
        return self._decided[0]

    @property
    def certainty(self) -> Float16[np.ndarray, "*shape"]:
        """The probability of each pixel's label."""
        return self._decided[1]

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
            classes = np.concatenate([1 - planes, planes]) if len(planes) == 1 else planes
            whole[place] = np.clip(special.entr(classes).sum(0) / np.log(len(classes)), 0, 1)
        return whole

    @property
    def confidence(self) -> float:
        """The chosen class's mean probability over the predicted foreground.

        An empty mask is as sure as its least sure pixel, so that a near miss ranks as doubtful.
        """
        chosen = self.certainty[self.labels > 0]
        return float(chosen.mean(dtype=np.float64) if chosen.size else self.certainty.min())

    @functools.cached_property
    def _decided(self) -> tuple[np.ndarray, np.ndarray]:
        labels, certainty = np.empty(self.shape, np.uint8), np.empty(self.shape, np.float16)
        for place, planes in self.bands():
            labels[place], certainty[place] = decide(planes)
        return labels, certainty


def decide(
    planes: Planes,
) -> tuple[UInt8[np.ndarray, "rows columns"], Float32[np.ndarray, "rows columns"]]:
    """The labels and their probabilities. NumPy's argmax is slow along the first axis."""
    if len(planes) == 1:
        return (planes[0] > 0.5).view(np.uint8), np.maximum(planes[0], 1 - planes[0])
    highest = planes.max(0)
    labels = np.zeros(highest.shape, np.uint8)
    for label in reversed(range(len(planes))):
        np.copyto(labels, label, where=planes[label] == highest)
    return labels, highest


def _probabilities(logits: Planes) -> Planes:
    if len(logits) == 1:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-logits))
    powers = np.exp(logits - logits.max(0))
    return powers / powers.sum(0)


class _Upsampler:
    """Bilinear, with half-pixel centres and no antialiasing. Rows must be read in order."""

    def __init__(self, view: View, height: int, width: int) -> None:
        self._bands, self._rows, self._width = iter(view.bands()), view.shape[0], width
        places = ((np.arange(height) + 0.5) * self._rows / height - 0.5).clip(0, self._rows - 1)
        self._above = places.astype(int)
        self._below = np.minimum(self._above + 1, self._rows - 1)
        self._shares = (places - self._above).astype(np.float32)[:, None]
        self._held = np.empty((view.shape[2], 0, view.shape[1]), np.float32)
        self._first = 0  # the number of the first row held, counting through all slices

    def read(self, index: int, rows: slice) -> Planes:
        above, below = (index * self._rows + ends[rows] for ends in (self._above, self._below))
        while self._first + self._held.shape[1] <= below[-1]:
            spent = min(above[0] - self._first, self._held.shape[1])
            band = np.moveaxis(next(self._bands), -1, 0)
            self._held = np.concatenate([self._held[:, spent:], band], 1, dtype=np.float32)
            self._first += spent
        upper, lower = (self._held.take(ends - self._first, 1) for ends in (above, below))
        mixed = upper + self._shares[rows] * (lower - upper)
        lines = mixed.reshape(-1, mixed.shape[-1])
        wide = cv2.resize(lines, (self._width, len(lines)), interpolation=cv2.INTER_LINEAR)
        return wide.reshape(len(mixed), -1, self._width)
