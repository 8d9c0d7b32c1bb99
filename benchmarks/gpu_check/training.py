"""Parts 2 and 4: training on Kvasir-SEG, by the commands that users type."""

import json
import math
import re
import statistics
import time
from collections.abc import Iterator

import hst_jax
from benchmarks.gpu_check.context import Context, Row, aimed
from hst_jax.runs.folder import Run

MOST_DATA_WAIT = 5  # per cent
PAPER_STEPS = 60


def paper(context: Context) -> Iterator[Row]:
    """The first steps of HST-MRF's own recipe."""
    log = train(context, "paper", "", {"train.steps": PAPER_STEPS, "train.validations": 1})
    recipe = hst_jax.get_config("kvasir").train
    images = recipe.epochs * len(Run(context.folder / "paper").splits()["train"])
    speed, waited = rates(log)
    yield Row("Precision and plan", re.findall(r"Devices: [^,]*, (.*)\.", log)[-1])
    yield Row("Peak memory", (re.findall(r"Peak device memory: (.*)\.", log) or ["no figure"])[-1])
    yield from speed_rows("", speed, waited)
    yield Row(f"Hours of steps in {recipe.epochs} epochs", f"{images / speed / 3600:.2f}")


def accuracy(context: Context) -> Iterator[Row]:
    """A run that meets the deadline saves, and the next call of this part resumes it."""
    for model in ("best", "hst_mrf"):
        keys = {"train.steps": PAPER_STEPS} if context.small else {}
        if model == "best" and context.weights and not context.small:
            keys["model.pretrained"] = context.weights
        scores = context.folder / model / "eval/metrics.json"
        if not scores.exists():
            train(context, model, f"{model},gpu", keys)
            context.run(f"{model}-eval", "hst_jax", "eval", f"--workdir={context.folder / model}")
        log, dice = context.log(model).read_text(), json.loads(scores.read_text())["dice"]
        minutes = math.fsum(map(float, re.findall(r"^It took (\S+) s", log, re.MULTILINE))) / 60
        yield Row(f"{model},gpu: test Dice", "{mean:.3f} [{low:.3f}, {high:.3f}]".format(**dice))
        yield Row(f"{model},gpu: minutes of the whole command", f"{minutes:.1f}")
        yield from speed_rows(f"{model},gpu: ", *rates(log))


def train(context: Context, name: str, presets: str, keys: dict[str, object]) -> str:
    if context.small:
        presets = presets.removesuffix("gpu") + "tiny"
    arguments = [f"--config=kvasir:{presets}", f"--workdir={context.folder / name}"]
    arguments += [
        f"--config.{k}={value}" for k, value in (keys | {"data.root": context.data}).items()
    ]
    started = time.monotonic()
    try:
        return context.run(name, "hst_jax", "train", *arguments)
    finally:
        with context.log(name).open("a") as log:
            print(f"It took {time.monotonic() - started:.1f} s", file=log)


def rates(log: str) -> tuple[float, float]:
    """Images a second and the per cent of data wait. A line of the log sums up 50 steps."""
    lines = re.findall(r"step \d+0/.* (\S+) images/s.* data wait (\S+)%", log)
    speeds, waits = zip(*(map(float, line) for line in lines), strict=True)
    return statistics.median(speeds), statistics.mean(waits)


def speed_rows(prefix: str, speed: float, waited: float) -> Iterator[Row]:
    yield Row(f"{prefix}Images a second", f"{speed:.4g}")
    verdict = aimed(waited < MOST_DATA_WAIT, f"{MOST_DATA_WAIT}%")
    yield Row(f"{prefix}Data wait", f"{waited:.1f}%", verdict)
