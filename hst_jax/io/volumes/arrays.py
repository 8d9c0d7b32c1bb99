"""Pictures and volumes stored as arrays in .npy, .npz and HDF5 files."""

import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.errors import UserError
from hst_jax.io.names import MASK_WORD, some
from hst_jax.io.raster import check_extent
from hst_jax.io.volumes.grid import Grid
from hst_jax.io.volumes.volume import Values, Volume, Voxels, reading

_MAX_CHANNELS, _MIN_SIDE = 4, 8
_MOST_LABELS = 32


def array_sides(path: Path) -> dict[str, list[int]]:
    """Each picture's or volume's sides by its key, from the headers. Tables are passed over."""
    with reading(path):
        return {
            key: [side for side in shape if side > 1]
            for key, shape, dtype in _forms(path)
            if dtype.kind in "buif" and sum(side >= _MIN_SIDE for side in shape) >= 2
        }


def is_flat(sides: list[int]) -> bool:
    return len(sides) < 4 and sum(side > _MAX_CHANNELS for side in sides) == 2


def open_array(path: Path, is_mask: bool) -> Volume:
    """The file's image or its mask: by their keys, or else by how many values they hold."""
    found = {key: array_of(path, key, sides) for key, sides in array_sides(path).items()}
    if len(found) > 1:
        found = {key: found[key] for key in found if _has_mask_key(key) == is_mask} or found
    if len(found) > 1:
        found = {
            key: found[key] for key in found if _has_few_values(found[key]) == is_mask
        } or found
    if len(found) != 1:
        kind = "mask" if is_mask else "image"
        raise UserError(
            f"{path} has {len(found)} arrays that could be the {kind} ({some(list(found))}). "
            f"Save the {kind} in a file of its own."
        )
    return found.popitem()[1]


def _has_mask_key(key: str) -> bool:
    return bool(re.search(rf"(?i)(?<![a-z]){MASK_WORD}(?![a-z])", key))


def _has_few_values(volume: Volume) -> bool:
    return len(np.unique(volume.read()[:, ::3, ::3])) <= _MOST_LABELS


def array_of(path: Path, key: str, sides: list[int]) -> Volume:
    if len(sides) > 4:
        raise UserError(f"{path} has an array of {len(sides)} axes. Save each volume on its own.")
    is_picture = is_flat(sides)
    shape, channels, axis = list(sides), 1, None
    if len(sides) == 4 - is_picture:
        axis = int(np.argmin(sides)) if is_picture else min(0, 3, key=sides.__getitem__)
        channels = shape.pop(axis)
    if is_picture:
        check_extent(path, *shape)
    grid = Grid.bare([1] * is_picture + shape)

    def read() -> Values:
        values = _load(path, key).reshape(sides)
        values = values.astype(np.uint8) if values.dtype == bool else values
        values = values if axis is None else np.moveaxis(values, axis, -1)
        return values.reshape(*grid.stored_shape, channels)

    suffix = path.suffix.lower()
    encode = functools.partial(_encode, suffix)
    return Volume(path, grid, channels, read, suffix, encode, is_picture=is_picture)


def _forms(path: Path) -> Iterator[tuple[str, tuple[int, ...], np.dtype]]:
    if path.suffix.lower() == ".npy":
        array = np.load(path, mmap_mode="r")
        yield "", array.shape, array.dtype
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
                yield key, shape, dtype
    else:
        with _hdf5(path, "r") as store:
            keys: list[str] = []
            store.visit(keys.append)
            for key in keys:
                if hasattr(item := store[key], "shape"):  # A group has none.
                    yield key, item.shape or (), item.dtype


def _load(path: Path, key: str) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return np.load(path)
    with np.load(path) if path.suffix.lower() == ".npz" else _hdf5(path, "r") as store:
        return store[key][()]


def _encode(suffix: str, voxels: Voxels) -> bytes:
    file = io.BytesIO()
    if suffix == ".npy":
        np.save(file, voxels)
    elif suffix == ".npz":
        np.savez_compressed(file, label=voxels)
    else:
        with _hdf5(file, "w") as store:
            store.create_dataset("label", data=voxels, compression="gzip")
    return file.getvalue()


def _hdf5(file: Path | io.BytesIO, mode: str) -> Any:
    import h5py

    return h5py.File(file, mode, locking=False)
