"""The class mapping that the values in a data set's masks suggest."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.questions import classes_option, question
from hst_jax.data.class_map import ClassMap
from hst_jax.errors import UserError
from hst_jax.io.mask_values import (
    COLOUR,
    MAX_INDEX,
    NOISE,
    MaskSummary,
    channels,
    code_of,
    format_value,
    luma,
    value_of,
)
from hst_jax.io.names import some

_WHITES = {1, 255, 65535}
_MAX_CLASSES = 64  # More than these must be listed: they are more often blur or instance numbers.
_MAX_LISTED = 255  # what data.classes takes


def choose_classes(masks: Mapping[str, MaskSummary], settings: DataSettings) -> ClassMap:
    """The mapping that `settings` lists, or else the only one that fits the named masks."""
    ignored = {code_of(value) for value in settings.ignore}
    masks = {name: mask.without(ignored) for name, mask in masks.items()}
    palette = _shared_palette(masks)
    if settings.mask_rule:
        classes = dataclasses.replace(ClassMap.binary(), rule=settings.mask_rule)
    elif settings.classes:
        classes = listed([code_of(value) for value in settings.classes], {})
    elif is_binary(masks):
        classes = ClassMap.binary()
    else:
        classes = listed(_class_codes(masks, palette), palette)
    if classes.rule == "binary":
        _check_jpeg_indices(masks, is_confirmed=bool(settings.classes))
    return with_names(dataclasses.replace(classes, ignore=settings.ignore), settings.class_names)


def with_names(classes: ClassMap, names: tuple[str, ...]) -> ClassMap:
    """The same mapping under the user's names, if any, which may leave out the background."""
    names = names or classes.names
    if len(names) == classes.count - 1 and "background" not in names:
        names = ("background", *names)
    if len(names) != classes.count:
        raise UserError(
            f"data.class_names has {len(names)} names, but the masks have {classes.count} classes "
            f"({classes.describe()}). Name each, or list the classes in data.classes."
        )
    return dataclasses.replace(classes, names=names)


def _check_jpeg_indices(masks: Mapping[str, MaskSummary], is_confirmed: bool) -> None:
    """Class numbers in a JPEG are as faint as its noise, so a cut would leave such masks empty."""
    peaks = {name: channels(mask.values).max(initial=0) for name, mask in masks.items()}
    marked = [name for name in masks if peaks[name] > 0]
    faint = [name for name in marked if masks[name].lossy and peaks[name] <= NOISE]
    drawn = [name for name in faint if 0 in masks[name].solid and any(masks[name].solid)]
    if faint == marked and (drawn or len(faint) > 1):
        numbers = sorted({0, 1}.union(*(masks[name].solid for name in faint)))
        raise question(
            f"The masks, such as {faint[0]}, hold class numbers that JPEG has blurred. Export "
            "them as PNG if you can. Or read them as they are, with rough edges.",
            {
                "If all but 0 is one class": classes_option("nonzero"),
                "If these are the classes": classes_option(numbers) if len(numbers) > 2 else "",
            },
        )
    if drawn and not is_confirmed:
        raise question(
            f"{len(drawn)} of {len(masks)} masks are JPEGs that seem to hold class numbers, unlike "
            f"the rest: {some(drawn, 3)}. Export them as the others are.",
            {"If they are empty": classes_option("binary")},
        )


def _shared_palette(masks: Mapping[str, MaskSummary]) -> dict[int, int]:
    """Each colour's index, if all palette files agree. Optimisers renumber them file by file."""
    entries = {
        entry for mask in masks.values() for entry in zip(mask.values, mask.indices, strict=False)
    }
    palette = dict(entries)
    agree = len(entries) == len(palette) == len(set(palette.values()))
    return palette if agree and palette.get(0, 0) == 0 else {}


def listed(codes: list[int], palette: dict[int, int]) -> ClassMap:
    """The mapping with these classes, background first."""
    is_palette = all(code in palette for code in codes)
    values = [palette[code] for code in codes] if is_palette else codes
    names = [f"class_{v - COLOUR:06x}" if v >= COLOUR else f"class_{v}" for v in values[1:]]
    return ClassMap(
        names=("background", *(names if len(names) > 1 else ["foreground"])),
        values=tuple(map(value_of, values)),
        colours=tuple(map(value_of, codes)) if is_palette else (),
    )


