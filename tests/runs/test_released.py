"""Runs that a released commit writes predict the same masks, evaluate and resume."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import hst_jax
from hst_jax.runs.folder import Run
from tests.inference.stored import photograph
from tests.training.running import losses

pytestmark = pytest.mark.full

RELEASED = "3de671a"
MODELS = ("hst_mrf", "hst_mrf_imagenet", "mt_unet", "swin_unet", "unet", "best")  # that it has
KEYS = ["--config.train.steps=12", "--config.train.validations=4"]
# Stops a run by a signal, keeps a copy as "unfinished", and runs on to the end.
PROGRAM = """
import shutil, signal, sys
import numpy as np
import hst_jax
from hst_jax.training.progress import Progress

update = Progress.update
def stop_at_five(self, step, *rest):
    if step == 5:
        signal.raise_signal(signal.SIGTERM)
    return update(self, step, *rest)
Progress.update = stop_at_five

config = hst_jax.get_config(sys.argv[1], sys.argv[2:])
try:
    hst_jax.train(config, "finished")
except SystemExit:
    shutil.copytree("finished", "unfinished")
hst_jax.train(config, "finished")
for run in ("finished", "unfinished"):
    hst_jax.evaluate(run, out=f"{run}-scores")
    seen = hst_jax.load(run).inspect(np.load("image.npy"))
    np.savez(run, labels=seen.labels, probabilities=seen.probabilities)
"""


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("released"), ["git", "archive", RELEASED]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the repository lacks commit {RELEASED}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("model", MODELS)
def test_finished_and_unfinished_runs_open_whole(released_source, tmp_path, model):
    spec = f"demo:{model},tiny"
    np.save(tmp_path / "image.npy", photograph(0))
    env = os.environ | {"PYTHONPATH": str(released_source)}
    subprocess.run([sys.executable, "-c", PROGRAM, spec, *KEYS], cwd=tmp_path, env=env, check=True)

    for name in ("finished", "unfinished"):
        assert "command" not in Run(tmp_path / name).config()  # so it was the released code
        then, now = np.load(tmp_path / f"{name}.npz"), hst_jax.load(tmp_path / name)
        seen = now.inspect(photograph(0))
        np.testing.assert_array_equal(seen.labels, then["labels"])
        np.testing.assert_allclose(seen.probabilities, then["probabilities"], atol=1e-5)
        scored = json.loads((tmp_path / f"{name}-scores/metrics.json").read_text())
        assert hst_jax.evaluate(tmp_path / name)["dice"] == pytest.approx(scored["dice"], abs=1e-4)

    before = losses(tmp_path / "finished")
    hst_jax.train(hst_jax.get_config(spec, KEYS), tmp_path / "finished")
    assert losses(tmp_path / "finished") == before
    assert 5 <= len(losses(tmp_path / "unfinished")) < 12
    hst_jax.resume(tmp_path / "unfinished")
    # Augmentation now rounds to 8 bits.
    np.testing.assert_allclose(losses(tmp_path / "unfinished"), before, rtol=0.02)
