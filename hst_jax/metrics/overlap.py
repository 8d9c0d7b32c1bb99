"""Scores that follow from counting pixels."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

Mask = Bool[np.ndarray, "*shape"]


class Counts(NamedTuple):
    """The pixels of one class that were found, predicted wrongly, and missed."""

    true_positive: int
    false_positive: int
    false_negative: int


def count_pixels(predicted: Mask, truth: Mask) -> Counts:
    both = int(np.count_nonzero(predicted & truth))
    return Counts(
        true_positive=both,
        false_positive=int(np.count_nonzero(predicted)) - both,
        false_negative=int(np.count_nonzero(truth)) - both,
    )


def overlap_scores(
    true_positive: ArrayLike, false_positive: ArrayLike, false_negative: ArrayLike
) -> dict[str, Float[np.ndarray, "*shape"]]:
    """Scores of counts, or of arrays of counts. Both masks empty scores 1, one alone empty 0."""
    found, wrong, missed = np.broadcast_arrays(true_positive, false_positive, false_negative)
    union = found + wrong + missed

    def share(whole: ArrayLike) -> Float[np.ndarray, "*shape"]:
        return np.divide(found, whole, out=np.array(union == 0, float), where=np.greater(whole, 0))

    return {
        "dice": share((found + union) / 2),
        "iou": share(union),
        "recall": share(found + missed),
        "precision": share(found + wrong),
    }
