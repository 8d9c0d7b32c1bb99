"""What masks' values mean: read right, or asked about with an option that then reads them right."""

import json
import shlex

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from hst_jax.cli import main
from hst_jax.config.data import DataSettings
from hst_jax.config.overrides import data_settings
from hst_jax.data.audit.checks import audit
from hst_jax.data.class_map import ClassMap
from hst_jax.data.dataset import load_labelled
from hst_jax.data.masks import infer_classes, read_mask
from hst_jax.data.sources.pairs import list_pairs
from hst_jax.errors import UserError
from hst_jax.io.decoding import decode
from hst_jax.io.mask_values import MaskPixels, code_of
from hst_jax.labels import IGNORE
from tests.data.builders import load, pair, paletted, samples, save, write_pairs

ASKED = ["white-background", "jpeg-zero-and-one", "instance-numbers"]
READ = ["labels-one-and-two", "inverting-palette", "black-class-on-white-palette"]


def discs(*labels, seed=0):
    """A disc of its own size for each label, none touching another."""
    mask, rng = np.zeros((40, 48), np.uint8), np.random.default_rng(seed)
    for place, label in zip(rng.permutation(12).tolist(), labels, strict=False):
        centre = 6 + 12 * (place % 4), 7 + 13 * (place // 4)
        cv2.circle(mask, centre, int(rng.integers(3, 5)), int(label), -1)
    return mask


def write(root, masks, suffix="png", **options):
    return [save(root / f"masks/{n}.{suffix}", mask, **options) for n, mask in enumerate(masks)]


def answers(message):
    return [shlex.split(line)[-1] for line in str(message).splitlines() if " add: --" in line]


def answered(paths, match, answer=0):
    with pytest.raises(UserError, match=match) as error:
        infer_classes(paths)
    return infer_classes(paths, data_settings([answers(error.value)[answer]]))


def assert_read_as(paths, classes, truths):
    for path, truth in zip(paths, truths, strict=True):
        np.testing.assert_array_equal(read_mask(path, classes), truth)


@pytest.mark.parametrize("name", [*ASKED, *READ, "two-channels", "thumbnail-first"])
def test_forms_that_users_bring(real_data, name):
    root, settings = real_data / "cases" / name, DataSettings()
    if name in ASKED:
        with pytest.raises(UserError) as error:
            load(root / "data")
        settings = data_settings(answers(error.value)[:1])
    found = samples(load(root / "data", classes=settings.classes))
    assert len(found) == 8
    for sample in found:
        wrong = sample.mask() != np.asarray(Image.open(root / f"right/{sample.id}.png"))
        assert wrong.mean() <= (0.005 if "jpeg" in name else 0)


@pytest.mark.parametrize("name", ASKED + READ)
def test_scoring_reads_the_truth_as_training_does(real_data, tmp_path, capsys, name):
    root = real_data / "cases" / name
    predictions = root / ("data/masks" if name == "white-background" else "right")
    command = ["eval", f"--predictions={predictions}", f"--truth={root}/data/masks"]
    command.append(f"--out={tmp_path}/eval")
    if name in ASKED:
        assert main(command) == 1
        command.append(answers(capsys.readouterr().err)[0])
    assert main(command) == 0
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["dice"]["mean"] > 0.98


@pytest.mark.parametrize(("ink", "paper", "dice"), [(255, 0, 1), (0, 255, 1), (0, 0, 0)])
def test_predictions_keep_their_own_background(tmp_path, ink, paper, dice):
    write(tmp_path / "truth", [paletted(discs(1), [(255, 255, 255), (0, 0, 0)])])
    write(tmp_path / "ours", [np.array([paper, ink], np.uint8)[discs(1)]])
    flags = [f"--predictions={tmp_path}/ours", f"--truth={tmp_path}/truth", f"--out={tmp_path}/e"]
    assert main(["eval", *flags]) == 0
    assert json.loads((tmp_path / "e/metrics.json").read_text())["dice"]["mean"] == dice


@example([29, 32], 0)
@example([255, 3], 0)
@given(st.lists(st.integers(0, 255), min_size=2, max_size=2, unique=True), st.integers(0, 99))
def test_no_two_values_are_read_inverted(tmp_path_factory, values, seed):
    truths = [discs(1, 1, seed=seed + n) for n in range(3)]
    paths = write(tmp_path_factory.mktemp("set"), [np.uint8(values)[each] for each in truths])
    try:
        classes = infer_classes(paths)
    except UserError as error:
        options = [option for option in answers(error) if "classes" in option]
        classes = infer_classes(paths, data_settings(options[:1]))
    assert_read_as(paths, classes, truths)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_black_on_white_with_soft_edges(tmp_path, suffix):
    truths = [discs(1, 1, seed=n) for n in range(4)] + [discs()]
    soft = [cv2.GaussianBlur(255 - 255 * each, (0, 0), 0.6) for each in truths]
    paths = write(tmp_path, soft, suffix, quality=95)
    classes = answered(paths, "surrounds")
    for path, truth in zip(paths, truths, strict=True):
        assert (read_mask(path, classes) != truth).sum() <= 10


def test_blurred_classes_on_white_are_offered_on_white(tmp_path):
    truth = np.pad(np.kron([[1, 0, 2]], np.ones((30, 30), int)), 15)
    paths = write(tmp_path, [np.uint8([255, 128, 0])[truth]], "jpg", quality=90)
    assert (read_mask(paths[0], answered(paths, "or blur")) != truth).mean() < 0.01


@pytest.mark.parametrize("level", [1, 255])
def test_min_is_white_masks_with_an_empty_one(tmp_path, level):
    truths = [discs(1), discs(1, 1), discs()]
    paths = [tmp_path / f"{n}.tif" for n in range(3)]
    for path, truth in zip(paths, truths, strict=True):
        tifffile.imwrite(path, truth * level, photometric="miniswhite")
    assert_read_as(paths, infer_classes(paths), truths)


def test_a_palette_on_white_keeps_its_order(tmp_path):
    paths = write(tmp_path, [paletted(discs(1, 2), [(255, 255, 255), (255, 0, 0), (0, 0, 0)])])
    assert_read_as(paths, infer_classes(paths), [discs(1, 2)])


@pytest.mark.parametrize("inverted", [1, 6, 11])
def test_masks_that_disagree_with_the_rest_are_named(tmp_path, inverted):
    masks = [discs(255, seed=n) for n in range(12)]
    paths = write(tmp_path, [~each for each in masks[:inverted]] + masks[inverted:])
    odd = "11" if inverted == 11 else "0"
    with pytest.raises(UserError, match=rf"{min(inverted, 12 - inverted)} of 12 .*/{odd}\.png"):
        infer_classes(paths)


@given(st.floats(0.3, 1.4), st.sampled_from(["ellipse", "top", "left"]), st.sampled_from([48, 160]))
def test_a_large_organ_on_black_is_not_doubted(tmp_path_factory, reach, shape, width):
    y, x = np.meshgrid(np.linspace(-1, 1, 40), np.linspace(-1, 1, width), indexing="ij")
    distance = {"ellipse": np.hypot(y, x), "top": y + 0.5, "left": x + 0.5}[shape]
    masks = [distance < reach, distance < reach - 0.05, np.hypot(y, x) < 0.3]
    for chosen in (masks[:2], masks[:1] + masks[2:] * 11):
        assert infer_classes(write(tmp_path_factory.mktemp("set"), chosen)) == ClassMap.binary()


def test_tiles_that_lie_within_an_object_are_not_doubted(tmp_path):
    field = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(320, 320)), (0, 0), 10) > 0
    tiles = [tile for row in np.vsplit(field, 8) for tile in np.hsplit(row, 8)]
    assert infer_classes(write(tmp_path, [*tiles, discs(1) == 0])) == ClassMap.binary()