def background_first(codes: list[int], first: int) -> list[int]:
    """Grey levels count from the background's, so on white they run downwards."""
    others = [code for code in codes if code != first]
    return (
        [first, *sorted(others, reverse=True)]
        if MAX_INDEX < first == max(codes) < COLOUR
        else [first, *others]
    )


def pooled_border(masks: Mapping[str, MaskSummary]) -> collections.Counter[int]:
    """How much of all the masks' borders each value has."""
    border: collections.Counter[int] = collections.Counter()
    for mask in masks.values():
        border.update(dict(zip(mask.values, mask.border, strict=True)))
    return border


def is_binary(masks: Mapping[str, MaskSummary]) -> bool:
    """Whether every file is one foreground on black, and it is the same one in all."""
    levels = luma(list({code for mask in masks.values() for code in mask.values}))
    is_crisp = 1 < len(levels) <= 8 and not any(mask.lossy for mask in masks.values())
    if is_crisp and levels.min() > levels.max() / 2:  # nothing here is black
        return False
    # One or two thin shades may be an outline drawn as a class, unless other files are blurred.
    has_blur = any(
        len(mask.values) > 4 and not _looks_indexed(mask) and _is_one_soft_class(mask)
        for mask in masks.values()
    )
    foregrounds = set()
    for mask in masks.values():
        found = _foregrounds(mask, has_blur)
        if len(found) > 1:
            return False
        foregrounds |= found
    colours = {code for code in foregrounds - _WHITES if channels(code).min() < 255 - NOISE}
    # White in some files and one colour in others are two tools' ways to write the same thing.
    if foregrounds & _WHITES and all(code >= COLOUR for code in colours):
        return _are_alike(colours)
    if foregrounds and channels(list(foregrounds)).max() <= MAX_INDEX:  # also one-hot channels
        return len(foregrounds) == 1
    return _are_alike(foregrounds)


def _are_alike(codes: set[int]) -> bool:
    return not codes or np.ptp(channels(list(codes)), axis=0).max() <= NOISE


def _foregrounds(mask: MaskSummary, has_blur: bool) -> set[int]:
    """The values besides black that may be classes, leaving out what is surely blur or noise."""
    if mask.midtones > 0.25 and len(mask.values) > 8:  # a photograph or a probability map
        return set(mask.values)
    if mask.lossy:
        return {code for code in mask.solid if channels(code).max() > NOISE}
    values = set(mask.values) - {0}
    if len(values) < 2 or not _is_one_soft_class(mask):
        return values
    peak, shares = _shares(mask)
    is_noise = np.minimum(shares, 1 - shares).max() <= NOISE / 255
    if not has_blur and (_looks_indexed(mask) or not is_noise):
        return values
    # A blurred speck never reaches the foreground's level, so it says nothing about that.
    return {peak} if peak in mask.solid else set()


def _shares(mask: MaskSummary) -> tuple[int, Float[np.ndarray, " values"]]:
    """The brightest value, and how much of it each value is."""
    peak = mask.values[int(luma(mask.values).argmax())]
    full = channels(peak)
    return peak, channels(mask.values) @ full / max(full @ full, 1)


def _is_one_soft_class(mask: MaskSummary) -> bool:
    """Whether all values are shades of the brightest, and the darker ones fill no region."""
    peak, shares = _shares(mask)
    if channels(peak).max() <= MAX_INDEX:
        return False
    off_colour = np.abs(channels(mask.values) - shares[:, None] * channels(peak)).max()
    # A noisy file, such as a JPEG saved again as PNG, also has flat patches near black and white.
    is_noisy = len(mask.values) > 2 * len(mask.solid) or np.sum(shares > 1 - NOISE / 255) > 1
    margin = NOISE / 255 if is_noisy else 1e-6
    is_between = np.minimum(shares, 1 - shares) > margin
    return off_colour <= NOISE and not np.isin(mask.values, mask.solid)[is_between].any()


def _looks_indexed(mask: MaskSummary) -> bool:
    return 1 in mask.values and _has_void_label(mask.values)


def _has_void_label(values: list[int]) -> bool:
    """Indices beside 255, which by one convention marks pixels to ignore."""
    return 255 in values and 0 < max(set(values) - {255}, default=0) <= MAX_INDEX


