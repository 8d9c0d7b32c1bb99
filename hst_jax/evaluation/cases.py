"""One case's truth and prediction, and the row of scores that they give."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from scipy import ndimage

from hst_jax.data.working import Shape
from hst_jax.evaluation.protocols import Scoring
from hst_jax.labels import IGNORE
from hst_jax.metrics import maps, mean_over_cases
from hst_jax.metrics.boxes import Box
from hst_jax.metrics.calibration import Bins
from hst_jax.metrics.lesions import match_lesions
from hst_jax.metrics.overlap import Counts, count_pixels, overlap_scores
from hst_jax.metrics.surface import surface_scores

Labels = UInt8[np.ndarray, "*shape"]
Row = dict[str, Any]

JACCARD_THRESHOLD = 0.65  # of the ISIC 2018 challenge
LESION_COUNTS = ("lesions_found", "lesions_missed", "false_alarms")


@dataclasses.dataclass(frozen=True)
class Case:
    """A picture or a volume. All arrays are at the scoring size."""

    truth: Labels
    labels: Labels
    own_shape: Shape  # of the truth's file
    calibration: Bins | None = None  # None where only masks are known
    probability: Float[np.ndarray, "*shape"] | None = None  # only the pranet protocol reads it

    def scored_labels(self) -> Labels:
        """The prediction, less the pixels that the truth ignores."""
        return self.labels * (self.truth != IGNORE) if self.truth.max() == IGNORE else self.labels


def resize_labels(labels: Labels, shape: Shape) -> UInt8[np.ndarray, "*resized"]:
    if labels.shape == shape:
        return labels
    return cv2.resize(labels, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def class_suffixes(class_names: Sequence[str]) -> list[str]:
    """What follows a metric's name in each foreground class's column."""
    return [""] if len(class_names) == 2 else [f"_{name}" for name in class_names[1:]]


def score_case(
    case: Case, class_names: Sequence[str], scoring: Scoring, spacing: Sequence[float] | None
) -> Row:
    """Means over the foreground classes, then each class's own scores and counts.

    Lists in the row are for the figures of the whole set, and stay out of per_image.csv.
    """
    truth, labels, suffixes = case.truth, case.scored_labels(), class_suffixes(class_names)
    step = np.multiply(spacing, case.own_shape) / truth.shape if spacing else 1.0
    boxes = zip(
        *(ndimage.find_objects(each, len(suffixes)) for each in (labels, truth)), strict=True
    )
    row: Row = {}
    for label, (suffix, own) in enumerate(zip(suffixes, boxes, strict=True), start=1):
        box = _around(filter(None, own)) or (slice(0),) * truth.ndim
        masks = labels[box] == label, truth[box] == label
        counts = count_pixels(*masks)
        scores: Row = {name: float(value) for name, value in overlap_scores(*counts).items()}
        scores |= surface_scores(*masks, step, scoring.tolerance, scoring.hd95_rule, truth.shape)
        scores["thresholded_jaccard"] = scores["iou"] * (scores["iou"] >= JACCARD_THRESHOLD)
        scores |= counts._asdict() | dict(zip(LESION_COUNTS, match_lesions(*masks), strict=True))
        row |= {name + suffix: value for name, value in scores.items()}
    row |= {count: sum(row[count + suffix] for suffix in suffixes) for count in LESION_COUNTS}
    if not scoring.rewards_empty:
        row = with_class_means(row, class_names, scoring)
    if scoring.protocol == "pranet":
        row |= _score_map(case)
    if case.calibration is not None:
        row["calibration"] = case.calibration.tolist()
    area = sum(row[f"true_positive{each}"] + row[f"false_negative{each}"] for each in suffixes)
    row["truth_share"] = area / truth.size
    digest = hashlib.sha256(f"{truth.shape}".encode())
    digest.update(np.ascontiguousarray(truth).data)
    row["truth_digest"] = f"sha256:{digest.hexdigest()[:16]}"
    return row


def _around(boxes: Iterable[Box]) -> Box:
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*boxes, strict=True)
    )


def with_class_means(row: Row, class_names: Sequence[str], scoring: Scoring) -> Row:
    """A class that truth and prediction both lack has no scores, and stays out of the means."""
    row, suffixes = dict(row), class_suffixes(class_names)
    for suffix in suffixes:
        if not any(row[count + suffix] for count in Counts._fields):
            row |= {metric + suffix: math.nan for metric in scoring.metrics}
    for metric in scoring.metrics:
        row[metric] = mean_over_cases(row[metric + suffix] for suffix in suffixes)
    return row


def _score_map(case: Case) -> Row:
    known, truth = case.truth != IGNORE, case.truth == 1
    probability = case.labels if case.probability is None else case.probability
    levels = maps.stretch(np.where(known, probability, probability.min()).astype(float))
    values = np.where(known, levels / 255, 0)
    curves = maps.threshold_curves(levels[known], truth[known])
    e_curve = curves.pop("e_measure")
    return {
        **{name: float(curve.mean()) for name, curve in curves.items()},
        "s_measure": maps.s_measure(values, truth),
        "weighted_f": maps.weighted_f_measure(values, truth),
        "mean_e_measure": float(e_curve.mean()),
        "mae": float(np.abs(values - truth).sum() / max(known.sum(), 1)),
        "e_curve": e_curve.tolist(),
    }


def with_max_e_measure(rows: Sequence[Row]) -> list[Row]:
    """Add each image's E-measure at the one threshold that is best for the whole set."""
    best = int(np.mean([row["e_curve"] for row in rows], axis=0).argmax())
    return [{**row, "max_e_measure": row["e_curve"][best]} for row in rows]
