"""The files and folders that are given for prediction, as cases."""

import collections
import contextlib
import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.names import MASK_WORD, holds_arrays, image_ids, is_image, plain, some, stem, walk
from hst_jax.io.video import is_video
from hst_jax.io.volumes.files import PathLike, open_volume
from hst_jax.io.volumes.series import first_drawing, series_folders

NNUNET_FOLDERS = ("imagestr", "imagests")
_LAST_WORD = re.compile(r"(.*?)[ ._-]*([^ ._-]*)")


class Case(NamedTuple):
    id: str
    source: Path | tuple[Path, ...]  # for `read_scan`: a file, a series' folder, or its channels


def find_cases(
    given: Sequence[PathLike],
    volumes: bool,
    channels: int,
    keep: Callable[[Path], bool] = lambda path: True,
    by_name: bool = True,
) -> list[Case]:
    """The cases in these files and folders.

    Args:
        given: files, and folders to search at any depth.
        volumes: whether the model was trained on volumes. If not, each DICOM slice is a case.
        channels: how many the model takes; 0 if it reads pictures as a viewer shows them.
        keep: whether a file that was found in a folder is an input.
        by_name: whether any last words make files the channels of one case, or only `_0000` and on.
    """
    files = list({path.absolute(): path for each in given for path in _files(each, keep)}.values())
    if volumes:
        folder_of = {f: folder for folder, own in series_folders(files).items() for f in own}
        scans = [path for path in files if path in folder_of or not first_drawing([path])] or files
        files = list(dict.fromkeys(folder_of.get(path, path) for path in scans))
    named: list[tuple[Path, Path | tuple[Path, ...]]] = []
    stills = [path for path in files if not is_video(path)]
    cases = _by_channel(stills, channels, by_name) if channels > 1 else {}
    parts = {path for case in cases for path in cases[case]}
    # Grey pictures stand for RGB ones, so three of them may be three cases.
    if channels == 3 and not volumes and len(parts) < len(files):
        cases, parts = {}, set()
    for case, own in cases.items():
        named.append((case, tuple(path for path in own if not _is_mask(path))))
    for path in (path for path in files if path not in parts):
        is_nnunet = volumes and path.absolute().parent.name.lower() in NNUNET_FOLDERS
        named.append(
            (path.parent / re.sub(r"_0000(?=\.)", "", path.name) if is_nnunet else path, path)
        )
    ids = image_ids([name for name, _ in named])
    return [Case(id_, source) for id_, (_, source) in zip(ids, named, strict=True)]


def channel_names(paths: Sequence[Path]) -> tuple[str, ...]:
    """The words that tell a case's files apart. The rest, which may name a patient, is shared."""
    places = (plain(os.path.abspath(path.parent / stem(path))) for path in paths)
    words = [collections.Counter(re.split(r"[ ._/\\-]+", place)) for place in places]
    shared = functools.reduce(operator.and_, words)
    names = tuple("_".join(sorted(own - shared)) for own in words)
    return names if len(set(names)) == len(paths) > 1 else ()


def in_channel_order(paths: Sequence[Path], trained: Sequence[str]) -> Sequence[Path]:
    """By the names that the training files had, or by the numbers `_0000` and on."""
    if not trained or len(paths) == 1:
        return paths
    given = channel_names(paths)
    for order in (trained, _counted(len(trained))):
        if sorted(given) == sorted(order):
            return [paths[given.index(name)] for name in order]
    raise UserError(
        f"The model's channels are {', '.join(trained)}, but this case has {some(paths)}.\n"
        "End the files' names in those words, or in _0000 and on in that order."
    )


def _counted(channels: int) -> list[str]:
    return [f"{number:04}" for number in range(channels)]


def _files(given: PathLike, keep: Callable[[Path], bool]) -> list[Path]:
    path = Path(given).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist.\nGive an image file or a folder of images.")
    if not path.is_dir():
        return [path]
    inside = sorted(walk(path))
    # Arrays beside images are something else.
    for is_input in (lambda file: is_image(file) or is_video(file), holds_arrays):
        if found := [file for file in inside if is_input(file) and keep(file)]:
            return found
    raise UserError(f"{path} holds no images.")


def _by_channel(files: Iterable[Path], channels: int, by_name: bool) -> dict[Path, list[Path]]:
    """Files that differ in their last word: `_0000` and on, or words in the alphabet's order."""
    groups = collections.defaultdict(list)
    for path in sorted(files, key=lambda path: _parts(path)[1]):
        groups[Path(os.path.abspath(path.parent / _parts(path)[0]))].append(path)
    cases = {}
    for case, own in groups.items():
        words = [_parts(path)[1] for path in own if not _is_mask(path)]
        is_counted = words == _counted(channels)
        is_named = len(set(words)) == len(words) == channels and not any(map(str.isdigit, words))
        if (is_counted or (by_name and is_named)) and _has_one_channel(own[0]):
            cases[case] = own
    return cases


def _parts(path: Path) -> tuple[str, str]:
    found = _LAST_WORD.fullmatch(stem(path))
    return (found[1], plain(found[2])) if found else (stem(path), "")


def _is_mask(path: Path) -> bool:
    return bool(re.fullmatch(MASK_WORD, _parts(path)[1]))


def _has_one_channel(path: Path) -> bool:
    with contextlib.suppress(UserError):  # Reading the case will name it.
        volume = open_volume(path)
        return volume.channels == 1 if volume else decode(path).pixels.ndim == 2
    return True
