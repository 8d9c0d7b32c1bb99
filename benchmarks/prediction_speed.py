"""Seconds and peak memory through every door, each in a new process, beside the released commit.

python benchmarks/prediction_speed.py RUN [--released-run=RUN] [--volume-run=RUN] [--tiny]

The inputs are drawn. Prepared data is never cached, and compiled programs are, but in the first
row. The released commit needs a run of its own making, and exports no raw file.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import cv2
import nibabel
import numpy as np

ROOT, RELEASED = Path(__file__).parents[1], "3de671a"
# The number of cases and their shape; then the same for a rehearsal.
INPUTS = {
    "one thumbnail": ((1, (64, 96)), (1, (64, 96))),
    "2,000 frames": ((2000, (480, 640)), (12, (48, 64))),
    "25 megapixels": ((1, (4000, 6250)), (1, (200, 300))),
    "512x512x300 CT": ((1, (300, 512, 512)), (1, (6, 48, 48))),
}
DOORS = ("command", "Python", "eval", "check", "exported")
FEWEST_CHECKED = 5  # `check` also splits its cases

PYTHON = """
import pathlib, sys, hst_jax
for result in hst_jax.load(sys.argv[1]).stream(sorted(pathlib.Path(sys.argv[2]).iterdir())):
    result.labels
"""
EXPORTED = """
import pathlib, sys, cv2, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).iterdir():
    if path.suffix == ".gz":
        import nibabel
        images = [nibabel.load(path).get_fdata(dtype="f4").T[..., None]]
        if len(session.get_inputs()[0].shape) == 3:  # a model of pictures takes 8-bit slices
            images = ((plane - plane.min()).astype("u1") for plane in images[0])
    else:
        images = [cv2.imread(path, cv2.IMREAD_COLOR_RGB)]
    for image in images:
        session.run(None, {"image": image})
"""


def draw(folder: Path, count: int, shape: tuple[int, ...]) -> None:
    """Noisy fields, each with a bright disc or ball as its lesion."""
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number in range(count):
        random = np.random.default_rng(number)
        axes = np.ix_(*(np.linspace(0, 1, side, dtype=np.float32) for side in shape))
        mask = np.uint8(sum((x - random.uniform(0.3, 0.7)) ** 2 for x in axes) < 0.06)
        field = cv2.resize(random.integers(150, size=(9, 9, 3), dtype=np.uint8), shape[:-3:-1])
        noise = random.integers(12, size=shape, dtype=np.uint8) + 90 * mask
        if len(shape) == 2:
            cv2.imwrite(f"{folder}/images/{number}.jpg", field + noise[..., None])
            cv2.imwrite(f"{folder}/masks/{number}.png", 255 * mask)
            continue
        for kind, voxels in (("images", np.int16(field[..., 0] + noise) - 100), ("masks", mask)):
            image = nibabel.Nifti1Image(voxels.T, np.diag([-0.8, -0.8, 1.5, 1]))
            nibabel.save(image, folder / kind / f"{number}.nii.gz")


def measured(source: Path, scratch: Path, *arguments: object) -> str:
    cache = scratch / f"cache-{source.name}"
    for used in (scratch / "out", *(x for x in cache.glob("*") if x.name != "compiled")):
        shutil.rmtree(used, ignore_errors=True)
    env = os.environ | {"PYTHONPATH": str(source), "HST_JAX_CACHE": str(cache)}
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(
        command, cwd=scratch, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        print(errors[-400:], file=sys.stderr)
        return "refused"
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def arguments_of(door: str, run: Path, data: Path, model: Path) -> list[object]:
    command, out = ["-m", "hst_jax"], "--out=out"
    return {
        "command": [*command, "predict", f"--workdir={run}", f"--images={data}/images", out],
        "Python": ["-c", PYTHON, run, data / "images"],
        "eval": [*command, "eval", f"--workdir={run}", f"--data={data}", out],
        "check": [*command, "check", f"--data={data}", out],
        "exported": ["-c", EXPORTED, model, data / "images"],
    }[door]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="of RGB pictures, with one class")
    parser.add_argument("--released-run", type=Path, help="for the released commit; by default RUN")
    parser.add_argument("--volume-run", type=Path, help="of CT; by default RUN, slice by slice")
    parser.add_argument("--doors", nargs="+", choices=DOORS, default=DOORS)
    parser.add_argument("--released-doors", nargs="*", choices=DOORS[:-1], default=DOORS[:-1])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--tiny", action="store_true", help="rehearse on small inputs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(scratch / RELEASED, filter="data")
        print(f"| Input | Door | Now | {RELEASED} |\n|---|---|---|---|")
        for number, name in enumerate(args.inputs):
            time_input(args, name, scratch, is_first=not number)


def time_input(args: argparse.Namespace, name: str, scratch: Path, is_first: bool) -> None:
    count, shape = INPUTS[name][args.tiny]
    run = ((len(shape) == 3 and args.volume_run) or args.run).resolve()
    runs = {ROOT.resolve(): run, scratch / RELEASED: (args.released_run or args.run).resolve()}
    model = scratch / f"{'volumes' if run != args.run.resolve() else 'pictures'}.onnx"
    for door in [args.doors[0]] * is_first + list(args.doors):
        cases = max(count, FEWEST_CHECKED) if door == "check" else count
        if not (data := scratch / "-".join(map(str, (cases, *shape)))).exists():
            draw(data, cases, shape)
        if door == "exported" and not model.exists():
            export = ["-m", "hst_jax", "export", "--raw", f"--workdir={run}", f"--out={model}"]
            measured(ROOT.resolve(), scratch, *export)
        cells = [
            measured(source, scratch, *arguments_of(door, own, data, model))
            if source == ROOT.resolve() or (len(shape) == 2 and door in args.released_doors)
            else "none"
            for source, own in runs.items()
        ]
        label = door + ", first use" * is_first + f", of {cases}" * (cases != count)
        print(f"| {name} | {label} | {' | '.join(cells)} |", flush=True)
        is_first = False


if __name__ == "__main__":
    main()
