"""What the parts share: where things lie, how commands run, and what a result looks like."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# JAX would otherwise give the first process nearly all of the card.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_GRACE_SECONDS = 25


class Row(NamedTuple):
    measure: str
    result: str
    verdict: str = ""


def required(holds: bool) -> str:
    return "passed" if holds else "FAILED"


def aimed(holds: bool, aim: str) -> str:
    return f"{'meets' if holds else 'misses'} {aim}"


class CommandError(Exception):
    """It has the end of the command's log."""


@dataclasses.dataclass(frozen=True)
class Context:
    folder: Path  # the part's own
    small: bool  # a rehearsal
    deadline: float  # of time.monotonic
    data: str  # Kvasir-SEG's folder; empty: download it
    weights: str  # Swin-T's file; empty: download it
    torch_python: str

    def log(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def start(
        self, name: str, module: str, *arguments: object, env: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        """Its output is added to the log of that name."""
        with self.log(name).open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", module, *map(str, arguments)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
            )

    def run(
        self, name: str, module: str, *arguments: object, env: Mapping[str, str] | None = None
    ) -> str:
        """The whole log. At the deadline the command gets SIGTERM, and this raises TimeoutError."""
        with self.start(name, module, *arguments, env=env) as process:
            try:
                process.wait(max(self.deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.terminate()  # a run saves, and a benchmark's workers end with their pipes
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
                process.kill()
                raise TimeoutError(name) from None
        text = self.log(name).read_text(errors="replace")
        if process.returncode:
            raise CommandError(f"{self.log(name)} ends with:\n{text[-1500:]}")
        return text
