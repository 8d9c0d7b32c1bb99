import bisect
import shutil

import numpy as np
import pooch
import pydicom
import pydicom.pixels
import pytest
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.audit.checks import audit
from hst_jax.data.masks import read_mask
from hst_jax.data.sources.downloads import LIST_HASHES
from hst_jax.data.sources.known import CLINICDB_TEST_FRAMES, CLINICDB_VIDEO_STARTS
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.data.store import digest_of
from hst_jax.errors import UserError
from hst_jax.io.images import read_image
from tests.data.builders import groups_are_apart, ids, load, samples


@pytest.mark.parametrize("frame", [1, 2, 26, 51])
def test_clinicdb_tiffs_equal_their_png_twins(real_data, frame):
    for folder, read in (("Original", read_image), ("Ground Truth", read_mask)):
        np.testing.assert_array_equal(
            read(real_data / f"CVC-ClinicDB-tif/{folder}/{frame}.tif"),
            read(real_data / f"CVC-ClinicDB/{folder}/{frame}.png"),
        )


def test_public_format_samples(real_data):
    volumes = {"mri.tif", "examples_ybr_color.dcm"}
    for path in (real_data / "formats").glob("*/*"):
        if path.name in volumes:
            with pytest.raises(UserError, match="only 2D"):
                read_image(path)
        else:
            image = read_image(path)
            assert 0 <= image.min() < 0.3 < 0.7 < image.max() <= 1, path


def test_dicom_samples_agree_with_pydicom(real_data):
    folder = real_data / "formats/dicom"
    file = pydicom.dcmread(folder / "MR_small.dcm")
    expected = (pydicom.pixels.apply_voi_lut(file.pixel_array, file) + 2**15) / (2**16 - 1)
    for path in folder.glob("MR_small*"):
        np.testing.assert_allclose(read_image(path)[..., 0], expected, atol=1e-5)
    file = pydicom.dcmread(folder / "examples_palette.dcm")
    expected = pydicom.pixels.apply_color_lut(file.pixel_array, file) / 65535
    np.testing.assert_allclose(read_image(folder / "examples_palette.dcm"), expected, atol=0.005)


@pytest.mark.parametrize(
    ("folder", "pairs", "classes"),
    [
        pytest.param("Kvasir-SEG", 1000, 2, marks=pytest.mark.full),
        ("CVC-ClinicDB", 151, 2),
        ("covid-ct", 98, 2),
        ("covid-ct-classes", 98, 3),
        ("isic-sample", 10, 2),
    ],
)
def test_real_masks_are_read_right(real_data, folder, pairs, classes):
    dataset = load(real_data / folder)
    assert (len(samples(dataset)), dataset.classes.count) == (pairs, classes)
    for sample in samples(dataset):
        with Image.open(sample.mask_path) as file:
            expected = np.asarray(file) if classes > 2 else np.asarray(file.convert("L")) > 127
        np.testing.assert_array_equal(sample.mask(), expected)
        np.testing.assert_array_equal(read_mask(sample.mask_path), expected)


@pytest.mark.full
def test_kvasirs_split(real_data):
    root = real_data / "Kvasir-SEG"
    assert {name: pooch.file_hash(root / name) for name in LIST_HASHES} == LIST_HASHES
    dataset = load(root, source="kvasir")
    assert [len(names) for names in ids(dataset).values()] == [792, 88, 120]
    assert ids(dataset)["test"] == sorted((root / "val.txt").read_text().split())
    assert digest_of(ids(dataset)["validation"]) == "6252ed6be868671c0840c577"  # the docs' figures
    assert any("Leak: 13 of 120 test" in note for note in dataset.notes)


def test_ct_slices_of_different_patients_are_not_merged(real_data):
    settings = DataSettings(root=str(real_data / "covid-ct"))
    found = audit(list_pairs(settings), settings)
    assert ["10", "43"] in found.near_duplicates  # one slice, saved twice
    assert {"11", "47", "52", "55", "86"}.isdisjoint(set().union(*found.near_duplicates))


def test_clinicdb_splits(real_data):
    listed = (real_data / "pranet-splits/clinicdb_test.txt").read_text().split()
    assert sorted(int(name.split(".")[0]) for name in listed) == list(CLINICDB_TEST_FRAMES)
    assert groups_are_apart(load(real_data / "CVC-ClinicDB", source="clinicdb"))
    published = load(real_data / "CVC-ClinicDB", source="clinicdb", paper_split=True)
    assert any("Leak: 14 of 62 test images share a group" in note for note in published.notes)


def test_clinicdbs_neighbouring_frames_are_found_from_pixels_alone(real_data, tmp_path):
    for theirs, ours in (("Original", "images"), ("Ground Truth", "masks")):
        (tmp_path / ours).mkdir()
        for path in (real_data / "CVC-ClinicDB" / theirs).iterdir():
            shutil.copyfile(path, tmp_path / ours / f"f{path.name}")
    settings = DataSettings(root=str(tmp_path))
    found = audit(list_pairs(settings), settings)
    assert not found.listing.problems
    chains = [[int(name[1:]) for name in names] for names in found.near_duplicates]
    for frames in chains:
        assert len({bisect.bisect_right(CLINICDB_VIDEO_STARTS, frame) for frame in frames}) == 1
    assert sum(frame <= 103 for frames in chains for frame in frames) >= 50
