"""A prediction's PNG files, marked with their kind, their image and the model's answer."""

import hashlib
import json
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from hst_jax.data.class_map import ClassMap
from hst_jax.inference.prediction import Prediction
from hst_jax.io.overlay import class_colours
from hst_jax.io.png_marks import KIND, encode, ledger_of, marks_of

_SOURCE, _CLASSES, _LOGITS = "hst-jax source", "hst-jax classes", "hst-jax logits"


def mask_png(labels: UInt8[np.ndarray, "H W"], classes: ClassMap, origin: str) -> bytes:
    """0 and 255 for one foreground class; for more, a palette whose indices are the labels."""
    if classes.count == 2:
        return encode(labels * np.uint8(255), "mask", {_SOURCE: origin})
    palette = np.array(class_colours(classes.count), np.uint8).tobytes()
    marks = {_CLASSES: json.dumps(classes.to_json()), _SOURCE: origin}
    return encode(labels, "labels", marks, palette)


def mask_note(classes: ClassMap, origin: str) -> str:
    """A volume's file holds no marks, so its folder's ledger keeps them."""
    return origin + f" {_CLASSES}{json.dumps(classes.to_json())}" * (classes.count > 2)


def extra_png(pixels: UInt8[np.ndarray, "H W *rgb"], kind: str, answer: str) -> bytes:
    return encode(pixels, kind, {_LOGITS: answer})


def kind_of(path: Path) -> str | None:
    """What we wrote in the file, or None for a file from anywhere else."""
    return marks_of(path).get(KIND)


def classes_of(path: Path) -> ClassMap | None:
    """The class mapping of the run that wrote a mask of several classes."""
    text = marks_of(path).get(_CLASSES)
    if not text and path.suffix.lower() != ".png":
        folder, name = ledger_of(path)
        text = folder.note(name).partition(_CLASSES)[2]
    return ClassMap.from_json(json.loads(text)) if text else None


def origin_of(path: Path) -> str | None:
    return marks_of(path).get(_SOURCE)


def is_outdated(path: Path, kind: str, answer: str) -> bool:
    marks = marks_of(path)
    return marks.get(KIND) == kind and marks.get(_LOGITS) != answer


def answer_of(prediction: Prediction) -> str:
    digest = hashlib.sha256(prediction.labels.data)
    digest.update(prediction.certainty.data)
    return digest.hexdigest()[:16]