@pytest.mark.parametrize(
    "numbers",
    [
        [range(1, 2 + n % 5) for n in range(10)],
        [range(1, 2 + n % 2) for n in range(20)],
        [range(1 + 3 * n, 4 + 3 * n) for n in range(5)],
    ],
)
def test_instance_numbers_are_asked_about(tmp_path, numbers):
    masks = [discs(*each, seed=n) for n, each in enumerate(numbers)]
    paths = write(tmp_path, masks)
    assert_read_as(paths, answered(paths, "number objects"), [each > 0 for each in masks])
    assert_read_as(paths, answered(paths, "number objects", answer=1), masks)


@pytest.mark.parametrize(
    "labels",
    [
        [(1, 2, 3, 4)] * 8,
        [(1, 2, 3), (2, 3), (1, 3), (3,), (1,), (1, 2)],
        [(1, 1), (1, 1, 2, 2), (1, 2, 2, 3, 3), (1, 1, 2, 3, 3, 4)],
    ],
)
def test_classes_are_not_taken_for_instances(tmp_path, labels):
    masks = [discs(*each, seed=n) for n, each in enumerate(labels)]
    paths = write(tmp_path, masks)
    assert_read_as(paths, infer_classes(paths), masks)


@pytest.mark.parametrize("column", [10, 38])
def test_a_lesion_in_or_beside_some_organs_is_a_class(tmp_path, column):
    masks = np.zeros((8, 40, 48), np.uint8)
    masks[:, 5:35, 5:30], masks[::2, 10:16, column : column + 6] = 1, 2
    paths = write(tmp_path, masks)
    assert_read_as(paths, infer_classes(paths), masks)


