"""Scores of a grey foreground map, as the polyp literature has computed them since PraNet.

S-measure: Fan et al., ICCV 2017. Weighted F: Margolin et al., CVPR 2014. E-measure: Fan et al.,
IJCAI 2018.
"""

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import ndimage

from hst_jax.metrics.overlap import overlap_scores

Map = Float[np.ndarray, "H W"]
Mask = Bool[np.ndarray, "H W"]
Curve = Float[np.ndarray, "256"]

_EPSILON = float(np.finfo(np.float64).eps)


def stretch(probability: Map) -> UInt8[np.ndarray, "H W"]:
    """Min-max normalise to the 256 levels of a saved map. A constant map keeps its value."""
    low, high = float(probability.min()), float(probability.max())
    stretched = (probability - low) / (high - low) if high > low else probability
    return np.rint(stretched * 255).astype(np.uint8)


def threshold_curves(
    levels: UInt8[np.ndarray, " n"], truth: Bool[np.ndarray, " n"]
) -> dict[str, Curve]:
    """Each score of the mask `levels >= t`, for t from 0 to 255."""

    def at_least(values: UInt8[np.ndarray, " m"]) -> Curve:
        return np.bincount(values, minlength=256)[::-1].cumsum()[::-1].astype(float)

    found, wrong = at_least(levels[truth]), at_least(levels[~truth])
    area = found[0]
    return {
        **overlap_scores(found, wrong, area - found),
        "e_measure": _e_measure(found, wrong, area, truth.size),
    }


def _e_measure(found: Curve, wrong: Curve, area: float, pixels: int) -> Curve:
    if area == 0:
        return 1 - wrong / max(pixels, 1)
    if area == pixels:
        return found / pixels
    # Two binary masks make only four kinds of pixel, so their counts stand in for the image.
    kinds = {(1, 1): found, (1, 0): wrong, (0, 1): area - found, (0, 0): pixels - area - wrong}
    total = np.zeros(256)
    for (in_prediction, in_truth), count in kinds.items():
        ours, theirs = in_prediction - (found + wrong) / pixels, in_truth - area / pixels
        alignment = 2 * ours * theirs / (ours**2 + theirs**2 + _EPSILON)
        total += count * (alignment + 1) ** 2 / 4
    return total / pixels


def s_measure(values: Map, truth: Mask) -> float:
    """Structure measure: the mean of an object-aware and a region-aware similarity."""
    share = truth.mean()
    if share in (0, 1):
        return float(1 - np.abs(values - truth).mean())
    objects = share * _evenness(values[truth]) + (1 - share) * _evenness(1 - values[~truth])

    # The quadrants meet at the truth's centroid, counted from 1 and rounded as MATLAB does.
    row, column = (int(np.mean(axis) + 1.5) for axis in np.nonzero(truth))
    regions = 0.0
    for rows in (slice(row), slice(row, None)):
        for columns in (slice(column), slice(column, None)):
            part = truth[rows, columns]
            if part.size:
                regions += part.size / truth.size * _similarity(values[rows, columns], part)
    return max(0.0, float(objects + regions) / 2)


def _evenness(values: Float[np.ndarray, " n"]) -> float:
    deviation = values.std(ddof=1) if values.size > 1 else 0.0
    return float(2 * values.mean() / (values.mean() ** 2 + 1 + deviation + _EPSILON))


def _similarity(values: Map, truth: Mask) -> float:
    ours, theirs = values.mean(), truth.mean()
    covariance = np.mean((values - ours) * (truth - theirs))
    above = 4 * ours * theirs * covariance
    below = (ours**2 + theirs**2) * (values.var() + truth.var())
    return float(above / below) if above else float(below == 0)


def weighted_f_measure(values: Map, truth: Mask) -> float:
    """F1 of the errors, smoothed inside the truth and weighted by their distance outside it."""
    if not truth.any():
        return float(not values.any())
    error = np.abs(values - truth)
    distance, nearest = ndimage.distance_transform_edt(~truth, return_indices=True)
    smoothed = ndimage.gaussian_filter(error[tuple(nearest)], sigma=5, radius=3, mode="constant")
    missed = np.minimum(error, smoothed)[truth]
    false = (error * (2 - 0.5 ** (distance / 5)))[~truth].sum()
    found = missed.size - missed.sum()
    recall, precision = 1 - missed.mean(), found / (found + false + _EPSILON)
    return float(2 * recall * precision / (recall + precision + _EPSILON))
