"""Lesions as connected components, and which of them a prediction finds."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Int, Int32
from scipy import ndimage, sparse

from hst_jax.errors import UserError
from hst_jax.metrics.boxes import Box, bounding_box

Mask = Bool[np.ndarray, "*shape"]

MATCH_IOU = 0.1  # low, since the question is whether a lesion was seen, not how well it was drawn


class Components(NamedTuple):
    """The connected parts of a mask, in no promised order."""

    box: Box  # of the mask's foreground
    numbers: Int32[np.ndarray, "*box"]  # within that box: from 1, and 0 outside the mask
    sizes: Int[np.ndarray, " numbers"]  # each number's pixels; 0 has none


class LesionCounts(NamedTuple):
    found: int
    missed: int
    false_alarms: int


def label_components(mask: Mask) -> Components:
    """Pixels that touch, if only at a corner, are one: 8 neighbours in 2D, and 26 in 3D."""
    box = bounding_box(mask)
    part = mask[box]
    if not part.size:
        return Components(box, np.zeros(part.shape, np.int32), np.zeros(1, int))
    if part.ndim == 2:  # several times as fast as SciPy
        count, numbers = cv2.connectedComponents(part.view(np.uint8), connectivity=8)
    else:
        numbers, last = ndimage.label(part, np.ones((3, 3, 3)))
        count = last + 1
    sizes = np.zeros(count, int)
    step = max(2**20 // part[0].size, 1)
    for rows in (slice(top, top + step) for top in range(0, len(part), step)):  # no whole copy
        np.add.at(sizes, numbers[rows][part[rows]], 1)
    return Components(box, numbers, sizes)


def match_lesions(predicted: Mask, truth: Mask, iou: float = MATCH_IOU) -> LesionCounts:
    """Pair components whose IoU is above `iou`, one to one, in as many pairs as there can be.

    A lone true pixel is never missed: Kvasir-SEG's training masks have 126, beside 936 polyps.
    """
    if not 0 <= iou < 1:
        raise UserError(f"The IoU that a match must exceed is from 0 to below 1, not {iou}.")
    both = predicted & truth
    (ours, our_sizes), (theirs, their_sizes) = (_under(both, mask) for mask in (predicted, truth))
    # Neighbouring pixels mostly belong to one pair, so only runs of them are sorted.
    outside = np.int32(0)
    starts = np.flatnonzero(np.diff(ours, prepend=outside) | np.diff(theirs, prepend=outside))
    lengths = np.diff(starts, append=len(ours))
    shape = len(our_sizes), len(their_sizes)
    pairs = sparse.csr_array((lengths, (ours[starts], theirs[starts])), shape).tocoo()
    near = pairs.data / (our_sizes[pairs.row] + their_sizes[pairs.col] - pairs.data) > iou

    def most_pairs(kept: Bool[np.ndarray, " pairs"]) -> int:
        graph = sparse.csr_array((pairs.data[kept], (pairs.row[kept], pairs.col[kept])), shape)
        return int(np.count_nonzero(sparse.csgraph.maximum_bipartite_matching(graph) >= 0))

    found, is_whole = most_pairs(near), their_sizes > 1
    missed = int(is_whole.sum()) - most_pairs(near & is_whole[pairs.col])
    return LesionCounts(found, missed, len(our_sizes) - 1 - found)


def _under(pixels: Mask, mask: Mask) -> tuple[Int32[np.ndarray, " n"], Int[np.ndarray, " numbers"]]:
    """The component of each of these pixels of the mask, and all components' sizes."""
    box, numbers, sizes = label_components(mask)
    return numbers[pixels[box]], sizes
