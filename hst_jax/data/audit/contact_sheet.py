"""One picture of many pairs, with each mask laid over its image as training will see it."""

import io
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from hst_jax.data.audit.checks import Audit
from hst_jax.data.dataset import Sample
from hst_jax.io.images import as_picture
from hst_jax.io.overlay import Picture, overlay
from hst_jax.io.volumes.volume import viewing_axis
from hst_jax.labels import IGNORE
from hst_jax.parallel import in_parallel

_SIDE, _CAPTION, _COLUMNS = 192, 16, 8
_SHOWN, _SHOWN_PAIRS = 32, 8


def contact_sheet_png(found: Audit, samples: Sequence[Sample]) -> bytes:
    """Pairs from the emptiest mask to the fullest, each class, and then some near duplicates."""
    by_id = {sample.id: sample for sample in samples}
    pixels = {name: np.array(found.pixels[name]) for name in by_id}
    ordered = sorted(by_id, key=lambda name: pixels[name][1:].sum() / max(pixels[name].sum(), 1))
    chosen = {ordered[round(place)] for place in np.linspace(0, len(ordered) - 1, _SHOWN)}
    chosen |= {ordered[place] for place in np.argmax([pixels[name] for name in ordered], axis=0)}
    cells = [(name, name) for name in ordered if name in chosen]
    first_twin = -(-len(cells) // _COLUMNS) * _COLUMNS
    places = list(range(len(cells)))
    twins = [names[:2] for names in found.duplicates + found.near_pairs]
    for pair in [names for names in twins if set(names) <= by_id.keys()][:_SHOWN_PAIRS]:
        cells += [(pair[0], pair[0]), (pair[1], f"like left: {pair[1]}")]
    places += range(first_twin, first_twin + len(cells) - len(places))

    height = _SIDE + _CAPTION
    sheet = Image.new("RGB", (_COLUMNS * _SIDE, (places[-1] // _COLUMNS + 1) * height))
    largest = max(math.prod(sample.shape) * sample.channels for sample in samples)
    pictures = in_parallel(_thumbnail, [by_id[name] for name, _ in cells], largest)
    for place, (_, caption), picture in zip(places, cells, pictures, strict=True):
        cell = Image.new("RGB", (_SIDE - 2, height))
        cell.paste(Image.fromarray(picture), (0, _CAPTION))
        ImageDraw.Draw(cell).text((2, 3), caption.encode(errors="replace").decode())
        sheet.paste(cell, (place % _COLUMNS * _SIDE, place // _COLUMNS * height))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()


def _thumbnail(sample: Sample) -> Picture:
    """Of a volume, the slice with the most classes, and among those the most labelled pixels."""
    mask, index, axis = sample.mask(), 0, 0
    lengths = np.multiply(sample.shape, sample.spacing() or 1)
    if mask.ndim == 3:
        axis = viewing_axis(mask.shape)
        planes, lengths = np.moveaxis(mask, axis, 0), np.delete(lengths, axis)
        counts = np.array([np.bincount(plane.ravel(), minlength=256)[1:IGNORE] for plane in planes])
        nearness = -np.abs(np.arange(len(planes)) - len(planes) // 2)
        index = int(np.lexsort([nearness, counts.sum(1), np.count_nonzero(counts, 1)])[-1])
        mask = planes[index]
    size = [max(1, round(side * _SIDE / max(lengths))) for side in lengths[::-1]]
    image = cv2.resize(sample.scan().shown(index, axis), size, interpolation=cv2.INTER_AREA)
    labels = cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
    picture = overlay(as_picture(image), labels)
    return picture[::-1] if axis else picture  # the head at the top
