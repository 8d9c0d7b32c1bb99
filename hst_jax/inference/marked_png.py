"""PNG files that say what hst-jax wrote in them, so that it can tell them from other files."""

from pathlib import Path

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
from jaxtyping import UInt8

_KEY = "hst-jax"


def write_png(
    path: Path, pixels: UInt8[np.ndarray, "H W *rgb"], kind: str, palette: bytes = b""
) -> None:
    picture = PIL.Image.fromarray(pixels)
    if palette:
        picture.putpalette(palette)
    text = PIL.PngImagePlugin.PngInfo()
    text.add_text(_KEY, kind)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Through a hidden file, so that an interrupted run leaves no half-written mask.
    partial = path.with_name(".partial.png")
    picture.save(partial, pnginfo=text, bits=8)
    partial.replace(path)


def kind_of(path: Path) -> str | None:
    """The kind that `write_png` was given, or None for a file from anywhere else."""
    try:
        with PIL.PngImagePlugin.PngImageFile(path) as picture:
            return picture.info.get(_KEY)
    except (OSError, SyntaxError, ValueError):
        return None
