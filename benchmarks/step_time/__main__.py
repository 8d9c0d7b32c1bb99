"""Our train step against its PyTorch twin's, and its growth with the image's size."""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import hst_jax
from benchmarks.step_time import tables, worker
from benchmarks.step_time.worker import Figures, Job
from hst_jax.parallel import usable_cores

Ask = Callable[[str], Any]

MODELS = ("hst_mrf", "mt_unet")
PARTS = ("cpu", "paper", "scaling")
# (pixels, batch) at the papers' widths: what lets all three sides share 24 GiB of memory on a CPU,
# and an estimated 80 GiB on a GPU.
PAPER_INPUTS = {
    "cpu": {"hst_mrf": (256, 1), "mt_unet": (512, 1)},
    "gpu": {"hst_mrf": (512, 2), "mt_unet": (512, 8)},
}
SCALED = ("hst_mrf", "mt_unet", "swin")  # swin has no deformable attention
TURN_SECONDS = 0.5


def make_job(model: str, size: str, machine: Figures) -> Job:
    name = f"kvasir:{model}" if size == "paper" else f"kvasir:{model},{size}"
    config = hst_jax.get_config(name)
    pixels, batch = config.data.size, config.train.batch_size
    if size == "paper":
        pixels, batch = PAPER_INPUTS[machine["platform"]][model]
    inputs = {"pixels": pixels, "batch": batch}
    return {"config": name, "model": config.model.to_dict()} | inputs | machine


def take_turns(
    sides: dict[str, Ask], request: str, turns: int, compilers: int = 1
) -> dict[str, tuple[float, float]]:
    """Each side's median seconds when warm, and the seconds that its first call took beyond that.

    A shared machine's speed drifts within minutes, so the sides alternate in short turns. So many
    as `compilers` take their first call at once.
    """
    with ThreadPoolExecutor(compilers) as pool:
        first = dict(zip(sides, pool.map(lambda ask: ask(request), sides.values()), strict=True))
    warm: dict[str, list[float]] = {name: [] for name in sides}
    for ask in sides.values():
        ask(request)
    for _ in range(turns):
        for name, ask in sides.items():
            time.sleep(0.05)  # lets the last side's threads stop spinning
            ends = time.monotonic() + TURN_SECONDS
            while time.monotonic() < ends:
                warm[name].append(ask(request))
    medians = {name: statistics.median(seconds) for name, seconds in warm.items()}
    return {name: (medians[name], max(first[name] - medians[name], 0)) for name in sides}


def against_twin(job: Job, args: argparse.Namespace, machine: Ask) -> Figures:
    specs = {
        "jax": ("jax", sys.executable, job),
        "eager": ("torch", args.torch_python, job | {"compiled": False}),
    }
    if not args.no_compile:
        specs["compiled"] = ("torch", args.torch_python, job | {"compiled": True})
    row = {"pixels": job["pixels"], "batch": job["batch"], "compiled_s": None}
    with contextlib.ExitStack() as stack:
        count = stack.enter_context(worker.start("jax", sys.executable, job | {"count": True}))
        sides = {name: stack.enter_context(worker.start(*spec)) for name, spec in specs.items()}
        row["flops"] = count("flops")
        for ask in sides.values():
            ask("ready")
        compilers = max(usable_cores() // 4, 1)
        times = take_turns(sides | {"matmul": machine}, "train", args.turns, compilers)
        row["matmul_flops"] = machine("flops") / times.pop("matmul")[0]
        for name, (seconds, compiling) in times.items():
            row |= {f"{name}_s": seconds, f"{name}_compile_s": compiling}
            row |= {f"{name}_{key}": value for key, value in sides[name]("describe").items()}
        if args.trace:
            sides["jax"]("trace")
        if not args.no_inference:
            times = take_turns(sides, "infer", -(-args.turns // 2), compilers)
            row |= {f"{name}_inference_s": seconds for name, (seconds, _) in times.items()}
    return row


def at_size(job: Job, pixels: int) -> Figures:
    with worker.start("jax", sys.executable, job | {"pixels": pixels, "batch": 1}) as ask:
        seconds = take_turns({"jax": ask}, "train", 2)["jax"][0] if ask("fits") else None
        return {"pixels": pixels, "s": seconds} | ask("describe")


def save_row(path: Path, row: Figures) -> None:
    """Replaces an earlier measurement of the same case, and keeps the others."""
    earlier = json.loads(path.read_text()) if path.exists() else []
    case = ("model", "size", "pixels", "device")
    others = [each for each in earlier if any(each.get(key) != row.get(key) for key in case)]
    path.write_text(json.dumps([*others, row], indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--torch-python", default=sys.executable, help="of an environment with PyTorch")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--parts", nargs="+", choices=(*PARTS, "gpu", "tiny"), default=PARTS)
    add("--batch", type=int, help="in place of each size's own, to suit a card")
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes longest")
    add("--no-inference", action="store_true", help="time the train step alone")
    add("--trace", action="store_true", help="keep a profile of one of our steps, for XProf")
    add("--turns", type=int, default=6, help="that each side gets for its train steps")
    add("--out", type=Path, default=Path("runs/bench"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    steps: list[Figures] = []
    scaling: list[Figures] = []

    def keep(name: str, rows: list[Figures], row: Figures) -> None:
        rows.append(row | machine)
        save_row(args.out / name, rows[-1])
        print(f"{name}: {row['model']}, {row['pixels']} px", file=sys.stderr)

    with worker.start("jax", sys.executable, {}) as ask_machine:
        machine = ask_machine("describe")
        for size in (part for part in args.parts if part != "scaling"):
            for model in args.models:
                job = make_job(model, size, machine)
                job["batch"] = args.batch or job["batch"]
                job["trace"] = str(args.out / f"trace-{model}-{size}")
                figures = against_twin(job, args, ask_machine)
                keep("step_time.json", steps, {"model": model, "size": size} | figures)
    for model in SCALED if "scaling" in args.parts else ():
        for pixels in (256, 512, 1024):
            figures = at_size(make_job(model, "cpu", machine), pixels)
            keep("scaling.json", scaling, {"model": model} | figures)
    print(tables.render(machine, steps, scaling))


if __name__ == "__main__":
    main()
