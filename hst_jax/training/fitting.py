"""From a trainer and prepared data to a run's last step."""

import contextlib
import functools
from collections.abc import Collection, Mapping

import jax
import numpy as np

from hst_jax import hosts, sharding
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.data.dataset import Dataset
from hst_jax.data.pipeline import training_batches
from hst_jax.data.prepare import PreparedSplit
from hst_jax.data.sampling import Sampler
from hst_jax.runs.folder import Run
from hst_jax.training import budget
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.interrupts import Interrupts
from hst_jax.training.journal import Journal
from hst_jax.training.loop import Loop
from hst_jax.training.memory import GIB, compile_to_fit
from hst_jax.training.progress import Progress
from hst_jax.training.start import open_state, record
from hst_jax.training.state import TrainState
from hst_jax.training.step import Batch, Step, StepResult, Trainer
from hst_jax.training.validation import Validator


def fit(
    trainer: Trainer,
    settings: Settings,
    chosen: Collection[str],
    run: Run,
    dataset: Dataset,
    sources: Mapping[str, PreparedSplit],
    timed: budget.Budget | None,
) -> None:
    batch_size, plan = settings.train.batch_size, settings.full_plan
    validator = Validator(trainer, settings, sources["validation"], dataset.classes, run.path)
    checkpoints = Checkpoints(run.path, settings.checkpoint.keep, trainer.mesh)
    state = open_state(trainer, settings, run, checkpoints)
    sampler = Sampler(sources["train"], plan, settings.augment)
    batches_of = functools.partial(
        training_batches,
        sampler,
        settings.seed,
        batch_size,
        slots=sharding.host_slots(batch_size),
        place=functools.partial(sharding.place_batch, trainer.mesh),
    )
    if not timed:
        record(run, settings, chosen, dataset)
    start, step = int(state.step), trainer.step
    is_done = not timed and start >= hosts.gather(hosts.is_leader() and run.last_step())[0]
    if not is_done:
        like, _ = sampler.example(0, np.random.default_rng(0))
        shapes = trainer.abstract_batch(batch_size, like)
        trainer, compiled, *_ = compile_to_fit(trainer, shapes, settings.compute)
        step = _at_either_size(trainer, compiled)
        say(_describe_devices(trainer))
    if timed:

        def seconds(half_size_steps: int) -> float:
            trial = batches_of(range(budget.MOST_TIMED), half_size_steps=half_size_steps)
            return budget.seconds_a_step(step, state, trial)

        step_seconds = seconds(0)
        if share := settings.train.half_size:
            step_seconds += share * (seconds(budget.MOST_TIMED) - step_seconds)
        settings = timed.fitted(settings, step_seconds, *validator.cost(state))
        state, validator.settings = trainer.with_length(state, settings.train.steps), settings
        record(run, settings, chosen, dataset)
    parameters = sum(array.size for array in jax.tree.leaves(trainer.abstract_state.params))
    say(
        f"Training {settings.model.get('module', settings.model['name'])} ({parameters:,} "
        f"parameters) in {run.path}: {settings.train.steps} steps, batch {batch_size}, "
        f"{plan.shape[1]}x{plan.shape[0]} px."
    )

    steps = range(start, settings.train.steps)
    batches = batches_of(steps, half_size_steps=settings.train.half_size_steps)
    with (
        contextlib.closing(batches),
        Journal(run, start) as journal,
        Progress(settings, start) as progress,
        Interrupts(trainer.mesh) as interrupts,
        checkpoints,
    ):
        loop = Loop(step, settings, checkpoints, validator, journal, progress, interrupts)
        if not is_done:
            loop.run(state, batches)
        elif validator.best is None:  # a finished run that has lost its weights
            loop.validate(start, state)
    if settings.train.cleanup:
        validator.choose_cleanup()
    if memory := jax.local_devices()[0].memory_stats():
        say(f"Peak device memory: {memory['peak_bytes_in_use'] / GIB:.1f} GiB.")
    say(f"Finished. The best weights, of validation Dice {validator.best:.4f}, are in {run.path}.")


def _at_either_size(trainer: Trainer, compiled: Step) -> Step:
    """What fits at full size fits at half, which is compiled when it is first needed."""

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, StepResult]:
        is_full = batch["mask"].shape[1:] == trainer.image_shape[:2]
        return (compiled if is_full else trainer.step)(state, batch)

    return step


def _describe_devices(trainer: Trainer) -> str:
    return (
        f"Devices: {trainer.mesh.size} x {trainer.mesh.devices.flat[0].device_kind}, "
        f"{sharding.dtype_of(trainer.model)}, {trainer.sharding} sharding, "
        f"micro-batches: {trainer.micro_batches}, "
        f"rematerialisation: {'on' if getattr(trainer.model, 'remat', False) else 'off'}."
    )
