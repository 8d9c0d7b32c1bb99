"""A run's record of its steps: history.jsonl and TensorBoard events, written by one host."""

import math
import os
from typing import Any, Self

import tensorboardX

from hst_jax import hosts
from hst_jax.runs import Run


class Journal:
    def __init__(self, run: Run, start: int) -> None:
        """Rows past `start` are dropped: a resumed run takes those steps again."""
        self._run = run
        self._rows: list[dict[str, Any]] = []
        self._events = None
        if hosts.is_leader():
            self._rows = [row for row in run.history() if row["step"] <= start]
            self._events = tensorboardX.SummaryWriter(
                os.fspath(run.path), purge_step=start + 1, flush_secs=30
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events.close()

    def add(self, step: int, **values: float) -> None:
        if not self._rows or self._rows[-1]["step"] != step:
            self._rows.append({"step": step})
        # JSON has no NaN.
        self._rows[-1] |= {key: x if math.isfinite(x) else None for key, x in values.items()}
        self.plot(step, **values)

    def plot(self, step: int, **values: float) -> None:
        """For TensorBoard alone, which keeps timings out of the history."""
        for key, value in values.items():
            if self._events and math.isfinite(value):
                self._events.add_scalar(key, value, step)

    def save(self) -> None:
        with hosts.together():
            if hosts.is_leader():
                self._run.write_history(self._rows)
