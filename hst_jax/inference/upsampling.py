"""Logits at the working resolution, read row by row as probabilities at another."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, Float32

from hst_jax.data.working import Shape
from hst_jax.inference.windows import Band
from hst_jax.runs.cleanup import Cleanup

Planes = Float32[np.ndarray, "k rows columns"]  # the foreground's alone, or each class's


class View(NamedTuple):
    """The logits of one model under one flip."""

    bands: Callable[[], Iterable[Band]]  # each call starts anew, and may run the model again
    shape: Shape  # of a working slice's logits: rows, columns, k
    cleanup: Cleanup = Cleanup()

    @classmethod
    def of(cls, logits: Float[np.ndarray, "rows columns k"]) -> "View":
        return cls(lambda: [logits], logits.shape)


class Upsampler:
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
            self._held = np.ascontiguousarray(self._held)  # `take` would copy it at every call
            self._first += spent
        upper, mixed = (self._held.take(ends - self._first, 1) for ends in (above, below))
        mixed -= upper
        mixed *= self._shares[rows]
        mixed += upper
        lines = mixed.reshape(-1, mixed.shape[-1])
        wide = cv2.resize(lines, (self._width, len(lines)), interpolation=cv2.INTER_LINEAR)
        return _to_probabilities(wide.reshape(len(mixed), -1, self._width))


def _to_probabilities(logits: Planes) -> Planes:
    """In place, which halves the time."""
    if len(logits) == 1:
        with np.errstate(over="ignore"):
            np.exp(np.negative(logits, out=logits), out=logits)
        logits += 1
        return np.divide(1, logits, out=logits)
    logits -= logits.max(0)
    np.exp(logits, out=logits)
    logits /= logits.sum(0)
    return logits
