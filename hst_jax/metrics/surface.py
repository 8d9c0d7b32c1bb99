"""Distances between the outlines of two masks."""

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy import spatial

from hst_jax.errors import UserError, unknown_name
from hst_jax.metrics.boxes import bounding_box
from hst_jax.parallel import usable_cores

Mask = Bool[np.ndarray, "*shape"]
Steps = Float[np.ndarray, " axes"]
Points = Float[np.ndarray, "_ axes"]

HD95_RULES = ("medpy", "monai")
_POINTS_A_THREAD = 50_000


def outline(mask: Mask) -> Mask:
    """The pixels of a mask with a neighbour, along an axis, outside it or the array."""
    inside = mask.copy()  # SciPy's erosion is far slower
    for axis in range(mask.ndim):
        kept, whole = np.moveaxis(inside, axis, 0), np.moveaxis(mask, axis, 0)
        kept[1:] &= whole[:-1]
        kept[:-1] &= whole[1:]
        kept[:1] = kept[-1:] = False
    return np.logical_xor(mask, inside, out=inside)


def surface_scores(
    predicted: Mask,
    truth: Mask,
    spacing: ArrayLike = 1.0,
    tolerance: float = 2.0,
    hd95_rule: str = "medpy",
    shape: tuple[int, ...] = (),
) -> dict[str, float]:
    """HD95, average symmetric surface distance and surface Dice, in the unit of `spacing`.

    `shape` is the whole case's, where the masks were cut out of it.
    """
    if hd95_rule not in HD95_RULES:
        raise unknown_name("HD95 rule", hd95_rule, HD95_RULES)
    if not tolerance >= 0:
        raise UserError(f"The tolerance must be a distance from 0 up, not {tolerance}.")
    steps, shape = _steps(spacing, truth.ndim), shape or truth.shape
    if len(shape) == 3 and 1 in shape:  # or every pixel of a lone slice would be outline
        axis = shape.index(1)
        predicted, truth = (np.asarray(mask.any(axis)) for mask in (predicted, truth))
        steps, shape = np.delete(steps, axis), shape[:axis] + shape[axis + 1 :]
    if not predicted.any() and not truth.any():
        return {"hd95": 0.0, "assd": 0.0, "surface_dice": 1.0}
    if not predicted.any() or not truth.any():
        diagonal = float(np.hypot.reduce(shape * steps))
        return {"hd95": diagonal, "assd": diagonal, "surface_dice": 0.0}

    ours, theirs = _outline_points(predicted, steps), _outline_points(truth, steps)
    directed = [_distances(ours, theirs), _distances(theirs, ours)]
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


def _outline_points(mask: Mask, steps: Steps) -> Points:
    box = bounding_box(mask)
    edge = outline(mask[box])
    places = np.unravel_index(np.flatnonzero(edge), edge.shape)
    points = np.empty((len(places[0]), len(box)))
    for axis, (place, side) in enumerate(zip(places, box, strict=True)):
        points[:, axis] = (place + side.start) * steps[axis]
    return points


def _distances(start: Points, end: Points) -> Float[np.ndarray, " n"]:
    """From each point of `start` to the nearest of `end`.

    A tree costs by the outlines, and a distance transform by all the space between them.
    """
    tree = spatial.KDTree(end, leafsize=64, compact_nodes=False, balanced_tree=False)
    return tree.query(start, workers=min(usable_cores(), 1 + len(start) // _POINTS_A_THREAD))[0]
