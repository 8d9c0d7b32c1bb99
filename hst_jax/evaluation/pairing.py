"""Match true masks with the files of another folder, by name."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from hst_jax.errors import UserError
from hst_jax.inference.marked_png import kind_of
from hst_jax.io.names import find_images, image_stem, mask_stem, plain, some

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
    own_names = _by_name(truths, name_of)

    def other_name(path: Path) -> str:
        """nnU-Net's image a_0000 has the mask a."""
        name = name_of(path)
        return name if name in own_names else name.removesuffix("_0000")

    other_names = _by_name(others, other_name)
    own_places = _by_place(truths, truth_folder, name_of)
    other_places = _by_place(others, other_folder, other_name)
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


def name_of(path: Path) -> str:
    """What an image, its mask and its prediction share."""
    return plain(image_stem(mask_stem(_PREDICTION_WORD.sub("", mask_stem(path)))))


def _by_name(paths: Sequence[Path], name: Callable[[Path], str]) -> dict[str, list[Path]]:
    found = collections.defaultdict(list)
    for path in paths:
        found[name(path)].append(path)
    return found


def _by_place(
    paths: Sequence[Path], folder: Path, name: Callable[[Path], str]
) -> dict[tuple[str, ...], list[Path]]:
    found = collections.defaultdict(list)
    for path in paths:
        found[*map(plain, path.parent.relative_to(folder).parts), name(path)].append(path)
    return found
