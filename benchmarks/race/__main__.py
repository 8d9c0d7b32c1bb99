"""Give each side the same cases and the same minutes, then print all results that --out holds.

Each run is a job with a record, so a race can be stopped, or run in parts. It uses the cores that
it may (`taskset` narrows them), and runs on other hardware are never compared. Other arguments,
as --config.KEY=VALUE, go to `hst-jax train`; those of the data hold for the peers too.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.race import table
from benchmarks.race.jobs import OurJob, PeerJob, hardware
from benchmarks.race.sets import Set, root_of
from benchmarks.race.settings import CANDIDATES, Settings, chosen
from benchmarks.race.speed import time_prediction
from hst_jax.errors import UserError


def race(args: argparse.Namespace, data: Set, machine: str, minutes: float, seed: int) -> None:
    is_volume = len(data.dataset.splits["train"][0].shape) == 3
    by_kind = CANDIDATES["Hippocampus" if is_volume else "Kvasir-SEG"]
    candidates = CANDIDATES.get(args.like or data.folder.name, by_kind)
    tried = [run for run in records(data.folder) if run["fingerprint"] == data.dataset.fingerprint]

    def peer(side: str, settings: Settings) -> PeerJob:
        return PeerJob(data, machine, side, settings, minutes, seed, args.torch_python)

    if args.tune:
        for side in args.sides:
            for settings in candidates.get(side, ()):
                peer(side, settings).finish(["validation"])
        return
    keys = {"config": data.config, "keys": data.keys}
    ours = OurJob(data, machine, "ours", keys, minutes, seed)
    peers = {side: peer(side, chosen(listed, tried)) for side, listed in candidates.items()}
    for side in [*args.sides, *["ours", "nnunet"] * args.speed]:
        peers.get(side, ours).finish(list(data.scored))
    if args.speed:
        time_prediction(ours, peers["nnunet"])


def records(folder: Path) -> list[table.Record]:
    return [json.loads(file.read_text()) for file in sorted(folder.rglob("record.json"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--data", type=Path, nargs="+", default=[], help="folders; with none, only the table")
    add("--sides", nargs="+", choices=table.NAMES, default=list(table.NAMES))
    add("--minutes", type=float, nargs="+", default=[15.0], help="each run's whole time")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--unseen", type=Path, help="another labelled folder to score all on")
    add("--config", default="custom", help="ours")
    add("--like", choices=CANDIDATES, help="the set whose settings the peers take on other data")
    add("--torch-python", default=sys.executable, help="of an environment with the peers")
    add("--out", type=Path, default=Path("runs/race"))
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tune", action="store_true", help="score each peer's candidates, on validation only")
    add("--speed", action="store_true", help="also time prediction against nnU-Net's")
    args, overrides = parser.parse_known_args()

    for path in filter(None, [*args.data, args.unseen]):
        if not path.exists():
            parser.error(f"there is no {path}")
    if min(args.minutes) <= 0:
        parser.error("--minutes must be above 0")
    # The peers use one GPU, so we do too.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    machine, unseen = args.data and hardware(), args.unseen and args.unseen.absolute()
    for path in args.data:
        folder = args.out.absolute() / path.resolve().name
        data = Set(folder, args.config, root_of(path.resolve(), folder), overrides, unseen)
        for seed, minutes in itertools.product(args.seeds, args.minutes):
            race(args, data, machine, minutes, seed)
    print(table.render(records(args.out)))


if __name__ == "__main__":
    try:
        main()
    except (UserError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
