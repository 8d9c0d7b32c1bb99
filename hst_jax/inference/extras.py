"""Overlays, and maps of probability and of uncertainty, in memory that no class count raises."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from hst_jax.inference.prediction import Prediction, entropy
from hst_jax.io.overlay import Picture, overlay, to_bytes
from hst_jax.io.scans import Scan

PROBABILITIES, OVERLAYS, UNCERTAINTY = EXTRAS = ("probabilities", "overlays", "uncertainty")

_BYTES_AT_ONCE = 2**29  # more maps take further passes over the logits
_SHEET = 3, 4  # the rows and columns of slices in a volume's overlay


class Place(NamedTuple):
    """A subfolder for one kind of extra."""

    kind: str
    prefix: str
    plane: int = 0  # of the probabilities


def asked_places(extras: Collection[str], classes: int) -> list[Place]:
    """Several classes have a probability map each."""
    places = [Place(kind, f"{kind}/") for kind in EXTRAS if kind in extras]
    if PROBABILITIES in extras and classes > 2:
        places[:1] = [Place(PROBABILITIES, f"{PROBABILITIES}/{k}/", k) for k in range(classes)]
    return places


def earlier_places(out: Path) -> list[Place]:
    """Each subfolder in which an earlier command may have left extras."""
    # A number is a class's, unless it is a folder of cases.
    numbered = [p for p in out.glob(f"{PROBABILITIES}/[0-9]*/") if not (out / p.name).is_dir()]
    places = [*(out / kind for kind in EXTRAS), *numbered]
    below = [place.relative_to(out) for place in places if place.is_dir()]
    return [Place(place.parts[0], f"{place}/") for place in below]


def maps(
    prediction: Prediction, places: Collection[Place]
) -> Iterator[tuple[Place, UInt8[np.ndarray, "*shape"]]]:
    """255 times each probability, or the entropy. A later map may take an earlier one's memory."""
    wanted = [place for place in places if place.kind != OVERLAYS]
    step = max(_BYTES_AT_ONCE // math.prod(prediction.shape), 1)
    held = np.empty((min(step, len(wanted)), *prediction.shape), np.uint8)
    for start in range(0, len(wanted), step):
        group = list(zip(wanted[start : start + step], held, strict=False))
        for index, planes in prediction.bands():
            for (kind, _, plane), whole in group:
                whole[index] = to_bytes(entropy(planes) if kind == UNCERTAINTY else planes[plane])
        yield from group


def overlay_of(scan: Scan, labels: UInt8[np.ndarray, "*shape"], axis: int = 0) -> Picture:
    """For a volume, a sheet of slices that are spread evenly through its mask."""
    if not scan.is_volume:
        return overlay(scan.shown(), labels)
    planes = np.moveaxis(labels, axis, 0)
    filled = np.flatnonzero(planes.any((1, 2)))
    among = filled if len(filled) else np.arange(len(planes))
    parts = np.array_split(among, min(len(among), math.prod(_SHEET)))
    indices = [int(part[len(part) // 2]) for part in parts]
    # Slices across the body's axis would otherwise have the head at the bottom.
    tiles = [overlay(scan.shown(i, axis), planes[i])[:: -1 if axis else 1] for i in indices]
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % _SHEET[1])
    return np.vstack([np.hstack(tiles[i : i + _SHEET[1]]) for i in range(0, len(tiles), _SHEET[1])])
