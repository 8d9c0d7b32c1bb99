"""Our train step against its PyTorch twin's, each in turn in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import hst_jax
from benchmarks.step_time import tables
from benchmarks.step_time.timing import Figures, Job

MODELS = ("hst_mrf", "mt_unet")
PARTS = ("cpu", "paper", "scaling")
# (pixels, batch) at the papers' widths. A CPU would need minutes for a step of their recipes.
PAPER_INPUTS = {
    "cpu": {"hst_mrf": (128, 2), "mt_unet": (224, 2)},
    "gpu": {"hst_mrf": (512, 2), "mt_unet": (512, 8)},
}
SCALED = ("hst_mrf", "mt_unet", "mt_unet,no_deformable")
# What hst_jax.allocator does for our side.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


def run_side(side: str, python: str, job: Job) -> Figures:
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = os.environ | {
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "TORCHINDUCTOR_CACHE_DIR": empty_cache,
            **(KEEP_FREED_MEMORY if side == "torch" else {}),
        }
        command = [python, "-m", f"benchmarks.step_time.{side}_side", json.dumps(job)]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def make_job(model: str, size: str, machine: Figures, seconds: float) -> Job:
    name = f"kvasir:{model}" if size == "paper" else f"kvasir:{model},{size}"
    config = hst_jax.get_config(name)
    pixels, batch = config.data.size, config.train.batch_size
    if size == "paper":
        pixels, batch = PAPER_INPUTS[machine["platform"]][model]
    return {
        "config": name,
        "model": config.model.to_dict(),
        "pixels": pixels,
        "batch": batch,
        "platform": machine["platform"],
        "dtype": machine["dtype"],
        "seconds": seconds,
        "inference": True,
    }


def against_twin(job: Job, torch_python: str, compiled: bool) -> Figures:
    sides = {
        "jax": run_side("jax", sys.executable, job),
        "eager": run_side("torch", torch_python, job | {"compiled": False}),
    }
    if compiled:
        sides["compiled"] = run_side("torch", torch_python, job | {"compiled": True})
    figures = {f"{side}_{key}": value for side, own in sides.items() for key, value in own.items()}
    return {"pixels": job["pixels"], "batch": job["batch"], "compiled_s": None} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--torch-python", default=sys.executable, help="of an environment with PyTorch")
    add("--parts", nargs="+", choices=(*PARTS, "tiny"), default=PARTS)
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes longest")
    add("--seconds", type=float, default=8, help="of warm train steps for each figure")
    add("--out", type=Path, default=Path("runs/bench"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    machine = run_side("jax", sys.executable, {})
    steps: list[Figures] = []
    scaling: list[Figures] = []

    def keep(name: str, rows: list[Figures], row: dict[str, Any]) -> None:
        rows.append(row | machine)
        (args.out / name).write_text(json.dumps(rows, indent=2))
        print(f"{name}: {row['model']}, {row['pixels']} px", file=sys.stderr)

    for size in (part for part in args.parts if part != "scaling"):
        for model in MODELS:
            job = make_job(model, size, machine, args.seconds)
            figures = against_twin(job, args.torch_python, not args.no_compile)
            keep("step_time.json", steps, {"model": model, "size": size} | figures)
    for model in SCALED if "scaling" in args.parts else ():
        for pixels in (256, 512, 1024):
            job = make_job(model, "cpu", machine, args.seconds / 4)
            job |= {"pixels": pixels, "batch": 1, "inference": False}
            figures = run_side("jax", sys.executable, job)
            keep("scaling.json", scaling, {"model": model, "pixels": pixels} | figures)
    print(tables.render(machine, steps, scaling))


if __name__ == "__main__":
    main()
