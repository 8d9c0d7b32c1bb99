"""Families of files whose paths differ only by an id, and whether their pixels are masks'."""

import collections
import dataclasses
import random
import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Shaped

from hst_jax.data.sources.folder_names import Place
from hst_jax.data.sources.matching import Name, form_of
from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.raster import Raster
from hst_jax.io.volumes.files import open_volume
from hst_jax.io.volumes.volume import Voxels, viewing_axis

_FAMILIES_A_FOLDER = 25  # A word that is rarer than one in this many belongs to the id.
_VOTES, _TRIES = 3, 12
_SIDE = 256
_FEW_LEVELS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class File:
    path: Path  # in the cache, if it was unpacked
    relative: Path  # as patterns and messages spell it
    place: Place
    name: Name
    named_role: str  # "image" or "mask", if its folder or its name is a usual one
    label: str = ""  # its class, where each class has files of its own

    def labelled(self, label: str) -> "File":
        return dataclasses.replace(self, label=label) if label else self


def roles_by_pixels(files: Sequence[File]) -> dict[File, str]:
    """Each file's role, "image" or "mask", from a few files of its family; empty if unreadable."""
    roles: dict[File, str] = {}
    for family in _families(files):
        votes: list[bool] = []
        is_blank = False
        for file in sample(family, _TRIES):
            try:
                vote = looks_like_mask(file.path)
            except UserError:  # The audit names it, with all other unreadable files.
                continue
            is_blank |= vote is None
            votes += [] if vote is None else [vote]
            if max(votes.count(True), votes.count(False)) > _VOTES / 2:
                break
        if votes:
            roles |= dict.fromkeys(family, "mask" if 2 * sum(votes) > len(votes) else "image")
        else:
            roles |= {file: (file.named_role or "mask") * is_blank for file in family}
    return roles


def sample(items: Sequence[File], count: int) -> list[File]:
    """The same few each time, from all over: a scan's first slices are often blank."""
    return random.Random(0).sample(items, min(count, len(items)))


def looks_like_mask(path: Path) -> bool | None:
    """A mask is made of a few levels, with others only along their edges. None if it is blank."""
    if path.is_dir():  # a DICOM series
        return False
    volume = open_volume(path)
    raster = Raster(_fullest_plane(volume.read()[..., 0])) if volume else decode(path)
    step = max(1, round(min(raster.pixels.shape[:2]) / _SIDE))
    pixels = raster.pixels[::step, ::step]
    pixels = pixels if raster.palette is None else raster.palette[pixels]
    # Luma, which JPEG keeps sharp where it smears colour.
    grey = pixels[..., :3] @ [0.299, 0.587, 0.114] if pixels.ndim == 3 else pixels
    grey = grey.round() if pixels.dtype == np.uint8 else grey
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0, neginf=0)
    return _is_flat(grey) if np.ptp(grey) else None


def _fullest_plane(voxels: Voxels) -> Shaped[np.ndarray, "rows columns"]:
    planes = np.moveaxis(voxels, viewing_axis(voxels.shape), 0)
    return max(planes, key=lambda plane: np.count_nonzero(plane != plane[0, 0]))


def _is_flat(plane: Shaped[np.ndarray, "height width"]) -> bool:
    noise = np.ptp(plane) / 16
    values, counts = np.unique(plane, return_counts=True)
    if len(values) <= _FEW_LEVELS:
        return True
    # A level is far commoner than the values beside it. Compression scatters pixels around it.
    beside = np.convolve(counts, [1, 1, 1, 0, 1, 1, 1], "same") / 6
    common = np.argsort(-counts, kind="stable")[:_FEW_LEVELS]
    levels = values[common[counts[common] > np.maximum(3 * beside[common], plane.size / 200) + 8]]
    off_level = (np.abs(plane[..., None] - levels) > noise).all(axis=-1)
    is_rough = cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    areas = cv2.blur((off_level & is_rough).astype(np.float32), (9, 9)) > 0.7
    # Of the pixels that are not background, since a scan too may be mostly black.
    shown = np.abs(plane - values[common[0]]) > noise
    return bool(np.count_nonzero(areas) <= np.count_nonzero(shown) / 10)


def _families(files: Sequence[File]) -> Iterable[list[File]]:
    """By folder, suffix, and the first and last word of the name, where many files share those."""

    names = collections.Counter(folder for file in files for folder in file.name.folders)

    def folders(file: File) -> list[str]:
        """A folder that holds a fifth of all files, such as arr_0, is no patient's."""
        return [f if 5 * names[f] >= len(files) else form_of(f) + "*" for f in file.name.folders]

    def ends(file: File) -> list[str]:
        found = re.findall(r"[^\W\d_]+", file.name.stem)
        return found[:1] + found[-1:]

    uses = collections.Counter(folder for file in files for folder in folders(file))
    by_folder = collections.defaultdict(list)
    for file in files:
        shared = [f if uses[f] * _FAMILIES_A_FOLDER >= len(files) else "" for f in folders(file)]
        by_folder[file.place.role, file.path.suffix.lower(), *shared].append(file)
    for siblings in by_folder.values():
        words = collections.Counter(end for file in siblings for end in enumerate(ends(file)))
        families: dict[Hashable, list[File]] = collections.defaultdict(list)
        least = len(siblings) / _FAMILIES_A_FOLDER
        for file in siblings:
            families[*(end for end in enumerate(ends(file)) if words[end] >= least),].append(file)
        yield from families.values()
