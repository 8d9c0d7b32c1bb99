"""What a mask file holds, before any of it is called a class."""

import dataclasses
import itertools
from typing import Any

import cv2
import numpy as np
import scipy.ndimage
from jaxtyping import Bool, Float32, Integer, Shaped

from hst_jax.errors import UserError
from hst_jax.io.raster import Raster, upright

# A code is a grey value, or COLOUR + 0xRRGGBB, so that one integer array holds either.
COLOUR = 1 << 24
Codes = Integer[np.ndarray, "*slices height width"]
Value = int | tuple[int, ...]

MAX_INDEX = 31  # Values up to here are too dark to be meant as brightness.
NOISE = 24  # How far compression moves a value, out of 255.
_VIVID = 180  # between a colour's channels; above what blur between two colours gives
_SAME_HUE = 0.7  # a cosine
_LEAST_REGION = 8  # pixels
_MAX_LISTED = 300
_MAX_REGIONS_TRACED = 32


def code_of(value: Any) -> int:
    if isinstance(value, int):
        return value
    red, green, blue = (int(part) for part in value)
    return red if red == green == blue else COLOUR + (red << 16 | green << 8 | blue)


def value_of(code: int) -> Value:
    return tuple(int(part) for part in channels(code)) if code >= COLOUR else code


def format_value(code: int) -> str:
    """As the user would type it in `data.classes`."""
    return str(value_of(code)).replace(" ", "")


def channels(codes: Any) -> Float32[np.ndarray, "*shape 3"]:
    codes = np.asarray(codes, np.int64)[..., None]
    return np.where(codes >= COLOUR, codes >> np.array([16, 8, 0]) & 255, codes).astype(np.float32)


def luma(codes: Any) -> Float32[np.ndarray, "*shape"]:
    """Luma, which JPEG keeps at full resolution where it halves that of colour."""
    return np.asarray(np.round(channels(codes) @ np.array([0.299, 0.587, 0.114]), 3), np.float32)


