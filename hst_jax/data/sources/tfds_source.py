"""A TFDS data set that is already prepared as ArrayRecord, as the source of a run.

Its records are written to the cache as files, so that one reader and one audit serve all data.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from hst_jax.config.data import DataSettings
from hst_jax.console import track
from hst_jax.data.listing import SPLIT_WORDS, Entry, Listing
from hst_jax.data.store import built_once, digest_of, key_of, local_cache, stamp
from hst_jax.errors import UserError, unknown_name


def list_tfds(settings: DataSettings) -> Listing:
    builder = _builder(settings)
    keys = {"image_key": settings.image_key, "mask_key": settings.mask_key}
    if settings.group_key:
        keys["group_key"] = settings.group_key
    for setting, key in keys.items():
        if key not in builder.info.features:
            raise unknown_name(f"data.{setting}", key, builder.info.features.keys())
    splits = sorted(builder.info.splits)
    used = [split for split in splits if split in SPLIT_WORDS] or splits

    def unpack(folder: Path) -> None:
        rows = [row for split in used for row in _unpack(builder, split, settings, folder)]
        (folder / "index.json").write_text(json.dumps(rows))

    stamps = sorted(stamp(Path(path)) for path in builder.data_path.iterdir())
    folder = built_once(local_cache(settings) / "tfds" / key_of(stamps, keys), unpack)
    listing = Listing(split_origin=f"the splits of {builder.name}", group_kind=settings.group_key)
    for image, mask, split, group in json.loads((folder / "index.json").read_bytes()):
        entry = Entry(folder / image, folder / mask, split=SPLIT_WORDS.get(split, ""), group=group)
        listing.entries.append(entry)
    if skipped := [split for split in splits if split not in used]:
        listing.remarks.append(f"Left out the splits {', '.join(skipped)}.")
    return listing


def _builder(settings: DataSettings) -> Any:
    from tensorflow_datasets.core import read_only_builder, registered

    data_dir = str(Path(settings.root).expanduser()) if settings.root else None
    try:
        builder = read_only_builder.builder_from_files(settings.tfds_name, data_dir=data_dir)
    except (registered.DatasetNotFoundError, ValueError):
        raise UserError(
            f"Found no prepared TFDS data set '{settings.tfds_name}' in "
            f"{data_dir or 'the default TFDS folder'}. Set data.root to TFDS's data_dir, and "
            "prepare the set with file_format='array_record'."
        ) from None
    if getattr(builder.info.file_format, "value", "") != "array_record":
        raise UserError(
            f"{builder.data_dir} is not in the ArrayRecord format. Prepare it again with "
            "file_format='array_record'."
        )
    return builder


def _unpack(builder: Any, split: str, settings: DataSettings, folder: Path) -> list[list[Any]]:
    import tensorflow_datasets as tfds

    keys = {"images": settings.image_key, "masks": settings.mask_key}
    encoded = [
        k for k in keys.values() if isinstance(builder.info.features[k], tfds.features.Image)
    ]
    decoders = {key: tfds.decode.SkipDecoding() for key in encoded}
    source = builder.as_data_source(split, decoders=decoders or None)
    rows = []
    for number in track(range(len(source)), f"Reading {builder.name} {split}", len(source)):
        record, names = source[number], []
        for role, key in keys.items():
            name = f"{role}/{split}_{number:06d}.{'png' if key in encoded else 'tif'}"
            (folder / role).mkdir(exist_ok=True)
            if key in encoded:  # The reader goes by content, so a JPEG may have this suffix.
                (folder / name).write_bytes(record[key])
            else:
                tifffile.imwrite(folder / name, np.squeeze(record[key]))
            names.append(name)
        group = digest_of(str(record[settings.group_key])) if settings.group_key else None
        rows.append([*names, split, group])
    return rows
