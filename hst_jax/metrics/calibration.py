"""Whether a probability of 0.8 comes true eight times in ten."""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from hst_jax.labels import IGNORE

BINS = 10
Bins = Float[np.ndarray, "3 bins"]


def calibration_bins(
    probabilities: Float[np.ndarray, "k H W"], truth: UInt8[np.ndarray, "H W"]
) -> Bins:
    """For each tenth of the range: its pixels, their summed probability, and those that came true.

    Each foreground class counts against the rest. Bins of several images add up.
    """
    known = truth != IGNORE
    bins = np.zeros((3, BINS))
    foreground = probabilities if len(probabilities) == 1 else probabilities[1:]
    for label, plane in enumerate(foreground, start=1):
        values = plane[known]
        index = np.minimum(values * BINS, BINS - 1).astype(np.uint8)
        bins += [np.bincount(index, each, BINS) for each in (None, values, truth[known] == label)]
    return bins


def summarise_calibration(bins: Bins) -> dict[str, Any]:
    """The expected calibration error, and the reliability curve over the bins in use."""
    pixels, predicted, observed = bins[:, bins[0] > 0]
    return {
        "ece": float(np.abs(predicted - observed).sum() / max(pixels.sum(), 1)),
        "pixels": pixels.astype(int).tolist(),
        "predicted": (predicted / pixels).tolist(),
        "observed": (observed / pixels).tolist(),
    }
