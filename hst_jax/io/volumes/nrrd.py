"""NRRD, with its voxels in the same file or in another."""

import io
import math
import re
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from hst_jax.io.volumes.grid import MILLIMETRES, Grid, affine_of
from hst_jax.io.volumes.volume import Values, Volume, Voxels

_TO_LPS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1.0, -1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1.0, -1, 1, 1)),
}
_OF_THE_SPACE = ("space", "space dimension", "space origin", "space units")
_OF_EACH_AXIS = ("space directions", "spacings")


def segments(path: Path) -> dict[str, str]:
    """Each of 3D Slicer's segments by its name, with its label in this file."""
    header = nrrd.read_header(str(path)) if path.suffix == ".nrrd" else {}
    keys = (key for key in header if re.fullmatch(r"Segment\d+_Name", key))
    return {header[key]: header.get(key.replace("Name", "LabelValue"), "1") for key in keys}


def open_nrrd(path: Path) -> Volume:
    header = nrrd.read_header(str(path))
    if "sizes" not in header:
        raise EOFError("its header is incomplete")
    sizes = header["sizes"].tolist()
    spatial = _spatial_axes(header)
    shape = (*(sizes[axis] for axis in spatial), 1)[:3]
    kept = {key: header[key] for key in _OF_THE_SPACE if key in header}
    kept |= {key: header[key][spatial] for key in _OF_EACH_AXIS if key in header}
    if "space directions" in kept:
        origin = kept.get("space origin", np.zeros(3))[:3]
        affine = affine_of(kept["space directions"][:, :3], origin)
        to_lps = np.diag(_TO_LPS.get(header.get("space", "").lower(), np.ones(4)))
        unit = MILLIMETRES.get(header.get("space units", ["mm"])[0], 1.0)
        grid = Grid.from_lps(shape, to_lps @ affine, unit)
    else:
        grid = Grid.bare(shape[::-1], [*kept.get("spacings", [0] * 3), 1][2::-1])

    def read() -> Values:
        values = np.moveaxis(nrrd.read(str(path))[0], spatial[::-1], range(len(spatial)))
        return values.reshape(*shape[::-1], -1)

    def encode(voxels: Voxels) -> bytes:
        file = io.BytesIO()
        nrrd.write(file, voxels.T.reshape(shape[: len(spatial)]), dict(kept), compression_level=1)
        return file.getvalue()

    return Volume(path, grid, math.prod(sizes) // (math.prod(shape) or 1), read, ".nrrd", encode)


def data_file(path: Path) -> Path:
    header = nrrd.read_header(str(path))
    return path.parent / header.get("data file", header.get("datafile", path.name))


def _spatial_axes(header: dict[str, Any]) -> list[int]:
    """The others, such as a list of sequences, are channels."""
    if "space directions" in header:
        is_spatial = np.isfinite(header["space directions"]).all(axis=1)
    else:
        kinds = header.get("kinds", ["domain"] * header["dimension"])
        is_spatial = [kind in ("domain", "space", "???", "none") for kind in kinds]
    if sum(is_spatial) < 2:
        raise ValueError("it has fewer than two axes in space")
    return np.flatnonzero(is_spatial)[:3].tolist()
