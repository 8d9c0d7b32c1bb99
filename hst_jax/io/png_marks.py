"""Text chunks by which our PNG files say what they are, wherever they are copied."""

import hashlib
import os
import shlex
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.PngImagePlugin
from numpy.typing import ArrayLike

from hst_jax.io.names import some
from hst_jax.io.output_folder import LEDGER, OutputFolder
from hst_jax.io.writing import replace_file

KIND, PIXELS = "hst-jax", "hst-jax pixels"
MASK_KINDS = ("mask", "labels")

_HEADER = slice(16, 29)  # IHDR's data in a file
_COLOUR_TYPE, _PALETTE = 9, 3  # a byte of it, and a value of that


def encode(pixels: ArrayLike, kind: str, marks: dict[str, str], palette: bytes = b"") -> bytes:
    """An editor may keep the chunks, so one of them is a digest of the pixels."""
    return _png(pixels, {KIND: kind, PIXELS: _digest(pixels), **marks}, palette)


def marks_of(path: str | os.PathLike[str]) -> dict[Any, Any]:
    try:
        with PIL.PngImagePlugin.PngImageFile(os.fspath(path)) as picture:
            return picture.info
    except (OSError, SyntaxError, ValueError):
        return {}


def is_untouched(path: str | os.PathLike[str]) -> bool:
    """Whether `hst-jax predict` wrote the file, and no pixel has changed since."""
    try:
        with PIL.PngImagePlugin.PngImageFile(os.fspath(path)) as picture:
            return PIXELS in picture.info and picture.info[PIXELS] == _digest(np.asarray(picture))
    except (OSError, SyntaxError, ValueError):
        return False


def is_prediction(path: Path, masks_only: bool = False) -> bool:
    """An output of `predict`, as it was written. A PNG's marks tell, and else a folder's ledger."""
    kind = marks_of(path).get(KIND)
    if kind is not None or path.suffix.lower() == ".png":
        return (kind in MASK_KINDS or not masks_only) and is_untouched(path)
    folder, name = ledger_of(path, masks_only)
    return folder.is_untouched(name)


def untouched_predictions(true_masks: Iterable[Path]) -> list[str]:
    """The problem, if there is one, that some of these true masks are only a model's guesses."""
    found = sorted(path for path in set(true_masks) if is_prediction(path, masks_only=True))
    if not found:
        return []
    return [
        f"Masks that `hst-jax predict` wrote, and nobody has changed, are no truth. There are "
        f"{len(found)}: {some(found, 3)}.\nCorrect them, or move them away. Accept those that you "
        f"have checked, by file or by folder: hst-jax accept {shlex.quote(str(found[0]))}"
    ]


def accept(path: Path) -> bool:
    """Make an untouched predicted mask a file of the user's. False for any other file."""
    if not is_prediction(path, masks_only=True):
        return False
    if KIND not in marks_of(path):
        folder, name = ledger_of(path)
        folder.release(name)
        return True
    with PIL.PngImagePlugin.PngImageFile(path) as picture:
        content = _png(np.asarray(picture), {}, bytes(picture.getpalette() or ()))
    replace_file(path, content)
    return True


def ledger_of(path: Path, masks_only: bool = True) -> tuple[OutputFolder, str]:
    """The folder above that noted this file, and its name there. A map's note is one word."""
    file = Path(os.path.abspath(path))
    for top in (top for top in file.parents if os.access(top / LEDGER, os.R_OK)):
        folder, name = OutputFolder(top), file.relative_to(top).as_posix()
        if (note := folder.note(name)) and (" " in note or not masks_only):
            return folder, name
    return OutputFolder(file.parent), file.name


def _png(pixels: ArrayLike, marks: dict[str, str], palette: bytes) -> bytes:
    """imagecodecs is four to nine times as fast as Pillow, but writes no text and no palette."""
    fast = {"strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.UP}
    plain = memoryview(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=1, **fast))
    header = bytearray(plain[_HEADER])
    if palette:
        header[_COLOUR_TYPE] = _PALETTE
    chunks = [b"IHDR" + header, *([b"PLTE" + palette] if palette else [])]
    chunks += [f"tEXt{key}\0{text}".encode("latin-1") for key, text in marks.items()]
    framed = ((len(x) - 4).to_bytes(4) + x + zlib.crc32(x).to_bytes(4) for x in chunks)
    return b"".join([plain[:8], *framed, plain[_HEADER.stop + 4 :]])


def _digest(pixels: ArrayLike) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:16]
