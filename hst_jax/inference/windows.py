"""The one path from a case to its logits: overlapping windows, weighted towards their centres.

A whole image is the case of one window. Logits come in bands of rows, so that memory follows the
window and not the case.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32

from hst_jax.config.plan import Plan
from hst_jax.data.working import Levels, with_context
from hst_jax.inference.spilling import let_go
from hst_jax.io.images import as_fractions

Window = Float32[np.ndarray, "h w inputs"]
Band = Float[np.ndarray, "rows columns k"]
# From windows to their logits, in order. It reads ahead as far as it likes.
Network = Callable[[Iterable[Window]], Iterator[Float[np.ndarray, "h w k"]]]

OVERLAP = 0.25  # the least, as a share of the window
SIGMA = 1 / 8  # of the Gaussian weights, likewise


class Slices(NamedTuple):
    """Those of a case to predict."""

    levels: Levels
    indices: Sequence[int]


class _Span(NamedTuple):
    """Where a window lies along one axis."""

    of_slice: slice
    of_window: slice
    weights: Float32[np.ndarray, " length"]  # with the other windows', they add up to 1


def logit_bands(
    network: Network, plan: Plan, cases: Iterable[Slices]
) -> Iterator[tuple[int, Band]]:
    """Each case's number with its bands: slice after slice, from the top."""
    layouts: collections.deque[tuple[int, list[_Span], list[_Span]]] = collections.deque()

    def windows() -> Iterator[Window]:
        for number, (levels, indices) in enumerate(cases):
            rows, columns = map(_spans, levels.shape[1:3], plan.shape)
            for index in indices:
                layouts.append((number, rows, columns))
                seen = with_context(index, len(levels), plan)
                for row, column in itertools.product(rows, columns):
                    yield _cut(levels, seen, row, column, plan)
                    if column is columns[-1]:
                        let_go(levels)

    logits = network(windows())
    for first in logits:
        number, rows, columns = layouts.popleft()
        for band in _stitched(itertools.chain([first], logits), rows, columns):
            yield number, band


def window_count(levels: Levels, plan: Plan) -> int:
    """In one slice."""
    return math.prod(map(len, map(_spans, levels.shape[1:3], plan.shape)))


def _spans(length: int, side: int) -> list[_Span]:
    if length <= side:
        start = (side - length) // 2
        return [_Span(slice(0, length), slice(start, start + length), np.ones(length, np.float32))]
    count = math.ceil((length - side) / (side * (1 - OVERLAP))) + 1
    starts = np.rint(np.linspace(0, length - side, count)).astype(int).tolist()
    places = [slice(start, start + side) for start in starts]
    bell = np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (SIGMA * side)) ** 2)
    total = np.zeros(length)
    for place in places:
        total[place] += bell
    return [_Span(p, slice(0, side), (bell / total[p]).astype(np.float32)) for p in places]


def _cut(levels: Levels, seen: list[int], row: _Span, column: _Span, plan: Plan) -> Window:
    """Black beyond the slice's edges, as in training. A grey slice fills all three colours."""
    window = np.zeros((*plan.shape, len(seen), len(plan.intensity) or 3), np.float32)
    part = np.moveaxis(levels[seen, row.of_slice, column.of_slice], 0, 2)
    window[row.of_window, column.of_window] = as_fractions(part)
    return window.reshape(plan.input_shape)


def _stitched(
    logits: Iterator[Float[np.ndarray, "h w k"]], rows: list[_Span], columns: list[_Span]
) -> Iterator[Band]:
    """One slice. Rows are given out once no later window reaches them."""
    unfinished = None
    for row, below in itertools.zip_longest(rows, rows[1:]):
        strip = None
        for column, window in zip(columns, logits, strict=False):
            if strip is None:
                shape = (len(row.weights), columns[-1].of_slice.stop, window.shape[-1])
                strip = np.zeros(shape, np.float32)
            weights = np.outer(row.weights, column.weights)[..., None]
            strip[:, column.of_slice] += weights * window[row.of_window, column.of_window]
        assert strip is not None
        if unfinished is not None:
            strip[: len(unfinished)] += unfinished
        finished = below.of_slice.start - row.of_slice.start if below else len(strip)
        yield strip[:finished]
        unfinished = strip[finished:]
