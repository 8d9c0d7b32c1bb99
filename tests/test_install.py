import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import hst_jax
from tests.environments import ROOT, clone, python_without_the_package, unshared


def test_help_and_reading_images_do_not_wait_for_jax():
    code = "import sys, hst_jax.cli; hst_jax.read_image; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.full
def test_the_wheel_trains_evaluates_and_runs_the_guide_in_any_folder(tmp_path):
    source = clone(tmp_path / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.startswith(f"hst_jax-{hst_jax.__version__}-")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=env, text=True
        )

    found = python("-c", "from hst_jax.config.loading import *; print(shipped_configs()['demo'])")
    assert Path(found.strip()) == tmp_path / "site/hst_jax/configs/demo.py"
    python("-m", "hst_jax", "train", "--config=demo:unet,tiny")
    python("-m", "hst_jax", "eval", "--workdir=runs/demo_unet_tiny")
    assert json.loads((tmp_path / "runs/demo_unet_tiny/eval/metrics.json").read_text())["n"] == 2

    modules = {path.relative_to(ROOT) for path in ROOT.glob("hst_jax/**/*.py")}
    assert [module for module in modules if not (tmp_path / "site" / module).exists()] == []
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    assert len(examples) == 6
    python("-c", "\n".join(examples))


def test_requirements_pin_all_that_the_package_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name] for name in ("onnx", "tpu", "test")]
    needed = {re.match(r"[\w-]+", line)[0].lower() for line in sum(extras, project["dependencies"])}
    assert needed <= set(re.findall(r"(?m)^(.+)==", (ROOT / "requirements.txt").read_text()))


@pytest.mark.full
def test_a_clone_works_uninstalled_for_a_user_without_a_name_or_a_home(tmp_path):
    source = clone(tmp_path / "source")
    python = python_without_the_package(tmp_path / "venv")
    nameless = unshared("--map-user=54321", "--map-group=54321")
    env = {key: value for key, value in os.environ.items() if key.startswith(("JAX", "XLA", "LD_"))}
    env |= {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path)}

    def run(*arguments):
        return subprocess.check_output(
            [*nameless, python, *arguments], cwd=source, env=env, text=True
        )

    training = ("train.py", "--config=configs/demo.py:unet,tiny", "--workdir=run")
    run(*training)
    assert "resumed from step 4" in run(*training)
    run("eval.py", "--workdir=run")
    assert (source / "run/eval/report.html").exists()
    versions = json.loads((source / "run/config.json").read_text())["versions"]
    assert versions["hst-jax"] == hst_jax.__version__
    assert (tmp_path / "hst-jax-54321/hst-jax/prepared").is_dir()
    assert not (source / "~").exists()
