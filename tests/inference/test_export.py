import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import hst_jax
from hst_jax.cli import main
from hst_jax.errors import UserError
from tests.inference.stored import BINARY, THREE_CLASSES, photograph, weights_file

MANUAL = Path(__file__).parents[2] / "docs/prediction.md"
WITHOUT_JAX = """
import sys
sys.modules["jax"] = sys.modules["jaxlib"] = None  # importing either now fails
{recipe}
inputs = np.load("inputs.npz")
logits = onnxruntime.InferenceSession("model.onnx").run(None, dict(images=inputs["batch"]))[0]
np.savez("outputs.npz", logits=logits, labels=segment("model.onnx", inputs["photograph"]))
"""


def batch_and_logits(weights):
    """Five images at the working size, a batch that the export's own check does not use."""
    images = np.stack([photograph(seed, (32, 32)) for seed in range(5)])
    logits = [np.vstack(each.views[0].bands()) for each in hst_jax.load(weights).stream(images)]
    return images.astype(np.float32) / 255, np.stack(logits)


@pytest.mark.parametrize(
    "presets",
    ["unet", *(pytest.param(m, marks=pytest.mark.full) for m in ("hst_mrf", "mt_unet", "dinov2"))],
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
    [("hst_mrf", BINARY), ("mt_unet", THREE_CLASSES), ("unet", BINARY), ("dinov2", BINARY)],
)
def test_onnx_runs_without_jax_as_the_manual_shows(tmp_path, presets, classes):
    onnx = pytest.importorskip("onnx")
    weights = weights_file(tmp_path, presets, classes)
    hst_jax.export(weights, tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    batch, expected = batch_and_logits(weights)
    np.savez(tmp_path / "inputs.npz", batch=batch, photograph=photograph(9, (70, 25)))

    (recipe,) = re.findall(r"```python\n(import cv2.*?)```", MANUAL.read_text(), re.DOTALL)
    program = WITHOUT_JAX.format(recipe=recipe)
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    outputs = np.load(tmp_path / "outputs.npz")
    np.testing.assert_allclose(outputs["logits"], expected, atol=1e-4)
    labels = hst_jax.load(weights).predict(photograph(9, (70, 25)))
    assert len(np.unique(labels)) > 1
    np.testing.assert_array_equal(outputs["labels"], labels)


def test_a_wrong_conversion_writes_nothing(tmp_path, monkeypatch):
    formats = importlib.import_module("hst_jax.inference.export")._FORMATS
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