def _class_codes(masks: Mapping[str, MaskSummary], palette: dict[int, int]) -> list[int]:
    """The classes of a set that is not plainly binary, background first."""
    pixels: collections.Counter[int] = collections.Counter()
    for mask in masks.values():
        pixels.update(dict(zip(mask.values, mask.counts, strict=True)))
    if not pixels.keys() <= palette.keys():
        # Files of bare indices beside palette files mean the same classes.
        for code, index in palette.items():
            if index != code and index not in palette and index in pixels:
                pixels[code] += pixels.pop(index)
    is_palette = pixels.keys() <= palette.keys()
    codes = sorted(pixels, key=palette.__getitem__ if is_palette else None)
    numbers = [palette[code] for code in codes] if is_palette else codes
    solid = {code for mask in masks.values() for code in mask.solid}
    example = max(masks, key=lambda name: len(masks[name].values))

    is_lossless = not any(mask.lossy for mask in masks.values())
    # Blur fills no region, and takes up the whole range where it takes every value.
    unbroken = [number for number in numbers if number != 255]
    is_numbered = unbroken == list(range(len(unbroken))) and len(unbroken) < 255 - NOISE
    is_crisp = is_lossless and (is_numbered or len(codes) <= 2 * len(solid))

    if _has_void_label(numbers) or numbers[0] < 0 or (is_numbered and 255 in numbers[2:]):
        void = min(numbers) if numbers[0] < 0 else 255
        raise question(
            f"The masks hold {some(numbers, 12)} (see {example}), and {void} could be a class.",
            {
                "If it marks pixels to leave out": f"--config.data.ignore={void}",
                **_lists(masks, codes, palette if is_palette else {}),
            },
        )
    are_indices = numbers[-1] <= MAX_INDEX
    are_few_colours = max(codes) >= COLOUR and len(codes) <= 8
    is_exact = is_lossless and len(codes) <= _MAX_CLASSES
    if not is_exact or not (are_indices or are_few_colours or solid >= set(codes) - {0}):
        likely = codes if is_crisp or len(codes) <= 8 else _distinct(solid | {0}, pixels)
        raise _ambiguous(codes, _lists(masks, likely, {}), is_crisp and len(codes) > 8, example)
    if not is_palette and channels(codes).max() == 1:  # One-hot channels count from the first.
        codes.sort(key=lambda code: (code != 0, -code))
    elif 0 not in pixels and not is_palette and max(codes) >= COLOUR:
        codes.sort(key=lambda code: code != pixels.most_common(1)[0][0])
    return codes


def _distinct(codes: set[int], pixels: collections.Counter[int]) -> list[int]:
    """The commonest of each group of values that differ only by noise."""
    kept: list[int] = []
    for code in sorted(codes, key=lambda code: -pixels[code]):
        if len(kept) > _MAX_LISTED:
            break
        if np.abs(channels(code) - channels(kept)).max(axis=1).min(initial=255) > NOISE:
            kept.append(code)
    return sorted(kept)


def _lists(
    masks: Mapping[str, MaskSummary], codes: list[int], palette: dict[int, int]
) -> dict[str, str]:
    """Answers that list these classes: on what lies along the borders, and on the first."""
    if not 1 < len(codes) <= _MAX_LISTED:
        return {}
    outer = pooled_border(masks).most_common(1)[0][0]
    outer = codes[int(np.abs(channels(codes) - channels(outer)).max(axis=1).argmin())]
    orders = [background_first(codes, first) for first in (outer, codes[0])]
    lists = [[palette.get(code, code) for code in order] for order in orders]
    return {
        f"If these are classes, with background {format_value(each[0])}": classes_option(each)
        for each in lists
    }


def _ambiguous(codes: list[int], lists: dict[str, str], is_crisp: bool, example: str) -> UserError:
    return question(
        f"The masks hold {len(codes)} values ({some([format_value(code) for code in codes])}; see "
        f"{example}), which could be classes or {'numbered objects' if is_crisp else 'blur'}.",
        {
            **lists,
            "If it is one class with soft edges": "" if is_crisp else classes_option("binary"),
            "If all but 0 is one class": classes_option("nonzero") if 0 in codes else "",
        },
    )
