import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_help_and_reading_images_do_not_wait_for_jax():
    code = "import sys, hst_jax.cli; hst_jax.read_image; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.full
def test_the_wheel_trains_and_evaluates_in_any_folder(tmp_path):
    source = tmp_path / "source"
    for folder in ("hst_jax", "configs"):
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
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
