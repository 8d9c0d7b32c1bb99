"""Training and validation images at working size, as a TFDS data set in ArrayRecord format.

TFDS's own builders shuffle through TensorFlow once a split passes 1 GB. Here records stream
straight into shards, in order, and TFDS describes and reads them.
"""

import contextlib
import itertools
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from tensorflow_datasets.core import example_serializer

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.dataset import Dataset, Sample
from hst_jax.data.store import built_once, key_of, local_cache
from hst_jax.io.images import working_levels
from hst_jax.io.writing import is_remote
from hst_jax.parallel import in_parallel

_NAME = "hst_jax_pairs"
_SPLITS = ("train", "validation")
_RECORDS_PER_SHARD = 1000
_RECORD_FORMAT = 2  # a part of the cache's key
_LAYOUT_FILE = "layout.json"
_TYPE_OF = {2: np.uint16, 3: np.uint8}  # by bytes a pixel: grey, or RGB
# The image is its bare pixels, since parsing a header would hold the GIL. The mask is a PNG.
_FEATURES = tfds.features.FeaturesDict(
    {key: tfds.features.Tensor(shape=(), dtype=np.str_) for key in ("id", "image", "mask")}
)


class PreparedSplit:
    """Records by their place in the split. Threads may share it.

    Images are 8-bit RGB or 16-bit grey. A set with both gives 16-bit RGB, so that batches stack.
    """

    def __init__(self, folder: Path, split: str) -> None:
        self._records = tfds.builder_from_directory(folder).as_data_source(split)
        layout = json.loads((folder / _LAYOUT_FILE).read_bytes())
        self._size, self._mixed = layout["size"], layout["mixed"]

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        record = self._records[index]
        dtype = _TYPE_OF[len(record["image"]) // self._size**2]
        image: np.ndarray = np.frombuffer(record["image"], dtype).reshape(
            self._size, self._size, -1
        )
        if self._mixed:
            image = image * np.full(3, 65535 // np.iinfo(image.dtype).max, np.uint16)
        return {
            "id": os.fsdecode(record["id"]),
            "image": image,
            "mask": cv2.imdecode(np.frombuffer(record["mask"], np.uint8), cv2.IMREAD_UNCHANGED),
        }


def prepare(dataset: Dataset, settings: DataSettings) -> dict[str, PreparedSplit]:
    """Write the records unless the cache has them. Test images are never prepared."""
    key = key_of(dataset.fingerprint, settings.size, _RECORD_FORMAT)

    def build(folder: Path) -> None:
        # Records are read from a local disk. A bucket saves other machines from making them.
        bucket = epath.Path(settings.cache_dir) / "prepared" / key
        if is_remote(settings.cache_dir) and fetch(bucket, folder):
            return
        _write(dataset, settings.size, folder)
        if is_remote(settings.cache_dir):
            publish(folder, bucket)

    folder = built_once(local_cache(settings) / "prepared" / key, build)
    return {split: PreparedSplit(folder, split) for split in _SPLITS}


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


def _write(dataset: Dataset, size: int, folder: Path) -> None:
    template = tfds.core.ShardedFileTemplate(
        data_dir=epath.Path(folder), dataset_name=_NAME, filetype_suffix="array_record"
    )
    channel_counts: set[int] = set()
    splits = [
        _write_shards(
            _records(samples, split, size, channel_counts),
            len(samples),
            template.replace(split=split),
        )
        for split, samples in dataset.splits.items()
        if split in _SPLITS
    ]
    (folder / _LAYOUT_FILE).write_text(json.dumps({"size": size, "mixed": len(channel_counts) > 1}))
    identity = tfds.core.DatasetIdentity(_NAME, tfds.core.Version("1.0.0"), str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=_FEATURES, disable_shuffling=True)
    info.set_file_format("array_record")
    info.set_splits(tfds.core.SplitDict(splits))
    info.write_to_directory(folder)


def _records(
    samples: list[Sample], split: str, size: int, channel_counts: set[int]
) -> Iterator[bytes]:
    """Adds to `channel_counts` as it goes."""
    serializer = example_serializer.ExampleSerializer(_FEATURES.get_serialized_info())

    def encode(sample: Sample) -> dict[str, bytes]:
        image, mask = working_levels(sample.image(), size), sample.mask()
        channel_counts.add(image.shape[-1])
        if split == "train":  # Validation is scored at the mask's own resolution.
            mask = cv2.resize(mask, (size, size), interpolation=cv2.INTER_NEAREST_EXACT)
        png = cv2.imencode(".png", mask)[1].tobytes()
        return {"id": os.fsencode(sample.id), "image": image.tobytes(), "mask": png}

    largest = max(sample.shape[0] * sample.shape[1] for sample in samples)
    examples = track(in_parallel(encode, samples, largest), f"Preparing {split}", len(samples))
    return map(serializer.serialize_example, examples)


def _write_shards(records: Iterable[bytes], count: int, template: Any) -> Any:
    starts = range(0, count, _RECORDS_PER_SHARD)
    lengths = [min(_RECORDS_PER_SHARD, count - start) for start in starts]
    paths = template.sharded_filepaths(len(lengths))
    shards = itertools.groupby(enumerate(records), lambda item: item[0] // _RECORDS_PER_SHARD)
    for shard, numbered in shards:
        writer = ArrayRecordWriter(os.fspath(paths[shard]), "group_size:1,uncompressed")
        try:
            with contextlib.closing(writer):
                for _, record in numbered:
                    writer.write(record)
        except RuntimeError as error:  # ArrayRecord's type for a failed write; it names the file
            raise OSError(f"{error}.\nMake room there, or set --config.data.cache_dir.") from error
    size = sum(os.path.getsize(path) for path in paths)
    return tfds.core.SplitInfo(template.split, lengths, size, filename_template=template)
