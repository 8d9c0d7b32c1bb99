"""Pictures stored as arrays in .npy, .npz and HDF5 files, unpacked as if each were a file."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.listing import Listing
from hst_jax.data.sources import derived
from hst_jax.errors import UserError
from hst_jax.io.names import some
from hst_jax.io.raster import MAX_PIXELS, too_large

_SUFFIX = re.compile(r"(?:\.npy)?\.(?:npy|npz|h5|hdf5)$", re.IGNORECASE)
_MAX_CHANNELS, _MIN_SIDE = 4, 8

Form = tuple[tuple[int, ...], np.dtype]


def holds_arrays(path: Path) -> bool:
    return bool(_SUFFIX.search(path.name))


def unpack_arrays(
    paths: Sequence[Path], root: Path, settings: DataSettings, listing: Listing
) -> dict[Path, Path]:
    """Each picture's file in the cache, by the path that it goes by: a.npz gives KEY/a.tif."""

    def build(folder: Path) -> None:
        written, stacks = [], []
        for path in track(paths, "Unpacking arrays", len(paths)):
            for key, shape, pixels in _arrays(path):
                if pixels is None:
                    stacks.append(f"{path.relative_to(root)}: {key or 'its array'} {shape}")
                    continue
                # A key is the file's own text, and must not lead out of the folder.
                folders = [part for part in re.split(r"[/\\]", key) if part.strip(".")]
                name = _SUFFIX.sub(".tif", path.name)
                relative = Path(path.parent.relative_to(root), *folders, name)
                if (folder / relative).exists():
                    raise UserError(f"{path} has a twin in another format. Keep one of them.")
                derived.write_array(folder / relative, pixels)
                written.append(relative.as_posix())
        (folder / "index.json").write_text(json.dumps([written, stacks]))

    folder = derived.derive(settings, paths, str(root), build)
    written, stacks = json.loads((folder / "index.json").read_bytes())
    if stacks:
        (listing.remarks if written else listing.problems).append(
            f"{len(stacks)} arrays under {root} are volumes or stacks, and only 2D images are "
            f"read ({some(stacks, 2)}). Save each image and its mask in a file of their own."
        )
    return {Path(relative): folder / relative for relative in written}


def _arrays(path: Path) -> Iterator[tuple[str, tuple[int, ...], np.ndarray | None]]:
    """Keys, shapes and pixels, channels last. A stack has no pixels, and a table no entry."""
    try:
        for key, (shape, dtype), source in _stored(path):
            sides = [side for side in shape if side > 1]
            large = [side for side in sides if side > _MAX_CHANNELS]
            if dtype.kind not in "buif" or sum(side >= _MIN_SIDE for side in sides) < 2:
                continue
            if len(large) > 2 or len(sides) > 3:
                yield key, shape, None
                continue
            if large[0] * large[1] > MAX_PIXELS:
                raise too_large(path)
            pixels = np.squeeze(source[key] if isinstance(source, np.lib.npyio.NpzFile) else source)
            yield key, shape, np.moveaxis(pixels, np.argmin(sides), -1) if sides[2:] else pixels
    except (UserError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, NumPy and HDF5 each have their own.
        cause = " ".join(str(error).split())
        raise UserError(
            f"{path} cannot be read as arrays of numbers ({cause}). Save it again, or remove it."
        ) from None


def _stored(path: Path) -> Iterator[tuple[str, Form, Any]]:
    """Each array's key and form, from its header alone, with where to read it."""
    if path.suffix.lower() == ".npy":
        array = np.load(path, mmap_mode="r")
        yield "", (array.shape, array.dtype), array
    elif path.suffix.lower() == ".npz":
        with np.load(path) as archive:
            for key in archive.files:
                with archive.zip.open(f"{key}.npy") as file:
                    headers = np.lib.format
                    is_old = headers.read_magic(file) == (1, 0)
                    read = (
                        headers.read_array_header_1_0 if is_old else headers.read_array_header_2_0
                    )
                    shape, _, dtype = read(file)
                yield key, (shape, dtype), archive
    else:
        import h5py

        with h5py.File(path, "r", locking=False) as store:
            keys: list[str] = []
            store.visit(keys.append)
            for key in keys:
                if isinstance(item := store[key], h5py.Dataset):
                    yield key, (item.shape or (), item.dtype), item
