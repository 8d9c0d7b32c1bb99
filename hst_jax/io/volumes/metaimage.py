"""MetaImage: lines of `Key = value`, then the voxels (.mha) or their file's name (.mhd)."""

import io
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.io.volumes.grid import Grid, affine_of
from hst_jax.io.volumes.volume import Values, Volume, Voxels, filled

_TYPES = {"CHAR": "i1", "UCHAR": "u1", "SHORT": "i2", "USHORT": "u2", "INT": "i4", "UINT": "u4"}
_TYPES |= {"LONG_LONG": "i8", "ULONG_LONG": "u8", "FLOAT": "f4", "DOUBLE": "f8"}
_TYPES |= {"LONG": "i4", "ULONG": "u4"}
_SYNONYMS = {
    **dict.fromkeys(("Origin", "Position"), "Offset"),
    **dict.fromkeys(("Rotation", "Orientation"), "TransformMatrix"),
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}
_MAX_HEADER = 2**20


def open_metaimage(path: Path) -> Volume:
    header, end = _header(path)
    sizes = [int(size) for size in header["DimSize"].split()]
    count, samples = min(len(sizes), 3), int(header.get("ElementNumberOfChannels", 1))
    shape = (*sizes, 1)[:3]

    def numbers(key: str, default: np.ndarray) -> np.ndarray:
        given = np.array(header[key].split(), float) if key in header else default
        return given.reshape(default.shape)

    spacing = numbers("ElementSpacing", numbers("ElementSize", np.ones(len(sizes))))[:count]
    directions = numbers("TransformMatrix", np.eye(len(sizes)))[:count, :count]
    origin = numbers("Offset", np.zeros(len(sizes)))[:count]

    def read() -> Values:
        stored = _voxels(path, header, end, (math.prod(sizes[3:]), *shape[::-1], samples))
        return np.moveaxis(stored, 0, 3).reshape(*shape[::-1], -1)

    def encode(voxels: Voxels) -> bytes:
        packed = zlib.compress(np.ascontiguousarray(voxels).data, 1)
        fields: dict[str, Any] = {
            "ObjectType": "Image",
            "NDims": count,
            "BinaryData": True,
            "BinaryDataByteOrderMSB": False,
            "CompressedData": True,
            "CompressedDataSize": len(packed),
            "TransformMatrix": directions,
            "Offset": origin,
            "ElementSpacing": spacing,
            "DimSize": sizes[:count],
            "ElementType": next(f"MET_{name}" for name in _TYPES if voxels.dtype == _TYPES[name]),
            "ElementDataFile": "LOCAL",
        }
        lines = (f"{key} = {' '.join(map(str, np.ravel(fields[key])))}\n" for key in fields)
        return "".join(lines).encode() + packed

    grid = Grid.from_lps(shape, affine_of(directions * spacing[:, None], origin))
    return Volume(path, grid, math.prod(sizes[3:]) * samples, read, ".mha", encode)


def data_file(path: Path) -> Path:
    name = _header(path)[0]["ElementDataFile"]
    return path if name.upper() == "LOCAL" else path.parent / name


def _header(path: Path) -> tuple[dict[str, str], int]:
    """The fields, and where they end."""
    with path.open("rb") as file:
        lines, header = io.BytesIO(file.read(_MAX_HEADER)), {}
    for line in lines:
        key, _, value = (part.strip() for part in line.decode(errors="replace").partition("="))
        header[_SYNONYMS.get(key, key)] = value
        if key == "ElementDataFile" and header.keys() >= {"DimSize", "ElementType"}:
            return header, lines.tell()
    raise ValueError("it has no MetaImage header")


def _voxels(path: Path, header: dict[str, str], end: int, shape: tuple[int, ...]) -> np.ndarray:
    def is_set(key: str, default: str = "False") -> bool:
        return header.get(key, default)[:1] in "Tt1"

    source = data_file(path)
    if not source.is_file():
        raise ValueError(f"its voxels are to be in {source.name}, which is no file beside it")
    if not is_set("BinaryData", "True"):
        raise ValueError("its voxels are written as text")
    kind = _TYPES[header["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")]
    dtype = np.dtype("<>"[is_set("BinaryDataByteOrderMSB")] + kind)
    skipped = int(header.get("HeaderSize", 0))
    if skipped < 0:  # The voxels end the file.
        skipped = max(os.path.getsize(source) - math.prod(shape) * dtype.itemsize, 0)
    with source.open("rb") as file:
        file.seek(skipped or end * (source == path))
        if not is_set("CompressedData"):
            return filled(file.read, shape, dtype)
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with either zlib's or gzip's header

        def read(size: int) -> bytes:
            return stream.decompress(stream.unconsumed_tail or file.read(size + 64), size)

        return filled(read, shape, dtype)
