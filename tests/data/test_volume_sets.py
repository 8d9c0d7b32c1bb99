"""Data sets of volumes, and of cases with several channels."""

import json
import re
import shlex

import h5py
import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from hst_jax.cli import main
from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import load_stored
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.errors import UserError
from hst_jax.io.scans import read_scan
from tests.data.builders import ids, load, samples, save, write_pairs
from tests.io.volumes import (
    AFFINE,
    SHAPE,
    SPACING,
    volume,
    write_nifti,
    write_rtstruct,
    write_series,
)

COUNT = 6


def write(path, values):
    """A path without a suffix is a DICOM series."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writers = {"": write_series, ".tif": tifffile.imwrite, ".npy": np.save}
    writers.get(path.suffix, write_nifti)(path, values)


def write_set(root, images="images/c{}.nii.gz", mask="labels/c{}.nii.gz"):
    """Channel `n` is the first plus `n`."""
    for seed in range(COUNT):
        values, labels = volume(seed)
        for number, image in enumerate(images.split("|") if images else ()):
            write(root / image.replace("{}", str(seed)), values + number)
        if mask:
            write(root / mask.replace("{}", str(seed)), labels)
    return root


def assert_whole(dataset, channels=1):
    assert len(samples(dataset)) == COUNT
    for sample in samples(dataset):
        values, labels = volume(sample.class_pixels[2] // 6 - 2)
        assert_array_equal(sample.mask(), labels)
        assert_array_equal(sample.scan().values, values[..., None] + np.arange(channels))
        assert (sample.shape, sample.channels) == (SHAPE, channels)


@pytest.mark.parametrize(
    ("images", "mask", "first_id"),
    [
        ("images/c{}.nii.gz", "labels/c{}.nii", "c0"),
        ("volume-{}.nii", "segmentation-{}.nii", "volume-0"),
        ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz", "case_0/imaging"),
        ("p{}/p{}_ct.nii", "p{}/label.nii", "p0_ct"),
        ("imagesTr/case_000{}.nii", "labelsTr/case_000{}.nii", "case_0000"),
        ("imagesTr/case_000{}_0000.nii", "labelsTr/case_000{}.nii", "case_0000"),
        ("imagesTr/c{}_0000.nii|imagesTr/c{}_0001.nii", "labelsTr/c{}.nii", "c0"),
        ("imagesTr/c{}_0000.nii|imagesTr/c{}_0001.nii", "labelsTr/c{}_0000.nii", "c0"),
        ("images/c{}.tif", "masks/c{}.tif", "c0"),
        ("x/c{}.npy", "y/c{}.npy", "c0"),
        ("dicom/c{}", "masks/c{}.nii.gz", "c0"),
        ("scans/c{}/study/series 3", "masks/c{}.nii.gz", "c0"),
        ("c{}/image", "c{}/mask/mask.nii.gz", "c0/image"),
        ("c{}/3-CT 2mm", "c{}/liver.nii.gz", "c0/3-CT 2mm"),
        ("c{}", "c{}/mask.nii.gz", "c0"),
    ],
)
def test_layouts(tmp_path, images, mask, first_id):
    dataset = load(write_set(tmp_path, images, mask))
    assert_whole(dataset, len(images.split("|")))
    assert min(sample.id for sample in samples(dataset)) == first_id


def test_a_file_for_each_sequence_is_asked_about(tmp_path):
    write_set(tmp_path, "B_{}/B_{}_flair.nii|B_{}/B_{}_t1.nii", "B_{}/B_{}_seg.nii")
    (tmp_path / "test.txt").write_text("B_2\n")
    with pytest.raises(UserError, match="Say which are the images") as asked:
        load(tmp_path)
    first, *_, both = map(shlex.split, re.findall(r"images=(\S+)", str(asked.value)))
    assert_whole(load(tmp_path, images=first[0]))
    dataset = load(tmp_path, images=both[0])
    assert_whole(dataset, 2)
    assert ids(dataset)["test"] == ["B_2"]
    (tmp_path / "B_3/B_3_t1.nii").unlink()
    with pytest.raises(UserError, match="B_3 has only flair"):
        load(tmp_path, images=both[0])


def test_the_decathlons_4d_files_and_names(tmp_path):
    for seed in range(COUNT):
        values, labels = volume(seed)
        write_nifti(tmp_path / f"imagesTr/c{seed}.nii.gz", np.stack([values, values + 1], -1))
        write_nifti(tmp_path / f"labelsTr/c{seed}.nii.gz", np.float32(labels))
    names = {"labels": {"0": "background", "1": "liver", "2": "cancer"}}
    (tmp_path / "dataset.json").write_text(json.dumps(names | {"modality": {"1": "T2", "0": "ct"}}))
    dataset = load(tmp_path)
    assert_whole(dataset, 2)
    assert dataset.classes.names == ("background", "liver", "cancer")
    sample = samples(dataset)[0]
    assert (sample.scan().modalities, sample.spacing()) == (("CT", "T2"), SPACING)


def test_volumes_in_one_hdf5_file_with_their_labels(tmp_path):
    for seed in range(COUNT):
        values, labels = volume(seed)
        with h5py.File(tmp_path / f"c{seed}.h5", "w") as store:
            store["image"], store["label"] = np.stack([values, values + 1]), labels
    assert_whole(load(tmp_path), 2)


def test_a_label_volume_for_each_class(tmp_path):
    write_set(tmp_path, "c{}/ct.nii.gz", "")
    for seed in range(COUNT):
        labels = volume(seed)[1]
        for name, inside in (("liver", labels > 0), ("tumour", labels == 2)):
            write_nifti(tmp_path / f"c{seed}/segmentations/{name}.nii.gz", np.uint8(inside))
    dataset = load(tmp_path, images="{id}/ct.nii.gz", masks="{id}/segmentations/{class}.nii.gz")
    assert_whole(dataset)
    assert dataset.classes.names == ("background", "liver", "tumour")


@pytest.mark.parametrize("form", ["files", "pages", "array"])
def test_pictures_of_many_channels(tmp_path, form):
    for seed in range(COUNT):
        values, labels = volume(seed)
        planes = np.uint8(values[:5])
        if form == "array":
            np.savez(tmp_path / f"c{seed}.npz", image=planes.transpose(1, 2, 0), label=labels[6])
            continue
        save(tmp_path / f"labelsTr/c{seed}.png", labels[6])
        if form == "pages":
            write(tmp_path / f"imagesTr/c{seed}.tif", planes)
        for number, plane in enumerate(planes if form == "files" else ()):
            save(tmp_path / f"imagesTr/c{seed}_000{number}.png", plane)
    for sample in samples(load(tmp_path)):
        planes = np.uint8(volume(int(sample.id[1:]))[0][:5])
        assert_array_equal(sample.scan().values, planes.transpose(1, 2, 0)[None])
        assert (sample.shape, sample.channels) == (SHAPE[1:], 5)


def test_a_manifest_lists_series_and_their_patients_stay_together(tmp_path):
    write_set(tmp_path, "", "drawn/{}.nii")
    for seed in range(COUNT):
        write_series(tmp_path / f"s{9 - seed}", volume(seed)[0], PatientID=f"p{seed // 2}")
    rows = [f"s{9 - seed},drawn/{seed}.nii" for seed in range(COUNT)]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,mask", *rows]))
    dataset = load(tmp_path)
    assert_whole(dataset)
    assert sorted(ids(dataset).values()) == [["s4", "s5"], ["s6", "s7"], ["s8", "s9"]]


def test_a_pattern_may_name_a_series_by_its_slices(tmp_path):
    assert_whole(load(write_set(tmp_path, "ct/c{}"), images="ct/{id}/*.dcm"))


def test_a_lone_scan_pairs_with_a_lone_mask(tmp_path):
    write_nifti(tmp_path / "image/phantom.nii", volume(0)[0])
    write_nifti(tmp_path / "mask/drawn.nii", volume(0)[1])
    assert [entry.id for entry in list_pairs(DataSettings(root=tmp_path)).entries] == ["phantom"]


def test_lists_name_case_folders(tmp_path):
    write_set(tmp_path, "case_{}/imaging.nii", "case_{}/segmentation.nii")
    (tmp_path / "test.txt").write_text("case_4\n")
    assert ids(load(tmp_path))["test"] == ["case_4/imaging"]


def test_slices_with_masks_of_their_own_stay_pictures_beside_a_volume(tmp_path):
    values, labels = volume(0)
    for path in write_series(tmp_path / "images", values).iterdir():
        save(tmp_path / f"masks/{path.stem}.png", labels[3])
    before = load(tmp_path)
    write_nifti(tmp_path / "whole.nii.gz", values)
    assert {sample.shape for sample in samples(before)} == {SHAPE[1:]}
    assert load(tmp_path).fingerprint == before.fingerprint


def test_the_fingerprint_follows_the_voxels_and_not_their_format(tmp_path):
    first = load(write_set(tmp_path / "a")).fingerprint
    root = write_set(tmp_path / "b", "images/c{}")
    assert load(root).fingerprint == first
    write_series(root / "images/c1", volume(1)[0] + 1, [0])
    assert load(root).fingerprint != first


def test_what_cannot_be_trained_on_is_named(tmp_path):
    write_set(root := tmp_path / "grid")
    write_nifti(root / "labels/c1.nii.gz", volume(1)[1], AFFINE * [1, 1, 2, 1])
    write_pairs(write_set(tmp_path / "mixed"), mask="labels/{}.png", names="ab")
    write_set(root := tmp_path / "channels")
    write_nifti(root / "images/c1.nii.gz", np.stack([volume(1)[0]] * 3, -1))
    write_set(tmp_path / "bare", mask="labels/c{}.tif")
    write_series(tmp_path / "drawn/p1/ct", volume(0)[0])
    write_rtstruct(tmp_path / "drawn/p1/outlines.dcm")
    for name, told in {
        "grid": r"labels/c1.nii.gz is not on the grid of .*images/c1.nii.gz: its spacing",
        "mixed": r"2 picture\(s\) .* 6 volume\(s\)",
        "channels": r"1 volume\(s\) of 3 channel\(s\) \(c1\)",
        "bare": "does not say where its voxels lie",
        "drawn": "outlines.dcm is a DICOM RTSTRUCT",
    }.items():
        with pytest.raises(UserError, match=told):
            load(tmp_path / name)


def test_check_counts_volumes_finds_copies_and_shows_a_labelled_slice(tmp_path, capsys):
    root, (values, labels) = write_set(tmp_path / "data"), volume(0)
    noise = np.random.default_rng(9).normal(0, 20, SHAPE)
    for name, copy in (("exact", np.float32(values)), ("near", 2 * (values + noise))):
        write_nifti(root / f"images/{name}.nii", copy)
        write_nifti(root / f"labels/{name}.nii", labels)
    main(["check", f"--data={root}", f"--out={tmp_path / 'out'}"])
    report = json.loads((tmp_path / "out/check.json").read_text())
    assert (report["pairs"], report["channels"], report["sizes"]) == (8, 1, {"24x20x10": 8})
    assert report["duplicates"] == [["c0", "exact"]]
    assert report["near_duplicates"] == [["c0", "exact", "near"]]
    assert "Data: 8 volumes" in capsys.readouterr().out
    first = np.asarray(Image.open(tmp_path / "out/contact_sheet.png"))[16:200, :190]
    assert np.ptp(first, axis=2).any()  # An overlay is the only colour.


@pytest.mark.full
def test_hippocampus_has_no_copies(real_data):
    dataset = load(real_data / "Hippocampus")
    assert [len(split) for split in dataset.splits.values()] == [187, 21, 52]
    assert dataset.classes.count == 3
    assert "No duplicate or near duplicate was found to cross the split." in dataset.notes


def test_sequences_without_their_cases_name_are_asked_about(tmp_path):
    write_set(tmp_path, "c{}/flair.nii|c{}/t1.nii", "c{}/seg.nii")
    with pytest.raises(UserError, match="t1"):
        load(tmp_path)


def test_a_screenshot_in_a_cases_folder_is_no_scan(tmp_path):
    write_set(tmp_path, "c{}/t1.nii", "c{}/seg.nii")
    for seed in range(COUNT):
        save(tmp_path / f"c{seed}/2020-Scene.png", np.zeros((9, 9, 3), np.uint8))
    assert_whole(load(tmp_path))


def test_a_patients_scans_in_folders_of_their_own_are_one_group(tmp_path):
    for phase in ("ED", "ES"):
        write_set(tmp_path, f"patient{{}}_{phase}/image.nii", f"patient{{}}_{phase}/label.nii")
    assert len({entry.group for entry in list_pairs(DataSettings(str(tmp_path))).entries}) == COUNT


def test_series_that_share_an_anonymous_id_are_split(tmp_path):
    write_set(tmp_path, "", "masks/c{}.nii.gz")
    for seed in range(COUNT):
        write_series(tmp_path / f"dicom/c{seed}", volume(seed)[0], PatientID="Anonymous")
    assert all(load(tmp_path).splits.values())


def test_a_spacing_that_only_pixdim_holds_is_read(tmp_path):
    image = nibabel.Nifti1Image(volume(0)[0].T, np.diag([-1.0, -1, 1, 1]))
    image.header.set_zooms(SPACING[::-1])
    image.to_filename(tmp_path / "a.nii")
    assert read_scan(tmp_path / "a.nii").spacing == pytest.approx(SPACING)


def test_slicer_segments_with_differing_labels_are_refused(tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / kind).mkdir()
    for seed in range(COUNT):
        values, labels = volume(seed)
        header = {}
        for number, name in enumerate(["liver", "tumour"][:: 1 if seed else -1]):
            header |= {f"Segment{number}_Name": name, f"Segment{number}_LabelValue": number + 1}
        nrrd.write(str(tmp_path / f"images/c{seed}.nrrd"), values)
        nrrd.write(str(tmp_path / f"masks/c{seed}.nrrd"), labels, header)
    with pytest.raises(UserError, match="The segment liver is 2 in"):
        load(tmp_path)


def test_stored_slices_are_found_again_beside_their_source_volumes(tmp_path):
    before = load(write_pairs(tmp_path))
    write_set(tmp_path, "source/volume-{}.nii", "source/segmentation-{}.nii")
    settings = DataSettings(root=str(tmp_path))
    assert ids(load_stored(settings, before.classes, ids(before), before.fingerprint)) == ids(
        before
    )


def test_numbered_pictures_in_nnunets_folders_are_cases(tmp_path):
    write_pairs(tmp_path, "imagesTr/img_{:04}.png", "labelsTr/mask_{:04}.png")
    assert len(samples(load(tmp_path))) == 12
