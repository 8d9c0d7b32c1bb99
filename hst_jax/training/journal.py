"""A run's record of its steps: history.jsonl and TensorBoard events, written by one host."""

import contextlib
import math
import os
import time
import uuid
from typing import Any, Self

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from hst_jax import hosts
from hst_jax.runs.folder import Run

_FLUSH_SECONDS = 30
_LEAST_GAIN = 0.001
_LEAST_DICE = 0.1


class Journal:
    def __init__(self, run: Run, start: int) -> None:
        """Rows past `start` are dropped: a resumed run takes those steps again."""
        self._run = run
        self._rows: list[dict[str, Any]] = []
        self._events = None
        self._flushed = time.monotonic()
        if hosts.is_leader():
            self._rows = [row for row in run.history() if row["step"] <= start]
            # Not SummaryWriter: its thread dies on a full disk, and its queue then blocks for ever.
            self._events = EventsWriter(os.fspath(run.path / "events"), f".{uuid.uuid4().hex[:6]}")
            self._write(step=start + 1, session_log=SessionLog(status=SessionLog.START))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._events:
            with contextlib.suppress(OSError):  # it would hide the error that ended the run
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
            if math.isfinite(value):
                self._write(step=step, summary=scalar(key, value))

    def steps_without_gain(self) -> int:
        """Since validation last rose. A model that has yet to find anything is not flat."""
        best, risen = 0.0, 0
        for row in self._rows:
            dice = row.get("validation_dice")
            if dice is not None and (dice >= best + _LEAST_GAIN or best < _LEAST_DICE):
                best, risen = max(best, dice), row["step"]
        return hosts.gather(self._rows[-1]["step"] - risen if self._rows else 0)[0]

    def save(self) -> None:
        with hosts.together():
            if hosts.is_leader():
                self._run.write_history(self._rows)

    def _write(self, **fields: Any) -> None:
        if self._events:
            self._events.write_event(Event(wall_time=time.time(), **fields))
            if time.monotonic() - self._flushed > _FLUSH_SECONDS:
                self._events.flush()
                self._flushed = time.monotonic()
