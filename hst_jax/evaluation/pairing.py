"""Match true masks with the files of another folder, by name."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from hst_jax.data.files import find_images, image_stem, mask_stem, some
from hst_jax.errors import UserError
from hst_jax.inference.marked_png import kind_of

_PREDICTION_WORD = re.compile(
    r"[ ._-]+(?:pred|predict|predicted|predictions?|prob|output)$|^pred(?:iction)?[ ._-]+",
    re.IGNORECASE,
)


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
    own_names, other_names = _by_name(truths), _by_name(others)
    own_places = _by_place(truths, truth_folder)
    other_places = _by_place(others, other_folder)
    partners = {}
    for place, (truth, *twins) in own_places.items():
        name = place[-1]
        anywhere = other_names.get(name, []) if len(own_names[name]) == 1 else []
        candidates = other_places.get(place, anywhere)
        if twins or len(candidates) > 1:
            rivals = [truth, *twins] if twins else candidates
            raise UserError(f"{some(rivals)} all stand for the image {name}.\nKeep one of them.")
        if candidates:
            partners[truth] = candidates[0]
    return partners


def _name(path: Path) -> str:
    return image_stem(mask_stem(_PREDICTION_WORD.sub("", mask_stem(path))))


def _by_name(paths: Sequence[Path]) -> dict[str, list[Path]]:
    found = collections.defaultdict(list)
    for path in paths:
        found[_name(path)].append(path)
    return found


def _by_place(paths: Sequence[Path], folder: Path) -> dict[tuple[str, ...], list[Path]]:
    found = collections.defaultdict(list)
    for path in paths:
        found[*path.parent.relative_to(folder).parts, _name(path)].append(path)
    return found
