"""Evaluating a run. The runs have real folders and data, and random weights."""

import csv
import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import hst_jax
from hst_jax.cli import main
from hst_jax.data import dataset
from hst_jax.errors import UserError
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import load_weights, save_weights
from tests.evaluation.stored_runs import labelled, stand_in_for_training


def make_run(root, classes=2, seed=0):
    """Thirteen test images."""
    data = root / "data"
    for split, seeds in {"train": range(3), "val": range(3, 5), "test": range(5, 18)}.items():
        labelled(data / split, seeds, classes)
    config = hst_jax.get_config("custom:unet,tiny", [f"--config.data.root={data}"])
    stand_in_for_training(config, root / "run", seed)
    return root / "run"


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path)


def rows_of(folder):
    with (folder / "per_image.csv").open() as file:
        return {row["id"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize("classes", [2, 3])
def test_eval_scores_the_masks_that_predict_writes(tmp_path, run_eval, classes):
    run, test = make_run(tmp_path, classes), tmp_path / "data/test"
    metrics = hst_jax.evaluate(run)
    assert metrics == json.loads((run / "eval/metrics.json").read_text())
    assert metrics["n"] == 13
    assert 0 < metrics["dice"]["low"] < metrics["dice"]["mean"] < metrics["dice"]["high"] < 1

    flags = [f"--workdir={run}", f"--images={test}/images", f"--out={tmp_path}/masks"]
    assert main(["predict", *flags, "--probabilities", "--overlays"]) == 0
    run_eval(f"--predictions={tmp_path}/masks", f"--truth={test}/masks")
    assert rows_of(tmp_path / "eval") == rows_of(run / "eval")


def test_only_the_standard_protocol_applies_the_runs_cleanup(tmp_path, run, run_eval):
    stored = dataclasses.replace(load_weights(run), cleanup=Cleanup(single=(1,)))
    save_weights(run / "weights.safetensors", stored)
    cleaned = run_eval(f"--workdir={run}")
    assert cleaned["lesions"]["found"] + cleaned["lesions"]["false_alarms"] == 13
    assert "the run&#39;s threshold and clean-up" in (tmp_path / "eval/report.html").read_text()
    plain, pranet = (run_eval(f"--workdir={run}", f) for f in ("--no-cleanup", "--protocol=pranet"))
    assert plain["lesions"] == pranet["lesions"] != cleaned["lesions"]
    assert plain["calibration"] == cleaned["calibration"]


def test_dice_is_taken_at_the_masks_own_size(tmp_path, run):
    hst_jax.evaluate(run)
    predicted = hst_jax.load(run).predict(tmp_path / "data/test/images/i7.png")
    truth = np.asarray(Image.open(tmp_path / "data/test/masks/i7.png")) > 0
    dice = 2 * np.sum(predicted & truth) / (predicted.sum() + truth.sum())
    assert float(rows_of(run / "eval")["i7"]["dice"]) == pytest.approx(dice)


def test_notes_stand_beside_the_score_and_validation_has_its_own_folder(run, capsys):
    Run(run).write_history([{"step": 1, "loss": 1.0}])
    capsys.readouterr()
    assert main(["eval", f"--workdir={run}", "--split=validation"]) == 0
    assert not (run / "eval").exists()
    assert sorted(rows_of(run / "eval-validation")) == ["i3", "i4"]
    outputs = [capsys.readouterr().out.partition("Dice")[2]]
    outputs += [(run / "eval-validation" / f).read_text() for f in ("metrics.json", "report.html")]
    for expected in (Run(run).data()["notes"][0][:20], "no test score", "not finished"):
        assert all(expected in text for text in outputs)
    assert "custom:unet,tiny" in outputs[-1]
    assert "Learning curves" in outputs[-1]


def test_moved_data_is_found_with_data_root(tmp_path, run, run_eval, refusal):
    (tmp_path / "data").rename(tmp_path / "elsewhere")
    assert "--data-root" in refusal("eval", f"--workdir={run}")
    assert run_eval(f"--workdir={run}", f"--data-root={tmp_path}/elsewhere")["n"] == 13


def test_changed_data_is_refused(tmp_path, run, refusal):
    mask = tmp_path / "data/test/masks/i5.png"
    Image.open(mask).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(mask)
    assert "an image or a mask is not" in refusal("eval", f"--workdir={run}")
    labelled(tmp_path / "data/test", [99])
    assert "new: i99" in refusal("eval", f"--workdir={run}")


def test_other_data_is_checked_against_the_training_images(tmp_path, run):
    other = labelled(tmp_path / "other", [50, 51])
    assert not any("Leak" in note for note in hst_jax.evaluate(run, data=other)["notes"])
    for kind in ("images", "masks"):
        shutil.copy(tmp_path / f"data/train/{kind}/i0.png", other / f"{kind}/renamed.png")
    hst_jax.evaluate(run, data=other)
    assert "Leak: 1 of these 3" in (run / "eval-other/report.html").read_text()
    assert not (run / "eval").exists()


def test_several_test_sets_get_a_folder_each_and_a_plain_average(tmp_path, run, capsys):
    labelled(tmp_path / "sets/TrainDataset", [40, 41])
    labelled(tmp_path / "sets/TestDataset/Kvasir", [50])
    labelled(tmp_path / "sets/TestDataset/CVC-300", [51, 52, 53])
    out = tmp_path / "eval"
    metrics = hst_jax.evaluate(run, data=tmp_path / "sets", out=out, protocol="pranet")
    means = [
        np.mean([float(row["dice"]) for row in rows_of(out / name).values()])
        for name in ("Kvasir", "CVC-300")
    ]
    assert (metrics["n"], metrics["subsets"]["CVC-300"]["n"]) == (4, 3)
    assert metrics["dice"]["mean"] == pytest.approx(np.mean(means))
    assert 'href="CVC-300/report.html"' in (out / "report.html").read_text()
    capsys.readouterr()
    assert main(["compare", str(out), str(out), "--metrics=dice", "--format=csv"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    hst_jax.evaluate(run, out=out)
    assert not (out / "Kvasir").exists()


def test_an_ensemble_is_not_scored_on_a_members_training_images(tmp_path, run):
    other = Run(make_run(tmp_path / "other", seed=1))
    both = [run, other.path]
    assert hst_jax.evaluate(both, out=tmp_path / "eval")["n"] == 13
    other.create(other.config(), other.splits(), other.data() | {"fingerprint": "another fold"})
    with pytest.raises(UserError, match="training images"):
        hst_jax.evaluate(both, out=tmp_path / "eval")


def test_run_and_evaluation_folders_may_be_in_a_bucket(run, bucket):
    for path in run.iterdir():
        bucket.pipe(f"gs://bucket/run/{path.name}", path.read_bytes())
    metrics = hst_jax.evaluate("gs://bucket/run")
    assert json.loads(bucket.cat("gs://bucket/run/eval/metrics.json")) == metrics
    assert metrics["dice"] == hst_jax.evaluate(run)["dice"]
    assert main(["compare", "gs://bucket/run", str(run)]) == 0


@pytest.mark.full
def test_thirteen_images_on_eight_devices_give_the_same_thirteen_rows(tmp_path, run):
    hst_jax.evaluate(run, batch_size=3)
    program = "import sys, hst_jax; hst_jax.evaluate(sys.argv[1], out=sys.argv[2])"
    subprocess.run(
        [sys.executable, "-c", program, run, tmp_path / "eight"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        check=True,
    )
    assert len(rows_of(tmp_path / "eight")) == 13
    for name in ("per_image.csv", "metrics.json", "report.html"):
        assert (tmp_path / "eight" / name).read_bytes() == (run / "eval" / name).read_bytes()


def test_scores_of_other_data_never_replace_each_other(tmp_path, run):
    places = {"siteA/test": [50], "siteB/test": [51], "validation": [52]}
    for place in (*places, "siteB/test", "siteA/test"):
        hst_jax.evaluate(run, data=labelled(tmp_path / place, places[place]))
    assert [list(rows_of(path)) for path in sorted(run.glob("eval*"))] == [
        ["i50"],
        ["i51"],
        ["i52"],
    ]
    assert not (run / "eval-validation").exists()


def test_a_run_keeps_its_split_when_a_later_release_would_make_another(tmp_path, monkeypatch):
    data = labelled(tmp_path / "data", range(12))
    config = hst_jax.get_config("custom:unet,tiny", [f"--config.data.root={data}"])
    stand_in_for_training(config, tmp_path / "run")
    stored = Run(tmp_path / "run").splits()
    other = stored | {"test": stored["validation"], "validation": stored["test"]}
    monkeypatch.setattr(dataset, "make_splits", lambda *_: (other, []))
    hst_jax.evaluate(tmp_path / "run")
    assert list(rows_of(tmp_path / "run/eval")) == stored["test"]
