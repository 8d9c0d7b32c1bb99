"""Showing a run's progress: a bar in terminals and notebooks, plain lines elsewhere."""

import collections
import datetime
import statistics
import time
from typing import Self

import jax
import rich.progress

from hst_jax.config.settings import Settings
from hst_jax.console import console, has_live_display, say

_DAY = 24 * 3600
_FULL_SIZE_COST = 4  # in steps at half the size


class Progress:
    def __init__(self, settings: Settings, start: int) -> None:
        self._settings = settings
        self._start = start
        self._advised = False
        self._durations: collections.deque[float] = collections.deque(maxlen=50)
        self._waits: collections.deque[float] = collections.deque(maxlen=50)
        self._clock = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}"),
            console=console,
            disable=not has_live_display(),
        )
        self._task = self._bar.add_task("starting", total=settings.train.steps, completed=start)

    def __enter__(self) -> Self:
        if has_live_display():
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if has_live_display():
            self._bar.stop()

    def update(self, step: int, loss: float, waited: float) -> dict[str, float]:
        """Note a finished step that waited so many seconds for data. Returns the rates shown."""
        train, now = self._settings.train, time.monotonic()
        done = step - self._start
        line, rates = f"step {step}/{train.steps}  loss {loss:.4f}", {}
        if step == train.half_size_steps + 1:
            self._durations.clear()
            self._waits.clear()
        if done > 1:  # the first step fills the loader's queue
            self._durations.append(now - self._clock)
            self._waits.append(waited)
            # The median leaves out the steps that followed a validation or a save.
            seconds = max(statistics.median(self._durations), 1e-6)
            left = seconds * (train.steps - step)
            if step <= train.half_size_steps:
                left += seconds * (_FULL_SIZE_COST - 1) * (train.steps - train.half_size_steps)
            speed = train.batch_size / seconds
            rates = {
                "images_per_second": speed,
                "data_wait_share": sum(self._waits) / max(sum(self._durations), 1e-6),
            }
            line += (
                f"  {speed:{'.3g' if speed < 100 else '.0f'}} images/s"
                f"  {datetime.timedelta(seconds=round(left))} left"
                f"  data wait {rates['data_wait_share']:.1%}"
            )
            if left > _DAY and not self._advised and sum(self._durations) > 5:
                self._advised = True
                say(_slow_run_advice(left))
        self._clock = now
        self._bar.update(self._task, completed=step, description=line)
        due = done <= 2 or step % self._settings.log.every_steps == 0 or step == train.steps
        if due and not has_live_display():
            say(line)
        return rates


def _slow_run_advice(seconds: float) -> str:
    return (
        f"At this speed the run will take {seconds / _DAY:.1f} days on this hardware "
        f"({jax.devices()[0].device_kind}). The `cpu` preset takes about 15 minutes on two cores, "
        "and `gpu` suits one GPU: add it to the config, as in --config=configs/kvasir.py:cpu."
    )
