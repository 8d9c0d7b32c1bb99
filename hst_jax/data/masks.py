"""The one reader of masks, for training and evaluation."""

import os
from collections.abc import Sequence

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.class_inference import choose_classes
from hst_jax.data.class_map import ClassMap, Labels
from hst_jax.io.decoding import decode
from hst_jax.io.mask_values import MAX_INDEX, MaskPixels, MaskSummary
from hst_jax.parallel import in_parallel


def read_mask(path: str | os.PathLike[str], classes: ClassMap | None = None) -> Labels:
    """Read a file as upright class numbers, with IGNORE where the mapping says so.

    Without a data set's mapping, class indices stay as they are, and other values are numbered
    from this file alone.
    """
    mask = MaskPixels.of(decode(path), path)
    if classes is None:
        indices = np.array([mask.indices.get(code, code) for code in mask.values.tolist()])
        # The indices of a black-to-white palette, or of one with black misplaced, are arbitrary.
        is_picture = mask.lossy or mask.values.max() == 255 or mask.indices.get(0, 0) != 0
        if not is_picture and 0 <= indices.min() <= indices.max() <= MAX_INDEX:
            return mask.relabel(indices)
        classes = choose_classes({str(path): MaskSummary.of(mask)}, DataSettings())
    return classes.labels(mask, path)


def infer_classes(
    mask_paths: Sequence[str | os.PathLike[str]], settings: DataSettings | None = None
) -> ClassMap:
    """One mapping for all these files, though each may lack a class."""

    def summarise(path: str | os.PathLike[str]) -> MaskSummary:
        return MaskSummary.of(MaskPixels.of(decode(path), path))

    summaries = zip(map(str, mask_paths), in_parallel(summarise, mask_paths), strict=True)
    return choose_classes(dict(summaries), settings or DataSettings())
