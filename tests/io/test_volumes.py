"""Reading a volume, and writing on its grid."""

import gzip
import shutil
import tracemalloc

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation

from hst_jax.data.masks import read_mask
from hst_jax.errors import UserError
from hst_jax.io.images import read_spacing
from hst_jax.io.scans import read_scan, scan_from_array
from hst_jax.io.volumes.files import open_volume, volume_file
from tests.data.builders import write_dicom
from tests.io.volumes import (
    AFFINE,
    SHAPE,
    SPACING,
    volume,
    write_nifti,
    write_rtstruct,
    write_series,
)

VALUES, LABELS = volume(3)


def written(voxels, source, folder):
    suffix, content = volume_file(voxels, source)
    (folder / f"out{suffix}").write_bytes(content)
    return folder / f"out{suffix}"


def reordered(array, affine, order, flips):
    """The same voxels at the same places, stored in another order."""
    stored, affine = array.T, affine.copy()
    for axis in np.flatnonzero(flips):
        stored = np.flip(stored, axis)
        affine[:, 3] += affine[:, axis] * (stored.shape[axis] - 1)
        affine[:, axis] *= -1
    return stored.transpose(order).T, affine[:, [*order, 3]]


@given(st.permutations(range(3)), st.tuples(*[st.booleans()] * 3), st.floats(-25, 25))
def test_any_stored_order_reads_alike_and_is_written_back(tmp_path_factory, order, flips, degrees):
    folder, turn = tmp_path_factory.mktemp("order"), np.eye(4)
    turn[:3, :3] = Rotation.from_rotvec([degrees, degrees / 2, 0], degrees=True).as_matrix()
    stored, affine = reordered(VALUES, turn @ AFFINE, order, flips)
    path = write_nifti(folder / "a.nii.gz", stored, affine)
    scan = read_scan(path)
    assert_array_equal(scan.values[..., 0], VALUES, strict=True)
    assert scan.spacing == pytest.approx(SPACING, rel=1e-5)
    plain = write_nifti(folder / "b.nii", LABELS, turn @ AFFINE)
    assert not open_volume(plain).grid.misfit(open_volume(path).grid)
    out = nibabel.load(written(LABELS, path, folder))
    assert_array_equal(out.dataobj, reordered(LABELS, AFFINE, order, flips)[0].T)
    assert_array_equal(out.affine, nibabel.load(path).affine)


def test_a_written_nifti_has_its_sources_forms_and_nothing_of_the_patient(tmp_path):
    image = nibabel.Nifti1Image(np.stack([VALUES.T, -VALUES.T], -1), AFFINE)
    image.set_qform(AFFINE + np.eye(4, k=3), 1)
    image.header["descrip"] = image.header["db_name"] = b"Doe^Jane"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Doe^Jane"))
    image.to_filename(tmp_path / "a.nii.gz")
    assert_array_equal(read_scan(tmp_path / "a.nii.gz").values, np.stack([VALUES, -VALUES], -1))
    path = written(LABELS / 2, tmp_path / "a.nii.gz", tmp_path)
    out = nibabel.load(path)
    assert_array_equal(np.asarray(out.dataobj), np.float32(LABELS.T / 2), strict=True)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(getattr(out, form)(True), getattr(image, form)(True))
    assert b"Doe" not in gzip.decompress(path.read_bytes())


def test_slopes_byte_order_and_units(tmp_path):
    header = nibabel.Nifti1Header(endianness=">")
    header.set_xyzt_units("micron")
    for slope, intercept, dtype in ((1, 0, "i2"), (1, -1024, "i2"), (0.5, 3, "f4"), (99, 0, "f4")):
        image = nibabel.Nifti1Image(VALUES.T, AFFINE, header, dtype=np.int16)
        image.header.set_slope_inter(slope, intercept)
        image.to_filename(tmp_path / "a.nii")
        scan = read_scan(tmp_path / "a.nii")
        right = (VALUES * float(slope) + intercept).astype(dtype)
        assert_array_equal(scan.values[..., 0], right, strict=True)
        assert scan.spacing == (0.0025, 0.0008, 0.0006)
    unitless = open_volume(write_nifti(tmp_path / "b.nii", LABELS))
    assert not unitless.grid.misfit(open_volume(tmp_path / "a.nii").grid)


