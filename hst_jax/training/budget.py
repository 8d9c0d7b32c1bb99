"""`train.minutes`: from the time of a few steps to a step count, which the run then stores."""

import contextlib
import math
import time
from collections.abc import Collection, Generator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hst_jax import hosts
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.training.state import TrainState
from hst_jax.training.step import Batch, Step

MOST_TIMED = 1000
_TIMED_SECONDS = 3.0
_FEWEST_STEPS = 10
_USED = 0.93  # of the time; the rest is for the journal, saves and the end
_LEAST_TRAINING = 0.4  # of the budget, however long preparing and validating take
_VALIDATING = 0.08  # of the time, at most
_FEWEST_VALIDATIONS = 3  # beyond which slices are left out instead
_FEWEST_SLICES = 32


class Budget(NamedTuple):
    deadline: float  # by time.monotonic
    most_steps: float  # that the data is worth
    chosen: Collection[str] = ()  # the user's keys, which stay

    def fitted(
        self, settings: Settings, step_seconds: float, validation_seconds: float, slices: int
    ) -> Settings:
        """With the steps that fit, and as much validation, of so many slices, as is affordable."""
        times = [step_seconds, validation_seconds, time.monotonic() - self.deadline]
        step_seconds, validation_seconds, overdue = map(max, zip(*hosts.gather(times), strict=True))
        train = settings.train
        left = _USED * max(-overdue, least := _LEAST_TRAINING * 60 * train.minutes)
        affordable = _VALIDATING * left / validation_seconds
        validations, thinning = train.validations, 1
        if "train.validations" not in self.chosen:
            validations = min(validations, max(int(affordable), _FEWEST_VALIDATIONS))
        if "train.validation_stride" not in self.chosen:
            thinning = min(math.ceil(validations / affordable), max(slices // _FEWEST_SLICES, 1))
        validating = (validations + 2 * train.cleanup) * validation_seconds / thinning
        left = max(left - validating, _USED * least)
        steps = int(min(max(left / step_seconds, _FEWEST_STEPS), self.most_steps))
        say(f"A step takes {step_seconds:.3f} s.")
        if -overdue < least:
            say(
                f"Getting ready took {train.minutes + overdue / 60:.1f} of the {train.minutes:g} "
                f"minutes. Training still gets {least / 60:.1f}, so the command will take longer."
            )
        stride = train.validation_stride * thinning
        keys = {"steps": steps, "validations": validations, "validation_stride": stride}
        return settings.with_keys({f"train.{key}": value for key, value in keys.items()})


def check_one_length(settings: Settings, chosen: Collection[str]) -> None:
    if settings.train.minutes and (others := {"train.steps", "train.epochs"} & set(chosen)):
        raise UserError(f"train.minutes and {max(others)} each set the run's length. Keep one.")


def seconds_a_step(step: Step, state: TrainState, batches: Generator[Batch, None, None]) -> float:
    """On a copy of the state, with the loader at work. Every host takes as many steps."""
    state = jax.tree.map(jnp.copy, state)

    def timed(count: int) -> float:
        nonlocal state
        started = time.monotonic()
        for _ in range(count):
            state, _ = step(state, next(batches))
        jax.block_until_ready(state)
        return max(hosts.gather((time.monotonic() - started) / count))

    with contextlib.closing(batches):
        timed(2)  # takes memory, and fills the loader's queue
        return timed(min(math.ceil(_TIMED_SECONDS / timed(1)), MOST_TIMED - 3))
