"""One side's run on one set, with a record on disk that each finished stage adds to."""

import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from etils import epath

import hst_jax
from benchmarks.race import nnunet_files
from benchmarks.race.sets import Set
from hst_jax.data.groups import public_names
from hst_jax.data.store import digest_of, recall, remember
from hst_jax.evaluation import folders
from hst_jax.models import hub, pretrained
from hst_jax.parallel import usable_cores
from hst_jax.runs.folder import Run

Record = dict[str, Any]  # "dice" and "groups" are {part: {case id: value}}

HST_JAX = (sys.executable, "-m", "hst_jax")
UNET_WEIGHTS = "timm/resnet18.a1_in1k"
_TERMS = ("hardware", "side", "settings", "minutes", "seed")
_PEER_VARIABLES = (
    "HF_HUB_OFFLINE=1",
    "nnUNet_wandb_enabled=0",
    "MALLOC_MMAP_MAX_=0",  # glibc keeps freed memory, as it does in our training
    f"MALLOC_TRIM_THRESHOLD_={2**40}",
)


@dataclasses.dataclass(frozen=True)
class Job:
    data: Set
    hardware: str
    side: str
    settings: dict[str, Any]
    minutes: float
    seed: int

    @property
    def folder(self) -> Path:
        """Other settings or data make another job. Other code does not: delete the folder."""
        digest = digest_of(self.settings, self.data.dataset.fingerprint)[:6]
        name = f"{self.side}-{digest}-{self.minutes:g}min-seed{self.seed}"
        return self.data.folder / self.hardware.replace(" ", "-") / name

    def record(self) -> Record:
        return recall(self.folder / "record.json")

    def add(self, **entries: Any) -> None:
        remember(self.folder / "record.json", self.record() | entries)

    def finish(self, parts: Sequence[str]) -> None:
        """Train and score what is missing. An unfinished training starts anew, for its clock."""
        if not self.record():
            print(f"\nTraining {self.folder}", flush=True)
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            terms = {key: getattr(self, key) for key in _TERMS}
            data = {"set": self.data.folder.name, "fingerprint": self.data.dataset.fingerprint}
            self.add(**data, **terms, **self.train(), dice={}, groups={})
        for part in parts:
            if part not in (record := self.record())["dice"]:
                groups = public_names({case.id: case.group for case in self.data.scored[part]})
                dice = record["dice"] | {part: self.score(part)}
                self.add(dice=dice, groups=record["groups"] | {part: groups})

    def train(self) -> Record:
        """Its `seconds` and `steps`."""
        raise NotImplementedError

    def score(self, part: str) -> dict[str, float]:
        raise NotImplementedError


class OurJob(Job):
    def train(self) -> Record:
        data = self.data
        named = hst_jax.get_config(data.config, data.arguments).model.get("pretrained")
        for weights in filter(None, {named, *hub.HASHES}):  # whichever the plan may choose
            pretrained.locate(weights)
        keys = [
            *data.arguments,
            f"--config.seed={self.seed}",
            f"--config.train.minutes={self.minutes}",
        ]
        seconds = _cold(*HST_JAX, "train", f"--config={data.config}", self.workdir, *keys)
        return {"seconds": seconds, "steps": Run(self.folder / "run").history()[-1]["step"]}

    def score(self, part: str) -> dict[str, float]:
        cases = f"--data={self.data.unseen}" if part.startswith("unseen") else f"--split={part}"
        out = epath.Path(self.folder / f"eval-{part.replace(' ', '-')}")
        timed(*HST_JAX, "eval", self.workdir, cases, f"--out={out}")
        return {row["id"]: row["dice"] for row in folders.read_rows(out, folders.read_metrics(out))}

    @property
    def workdir(self) -> str:
        return f"--workdir={self.folder / 'run'}"


@dataclasses.dataclass(frozen=True)
class PeerJob(Job):
    python: str  # of the peers' environment

    def train(self) -> Record:
        """Neither our audit nor the copy into nnU-Net's layout is on a peer's clock."""
        if self.side == "unet":
            huggingface_hub.hf_hub_download(UNET_WEIGHTS, "model.safetensors")
            cases = self.data.dataset
        else:
            cases = nnunet_files.training_folder(self.data)
        deadline = time.time() + 60 * self.minutes
        seconds = _cold(*self.command("train", cases, self.seed, deadline))
        return {"seconds": seconds, **self.answer()}

    def score(self, part: str, *options: Any) -> dict[str, float]:
        files = [nnunet_files.images_folder(self.data, part)] if self.side == "nnunet" else []
        timed(*self.command("score", self.data.scored[part], *files, *options))
        return self.answer()

    def command(self, function: str, *arguments: Any) -> list[str]:
        """What calls this function of the peer's module, in the peers' environment."""
        call = self.side, function, self.settings, arguments, self.hardware == "a GPU"
        (self.folder / "call.pickle").write_bytes(pickle.dumps(call))
        threads = [f"nnUNet_{name}={usable_cores()}" for name in ("def_n_proc", "n_proc_DA")]
        program = self.python, "-m", "benchmarks.race.peer", str(self.folder)
        return ["env", *_PEER_VARIABLES, *threads, *program]

    def answer(self) -> dict[str, Any]:
        return json.loads((self.folder / "answer.json").read_text())


def hardware() -> str:
    """Asked in a process of its own, so that this one never holds a GPU."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend(), end='')"]
    if subprocess.check_output(ask, text=True) == "gpu":
        return "a GPU"
    return f"{usable_cores()} core{'s' * (usable_cores() > 1)}"


def timed(*command: str, **variables: str) -> float:
    """The command's seconds. It may use every core that this process may."""
    variables["OMP_NUM_THREADS"] = str(usable_cores())
    started = time.monotonic()
    subprocess.run(command, env=os.environ | variables, check=True)
    return time.monotonic() - started


def _cold(*command: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return timed(*command, HST_JAX_CACHE=cache)