@dataclasses.dataclass(frozen=True)
class MaskPixels:
    """An upright mask as codes, with the distinct ones counted."""

    codes: Codes
    values: Integer[np.ndarray, " distinct"]
    counts: Integer[np.ndarray, " distinct"]
    indices: dict[int, int]  # the palette index of each code, in a palette file
    lossy: bool
    zero: int = 0  # the code that is stored as 0: white, if a palette or the header says so

    @classmethod
    def of(cls, raster: Raster, name: object) -> "MaskPixels":
        indices: dict[int, int] = {}
        zero = 0
        if raster.palette is None:
            codes = _plain_codes(raster, name)
            if raster.inverted and raster.pixels.dtype.kind == "u":
                zero = int(np.iinfo(raster.pixels.dtype).max)
        else:
            used = count_codes(raster.pixels)[0].tolist()
            table = np.zeros(len(raster.palette), np.int32)
            table[used] = [code_of(raster.palette[index]) for index in used]
            indices = {int(table[index]): index for index in used}
            # Where two indices share a colour, only the indices tell the classes apart.
            codes = table[raster.pixels] if len(indices) == len(used) else raster.pixels
            indices = indices if len(indices) == len(used) else {}
            zero = code_of(raster.palette[0]) if indices else 0
        alpha = raster.alpha if raster.extra is None else _as_alpha(raster.extra, codes, name)
        if alpha is not None and alpha.min() < max(alpha.max(), 1):
            codes, zero = _without_transparent(codes, alpha), 0
        codes = np.ascontiguousarray(upright(codes, raster.orientation))
        values, counts = count_codes(codes)
        indices = indices if set(indices) == set(values.tolist()) else {}
        return cls(codes, values, counts, indices, raster.lossy, zero)

    def relabel(self, labels: Shaped[np.ndarray, " distinct"]) -> Codes:
        """Replace each of `values` by its label."""
        if self.codes.dtype == np.uint8:
            table = np.zeros(256, np.uint8)
            table[self.values] = labels
            return cv2.LUT(self.codes, table)
        runs, lengths = _runs(self.codes)
        painted = np.asarray(labels, np.uint8)[np.searchsorted(self.values, runs)]
        return np.repeat(painted, lengths).reshape(self.codes.shape)

    def solid(self) -> list[int]:
        """The codes that fill regions, unlike blur and ringing, which only line their edges."""
        if self.lossy and channels(self.values).max() > NOISE:
            return self._plateaus()
        inner, counts = count_codes(self.codes[1:-1, 1:-1][_is_interior(self.codes)])
        totals = self.counts[np.searchsorted(self.values, inner)]
        return inner[counts >= np.maximum(totals / 5, 2)].tolist()

    def border(self) -> Integer[np.ndarray, " distinct"]:
        """How much of the border each value has. Each of the four sides weighs the same."""
        height, width = self.codes.shape
        across, down = (
            np.bincount(np.searchsorted(self.values, sides.ravel()), minlength=len(self.values))
            for sides in (self.codes[[0, -1]], self.codes[:, [0, -1]])
        )
        return across * height + down * width

    def regions(self, background: int) -> tuple[float, bool]:
        """The share of the other values that form one region each, and whether any two touch."""
        others = self.values[self.values != background][:_MAX_REGIONS_TRACED]
        numbers = np.where(
            np.isin(self.values, others), np.searchsorted(others, self.values) + 1, 0
        )
        labels = self.relabel(numbers)
        pieces = [
            cv2.connectedComponents((labels[box] == number).view(np.uint8))[0] - 1
            for number, box in enumerate(scipy.ndimage.find_objects(labels), 1)
        ]
        highest_near = cv2.dilate(labels, np.ones((3, 3), np.uint8))
        return pieces.count(1) / len(pieces), bool(((labels > 0) & (highest_near > labels)).any())

    def other_hues(self, solid: list[int]) -> list[int]:
        """Vivid colours unlike the solid ones. JPEG leaves a small region no flat middle."""

        def hues(codes: Any) -> Float32[np.ndarray, "codes 3"]:
            chroma = channels(codes) - channels(codes).mean(axis=1, keepdims=True)
            return chroma / np.maximum(np.linalg.norm(chroma, axis=1, keepdims=True), NOISE)

        vividness = np.ptp(channels(self.values), axis=1)
        left, found = np.flatnonzero(vividness > _VIVID), [0, *solid]
        while True:
            left = left[(hues(self.values[left]) @ hues(found).T).max(axis=1) < _SAME_HUE]
            if self.counts[left].sum() < _LEAST_REGION:
                return found[len(solid) + 1 :]
            found.append(int(self.values[left[vividness[left].argmax()]]))

    def other_shades(self, solid: list[int]) -> list[int]:
        """The grey of a small, nearly flat region that is far from all solid ones, if any is."""
        if self.codes.dtype != np.uint8 or max(solid, default=0) <= NOISE:
            return []
        is_far = self.relabel(np.abs(self.values[:, None] - [0, *solid]).min(axis=1) > 3 * NOISE)
        spread = cv2.morphologyEx(self.codes, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
        flat = np.sort(self.codes[(is_far > 0) & (spread <= 2 * NOISE)])
        return [int(flat[len(flat) // 2])] if len(flat) >= _LEAST_REGION else []

    def _plateaus(self) -> list[int]:
        step = max(1, round(self.codes.size**0.5 / 400))
        codes = self.codes[::step, ::step]
        colours = codes[..., None] if codes.dtype == np.uint8 else channels(codes)
        spread = cv2.morphologyEx(colours, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
        values, counts = count_codes(codes[np.atleast_3d(spread).max(axis=2) <= NOISE / 3])
        least = max(_LEAST_REGION, np.count_nonzero(colours.max(axis=2) > NOISE) / 50)
        plateaus = []
        while len(values):
            commonest = int(values[counts.argmax()])
            near = np.abs(channels(values) - channels(commonest)).max(axis=1) <= NOISE
            if counts[near].sum() < least:
                break
            plateaus.append(commonest)
            values, counts = values[~near], counts[~near]
        return plateaus


@dataclasses.dataclass(frozen=True)
class MaskSummary:
    """What choosing a data set's classes needs to know of one file."""

    values: list[int]  # the commonest, if there are hundreds
    counts: list[int]
    solid: list[int]
    indices: list[int]  # one for each value, in a palette file
    lossy: bool
    midtones: float  # the share of pixels that are like neither black, white nor a solid value
    border: list[int]  # for each value, how much of the border it has
    zero: int
    single_regions: float  # the share of the objects' values that form one region each
    regions_touch: bool

    @classmethod
    def of(cls, mask: MaskPixels) -> "MaskSummary":
        kept = np.sort(np.argsort(-mask.counts, kind="stable")[:_MAX_LISTED])
        values = mask.values[kept].tolist()
        indices = [mask.indices[value] for value in values] if mask.indices else []
        solid = mask.solid()[:_MAX_LISTED]
        solid += mask.other_hues(solid) + mask.other_shades(solid) if mask.lossy else []
        colours, is_clear = channels(mask.values), np.zeros(len(mask.values), bool)
        for code in (0, 255, *solid[:8]):
            is_clear |= np.abs(colours - channels(code)).max(axis=1) <= 2 * NOISE
        midtones = float(mask.counts[~is_clear].sum() / mask.counts.sum())
        border = mask.border()
        is_crisp = not mask.lossy and 2 < len(values) <= 3 * len(solid)
        regions = mask.regions(int(mask.values[border.argmax()])) if is_crisp else (0.0, False)
        counts, sides = mask.counts[kept].tolist(), border[kept].tolist()
        return cls(values, counts, solid, indices, mask.lossy, midtones, sides, mask.zero, *regions)

    def without(self, ignored: set[int]) -> "MaskSummary":
        """As if these values or palette indices were not there."""
        spellings = zip(self.values, self.indices or self.values, strict=True)
        kept = [ignored.isdisjoint(spelling) for spelling in spellings]
        lists: dict[str, Any] = {
            key: list(itertools.compress(getattr(self, key), kept))
            for key in ("values", "counts", "indices", "border")
        }
        solid = sorted(set(self.solid) & set(lists["values"]))
        return dataclasses.replace(self, solid=solid, **lists)


def _plain_codes(raster: Raster, name: object) -> Codes:
    pixels = raster.pixels
    if raster.inverted and pixels.dtype.kind == "u":
        pixels = ~pixels
    if pixels.dtype.kind == "f":
        is_whole = not (pixels % 1).any()
        if not is_whole and not 0 <= pixels.min() <= pixels.max() <= 255:
            raise UserError(f"{name} holds values that are no labels. Save it as whole numbers.")
        scale = 255 if not is_whole and pixels.max() <= 1 else 1
        pixels = np.rint(pixels * scale).astype(np.int32)
    if pixels.ndim == 2:
        return pixels if pixels.dtype == np.uint8 else pixels.astype(np.int32)
    red, green, blue = np.moveaxis(pixels, -1, 0)
    is_grey = (red == green) & (green == blue)
    if is_grey.all():
        return red if red.dtype == np.uint8 else red.astype(np.int32)
    if pixels.max() > 255:
        return _plain_codes(Raster((pixels >> 8).astype(np.uint8)), name)
    codes = np.ones(red.shape, np.int32)  # three shifts make this COLOUR
    for channel in (red, green, blue):
        codes <<= 8
        codes |= channel.astype(np.uint8, copy=False)
    np.copyto(codes, red, where=is_grey, casting="unsafe")
    return codes


def _as_alpha(
    extra: Shaped[np.ndarray, "height width"], codes: Codes, name: object
) -> Shaped[np.ndarray, "height width"]:
    """A further channel may repeat the labels, or be their complement, but must not add others."""
    agree = (codes != 0) == (extra != 0)
    if any(part.min() == part.max() for part in (agree, codes, extra)):
        return extra
    raise UserError(
        f"{name} has labels in several channels. Save one channel, with a number for each class."
    )


def _without_transparent(codes: Codes, alpha: Shaped[np.ndarray, "height width"]) -> Codes:
    """Transparent pixels are background. Black paint on a transparent layer is foreground."""
    if not alpha.any():  # an empty layer, or an alpha channel that was never filled in
        return codes if codes.min() < codes.max() else np.zeros_like(codes)
    # Overlays are painted at any opacity, so edges are cut at half of the faintest paint.
    paints = count_codes(alpha[1:-1, 1:-1][_is_interior(alpha)])[0]
    visible = alpha > paints[paints > NOISE].min(initial=alpha.max()) / 2
    return np.where(visible, codes, 0) if codes[visible].any() else visible * np.uint8(255)


def _runs(codes: Integer[np.ndarray, "..."]) -> tuple[np.ndarray, np.ndarray]:
    """Masks are mostly long runs of one value, which makes counting them cheap."""
    flat = codes.ravel()
    starts = np.flatnonzero(np.concatenate([[flat.size > 0], flat[1:] != flat[:-1]]))
    return flat[starts], np.diff(starts, append=flat.size)


def count_codes(codes: Integer[np.ndarray, "..."]) -> tuple[np.ndarray, np.ndarray]:
    runs, lengths = _runs(codes)
    values, which = np.unique(runs, return_inverse=True)
    return values.astype(np.int64), np.bincount(which, lengths).astype(np.int64)


def _is_interior(codes: Codes) -> Bool[np.ndarray, "height-2 width-2"]:
    across = (codes[:, 1:-1] == codes[:, :-2]) & (codes[:, 1:-1] == codes[:, 2:])
    middle = codes[:, 1:-1]
    down = (middle[1:-1] == middle[:-2]) & (middle[1:-1] == middle[2:])
    return down & across[:-2] & across[1:-1] & across[2:]
