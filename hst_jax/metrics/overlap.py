"""Scores that follow from counting pixels."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer
from numpy.typing import ArrayLike

from hst_jax.labels import IGNORE

Labels = Integer[np.ndarray, "H W"]


class Counts(NamedTuple):
    """The pixels of one class that were found, predicted wrongly, and missed."""

    true_positive: int
    false_positive: int
    false_negative: int


def count_pixels(predicted: Labels, truth: Labels, label: int) -> Counts:
    """Count one class, leaving out the pixels that the truth ignores."""
    in_truth = truth == label
    in_prediction = (predicted == label) & (truth != IGNORE)
    both = int(np.count_nonzero(in_truth & in_prediction))
    return Counts(
        true_positive=both,
        false_positive=int(np.count_nonzero(in_prediction)) - both,
        false_negative=int(np.count_nonzero(in_truth)) - both,
    )


def overlap_scores(
    true_positive: ArrayLike, false_positive: ArrayLike, false_negative: ArrayLike
) -> dict[str, Float[np.ndarray, "*shape"]]:
    """Scores of counts, or of arrays of counts. Both masks empty scores 1, one alone empty 0."""
    found, wrong, missed = np.broadcast_arrays(true_positive, false_positive, false_negative)
    union = found + wrong + missed

    def share(whole: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        return np.divide(found, whole, out=np.array(union == 0, float), where=whole > 0)

    return {
        "dice": share((found + union) / 2),
        "iou": share(union),
        "recall": share(found + missed),
        "precision": share(found + wrong),
    }


def mean_dice(predicted: Labels, truth: Labels, classes: int) -> float:
    """One image's Dice, averaged over the foreground classes. `classes` counts the background."""
    counts = [count_pixels(predicted, truth, label) for label in range(1, classes)]
    return float(np.mean([overlap_scores(*each)["dice"] for each in counts]))
