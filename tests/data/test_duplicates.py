"""Copies are found, and images that are merely alike are left apart."""

import itertools

import numpy as np
import pytest
from PIL import Image

from benchmarks.planted_copies import CHANGES, found_copies, hippocampus_slices, signature
from hst_jax.config.data import DataSettings
from hst_jax.data.audit import duplicates
from hst_jax.data.audit.checks import audit
from hst_jax.data.dataset import load_labelled, seen_before
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.data.sources.synthetic import lesion
from tests.data.builders import load, save


def audited(root, **keys):
    settings = DataSettings(root=str(root), **keys)
    return audit(list_pairs(settings), settings)


def write(root, name, image, mask=None):
    save(root / f"images/{name}.png", image)
    save(root / f"masks/{name}.png", np.zeros(image.shape[:2], bool) if mask is None else mask)


def share_found(images, places, change):
    sources = {place: images[place] for place in places}
    return found_copies([signature(image) for image in images], sources, change) / len(sources)


@pytest.mark.parametrize("change", CHANGES)
def test_cropped_and_turned_copies_are_found(change):
    images = [Image.fromarray(lesion(seed)[0]) for seed in range(30)]
    assert share_found(images, range(20), change) >= 0.9


@pytest.mark.parametrize("change", CHANGES[:2])
def test_copies_are_found_among_chest_scans(real_data, change):
    images = [Image.open(path).copy() for path in sorted(real_data.glob("covid-ct/*/images/*"))]
    assert share_found(images, range(48), change) >= 0.9


@pytest.mark.full
def test_hippocampus_slices_are_copies_only_of_their_own(real_data):
    first = itertools.islice(hippocampus_slices(real_data / "Hippocampus"), 1200)
    volumes, slices = zip(*first, strict=True)
    signatures = [signature(image) for image in slices]
    copies = duplicates.matches(signatures, signatures, duplicates.COPY)
    assert all(volumes[one] == volumes[other] for one, other in copies)
    near = duplicates.matches(signatures, signatures, duplicates.threshold_for(len(slices)))
    assert max(map(len, duplicates.components(len(slices), list(near)))) < len(slices) / 20
    for change in CHANGES[:2]:
        assert share_found(slices, range(7, 1200, 12), change) >= 0.9


def test_blank_slices_and_rims_join_nothing(tmp_path):
    rows, columns = np.mgrid[:96, :96]
    for seed in range(12):
        image, mask = (part[:96, :96] for part in lesion(seed))
        disc = np.hypot(rows - 48, columns - 48) < 20
        write(tmp_path, f"p{seed}_whole", image, mask)
        write(tmp_path, f"p{seed}_blank", 0 * image)
        write(tmp_path, f"p{seed}_glass", np.uint8(240) * (columns < 40))
        write(tmp_path, f"p{seed}_disc", image * disc[..., None])
        for width in (11, 14, 30):
            write(tmp_path, f"p{seed}_rim{width}", image * (columns < width)[..., None])
    for use_groups in (True, False):
        for names in audited(tmp_path, use_groups=use_groups).copies:
            assert len({name.split("_")[0] for name in names}) == 1, names


def test_a_blank_slice_is_not_one_that_a_run_has_seen(tmp_path):
    square = np.pad(np.ones((20, 20), bool), 20)
    for seed in range(6):
        write(tmp_path / "own", seed, *lesion(seed))
    for root in (tmp_path / "own", tmp_path / "other"):
        write(root, "blank", np.zeros((60, 60), np.uint8))
        write(root, "square", square * np.uint8(200), square)
    own = load(tmp_path / "own", test_share=0)
    other = load_labelled(DataSettings(root=str(tmp_path / "other")), own.classes)
    assert seen_before(other, own.signatures("train") | own.signatures("validation")) == ["square"]


def test_only_true_copies_join_groups(tmp_path):
    for seed in range(8):
        write(tmp_path, f"p{seed}_a", *(part[:96, :96] for part in lesion(seed)))
        write(tmp_path, f"p{seed}_b", *lesion(20 + seed))
    write(tmp_path, "p1_copy", lesion(0)[0][3:96, 5:96])
    grain = np.random.default_rng(0).normal(0, 22, (96, 96, 1))
    write(tmp_path, "p3_alike", (lesion(2)[0][:96, :96] + grain).clip(0, 255).astype(np.uint8))
    assert audited(tmp_path).copies == [["p0_a", "p1_copy"]]
    assert audited(tmp_path, use_groups=False).copies == [["p0_a", "p1_copy"], ["p2_a", "p3_alike"]]


def test_sparse_images_are_compared_in_place():
    def cells(seed):
        spots = np.random.default_rng(seed).random((32, 32)) < 0.02
        return Image.fromarray(spots * np.uint8(200)).resize((256, 256), Image.Resampling.NEAREST)

    images = [*map(cells, range(10)), cells(0).transpose(Image.Transpose.ROTATE_90)]
    signatures = [signature(image) for image in images]
    assert list(duplicates.matches(signatures, signatures, 0.3)) == [(0, 10)]
