"""Distances between the outlines of two masks."""

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import ndimage

from hst_jax.errors import UserError, unknown_name

Mask = Bool[np.ndarray, "*shape"]
Steps = Float[np.ndarray, " axes"]

HD95_RULES = ("medpy", "monai")


def outline(mask: Mask) -> Mask:
    """The pixels of a mask with a neighbour, along an axis, outside it or the array."""
    return mask & ~ndimage.binary_erosion(mask)


def surface_scores(
    predicted: Mask,
    truth: Mask,
    spacing: ArrayLike = 1.0,
    tolerance: float = 2.0,
    hd95_rule: str = "medpy",
) -> dict[str, float]:
    """HD95, average symmetric surface distance and surface Dice, in the unit of `spacing`."""
    if hd95_rule not in HD95_RULES:
        raise unknown_name("HD95 rule", hd95_rule, HD95_RULES)
    if not tolerance >= 0:
        raise UserError(f"The tolerance must be a distance from 0 up, not {tolerance}.")
    steps = _steps(spacing, truth.ndim)
    if truth.ndim == 3 and 1 in truth.shape:  # or every pixel of a lone slice would be outline
        axis = truth.shape.index(1)
        predicted, truth = predicted.squeeze(axis), truth.squeeze(axis)
        steps = np.delete(steps, axis)
    if not predicted.any() and not truth.any():
        return {"hd95": 0.0, "assd": 0.0, "surface_dice": 1.0}
    if not predicted.any() or not truth.any():
        diagonal = float(np.hypot.reduce(truth.shape * steps))
        return {"hd95": diagonal, "assd": diagonal, "surface_dice": 0.0}

    # A lesion is often a small part of a large photograph.
    (box,) = ndimage.find_objects((predicted | truth).view(np.uint8))
    ours, theirs = outline(predicted[box]), outline(truth[box])
    directed = [_distances(ours, theirs, steps), _distances(theirs, ours, steps)]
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


def _steps(spacing: ArrayLike, axes: int) -> Steps:
    steps = np.asarray(spacing, float)
    if steps.shape not in ((), (axes,)) or not np.all((steps > 0) & np.isfinite(steps)):
        raise UserError(
            f"The spacing must be one positive number, or one for each of the arrays' {axes} axes, "
            f"not {spacing!r}."
        )
    return np.full(axes, steps)


def _distances(start: Mask, end: Mask, spacing: Steps) -> Float[np.ndarray, " n"]:
    """From each pixel of `start` to the nearest of `end`, in time linear in the image's area."""
    nearest = ndimage.distance_transform_edt(
        ~end, spacing, return_distances=False, return_indices=True
    )
    return np.linalg.norm((nearest[:, start].T - np.argwhere(start)) * spacing, axis=1)
