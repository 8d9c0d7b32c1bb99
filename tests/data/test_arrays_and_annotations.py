"""Masks that are no picture files: arrays, COCO and LabelMe."""

import base64
import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import load_labelled
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.errors import UserError
from hst_jax.io import png_marks
from hst_jax.labels import IGNORE
from tests.data.builders import ids, load, pair, samples, save, write_pairs
from tests.data.test_discovery import offers, pasted, seeds, stripe

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def write_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, image, mask: np.savez(f"{path}.npz", image, mask > 0),
        lambda path, image, mask: np.savez(
            f"{path}.npz", x=image.transpose(2, 0, 1), y=mask[None] // 255, spacing=[1, 2], who="a"
        ),
        lambda path, image, mask: write_h5(f"{path}.npy.h5", image=image, label=np.int64(mask > 0)),
        lambda path, image, mask: write_h5(f"{path}.hdf5", **{"a/scan": image, "a/drawn": mask}),
        lambda path, image, mask: (np.save(path, image), np.save(f"{path}_organ", mask)),
        lambda path, image, mask: (save(path.with_suffix(".png"), image), np.save(path, mask)),
    ],
)
def test_arrays_are_read_with_their_names_splits_and_patients(tmp_path, write):
    for seed in range(8):
        folder = tmp_path / ("test" if seed > 5 else "train") / f"p{seed // 2}"
        folder.mkdir(parents=True, exist_ok=True)
        write(folder / f"s{seed}", *pair(seed))
    dataset = load(tmp_path)
    assert seeds(dataset) == list(range(8))
    assert ids(dataset)["test"] == ["s6", "s7"]
    assert all(each.group == f"p{int(each.id[1]) // 2}" for each in samples(dataset))


def test_several_label_arrays_are_asked_about(tmp_path):
    for seed in range(8):
        image, mask = pair(seed)
        np.savez(tmp_path / f"{seed}.npz", image=image, mask=stripe(3), label=mask)
    assert seeds(pasted(tmp_path, offers(tmp_path), "label")) == list(range(8))


def test_stacks_beside_pictures_and_damaged_arrays_are_named(tmp_path, capsys):
    for seed in range(8):
        np.savez(tmp_path / f"{seed}.npz", image=pair(seed)[0], label=pair(seed)[1])
    np.savez(tmp_path / "a.npz", image=np.zeros((9, 9, 9)), label=np.zeros((9, 9, 9)))
    np.save(tmp_path / "b.npy", np.zeros((2, 2, 2, 9, 9)))
    assert seeds(load(tmp_path)) == list(range(8))
    assert "Left out 3 arrays that are volumes" in capsys.readouterr().out
    (tmp_path / "b.h5").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"b\.h5 cannot be read"):
        load(tmp_path)


def write_coco(path, objects, classes=("liver", "tumour"), names=range(8)):
    """Every image but the first, which is a negative, has these objects."""
    images = [{"id": n, "file_name": f"{n}.png", "height": 40, "width": 48} for n in names]
    annotations = [
        {"image_id": n, "category_id": classes.index(name) + 5, "segmentation": outline}
        for n in names[1:]
        for name, outline in objects
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(classes, 5)]
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))


# Run lengths go down the columns: this is rows 10 to 13 of column 12.
OBJECTS = [
    ("tumour", {"size": [40, 48], "counts": [490, 4, 1426]}),
    ("liver", [[10, 5, 30, 5, 30, 20, 10, 20]]),
]
DRAWN = np.zeros((40, 48), np.uint8)
DRAWN[5:20, 10:30], DRAWN[10:14, 12] = 1, 2


def test_coco_with_splits_nested_objects_and_negatives(tmp_path):
    write_pairs(tmp_path, mask="", names=range(11))
    write_coco(tmp_path / "annotations/instances_train.json", OBJECTS)
    write_coco(tmp_path / "annotations/instances_test.json", OBJECTS, names=range(8, 10))
    dataset = load(tmp_path)
    assert dataset.classes.names == ("background", "liver", "tumour")
    assert (ids(dataset)["test"], len(samples(dataset))) == (["8", "9"], 10)
    for each in samples(dataset):
        np.testing.assert_array_equal(each.mask(), DRAWN * (each.id not in ("0", "8")))


def test_other_annotations_get_the_models_class_numbers(tmp_path):
    for name, classes in (("a", ("liver", "tumour")), ("b", ("tumour", "liver"))):
        write_coco(write_pairs(tmp_path / name, mask="") / "coco.json", OBJECTS, classes)
    model = load(tmp_path / "a/coco.json").classes
    other = load_labelled(DataSettings(root=str(tmp_path / "b")), model)
    np.testing.assert_array_equal(samples(other)[1].mask(), DRAWN)
    write_coco(tmp_path / "b/coco.json", OBJECTS[:1], ("tumour", "cyst"))
    with pytest.raises(UserError, match="same name"):
        load_labelled(DataSettings(root=str(tmp_path / "b")), model)


