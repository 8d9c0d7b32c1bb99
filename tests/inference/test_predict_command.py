import csv

import numpy as np
import pytest
from PIL import Image

import hst_jax
from hst_jax.cli import main
from hst_jax.errors import UserError
from hst_jax.inference.outputs import predict_files
from hst_jax.inference.segmenter import Segmenter
from tests.inference.stored import THREE_CLASSES, photograph, random_weights, weights_file


@pytest.fixture(scope="module")
def model():
    return Segmenter([random_weights()])


def photographs(folder, *names, first_seed=0):
    for seed, name in enumerate(names, start=first_seed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photograph(seed, (30 + seed, 45))).save(folder / name)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_all_outputs_are_written_around_a_bad_file(model, tmp_path, capsys):
    images = photographs(tmp_path / "in", "=a.png", "c.jpg", "d.png")
    (images / "b.png").write_bytes(b"not a picture")
    out = tmp_path / "out"
    flags = [f"--workdir={weights_file(tmp_path)}", f"--images={images}", f"--out={out}"]
    assert main(["predict", *flags, "--probabilities", "--overlays", "--uncertainty"]) == 1
    assert "b.png" in capsys.readouterr().err

    with (out / "predictions.csv").open() as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    confidences = [float(row["confidence"]) for row in rows.values()]
    assert confidences == sorted(confidences)
    assert sorted(rows) == ["'=a", "c", "d"]

    expected = model.inspect(images / "c.jpg")
    mask, probability, uncertainty, overlay = (
        np.asarray(Image.open(out / folder / "c.png"))
        for folder in ("", "probabilities", "uncertainty", "overlays")
    )
    np.testing.assert_array_equal(mask, expected.labels * 255)
    assert int(rows["c"]["area_px"]) == expected.labels.sum()
    np.testing.assert_allclose(probability / 255, expected.probabilities[0], atol=0.002)
    np.testing.assert_allclose(uncertainty / 255, expected.uncertainty, atol=0.002)
    changed = (overlay != np.rint(hst_jax.read_image(images / "c.jpg") * 255)).any(axis=2)
    np.testing.assert_array_equal(changed, mask > 0)


def test_several_classes_become_a_palette(tmp_path):
    model = Segmenter([random_weights(classes=THREE_CLASSES)])
    image = photographs(tmp_path, "a.png") / "a.png"
    (row,) = predict_files(model, image, tmp_path / "out", extras=["probabilities"]).rows
    mask, labels = Image.open(tmp_path / "out/a.png"), model.predict(image)
    assert mask.mode == "P"
    np.testing.assert_array_equal(mask, labels)
    np.testing.assert_array_equal(hst_jax.read_mask(tmp_path / "out/a.png"), labels)
    assert row["area_px_right"] == np.sum(labels == 2) > 0
    maps = [np.asarray(Image.open(tmp_path / f"out/probabilities/{k}/a.png")) for k in range(3)]
    np.testing.assert_allclose(np.sum(maps, axis=0), 255, atol=1)


def test_images_of_one_stem_get_a_mask_each(model, tmp_path):
    images = photographs(tmp_path / "in", "a.png", "a.jpg", "p/a.png", "p/A.bmp")
    rows = predict_files(model, images, tmp_path / "out").rows
    heights = [Image.open(tmp_path / f"out/{row['id']}.png").height for row in rows]
    assert sorted(heights) == [30, 31, 32, 33]


@pytest.mark.parametrize(
    ("out", "expected"),
    [("in", "is an input"), ("link", "is an input"), ("truth", "not known as hst-jax's")],
)
def test_inputs_and_true_masks_are_never_overwritten(model, tmp_path, out, expected):
    photographs(tmp_path, "in/a.jpg", "in/b.png", "truth/b.png")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=expected):
        predict_files(model, tmp_path / "in", tmp_path / out)
    assert contents(tmp_path) == before


def test_an_overlay_never_takes_the_place_of_a_mask(model, tmp_path):
    images = photographs(tmp_path / "in", "a.png", "overlays/a.png")
    with pytest.raises(UserError, match="would both write"):
        predict_files(model, images, tmp_path / "out", extras=["overlays"])


def test_a_second_command_replaces_only_the_same_images_mask(model, tmp_path):
    photographs(tmp_path, "monday/frame.png", "tuesday/frame.png")
    predict_files(model, tmp_path / "monday", tmp_path / "out")
    with pytest.raises(UserError, match="mask of another image"):
        predict_files(model, tmp_path / "tuesday", tmp_path / "out")
    (tmp_path / "monday").rename(tmp_path / "moved")
    assert len(predict_files(model, tmp_path / "moved", tmp_path / "out").rows) == 1


def test_a_second_command_keeps_earlier_rows_and_a_reviewers_column(model, tmp_path):
    first, second = (photographs(tmp_path, "a.png", "b.png") / name for name in ("a.png", "b.png"))
    table = tmp_path / "out/predictions.csv"
    predict_files(model, first, table.parent)
    header, row = table.read_text().splitlines()
    table.write_text(f"{header},verdict\n{row},good\n", encoding="utf-8-sig")
    for image in (second, first):
        predict_files(model, image, table.parent)
    with table.open() as file:
        assert {r["id"]: r["verdict"] for r in csv.DictReader(file)} == {"a": "good", "b": ""}
    table.write_text("patient,age\n7,61\n")
    with pytest.raises(UserError, match="not a table of hst-jax"):
        predict_files(model, first, table.parent)


def test_earlier_outputs_inside_the_folder_are_no_inputs(model, tmp_path):
    images = photographs(tmp_path, "a.jpg")
    for _ in range(2):
        outcome = predict_files(model, images, images / "masks", extras=["overlays"])
        assert [row["id"] for row in outcome.rows] == ["a"]


def test_missing_and_empty_inputs_are_named(model, tmp_path):
    with pytest.raises(UserError, match="nowhere does not exist"):
        predict_files(model, tmp_path / "nowhere", tmp_path / "out")
    with pytest.raises(UserError, match="holds no images"):
        predict_files(model, tmp_path, tmp_path / "out")


def test_lesions_are_listed_in_mm_and_a_reviewers_remarks_are_safe(model, tmp_path):
    a, b = (photographs(tmp_path, "a.png", "b.png") / name for name in ("a.png", "b.png"))
    table = tmp_path / "out/lesions.csv"
    for image in (a, b, a):
        predict_files(model, image, table.parent, spacing=(0.5, 3))
    with table.open() as file:
        rows = list(csv.DictReader(file))
    for path in (a, b):
        areas = [float(row["area_mm2"]) for row in rows if row["id"] == path.stem]
        assert sum(areas) == 1.5 * model.predict(path).sum() > 0
    assert float(rows[0]["x_mm"]) == pytest.approx(3 * float(rows[0]["x_px"]), abs=0.03)
    table.write_text(table.read_text().replace("foreground", "polyp") + "\n")
    with pytest.raises(UserError, match=r"changed since.*lesions\.csv"):
        predict_files(model, a, table.parent)
