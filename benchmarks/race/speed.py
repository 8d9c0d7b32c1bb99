"""`hst-jax predict` against nnU-Net's predictor without mirroring, on the same files."""

import shutil
import statistics
import tempfile
from pathlib import Path

from benchmarks.race import nnunet_files
from benchmarks.race.jobs import HST_JAX, OurJob, PeerJob, timed

_ROUNDS = 3


def time_prediction(ours: OurJob, peer: PeerJob) -> None:
    """Add to our record each whole command's seconds, for all test cases and for one.

    Their difference leaves out starting, loading and compiling.
    """
    known = ours.record().get("speed", {})
    if peer.folder.name in known:
        return
    every = nnunet_files.images_folder(ours.data, "test")

    def once(side: str, images: Path) -> float:
        with tempfile.TemporaryDirectory() as out:
            if side == "nnunet":
                return timed(*peer.command("predict", images, Path(out), False))
            return timed(*HST_JAX, "predict", ours.workdir, f"--images={images}", f"--out={out}")

    with tempfile.TemporaryDirectory() as one:
        for file in every.glob("case000000_*"):
            shutil.copy(file, one)
        once("ours", Path(one))  # fills the cache of compiled programs
        folders = {"all": every, "one": Path(one)}
        turns = [(side, cases) for cases in folders for side in ("ours", "nnunet")]
        rounds = [[once(side, folders[cases]) for side, cases in turns] for _ in range(_ROUNDS)]
    speed = {
        "ours": {"dice": ours.record()["dice"]["test"]},
        "nnunet": {"dice": peer.score("test", False)},
    }
    for (side, cases), seconds in zip(turns, zip(*rounds, strict=True), strict=True):
        speed[side][cases] = statistics.median(seconds)
    ours.add(speed=known | {peer.folder.name: speed})
