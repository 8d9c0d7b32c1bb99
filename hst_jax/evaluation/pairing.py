"""Match true masks with the files of another folder, by name."""

import collections
from collections.abc import Sequence
from pathlib import Path

from hst_jax.data.sources.matching import Name, match
from hst_jax.errors import UserError
from hst_jax.inference.marked_png import kind_of
from hst_jax.io.names import find_images, some


def list_folder(folder: Path) -> list[Path]:
    """The folder's images. Of the output of `hst-jax predict`, only the masks."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    kinds = {path: kind_of(path) for path in find_images(folder)}
    if not kinds:
        raise UserError(f"{folder} holds no images.")
    has_masks = not {"mask", "labels"}.isdisjoint(kinds.values())
    unwanted = {"overlays", "uncertainty", *(["probabilities"] if has_masks else [])}
    return [path for path, kind in kinds.items() if kind not in unwanted]


def pair(
    truths: Sequence[Path], truth_folder: Path, others: Sequence[Path], other_folder: Path
) -> dict[Path, Path]:
    """Each true mask's partner: in the same subfolder, or anywhere if the name is unique."""
    matches = match(
        {path: Name.of(path.relative_to(truth_folder)) for path in truths},
        {path: Name.of(path.relative_to(other_folder)) for path in others},
        learn=False,
    )
    claims = collections.defaultdict(list)
    for truth, found in matches.items():
        claims[found.targets[0]].append(truth)
    for found in matches.values():
        for rivals in (found.targets, claims[found.targets[0]]):
            if len(rivals) > 1:
                raise UserError(f"{some(rivals)} all stand for one image.\nKeep one of them.")
    return {truth: found.targets[0] for truth, found in matches.items()}