def test_a_2d_nifti_is_one_slice(tmp_path):
    nibabel.Nifti1Image(VALUES[0].T, AFFINE).to_filename(tmp_path / "a.nii")
    assert_array_equal(read_scan(tmp_path / "a.nii").values[..., 0], VALUES[:1])
    out = nibabel.load(written(LABELS[2:3], tmp_path / "a.nii", tmp_path))
    assert_array_equal(out.dataobj, LABELS[2].T)
    assert_allclose(out.affine, AFFINE, rtol=1e-6)


@pytest.mark.parametrize("stored", ["f4", "f8", "i2", "u1"])
def test_float_labels_are_read_even_through_a_slope(tmp_path, stored):
    path = write_nifti(tmp_path / "a.nii", LABELS.astype(float), dtype=np.dtype(stored))
    assert_array_equal(read_mask(path), LABELS, strict=True)


def test_labels_that_are_no_numbers_of_classes_are_refused(tmp_path):
    with pytest.raises(UserError, match="nearest neighbour"):
        read_mask(write_nifti(tmp_path / "a.nii", LABELS * 0.7))
    with pytest.raises(UserError, match="2 channels"):
        read_mask(write_nifti(tmp_path / "b.nii", np.stack([LABELS, LABELS], -1)))


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda affine: affine.round(2) + 1e-3 * np.eye(4, k=1) * [1, 1, 1, 0], ""),
        (lambda affine: affine + 0.3 * np.eye(4, k=3), "origin is 0.3 mm"),
        (lambda affine: affine * [1, 1, 2, 1], "spacing is 0.6x0.8x5 mm, not 0.6x0.8x2.5"),
        (lambda affine: affine + 0.05 * np.eye(4, k=1) * [1, 1, 0, 0], "other directions"),
        (lambda affine: affine[:, [0, 2, 1, 3]], "24x10x20 voxels, not 24x20x10"),
    ],
)
def test_another_grid_is_told_from_rounding(tmp_path, change, told):
    image = open_volume(write_nifti(tmp_path / "a.nii", VALUES))
    mask = open_volume(write_nifti(tmp_path / "b.nii", LABELS, change(AFFINE)))
    misfit = mask.grid.misfit(image.grid)
    assert told in misfit if told else not misfit


def test_damaged_and_oversized_files_are_named(tmp_path):
    for name in ("a.nii", "a.nii.gz"):
        content = write_nifti(tmp_path / name, VALUES).read_bytes()
        for broken in (content[:-20], content[:100], b""):
            (tmp_path / name).write_bytes(broken)
            with pytest.raises(UserError, match=f"{name} cannot be read"):
                read_scan(tmp_path / name)
    header = nibabel.Nifti1Header()
    header.set_data_shape((1024, 1024, 600))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(UserError, match="629 million voxels, and the limit is 600"):
        read_scan(tmp_path / "huge.nii")


def test_a_float_mask_is_read_in_little_more_than_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("hst_jax.io.volumes.volume._CHUNK", 2**16)
    labels = np.kron(LABELS, np.ones((6, 8, 8), np.float32))
    path = write_nifti(tmp_path / "a.nii.gz", labels)
    tracemalloc.start()
    read_mask(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * labels.nbytes


def test_a_series_is_ordered_by_position_and_gets_a_nifti(tmp_path):
    folder = write_series(tmp_path / "a", VALUES, PatientName="Doe^Jane")
    write_rtstruct(folder / "outlines.dcm")
    scan = read_scan(folder)
    assert_array_equal(scan.values[..., 0], VALUES, strict=True)
    assert (scan.spacing, scan.modalities) == (SPACING, ("CT",))
    assert read_scan(folder / "1.2.3.0.dcm").modalities == ("CT",)
    out = nibabel.load(written(LABELS, folder, tmp_path))
    assert_array_equal(out.dataobj, LABELS.T)
    assert_allclose([out.get_qform(), out.get_sform()], [AFFINE] * 2, atol=1e-5)


def test_what_is_no_one_whole_series_is_named(tmp_path):
    gap = write_series(tmp_path / "gap", VALUES, [0, 1, 2, 3, 5, 6, 7])
    twice = write_series(tmp_path / "twice", VALUES)
    shutil.copy(twice / "1.2.3.4.dcm", twice / "copy.dcm")
    two = write_series(write_series(tmp_path / "two", VALUES), VALUES, series="1.2.4")
    scout = write_series(tmp_path / "scout", VALUES)
    write_series(scout, VALUES, [0], ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    write_rtstruct(tmp_path / "drawn/a.dcm")
    for folder, told in (
        (gap, "gap .* 5 mm apart, and most are 2.5"),
        (twice, "copy.dcm lie at the same place"),
        (two, "2 DICOM series"),
        (scout, "localiser"),
        (tmp_path / "drawn", "RTSTRUCT"),
    ):
        with pytest.raises(UserError, match=told):
            read_scan(folder)


def test_multi_frame_dicom_is_placed_and_rescaled_frame_by_frame(tmp_path):
    def item(**attributes):
        dataset = pydicom.Dataset()
        dataset.update(attributes)
        return [dataset]

    frames = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, -2.5 * index]),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=index),
        )[0]
        for index in range(len(VALUES))
    ]
    shared = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=item(PixelSpacing=[0.8, 0.6]),
    )
    groups = {"PerFrameFunctionalGroupsSequence": frames, "SharedFunctionalGroupsSequence": shared}
    scan = read_scan(write_dicom(tmp_path / "a.dcm", VALUES, **groups))
    assert_array_equal(scan.values[::-1, ..., 0], VALUES + np.arange(10)[:, None, None])
    assert scan.spacing == SPACING
    cine = read_scan(write_dicom(tmp_path / "b.dcm", VALUES))
    assert_array_equal(cine.values[..., 0], VALUES)
    assert cine.spacing is None


