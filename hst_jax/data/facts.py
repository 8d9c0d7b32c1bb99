"""Plain numbers about the training cases, from which the plan is made."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8

from hst_jax.config.plan import DEVIATIONS, Plan
from hst_jax.console import track
from hst_jax.data.dataset import Sample
from hst_jax.data.working import as_slices, in_plane, slicing_axis, standard_window, thick_axis
from hst_jax.io.volumes.volume import viewing_axis
from hst_jax.labels import IGNORE
from hst_jax.parallel import in_parallel

_CASES = (8, 32)  # measured: the fewest, and the most
_PIXELS = 400_000_000  # beyond which the fewest must do
_SLICES = 4  # of each class in a volume, on which shrinking is tried
_GRIDS = tuple(round(8 * 2 ** (step / 2)) for step in range(19))  # cells along the longer side
_CASES_A_CLASS = 4
_AIR = -400  # HU; no other scan has values so far below zero
_CONSISTENT = 0.9  # the share of cases that makes a rule
_UPRIGHT = 0.3  # unevenly lit retinas reach 0.2
_ASIDE = 0.04  # of the image; a smaller offset tells no side


class Channel(NamedTuple):
    modality: str  # "CT" also where only the values say so
    is_8_bit: bool
    window: tuple[float, float]  # the foreground's 0.5th and 99.5th percentiles, over the set
    deviation: float  # of the median case
    reach: float  # how many deviations the foreground's 99.5th percentile lies above the mean
    is_calibrated: bool  # standardising would not make the foreground's values agree much better


@dataclasses.dataclass(frozen=True)
class Facts:
    cases: int
    is_volume: bool
    axis: int  # along which volumes are sliced
    as_acquired: bool  # their thick slices lie along differing axes, which each then keeps
    slices: int  # in all
    spacing: tuple[float, ...]  # the median in a slice, in mm; none unless every case has one
    slice_distance: float  # in pixels; 0 for pictures
    shape: tuple[float, ...]  # of the median slice, at that spacing
    channels: tuple[Channel, ...]
    kept: tuple[float, ...]  # for each of _GRIDS, the worst class's Dice with its shrunk self
    thickness: float  # of the thickest class, as a share of the slice's longer side
    sided: tuple[bool, bool]  # whether mirroring the rows, or the columns, would misplace a class
    is_upright: bool  # the images share a top and a bottom

    def kept_at(self, cells: float) -> float:
        """What remains of the truth on a grid with so many cells along its longer side."""
        return float(np.interp(np.log(cells), np.log(_GRIDS), self.kept))

    def cells_for(self, dice: float) -> float:
        """The coarsest grid that keeps so much of the truth."""
        enough = (cells for cells, kept in zip(_GRIDS, self.kept, strict=True) if kept >= dice)
        return min(next(enough, math.inf), max(self.shape))


class _Outline(NamedTuple):
    """Of one class in one case."""

    kept: Float[np.ndarray, " grids"]
    thickness: float
    centre: Float[np.ndarray, "2"]  # from the slice's middle, as shares of its sides


class _Measured(NamedTuple):
    modalities: list[str]
    is_8_bit: bool
    foreground: Float[np.ndarray, "values channels"]
    windows: Float[np.ndarray, "channels 2"]  # that would standardise it
    thumbnail: Float[np.ndarray, "16 16"]
    outlines: dict[int, _Outline]


def measure(samples: Sequence[Sample], axis: int | None = None) -> Facts:
    """`axis` is that of the thickest slices, unless it is given."""
    chosen = _representatives(samples)
    is_volume = len(chosen[0].shape) == 3
    thick = [each for sample in samples if (each := thick_axis(sample.spacing())) is not None]
    as_acquired = axis is None and len(set(thick)) > 1
    if axis is None:
        axis = statistics.mode(thick) if 2 * len(thick) > len(samples) else 0
        if is_volume and not any(sample.spacing() for sample in samples):  # bare arrays
            axis = viewing_axis(np.median([s.shape for s in samples], 0).astype(int).tolist())
    slicing = Plan(axis=axis * is_volume, as_acquired=as_acquired)

    def axis_of(sample: Sample) -> int:
        return slicing_axis(sample.shape, sample.spacing(), slicing)

    def slices_first(sample: Sample, values: Sequence[float]) -> list[float]:
        return [values[axis_of(sample)] if is_volume else 1, *in_plane(values, axis_of(sample))]

    is_spaced = all(sample.spacing() for sample in samples)
    shapes = np.array([slices_first(sample, sample.shape) for sample in samples])
    steps = np.ones(shapes.shape)
    if is_spaced:
        steps = np.array([slices_first(sample, sample.spacing() or ()) for sample in samples])
    step = np.median(steps, 0)

    largest = max(math.prod(sample.shape) for sample in chosen)
    results = in_parallel(lambda sample: _measure(sample, axis_of(sample)), chosen, largest)
    cases = list(track(results, "Measuring the data", len(chosen)))
    labels = sorted({label for case in cases for label in case.outlines})
    classes = [[case.outlines[n] for case in cases if n in case.outlines] for n in labels]
    kept = [np.mean([outline.kept for outline in own], 0) for own in classes]
    widths = [np.median([outline.thickness for outline in own]) for own in classes]
    return Facts(
        cases=len(samples),
        is_volume=is_volume,
        axis=slicing.axis,
        as_acquired=as_acquired,
        slices=int(shapes[:, 0].sum()),
        spacing=tuple(step[1:].tolist()) if is_spaced else (),
        slice_distance=float(step[0] / step[1:].min()) if is_volume else 0.0,
        shape=tuple(np.median(shapes * steps / step, 0)[1:].tolist()),
        channels=tuple(_channel(cases, n) for n in range(max(len(c.windows) for c in cases))),
        kept=tuple(np.min([np.ones(len(_GRIDS)), *kept], 0).tolist()),
        thickness=float(max(widths, default=1)),
        sided=(_is_sided(cases, labels, 0), _is_sided(cases, labels, 1)),
        is_upright=is_volume or _are_upright(np.array([case.thumbnail for case in cases])),
    )


def _representatives(samples: Sequence[Sample]) -> list[Sample]:
    """Evenly spread over the labelled cases, with a few at least for each class."""
    pixels = np.array([sample.class_pixels for sample in samples])[:, 1:]
    labelled = np.flatnonzero(pixels.any(1)) if pixels.any() else np.arange(len(samples))
    affordable = _PIXELS // np.mean([math.prod(sample.shape) for sample in samples])
    chosen = set(_spread(labelled, int(np.clip(affordable, *_CASES))))
    for column in pixels.T:
        if column.any() and np.count_nonzero(column[list(chosen)]) < _CASES_A_CLASS:
            chosen.update(_spread(np.flatnonzero(column), _CASES_A_CLASS))
    return [samples[index] for index in sorted(chosen)]


def _spread(items: Shaped[np.ndarray, " n"], count: int) -> list[int]:
    places = (np.arange(count) + 0.5) * len(items) / count
    return items[np.unique(places.astype(int))].tolist()


def _measure(sample: Sample, axis: int) -> _Measured:
    scan, mask = sample.scan(), as_slices(sample.mask(), axis)
    values = np.moveaxis(scan.values, axis, 0)
    thinned = (slice(None), *[slice(None, None, -(-max(mask.shape[1:]) // _GRIDS[-1]))] * 2)
    values, mask = values[thinned], mask[thinned]
    channels = range(values.shape[-1])
    present = [n for n, pixels in enumerate(sample.class_pixels) if n and pixels]
    labelled = (mask > 0) & (mask != IGNORE)
    foreground = values[labelled] if labelled.any() else values[0, 0]
    has_air = [values[..., n].min() < _AIR for n in channels]
    told = itertools.zip_longest(has_air, scan.modalities, fillvalue="")
    middle = values[len(values) // 2, ..., 0].astype(np.float32)
    is_signed = not (scan.raster and scan.raster.inverted)
    return _Measured(
        modalities=[str(name) or "CT" * bool(air and is_signed) for air, name in told],
        is_8_bit=values.dtype.itemsize == 1,
        foreground=foreground[_spread(np.arange(len(foreground)), 4000)].astype(float),
        windows=np.array([standard_window(values[..., n]) for n in channels]),
        thumbnail=cv2.resize(middle, (16, 16), interpolation=cv2.INTER_AREA),
        outlines={n: outline for n in present if (outline := _outline(mask == n))},
    )


def _outline(mask: Bool[np.ndarray, "slices rows columns"]) -> _Outline | None:
    if not mask.any():
        return None
    planes = mask[_spread(np.flatnonzero(mask.any((1, 2))), _SLICES)]
    sides = np.array(mask.shape[1:])
    kept = np.ones(len(_GRIDS))
    for index, cells in enumerate(_GRIDS):
        if cells >= sides.max() or (index and kept[index - 1] > 0.995):
            break
        shrunk = np.array([_through_grid(plane.astype(np.uint8), cells) for plane in planes])
        both, either = np.count_nonzero(shrunk & planes), np.count_nonzero([shrunk, planes])
        kept[index] = 2 * both / either
    edges = sum(np.count_nonzero(np.diff(planes, axis=axis)) for axis in (1, 2))
    area = np.count_nonzero(planes)
    thickness = min(4 * area / max(edges, 1) / sides.max(), 1)  # a square's side, or twice a line's
    profiles = (mask.sum((0, 2)), mask.sum((0, 1)))
    centre = [np.average(np.arange(len(each)) + 0.5, weights=each) for each in profiles]
    return _Outline(kept, float(thickness), centre / sides - 0.5)


def _through_grid(plane: UInt8[np.ndarray, "h w"], cells: int) -> Bool[np.ndarray, "h w"]:
    size = plane.shape[::-1]
    grid = [max(round(side * cells / max(size)), 1) for side in size]
    return cv2.resize(cv2.resize(plane * 255, grid, interpolation=cv2.INTER_AREA), size) > 127


def _channel(cases: list[_Measured], channel: int) -> Channel:
    """A grey picture among RGB ones stands for each colour."""
    values = [case.foreground[:, channel % len(case.windows)] for case in cases]
    low, high = np.array([case.windows[channel % len(case.windows)] for case in cases]).T
    means = np.array([each.mean() for each in values])
    as_stored, standardised = means / np.median(high - low), (means - low) / (high - low)
    deviations = (high - low) / (2 * DEVIATIONS)
    peaks = [np.percentile(each, 99.5) for each in values] - (high + low) / 2
    names = [case.modalities[channel % len(case.windows)] for case in cases]
    return Channel(
        modality=max(sorted(set(names)), key=names.count),
        is_8_bit=all(case.is_8_bit for case in cases),
        window=tuple(np.percentile(np.concatenate(values), (0.5, 99.5)).tolist()),
        deviation=float(np.median(deviations)),
        reach=float(np.percentile(peaks / deviations, 90)),
        is_calibrated=bool(0.8 * as_stored.std() <= standardised.std()),
    )


def _is_sided(cases: list[_Measured], labels: list[int], axis: int) -> bool:
    """A class keeps to one side of the middle, or of another class.

    Among several classes a few cases suffice, as a needless rule costs less than a missing one.
    """
    fewest = 1 if len(labels) > 1 else min(_CASES_A_CLASS, len(cases))
    places = np.full((len(cases), len(labels) + 1), np.nan)
    places[:, -1] = 0
    for row, case in zip(places, cases, strict=True):
        for label, outline in case.outlines.items():
            row[labels.index(label)] = outline.centre[axis]
    for first, second in itertools.combinations(places.T, 2):
        offsets = (first - second)[~np.isnan(first - second)]
        is_telling = len(offsets) >= fewest and abs(np.median(offsets)) > _ASIDE
        if is_telling and max(np.mean(offsets > 0), np.mean(offsets < 0)) >= _CONSISTENT:
            return True
    return False


def _are_upright(thumbnails: Float[np.ndarray, "n 16 16"]) -> bool:
    """Top and bottom differ in the same way in most images, and by more than uneven light does."""
    flat = thumbnails.reshape(len(thumbnails), -1)
    tilts = flat - thumbnails[:, ::-1].reshape(flat.shape)
    strength = tilts.std(1) / (flat.std(1) + 1e-9)
    tilts /= np.linalg.norm(tilts, axis=1, keepdims=True) + 1e-9
    likeness = (tilts * (tilts.sum(0) - tilts)).sum(1) / max(len(tilts) - 1, 1)
    return bool(np.median(likeness * strength) > _UPRIGHT)
