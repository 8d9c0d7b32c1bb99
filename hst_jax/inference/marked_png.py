"""A prediction's PNG files, marked with their kind, their image and the model's answer."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import PIL.Image
from jaxtyping import UInt8

from hst_jax.data.class_map import ClassMap
from hst_jax.inference.prediction import Prediction
from hst_jax.io.overlay import class_colours
from hst_jax.io.png_marks import KIND, encode, marks_of

_SOURCE, _CLASSES, _LOGITS = "hst-jax source", "hst-jax classes", "hst-jax logits"


def mask_png(labels: UInt8[np.ndarray, "H W"], classes: ClassMap, source: Path) -> bytes:
    """0 and 255 for one foreground class; for more, a palette whose indices are the labels."""
    origin = {_SOURCE: " ".join(_digests(source))}
    if classes.count == 2:
        return encode(PIL.Image.fromarray(labels * np.uint8(255)), "mask", origin)
    picture = PIL.Image.fromarray(labels)
    picture.putpalette(np.array(class_colours(classes.count), np.uint8).tobytes())
    return encode(picture, "labels", {_CLASSES: json.dumps(classes.to_json()), **origin})


def extra_png(pixels: UInt8[np.ndarray, "H W *rgb"], kind: str, prediction: Prediction) -> bytes:
    return encode(PIL.Image.fromarray(pixels), kind, {_LOGITS: _logits_digest(prediction)})


def kind_of(path: Path) -> str | None:
    """What we wrote in the file, or None for a file from anywhere else."""
    return marks_of(path).get(KIND)


def classes_of(path: Path) -> ClassMap | None:
    """The class mapping of the run that wrote a mask of several classes."""
    text = marks_of(path).get(_CLASSES)
    return ClassMap.from_json(json.loads(text)) if text else None


def is_of_another_image(path: Path, source: Path) -> bool:
    """Whether this is our mask of a file with neither the place nor the content of `source`."""
    digests = marks_of(path).get(_SOURCE)
    return digests is not None and set(digests.split()).isdisjoint(_digests(source))


def is_outdated(path: Path, kind: str, prediction: Prediction) -> bool:
    """Whether this is our overlay or map of that kind, but of another prediction."""
    marks = marks_of(path)
    return marks.get(KIND) == kind and marks.get(_LOGITS) != _logits_digest(prediction)


def _digests(source: Path) -> list[str]:
    # The path is hashed because it may name a patient.
    parts = (os.fsencode(source.resolve()), source.read_bytes())
    return [hashlib.sha256(part).hexdigest()[:16] for part in parts]


def _logits_digest(prediction: Prediction) -> str:
    return hashlib.sha256(prediction.labels.tobytes() + prediction.certainty.tobytes()).hexdigest()[
        :16
    ]
