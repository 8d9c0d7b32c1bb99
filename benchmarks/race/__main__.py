"""Give each side the same cases and the same minutes, then print all results that --out holds.

Each run is a job with a record, so a race can be stopped, or run in parts. It uses the cores that
it may (`taskset` narrows them), and runs on other hardware are never compared. Other arguments,
as --config.KEY=VALUE, go to `hst-jax train`; those of the data hold for the peers too.
"""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.race import table
from benchmarks.race.jobs import Job, OurJob, PeerJob, hardware
from benchmarks.race.sets import Set, root_of
from benchmarks.race.settings import CANDIDATES
from benchmarks.race.speed import time_prediction
from hst_jax.metrics import mean_over_cases


def chosen(candidates: Sequence[PeerJob], budgets: Sequence[float]) -> PeerJob:
    """The best on validation at the longest budget that all have run with; or else the first."""
    for minutes in sorted(budgets, reverse=True):
        jobs = (dataclasses.replace(job, minutes=minutes, seed=0) for job in candidates)
        scores = [job.record().get("dice", {}).get("validation") for job in jobs]
        if all(scores):
            means = [mean_over_cases(each.values(), default=0) for each in scores]
            return candidates[means.index(max(means))]
    return candidates[0]


def race(args: argparse.Namespace, data: Set, machine: str, minutes: float, seed: int) -> None:
    is_volume = len(data.dataset.splits["train"][0].shape) == 3
    like = args.like or data.folder.name
    by_side = CANDIDATES.get(like, CANDIDATES["Hippocampus" if is_volume else "Kvasir-SEG"])
    budgets = {record["minutes"] for record in records(data.folder)}
    keys = {"config": data.config, "keys": data.keys[1:]}  # the first says where the data lies
    jobs: dict[str, list[Job]] = {"ours": [OurJob(data, machine, "ours", keys, minutes, seed)]}
    for side, listed in by_side.items():
        settings = map(dataclasses.asdict, listed)
        peers = [
            PeerJob(data, machine, side, s, minutes, seed, args.torch_python) for s in settings
        ]
        jobs[side] = peers if args.tune else [chosen(peers, budgets)]
    for side in args.sides:
        for job in jobs[side]:
            job.finish(["validation"] if args.tune else list(data.scored))
    if args.speed:
        (ours,), (peer,) = jobs["ours"], jobs["nnunet"]
        for job in (ours, peer):
            job.finish(["test"])
        time_prediction(ours, peer)


def records(folder: Path) -> list[table.Record]:
    return [json.loads(file.read_text()) for file in sorted(folder.glob("**/record.json"))]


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
    if args.tune:
        args.sides, args.seeds = [side for side in args.sides if side != "ours"], [0]
    # The peers use one GPU, so we do too.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    machine, unseen = args.data and hardware(), args.unseen and args.unseen.absolute()
    for path in args.data:
        folder = args.out.absolute() / path.resolve().name
        root = root_of(path.resolve(), folder)
        data = Set(folder, args.config, [f"--config.data.root={root}", *overrides], unseen)
        for seed, minutes in itertools.product(args.seeds, args.minutes):
            race(args, data, machine, minutes, seed)
    print(table.render(records(args.out)))


if __name__ == "__main__":
    main()