def test_the_real_series_reads_as_its_nifti_twin_in_any_file_order(real_data, tmp_path):
    root = real_data / "exports/ct-series"
    for number, path in enumerate(sorted((root / "dicom").glob("*/*.dcm"))):
        shutil.copy(path, tmp_path / f"IM{number * 37 % 61}")
    series, twin = read_scan(tmp_path), read_scan(root / "nifti/image/phantom.nii.gz")
    assert_array_equal(series.values, twin.values)
    assert series.spacing == twin.spacing == (3, 0.977, 0.977)
    truth = nibabel.load(root / "nifti/mask/mask.nii.gz")
    out = nibabel.load(written(read_mask(truth.get_filename()), tmp_path, tmp_path))
    assert_array_equal(out.dataobj, truth.dataobj)
    assert_allclose(out.affine, truth.affine, atol=1e-4)


def test_tiff_stacks(tmp_path):
    pages = [Image.fromarray(plane) for plane in LABELS]
    pages[0].save(tmp_path / "pillow.tif", save_all=True, append_images=pages[1:])
    for plane in LABELS:
        tifffile.imwrite(tmp_path / "appended.tif", plane, append=True)
    tifffile.imwrite(tmp_path / "unnamed.tif", LABELS, imagej=True, truncate=True)
    for name in ("pillow", "appended", "unnamed"):
        assert_array_equal(read_mask(tmp_path / f"{name}.tif"), LABELS)
        assert read_spacing(tmp_path / f"{name}.tif") is None
    (tmp_path / "cut.tif").write_bytes((tmp_path / "pillow.tif").read_bytes()[:3040])
    with pytest.raises(UserError, match="truncated"):
        read_scan(tmp_path / "cut.tif")

    both = np.stack([VALUES, -VALUES], 1)
    scale = {"axes": "ZCYX", "spacing": 2.5, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", both, imagej=True, resolution=(2, 4), metadata=scale)
    sizes = {"axes": "ZCYX", "PhysicalSizeZ": 2.5, "PhysicalSizeY": 0.25, "PhysicalSizeX": 0.5}
    tifffile.imwrite(tmp_path / "b.ome.tif", both, metadata=sizes)
    for name in ("a.tif", "b.ome.tif"):
        scan = read_scan(tmp_path / name)
        assert_array_equal(scan.values, np.moveaxis(both, 1, -1))
        assert scan.spacing == (0.0025, 0.00025, 0.0005)
    with Image.open(written(LABELS, tmp_path / "a.tif", tmp_path)) as out:
        out.seek(6)
        assert_array_equal(out, LABELS[6])
        assert out.n_frames == 10
    assert read_spacing(tmp_path / "out.tif") == (0.0025, 0.00025, 0.0005)


def test_a_pictures_channels_may_be_samples_pages_or_files(tmp_path):
    planes, right = VALUES[:6], np.moveaxis(VALUES[:6], 0, -1)[None]
    tifffile.imwrite(tmp_path / "a.tif", right[0], photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "b.tif", planes)
    np.save(tmp_path / "c.npy", right[0])
    files = [tmp_path / f"d_{number}.tif" for number in range(6)]
    for path, plane in zip(files, planes, strict=True):
        tifffile.imwrite(path, plane)
    scans = [read_scan(tmp_path / "a.tif"), read_scan(files)]
    scans += [read_scan(tmp_path / name, picture_channels=6) for name in ("b.tif", "c.npy")]
    for scan in (*scans, scan_from_array(right[0], picture_channels=6)):
        assert_array_equal(scan.values, right)
        assert scan.shape == scan.shown().shape[:2] == SHAPE[1:]
    assert read_scan(tmp_path / "b.tif").shape == planes.shape


def test_arrays_give_their_image_or_their_mask(tmp_path):
    np.savez(tmp_path / "a.npz", LABELS, VALUES, spacing=np.ones(3))
    with h5py.File(tmp_path / "a.h5", "w") as store:
        store["volumes/raw"], store["volumes/labels"] = VALUES[None], LABELS
    for name in ("a.npz", "a.h5"):
        assert_array_equal(read_scan(tmp_path / name).values[..., 0], VALUES)
        assert_array_equal(read_mask(tmp_path / name), LABELS)
    assert_array_equal(np.load(written(LABELS, tmp_path / "a.npz", tmp_path))["label"], LABELS)
    with h5py.File(written(LABELS, tmp_path / "a.h5", tmp_path)) as store:
        assert_array_equal(store["label"], LABELS)
    np.savez(tmp_path / "b.npz", t1=VALUES, t2=VALUES)
    with pytest.raises(UserError, match=r"2 arrays that could be the image \(t1, t2\)"):
        read_scan(tmp_path / "b.npz")


def test_an_array_is_a_volume_only_when_that_is_said():
    scan = scan_from_array(VALUES, volume=True, spacing=SPACING)
    assert (scan.shape, scan.spacing) == (SHAPE, SPACING)
    with pytest.raises(UserError, match="slices, height, width"):
        scan_from_array(VALUES[0], volume=True)
    with pytest.raises(UserError, match="3 lengths"):
        scan_from_array(VALUES, volume=True, spacing=(1, 1))


@pytest.mark.full
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["plain", "vector", "slice"])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_formats_agree_with_itk(tmp_path, suffix, form, packed):
    import SimpleITK as itk

    stored = {"plain": VALUES, "vector": np.stack([VALUES, -VALUES], -1), "slice": VALUES[0]}[form]
    image = itk.GetImageFromArray(stored, isVector=form == "vector")
    count = image.GetDimension()
    image.SetSpacing(SPACING[::-1][:count])
    image.SetOrigin((5, -7, 11)[:count])
    angles = (100, 10, -80) if count == 3 else (0, 0, 100)
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    image.SetDirection(turn[:count, :count].ravel())
    itk.WriteImage(image, path := tmp_path / f"a{suffix}", packed)

    right = itk.DICOMOrient(image if count == 3 else itk.JoinSeries([image]), "LPS")
    scan = read_scan(path)
    assert_array_equal(scan.values.squeeze(), itk.GetArrayFromImage(right).squeeze(), strict=True)
    assert scan.spacing == pytest.approx(right.GetSpacing()[::-1], rel=1e-5)
    out = itk.ReadImage(written(scan.values[..., 0] > 0, path, tmp_path))
    first = stored[..., 0] if form == "vector" else stored
    assert_array_equal(itk.GetArrayFromImage(out), np.uint8(first > 0), strict=True)
    for fact in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert_allclose(getattr(out, fact)(), getattr(image, fact)(), atol=1e-5)
    itk.WriteImage(image, tmp_path / "twin.nii")
    assert not open_volume(tmp_path / "twin.nii").grid.misfit(open_volume(path).grid)


@pytest.mark.full
def test_a_sagittal_series_agrees_with_itk(tmp_path):
    import SimpleITK as itk

    for index in range(len(VALUES)):
        place = {"ImagePositionPatient": [2.5 * index, 4, 9]}
        write_series(
            tmp_path, VALUES, [index], ImageOrientationPatient=[0, 1, 0, 0, 0, -1], **place
        )
    image = itk.ReadImage(itk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    scan, right = read_scan(tmp_path), itk.DICOMOrient(image, "LPS")
    assert_array_equal(scan.values[..., 0], itk.GetArrayFromImage(right))
    assert scan.spacing == pytest.approx(right.GetSpacing()[::-1])
    out = itk.ReadImage(written(np.float32(scan.values[..., 0]), tmp_path, tmp_path))
    assert not itk.GetArrayFromImage(out - itk.Cast(image, itk.sitkFloat32)).any()  # on one grid
