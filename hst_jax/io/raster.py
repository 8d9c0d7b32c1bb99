"""A decoded file, before it is taken as a picture or as labels."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32, Shaped, UInt8

from hst_jax.errors import UserError

MAX_PIXELS = 150_000_000
OPAQUE = (1, 255, 65535)


@dataclasses.dataclass(frozen=True)
class Raster:
    pixels: Shaped[np.ndarray, "height width *rgb"]  # as stored; indices if there is a palette
    palette: UInt8[np.ndarray, "entries 3"] | None = None
    alpha: Shaped[np.ndarray, "height width"] | None = None
    extra: Shaped[np.ndarray, "height width"] | None = None  # a second or fourth channel of data
    orientation: int = 1  # the EXIF tag
    lossy: bool = False
    inverted: bool = False  # the lowest value is white
    rescale: tuple[float, float] = (1.0, 0.0)  # slope and intercept, to physical units
    # How the file asks its rescaled values to be shown: a window, to [0, 1], or a table of levels.
    voi_window: Callable[[np.ndarray], Float32[np.ndarray, "height width"]] | None = None
    voi_lut: Callable[[np.ndarray], Shaped[np.ndarray, "height width"]] | None = None
    spacing: tuple[float, float] | None = None
    modality: str = ""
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


def split_channels(
    pixels: Shaped[np.ndarray, "height width *channels"], has_alpha: bool = True
) -> dict[str, Any]:
    """A raster's `pixels`, grey or RGB, with a second or fourth channel as `alpha` or `extra`."""
    if pixels.ndim == 2:
        return {"pixels": pixels}
    count, last = pixels.shape[2], pixels[..., -1]
    fields = {"pixels": pixels[..., 0] if count < 3 else pixels[..., :3]}
    if count in (2, 4):
        # Some writers pad pixels with a constant. An empty second channel is still a channel.
        is_padding = last.min() == last.max() and (count == 4 or last.max() in OPAQUE)
        fields["alpha" if has_alpha or is_padding else "extra"] = last
    return fields


def check_extent(path: Path | str, height: int, width: int, frames: int = 1) -> None:
    """Refuse, from the header alone, what is not one picture of a size that fits in memory."""
    if frames > 1:
        raise not_flat(path, f"holds {frames} pages, frames or channels")
    if height * width > MAX_PIXELS:
        raise too_large(path)


def check_finite(values: Shaped[np.ndarray, "..."], name: object) -> None:
    if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        raise UserError(f"{name} holds NaN or infinite values. Replace them with numbers.")


def not_flat(path: Path | str, what: str) -> UserError:
    return UserError(f"{path} {what}, and only 2D is read here. Save each as a file of its own.")


def too_large(path: Path | str) -> UserError:
    return UserError(
        f"{path} is above the limit of {MAX_PIXELS // 10**6} megapixels. "
        "Scale it down or cut it into tiles."
    )