@pytest.mark.parametrize(("cell", "step"), [(6, 1), (2, 1), (6, 2)])
def test_a_hundred_classes_are_all_offered(tmp_path, cell, step):
    truth = np.pad(np.kron(np.arange(100).reshape(10, 10), np.ones((cell, cell))), 2)
    paths = write(tmp_path, [(truth * step).astype(np.uint8)] * 2)
    assert_read_as(paths, answered(paths, "100 values"), [truth] * 2)


def test_a_faint_jpeg_among_bright_ones_is_not_read_as_empty(tmp_path):
    square = np.pad(np.ones((24, 24), np.uint8), 16)
    paths = write(tmp_path, [square, square * 255, square * 255], "jpg", quality=100)
    with pytest.raises(UserError, match=r"1 of 3 masks .*0\.jpg"):
        infer_classes(paths)
    with pytest.raises(UserError, match="JPEG"):
        infer_classes(paths[:1], DataSettings(classes=("binary",)))


def test_other_data_is_doubted_but_a_runs_own_is_not(tmp_path):
    truths = [discs(1, seed=n) for n in range(12)]
    write(write_pairs(tmp_path, mask=""), [255 - 255 * each for each in truths])
    settings = DataSettings(root=str(tmp_path))
    with pytest.raises(UserError, match="surrounds") as error:
        load_labelled(settings, ClassMap.binary())
    settled = data_settings(answers(error.value)[:1], root=str(tmp_path))
    for sample in samples(load_labelled(settled, ClassMap.binary())):
        np.testing.assert_array_equal(sample.mask(), truths[int(sample.id)])
    for stored in (ClassMap.binary(), None):
        found = audit(list_pairs(settings), settings, stored, ask=False)
        assert (found.classes, found.listing.problems) == (ClassMap.binary(), [])


def test_a_binary_model_scores_masks_of_any_two_values(tmp_path):
    paths = write(tmp_path, [2 - discs(1)])
    assert_read_as(paths, infer_classes(paths, model_classes=ClassMap.binary()), [discs(1)])


@pytest.mark.parametrize(
    "labels",
    [
        {"background": 0, "organ": [1, 2], "core": 2, "ignore": 3},
        {"background": 0.0, "organ": 1.0, "core": 2.0, "ignore": 3.0},
        {"background": "0", "organ": [1], "core": "2.0", "ignore": [3]},
        {"0": "background", "1": "organ", "2": "core", "3": "ignore"},
    ],
)
def test_nnunets_ignore_label_is_no_class(tmp_path, labels):
    write_pairs(tmp_path, "imagesTr/c{}_0000.png", "", range(8))
    paths = [save(tmp_path / f"labelsTr/c{n}.png", discs(1, 2, 3)) for n in range(8)]
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    for classes in (load(tmp_path).classes, infer_classes(paths)):
        assert classes.count == 3
        assert_read_as(paths, classes, [discs(1, 2, IGNORE)] * 8)
    assert_read_as(paths, load(tmp_path, classes="nonzero").classes, [discs(1, 1, IGNORE)] * 8)


