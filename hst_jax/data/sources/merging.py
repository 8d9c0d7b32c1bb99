"""Several mask files of one image, as one mask: their union, or a class for each."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Shaped

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.audit.background import fits_background
from hst_jax.data.class_map import ClassMap
from hst_jax.data.listing import Listing
from hst_jax.data.masks import read_mask, summarise_masks
from hst_jax.data.sources import derived
from hst_jax.data.sources.families import File, sample
from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.mask_values import COLOUR, MaskPixels, channels
from hst_jax.io.names import some
from hst_jax.io.png_marks import untouched_predictions
from hst_jax.parallel import in_parallel

_SAMPLES = 20


def one_mask_each(
    claims: Mapping[File, list[File]], settings: DataSettings, listing: Listing
) -> dict[File, Path]:
    """Each image's mask file. Masks with a label are classes; other masks are united."""
    names = sorted({mask.label for masks in claims.values() for mask in masks} - {""})
    numbers = derived.number_classes(names, settings) if names else {}
    several = {image: masks for image, masks in claims.items() if names or len(masks) > 1}
    paths = {image: masks[0].path for image, masks in claims.items()}
    if not several:
        return paths

    def build(folder: Path) -> None:
        on_white = len(names) > 1 and _are_on_white(claims, names)

        def write(image: File) -> None:
            masks = several[image]
            pixels = _by_class(masks, numbers, on_white) if names else _union(masks)
            derived.write_array(folder / f"{image.relative}.tif", pixels)

        list(track(in_parallel(write, several), "Joining masks", len(several)))

    recipe = [[str(image.relative), [m.label for m in masks]] for image, masks in several.items()]
    sources = [mask.path for masks in several.values() for mask in masks]
    listing.problems += untouched_predictions(sources)  # The joined file has lost their mark.
    folder = derived.derive(settings, sources, [recipe, numbers], build)
    if names:
        listing.labels = derived.class_labels(numbers)
        listing.remarks.append(f"Each of {some(names)} is a class, with mask files of its own.")
        if lacking := [i.relative for i, masks in several.items() if len(masks) < len(names)]:
            listing.remarks.append(
                f"{len(lacking)} images have no file for some class, and are taken to be without "
                f"it: {some(lacking, 4)}."
            )
    else:
        example = some([mask.relative for mask in next(iter(several.values()))], 3)
        listing.remarks.append(f"{len(several)} images have the union of several masks: {example}.")
    return paths | {image: folder / f"{image.relative}.tif" for image in several}


def overlap(masks: Sequence[File]) -> bool | None:
    """Whether the masks share more than an edge. None unless two of them show something."""
    shown = [inside for inside in _foregrounds(masks) if inside.any()]
    if len(shown) < 2:
        return None
    return bool((np.sum(shown, axis=0) > 1).sum() > min(inside.sum() for inside in shown) / 20)


def _foregrounds(masks: Sequence[File]) -> list[Bool[np.ndarray, "height width"]]:
    found = [read_mask(mask.path) > 0 for mask in masks]
    _check_sizes(masks, found)
    return found


def _are_on_white(claims: Mapping[File, list[File]], names: Sequence[str]) -> bool:
    """One class may fill the frame. What does so in every class's files is the background."""
    files = [mask for masks in claims.values() for mask in masks]
    return not any(
        fits_background(summarise_masks([mask.path for mask in few]), ClassMap.binary())
        for few in (sample([m for m in files if m.label == name], _SAMPLES) for name in names)
    )


def _by_class(
    masks: Sequence[File], numbers: dict[str, int], on_white: bool
) -> Shaped[np.ndarray, "height width"]:
    found = [inside != on_white for inside in _foregrounds(masks)]
    regions = zip((numbers[mask.label] for mask in masks), found, strict=True)
    return derived.painted(found[0].shape, derived.largest_first(regions))


def _union(masks: Sequence[File]) -> Shaped[np.ndarray, "height width *rgb"]:
    """It keeps the files' values, so that they mean what they do in the set's other masks."""
    layers = [MaskPixels.of(decode(mask.path), mask.path).codes for mask in masks]
    _check_sizes(masks, layers)
    rims = [rim.ravel() for codes in layers for rim in (codes[[0, -1]], codes[:, [0, -1]])]
    values, counts = np.unique(np.concatenate(rims), return_counts=True)
    background = channels(values[counts.argmax()])

    def strength(codes: Shaped[np.ndarray, "height width"]) -> Shaped[np.ndarray, "height width"]:
        return np.abs(channels(codes) - background).max(axis=-1)

    united = layers[0]
    for codes in layers[1:]:
        united = np.where(strength(codes) > strength(united), codes, united)
    return channels(united).astype(np.uint8) if united.max() >= COLOUR else united


def _check_sizes(masks: Sequence[File], layers: Sequence[Shaped[np.ndarray, "..."]]) -> None:
    if len({layer.shape for layer in layers}) > 1:
        raise UserError(
            f"{some([mask.path for mask in masks])} are masks of one image, but differ in size. "
            "Export each at the image's size."
        )