@pytest.mark.parametrize("rival", ["masks", "annotations"])
def test_annotations_with_a_rival_are_asked_about(tmp_path, rival):
    write_pairs(tmp_path, mask="masks/{}.png" if rival == "masks" else "", names=range(8))
    write_coco(tmp_path / "ours.json", OBJECTS)
    if rival == "annotations":
        write_coco(tmp_path / "theirs.json", OBJECTS[:1])
    found = {each.id: each for each in samples(pasted(tmp_path, offers(tmp_path), "ours"))}
    np.testing.assert_array_equal(found["1"].mask(), DRAWN)


@pytest.mark.parametrize(
    ("outline", "message"),
    [
        ([], "7 objects .* a box but no outline"),
        ([[0, 0, 1e9, 5, 3, 3]], "far outside"),
        ({"size": [4, 4], "counts": [16]}, "size"),
        ({"size": [40, 48], "counts": [9999, 9999]}, "cannot be drawn"),
    ],
)
def test_coco_mistakes_are_named(tmp_path, outline, message):
    write_coco(write_pairs(tmp_path, mask="") / "coco.json", [("liver", outline)])
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_labelmes_shapes_negatives_and_unlabelled_images(tmp_path):
    patch = io.BytesIO()
    Image.fromarray(np.ones((4, 1), np.uint8)).save(patch, "PNG")
    shapes = [
        {"label": "a", "shape_type": "rectangle", "points": [[29, 19], [10, 5]]},
        {"label": "b", "shape_type": "mask", "points": [[12, 10], [12, 13]]},
    ]
    shapes[1]["mask"] = base64.b64encode(patch.getvalue()).decode()
    write_pairs(tmp_path, mask="", names=range(9))
    for n in range(8):
        content = {"imagePath": f"..\\old\\{n}.png", "imageHeight": 40, "imageWidth": 48}
        (tmp_path / f"{n}.json").write_text(json.dumps(content | {"shapes": shapes if n else []}))
    found = samples(load(tmp_path))
    assert sorted(each.id for each in found) == list("01234567")
    for each in found:
        np.testing.assert_array_equal(each.mask(), DRAWN * (each.id != "0"))
    (tmp_path / "3.json").write_text('{"shapes": [')
    with pytest.raises(UserError, match=r"3\.json is no valid"):
        load(tmp_path)


@pytest.mark.full
def test_a_roboflow_export_equals_cocos_own_masks(real_data):
    coco = COCO(real_data / "exports/coco/_annotations.coco.json")
    dataset = load(real_data / "exports/coco")
    found = {each.image_path.name: each.mask() for each in samples(dataset)}
    assert (len(found), dataset.classes.names) == (100, ("background", "Tumor"))
    for image in coco.imgs.values():
        masks = [coco.annToMask(each) for each in coco.imgToAnns[image["id"]]]
        expected = np.any([np.zeros((640, 640)), *masks], axis=0)
        np.testing.assert_array_equal(found[image["file_name"]], expected)


@pytest.mark.parametrize("keys", [{"root": "annotated"}, {"masks": "annotated/*.json"}])
def test_labelmes_example_equals_its_own_export(real_data, keys):
    root = real_data / "exports/labelme"
    listing = list_pairs(DataSettings(**keys | {"root": str(root / keys.get("root", ""))}))
    names = (root / "exported/class_names.txt").read_text().splitlines()
    theirs = np.zeros(256, np.uint8)
    for name, number in list(listing.labels.items())[1:]:
        theirs[number] = IGNORE if name == "ignore" else names.index(name)
    assert (len(listing.entries), listing.problems) == (3, [])
    for entry in listing.entries:
        expected = Image.open(root / f"exported/{entry.id}.png")
        # LabelMe's own code, under today's Pillow, also differs from its export in one pixel.
        assert (theirs[np.asarray(Image.open(entry.mask))] != np.asarray(expected)).sum() <= 1
    assert any("annotated/*.json" in line for line in offers(root))


@pytest.mark.parametrize("first", [0, 1], ids=["with the background", "without"])
def test_one_hot_channels_are_classes_in_their_order(tmp_path, first):
    for seed in range(8):
        np.savez(
            tmp_path / f"{seed}", pair(seed)[0], np.stack([first + n == DRAWN for n in range(3)])
        )
    for each in samples(load(tmp_path)):
        np.testing.assert_array_equal(each.mask(), DRAWN)


def test_a_run_finds_its_annotations_again_beside_its_predictions(tmp_path):
    write_coco(write_pairs(tmp_path, mask="", names=range(8)) / "coco.json", OBJECTS)
    settings = DataSettings(root=str(tmp_path))
    before = list_pairs(settings).entries
    (tmp_path / "masks").mkdir()
    for number in range(8):
        predicted = png_marks.encode(Image.fromarray(stripe(number)), "mask", {})
        (tmp_path / f"masks/{number}.png").write_bytes(predicted)
    assert list_pairs(settings, again=True).entries == before
