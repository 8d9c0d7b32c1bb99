"""Kill a run with SIGKILL at random moments, and compare its end with an unbroken run's."""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from hst_jax.runs.folder import Run

# Steps are short beside saves and validations, so most kills land in one of those.
SETTINGS = (
    "--config=demo:unet,tiny",
    "--config.model.levels=2",
    "--config.checkpoint.every_steps=2",
    "--config.log.every_steps=1",
)


def start(folder: Path, steps: int) -> "subprocess.Popen[str]":
    command = [sys.executable, "-m", "hst_jax", "train", *SETTINGS, f"--workdir={folder}"]
    command += [f"--config.train.steps={steps}", f"--config.train.validations={steps // 3}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_to_the_end(folder: Path, steps: int) -> None:
    process = start(folder, steps)
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(output)


def kill_once(folder: Path, steps: int, rng: random.Random) -> None:
    """One kill in five lands in the start-up, and the rest among the steps."""
    with start(folder, steps) as process:
        assert process.stdout is not None
        in_start_up = rng.random() < 0.2
        cue, passes = ("Training", 0) if in_start_up else ("step ", rng.randrange(12))
        cues = (line for line in process.stdout if line.startswith(cue))
        if next(itertools.islice(cues, passes, None), None) is None:
            sys.exit("The run ended before it could be killed.")
        time.sleep(rng.uniform(0, 2 if in_start_up else 0.1))
        process.kill()


def same_end(first: Path, second: Path, steps: int) -> dict[str, bool]:
    same = {
        name: (first / name).read_bytes() == (second / name).read_bytes()
        for name in ("weights.safetensors", "history.jsonl")
    }
    ours, theirs = (
        ocp.StandardCheckpointer().restore(folder / f"checkpoints/{steps}")
        for folder in (first, second)
    )
    return same | {"last checkpoint": all(np.array_equal(ours[k], theirs[k]) for k in ours)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    steps, rng = 12 * kills + 30, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        run_to_the_end(unbroken, steps)
        during_saves = 0
        for kill in range(1, kills + 1):
            kill_once(broken, steps, rng)
            during_saves += any(broken.glob("checkpoints/*tmp*"))
            print(f"kill {kill}: at step {len(Run(broken).history())} of {steps}", flush=True)
        run_to_the_end(broken, steps)
        same = same_end(unbroken, broken, steps)
    print(f"{kills} kills, {during_saves} of them during a save. Bit for bit the same: {same}")
    return 0 if all(same.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
