import json
import shutil

import numpy as np
import pytest
from PIL import Image

from hst_jax.config.data import DataSettings
from hst_jax.data.class_map import ClassMap
from hst_jax.data.dataset import load_labelled
from hst_jax.data.sources.known import CLINICDB_TEST_FRAMES, POLYP_TEST_SETS
from hst_jax.errors import UserError
from tests.data.builders import (
    groups_are_apart,
    ids,
    load,
    pair,
    samples,
    save,
    seed_of,
    write_dicom,
    write_pairs,
)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Top folder/IMAGES/{}.PNG", "Top folder/Masks/{}.png"),
        ("img/{}.bmp", "GT/{}_gt.tif"),
        ("Original/{}.tif", "Ground Truth/{}.tif"),
        ("frames/c{}.png", "ground_truth/C{}_Mask.png"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("images_512/img_{}.png", "lung_masks/mask_{}.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("images/{}_seg.png", "annotations/{}_seg.png"),
        ("images/caf\u00e9 {}.png", "labels/cafe\u0301 {}.png"),
        ("{}.png", "{}_mask.png"),
        ("raw/{}.png", "raw/{}_segmentation.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("images/p{0}/{0}.png", "masks/{}.png"),
        ("p{}_images/a.png", "p{}_masks/a.png"),
        ("imagesTr/c{}_0000.png", "labelsTr/c{}.png"),
        (
            "ISIC2018_Task1-2_Training_Input/ISIC_{}.png",
            "ISIC2018_Task1_Training_GroundTruth/ISIC_{}_segmentation.png",
        ),
    ],
)
def test_usual_layouts_pair_by_name(tmp_path, image, mask):
    write_pairs(tmp_path, image, mask)
    for stray in ("LICENSE.txt", "._0.png", ".DS_Store"):
        (next(tmp_path.rglob("*.*")).parent / stray).write_text("stray")
    dataset = load(tmp_path)
    assert sorted(map(seed_of, samples(dataset))) == list(range(12))
    assert all(dataset.splits.values())


def test_unusual_folders_are_named_by_keys(tmp_path):
    write_pairs(tmp_path, "bilder/{}.png", "lung_masks/{}.png")
    write_pairs(tmp_path, "", "lesion_masks/{}.png", first_seed=50)
    with pytest.raises(UserError, match=r"lesion_masks/\{id\}"):
        load(tmp_path)
    dataset = load(tmp_path, image_folder="bilder", mask_folder="lung_masks")
    assert sorted(map(seed_of, samples(dataset))) == list(range(12))


def test_names_that_differ_are_never_paired_by_order(tmp_path):
    with pytest.raises(UserError, match="shares its name"):
        load(write_pairs(tmp_path, "images/a{}.png", "masks/b1{}.png"))


def test_split_folders_are_kept(tmp_path):
    for seed, folder in enumerate(("Train", "valid", "test")):
        write_pairs(tmp_path / folder, names="ab", first_seed=10 * seed)
    dataset = load(tmp_path)
    assert [[seed_of(s) for s in split] for split in dataset.splits.values()] == [
        [0, 1],
        [10, 11],
        [20, 21],
    ]
    assert ids(dataset)["test"] == ["test/images/a", "test/images/b"]
    labelled = load_labelled(DataSettings(root=str(tmp_path)), ClassMap.binary())
    assert [seed_of(sample) for sample in samples(labelled)] == [20, 21]
    assert "Only the 2 of 6" in labelled.notes[0]


def test_a_test_folder_without_masks_is_no_split(tmp_path, capsys):
    write_pairs(tmp_path / "train")
    write_pairs(tmp_path / "test", mask="", names=["0", "lone"], first_seed=50)
    dataset = load(tmp_path)
    assert sorted(map(seed_of, samples(dataset))) == list(range(12))
    assert dataset.splits["test"]
    assert "2 images without masks: 0, lone" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/{}/{}.png", "masks/{}/{}.png"), ("set/{}/images/{}.png", "set/{}/masks/{}.png")],
)
def test_subfolders_are_patients(tmp_path, image, mask):
    names = [(f"scan_{patient}", frame) for patient in range(5) for frame in range(3)]
    dataset = load(write_pairs(tmp_path, image, mask, names))
    assert groups_are_apart(dataset)
    assert all(sample.group == names[seed_of(sample)][0] for sample in samples(dataset))


