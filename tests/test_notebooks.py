"""Both notebooks run from top to bottom, with only their settings cell changed."""

from pathlib import Path

import pytest

from tests.training.running import write_data

pytestmark = pytest.mark.full


def execute(name, folder, **settings):
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks" / name, as_version=4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in settings.items())
    nbclient.execute(notebook, cwd=folder, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", {}) for output in outputs), str(outputs)


def test_quick_start(tmp_path):
    figures, text = execute("quick_start.ipynb", tmp_path, CONFIG="demo:unet,tiny")
    assert figures == 2
    assert "resumed from step 4" in text
    assert (tmp_path / "runs/quick_start/model.onnx").stat().st_size > 0


def test_own_images(tmp_path):
    write_data(tmp_path / "data", classes=3)
    settings = {"CONFIG": "custom:mt_unet,deformable_encoder,tiny", "DATA": str(tmp_path / "data")}
    figures, _ = execute("own_images.ipynb", tmp_path, **settings)
    assert figures == 3
    assert (tmp_path / "runs/own_images/eval/metrics.json").exists()
