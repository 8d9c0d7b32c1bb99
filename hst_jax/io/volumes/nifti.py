"""NIfTI-1 and NIfTI-2."""

import functools
import gzip
import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from hst_jax.io.volumes.grid import MILLIMETRES, RAS_TO_LPS, Grid
from hst_jax.io.volumes.volume import Values, Volume, Voxels, filled, rescaled

# All that a written file takes from its source. Other fields may name the patient.
_GEOMETRY = ("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z")
_QFORM = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_UNITS = {1: "m", 3: "micron"}  # by the low three bits of xyzt_units

nibabel.imageglobals.logger.disabled = True  # It reports, unasked, what it mends in a header.


def open_nifti(path: Path) -> Volume:
    image: Any = nibabel.load(path)
    stored, shape = image.dataobj, (*image.shape, 1, 1)[:3]
    unit = MILLIMETRES[_UNITS.get(int(image.header["xyzt_units"]) % 8, "mm")]
    planes, is_packed = math.prod(image.shape[3:]), path.suffix.lower() == ".gz"

    def read() -> Values:
        with (gzip.open if is_packed else open)(path, "rb") as file:
            file.seek(stored.offset)
            values = np.moveaxis(filled(file.read, (planes, *shape[::-1]), stored.dtype), 0, -1)
        if stored.dtype.names:  # RGB
            return np.concatenate([values[name] for name in stored.dtype.names], -1)
        return rescaled(values, stored.slope, stored.inter)

    affine, steps = image.affine, np.abs(image.header["pixdim"][1:4])
    # Some writers leave the scale out of the affine.
    if np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1) and (steps > 0).all():
        affine = affine * [*steps, 1]
    grid = Grid.from_lps(shape, RAS_TO_LPS @ affine, unit)
    channels = planes * len(stored.dtype.names or "1")
    encode = functools.partial(_encode, image, is_packed)
    return Volume(path, grid, channels, read, ".nii.gz" if is_packed else ".nii", encode)


def encode_on(grid: Grid, voxels: Voxels) -> bytes:
    """A .nii.gz file, for a scan in a format that has no place for a mask."""
    image = nibabel.Nifti1Image(voxels.T, RAS_TO_LPS @ grid.lps, dtype=voxels.dtype)
    image.set_qform(image.affine, "scanner")
    image.set_sform(RAS_TO_LPS @ grid.lps, "scanner")
    image.header.set_xyzt_units("mm")
    return _packed(image)


def _encode(source: Any, is_packed: bool, voxels: Voxels) -> bytes:
    image = type(source)(voxels.T.reshape(source.shape[:3]), None, dtype=voxels.dtype)
    for field in _GEOMETRY + _QFORM:
        image.header[field] = source.header[field]
    return _packed(image) if is_packed else image.to_bytes()


def _packed(image: nibabel.Nifti1Image) -> bytes:
    return gzip.compress(image.to_bytes(), 1, mtime=0)
