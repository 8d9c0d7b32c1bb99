"""Read another tool's predictions: masks, or grey maps of a probability."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Shaped, UInt8

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.background import fits_background
from hst_jax.data.audit.class_inference import choose_classes
from hst_jax.data.class_map import ClassMap
from hst_jax.data.masks import read_mask, summarise_masks
from hst_jax.errors import UserError
from hst_jax.inference.marked_png import classes_of, kind_of
from hst_jax.io.decoding import decode
from hst_jax.io.mask_values import MAX_INDEX, code_of
from hst_jax.io.names import some
from hst_jax.io.raster import upright
from hst_jax.io.volumes.files import largest_volume, open_volume
from hst_jax.labels import IGNORE
from hst_jax.parallel import in_parallel

_WHITES = {1, 255, 65535}
_LEVELS_LISTED = 8  # enough to tell masks from maps


def are_in_truths_values(predictions: Sequence[Path], classes: ClassMap) -> bool:
    """Whether predictions are read by the truth's mapping: always with several classes, and with
    one if its background is not black and every file fits it, on that same background."""

    def fits(path: Path) -> bool:
        try:
            read_mask(path, classes)
        except UserError:
            return False
        return kind_of(path) is None  # Ours are white on black, whatever the truth is.

    if classes.count > 2:
        return True
    is_on_black = classes.rule != "values" or code_of((classes.colours or classes.values)[0]) == 0
    if is_on_black or not all(in_parallel(fits, predictions, largest_volume(predictions))):
        return False
    # White on black has the same two values as black on white.
    summaries = summarise_masks(predictions)
    has_black = any(0 in mask.values for mask in summaries.values())
    return not has_black or fits_background(summaries, classes)


def are_masks(predictions: Sequence[Path], truths: Sequence[Path], classes: ClassMap) -> bool:
    """Whether predictions of one foreground class on black are masks, and not probability maps.

    The whole set decides: a map whose brightest pixel is 1 of 255 looks just like a 0/1 mask.
    """
    found = _levels(predictions)
    levels = found - {0}
    if levels <= _WHITES or (len(levels) == 1 and 0 in found):
        return True
    # Under these mappings, masks may have several levels.
    is_merged = classes.rule == "nonzero" or len(levels - classes.codes) <= 1 <= len(classes.ignore)
    if is_merged and levels <= _levels(truths):
        return True
    if all(level.is_integer() for level in levels) and 0 < min(levels) <= max(levels) <= MAX_INDEX:
        numbers = some(sorted(map(int, levels)))
        raise UserError(
            f"The predictions, such as {predictions[0]}, hold only {numbers} besides 0. "
            "That looks like class numbers, but the truth has one foreground class.\n"
            "Save them as 0/255 masks, or list all classes with --classes=0,1,2."
        )
    return False


def read_labels(path: Path, classes: ClassMap | None) -> UInt8[np.ndarray, "*shape"]:
    """By the truth's mapping, or without one as a foreground on black."""
    if classes is None:
        grey = _grey(path)
        return _coloured_mask(path) if grey is None else (grey > 0).astype(np.uint8)
    if classes_of(path):  # Ours hold class numbers.
        volume = open_volume(path, is_mask=True)
        return volume.read()[..., 0].astype(np.uint8) if volume else decode(path).pixels
    labels = read_mask(path, classes)
    # Only the truth may excuse a pixel.
    return labels * (labels != IGNORE)


def read_probability(path: Path) -> Float[np.ndarray, "*shape"]:
    """White is 1: 255 in 8 bits, 65535 in 16, and 1 in a file of floats."""
    grey = _grey(path)
    if grey is None:
        return _coloured_mask(path).astype(np.float32)
    white = np.iinfo(grey.dtype).max if grey.dtype in (np.uint8, np.uint16) else 1
    if not 0 <= grey.min() <= grey.max() <= white:
        raise UserError(
            f"{path} holds values from {grey.min():g} to {grey.max():g}, which are no "
            "probabilities.\nSave floats from 0 to 1 (logits need a sigmoid), or an 8-bit map."
        )
    return np.divide(grey, white, dtype=np.float32)


def _grey(path: Path) -> Shaped[np.ndarray, "*shape"] | None:
    """The file's grey values, or None if it is drawn in colour or transparency."""
    if volume := open_volume(path, is_mask=True):
        if volume.channels > 1:
            return None
        values = volume.read()[..., 0]
        return values[0] if volume.is_picture else values
    raster = decode(path)
    pixels = raster.pixels if raster.palette is None else raster.palette[raster.pixels]
    if raster.inverted and pixels.dtype.kind == "u":
        pixels = ~pixels
    if raster.alpha is not None and raster.alpha.min() != raster.alpha.max():
        return None
    if pixels.ndim == 3 and (pixels != pixels[..., :1]).any():
        return None
    return upright(np.atleast_3d(pixels)[..., 0], raster.orientation)


def _coloured_mask(path: Path) -> UInt8[np.ndarray, "*shape"]:
    try:
        is_binary = choose_classes(summarise_masks([path]), DataSettings()).rule == "binary"
    except UserError:
        is_binary = False
    if not is_binary:
        raise UserError(
            f"{path} has several colours besides black, like an overlay or a heat map, but the "
            "truth has one foreground class.\nGive masks on black, or grey probability maps."
        )
    return read_mask(path, ClassMap.binary())


def _levels(paths: Sequence[Path]) -> set[float]:
    """The brightest few grey values of each file."""

    def brightest(path: Path) -> list[float]:
        grey = _grey(path)
        if grey is None:
            return []
        planes = grey if grey.ndim == 3 else [grey]
        levels = np.concatenate([np.unique(plane)[-_LEVELS_LISTED:] for plane in planes])
        return np.unique(levels)[-_LEVELS_LISTED:].astype(float).tolist()

    return set().union(*in_parallel(brightest, paths, largest_volume(paths)))
