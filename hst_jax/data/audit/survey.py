"""Decoding every pair once, to learn all that the audit needs. The findings are cached."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.audit.duplicates import Signature
from hst_jax.data.listing import Entry
from hst_jax.data.sources.derived import content_digest
from hst_jax.data.store import digest_of, key_of, local_cache, recall, remember, stamp
from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.images import intensities, own_range, windowed
from hst_jax.io.mask_files import codes_of
from hst_jax.io.mask_values import MaskPixels, MaskSummary
from hst_jax.io.scans import read_scan, scan_of
from hst_jax.io.volumes.files import files_of, largest_volume, open_volume
from hst_jax.io.volumes.volume import Volume, require_same_grid, viewing_axis
from hst_jax.parallel import in_parallel


@dataclasses.dataclass(frozen=True)
class PairSummary:
    """What one readable pair holds."""

    content: str  # a digest of both files
    shape: list[int]  # upright, or in the standard orientation
    spacing: list[float] | None
    orientation: int
    is_8_bit: bool
    channels: int  # without alpha
    patient: str | None
    signature: str
    mask_shape: list[int]
    mask_orientation: int
    mask: MaskSummary


def survey(
    entries: Sequence[Entry], settings: DataSettings
) -> tuple[dict[str, PairSummary], dict[str, str]]:
    """The facts of each readable pair by its id, and the problem of each unreadable file."""
    form = [field.name for kind in (PairSummary, MaskSummary) for field in dataclasses.fields(kind)]
    name = key_of(origin(settings), settings.window, form)
    store = local_cache(settings) / "surveys" / f"{name}.json"
    stored = recall(store)
    keys = {entry.id: _key(entry) for entry in entries}
    found = {key: stored[key] for key in keys.values() if key in stored}
    problems: dict[str, str] = {}
    if new := [entry for entry in entries if keys[entry.id] not in found]:
        largest = largest_volume(entry.image for entry in new) * (1 + len(new[0].further))
        results = in_parallel(lambda entry: _examine(entry, settings.window), new, largest)
        for result, entry in zip(track(results, "Checking files", len(new)), new, strict=True):
            if isinstance(result, PairSummary):
                found[keys[entry.id]] = {**vars(result), "mask": vars(result.mask)}
            else:
                problems |= result
        remember(store, found)
    facts = {name: _restore(found[key]) for name, key in keys.items() if key in found}
    return facts, problems


def origin(settings: DataSettings) -> list[Any]:
    """Names a data set's place, so that its newest findings replace its older ones."""
    root = str(Path(settings.root).absolute()) if settings.root else settings.source
    return [root, settings.tfds_name, settings.synthetic_count]


def _restore(stored: dict[str, Any]) -> PairSummary:
    return PairSummary(**{**stored, "mask": MaskSummary(**stored["mask"])})


def _key(entry: Entry) -> str:
    paths = (entry.image, *entry.further, entry.mask)
    return key_of([stamp(file) for path in paths for file in files_of(path)])


def _examine(entry: Entry, window: Sequence[float]) -> PairSummary | dict[str, str]:
    problems: dict[str, str] = {}

    @contextlib.contextmanager
    def blaming(path: Path) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            problems[str(path)] = str(error)

    mask: dict[str, Any] = {"mask_shape": []}
    with blaming(entry.mask):
        labels = open_volume(entry.mask, is_mask=True)
        mask = _mask_facts(entry.mask, labels)
    with blaming(entry.image):
        volume = open_volume(entry.image)
        if volume and len(mask["mask_shape"]) == 2:
            volume = volume.as_picture(volume.size // math.prod(mask["mask_shape"]))
        if volume or entry.further:
            image = _scan_facts(entry, volume, window)
        else:
            image = _picture_facts(entry.image, window)
    with blaming(entry.mask):
        if not problems and volume and labels and not volume.is_picture:
            require_same_grid(labels, volume)
    if problems:
        return problems
    content = image.pop("content") + mask.pop("content")
    return PairSummary(content, **image, **mask)


def _picture_facts(path: Path, window: Sequence[float]) -> dict[str, Any]:
    raster = decode(path)
    picture = intensities(raster, window, path)
    if picture.ndim == 3 and not np.ptp(picture[::16, ::16], axis=2).any():
        is_grey = (picture[..., 1:] == picture[..., :1]).all()
        picture = picture[..., 0] if is_grey else picture  # the same digest as its one-channel twin
    picture = np.ascontiguousarray(picture)
    digest = hashlib.sha256(repr(picture.shape).encode())
    digest.update(picture.data)
    is_rgb = raster.pixels.ndim == 3 or raster.palette is not None
    return {
        "content": content_digest(path),
        "shape": list(picture.shape[:2]),
        "spacing": raster.spacing and list(raster.spacing),
        "orientation": raster.orientation,
        "is_8_bit": raster.pixels.itemsize == 1,
        "channels": (3 if is_rgb else 1) + (raster.extra is not None),
        "patient": raster.patient,
        "signature": Signature.of(picture, digest.hexdigest()[:20]).to_text(),
    }


def _scan_facts(entry: Entry, volume: Volume | None, window: Sequence[float]) -> dict[str, Any]:
    """A volume, or a picture of many channels. Its middle slice stands for it among near copies."""
    if volume and not entry.further:
        scan = scan_of(volume, window)
    else:
        scan = read_scan([entry.image, *entry.further], window)
    planes = np.moveaxis(scan.values, viewing_axis(scan.values.shape[:3]), 0)
    middle = planes[len(planes) // 2, ..., 0]
    digest = _digest(scan.values)
    return {
        "content": digest_of(digest, scan.spacing),
        "shape": list(scan.shape),
        "spacing": scan.spacing and list(scan.spacing),
        "orientation": 1,
        "is_8_bit": scan.values.itemsize == 1,
        "channels": scan.values.shape[-1],
        "patient": volume and volume.patient,
        "signature": Signature.of(windowed(middle, own_range(middle)), digest).to_text(),
    }


def _mask_facts(path: Path, volume: Volume | None) -> dict[str, Any]:
    if volume:
        mask, orientation = codes_of(volume), 1
    else:
        raster = decode(path)
        mask, orientation = MaskPixels.of(raster, path), raster.orientation
    return {
        "content": _digest(mask.codes) if volume else content_digest(path),
        "mask_shape": list(mask.codes.shape),
        "mask_orientation": orientation,
        "mask": MaskSummary.of(mask),
    }


def _digest(values: Shaped[np.ndarray, "..."]) -> str:
    """Runs store this. It is the same in any format, type and axis order."""
    digest = hashlib.sha256(repr(values.shape).encode())
    for plane in values:
        digest.update(np.ascontiguousarray(plane, "<f4").data)
    return digest.hexdigest()[:20]
