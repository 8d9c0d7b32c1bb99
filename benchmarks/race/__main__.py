"""For each seed, train our recipe, then give the peer the time that it took, or --peer-minutes.

Both start from an empty cache, so their times include preparing data and compiling. Keys are set
for both as --config.KEY=VALUE. A race that was stopped keeps its finished runs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
from etils import epath

import hst_jax
from benchmarks.race.table import Record, render
from hst_jax.evaluation import folders
from hst_jax.models import pretrained
from hst_jax.runs.folder import Run

PEER_WEIGHTS = "timm/resnet18.a1_in1k"


def run_cold(*command: str) -> float:
    """The command's seconds."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        subprocess.run(command, env=os.environ | {"HST_JAX_CACHE": cache}, check=True)
        return time.monotonic() - started


def run_ours(args: argparse.Namespace, settings: list[str], workdir: Path) -> Record:
    shutil.rmtree(workdir, ignore_errors=True)  # a resumed run's time would not count
    hst_jax_command = (sys.executable, "-m", "hst_jax")
    seconds = run_cold(*hst_jax_command, "train", f"--workdir={workdir}", *settings)
    run = Run(workdir)
    record: Record = {
        "seconds": seconds,
        "size": run.config()["data"]["size"],
        "steps": run.config()["train"]["steps"],
        "validation_dice": max(row.get("validation_dice", 0) for row in run.history()),
        "dice": {},
        "groups": {},
    }
    sets = {"test": []} | ({"unseen": [f"--data={args.unseen}"]} if args.unseen else {})
    for name, data in sets.items():
        # In a process of its own, so that this one never holds a GPU.
        out = epath.Path(workdir) / f"eval-{name}"
        command = (*hst_jax_command, "eval", f"--workdir={workdir}", f"--out={out}", *data)
        subprocess.run(command, check=True)
        rows = folders.read_rows(out, folders.read_metrics(out))
        record["dice"][name] = {row["id"]: row["dice"] for row in rows}
        record["groups"][name] = {row["id"]: row["group"] for row in rows}
    return record


def run_peer(args: argparse.Namespace, settings: list[str], seconds: float, out: Path) -> None:
    run_cold(
        *(args.torch_python, "-m", "benchmarks.race.peer", *settings),
        f"--config.data.size={args.peer_size}",
        f"--config.train.learning_rate={args.peer_rate}",
        f"--started={time.time()}",
        f"--seconds={seconds}",
        f"--platform={args.platform}",
        f"--out={out}",
        *([f"--unseen={args.unseen}"] if args.unseen else []),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--config", default="kvasir:best,cpu")
    add("--data", required=True, help="the config's data, already downloaded")
    add("--unseen", help="another labelled folder to score both on")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--peer-size", type=int, default=192)
    add("--peer-rate", type=float, default=7e-4)
    add("--peer-minutes", type=float, help="in place of the time that we took")
    add("--torch-python", default=sys.executable, help="of an environment with the peer")
    add("--out", type=Path, default=Path("runs/race"))
    args, overrides = parser.parse_known_args()
    shared = [f"--config={args.config}", f"--config.data.root={args.data}", *overrides]

    if args.unseen and not Path(args.unseen).exists():
        parser.error(f"there is no {args.unseen}")
    if len(set(args.seeds)) < len(args.seeds):
        parser.error("give each seed once")
    if args.peer_minutes is not None and args.peer_minutes <= 0:
        parser.error("--peer-minutes must be above 0")
    # The peer uses one GPU, so we do too.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    ask_jax = [sys.executable, "-c", "import jax; print(jax.default_backend(), end='')"]
    args.platform = subprocess.check_output(ask_jax, text=True)

    rules = {key: getattr(args, key) for key in ("platform", "unseen", "peer_size", "peer_rate")}
    rules["config"] = hst_jax.get_config(args.config, shared[1:]).to_dict()
    rules_file, rules_text = args.out / "rules.json", json.dumps(rules, indent=2)
    args.out.mkdir(parents=True, exist_ok=True)
    resuming = rules_file.exists() and rules_file.read_text() == rules_text
    if not resuming and any(args.out.iterdir()):
        parser.error(f"{args.out} holds another race, or other files. Give another --out.")
    rules_file.write_text(rules_text)
    # Downloads happen before any clock starts.
    if our_weights := rules["config"]["model"]["pretrained"]:
        pretrained.locate(our_weights)
    huggingface_hub.hf_hub_download(PEER_WEIGHTS, "model.safetensors")

    ours, peer = [], []
    for seed in args.seeds:
        settings = [*shared, f"--config.seed={seed}"]
        our_file, peer_file = (args.out / f"{side}-{seed}.json" for side in ("ours", "peer"))
        if not our_file.exists():
            peer_file.unlink(missing_ok=True)  # it was given another time
            our_file.write_text(json.dumps(run_ours(args, settings, args.out / f"ours-{seed}")))
        ours.append(json.loads(our_file.read_text()))
        seconds = ours[-1]["seconds"]
        if args.peer_minutes:
            seconds = 60 * args.peer_minutes
            peer_file = args.out / f"peer-{seed}-in-{args.peer_minutes:g}-minutes.json"
        if not peer_file.exists():
            run_peer(args, settings, seconds, peer_file)
        peer.append(json.loads(peer_file.read_text()))
    print(render(ours, peer))


if __name__ == "__main__":
    main()
