"""A volume is one case, scored in 3D and in millimetres."""

import base64
import io
import re

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import hst_jax
from hst_jax.cli import main
from hst_jax.config.data import DataSettings
from hst_jax.data.dataset import load_dataset
from hst_jax.evaluation import scorer
from hst_jax.evaluation.cases import Case
from hst_jax.evaluation.report.examples import telling_slices
from hst_jax.inference import views
from hst_jax.inference.prediction import Prediction
from hst_jax.io.spreadsheet import read_csv
from tests.evaluation.drawing import bar, save
from tests.evaluation.stored_runs import stand_in_for_training

SHAPE, SPACING = (8, 20, 30), (5.0, 2.0, 1.0)  # towards the head, the back and the left


def block(slices, rows=(4, 10), columns=(5, 15)):
    mask = np.zeros(SHAPE, np.uint8)
    mask[slice(*slices), slice(*rows), slice(*columns)] = 1
    return mask


def write(path, voxels, spacing=SPACING, origin=0.0, turned=False):
    affine = np.diag([-spacing[2], -spacing[1], spacing[0], 1])
    affine[2, 3] = origin
    image = nibabel.Nifti1Image(voxels.T, affine)
    if turned:
        image = image.as_reoriented([[2, -1], [0, 1], [1, -1]])
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)


def volume_flags(root, prediction, truth, **form):
    write(root / "predictions/a.nii.gz", prediction, **form)
    write(root / "truth/a.nii.gz", truth)
    return [f"--predictions={root}/predictions", f"--truth={root}/truth"]


@pytest.mark.parametrize("turned", [False, True])
def test_a_volume_is_one_case_in_millimetres(tmp_path, run_eval, capsys, turned):
    flags = volume_flags(tmp_path, block((3, 6)), block((1, 4)), turned=turned)
    found = run_eval(*flags)
    assert (found["n"], found["cases"], found["unit"]) == (1, "volumes", "mm")
    assert found["dice"]["mean"] == pytest.approx(1 / 3)
    assert found["hd95"]["mean"] == 10
    assert found["lesions"] == {"found": 1, "missed": 0, "false_alarms": 0}
    report = (tmp_path / "eval/report.html").read_text()
    assert "1 volume." in capsys.readouterr().out
    assert "slice 2 of 8: most truth and most error" in report
    (jpeg,) = re.findall(r'image/jpeg;base64,([^"]+)', report)
    assert Image.open(io.BytesIO(base64.b64decode(jpeg))).size == (300, 400)  # 30 by 40 mm
    assert run_eval(*flags, "--spacing=3,0.1,0.1")["hd95"]["mean"] == pytest.approx(6)


def test_a_volume_of_probabilities(tmp_path, run_eval):
    chances = np.where(block((1, 4)), 0.8, 0.1).astype(np.float32)
    found = run_eval(*volume_flags(tmp_path, chances, block((1, 4))))
    assert found["dice"]["mean"] == 1
    assert found["calibration"]["ece"] == pytest.approx((180 * 0.2 + 4620 * 0.1) / 4800)


def test_bare_arrays_are_scored_in_pixels(tmp_path, run_eval):
    for name, mask in {"predictions": block((3, 6)), "truth": block((1, 4))}.items():
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", mask)
    found = run_eval(f"--predictions={tmp_path}/predictions", f"--truth={tmp_path}/truth")
    assert (found["n"], found["unit"], found["hd95"]["mean"]) == (1, "px", 2)


@pytest.mark.parametrize(
    ("form", "flag", "expected"),
    [
        ({"origin": 10.0}, "--resize", "origin is 10 mm"),
        ({"spacing": (1, 1, 1)}, "--tolerance=2", "not on the grid"),
        ({}, "--protocol=pranet", "--protocol=standard"),
        ({}, "--size=64", "Drop --size"),
        ({}, "--spacing=1,2", "--spacing=SLICE,ROW,COLUMN"),
    ],
)
def test_what_does_not_suit_volumes_is_refused(tmp_path, refusal, form, flag, expected):
    flags = volume_flags(tmp_path, block((1, 4)), block((1, 4)), **form)
    assert expected in refusal("eval", *flags, flag, f"--out={tmp_path}/eval")
    assert not (tmp_path / "eval").exists()


