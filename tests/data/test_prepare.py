import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow_datasets as tfds
from etils import epath
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data import prepare as preparing
from hst_jax.data.dataset import Sample, load_dataset
from hst_jax.data.prepare import prepare
from hst_jax.errors import UserError
from hst_jax.io.images import as_picture, to_working_size
from tests.data.builders import load, pair, save, seed_of, write_pairs


@pytest.fixture
def settings(tmp_path):
    root = write_pairs(tmp_path / "data")
    save(root / "images/0.png", pair(0)[0][..., 0].astype(np.uint16) * 13)
    return DataSettings(root=str(root), size=24, cache_dir=str(tmp_path / "cache"))


def assert_holds(sources, dataset, size):
    assert sources.keys() == {"train", "validation"}
    for split, source in sources.items():
        assert len(source) == len(dataset.splits[split])
        with ThreadPoolExecutor(4) as pool:
            records = list(pool.map(source.__getitem__, range(len(source))))
        for record, sample in zip(records, dataset.splits[split], strict=True):
            mask = Image.fromarray(sample.mask())
            mask = mask.resize((size, size), Image.Resampling.NEAREST) if split == "train" else mask
            assert record["id"] == sample.id
            np.testing.assert_array_equal(record["mask"], np.asarray(mask), strict=True)
            expected = to_working_size(sample.image(), size)
            np.testing.assert_array_equal(as_picture(record["image"]), expected, strict=True)
        assert len({(each["image"].dtype, each["image"].shape) for each in records}) == 1


def test_records_equal_what_prediction_sees(settings, monkeypatch):
    monkeypatch.setattr(preparing, "_RECORDS_PER_SHARD", 4)
    dataset = load_dataset(settings)
    assert_holds(prepare(dataset, settings), dataset, 24)


@pytest.mark.parametrize(("grey", "dtype", "channels"), [(False, "u1", 3), (True, "u2", 1)])
def test_a_set_of_one_kind_travels_in_its_fewest_bytes(settings, tmp_path, grey, dtype, channels):
    for seed in range(12):
        image = pair(seed)[0]
        save(tmp_path / f"data/images/{seed}.png", image[..., 0] if grey else image)
    dataset = load_dataset(settings)
    sources = prepare(dataset, settings)
    assert_holds(sources, dataset, 24)
    image = sources["train"][0]["image"]
    assert (image.dtype, image.shape) == (dtype, (24, 24, channels))


def test_changed_files_and_settings_are_never_served_stale(settings, tmp_path):
    prepare(load_dataset(settings), settings)
    for seed in range(12):
        save(tmp_path / f"data/masks/{seed}.png", np.roll(pair(seed)[1], 9, axis=0))
    for size in (24, 56):
        changed = DataSettings(**{**vars(settings), "size": size})
        dataset = load_dataset(changed)
        assert_holds(prepare(dataset, changed), dataset, size)


def test_an_interrupted_preparation_leaves_nothing_in_use(settings, tmp_path, monkeypatch):
    dataset, read = load_dataset(settings), Sample.image

    def interrupt(sample):
        if sample is dataset.splits["validation"][0]:
            raise KeyboardInterrupt
        return read(sample)

    with monkeypatch.context() as patch:
        patch.setattr(Sample, "image", interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepare(dataset, settings)
    assert not list(tmp_path.rglob("*array_record*"))
    assert_holds(prepare(dataset, settings), dataset, 24)


def test_concurrent_preparations_write_once(settings, capsys):
    dataset = load_dataset(settings)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: prepare(dataset, settings), range(3)))
    assert capsys.readouterr().out.count("Preparing train") == 1
    for sources in results:
        assert_holds(sources, dataset, 24)


@pytest.mark.full
def test_a_killed_preparation_is_cleared_away(settings, tmp_path):
    script = f"""
import os
from hst_jax.config.data import DataSettings
from hst_jax.data import dataset, prepare
prepare.tfds.core.DatasetInfo = lambda **_: os._exit(9)
prepare.prepare(dataset.load_dataset({settings!r}), {settings!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list(tmp_path.glob("cache/prepared/.*partial*/*array_record*"))
    dataset = load_dataset(settings)
    assert_holds(prepare(dataset, settings), dataset, 24)
    assert not list(tmp_path.glob("cache/prepared/.*partial*"))


@pytest.mark.full
def test_a_set_above_1_gb_needs_no_tensorflow(settings, tmp_path):
    write_pairs(tmp_path / "data", names=range(120))
    large = DataSettings(**{**vars(settings), "size": 2000})
    source = prepare(load_dataset(large), large)["train"]
    shards = list(tmp_path.rglob("*train.array_record*"))
    assert sum(shard.stat().st_size for shard in shards) > 2**30
    assert source[len(source) - 1]["image"].shape == (2000, 2000, 3)
    assert "tensorflow" not in sys.modules
    for shard in shards:
        shard.unlink()


def test_a_bucket_serves_only_finished_copies(settings, tmp_path):
    dataset, bucket = load_dataset(settings), epath.Path(tmp_path / "bucket")
    prepare(dataset, settings)
    (bucket / "unfinished").mkdir(parents=True)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert not preparing.fetch(bucket, elsewhere)
    preparing.publish(next(tmp_path.glob("cache/prepared/[!.]*")), bucket)
    assert preparing.fetch(bucket, elsewhere)
    sources = {name: preparing.PreparedSplit(elsewhere, name) for name in ("train", "validation")}
    assert_holds(sources, dataset, 24)


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return io.BytesIO(stream.getvalue())


class Lesions(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")
    name = "lesions"
    url_infos = None  # Nothing is downloaded.
    code_path = None

    def _info(self):
        features = {
            "photo": tfds.features.Image(),
            "outline": tfds.features.Tensor(shape=(40, 48, 1), dtype=np.uint8),
            "patient": np.int64,
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0, 10), "test": self._generate_examples(10, 14)}

    def _generate_examples(self, start, stop):
        for seed in range(start, stop):
            image, mask = pair(seed)
            yield seed, {"photo": png(image), "outline": mask[..., None], "patient": seed // 2}


def test_a_prepared_tfds_data_set_is_a_source(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    Lesions(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    keys = {"tfds_name": "lesions", "image_key": "photo", "mask_key": "outline"}
    dataset = load(tmp_path, **keys, group_key="patient")
    seeds = {split: sorted(map(seed_of, found)) for split, found in dataset.splits.items()}
    assert seeds["test"] == [10, 11, 12, 13]
    assert sorted(seeds["train"] + seeds["validation"]) == list(range(10))
    assert len({seed // 2 for seed in seeds["validation"]}) * 2 == len(seeds["validation"])
    with pytest.raises(UserError, match=r"(?s)data\.mask_key 'mask'.*outline"):
        load(tmp_path, **{**keys, "mask_key": "mask"})
    with pytest.raises(UserError, match="no prepared TFDS data set"):
        load(tmp_path, tfds_name="absent")
