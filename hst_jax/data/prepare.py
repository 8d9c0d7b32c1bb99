"""Training and validation cases at the working resolution, in the cache.

A split is one file of bare arrays, which are mapped and not read: a crop then costs its own
pixels, however large its case is.
"""

import dataclasses
import math
import uuid
import zlib
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import UInt8, UInt32

from hst_jax.config.data import DataSettings
from hst_jax.config.plan import Plan
from hst_jax.console import track
from hst_jax.data.dataset import Dataset, Sample
from hst_jax.data.store import built_once, key_of, local_cache
from hst_jax.data.working import Levels, slicing_axis, working_labels, working_levels
from hst_jax.io.writing import is_remote
from hst_jax.labels import IGNORE
from hst_jax.parallel import in_parallel

Points = UInt32[np.ndarray, "count 4"]  # a labelled pixel's class, slice, row and column

_SPLITS = ("train", "validation")
_FORMAT = 3  # a part of the cache's key
_POINTS_A_CLASS = 1000
_LEVELS, _LABELS, _POINTS = range(3)  # a case's arrays


class PreparedSplit:
    """Cases by their place in the split. Threads may share it."""

    def __init__(self, folder: Path, split: str, samples: list[Sample]) -> None:
        self.samples = samples
        self._path = folder / f"{split}.bin"
        # For each array of each case: its offset, its bytes a number, and four lengths.
        self._table = np.load(folder / f"{split}.npy")
        widest = self._table[:, _LEVELS].max(0)
        # A set of both 8-bit RGB and 16-bit grey gives 16-bit RGB, so that batches stack.
        self.dtype, self.channels = np.dtype(f"u{widest[1]}"), int(widest[-1])

    def __len__(self) -> int:
        return len(self._table)

    def levels(self, case: int) -> Levels:
        return self._mapped(case, _LEVELS)

    def labels(self, case: int) -> UInt8[np.ndarray, "slices rows columns"]:
        """Of a training case."""
        return self._mapped(case, _LABELS)[..., 0]

    def points(self, case: int) -> Points:
        """Of a training case: some pixels of each of its classes, evenly drawn."""
        return self._mapped(case, _POINTS)[1:, :, 0, 0]

    def truth(self, case: int) -> UInt8[np.ndarray, "*shape"]:
        """Of a validation case, which is scored at its mask's own resolution."""
        content = zlib.decompress(self._mapped(case, _LABELS).tobytes())
        return np.frombuffer(content, np.uint8).reshape(self.samples[case].shape)

    def _mapped(self, case: int, array: int) -> np.ndarray:
        """Anew each time, so that what was read does not stay in this process's memory."""
        offset, itemsize, *shape = self._table[case, array].tolist()
        with self._path.open("rb") as file:
            return np.asarray(np.memmap(file, f"u{itemsize}", "r", offset, tuple(shape)))


def prepare(dataset: Dataset, settings: DataSettings, plan: Plan) -> dict[str, PreparedSplit]:
    """Write the arrays unless the cache has them. Test cases are never prepared."""
    stored = dataclasses.replace(plan, context=0, foreground=0, shape=plan.shape * (not plan.crops))
    key = key_of(dataset.fingerprint, dataclasses.astuple(stored), _FORMAT)

    def build(folder: Path) -> None:
        # Arrays are read from a local disk. A bucket saves other machines from making them.
        bucket = epath.Path(settings.cache_dir) / "prepared" / key
        if is_remote(settings.cache_dir) and fetch(bucket, folder):
            return
        for split in _SPLITS:
            _write(dataset.splits[split], split, plan, folder)
        if is_remote(settings.cache_dir):
            publish(folder, bucket)

    folder = built_once(local_cache(settings) / "prepared" / key, build)
    return {split: PreparedSplit(folder, split, dataset.splits[split]) for split in _SPLITS}


def publish(folder: Path, bucket: epath.Path) -> None:
    """Buckets cannot rename folders, so a pointer to the finished copy is written last."""
    copy = bucket / uuid.uuid4().hex
    copy.mkdir(parents=True)
    for file in folder.iterdir():
        epath.Path(file).copy(copy / file.name)
    (bucket / "finished").write_text(copy.name)


def fetch(bucket: epath.Path, folder: Path) -> bool:
    if not (bucket / "finished").exists():
        return False
    for file in (bucket / (bucket / "finished").read_text()).iterdir():
        file.copy(folder / file.name)
    return True


def _write(samples: list[Sample], split: str, plan: Plan, folder: Path) -> None:
    def arrays(sample: Sample) -> list[np.ndarray]:
        levels, mask = working_levels(sample.scan(), plan), sample.mask()
        if split == "validation":
            return [levels, np.frombuffer(zlib.compress(mask.tobytes(), 1), np.uint8)]
        axis = slicing_axis(sample.shape, sample.spacing(), plan)
        labels = working_labels(mask, levels.shape[1:3], axis)
        return [levels, labels, _points(labels)]

    largest = max(math.prod(sample.shape) for sample in samples)
    cases = track(in_parallel(arrays, samples, largest), f"Preparing {split}", len(samples))
    table = np.ones((len(samples), 3, 6), np.int64)
    with (folder / f"{split}.bin").open("wb") as file:
        for case, rows in zip(cases, table, strict=True):
            for array, row in zip(case, rows, strict=False):
                row[: 2 + array.ndim] = file.tell(), array.itemsize, *array.shape
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-array.nbytes % 8))  # aligns the next
    np.save(folder / f"{split}.npy", table)


def _points(labels: UInt8[np.ndarray, "slices rows columns"]) -> Points:
    """After a first row of zeros, since an empty array cannot be mapped."""
    flat, rng = labels.ravel(), np.random.default_rng(0)
    labelled = np.flatnonzero((flat > 0) & (flat != IGNORE))
    classes, rows = flat[labelled], [np.zeros((1, 4))]
    for label in np.unique(classes):
        own = labelled[classes == label]
        drawn = rng.choice(own, min(len(own), _POINTS_A_CLASS), replace=False)
        rows.append(np.column_stack([flat[drawn], *np.unravel_index(drawn, labels.shape)]))
    return np.concatenate(rows).astype(np.uint32)
