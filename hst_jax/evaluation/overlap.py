"""Scores that follow from counting pixels."""

import dataclasses

import numpy as np
from jaxtyping import Integer

from hst_jax.data.masks import IGNORE

Labels = Integer[np.ndarray, "H W"]

JACCARD_THRESHOLD = 0.65  # of the ISIC 2018 challenge


@dataclasses.dataclass(frozen=True)
class Counts:
    """The pixels of one class that were found, predicted wrongly, and missed."""

    true_positive: int
    false_positive: int
    false_negative: int

    @property
    def predicted(self) -> int:
        return self.true_positive + self.false_positive

    @property
    def truth(self) -> int:
        return self.true_positive + self.false_negative

    def scores(self) -> dict[str, float]:
        """Both masks empty is perfect. One alone empty scores 0 throughout."""
        nothing = float(self.predicted == self.truth == 0)

        def share(whole: float) -> float:
            return self.true_positive / whole if whole else nothing

        iou = share(self.predicted + self.false_negative)
        return {
            "dice": share((self.predicted + self.truth) / 2),
            "iou": iou,
            "recall": share(self.truth),
            "precision": share(self.predicted),
            "thresholded_jaccard": iou if iou >= JACCARD_THRESHOLD else 0.0,
        }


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


def mean_dice(predicted: Labels, truth: Labels, classes: int) -> float:
    """One image's Dice, averaged over the foreground classes. `classes` counts the background."""
    counts = [count_pixels(predicted, truth, label) for label in range(1, classes)]
    return float(np.mean([each.scores()["dice"] for each in counts]))
