"""Both notebooks install the package, and run through with only their settings cell changed."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import zipfile

import pytest

from tests.data.shapes_to_learn import volumes
from tests.environments import ROOT, clone, empty_wheel, python_without_the_package
from tests.training.running import write_data

# Colab's own module: its Drive is a plain folder, and its upload a copy.
COLAB = """
import shutil, sys, types
colab = sys.modules["google.colab"] = types.ModuleType("google.colab")
colab.drive, colab.output = types.SimpleNamespace(mount=lambda path: None), None
sys.modules["google.colab.files"] = types.SimpleNamespace(upload=lambda: shutil.copy(UPLOAD, "."))
"""


def execute(name, folder, before_last="", **settings):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += COLAB + "".join(f"\n{key} = {value!r}" for key, value in settings.items())
    notebook.cells.insert(-1, nbformat.v4.new_code_cell(before_last))
    nbclient.execute(notebook, cwd=folder, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", {}) for output in outputs), str(outputs)


def install_cell(name="quick_start.ipynb"):
    cells = json.loads((ROOT / "notebooks" / name).read_text())["cells"]
    (cell,) = [cell for cell in cells if "install" in cell["metadata"].get("tags", ())]
    return "".join(cell["source"])


@pytest.mark.full
def test_quick_start_resumes_from_drive_on_a_new_runtime(tmp_path):
    settings = {"CONFIG": "demo:unet,tiny", "USE_DRIVE": True, "DRIVE": str(tmp_path / "drive")}
    lose_runtime = "shutil.rmtree('runs')"
    figures, text = execute("quick_start.ipynb", tmp_path, before_last=lose_runtime, **settings)
    assert figures == 2
    assert "resumed from step 4" in text
    assert (tmp_path / "runs/quick_start/model.onnx").stat().st_size > 0
    assert len(list((tmp_path / "drive/MyDrive/hst-jax/quick_start").iterdir())) == 2


@pytest.mark.full
def test_own_images(tmp_path):
    write_data(tmp_path / "data", classes=3)
    settings = {"CONFIG": "custom:mt_unet,deformable_encoder,tiny", "DATA": str(tmp_path / "data")}
    figures, _ = execute("own_images.ipynb", tmp_path, MINUTES=0, **settings)
    assert figures == 3
    assert (tmp_path / "runs/own_images/eval/metrics.json").exists()


@pytest.mark.full
def test_own_volumes(tmp_path):
    settings = {"CONFIG": "custom:unet,tiny", "DATA": str(volumes(tmp_path / "data"))}
    figures, text = execute("own_images.ipynb", tmp_path, MINUTES=0.01, **settings)
    assert figures == 1
    assert "A step takes" in text


def test_both_notebooks_install_alike():
    assert install_cell("own_images.ipynb") == install_cell()


@pytest.mark.full
def test_the_install_cell_takes_an_uploaded_zip_and_replaces_old_libraries(tmp_path):
    python = python_without_the_package(tmp_path / "venv")
    wheels = tmp_path / "wheels"
    offline = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    offline |= {"PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": ""}  # 0 turns isolation off
    offline["PATH"] = str(python.parent)  # hides nvidia-smi
    (tmp_path / "content").mkdir()

    def run(*arguments):
        options = {"cwd": tmp_path / "content", "env": offline, "text": True}
        return subprocess.run([python, *arguments], capture_output=True, **options)

    old = [empty_wheel(wheels, "libtpu", "0.0.1"), empty_wheel(wheels, "protobuf", "5.29.5")]
    run("-m", "pip", "install", "--no-deps", *old).check_returncode()
    pins = {
        "libtpu": re.search(r"libtpu==([\d.]+\d)", str(importlib.metadata.requires("jax")))[1],
        "protobuf": re.search(r"protobuf==(.+)", (ROOT / "requirements.txt").read_text())[1],
    }
    for name, version in (*pins.items(), ("protobuf", pins["protobuf"] + ".1")):
        empty_wheel(wheels, name, version)
    upload = shutil.make_archive(
        tmp_path / "upload", "zip", tmp_path, clone(tmp_path / "main").name
    )
    cell = f"SOURCE, UPLOAD = '', {upload!r}{COLAB}{install_cell()}"

    assert "Installed. Restart" in run("-c", cell).stderr
    installed = run("-m", "pip", "list", "--format=freeze").stdout.split()
    assert {f"{name}=={version}" for name, version in pins.items()} <= set(installed)
    assert run("-c", cell).returncode == 0


def test_the_install_cell_finds_a_clone_a_zip_or_an_address(tmp_path, monkeypatch):
    cell = {"SOURCE": ""}
    exec(install_cell().partition("# -P")[0], cell)
    source = clone(tmp_path / "far/source")
    monkeypatch.chdir(source / "notebooks")
    assert cell["find_source"]() == source

    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("my-data.zip", "w") as archive:
        archive.writestr("images/a.png", "")
    with pytest.raises(SystemExit, match="set SOURCE"):
        cell["install"]()

    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ("init -q", "add .", "commit -qm all", "archive -o ../../flat.zip HEAD"):
        subprocess.run([*git, *command.split()], check=True)
    assert cell["find_source"]() == tmp_path / "flat.zip"
    for i, given in enumerate(["flat.zip", "far/source", source.as_uri()]):
        (tmp_path / str(i)).mkdir()
        assert (cell["unpack"](given, tmp_path / str(i)) / "requirements.txt").exists()
