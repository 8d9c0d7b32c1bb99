"""Decoding every pair once, to learn all that the audit needs. The findings are cached."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.audit.duplicates import Signature
from hst_jax.data.listing import Entry
from hst_jax.data.sources.derived import content_digest
from hst_jax.data.store import key_of, local_cache, recall, remember, stamp
from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.images import intensities
from hst_jax.io.mask_values import MaskPixels, MaskSummary
from hst_jax.parallel import in_parallel


@dataclasses.dataclass(frozen=True)
class PairSummary:
    """What one readable pair holds."""

    content: str  # a digest of both files
    shape: list[int]  # upright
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
    keys = {entry.id: key_of(stamp(entry.image), stamp(entry.mask)) for entry in entries}
    found = {key: stored[key] for key in keys.values() if key in stored}
    problems: dict[str, str] = {}
    if new := [entry for entry in entries if keys[entry.id] not in found]:
        results = in_parallel(lambda entry: _examine(entry, settings.window), new)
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


def _examine(entry: Entry, window: Sequence[float]) -> PairSummary | dict[str, str]:
    fields: dict[str, Any] = {}
    problems = {}
    image_facts = functools.partial(_image_facts, window=window)
    for examine, path in ((image_facts, entry.image), (_mask_facts, entry.mask)):
        try:
            fields |= examine(path)
        except UserError as error:
            problems[str(path)] = str(error)
    return problems or PairSummary(
        content=content_digest(entry.image) + content_digest(entry.mask), **fields
    )


def _image_facts(path: Path, window: Sequence[float]) -> dict[str, Any]:
    raster = decode(path)
    picture = intensities(raster, window, path)
    if picture.ndim == 3 and not np.ptp(picture[::16, ::16], axis=2).any():
        is_grey = (picture[..., 1:] == picture[..., :1]).all()
        picture = picture[..., 0] if is_grey else picture  # the same digest as its one-channel twin
    picture = np.ascontiguousarray(picture)
    digest = hashlib.sha256(repr(picture.shape).encode())
    digest.update(picture.data)
    return {
        "shape": list(picture.shape[:2]),
        "orientation": raster.orientation,
        "is_8_bit": raster.pixels.itemsize == 1,
        "channels": (3 if raster.pixels.ndim == 3 else 1) + (raster.extra is not None),
        "patient": raster.patient,
        "signature": Signature.of(picture, digest.hexdigest()[:20]).to_text(),
    }


def _mask_facts(path: Path) -> dict[str, Any]:
    raster = decode(path)
    mask = MaskPixels.of(raster, path)
    return {
        "mask_shape": list(mask.codes.shape),
        "mask_orientation": raster.orientation,
        "mask": MaskSummary.of(mask),
    }
