"""Any volume's file, opened by its header; and a file of labels or of a map on its grid."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from hst_jax.errors import UserError
from hst_jax.io.decoding import decoding, is_dicom, is_tiff
from hst_jax.io.names import dimensions, holds_arrays
from hst_jax.io.volumes import arrays, metaimage, nifti, nrrd, series, tiff
from hst_jax.io.volumes.volume import Volume, Voxels, reading

PathLike = str | os.PathLike[str]
# A file, the folder of a DICOM series, or one of those for each channel.
Source = PathLike | Sequence[PathLike]

_OPENERS = {
    (".nii", ".nii.gz"): nifti.open_nifti,
    (".nrrd", ".nhdr"): nrrd.open_nrrd,
    (".mha", ".mhd"): metaimage.open_metaimage,
}
_MEASURED = 8
_DETACHED = {".mhd": metaimage.data_file, ".nhdr": nrrd.data_file}


def paths_of(source: Source) -> list[Path]:
    return [Path(source)] if isinstance(source, str | os.PathLike) else list(map(Path, source))


def open_volume(path: PathLike, is_mask: bool = False) -> Volume | None:
    """Its header. None for a picture's file. `is_mask` chooses among a file's arrays."""
    path = Path(path)
    with reading(path):
        if path.is_dir():
            return series.open_series(path)
        if holds_arrays(path):
            return arrays.open_array(path, is_mask)
        for suffixes, opener in _OPENERS.items():
            if path.name.lower().endswith(suffixes):
                return opener(path)
    with decoding(path):
        if is_dicom(path):
            return series.open_frames(path)
        return tiff.open_tiff(path) if is_tiff(path) else None


def is_volume(path: PathLike) -> bool:
    volume = open_volume(path)
    return volume is not None and not volume.is_picture


def largest_volume(paths: Iterable[PathLike]) -> int:
    """About how many voxels, by a few headers: `in_parallel` takes fewer threads for more."""
    by_bytes = sorted(map(Path, paths), key=lambda path: sum(map(_bytes, files_of(path))))
    sizes = [1]
    for path in by_bytes[-_MEASURED:]:
        with contextlib.suppress(UserError):  # Reading it will name the fault.
            sizes.append(volume.size if (volume := open_volume(path)) else 1)
    return max(sizes)


def _bytes(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def files_of(path: Path) -> list[Path]:
    """The files that hold a scan: a series' slices, or a header and its voxels."""
    with contextlib.suppress(UserError), reading(path):  # Reading it will name the fault.
        if path.is_dir():
            return series.slice_files(path)
        if data_file := _DETACHED.get(path.suffix.lower()):
            return [path, data_file(path)]
    return [path]


def volume_file(voxels: Voxels, source: Source | Volume) -> tuple[str, bytes]:
    """The suffix and content of a file on a scan's own grid, with nothing else of its header.

    `voxels`, in the standard orientation, are written as uint8 or else as float32. The format is
    the scan's, but NIfTI for DICOM, and one file where the scan has a header apart.
    """
    volume = source if isinstance(source, Volume) else open_volume(paths_of(source)[0])
    if volume is None:
        raise UserError(f"{source} is a picture, and has no grid for a volume.")
    if voxels.shape != volume.grid.shape:
        raise UserError(
            f"{volume.path} has {dimensions(volume.grid.shape)} voxels, but what is to be written "
            f"on its grid has {dimensions(voxels.shape)}."
        )
    is_byte = voxels.dtype.kind != "f" and 0 <= voxels.min() <= voxels.max() <= 255
    voxels = voxels.astype(np.uint8 if is_byte else np.float32, copy=False)
    return volume.suffix, volume.encode(volume.grid.to_stored(voxels))
