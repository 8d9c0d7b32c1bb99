import importlib
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import hst_jax
from hst_jax.cli import main
from hst_jax.errors import UserError
from hst_jax.inference.raw import RawModel
from hst_jax.runs.cleanup import Cleanup
from hst_jax.runs.weights import save_weights
from tests.inference.stored import BINARY, THREE_CLASSES, photograph, random_weights, weights_file
from tests.inference.test_predict_volumes import scan

MANUAL = Path(__file__).parents[2] / "docs/deploying.md"
WITHOUT_JAX = """
import sys
sys.modules["jax"] = sys.modules["jaxlib"] = None  # importing either now fails
{example}
np.save("labels.npy", labels)
"""


def batch_and_logits(weights):
    """Five images at the working size, a batch that the export's own check does not use."""
    images = np.stack([photograph(seed, (32, 32)) for seed in range(5)])
    logits = [np.vstack(each.views[0].bands()) for each in hst_jax.load(weights).stream(images)]
    return images.astype(np.float32) / 255, np.stack(logits)


@pytest.mark.parametrize(
    "presets",
    ["unet", *(pytest.param(m, marks=pytest.mark.full) for m in ("hst_mrf", "mt_unet", "best"))],
)
def test_stablehlo_gives_the_models_logits(tmp_path, presets):
    weights, out = weights_file(tmp_path, presets), tmp_path / "new/model.stablehlo"
    assert main(["export", f"--workdir={weights}", "--format=stablehlo", f"--out={out}"]) == 0
    batch, expected = batch_and_logits(weights)
    exported = jax.export.deserialize(bytearray(out.read_bytes()))
    np.testing.assert_allclose(exported.call(batch), expected, atol=1e-4)
    assert set(exported.platforms) == {"cpu", "cuda", "tpu"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("presets", "classes"),
    [("hst_mrf", BINARY), ("mt_unet", THREE_CLASSES), ("best", THREE_CLASSES)],
)
def test_onnx_gives_the_models_logits_and_labels(tmp_path, presets, classes):
    onnx, runtime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    weights, out = weights_file(tmp_path, presets, classes), tmp_path / "model.onnx"
    raw = presets != "hst_mrf"  # a raw export checks the logits' file too
    assert main(["export", f"--workdir={weights}", f"--out={out}", *["--raw"] * raw]) == 0
    onnx.checker.check_model(out, full_check=True)
    einsums = [node for node in onnx.load(out).graph.node if node.op_type == "Einsum"]
    assert b"abc,cd->abd" not in [node.attribute[0].s for node in einsums]  # slower than MatMul
    session, image = runtime.InferenceSession(out), photograph(9, (70, 25))
    if raw:
        expected = hst_jax.load(weights).predict(image)
        assert np.bincount(expected.ravel()).max() < 0.98 * expected.size
        assert np.mean(session.run(["labels"], {"image": image})[0] == expected) >= 0.995
    else:
        batch, expected = batch_and_logits(weights)
        np.testing.assert_allclose(session.run(None, {"images": batch})[0], expected, atol=1e-4)


@pytest.mark.full
def test_a_volume_runs_without_jax_as_the_manual_shows(tmp_path):
    pytest.importorskip("SimpleITK")
    plan = {"intensity": ("standard",), "context": 1, "crops": True, "spacing": (0.5, 0.4)}
    stored = replace(random_weights(**plan), volumes=True, cleanup=Cleanup(0.45, single=(1,)))
    save_weights(weights := tmp_path / "weights.safetensors", stored)
    assert len(hst_jax.export(weights, tmp_path / "model.onnx", raw=True).notes) == 3
    model, path = hst_jax.load(weights), scan(tmp_path / "scan.nii.gz")

    (example,) = re.findall(r"```python\n(import json.*?)```", MANUAL.read_text(), re.DOTALL)
    program = WITHOUT_JAX.format(example=example)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    expected = model.inspect(path)
    assert np.mean(expected.labels == expected.plain.labels) < 0.98
    assert np.mean(np.load(tmp_path / "labels.npy") == expected.labels) >= 0.995


@pytest.mark.full
@pytest.mark.parametrize("volumes", [False, True])
def test_raw_stablehlo_takes_any_size(tmp_path, volumes):
    stored = replace(random_weights(), volumes=volumes)
    save_weights(weights := tmp_path / "weights.safetensors", stored)
    file = hst_jax.export(weights, tmp_path / "model", "stablehlo", raw=True)
    image = (
        np.stack([photograph(n, (70, 25))[..., :1] for n in range(2)]) if volumes else photograph(0)
    )
    image = image.astype(file.dtype)
    labels = jax.export.deserialize(bytearray(file.path.read_bytes())).call(image)
    assert np.mean(labels == hst_jax.load(weights).predict(image)) >= 0.995


@pytest.mark.full
def test_a_raw_file_takes_a_picture_of_five_channels(tmp_path):
    save_weights(tmp_path / "weights.safetensors", random_weights(intensity=("standard",) * 5))
    assert hst_jax.export(tmp_path, tmp_path / "model", "stablehlo", raw=True).agreement >= 0.995


@pytest.mark.full
def test_wrong_raw_steps_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(RawModel, "_range", lambda *_: (255, 0))
    with pytest.raises(UserError, match="labels only"):
        hst_jax.export(weights_file(tmp_path), tmp_path / "model", "stablehlo", raw=True)
    assert not (tmp_path / "model").exists()


def test_a_wrong_conversion_writes_nothing(tmp_path, monkeypatch):
    formats = importlib.import_module("hst_jax.inference.export").FORMATS
    write, open_runner = formats["stablehlo"]

    def write_mirrored(model, stored):
        return write(lambda images: model(images)[:, ::-1], stored)

    monkeypatch.setitem(formats, "stablehlo", (write_mirrored, open_runner))
    with pytest.raises(UserError, match="differ from JAX's"):
        hst_jax.export(weights_file(tmp_path), tmp_path / "model", "stablehlo")
    assert not (tmp_path / "model").exists()


def test_export_never_replaces_the_weights(tmp_path):
    with pytest.raises(UserError, match="weights file"):
        hst_jax.export(tmp_path, weights_file(tmp_path), "stablehlo")