def test_pictures_and_volumes_are_not_mixed(tmp_path, refusal):
    flags = [*volume_flags(tmp_path, block((1, 4)), block((1, 4))), f"--out={tmp_path}/eval"]
    for side in ("predictions", "truth"):
        save(tmp_path / side, {"b": bar(0, 9)}, scale=1)
    assert "b is a picture and a a volume" in refusal("eval", *flags)
    (tmp_path / "predictions/b.png").replace(tmp_path / "predictions/a.png")
    (tmp_path / "predictions/a.nii.gz").unlink()
    assert "only one is a volume" in refusal("eval", *flags, "--only-predicted")


def test_telling_slices_lie_in_the_plane_of_thick_slices():
    truth = block((1, 4)) | block((1, 7), rows=(6, 7))
    truth[:, 18] = 255
    case = Case(truth, truth % 255 | block((0, 2), rows=(15, 19)), SHAPE)
    first, second = telling_slices(case, (1.0, 4.0, 1.0))
    assert (first.axis, first.number, second.number) == (1, 6, 15)
    assert first.truth.shape == (107, 400)


@pytest.mark.full
def test_a_run_on_volumes(tmp_path, run_eval, monkeypatch):
    medpy = pytest.importorskip("medpy.metric.binary")
    for seed, split in enumerate(["train", "train", "val", "test", "test"]):
        field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 2)
        labels = np.digitize(field, np.quantile(field, [0.7, 0.9])).astype(np.uint8)
        write(tmp_path / f"data/{split}/images/v{seed}.nii.gz", (field * 999).astype(np.int16))
        write(tmp_path / f"data/{split}/masks/v{seed}.nii.gz", labels * 10)
    config = hst_jax.get_config("custom:unet,tiny", [f"--config.data.root={tmp_path}/data"])
    stand_in_for_training(config, run := tmp_path / "run")
    sample = load_dataset(DataSettings(**config.data.to_dict())).splits["test"][0]
    predicted = hst_jax.load(run).predict(sample.image_path)

    monkeypatch.delattr(Prediction, "probabilities")
    found = hst_jax.evaluate(run)
    assert (found["n"], found["cases"], found["unit"]) == (2, "volumes", "mm")
    row = read_csv((run / "eval/per_image.csv").read_text("utf-8-sig"))[0]
    label = int(np.bincount(predicted.ravel())[1:].argmax()) + 1
    name, pair = found["class_names"][label], (predicted == label, sample.mask() == label)
    assert float(row[f"dice_{name}"]) == pytest.approx(medpy.dc(*pair))
    assert float(row[f"hd95_{name}"]) == pytest.approx(medpy.hd95(*pair, SPACING))
    assert main(["compare", str(run), str(run)]) == 0

    masks, test = tmp_path / "masks", tmp_path / "data/test"
    flags = [f"--workdir={run}", f"--images={test}/images", f"--out={masks}"]
    assert main(["predict", *flags, "--probabilities", "--uncertainty", "--overlays"]) == 0
    files = run_eval(f"--predictions={masks}", f"--truth={test}/masks")
    assert (files["classes"], files["notes"]) == (found["classes"], [])

    # As if they were large: no threads, and the model runs on each pass.
    passes, bands = [], Prediction.bands
    monkeypatch.setattr(Prediction, "bands", lambda self: passes.append(1) or bands(self))
    for module, limit in [(scorer, "_LARGE"), (scorer, "_SLOW"), (views, "_HELD_LOGITS")]:
        monkeypatch.setattr(module, limit, 0)
    other = run_eval(f"--workdir={run}", f"--data={tmp_path}/data/test")
    assert other["classes"] == found["classes"]
    assert len(passes) == 2