def test_a_repeated_problem_is_said_once_with_a_count(tmp_path, capsys):
    root = write_pairs(tmp_path / "data", names=range(20))
    for n in range(7):
        save(root / f"masks/{n}.png", pair(n)[1][: 20 + n])
    for n in range(10, 15):
        (root / f"masks/{n}.png").write_bytes(b"")
    assert main(["check", f"--data={root}", f"--out={tmp_path}/out"]) == 1
    said = capsys.readouterr().err
    assert (said.count("but its image is"), said.count("empty file")) == (1, 1)
    assert (said.count("7 files"), said.count("5 files")) == (1, 1)
    assert len(json.loads((tmp_path / "out/check.json").read_text())["file_problems"]) == 12
    with pytest.raises(UserError, match=r"^[^\n]*empty file[^\n]*\n  5 files[^\n]*$"):
        infer_classes(sorted((root / "masks").iterdir()))


@pytest.mark.full
@pytest.mark.parametrize("folder", ["ISIC-2017-small/test/masks", "CVC-ClinicDB/Ground Truth"])
def test_real_masks_are_doubted_only_once_inverted(real_data, tmp_path, folder):
    paths = sorted((real_data / folder).iterdir())
    assert infer_classes(paths) == ClassMap.binary()
    inverted = write(tmp_path, [np.asarray(Image.open(path).convert("L")) < 128 for path in paths])
    with pytest.raises(UserError, match=r"classes=255,0"):
        infer_classes(inverted)
    with pytest.raises(UserError, match="look inverted"):
        infer_classes(inverted[:5] + paths[5:])


@pytest.mark.parametrize(
    ("small", "colours"),
    [(1, [(0, 0, 0), (0, 255, 0), (255, 0, 0)]), (1, [0, 128, 255]), (2, [0, 128, 255])],
)
def test_a_small_second_class_in_jpeg_is_asked_about(tmp_path, small, colours):
    labels = np.zeros((96, 128), np.uint8)
    cv2.circle(labels, (70, 50), 35, 3 - small, -1)
    cv2.circle(labels, (11, 10), 6, small, -1)
    paths = write(tmp_path, [np.array(colours, np.uint8)[labels]] * 3, "jpg")
    read = read_mask(paths[0], answered(paths, "classes or blur"))
    for label in (1, 2):
        assert np.mean(read[labels == label] == label) > 0.9


@given(
    colour=st.tuples(*3 * [st.sampled_from([0, 128, 255])]).filter(lambda rgb: 255 in rgb),
    quality=st.integers(50, 100),
    seed=st.integers(0, 99),
)
def test_jpeg_gives_one_colour_no_second_hue(tmp_path_factory, colour, quality, seed):
    labels = discs(*[1] * 6, seed=seed)
    labels[10:34, 10:34] = 1
    painted = labels[..., None] * np.array(colour, np.uint8)
    (path,) = write(tmp_path_factory.mktemp("hues"), [painted], "jpg", quality=quality)
    assert MaskPixels.of(decode(path), path).other_hues([code_of(colour)]) == []


def test_other_data_with_a_void_label_is_offered_a_way_to_leave_it_out(tmp_path):
    paths = write(tmp_path, [discs(1, 255, seed=seed) for seed in range(4)])
    with pytest.raises(UserError, match="one foreground class") as error:
        infer_classes(paths, None, ClassMap.binary())
    classes = infer_classes(paths, data_settings(answers(error.value)[-1:]), ClassMap.binary())
    np.testing.assert_array_equal(read_mask(paths[0], classes), discs(1, IGNORE))
