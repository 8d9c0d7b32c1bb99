"""Bounding boxes. A lesion or an organ is a small part of its scan, and only that part is read."""

import numpy as np
from jaxtyping import Bool

Box = tuple[slice, ...]


def bounding_box(mask: Bool[np.ndarray, "*shape"]) -> Box:
    """The smallest box that holds the mask. That of an empty mask is empty."""
    box = []
    while mask.ndim:
        filled = np.flatnonzero(mask.any(axis=tuple(range(1, mask.ndim))))
        box.append(slice(int(filled[0]), int(filled[-1]) + 1) if len(filled) else slice(0, 0))
        mask = np.asarray(mask[box[-1]].any(axis=0))
    return tuple(box)
