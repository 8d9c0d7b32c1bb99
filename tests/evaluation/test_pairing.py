"""`eval` finds its pairs as training does."""

import csv
import shlex
import shutil

import numpy as np
import pytest

import hst_jax
from hst_jax.data.class_map import ClassMap
from hst_jax.inference.marked_png import mask_png
from tests.data.builders import write_pairs
from tests.data.test_arrays_and_annotations import DRAWN, OBJECTS, write_coco
from tests.evaluation.drawing import bar, folder_flags, save
from tests.evaluation.stored_runs import labelled, stand_in_for_training

TRUTHS, PREDICTIONS = (bar(0, 20), bar(0, 2)), (bar(10, 30), bar(0, 2))  # Dice 0.5 and 1


def named(pattern, masks):
    return {pattern.format(number): mask for number, mask in enumerate(masks)}


@pytest.mark.parametrize(
    ("truth", "prediction"),
    [("x{}_lesion", "x{}"), ("imgy{}", "imgx{}"), ("0{}_manual1", "0{}_test"), ("{}", "{}_unet")],
)
def test_names_may_differ_by_any_affix(tmp_path, run_eval, truth, prediction):
    flags = folder_flags(tmp_path, named(prediction, PREDICTIONS), named(truth, TRUTHS))
    assert run_eval(*flags)["dice"]["mean"] == 0.75


def test_two_observers_are_asked_about(tmp_path, run_eval, refusal):
    truths = named("a{}_1stHO", TRUTHS) | named("a{}_2ndHO", PREDICTIONS)
    flags = folder_flags(tmp_path, named("a{}", PREDICTIONS), truths)
    message = refusal("eval", *flags, "--only-predicted", f"--out={tmp_path}/eval")
    lines = [shlex.split(line, comments=True) for line in message.splitlines() if "  --" in line]
    assert [run_eval(*flags, *line)["dice"]["mean"] for line in lines] == [0.75, 1]


def test_one_observer_against_another_in_one_folder(tmp_path, run_eval):
    folder_flags(tmp_path, {}, named("a{}", TRUTHS) | named("a{}_b", PREDICTIONS))
    flags = f"--truth={tmp_path}/truth/{{id}}_b.png", f"--predictions={tmp_path}/truth"
    assert run_eval(*flags)["dice"]["mean"] == 0.75


def test_a_mask_never_borrows_anothers_prediction(tmp_path, run_eval):
    truths = named("a{}", TRUTHS) | named("a{}_later", TRUTHS[::-1])
    metrics = run_eval(
        *folder_flags(tmp_path, named("a{}", PREDICTIONS), truths), "--only-predicted"
    )
    assert (metrics["n"], metrics["dice"]["mean"]) == (2, 0.75)


@pytest.mark.full
def test_a_run_finds_its_masks_again_and_takes_a_pasted_line(tmp_path, run_eval, refusal):
    data, run = labelled(tmp_path / "data", range(8)), tmp_path / "run"
    (data / "masks").rename(data / "first")
    keys = [f"--config.data.root={data}", f"--config.data.cache_dir={tmp_path}/cache"]
    config = hst_jax.get_config("custom:unet,tiny", [*keys, "--config.data.masks=f*/{id}*.png"])
    stand_in_for_training(config, run)
    before = run_eval(f"--workdir={run}")["dice"]
    shutil.copytree(data / "first", data / "second")
    shutil.rmtree(tmp_path / "cache")
    assert run_eval(f"--workdir={run}")["dice"] == before
    flags = f"--workdir={run}", f"--data={data}"
    (line,) = [line for line in refusal("eval", *flags).splitlines() if "='second/" in line]
    assert run_eval(*flags, *shlex.split(line, comments=True))["n"] == 8


@pytest.mark.parametrize(
    ("image", "mask"), [("images/a{}.png", "masks/a{}"), ("a{}.png", "a{}_mask")]
)
def test_the_truth_may_be_a_plain_data_set(tmp_path, run_eval, image, mask):
    data = write_pairs(tmp_path / "data", image, "", names=range(4))
    (data / "masks").mkdir(exist_ok=True)
    save(data, named(mask, [bar(0, 20, (40, 48))] * 4))
    predicted = save(tmp_path / "predicted", named("a{}", [bar(10, 30, (40, 48))] * 4))
    metrics = run_eval(f"--truth={data}", f"--predictions={predicted}")
    assert (metrics["n"], metrics["dice"]["mean"]) == (4, 0.5)


def test_the_truth_may_be_a_data_set_with_further_lesions(tmp_path, run_eval):
    data = write_pairs(tmp_path / "data", "a{}.png", "", names=range(4))
    first, second = bar(2, 12, (40, 48)), bar(20, 40, (40, 48))
    save(data, named("a{}_mask", [first] * 4) | {"a0_mask_1": second})
    predicted = save(tmp_path / "predicted", named("a{}", [first] * 4))
    metrics = run_eval(f"--truth={data}", f"--predictions={predicted}")
    assert metrics["dice"]["mean"] == (0.5 + 3) / 4


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("truth", ["data", "data/coco.json"])
def test_annotations_as_truth_get_the_numbers_of_our_predictions(tmp_path, run_eval, truth):
    write_coco(write_pairs(tmp_path / "data", mask="", names=range(8)) / "coco.json", OBJECTS)
    classes = ClassMap(("background", "tumour", "liver"), values=(0, 1, 2))
    (tmp_path / "out").mkdir()
    for number in range(8):
        labels = np.array([0, 2, 1], np.uint8)[DRAWN * (number > 0)]
        source = tmp_path / f"data/images/{number}.png"
        (tmp_path / f"out/{number}.png").write_bytes(mask_png(labels, classes, str(source)))
    metrics = run_eval(f"--truth={tmp_path / truth}", f"--predictions={tmp_path}/out")
    assert (metrics["dice"]["mean"], metrics["n"], metrics["n_scored"]) == (1, 8, 7)


def test_images_with_broken_annotations_are_not_taken_for_the_truth(tmp_path, refusal):
    data = write_pairs(tmp_path / "data", mask="", names=range(2))
    (data / "coco.json").write_text('{"images": [')
    flags = f"--truth={data}", f"--predictions={save(tmp_path / 'out', named('{}', TRUTHS))}"
    assert "no valid annotation file" in refusal("eval", *flags, f"--out={tmp_path}/eval")


@pytest.mark.full
def test_other_data_may_have_values_to_ignore(tmp_path, run_eval):
    data, run = labelled(tmp_path / "data", range(8)), tmp_path / "run"
    stand_in_for_training(
        hst_jax.get_config("custom:unet,tiny", [f"--config.data.root={data}"]), run
    )
    other = write_pairs(tmp_path / "other", mask="", names=range(2))
    save(other / "masks", named("{}", [bar(2, 12, (40, 48)) + 255 * bar(20, 40, (40, 48))] * 2), 1)
    run_eval(f"--workdir={run}", f"--data={other}", "--config.data.ignore=255")
    rows = csv.DictReader((tmp_path / "eval/per_image.csv").read_text("utf-8-sig").splitlines())
    assert [float(row["truth_share"]) for row in rows] == pytest.approx([100 / (40 * 48)] * 2)
