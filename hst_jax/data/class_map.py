"""The mapping from the values in mask files to class numbers."""

import dataclasses
from typing import Any

import numpy as np
import scipy.ndimage
from jaxtyping import UInt8

from hst_jax.errors import UserError
from hst_jax.io.mask_values import (
    MAX_INDEX,
    NOISE,
    MaskPixels,
    Value,
    channels,
    code_of,
    format_value,
    luma,
    value_of,
)
from hst_jax.io.names import some
from hst_jax.labels import IGNORE

Labels = UInt8[np.ndarray, "*slices height width"]


@dataclasses.dataclass(frozen=True)
class ClassMap:
    """One data set's classes, background first.

    The rule is "binary" (cut at half range), "nonzero", or "values", by which class `i` is
    `values[i]` in a file, or `colours[i]` if the set has a palette.
    """

    names: tuple[str, ...]
    rule: str = "values"
    values: tuple[Value, ...] = ()
    colours: tuple[Value, ...] = ()
    ignore: tuple[Value, ...] = ()

    @classmethod
    def binary(cls) -> "ClassMap":
        return cls(("background", "foreground"), "binary")

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def codes(self) -> set[int]:
        """Every value that the mapping names."""
        return {code_of(value) for value in self.values + self.colours + self.ignore}

    def to_json(self) -> dict[str, Any]:
        def plain(item: Any) -> Any:
            return [plain(part) for part in item] if isinstance(item, tuple) else item

        return {key: plain(item) for key, item in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ClassMap":
        def frozen(item: Any) -> Any:
            return tuple(frozen(part) for part in item) if isinstance(item, list) else item

        return cls(**{key: frozen(item) for key, item in stored.items()})

    def describe(self) -> str:
        if self.rule == "values":
            pairs = zip(self.values, self.names, strict=True)
            text = ", ".join(f"{format_value(code_of(value))} = {name}" for value, name in pairs)
        else:
            text = "cut at half range" if self.rule == "binary" else "all but 0 is foreground"
        ignored = ", ".join(format_value(code_of(value)) for value in self.ignore)
        return f"{text}; {ignored} ignored" if ignored else text

    def labels(self, mask: MaskPixels, name: object) -> Labels:
        ignored_codes = [code_of(value) for value in self.ignore]
        indices = [mask.indices.get(code, code) for code in mask.values.tolist()]
        ignored = np.isin(mask.values, ignored_codes) | np.isin(indices, ignored_codes)
        if self.rule == "values":
            return self._by_value(mask, ignored, name)
        if self.rule == "nonzero":
            foreground = mask.values != 0
        else:
            foreground = _above_half(mask, ignored, name)
        return mask.relabel(np.where(ignored, IGNORE, foreground))

    def _by_value(self, mask: MaskPixels, ignored: np.ndarray, name: object) -> Labels:
        known = {
            code_of(value): label
            for spellings in (self.colours, self.values or range(self.count))
            for label, value in enumerate(spellings)
        }
        codes = mask.values.tolist()
        labels = np.array([known.get(code, -1) for code in codes])
        if mask.indices and (labels[~ignored] < 0).any():  # a palette in other colours
            by_index = np.array([known.get(mask.indices[code], -1) for code in codes])
            labels = by_index if (by_index[~ignored] >= 0).all() else labels
        labels[ignored] = IGNORE
        if (labels >= 0).all():
            return mask.relabel(labels)

        targets = np.array(list(known))
        distances = np.abs(channels(mask.values)[:, None] - channels(targets)).max(axis=2)
        is_close = distances.min(axis=1) <= NOISE
        # Indices are never blurred on purpose; between shades and colours, only edges may be.
        suspects = labels < 0
        if mask.lossy or targets.max() > MAX_INDEX:
            is_noisy = mask.lossy or len(codes) > 2 * self.count
            suspects &= ~(is_close & is_noisy) & np.isin(mask.values, mask.solid())
        if suspects.any():
            strange = [format_value(code) for code in mask.values[suspects].tolist()]
            raise UserError(
                f"{name} holds {some(strange)}, which is none of the classes ({self.describe()}). "
                "Mend the mask, or list the value in data.classes or data.ignore."
            )
        nearest = np.array(list(known.values()))[distances.argmin(axis=1)]
        painted = mask.relabel(np.where(labels < 0, nearest, labels))
        if self.count == 2:
            return painted
        return _settle_edges(painted, mask.relabel((labels < 0) & ~is_close) > 0)


def _above_half(mask: MaskPixels, ignored: np.ndarray, name: object) -> np.ndarray:
    """Which values lie above half of the file's foreground level, be that 1, 255 or a colour."""
    levels = np.where(ignored, 0, luma(mask.values))
    peak = levels.max()
    if mask.lossy and channels(mask.values).max() <= NOISE:
        return np.zeros(len(levels), bool)  # compression noise in an empty mask
    if mask.values[levels.argmax()] <= MAX_INDEX and np.count_nonzero(levels) > 1:
        values = some([value_of(code) for code in mask.values.tolist()])
        raise UserError(
            f"{name} holds several classes ({values}) where masks are read as binary. To merge "
            "them, set data.classes=nonzero; to keep them, list them in data.classes."
        )
    if mask.lossy:  # Ringing overshoots, so the commonest bright value is the true level.
        peak = levels[np.where(levels > peak / 2, mask.counts, 0).argmax()]
    if 255 - 2 * NOISE <= peak <= 255 and mask.values[levels.argmax()] <= 255:
        peak = 255
    return levels > peak / 2


def _settle_edges(labels: Labels, unsure: np.ndarray) -> Labels:
    """Blur between two classes can look like a third. Such pixels join their nearest neighbour."""
    # A blurred edge passes through the third class's value, on a line at most a pixel wide.
    flat = scipy.ndimage.minimum_filter(labels, 3) == scipy.ndimage.maximum_filter(labels, 3)
    unsure = unsure | (scipy.ndimage.maximum_filter(unsure, 3) & ~flat)
    if unsure.all() or not unsure.any():
        return labels
    nearest = scipy.ndimage.distance_transform_edt(
        unsure, return_distances=False, return_indices=True
    )
    return labels[tuple(nearest)]
