"""Which class is the background, going by the pixels: the one that surrounds the others."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Integer

from hst_jax.data.audit.class_inference import background_first, listed, pooled_border
from hst_jax.data.audit.questions import classes_option, question
from hst_jax.data.class_map import ClassMap
from hst_jax.io.mask_values import (
    NOISE,
    MaskSummary,
    channels,
    code_of,
    format_value,
    luma,
)
from hst_jax.io.names import some

# Shares of a mask's border or area.
_MOST = 2 / 3
_CLEARLY_MOST = 0.8
_NEARLY_ALL = 0.9
# What a large organ leaves of the background lies in the corners or along a side, where it has at
# least this many times its share of the area.
_AT_THE_SIDES = 1.5
# Where objects fill the border of more than this share of the masks, as in tiles, it says nothing.
_SELDOM = 0.1
_FEW = 4  # So few masks may be mostly object by chance.

Shares = Float[np.ndarray, "*masks classes"]


def settle_background(
    masks: Mapping[str, MaskSummary], classes: ClassMap, ask: bool = True
) -> ClassMap:
    """`classes`, with another background if the pixels show one and the values allow it.

    Raises a UserError where the two conflict, or where some masks conflict with the rest.
    """
    masks = {name: mask for name, mask in masks.items() if sum(mask.border)}
    if len({code for mask in masks.values() for code in mask.values}) < 2:
        return classes
    areas, borders = _shares(masks, classes)
    area, border = areas.mean(axis=0), borders.mean(axis=0)
    is_telling = len(masks) > _FEW or border.max() >= _NEARLY_ALL
    background = int(border.argmax()) if is_telling and _is_enclosed(area, border, 0) else 0
    codes = _with_first(masks, classes, background)
    as_it_is = classes_option(_codes(classes) if classes.rule == "values" else classes.rule)

    if ask and (odd := _odd_ones(list(masks), areas, borders, background)):
        raise question(
            f"{len(odd)} of {len(masks)} masks look inverted: what is the background in the rest "
            f"({format_value(codes[0])}) lies inside another class in {some(odd, 3)}. Save them "
            "with the same background as the rest.",
            {"If they are right": classes_option(codes) if background else as_it_is},
        )
    if not background:
        return classes
    # Zero speaks for a background, whether it is what a file shows or what it stores.
    is_stored_zero = {mask.zero for mask in masks.values()} == {codes[0]} != {0}
    has_zero = classes.rule != "values" or any({0, mask.zero} & {*codes} for mask in masks.values())
    if border[background] >= _NEARLY_ALL and (is_stored_zero or not has_zero):
        return listed(codes, {})
    if not ask:
        return classes
    first = format_value(codes[0])
    raise question(
        f"{format_value(_codes(classes)[0])} would be the background, but {first} surrounds it: "
        f"{first} has {border[background]:.0%} of the masks' borders and {area[background]:.0%} "
        f"of their pixels (see {list(masks)[borders[:, background].argmax()]}).",
        {f"If {first} is the background": classes_option(codes), "If it is a class": as_it_is},
    )


def fits_background(masks: Mapping[str, MaskSummary], classes: ClassMap) -> bool:
    """Whether the pixels of these masks, taken together, allow the mapping's background."""
    areas, borders = _shares(masks, classes)
    return not _is_enclosed(areas.mean(axis=0), borders.mean(axis=0), 0)


def _is_enclosed(area: Shares, border: Shares, label: int) -> np.ndarray:
    """Whether another class holds the border, and this one is not just pushed out to the sides."""
    holds = (border >= _CLEARLY_MOST) | (np.minimum(border, area) >= _MOST)
    is_held = np.delete(holds, label, axis=-1).any(axis=-1)
    return np.asarray(is_held & (border[..., label] <= _AT_THE_SIDES * area[..., label]))


def _odd_ones(names: list[str], areas: Shares, borders: Shares, background: int) -> list[str]:
    is_mixed = (areas[:, background] > 0) & (areas[:, background] < 1)
    is_island = borders[:, background] < np.minimum(areas[:, background], 1 - _NEARLY_ALL)
    is_odd = is_mixed & is_island & _is_enclosed(areas, borders, background)
    is_crowded = is_mixed & ~is_odd & (borders[:, background] < _MOST)
    if is_crowded.sum() > _SELDOM * is_mixed.sum():
        return []
    return [names[place] for place in np.flatnonzero(is_odd)]


def _shares(masks: Mapping[str, MaskSummary], classes: ClassMap) -> tuple[Shares, Shares]:
    """Each class's share of each mask's area, and of its border."""
    counts = np.zeros((2, len(masks), classes.count))
    for place, mask in enumerate(masks.values()):
        labels = _rough_labels(mask, classes)
        for kind, weights in enumerate((mask.counts, mask.border)):
            counts[kind, place] = np.bincount(labels, weights, classes.count) / max(sum(weights), 1)
    return counts[0], counts[1]


def _rough_labels(mask: MaskSummary, classes: ClassMap) -> Integer[np.ndarray, " values"]:
    """The class of each of a mask's values, or the nearest. Reading the mask names strange ones."""
    if classes.rule != "values":
        levels = luma(mask.values)
        return (levels > max(levels.max() / 2, NOISE * mask.lossy)).astype(int)
    codes = _codes(classes)
    numbers = [code_of(value) for value in classes.values]
    values = mask.values
    if not set(values) <= set(codes) and set(mask.indices or values) <= set(numbers):
        values, codes = mask.indices or values, numbers
    return np.abs(channels(values)[:, None] - channels(codes)).max(axis=2).argmin(axis=1)


def _codes(classes: ClassMap) -> list[int]:
    return [code_of(value) for value in classes.colours or classes.values or range(classes.count)]


def _with_first(masks: Mapping[str, MaskSummary], classes: ClassMap, label: int) -> list[int]:
    """The classes' codes, with this class as the background."""
    codes = _codes(classes)
    if label and classes.rule != "values":  # A rule names no values, so they are looked up.
        border = pooled_border(masks)
        darkest = min(border, key=lambda code: float(luma(code)))
        codes = [darkest, max(border.keys() - {darkest}, key=border.__getitem__)]
    first = codes[label]
    indices = {
        code: index
        for mask in masks.values()
        for code, index in zip(mask.values, mask.indices, strict=False)
    }
    if indices.get(first) == 0 and indices.keys() >= set(codes):
        return sorted(codes, key=indices.__getitem__)
    return background_first(codes, first)
