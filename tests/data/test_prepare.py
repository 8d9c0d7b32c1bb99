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
from hst_jax.config.plan import Plan
from hst_jax.data import prepare as preparing
from hst_jax.data.dataset import Sample, load_dataset
from hst_jax.data.sampling import Sampler
from hst_jax.data.working import working_levels
from hst_jax.errors import UserError
from hst_jax.io.images import as_fractions
from tests.data.builders import load, pair, save, seed_of, write_pairs
from tests.data.in_memory import only


@pytest.fixture
def settings(tmp_path):
    root = write_pairs(tmp_path / "data")
    save(root / "images/0.png", pair(0)[0][..., 0].astype(np.uint16) * 13)
    return DataSettings(root=str(root), size=24, cache_dir=str(tmp_path / "cache"))


def prepare(dataset, settings):
    return preparing.prepare(dataset, settings, Plan(shape=(settings.size,) * 2))


def assert_holds(sources, dataset, size):
    assert sources.keys() == {"train", "validation"}
    for split, source in sources.items():
        assert len(source) == len(dataset.splits[split])
        for case, sample in enumerate(dataset.splits[split]):
            expected = working_levels(sample.scan(), Plan(shape=(size, size)))
            np.testing.assert_array_equal(source.levels(case), expected, strict=True)
            if split == "validation":
                np.testing.assert_array_equal(source.truth(case), sample.mask(), strict=True)
                continue
            mask = np.asarray(Image.fromarray(sample.mask()).resize((size, size), Image.NEAREST))
            np.testing.assert_array_equal(source.labels(case), mask[None], strict=True)
            label, _, *place = source.points(case).T
            assert len(label) == min(mask.sum(), 1000)
            assert (mask[*place] == label).all()


def test_cases_equal_what_prediction_sees(settings):
    dataset = load_dataset(settings)
    assert_holds(prepare(dataset, settings), dataset, 24)


@pytest.mark.parametrize(
    ("greys", "dtype", "channels"), [(0, "u1", 3), (6, "u2", 3), (12, "u2", 1)]
)
def test_a_set_travels_in_its_fewest_bytes(settings, tmp_path, greys, dtype, channels):
    for seed in range(12):
        image = pair(seed)[0]
        save(tmp_path / f"data/images/{seed}.png", image[..., 0] if seed < greys else image)
    source = prepare(load_dataset(settings), settings)["train"]
    sampler = Sampler(source, Plan(shape=(24, 24)), only())
    for case in range(len(source)):
        image, _ = sampler.example(case, np.random.default_rng(0))
        assert (image.dtype, image.shape) == (dtype, (24, 24, channels))
        np.testing.assert_allclose(
            as_fractions(image) - as_fractions(source.levels(case)[0]), 0, atol=1e-6
        )


def test_changed_files_and_settings_are_never_served_stale(settings, tmp_path):
    prepare(load_dataset(settings), settings)
    for seed in range(12):
        save(tmp_path / f"data/masks/{seed}.png", np.roll(pair(seed)[1], 9, axis=0))
    for size in (24, 56):
        changed = DataSettings(**{**vars(settings), "size": size})
        dataset = load_dataset(changed)
        assert_holds(prepare(dataset, changed), dataset, size)


def test_an_interrupted_preparation_leaves_nothing_in_use(settings, tmp_path, monkeypatch):
    dataset, read = load_dataset(settings), Sample.scan

    def interrupt(sample):
        if sample is dataset.splits["validation"][0]:
            raise KeyboardInterrupt
        return read(sample)

    with monkeypatch.context() as patch:
        patch.setattr(Sample, "scan", interrupt)
        with pytest.raises(KeyboardInterrupt):
            prepare(dataset, settings)
    assert not list(tmp_path.rglob("*.bin"))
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
prepare.np.save = lambda *_: os._exit(9)
prepare.prepare(dataset.load_dataset({settings!r}), {settings!r}, prepare.Plan(shape=(24, 24)))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    assert list(tmp_path.glob("cache/prepared/.*partial*/*.bin"))
    dataset = load_dataset(settings)
    assert_holds(prepare(dataset, settings), dataset, 24)
    assert not list(tmp_path.glob("cache/prepared/.*partial*"))


def test_a_bucket_serves_only_finished_copies(settings, tmp_path):
    dataset, bucket = load_dataset(settings), epath.Path(tmp_path / "bucket")
    prepare(dataset, settings)
    (bucket / "unfinished").mkdir(parents=True)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    assert not preparing.fetch(bucket, elsewhere)
    preparing.publish(next(tmp_path.glob("cache/prepared/[!.]*")), bucket)
    assert preparing.fetch(bucket, elsewhere)
    sources = {
        name: preparing.PreparedSplit(elsewhere, name, dataset.splits[name])
        for name in ("train", "validation")
    }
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
