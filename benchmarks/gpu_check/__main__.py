"""Prove this machine's GPU in named parts, and write one table of all that have run."""

import argparse
import importlib
import json
import os
import shutil
import site
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import pieces
from benchmarks.gpu_check.context import SHARING, CommandError, Context, Row

# Each part's function, imported only once the bundle's wheels are in place, and its other needs.
PARTS = {
    "correctness": ("correctness.run", ()),
    "bench": ("bench.run", ()),
    "paper": ("training.paper", ("data",)),
    "accuracy": ("training.accuracy", ("data", "weights")),
}
_RESUMABLE = ("bench", "accuracy")
_DESCRIBE = """import jax, json
device = jax.devices()[0]
print(json.dumps([device.platform, f"{device.device_kind}, JAX {jax.__version__}"]))"""


def use_wheels(bundle: Path, parent: Path) -> None:
    """They go into a folder of their own, so that the node's environment stays as it is."""
    wheels = pieces.unpack(bundle, "wheels", parent)
    if not (target := wheels / "site").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        subprocess.run([*pip, f"--target={target}", *wheels.glob("*.whl")], check=True)
    site.addsitedir(str(target))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(target), os.getenv("PYTHONPATH")]))


def run_part(name: str, device: str, args: argparse.Namespace) -> list[Row]:
    function, needs = PARTS[name]
    places = {"data": args.data, "weights": ""}
    if args.bundle:
        places |= {need: str(pieces.unpack(args.bundle, need, args.out)) for need in needs}
    folder = args.out / name
    mark = folder / "unfinished.txt"
    resumes = name in _RESUMABLE
    if not (resumes and mark.exists() and mark.read_text() == device):
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    mark.write_text(device)
    deadline = time.monotonic() + 60 * args.minutes
    context = Context(folder, args.small, deadline, torch_python=args.torch_python, **places)
    module, _, attribute = function.partition(".")
    rows: list[Row] = []
    try:
        for row in getattr(importlib.import_module(f"{__package__}.{module}"), attribute)(context):
            rows.append(row)
        mark.unlink()
    except TimeoutError as error:
        remedy = "run the part again" if resumes else "raise --minutes"
        rows.append(Row(str(error), f"stopped after {args.minutes:g} minutes: {remedy}", "FAILED"))
    except CommandError as error:
        print(error, file=sys.stderr)
        rows.append(Row("A command", str(error).split(" ends with")[0], "FAILED"))
    return rows


def write_table(out: Path, device: str) -> str:
    """Of every part that has run on this kind of device."""
    from hst_jax.evaluation.report.tables import Table

    rows = []
    for name in PARTS:
        path = out / f"{name}.json"
        if path.exists() and (part := json.loads(path.read_text()))["device"] == device:
            labels = [f"{name}, {part['seconds'] / 60:.1f} min"] + [""] * len(part["rows"])
            rows += [[label, *row] for label, row in zip(labels, part["rows"], strict=False)]
    table = Table(["Part", "Measure", device, "Verdict"], rows).render("markdown")
    (out / "table.md").write_text(table)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--bundle", type=Path, help="the folder that `make gpu-bundle` wrote")
    add("--data", default="", help="Kvasir-SEG's folder (default: the bundle's, or download it)")
    add("--small", action="store_true", help="rehearse with tiny models, on any device")
    add("--minutes", type=float, default=7.5, help="after which a part is stopped")
    add("--torch-python", default=sys.executable, help="of an environment with PyTorch")
    add("--out", type=Path, default=Path("runs/gpu-check"))
    args = parser.parse_args()

    args.out = (args.out / "small" if args.small else args.out).resolve()
    args.out.mkdir(parents=True, exist_ok=True)
    # The table is about one card.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    described = subprocess.check_output([sys.executable, "-c", _DESCRIBE], env=os.environ | SHARING)
    platform, device = json.loads(described.splitlines()[-1])
    if platform != "gpu" and not args.small:
        sys.exit("JAX sees no GPU. Install the `cuda` extra, or rehearse with ARGS=--small.")
    if args.small:  # nearly all of a tiny model's time would go into optimising its code
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    if args.bundle:
        use_wheels(args.bundle, args.out)

    failed = False
    for name in args.parts:
        print(f"Running {name}. Its logs are in {args.out / name}.", flush=True)
        started = time.monotonic()
        rows = run_part(name, device, args)
        part = {"device": device, "seconds": time.monotonic() - started, "rows": rows}
        (args.out / f"{name}.json").write_text(json.dumps(part, indent=1))
        failed |= any(row.verdict == "FAILED" for row in rows)
    print(write_table(args.out, device))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
