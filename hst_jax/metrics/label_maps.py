"""Read two arrays as masks or maps of classes, or say why they are ambiguous."""

from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool, Shaped
from numpy.typing import ArrayLike

from hst_jax.errors import UserError

Mask = Bool[np.ndarray, "*shape"]

_WHITE = 255
_MOST_FALSE_CLASSES = 32  # more, in one prediction, are the grey levels of a picture


def class_masks(
    prediction: ArrayLike, truth: ArrayLike, classes: Iterable[int] | None, ignore: int | None
) -> Iterator[tuple[Mask, Mask]]:
    """The predicted and the true mask of each class that either has, less the ignored pixels."""
    arrays = {"prediction": np.asarray(prediction), "truth": np.asarray(truth)}
    shape = arrays["truth"].shape
    if arrays["prediction"].shape != shape or len(shape) not in (2, 3):
        raise UserError(
            f"The prediction has shape {arrays['prediction'].shape} and the truth {shape}.\n"
            "Give one case in two arrays of one shape, (height, width) or (depth, height, width)."
        )
    known = np.ones(shape, bool) if ignore is None else arrays["truth"] != ignore
    listed = None if classes is None else {int(label) for label in classes}
    found = {name: _labels_in(array[known], name) for name, array in arrays.items()}

    binary = [name for name, array in arrays.items() if array.dtype == bool]
    for name in arrays:
        if _WHITE in found[name] and _WHITE not in (listed or ()):
            if found[name] != {_WHITE}:
                raise _white_among_labels(name, found[name])
            arrays[name], found[name] = arrays[name] == _WHITE, {1}
            binary.append(name)
    present = (found["prediction"] | found["truth"]) - {ignore}
    if binary and present - {1}:
        raise UserError(
            f"The {binary[0]} is a binary mask, but the other array holds {max(present)}.\n"
            "Make both binary, as with `array > 0`, or give both the same class numbers."
        )
    if listed is None and len(present - found["truth"]) > _MOST_FALSE_CLASSES:
        raise UserError(
            f"The prediction holds {len(present - found['truth'])} values that the truth lacks, "
            "like a grey map.\nThreshold it, as with `prediction > 127`, or list `classes=`."
        )
    for label in sorted(present if listed is None else listed):
        ours, theirs = ((array == label) & known for array in arrays.values())
        if ours.any() or theirs.any():
            yield ours, theirs


def _labels_in(values: Shaped[np.ndarray, " n"], name: str) -> set[int]:
    """The values besides 0, which must be whole and positive."""
    found = np.unique(values[values != 0]).astype(float)
    if len(wrong := found[~np.isfinite(found) | (found < 0) | (found != np.rint(found))]):
        raise UserError(
            f"The {name} holds {wrong[0]:g}, which is no class number.\n"
            "Threshold it first: `probabilities > 0.5`, `logits > 0`, or `logits.argmax(-1)`."
        )
    return set(map(int, found))


def _white_among_labels(name: str, labels: set[int]) -> UserError:
    unlabelled = "If it marks unlabelled pixels, pass `ignore=255`. " if name == "truth" else ""
    return UserError(
        f"The {name} holds 255 beside other values, such as {min(labels)}.\n{unlabelled}"
        f"If it is a class, list it in `classes=`. For a grey picture, pass `{name} > 127`."
    )
