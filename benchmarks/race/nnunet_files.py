"""A set's cases in nnU-Net's layout: pictures as RGB PNG, volumes as a NIfTI file a channel."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image

from benchmarks.race.sets import Set
from hst_jax.data.dataset import Sample
from hst_jax.data.store import built_once, digest_of
from hst_jax.io.images import as_picture
from hst_jax.io.scans import Scan
from hst_jax.io.volumes.grid import Grid
from hst_jax.io.volumes.nifti import encode_on
from hst_jax.labels import IGNORE
from hst_jax.parallel import in_parallel

NAME = "Dataset001_Race"


def training_folder(data: Set) -> Path:
    """Of the training cases alone: nnU-Net takes its last weights, and needs no validation."""
    samples, classes = data.dataset.splits["train"], data.dataset.classes.count

    def build(folder: Path) -> None:
        def write(place: int) -> bool:
            scan, mask = samples[place].scan(), samples[place].mask()
            labels = np.where(mask == IGNORE, classes, mask).astype(np.uint8)
            _write(folder / NAME / "labelsTr" / f"case{place:06}", labels, scan)
            return IGNORE in mask

        _write_images(folder / NAME / "imagesTr", samples)
        (folder / NAME / "labelsTr").mkdir()
        has_ignored = any(list(in_parallel(write, range(len(samples)))))
        names = ["background", *map(str, range(1, classes)), *["ignore"] * has_ignored]
        scan = samples[0].scan()
        channels = scan.modalities or [""] * scan.values.shape[-1] if scan.is_volume else "RGB"
        description = {
            "channel_names": {place: name or "zscore" for place, name in enumerate(channels)},
            "labels": {name: label for label, name in enumerate(names)},
            "numTraining": len(samples),
            "file_ending": ".nii.gz" if scan.is_volume else ".png",
        }
        (folder / NAME / "dataset.json").write_text(json.dumps(description))

    return built_once(data.folder / "nnunet-files" / data.dataset.fingerprint, build)


def images_folder(data: Set, part: str) -> Path:
    """Its files sort as the part's cases do."""
    samples = data.scored[part]
    key = digest_of(data.dataset.fingerprint, [(case.id, case.signature) for case in samples])
    return built_once(data.folder / "nnunet-files" / key, lambda to: _write_images(to, samples))


def _write_images(folder: Path, samples: Sequence[Sample]) -> None:
    def write(place: int) -> None:
        scan = samples[place].scan()
        if scan.is_volume:
            channels = list(np.moveaxis(scan.values, -1, 0))
        else:
            channels = [np.rint(255 * as_picture(scan.shown())).astype(np.uint8)]
        for channel, values in enumerate(channels):
            _write(folder / f"case{place:06}_{channel:04}", values, scan)

    folder.mkdir(parents=True, exist_ok=True)
    list(in_parallel(write, range(len(samples))))


def _write(stem: Path, values: np.ndarray, scan: Scan) -> None:
    if scan.is_volume:
        Path(f"{stem}.nii.gz").write_bytes(encode_on(Grid.bare(scan.shape, scan.spacing), values))
    else:
        PIL.Image.fromarray(values).save(f"{stem}.png", compress_level=1)
