"""The loop around the train step: feeding it, validating, saving and stopping."""

import dataclasses
import math
import time
from collections.abc import Iterator

import jax

from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.runs.folder import SPARED
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.interrupts import Interrupts, stop_for
from hst_jax.training.journal import Journal
from hst_jax.training.progress import Progress
from hst_jax.training.state import TrainState
from hst_jax.training.step import Batch, Step, StepResult
from hst_jax.training.validation import Validator

MOST_SKIPPED = 5  # non-finite steps in a row


@dataclasses.dataclass
class Loop:
    step: Step
    settings: Settings
    checkpoints: Checkpoints
    validator: Validator
    journal: Journal
    progress: Progress
    interrupts: Interrupts

    def run(self, state: TrainState, batches: Iterator[Batch]) -> None:
        last, count = self.settings.train.steps, self.settings.train.validations
        validated = {math.ceil(last * i / count) for i in range(1, count + 1)}
        pending: list[tuple[int, StepResult, jax.Array, float]] = []

        for step in range(int(state.step) + 1, last + 1):
            asked = time.monotonic()
            batch = next(batches)
            waited = time.monotonic() - asked
            state, result = self.step(state, batch)
            pending.append((step, result, self.interrupts.poll(), waited))

            # Results are read one step late, so that the devices never wait for the host.
            signal = self._read(*pending.pop(0)) if len(pending) > 1 else 0
            due = step % self.settings.checkpoint.every_steps == 0 or step == last
            if not (signal or due or step in validated):
                continue
            signal = self._read(*pending.pop())
            if step in validated:
                self.validate(step, state)
            is_flat = step in validated and step < last and self._is_flat(step)
            if is_flat:
                self.journal.add(step, **{SPARED: last - step})
            # The history goes first, so that it always reaches the newest checkpoint.
            self.journal.save()
            if signal or due or is_flat:
                self.checkpoints.save(step, state)
            if is_flat:
                say(f"Validation has long been flat, so the run ends at step {step} of {last}.")
                return
            if signal and step < last:
                self.checkpoints.wait()
                say(f"Stopped, with step {step} saved. Run the same command again to resume.")
                raise stop_for(signal)

    def validate(self, step: int, state: TrainState) -> None:
        dice = self.validator.validate(step, state)
        self.journal.add(step, validation_dice=dice)
        say(f"step {step}  validation Dice {dice:.4f}  (best {self.validator.best:.4f})")

    def _is_flat(self, step: int) -> bool:
        """By the history alone, so that a resumed run ends where an unbroken one does."""
        train = self.settings.train
        # Validation is at full size, so it says little until training is too.
        waited = min(self.journal.steps_without_gain(), step - train.half_size_steps)
        return 0 < train.patience * train.steps <= waited

    def _read(self, step: int, result: StepResult, signal: jax.Array, waited: float) -> int:
        """Record a step's result. Returns the signal that had arrived by then, or 0."""
        result, received = jax.device_get((result, signal))  # the copies overlap
        loss, gradient_norm = float(result.loss), float(result.gradient_norm)
        self.journal.add(step, loss=loss, gradient_norm=gradient_norm)
        self.journal.plot(step, **self.progress.update(step, loss, waited))
        if not result.applied:
            skipped = int(result.skipped)
            cause = f"the loss is {loss:.3g} and the gradient's norm {gradient_norm:.3g}"
            say(f"step {step} was skipped: {cause}.")
            if skipped >= min(MOST_SKIPPED, max(self.settings.train.steps - 1, 1)):
                raise UserError(
                    f"Training diverged: {skipped} steps in a row were non-finite ({cause}). "
                    "None of them reached the weights.\nStart again in another --workdir with a "
                    "lower train.learning_rate, or with compute.precision=float32."
                )
        return int(received)
