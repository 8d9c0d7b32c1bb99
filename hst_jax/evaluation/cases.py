"""One image's truth and prediction, and the row of scores that they give."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from hst_jax.data.working import Shape
from hst_jax.evaluation.protocols import Scoring
from hst_jax.labels import IGNORE
from hst_jax.metrics import maps, mean_over_cases
from hst_jax.metrics.calibration import calibration_bins
from hst_jax.metrics.overlap import Counts, count_pixels, overlap_scores
from hst_jax.metrics.surface import surface_scores

Labels = UInt8[np.ndarray, "H W"]
Row = dict[str, Any]

JACCARD_THRESHOLD = 0.65  # of the ISIC 2018 challenge


@dataclasses.dataclass(frozen=True)
class Case:
    """All arrays are at the scoring size."""

    truth: Labels
    labels: Labels
    probabilities: Float[np.ndarray, "k H W"] | None  # None where only masks are known
    own_shape: Shape  # of the truth's file


def resize_labels(labels: Labels, shape: Shape) -> UInt8[np.ndarray, "rows columns"]:
    return cv2.resize(labels, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def class_suffixes(class_names: Sequence[str]) -> list[str]:
    """What follows a metric's name in each foreground class's column."""
    return [""] if len(class_names) == 2 else [f"_{name}" for name in class_names[1:]]


def score_case(
    case: Case, class_names: Sequence[str], scoring: Scoring, spacing: tuple[float, float] | None
) -> Row:
    """Means over the foreground classes, then each class's own scores and pixel counts.

    Lists in the row are for the figures of the whole set, and stay out of per_image.csv.
    """
    step = (1.0, 1.0)
    if spacing:
        step = tuple(np.multiply(spacing, case.own_shape) / case.truth.shape)
    labels = np.where(case.truth == IGNORE, 0, case.labels)
    row: Row = {}
    for label, suffix in enumerate(class_suffixes(class_names), start=1):
        scores = _score_class(labels, case.truth, label, scoring, step)
        row |= {name + suffix: value for name, value in scores.items()}
    if not scoring.rewards_empty:
        row = with_class_means(row, class_names, scoring)
    if scoring.protocol == "pranet":
        row |= _score_map(case)
    if case.probabilities is not None:
        row["calibration"] = calibration_bins(case.probabilities, case.truth).tolist()
    row["truth_share"] = float(np.mean((case.truth > 0) & (case.truth != IGNORE)))
    content = f"{case.truth.shape}".encode() + case.truth.tobytes()
    row["truth_digest"] = f"sha256:{hashlib.sha256(content).hexdigest()[:16]}"
    return row


def with_class_means(row: Row, class_names: Sequence[str], scoring: Scoring) -> Row:
    """A class that truth and prediction both lack has no scores, and stays out of the means."""
    row, suffixes = dict(row), class_suffixes(class_names)
    for suffix in suffixes:
        if not any(row[count + suffix] for count in Counts._fields):
            row |= {metric + suffix: math.nan for metric in scoring.metrics}
    for metric in scoring.metrics:
        row[metric] = mean_over_cases(row[metric + suffix] for suffix in suffixes)
    return row


def _score_class(
    labels: Labels, truth: Labels, label: int, scoring: Scoring, step: tuple[float, float]
) -> Row:
    masks = labels == label, truth == label
    counts = count_pixels(*masks)
    overlap = {name: float(value) for name, value in overlap_scores(*counts).items()}
    surface = surface_scores(*masks, step, scoring.tolerance, scoring.hd95_rule)
    kept = overlap["iou"] if overlap["iou"] >= JACCARD_THRESHOLD else 0.0
    return {**overlap, **surface, "thresholded_jaccard": kept, **counts._asdict()}


def _score_map(case: Case) -> Row:
    known, truth = case.truth != IGNORE, case.truth == 1
    probability = case.labels if case.probabilities is None else case.probabilities[0]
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
