"""From an image as decoded to its labels, in array operations that an exported file can hold.

These are the steps of data/working.py, windows.py and prediction.py for lengths that are known only
when the file runs. `xp` is `jax.numpy`, or an ONNX graph with the same functions.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hst_jax.config.plan import DEVIATIONS, STANDARD
from hst_jax.inference.windows import OVERLAP, SIGMA
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import StoredWeights

Array = Any  # of `xp`
F32 = np.float32


@dataclasses.dataclass(frozen=True)
class RawModel:
    xp: Any
    network: Callable[[Array], Array]  # from a batch of the plan's input to logits
    each: Callable[[Callable[[Array], Array], Array], Array]  # as `jax.lax.map`
    stored: StoredWeights

    def labels(self, image: Array, spacing: Array = None) -> Array:
        """(H, W, C) to (H, W); or for a model of volumes, (D, H, W, C) to (D, H, W)."""
        xp, plan, volumes = self.xp, self.stored.plan, self.stored.volumes
        axes = [axis for axis in range(3) if axis != plan.axis] if volumes else [0, 1]
        lengths = [xp.size(image, axis) for axis in axes]
        order = (plan.axis, *axes)
        if volumes:
            values = self._channels(xp.transpose(image, (*order, 3)))
        else:
            values = self._channels(xp.reshape(image, (1, *lengths, xp.size(image, 2))))
        low, high = self._range(values, image.dtype)
        steps = [None if spacing is None else xp.take(spacing, axis, 0) for axis in axes]
        shape = [
            self._working_length(*each) for each in enumerate(zip(lengths, steps, strict=True))
        ]

        def labels_of(index: Array) -> Array:
            seen = xp.arange(2 * plan.context + 1) + (index - plan.context)
            slices = xp.take(values, xp.clip(seen, 0, xp.size(values, 0) - 1), 0)
            levels = self._levels(xp.clip((slices - low) / (high - low), 0, 1), shape)
            window = xp.reshape(xp.transpose(levels, (1, 2, 0, 3)), (1, *shape, -1))
            logits = self._by_windows(window, shape) if plan.crops else self.network(window)
            for axis in (2, 1):
                logits = self._linear(logits, axis, lengths[axis - 1])
            return self._decided(xp.take(logits, 0, 0))

        if not volumes:
            return labels_of(0)
        labels = self.each(labels_of, xp.arange(xp.size(values, 0)))
        return xp.transpose(labels, np.argsort(order).tolist())

    def _channels(self, stack: Array) -> Array:
        """Floats. For a picture, grey and RGB stand for each other."""
        xp, count = self.xp, len(self.stored.plan.intensity) or 3
        values = xp.asarray(stack, F32)
        if (self.stored.volumes and self.stored.plan.intensity) or count not in (1, 3):
            return values
        is_colour = xp.asarray(xp.size(stack, 3), np.int32) > 2
        colours = xp.take(values, xp.arange(3) * xp.asarray(is_colour, np.int32), 3)
        if count == 3:
            return colours
        return xp.reshape(xp.mean(colours, 3), (1, xp.size(stack, 1), -1, 1))

    def _range(self, values: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """What becomes 0, and what 1, in each channel."""
        xp = self.xp
        windows = [
            self._standard(xp.take(values, channel, 3)) if rule == STANDARD else rule
            for channel, rule in enumerate(self.stored.plan.intensity)
        ] or [self._shown(values, dtype)]
        low, high = (xp.asarray(ends, F32) for ends in zip(*windows, strict=True))
        return low, high

    def _standard(self, values: Array) -> tuple[Array, Array]:
        xp = self.xp

        def average(x: Array) -> Array:  # axis by axis: a float32 sum of millions goes astray
            return xp.mean(xp.mean(xp.mean(x, 2), 1), 0)

        def moments(weights: Array) -> tuple[Array, Array]:
            share = xp.maximum(average(weights), 1e-12)
            mean = average(values) / share  # what has no weight is 0
            apart = (values - mean) * weights
            return mean, xp.sqrt(average(apart * apart) / share)

        inside = moments(xp.asarray(xp.abs(values) > 0, F32))
        whole = moments(values * 0 + 1)
        is_blanked = inside[1] > 1e-6 * xp.abs(inside[0])
        mean, deviation = (xp.where(is_blanked, *pair) for pair in zip(inside, whole, strict=True))
        deviation = xp.where(deviation > 0, deviation, 1)
        return mean - DEVIATIONS * deviation, mean + self.stored.plan.reach * deviation

    def _shown(self, values: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """As io/images.py shows an array."""
        xp = self.xp
        if dtype == np.uint8 or self.stored.window:
            return (0, 255) if dtype == np.uint8 else (self.stored.window[0], self.stored.window[1])
        low, high = xp.min(values), xp.max(values)
        inner = xp.percentile(values, 0.5), xp.percentile(values, 99.5)
        rules = [((inner[1] > inner[0]) & (inner[1] - inner[0] < (high - low) / 8), inner)]

        def divides(step: int) -> Array:
            return xp.max(xp.abs(values - xp.rint(values / step) * step)) < 1e-9

        if dtype == np.uint16 and not self.stored.volumes:
            rules += [(divides(257), (0, 65535))]
        if dtype == F32 and not self.stored.volumes:
            rules += [((low > -1e-9) & (high < 255.001) & divides(1), (0, 255))]
            rules += [((low > -0.25) & (high < 1.25), (0, 1))]
        high = xp.where(high > low, high, low + 1)
        for applies, (first, last) in rules:
            low, high = xp.where(applies, first, low), xp.where(applies, last, high)
        return low, high

    def _working_length(self, axis: int, own: tuple[Array, Array]) -> Array:
        xp, plan, (length, mm) = self.xp, self.stored.plan, own
        if not plan.crops:
            return plan.shape[axis]
        zoom = plan.zoom
        if mm is not None:
            zoom = xp.where(mm > 0, mm / plan.spacing[axis], zoom)
        return xp.asarray(xp.maximum(xp.rint(xp.asarray(length, float) * zoom), 1), np.int64)

    def _levels(self, slices: Array, shape: list[Array]) -> Array:
        """Resized, and rounded as training stored them."""
        xp = self.xp
        for axis, length in enumerate(shape, 1):
            shrinks = xp.asarray(xp.size(slices, axis), F32) > xp.asarray(length, F32)
            slices = xp.where(
                shrinks, self._area(slices, axis, length), self._linear(slices, axis, length)
            )
        white = 65535
        if not self.stored.plan.intensity:
            is_grey = xp.max(xp.max(slices, 3) - xp.min(slices, 3)) < 1e-6
            white = xp.where(is_grey, xp.asarray(65535, F32), 255)
        return xp.rint(xp.clip(slices, 0, 1) * white) / white

    def _linear(self, x: Array, axis: int, length: Array) -> Array:
        """With half-pixel centres."""
        xp, old = self.xp, self.xp.asarray(self.xp.size(x, axis), F32)
        places = (self._counting(length) + 0.5) * (old / xp.asarray(length, F32)) - 0.5
        before = xp.floor(places)
        first, second = self._at(x, before, axis), self._at(x, before + 1, axis)
        return first + (second - first) * self._along(places - before, axis)

    def _area(self, x: Array, axis: int, length: Array) -> Array:
        """The mean over each new pixel: a difference of running sums, which costs one pass."""
        xp = self.xp
        scale = xp.asarray(xp.size(x, axis), F32) / xp.asarray(length, F32)
        sums = xp.cumsum(x, axis=axis)

        def up_to(edges: Array) -> Array:
            last = xp.clip(xp.floor(edges), 0, xp.asarray(xp.size(x, axis) - 1, F32))
            beyond = self._at(x, last, axis) * self._along(last + 1 - edges, axis)
            return self._at(sums, last, axis) - beyond

        counts = self._counting(length)
        return (up_to((counts + 1) * scale) - up_to(counts * scale)) / scale

    def _by_windows(self, image: Array, shape: list[Array]) -> Array:
        """One window at a time, so that the network's memory does not grow with the image."""
        xp, sides = self.xp, self.stored.plan.shape
        starts = [self._starts(*each) for each in zip(shape, sides, strict=True)]
        rows, columns = (xp.size(each, 0) for each in starts)

        def logits_of(number: Array) -> Array:
            window, row = image, number / columns  # of integers, so it rounds down
            for axis, own in enumerate((row, number - row * columns)):
                places = self._counting(sides[axis]) + xp.take(starts[axis], own, 0)
                inside = xp.asarray((places > -1) & (places < shape[axis]), F32)
                window = self._at(window, places, axis + 1) * self._along(inside, axis + 1)
            return self.network(xp.reshape(window, (1, *self.stored.plan.input_shape)))

        logits = self.each(logits_of, xp.arange(rows * columns))
        logits = xp.transpose(xp.reshape(logits, (rows, columns, *sides, -1)), (0, 2, 1, 3, 4))
        logits = xp.reshape(logits, (1, rows * sides[0], columns * sides[1], -1))
        for axis, each in enumerate(zip(starts, shape, sides, strict=True), 1):
            logits = self._stitched(logits, axis, *each)
        return logits

    def _starts(self, length: Array, side: int) -> Array:
        xp, spare = self.xp, self.xp.asarray(length, float) - side
        gaps = xp.maximum(xp.ceil(spare / (side * (1 - OVERLAP))), 0)
        spread = xp.rint(xp.asarray(xp.arange(gaps + 1), float) * (spare / xp.maximum(gaps, 1)))
        return xp.asarray(xp.where(gaps > 0, spread, xp.ceil(spare / 2)), F32)

    def _stitched(self, logits: Array, axis: int, starts: Array, length: Array, side: int) -> Array:
        """A pixel lies in its nearest window, and perhaps in the one before and the one after."""
        xp, places = self.xp, self._counting(length)
        last = xp.asarray(xp.size(starts, 0) - 1, F32)
        stride = xp.maximum(xp.max(starts), 1) / xp.maximum(last, 1)
        nearest = xp.clip(xp.rint((places - (side - 1) / 2) / stride), 0, last)
        total = weights = 0
        for number in (nearest - 1, nearest, nearest + 1):
            offsets = places - self._at(starts, number, 0)
            covers = (number > -1) & (number < last + 1) & (offsets > -1) & (offsets < side)
            distances = (offsets - (side - 1) / 2) / (SIGMA * side)
            bell = xp.exp(-0.5 * distances * distances) * xp.asarray(covers, F32)
            total += self._at(logits, number * side + offsets, axis) * self._along(bell, axis)
            weights += bell
        return total / self._along(weights, axis)

    def _decided(self, logits: Array) -> Array:
        """The threshold is a handicap in logits."""
        xp, classes = self.xp, len(self.stored.classes["names"])
        threshold = (self.stored.cleanup or Cleanup()).threshold
        handicap = math.log(threshold / (1 - threshold))
        if classes == 2:
            return xp.asarray(xp.take(logits, 0, 2) > handicap, np.uint8)
        handicaps = xp.asarray((handicap, *[0] * (classes - 1)), F32)
        return xp.asarray(xp.argmax(logits + handicaps, 2), np.uint8)

    def _counting(self, length: Array) -> Array:
        return self.xp.asarray(self.xp.arange(length), F32)

    def _at(self, x: Array, places: Array, axis: int) -> Array:
        """The edge stands in for what lies beyond it."""
        xp = self.xp
        inside = xp.clip(places, 0, xp.asarray(xp.size(x, axis) - 1, F32))
        return xp.take(x, xp.asarray(inside, np.int32), axis)

    def _along(self, values: Array, axis: int) -> Array:
        return self.xp.reshape(values, (-1, *[1] * (3 - axis)))
