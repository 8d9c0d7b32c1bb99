"""Distances between the outlines of two masks."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

Mask = Bool[np.ndarray, "H W"]

HD95_RULES = ("medpy", "monai")


def outline(mask: Mask) -> Mask:
    """The pixels of a mask with one of their four neighbours outside it, or outside the image."""
    return mask & ~ndimage.binary_erosion(mask)


def surface_scores(
    predicted: Mask,
    truth: Mask,
    spacing: tuple[float, float] = (1.0, 1.0),
    tolerance: float = 2.0,
    hd95_rule: str = "medpy",
) -> dict[str, float]:
    """HD95, average symmetric surface distance and surface Dice, in the unit of `spacing`."""
    if not predicted.any() and not truth.any():
        return {"hd95": 0.0, "assd": 0.0, "surface_dice": 1.0}
    if not predicted.any() or not truth.any():
        diagonal = float(np.hypot(*np.multiply(truth.shape, spacing)))
        return {"hd95": diagonal, "assd": diagonal, "surface_dice": 0.0}

    box = _bounding_box(predicted | truth)  # a lesion is often a small part of a large photograph
    ours, theirs = outline(predicted[box]), outline(truth[box])
    directed = [_distances(ours, theirs, spacing), _distances(theirs, ours, spacing)]
    both = np.concatenate(directed)
    if hd95_rule == "medpy":
        hd95 = np.percentile(both, 95)
    else:
        hd95 = max(np.percentile(distances, 95) for distances in directed)
    return {
        "hd95": float(hd95),
        "assd": float(both.mean()),
        # A distance of exactly the tolerance must count, however the spacing rounds.
        "surface_dice": float(np.mean(both <= tolerance + 1e-9)),
    }


def _bounding_box(mask: Mask) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _distances(start: Mask, end: Mask, spacing: tuple[float, float]) -> Float[np.ndarray, " n"]:
    """From each pixel of `start` to the nearest of `end`, in time linear in the image's area."""
    nearest = ndimage.distance_transform_edt(
        ~end, spacing, return_distances=False, return_indices=True
    )
    return np.linalg.norm((nearest[:, start].T - np.argwhere(start)) * spacing, axis=1)
