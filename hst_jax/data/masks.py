"""The one reader of masks, for training and evaluation."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.class_checks import settle_classes
from hst_jax.data.audit.questions import once_each
from hst_jax.data.class_map import ClassMap, Labels
from hst_jax.data.nnunet import labels_beside, with_labels
from hst_jax.errors import UserError
from hst_jax.io.mask_files import read_codes
from hst_jax.io.mask_values import MAX_INDEX, MaskSummary
from hst_jax.io.volumes.files import largest_volume
from hst_jax.parallel import in_parallel


def read_mask(path: str | os.PathLike[str], classes: ClassMap | None = None) -> Labels:
    """Read a file as class numbers, with IGNORE where the mapping says so.

    A picture's mask is upright, and a volume's is in the standard orientation, as its scan is.
    Without a data set's mapping, class indices stay as they are, and other values are numbered
    from this file alone.
    """
    mask = read_codes(path)
    if classes is None:
        indices = np.array([mask.indices.get(code, code) for code in mask.values.tolist()])
        # The indices of a black-to-white palette, or of one with black misplaced, are arbitrary.
        is_picture = mask.lossy or mask.values.max() == 255 or mask.indices.get(0, 0) != 0
        if not is_picture and 0 <= indices.min() <= indices.max() <= MAX_INDEX:
            return mask.relabel(indices)
        classes = settle_classes({str(path): MaskSummary.of(mask)}, DataSettings(), ask=False)
    return classes.labels(mask, path)


def infer_classes(
    mask_paths: Sequence[str | os.PathLike[str]],
    settings: DataSettings | None = None,
    model_classes: ClassMap | None = None,
) -> ClassMap:
    """One mapping for all these files, though each may lack a class, checked as for training."""
    labels = labels_beside(Path(mask_paths[0]))
    settings = with_labels(settings or DataSettings(), labels, has_model=bool(model_classes))
    return settle_classes(summarise_masks(mask_paths), settings, model_classes)


def summarise_masks(paths: Sequence[str | os.PathLike[str]]) -> dict[str, MaskSummary]:
    """Each file's summary by its path. One UserError tells of all that cannot be read."""

    def summarise(path: str | os.PathLike[str]) -> MaskSummary | str:
        try:
            return MaskSummary.of(read_codes(path))
        except UserError as error:
            return str(error)

    results = dict(
        zip(map(str, paths), in_parallel(summarise, paths, largest_volume(paths)), strict=True)
    )
    if problems := {name: result for name, result in results.items() if isinstance(result, str)}:
        raise UserError("\n".join(once_each(problems)))
    return {name: result for name, result in results.items() if not isinstance(result, str)}
