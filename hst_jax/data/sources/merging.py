"""Several mask files of one image, as one mask: their union, or a class for each."""

import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from hst_jax.io.mask_files import read_codes
from hst_jax.io.mask_values import COLOUR, Codes, channels
from hst_jax.io.names import some
from hst_jax.io.png_marks import untouched_predictions
from hst_jax.io.volumes.files import is_volume, largest_volume, open_volume, volume_file
from hst_jax.io.volumes.volume import require_same_grid
from hst_jax.io.writing import replace_file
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
            path = folder / _joined_name(image, masks)
            if is_volume(masks[0].path):
                replace_file(path, volume_file(pixels, masks[0].path)[1])
            else:
                derived.write_array(path, pixels)

        results = in_parallel(write, several, largest_volume(image.path for image in several))
        list(track(results, "Joining masks", len(several)))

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
    return paths | {image: folder / _joined_name(image, own) for image, own in several.items()}


def _joined_name(image: File, masks: Sequence[File]) -> str:
    """A label volume keeps its format, and with that its grid."""
    volume = open_volume(masks[0].path)
    return f"{image.relative}{volume.suffix if volume else '.tif'}"


def overlap(masks: Sequence[File]) -> bool | None:
    """Whether the masks share more than an edge. None unless two of them show something."""
    seen: Any = False
    twice: Any = False
    sizes = []
    for inside in _foregrounds(masks):
        twice, seen = twice | (seen & inside), seen | inside
        sizes += [np.count_nonzero(inside)] * bool(inside.any())
    return bool(np.count_nonzero(twice) > min(sizes) / 20) if sizes[1:] else None


def _foregrounds(masks: Sequence[File]) -> Iterator[Bool[np.ndarray, "*shape"]]:
    return (labels > 0 for labels in _layers(masks, read_mask))


def _layers(masks: Sequence[File], read: Callable[[Path], Codes]) -> Iterator[Codes]:
    """One at a time, since a volume may have a hundred."""
    first, shapes = open_volume(masks[0].path), set()
    for mask in masks:
        if first and (volume := open_volume(mask.path)):
            require_same_grid(volume, first)
        layer = read(mask.path)
        shapes.add(layer.shape)
        if len(shapes) > 1:
            raise UserError(
                f"{some([mask.path for mask in masks])} are masks of one image, but differ in "
                "size. Export each at the image's size."
            )
        yield layer


def _are_on_white(claims: Mapping[File, list[File]], names: Sequence[str]) -> bool:
    """One class may fill the frame. What does so in every class's files is the background."""
    files = [mask for masks in claims.values() for mask in masks]
    return not any(
        fits_background(summarise_masks([mask.path for mask in few]), ClassMap.binary())
        for few in (sample([m for m in files if m.label == name], _SAMPLES) for name in names)
    )


def _by_class(masks: Sequence[File], numbers: dict[str, int], on_white: bool) -> Codes:
    """Smaller regions lie on top, as a tumour does on its organ. Each waits as bits."""
    regions = []
    for mask, inside in zip(masks, _foregrounds(masks), strict=True):
        inside ^= on_white
        packed = zlib.compress(np.packbits(inside).data, 1)
        regions.append((-np.count_nonzero(inside), numbers[mask.label], packed))
    labels = np.zeros(inside.shape, np.uint8)
    for _, number, packed in sorted(regions):
        bits = np.unpackbits(np.frombuffer(zlib.decompress(packed), np.uint8), count=labels.size)
        labels[bits.view(bool).reshape(labels.shape)] = number
    return labels


def _union(masks: Sequence[File]) -> Shaped[np.ndarray, "..."]:
    """It keeps the files' values, so that they mean what they do in the set's other masks."""
    each = _layers(masks, lambda path: read_codes(path).codes)
    if is_volume(masks[0].path):
        return functools.reduce(np.maximum, each)
    layers = list(each)
    rims = [rim.ravel() for codes in layers for rim in (codes[[0, -1]], codes[:, [0, -1]])]
    values, counts = np.unique(np.concatenate(rims), return_counts=True)
    background = channels(values[counts.argmax()])

    def strength(codes: Shaped[np.ndarray, "height width"]) -> Shaped[np.ndarray, "height width"]:
        return np.abs(channels(codes) - background).max(axis=-1)

    united = layers[0]
    for codes in layers[1:]:
        united = np.where(strength(codes) > strength(united), codes, united)
    return channels(united).astype(np.uint8) if united.max() >= COLOUR else united