def test_nnunet_names_its_classes(tmp_path):
    for seed in range(8):
        image, mask = pair(seed)
        mask = mask // 255
        mask[20:25], mask[30:35] = 2, 3
        save(tmp_path / f"imagesTr/c{seed}_0000.png", image)
        save(tmp_path / f"labelsTr/c{seed}.png", mask)
    labels = {"background": 0, "liver": 1, "tumour": 2, "ignore": 3}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    dataset = load(tmp_path)
    assert dataset.classes.names == ("background", "liver", "tumour")
    assert set(samples(dataset)[0].mask().ravel()) == {0, 1, 2, 255}
    save(tmp_path / "imagesTr/c0_0001.png", pair(9)[0])
    with pytest.raises(UserError, match=r"1 picture\(s\) of 6 channel\(s\) \(c0\)"):
        load(tmp_path)


def test_all_problems_come_in_one_message(tmp_path):
    write_pairs(tmp_path)
    (tmp_path / "images/1.png").write_bytes(b"")
    (tmp_path / "masks/1.png").write_bytes((tmp_path / "masks/2.png").read_bytes()[:50])
    save(tmp_path / "masks/3.png", pair(3)[1][:20])
    save(tmp_path / "images/5.bmp", pair(5)[0])
    with pytest.raises(UserError) as error:
        load(tmp_path)
    for name in ("images/1.png", "masks/1.png", "3.png is 48x20", "5.bmp"):
        assert name in str(error.value)


@pytest.mark.parametrize("drawn", ["upright", "on stored pixels", "with its own tag"])
def test_masks_stay_aligned_with_rotated_images(tmp_path, drawn):
    for seed in range(8):
        image, mask = pair(seed)
        image[..., 0] = mask
        exif = Image.Exif()
        exif[0x0112], turns = [(6, -1), (3, 2), (8, 1)][seed % 3]
        save(tmp_path / f"images/{seed}.png", image, exif=exif)
        options = {"exif": exif} if drawn == "with its own tag" else {}
        mask = np.rot90(mask, turns) if drawn == "upright" else mask
        save(tmp_path / f"masks/{seed}.png", mask, **options)
    for sample in samples(load(tmp_path)):
        np.testing.assert_array_equal(sample.mask(), sample.image()[..., 0])


@pytest.mark.parametrize("source", ["folder", "clinicdb"])
def test_kaggles_clinicdb_is_read_once_and_split_by_video(tmp_path, source):
    root, frames = tmp_path / "CVC-ClinicDB", [1, 2, 14, 26, 31, 51, 52, 68, 73, 79, 80]
    for kind in ("png", "tif"):
        folder = root / kind.upper()
        write_pairs(folder, f"Original/{{}}.{kind}", f"Ground Truth/{{}}.{kind}", frames)
    (root / "metadata.csv").write_text(
        "frame_id,sequence_id,tif_image_path,tif_mask_path,png_image_path,png_mask_path\n"
        "1,1,TIF/Original/1.tif,TIF/Ground Truth/1.tif,PNG/Original/1.png,PNG/Ground Truth/1.png"
    )
    dataset = load(root, source=source)
    assert len(samples(dataset)) == len(frames)
    assert groups_are_apart(dataset)
    published = load(root, source=source, paper_split=True)
    assert ids(published)["test"] == [str(n) for n in frames if n in CLINICDB_TEST_FRAMES]
    assert any("5 of 5 test images share a group (video)" in note for note in published.notes)


