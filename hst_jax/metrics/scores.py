"""The public scores of one case. `dice` describes the arguments that all of them share."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hst_jax.metrics.label_maps import class_masks
from hst_jax.metrics.lesions import MATCH_IOU, LesionCounts, match_lesions
from hst_jax.metrics.overlap import count_pixels, overlap_scores
from hst_jax.metrics.surface import surface_scores

Classes = Iterable[int] | None
Spacing = float | Sequence[float] | np.ndarray


def dice(
    prediction: ArrayLike, truth: ArrayLike, *, classes: Classes = None, ignore: int | None = None
) -> float:
    """The Dice coefficient, 2 TP / (2 TP + FP + FN), as the mean over the foreground classes.

    Args:
        prediction: one image (height, width) or one volume (depth, height, width), as a NumPy or
            JAX array. It is a binary mask (bool, 0/1 or 0/255), or a map of class numbers in which
            0 is the background. Three axes are never a batch: score each case on its own.
        truth: the same, of the same shape.
        classes: the class numbers to score, such as `[2]`. By default, all besides 0.
        ignore: the truth's value for pixels that count in neither array, such as 255.

    Returns:
        A class that both arrays lack is left out of the mean, and one that only one of them has
        scores 0. With no class left the score is NaN, which `mean_over_cases` leaves out.

    Raises:
        UserError: for probabilities or logits, unequal shapes, a binary mask against several
            classes, or 255 beside other values where neither `classes` nor `ignore` explains it.
    """
    return _overlap("dice", prediction, truth, classes, ignore)


def iou(
    prediction: ArrayLike, truth: ArrayLike, *, classes: Classes = None, ignore: int | None = None
) -> float:
    """Intersection over union (Jaccard), TP / (TP + FP + FN). The arguments are those of `dice`."""
    return _overlap("iou", prediction, truth, classes, ignore)


def precision(
    prediction: ArrayLike, truth: ArrayLike, *, classes: Classes = None, ignore: int | None = None
) -> float:
    """TP / (TP + FP), and 0 for a missed class. The arguments are those of `dice`."""
    return _overlap("precision", prediction, truth, classes, ignore)


def recall(
    prediction: ArrayLike, truth: ArrayLike, *, classes: Classes = None, ignore: int | None = None
) -> float:
    """TP / (TP + FN), and 0 for a false alarm. The arguments are those of `dice`."""
    return _overlap("recall", prediction, truth, classes, ignore)


def hd95(
    prediction: ArrayLike,
    truth: ArrayLike,
    *,
    spacing: Spacing = 1.0,
    rule: str = "medpy",
    classes: Classes = None,
    ignore: int | None = None,
) -> float:
    """The 95th percentile of the distances between two outlines, in the unit of `spacing`.

    A class that only one array has scores the array's diagonal.

    Args:
        prediction, truth, classes, ignore: as for `dice`. A volume of one slice is an image.
        spacing: the distance between pixels: one number, or one for each axis in the arrays' order.
        rule: "medpy" pools the distances of both directions. "monai" takes the larger of each
            direction's own percentile.
    """
    pairs = class_masks(prediction, truth, classes, ignore)
    return _mean(surface_scores(*pair, spacing, hd95_rule=rule)["hd95"] for pair in pairs)


def assd(
    prediction: ArrayLike,
    truth: ArrayLike,
    *,
    spacing: Spacing = 1.0,
    classes: Classes = None,
    ignore: int | None = None,
) -> float:
    """The average symmetric surface distance. The arguments are those of `hd95`."""
    pairs = class_masks(prediction, truth, classes, ignore)
    return _mean(surface_scores(*pair, spacing)["assd"] for pair in pairs)


def surface_dice(
    prediction: ArrayLike,
    truth: ArrayLike,
    *,
    tolerance: float = 2.0,
    spacing: Spacing = 1.0,
    classes: Classes = None,
    ignore: int | None = None,
) -> float:
    """The share of both outlines' pixels that lie near the other outline.

    Args:
        prediction, truth, spacing, classes, ignore: as for `hd95`.
        tolerance: the largest distance that is near, in the unit of `spacing`.
    """
    pairs = class_masks(prediction, truth, classes, ignore)
    return _mean(surface_scores(*p, spacing, tolerance)["surface_dice"] for p in pairs)


def lesion_counts(
    prediction: ArrayLike,
    truth: ArrayLike,
    *,
    iou: float = MATCH_IOU,
    classes: Classes = None,
    ignore: int | None = None,
) -> LesionCounts:
    """The lesions `found` and `missed`, and the `false_alarms`, summed over the classes.

    A lesion is a connected component of one class: 8 neighbours in 2D, and 26 in 3D. True and
    predicted ones are paired one to one, in as many pairs as there can be. Each pair is a lesion
    found; a true one left over is missed, unless it is a lone pixel, and a predicted one left
    over is a false alarm.

    Args:
        prediction, truth, classes, ignore: as for `dice`.
        iou: what the IoU of a pair must exceed. 0 asks for one shared pixel.
    """
    counts = [match_lesions(*pair, iou) for pair in class_masks(prediction, truth, classes, ignore)]
    return LesionCounts(*map(sum, zip((0, 0, 0), *counts, strict=True)))


def mean_over_cases(scores: Iterable[float], default: float = math.nan) -> float:
    """A set's figure, as `hst-jax eval` reports it and as validation chooses weights by it.

    Args:
        scores: one for each case. NaN, of a case that is rightly empty, is left out.
        default: the figure where no case has a score.
    """
    return _mean((score for score in scores if not math.isnan(score)), default)


def _mean(scores: Iterable[float], default: float = math.nan) -> float:
    listed = list(scores)
    return math.fsum(listed) / len(listed) if listed else default


def _overlap(
    name: str, prediction: ArrayLike, truth: ArrayLike, classes: Classes, ignore: int | None
) -> float:
    pairs = class_masks(prediction, truth, classes, ignore)
    return _mean(float(overlap_scores(*count_pixels(*pair))[name]) for pair in pairs)
