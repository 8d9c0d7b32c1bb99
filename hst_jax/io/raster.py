"""A decoded file, before it is taken as a picture or as labels."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped, UInt8

from hst_jax.errors import UserError

MAX_PIXELS = 150_000_000


@dataclasses.dataclass(frozen=True)
class Raster:
    pixels: Shaped[np.ndarray, "height width *rgb"]  # as stored; indices if there is a palette
    palette: UInt8[np.ndarray, "entries 3"] | None = None
    alpha: Shaped[np.ndarray, "height width"] | None = None
    orientation: int = 1  # the EXIF tag
    lossy: bool = False
    inverted: bool = False  # the lowest value is white
    rescale: tuple[float, float] = (1.0, 0.0)  # slope and intercept, to physical units
    window: tuple[float, ...] = ()  # the range that the file asks to be shown
    spacing: tuple[float, float] | None = None
    patient: str | None = None  # hashed


def upright(pixels: Shaped[np.ndarray, "..."], orientation: int) -> Shaped[np.ndarray, "..."]:
    """Turn stored pixels the way that a viewer does for this EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def split_alpha(pixels: Shaped[np.ndarray, "height width *channels"]) -> dict[str, Any]:
    """The `pixels` and `alpha` of a grey or RGB array that may end in an alpha channel."""
    if pixels.ndim == 2:
        return {"pixels": pixels}
    channels = pixels.shape[2]
    colour = pixels[..., 0] if channels < 3 else pixels[..., :3]
    return {"pixels": colour, "alpha": pixels[..., -1] if channels in (2, 4) else None}


def check_extent(path: Path | str, height: int, width: int, frames: int = 1) -> None:
    """Refuse, from the header alone, what is not one picture of a size that fits in memory."""
    if frames > 1:
        raise not_flat(path, f"holds {frames} pages, frames or channels")
    if height * width > MAX_PIXELS:
        raise too_large(path)


def not_flat(path: Path | str, what: str) -> UserError:
    return UserError(f"{path} {what}, and only 2D images are read. Save each as a file of its own.")


def too_large(path: Path | str) -> UserError:
    return UserError(
        f"{path} is above the limit of {MAX_PIXELS // 10**6} megapixels. "
        "Scale it down or cut it into tiles."
    )
