"""The smallest run that still has every part, in this process or in new ones."""

import os
import subprocess
import sys
import time

import numpy as np
from PIL import Image

import hst_jax
from hst_jax.runs.folder import Run

SPEC = "demo:unet,tiny"
KEYS = {"model.levels": 2, "train.steps": 6, "train.validations": 2, "checkpoint.every_steps": 2}


def write_data(folder, classes=2):
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for i in range(12):
        image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((40, 32))
        image.save(folder / f"images/{i}.png")
        mask = np.repeat(np.arange(40)[None] * classes // 40, 32, 0).astype(np.uint8)
        Image.fromarray(mask).save(folder / f"masks/{i}.png")
    return {"data.source": "folder", "data.root": folder}


def overrides(changes):
    return [f"--config.{key}={value}" for key, value in (KEYS | (changes or {})).items()]


def train(folder, changes=None):
    hst_jax.train(hst_jax.get_config(SPEC, overrides(changes)), folder)


def launch(*arguments, devices=2):
    return subprocess.Popen(
        [sys.executable, "-m", "hst_jax", *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def launch_training(folder, changes=None, flags=(), devices=2):
    arguments = (f"--config={SPEC}", f"--workdir={folder}", *overrides(changes), *flags)
    return launch("train", *arguments, devices=devices)


def finish(process, status=0):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process):
    for _ in range(200_000):
        if condition():
            return
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)
    process.kill()
    raise TimeoutError


def losses(folder):
    return [row["loss"] for row in Run(folder).history()]


def results(folder):
    return [(folder / name).read_bytes() for name in ("weights.safetensors", "history.jsonl")]
