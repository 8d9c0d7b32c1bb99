"""PNG files that say what hst-jax wrote in them, so that it can tell them from other files."""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
from jaxtyping import UInt8

from hst_jax.data.class_map import ClassMap
from hst_jax.io.overlay import class_colours
from hst_jax.io.writing import replace_file

_KIND, _SOURCE, _CLASSES = "hst-jax", "hst-jax source", "hst-jax classes"


def write_png(path: Path, pixels: UInt8[np.ndarray, "H W *rgb"], kind: str) -> None:
    _save(path, PIL.Image.fromarray(pixels), {_KIND: kind})


def write_mask(
    path: Path, labels: UInt8[np.ndarray, "H W"], classes: ClassMap, source: Path
) -> None:
    """0 and 255 for one foreground class; for more, a palette whose indices are the labels."""
    origin = {_SOURCE: " ".join(_digests(source))}
    if classes.count == 2:
        _save(path, PIL.Image.fromarray(labels * np.uint8(255)), {_KIND: "mask", **origin})
        return
    picture = PIL.Image.fromarray(labels)
    picture.putpalette(np.array(class_colours(classes.count), np.uint8).tobytes())
    _save(path, picture, {_KIND: "labels", _CLASSES: json.dumps(classes.to_json()), **origin})


def kind_of(path: Path) -> str | None:
    """What we wrote in the file, or None for a file from anywhere else."""
    return _texts(path).get(_KIND)


def classes_of(path: Path) -> ClassMap | None:
    """The class mapping of the run that wrote a mask of several classes."""
    text = _texts(path).get(_CLASSES)
    return ClassMap.from_json(json.loads(text)) if text else None


def is_of_another_image(path: Path, source: Path) -> bool:
    """Whether this is our mask of a file with neither the place nor the content of `source`."""
    digests = _texts(path).get(_SOURCE)
    return digests is not None and set(digests.split()).isdisjoint(_digests(source))


def _digests(source: Path) -> list[str]:
    # The path is hashed because it may name a patient.
    parts = (os.fsencode(source.resolve()), source.read_bytes())
    return [hashlib.sha256(part).hexdigest()[:16] for part in parts]


def _save(path: Path, picture: PIL.Image.Image, texts: dict[str, str]) -> None:
    chunks = PIL.PngImagePlugin.PngInfo()
    for key, text in texts.items():
        chunks.add_text(key, text)
    file = io.BytesIO()
    picture.save(file, "PNG", pnginfo=chunks, bits=8)
    replace_file(path, file.getvalue())


def _texts(path: Path) -> dict[Any, Any]:
    try:
        with PIL.PngImagePlugin.PngImageFile(path) as picture:
            return picture.info
    except (OSError, SyntaxError, ValueError):
        return {}