@pytest.mark.parametrize("source", ["folder", "polyp_cross"])
def test_the_cross_study_has_five_test_sets(tmp_path, source):
    write_pairs(tmp_path / "TrainDataset", "image/{}.png", names=["cja", "cjb", "cjc", 1, 2, 30])
    for place, name in enumerate(POLYP_TEST_SETS, 1):
        write_pairs(tmp_path / "TestDataset" / name, names=[14, 100], first_seed=10 * place)
    dataset = load(tmp_path, source=source)
    assert len(dataset.splits["test"]) == 10
    for sample in dataset.splits["test"]:
        assert sample.subset == POLYP_TEST_SETS[seed_of(sample) // 10 - 1]
    assert [note[:36] for note in dataset.notes if "Leak" in note] == [
        "Leak: 1 of 2 CVC-ClinicDB test image"
    ]


@pytest.mark.parametrize("source", ["folder", "covid_ct"])
def test_covid_slices_are_split_by_scan(tmp_path, source):
    scans = ["Jun_coronacases_case1", "Jun_coronacases_case10", "Morozov_study_0255", "bjorke"]
    names = [f"{scan}_{number}" for scan in scans for number in range(12)]
    write_pairs(tmp_path, "frames/{}.png", names=names)
    dataset = load(tmp_path, source=source)
    assert {sample.group for sample in samples(dataset)} == {*scans[:3], None}
    assert groups_are_apart(dataset)
    published = load(tmp_path, source=source, paper_split=True)
    assert not groups_are_apart(published)
    assert any("share a group (scan)" in note for note in published.notes)


@pytest.mark.parametrize("top", ["", "Lung Segmentation"])
def test_chest_xrays_pair_with_and_without_a_suffix(tmp_path, top, capsys):
    root = tmp_path / "Lung Segmentation"
    write_pairs(root, "CXR_png/CHNCXR_{}_0.png", "masks/CHNCXR_{}_0_mask.png", range(4))
    write_pairs(root, "CXR_png/MCUCXR_{}_0.png", "masks/MCUCXR_{}_0.png", range(4), 4)
    for folder in ("CXR_png", "test"):
        save(root / folder / "CHNCXR_9_0.png", pair(9)[0])
    shutil.copytree(root, tmp_path / "data" / root.name)
    dataset = load(tmp_path / top, source="chest_xray")
    assert sorted(map(seed_of, samples(dataset))) == list(range(8))
    assert "CHNCXR_9_0" in capsys.readouterr().out


def test_a_binary_model_refuses_masks_of_several_classes(tmp_path):
    write_pairs(tmp_path, names=range(2))
    mask = pair(0)[1]
    mask[30:] = 100
    save(tmp_path / "masks/0.png", mask)
    with pytest.raises(UserError, match="one foreground class"):
        load_labelled(DataSettings(root=str(tmp_path)), ClassMap.binary())


@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "data.root is not set"), ({"source": "isic2018"}, "Download"), ({"root": "no"}, "exist")],
)
def test_missing_data_says_what_to_do(keys, message):
    with pytest.raises(UserError, match=message):
        load(**{"root": "", **keys})


@pytest.mark.parametrize("extra", ["test_external", "testA", "test2"])
@pytest.mark.parametrize("others", [("train", "val", "test"), ("train",), ("test",)])
def test_a_folder_beside_a_split_is_never_trained_on(tmp_path, extra, others):
    for seed, folder in enumerate((*others, extra)):
        write_pairs(tmp_path / folder, names="ab", first_seed=10 * seed)
    with pytest.raises(UserError, match=f"2 pairs are in no split: those in {extra}"):
        load(tmp_path)


def test_a_lone_image_folder_beside_test_is_the_training_set(tmp_path):
    write_pairs(write_pairs(tmp_path) / "test", names="ab", first_seed=50)
    assert ids(load(tmp_path))["test"] == ["a", "b"]


@pytest.mark.parametrize("name", ["scan_000{}", "scan_123{}", "p0{}_scan", "img_000{}"])
@pytest.mark.parametrize("place", ["{}/{{}}/{{}}.png", "{{}}/{}/{{}}.png"])
def test_a_patients_folder_may_be_called_a_scan(tmp_path, name, place):
    names = [(name.format(patient), frame) for patient in range(4) for frame in range(2)]
    dataset = load(write_pairs(tmp_path, place.format("images"), place.format("masks"), names))
    assert sorted((seed_of(s), s.group) for s in samples(dataset)) == [
        (seed, folder) for seed, (folder, _) in enumerate(names)
    ]


def test_a_name_that_starts_with_jun_is_not_the_covid_set(tmp_path):
    names = [(f"p{patient}", f"Jun_1{patient}_00{n}") for patient in range(4) for n in range(2)]
    dataset = load(write_pairs(tmp_path, "images/{}/{}.png", "masks/{}/{}.png", names))
    assert {sample.group for sample in samples(dataset)} == {"p0", "p1", "p2", "p3"}


def test_dicom_is_read_before_its_png_twin(tmp_path, capsys):
    write_pairs(tmp_path, "images/PNG/{}.png")
    for seed in range(12):
        write_dicom(
            tmp_path / f"images/DICOM/{seed}.dcm", pair(seed)[0], "RGB", PixelSpacing=[2, 3]
        )
    assert [sample.spacing() for sample in samples(load(tmp_path))] == [(2, 3)] * 12
    assert "Left out 12 twins" in capsys.readouterr().out
