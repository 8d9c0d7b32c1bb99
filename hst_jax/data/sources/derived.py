"""What is not one plain file for an image and one for its mask, written to the cache as such.

So one reader and one audit serve all data. The cache can be deleted: it is written again.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from jaxtyping import Bool, Shaped, UInt8

from hst_jax.config.data import DataSettings
from hst_jax.data.store import built_once, key_of, local_cache, stamp
from hst_jax.errors import UserError
from hst_jax.io.names import plain, some
from hst_jax.io.volumes.files import files_of
from hst_jax.labels import IGNORE

_FOLDER = "hst-jax-derived"
_BACKGROUND, _IGNORED = {"background", "_background_"}, {"ignore", "__ignore__"}

Region = tuple[int, Bool[np.ndarray, "height width"]]  # with its class


def derive(
    settings: DataSettings, sources: Iterable[Path], recipe: Any, build: Callable[[Path], None]
) -> Path:
    """The folder that `build` fills, once for these files as they are now."""
    key = key_of([stamp(file) for path in sources for file in files_of(path)], recipe)
    return built_once(local_cache(settings) / _FOLDER / key, build)


def write_array(path: Path, pixels: Shaped[np.ndarray, "height width *channels"]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path,
        pixels.astype(np.uint8) if pixels.dtype == bool else pixels,
        photometric="rgb" if pixels.shape[2:] == (3,) else "minisblack",
        planarconfig="contig" if pixels.ndim == 3 else None,
        compression="zlib",
    )


def write_stack(path: Path, values: Shaped[np.ndarray, "slices height width channels"]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path,
        np.moveaxis(values, -1, 0),
        photometric="minisblack",
        compression="zlib",
        compressionargs={"level": 1},
        metadata={"axes": "CZYX"},
    )


def is_derived(path: Path) -> bool:
    return _FOLDER in path.parts


def content_digest(path: Path) -> str:
    """Runs store this. A derived file's bytes may change with a library, so its pixels count."""
    if is_derived(path):
        pixels = tifffile.imread(path)
        form = f"{pixels.shape} {pixels.dtype.name}".encode()
        return hashlib.sha256(form + pixels.tobytes()).hexdigest()[:20]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


def number_classes(names: Iterable[str], settings: DataSettings) -> dict[str, int]:
    """Each name's number: in the order of `data.class_names` if that has them all."""
    numbers = {name: 0 if plain(name) in _BACKGROUND else IGNORE for name in names}
    own = [name for name in numbers if plain(name) not in _BACKGROUND | _IGNORED]
    wanted = [name for name in settings.class_names if plain(name) not in _BACKGROUND]
    if set(own) <= set(wanted):
        own = wanted
    elif wanted and not settings.classes and (len(wanted) != len(own) or set(wanted) & set(own)):
        raise UserError(
            f"The data's classes are {some(own)}, but those of data.class_names, or of the "
            f"model, are {some(wanted)}. Give each class the same name in both."
        )
    if len(own) >= IGNORE:
        raise UserError(
            f"The data names {len(own)} classes ({some(own)}), and the limit is {IGNORE - 1}. "
            "Give the objects of one class one name."
        )
    return numbers | {name: number for number, name in enumerate(own, 1)}


def class_labels(numbers: dict[str, int]) -> dict[str, int]:
    """As `Listing.labels` has them."""
    named = {"ignore" if n == IGNORE else name: n for name, n in numbers.items() if n}
    return {"background": 0} | named


def painted(shape: Sequence[int], regions: Iterable[Region]) -> UInt8[np.ndarray, "height width"]:
    """Later regions cover earlier ones."""
    labels = np.zeros(shape, np.uint8)
    for number, inside in regions:
        labels[inside] = number
    return labels


def largest_first(regions: Iterable[Region]) -> list[Region]:
    """Where nothing gives an order, a tumour must show on top of its organ."""
    return sorted(regions, key=lambda region: (-np.count_nonzero(region[1]), region[0]))
