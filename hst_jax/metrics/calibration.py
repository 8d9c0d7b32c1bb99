"""Whether a probability of 0.8 comes true eight times in ten."""

from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from hst_jax.labels import IGNORE

BINS = 10
_SURELY_FIRST_BIN = 0.99 / BINS
_PIXELS_AT_ONCE = 2**21
Bins = Float[np.ndarray, "3 bins"]


def calibration_bins(
    probabilities: Float[np.ndarray, "k *shape"], truth: UInt8[np.ndarray, "*shape"]
) -> Bins:
    """For each tenth of the range: its pixels, their summed probability, and those that came true.

    Each foreground class counts against the rest. Bins of several images add up.
    """
    foreground = probabilities if len(probabilities) == 1 else probabilities[1:]
    planes, labels = foreground.reshape(len(foreground), -1), truth.ravel()
    parts = (slice(at, at + _PIXELS_AT_ONCE) for at in range(0, len(labels), _PIXELS_AT_ONCE))
    return np.sum([_bins(planes[:, part], labels[part]) for part in parts], axis=0)


def _bins(planes: Float[np.ndarray, "k n"], labels: UInt8[np.ndarray, " n"]) -> Bins:
    if not (known := labels != IGNORE).all():
        planes, labels = planes[:, known], labels[known]
    # Nearly all values lie in the first bin, which gets what the few others leave of the totals.
    likely = np.flatnonzero(planes > _SURELY_FIRST_BIN)
    plane, pixel = np.divmod(likely, len(labels))
    values = planes[plane, pixel]
    index = np.minimum(values * BINS, BINS - 1).astype(np.uint8)
    came_true = labels[pixel] == plane + 1
    bins = np.array([np.bincount(index, each, BINS) for each in (None, values, came_true)], float)
    totals = [planes.size, planes.sum(dtype=float), np.count_nonzero(labels)]
    bins[:, 0] = np.maximum(totals - bins[:, 1:].sum(axis=1), 0)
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
