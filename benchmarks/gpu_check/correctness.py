"""Part 1: bfloat16 against float32, and a run's whole life. It needs no data or weights."""

import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from benchmarks.gpu_check.context import SHARING, CommandError, Context, Row, required
from hst_jax.config.presets import MODELS
from hst_jax.data.sources.synthetic import synthetic_folder
from hst_jax.parallel import usable_cores
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import load_weights

# Relative. Rounding to 8 bits flips ReLUs, which moves a gradient far more than a loss.
MOST_LOSS_ERROR, MOST_GRADIENT_ERROR = 0.02, 0.25
STEPS = 300


def run(context: Context) -> Iterator[Row]:
    with ThreadPoolExecutor(max(usable_cores() // 2, 1)) as pool:
        life = pool.submit(lambda: list(run_life(context)))
        yield from pool.map(lambda model: precision(context, model), MODELS)
        yield from life.result()


def precision(context: Context, model: str) -> Row:
    size, pixels = ("tiny", 32) if context.small else ("gpu", 128)
    arguments = ("benchmarks.gpu_check.precision", f"kvasir:{model},{size}", pixels)
    try:
        log = context.run(model, *arguments, env=SHARING)
    except (CommandError, TimeoutError):
        return Row(model, f"crashed or was stopped: see {context.log(model).name}", required(False))
    errors = json.loads(re.findall(r'\{"loss.*', log)[-1])
    return Row(
        f"{model}: error of bfloat16's loss and gradients",
        f"{errors['loss']:.2%}, {errors['gradients']:.1%}",
        required(errors["loss"] < MOST_LOSS_ERROR and errors["gradients"] < MOST_GRADIENT_ERROR),
    )


def run_life(context: Context) -> Iterator[Row]:
    """A small multi-transformer U-Net, which has the most kinds of layer."""
    folder = context.folder / "run"
    workdir = f"--workdir={folder}"
    keys = {"train.steps": STEPS, "checkpoint.every_steps": 20, "data.synthetic_count": 120}
    train = ["train", "--config=demo:mt_unet,tiny", workdir]
    train += [f"--config.{key}={value}" for key, value in keys.items()]

    def command(name: str, *arguments: object, **env: str) -> str:
        return context.run(name, "hst_jax", *arguments, env=SHARING | env)

    with context.start("killed", "hst_jax", *train, env=SHARING) as process:
        while process.poll() is None and time.monotonic() < context.deadline:
            if (folder / "checkpoints/40").exists():
                break
            time.sleep(0.005)
        process.kill()
    resumed = re.search(r"resumed from step (\d+)", command("resumed", *train))
    start, history = int(resumed[1]) if resumed else 0, Run(folder).history()
    whole = [row["step"] for row in history] == list(range(1, STEPS + 1))
    first, last = (np.mean([row["loss"] for row in rows]) for rows in (history[:9], history[-9:]))
    yield Row(
        "SIGKILL and resume",
        f"from step {start} of {STEPS}; loss {first:.2f} to {last:.2f}",
        required(whole and 0 < start < STEPS and last < first / 2),
    )

    images = synthetic_folder(Run(folder).settings().data) / "images"
    predict = ("predict", workdir, f"--images={images}")
    with ThreadPoolExecutor(max(usable_cores() // 2, 1)) as pool:
        exports = {
            kind: pool.submit(
                command, kind, "export", workdir, f"--format={kind}", f"--out={folder}/model.{kind}"
            )
            for kind in ("onnx", "stablehlo")
        }
        others = [
            pool.submit(command, "eval", "eval", workdir, "--split=validation"),
            pool.submit(command, "predict", *predict, f"--out={folder}/device"),
            pool.submit(command, "on-cpu", *predict, f"--out={folder}/cpu", JAX_PLATFORMS="cpu"),
        ]
    for each in others:
        each.result()

    scored = json.loads((folder / "eval-validation/metrics.json").read_text())["dice"]["mean"]
    trained = load_weights(folder).validation_dice
    yield Row(
        "Validation Dice by eval, and in training",
        f"{scored:.4f}, {trained:.4f}",
        required(abs(scored - trained) < 0.005),
    )
    same = np.mean(
        [
            np.mean(np.asarray(Image.open(path)) == Image.open(folder / "device" / path.name))
            for path in (folder / "cpu").glob("*.png")
        ]
    )
    yield Row("Predicted pixels equal to the CPU's", f"{same:.2%}", required(same > 0.995))
    for kind, export in exports.items():  # it fails unless the file agrees with the model
        difference = re.findall(r"within (\S+) of", export.result())[-1]
        yield Row(f"Export as {kind}: largest error of a logit", difference, required(True))
