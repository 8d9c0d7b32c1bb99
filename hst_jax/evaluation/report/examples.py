"""The report's cases: which to show, which of their slices, and how."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image
from jaxtyping import UInt8

from hst_jax.data.working import in_plane, thick_axis
from hst_jax.evaluation.cases import Case, Row, resize_labels
from hst_jax.io.images import as_picture
from hst_jax.io.overlay import GREEN, RED, Colour, Picture, class_colours, paint, to_bytes
from hst_jax.io.scans import Scan
from hst_jax.labels import IGNORE

Plane = UInt8[np.ndarray, "H W"]

_EXAMPLES_OF_A_KIND = 3
_PICTURE_SIDE = 400
_CANVAS = 38  # the grey that stands in for an image that was not given


class Slice(NamedTuple):
    """Both masks at the report's size, in true proportions."""

    title: str
    axis: int
    number: int
    truth: Plane
    labels: Plane


class Example(NamedTuple):
    row: Row
    slices: dict[str, dict[str, bytes]]  # JPEG files, by the slice's title and by what they show


def choose_examples(dice: Sequence[float]) -> dict[str, list[int]]:
    """The indices of the worst, median and best cases that have a score. None is shown twice."""
    order = [i for i in np.argsort(dice, kind="stable").tolist() if not np.isnan(dice[i])]
    count = min(_EXAMPLES_OF_A_KIND, max(1, len(order) // 3))
    if len(order) < 3:
        return dict(zip(("Worst", "Best"), ([index] for index in order), strict=False))
    middle = (len(order) - count) // 2
    return {
        "Worst": order[:count],
        "Median": order[middle : middle + count],
        "Best": order[::-1][:count],
    }


def telling_slices(case: Case, spacing: Sequence[float] | None) -> list[Slice]:
    """A picture itself. Of a volume, the slices with the most truth and with the most error."""
    steps = np.array(spacing or [1] * case.truth.ndim)
    axis = thick_axis(spacing) or 0
    lengths = in_plane((steps * case.own_shape).tolist(), axis)
    shape = tuple(max(1, round(side * _PICTURE_SIDE)) for side in lengths / lengths.max())
    masks = case.truth, case.scored_labels()
    if len(steps) == 2:
        return [Slice("", 0, 0, *(resize_labels(mask, shape) for mask in masks))]

    truth, labels = (np.moveaxis(mask, axis, 0) for mask in masks)
    counts = [
        (np.count_nonzero(true), np.count_nonzero(true != ours))
        for true, ours in zip((plane * (plane != IGNORE) for plane in truth), labels, strict=True)
    ]
    reasons: dict[int, list[str]] = {}
    for reason, pixels in zip(("most truth", "most error"), np.transpose(counts), strict=True):
        if pixels.any():
            reasons.setdefault(int(pixels.argmax()), []).append(reason)
    return [
        Slice(
            f"slice {index + 1} of {len(truth)}: {' and '.join(own)}",
            axis,
            index,
            resize_labels(truth[index], shape),
            resize_labels(labels[index], shape),
        )
        for index, own in reasons.items()
    ]


def draw_example(scan: Scan | None, slices: Sequence[Slice], row: Row, classes: int) -> Example:
    pictures = {}
    for each in slices:
        panels = _panels(_backdrop(scan, each), each.truth, each.labels, classes)
        # Where the rows run towards the head, it goes on top.
        pictures[each.title] = {
            name: _jpeg(panel[::-1] if each.axis else panel) for name, panel in panels.items()
        }
    return Example(row, pictures)


def _backdrop(scan: Scan | None, shown: Slice) -> Picture:
    if scan is None:
        return np.full((*shown.truth.shape, 3), _CANVAS, np.uint8)
    image = np.ascontiguousarray(scan.shown(shown.number, shown.axis))
    method = cv2.INTER_AREA if image.shape[1] > shown.truth.shape[1] else cv2.INTER_LINEAR
    small = cv2.resize(image, shown.truth.shape[::-1], interpolation=method)
    return to_bytes(as_picture(small).clip(0, 1))


def _panels(image: Picture, truth: Plane, labels: Plane, classes: int) -> dict[str, Picture]:
    """Several classes need their own colours, or mix-ups would hide; so the masks stand apart."""
    if classes == 2:
        # The truth's line is wider, so that it still shows where the prediction's lies on it.
        return {"": paint(paint(image, truth == 1, GREEN, weight=2), labels == 1, RED)}
    colours = class_colours(classes)
    wrong = (truth != labels) & (truth != IGNORE)
    return {
        "truth": _filled(image, truth, colours),
        "prediction": _filled(image, labels, colours),
        "error": _filled(image, wrong.view(np.uint8), [GREEN, RED], opacity=1),
    }


def _filled(
    image: Picture, labels: Plane, colours: Sequence[Colour], opacity: float = 0.55
) -> Picture:
    inside, picture = (labels > 0) & (labels != IGNORE), image.copy()
    picture[inside] = (1 - opacity) * image[inside] + opacity * np.array(colours)[labels[inside]]
    return picture


def _jpeg(picture: Picture) -> bytes:
    file = io.BytesIO()
    PIL.Image.fromarray(picture).save(file, "JPEG", quality=88, subsampling=0)
    return file.getvalue()
