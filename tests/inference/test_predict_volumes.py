import dataclasses

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from hst_jax.cli import main
from hst_jax.errors import UserError
from hst_jax.inference import extras
from hst_jax.inference.outputs import predict_files
from hst_jax.inference.segmenter import Segmenter
from hst_jax.io.png_marks import untouched_predictions
from tests.inference.stored import THREE_CLASSES, photograph, random_weights

# The stored axes point to the feet, the patient's right and the back.
AFFINE = np.array([[0, 0.5, 0, 7], [0, 0, -0.8, -3], [-2, 0, 0, 40], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def model():
    stored = random_weights(classes=THREE_CLASSES, intensity=((0, 255),), context=1)
    return Segmenter([dataclasses.replace(stored, volumes=True)])


def scan(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    voxels = np.stack([photograph(seed + n, (20, 26))[..., 0] for n in range(5)]).astype(np.int16)
    nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), path)
    return path


def voxels_of(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_all_outputs_lie_on_the_scans_grid(model, tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "_BYTES_AT_ONCE", 3 * 5 * 20 * 26)  # so two passes
    path, out = scan(tmp_path / "scan.nii.gz"), tmp_path / "out"
    outcome = predict_files(model, path, out, extras=extras.EXTRAS)
    mask, standard = voxels_of(out / "scan.nii.gz"), lambda x: x[::-1, ::-1].swapaxes(1, 2)
    np.testing.assert_allclose(nibabel.load(out / "scan.nii.gz").affine, AFFINE)
    expected = model.inspect(standard(voxels_of(path)))
    np.testing.assert_array_equal(standard(mask), expected.labels)
    np.testing.assert_array_equal(model.predict(path), expected.labels)
    for folder, values in (
        ("probabilities/2", expected.probabilities[2]),
        ("uncertainty", expected.uncertainty),
    ):
        written = standard(voxels_of(out / folder / "scan.nii.gz"))
        np.testing.assert_allclose(written / 255, values, atol=0.002)
    assert Image.open(out / "overlays/scan.png").size == (4 * 20, 2 * 26)

    (row,) = outcome.rows
    assert row["volume_mm3_right"] == pytest.approx(0.8 * np.sum(mask == 2))
    assert row["volume_mm3"] == pytest.approx(0.8 * np.sum(mask > 0))
    numbers, _ = ndimage.label(mask == 1, np.ones((3, 3, 3)))
    largest = np.argwhere(numbers == 1 + np.bincount(numbers.ravel())[1:].argmax())
    first, centre = outcome.lesions[0], largest.mean(0)
    assert (first["class"], first["voxels"]) == ("left", len(largest))
    assert [first[f"{axis}_px"] for axis in "xyz"] == pytest.approx(centre, abs=0.01)
    in_lps = nibabel.affines.apply_affine(AFFINE, centre) * [-1, -1, 1]
    assert [first[f"{axis}_mm"] for axis in "xyz"] == pytest.approx(in_lps, abs=0.01)


def test_users_volumes_are_never_replaced(model, tmp_path):
    path, out = scan(tmp_path / "in/a.nii.gz"), tmp_path / "in/out"
    for _ in range(2):
        assert len(predict_files(model, path.parent, out, extras=["uncertainty"]).rows) == 1
    other = scan(tmp_path / "other/a.nii.gz", seed=9)
    for images, target, message in [
        (path, path.parent, "is an input"),
        (path, other.parent, "not known as hst-jax's"),
        (other, out, "mask of another image"),
    ]:
        with pytest.raises(UserError, match=message):
            predict_files(model, images, target)
    predict_files(model, scan(path, seed=1), out)
    assert not (out / "uncertainty").exists()
    scan(out / "a.nii.gz")
    with pytest.raises(UserError, match="changed since"):
        predict_files(model, path, out)


@pytest.mark.parametrize("names", [["a.nii"], ["p1/ct.nii", "p2/ct.nii"]])
def test_a_predicted_volume_is_no_truth_until_accepted(model, tmp_path, names):
    paths, out = [scan(tmp_path / name) for name in names], tmp_path / "out"
    predict_files(model, paths, out)
    mask = out / names[0]
    assert untouched_predictions([mask])
    assert main(["accept", str(mask)]) == 0
    assert not untouched_predictions([mask])
    with pytest.raises(UserError, match="not known as hst-jax's"):
        predict_files(model, paths, out)


def test_a_given_spacing_must_suit_the_case(model, tmp_path):
    path = scan(tmp_path / "a.nii")
    (row,) = predict_files(model, path, tmp_path / "out", spacing=(2,)).rows
    assert row["volume_mm3"] == 8 * row["voxels"]
    with pytest.raises(UserError, match="--spacing=SLICES,ROWS,COLUMNS"):
        predict_files(model, path, tmp_path / "out", spacing=(1, 1))


@pytest.mark.full
def test_a_dicom_series_gets_the_mask_of_its_nifti_twin(model, real_data, tmp_path):
    folder = real_data / "exports/ct-series"
    rows = predict_files(model, folder, tmp_path).rows
    series = next(row for row in rows if (real_data / "exports" / row["file"]).is_dir())
    twin = next(row for row in rows if "image" in row["file"] and ".nii" in row["file"])
    ours, theirs = (
        nibabel.as_closest_canonical(nibabel.load(next(tmp_path.glob(f"{row['id']}.nii*"))))
        for row in (series, twin)
    )
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=0.01)
    np.testing.assert_array_equal(ours.dataobj, theirs.dataobj)
    assert series["volume_mm3"] == pytest.approx(twin["volume_mm3"], rel=1e-3)
