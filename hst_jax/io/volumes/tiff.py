"""TIFF stacks, and TIFF pictures with more than four samples."""

import functools
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from hst_jax.errors import UserError
from hst_jax.io.decoding import tiff_planes
from hst_jax.io.volumes.grid import MILLIMETRES, Grid
from hst_jax.io.volumes.volume import Values, Volume, Voxels


def open_tiff(path: Path) -> Volume | None:
    """None for a picture that `decode` takes."""
    with tifffile.TiffFile(path) as tiff:
        pages, planes = tiff_planes(tiff)
        if planes == 1:
            return None
        # tifffile stops at the last page that is there, even if that points to a further one.
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
            raise EOFError("the file is truncated")
        series = next(each for each in tiff.series if each.keyframe.offset == pages[0].offset)
        axes, shape = series.axes, series.shape
        # Pages that were appended one by one are a series each.
        is_appended = series.size < len(pages) * pages[0].size
        if is_appended:
            axes, shape = "Z" + pages[0].axes, (len(pages), *pages[0].shape)
        if len({page.shape for page in pages}) > 1:
            raise UserError(f"{path} has pages of several sizes. Save each as a file of its own.")
        spacing, place = _spacing(tiff, pages[0]), tiff.series.index(series)
        keys = [page.index for page in pages]
    order = _order(path, axes, shape)
    is_picture = axes in ("YXS", "SYX")
    sides = (1,) * is_picture + tuple(shape[axis] for axis in order[: 3 - is_picture])

    def read() -> Values:
        with tifffile.TiffFile(path) as tiff:
            stored = tiff.asarray(keys) if is_appended else tiff.series[place].asarray()
        return stored.reshape(shape).transpose(order).reshape(*sides, -1)

    grid, channels = Grid.bare(sides, spacing), math.prod(shape) // math.prod(sides)
    encode = functools.partial(_encode, grid.spacing)
    return Volume(path, grid, channels, read, ".tif", encode, is_picture=is_picture)


def _order(path: Path, axes: str, shape: tuple[int, ...]) -> list[int]:
    """The places of the slices, rows and columns, and then those of the channels."""
    places = [place for place in range(len(axes)) if shape[place] > 1 or axes[place] in "YX"]
    channels = [place for place in places if axes[place] == "S"]
    # ImageJ's format calls any lone stack's planes channels, unless its writer was told.
    if len(places) - len(channels) > 3:
        channels += [place for place in places if axes[place] == "C"]
    if len(places) - len(channels) == 4 and axes.startswith("QQ"):  # a bare array
        channels.append(min(places[0], places[-1], key=shape.__getitem__))
    spatial = [place for place in places if place not in channels]
    if len(spatial) > 3:
        raise UserError(f"{path} holds several volumes ({axes}). Save each as a file of its own.")
    return spatial + [place for place in range(len(axes)) if place not in spatial]


def _spacing(tiff: tifffile.TiffFile, page: Any) -> list[float] | None:
    """Only ImageJ's and OME's are trusted: a plain TIFF's resolution is for print."""
    if tiff.ome_metadata:
        image = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]
        sizes = (image[0] if isinstance(image, list) else image)["Pixels"]
        return [
            sizes.get(key, 0) * MILLIMETRES.get(sizes.get(f"{key}Unit", "micron"), 0)
            for key in ("PhysicalSizeZ", "PhysicalSizeY", "PhysicalSizeX")
        ]
    imagej = tiff.imagej_metadata or {}
    if unit := MILLIMETRES.get(imagej.get("unit", "")):
        return [imagej.get("spacing", 1) * unit, *(unit / each for each in page.resolution[::-1])]
    return None


def _encode(spacing: tuple[float, ...] | None, voxels: Voxels) -> bytes:
    file, scale = io.BytesIO(), {"spacing": spacing[0], "unit": "mm"} if spacing else {}
    tifffile.imwrite(
        file,
        np.ascontiguousarray(voxels),
        imagej=True,
        photometric="minisblack",
        compression="zlib",
        resolution=(1 / spacing[2], 1 / spacing[1]) if spacing else None,
        metadata={"axes": "ZYX", **scale},
    )
    return file.getvalue()
