"""Text chunks by which our PNG files say what they are, wherever they are copied."""

import hashlib
import io
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.PngImagePlugin

from hst_jax.io.names import some
from hst_jax.io.writing import replace_file

KIND, PIXELS = "hst-jax", "hst-jax pixels"
MASK_KINDS = ("mask", "labels")


def encode(picture: PIL.Image.Image, kind: str, marks: dict[str, str]) -> bytes:
    """An editor may keep the chunks, so one of them is a digest of the pixels."""
    return _png(picture, {KIND: kind, PIXELS: _digest(picture), **marks})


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
            return PIXELS in picture.info and picture.info[PIXELS] == _digest(picture)
    except (OSError, SyntaxError, ValueError):
        return False


def untouched_predictions(true_masks: Iterable[Path]) -> list[str]:
    """The problem, if there is one, that some of these true masks are only a model's guesses."""
    found = sorted(filter(_is_untouched_mask, set(true_masks)))
    if not found:
        return []
    return [
        f"Masks that `hst-jax predict` wrote, and nobody has changed, are no truth. There are "
        f"{len(found)}: {some(found, 3)}.\nCorrect them, or move them away. Accept those that you "
        f"have checked, by file or by folder: hst-jax accept {shlex.quote(str(found[0]))}"
    ]


def accept(path: Path) -> bool:
    """Make an untouched predicted mask a plain PNG of the same pixels. False for any other file."""
    if not _is_untouched_mask(path):
        return False
    with PIL.PngImagePlugin.PngImageFile(path) as picture:
        content = _png(picture, {})
    replace_file(path, content)
    return True


def _is_untouched_mask(path: Path) -> bool:
    return marks_of(path).get(KIND) in MASK_KINDS and is_untouched(path)


def _png(picture: PIL.Image.Image, marks: dict[str, str]) -> bytes:
    chunks, file = PIL.PngImagePlugin.PngInfo(), io.BytesIO()
    for key, text in marks.items():
        chunks.add_text(key, text)
    picture.save(file, "PNG", pnginfo=chunks, bits=8)
    return file.getvalue()


def _digest(picture: PIL.Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()[:16]
