"""From a config and a folder to a trained run."""

import contextlib
import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from hst_jax import hosts, sharding
from hst_jax.allocator import start_devices
from hst_jax.config.checks import check_config
from hst_jax.config.data import DataSettings
from hst_jax.console import say
from hst_jax.data.augment import Augmentation
from hst_jax.data.dataset import Dataset, load_dataset
from hst_jax.data.pipeline import training_batches
from hst_jax.data.prepare import prepare
from hst_jax.errors import UserError
from hst_jax.io.writing import is_remote
from hst_jax.models.registry import build_model
from hst_jax.runs.folder import Run, default_workdir
from hst_jax.runs.lock import exclusive
from hst_jax.runs.weights import FILE_NAME
from hst_jax.training import identity
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.interrupts import Interrupts
from hst_jax.training.journal import Journal
from hst_jax.training.loop import Loop
from hst_jax.training.memory import GIB, check_batch_divides, make_trainer
from hst_jax.training.progress import Progress
from hst_jax.training.start import first_state, starting_arrays
from hst_jax.training.state import TrainState
from hst_jax.training.step import Trainer
from hst_jax.training.validation import Validator


def train(config: ConfigDict, workdir: epath.PathLike | None = None) -> None:
    """Train to the config's last step, resuming if the folder holds this run already."""
    devices = start_devices()
    config = copy.deepcopy(config)
    run = Run(workdir or default_workdir(config))
    resuming = identity.holds_results(run)
    if resuming:
        identity.keep_pod_recipe(run, config)
    check_config(config)
    settings = DataSettings(**config.data.to_dict())
    build_model(config.model.to_dict(), classes=2)  # checks the model's keys
    check_batch_divides(config, len(devices), resuming)
    sharding.enable_compilation_cache()

    with hosts.leader_first():
        dataset = load_dataset(settings)
    if not config.train.steps:
        images = config.train.epochs * len(dataset.splits["train"])
        config.train.steps = math.ceil(images / config.train.batch_size)
    if config.data.root and not is_remote(config.data.root):
        # Evaluation finds the data from any working directory.
        config.data.root = str(epath.Path(config.data.root).expanduser().resolve())

    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_leader():
                stack.enter_context(exclusive(run.path))
            if identity.holds_results(run):  # asked again, now that no other run can write
                identity.check_same_run(run, config, dataset)
        if hosts.gather(hosts.is_leader() and _only_weights_are_left(run))[0]:
            say(f"{run.path} has finished already.")
            return
        with hosts.leader_first():
            sources = prepare(dataset, settings)
        trainer = make_trainer(config, dataset.classes.count, sharding.global_mesh())
        say(_describe(trainer, run))
        try:
            _fit(trainer, run, dataset, sources)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise UserError(
                f"The device ran out of memory with {trainer.micro_batches} micro-batches. "
                "Run again with a higher compute.micro_batches, with compute.remat=on, or with a "
                "compute.memory_gib below the device's."
            ) from error


def _only_weights_are_left(run: Run) -> bool:
    """A finished run whose checkpoints were deleted to save space must not start again."""
    checkpoints = run.path / "checkpoints"
    has_checkpoints = checkpoints.exists() and any(checkpoints.iterdir())
    return not has_checkpoints and run.finished() and (run.path / FILE_NAME).exists()


def _fit(trainer: Trainer, run: Run, dataset: Dataset, sources: Mapping[str, Any]) -> None:
    config = trainer.config
    checkpoints = Checkpoints(run.path, config.checkpoint.keep, trainer.mesh)
    state = _open_state(trainer, run, dataset, checkpoints)
    start = int(state.step)
    validator = Validator(trainer, sources["validation"], dataset.classes, run.path)
    batches = training_batches(
        sources["train"],
        Augmentation(**config.augment),
        config.seed,
        config.train.batch_size,
        range(start, config.train.steps),
        sharding.host_slots(config.train.batch_size),
        functools.partial(sharding.place_batch, trainer.mesh),
    )
    with (
        contextlib.closing(batches),
        Journal(run, start) as journal,
        Progress(config, start) as progress,
        Interrupts(trainer.mesh) as interrupts,
        checkpoints,  # last, so that a signal waits for the last save too
    ):
        loop = Loop(trainer, checkpoints, validator, journal, progress, interrupts)
        if start < config.train.steps:
            loop.run(state, batches)
        elif validator.best is None:  # a finished run that has lost its weights
            loop.validate(start, state)
    if memory := jax.local_devices()[0].memory_stats():
        say(f"Peak device memory: {memory['peak_bytes_in_use'] / GIB:.1f} GiB.")
    say(f"Finished. The best weights, of validation Dice {validator.best:.4f}, are in {run.path}.")


def _open_state(
    trainer: Trainer, run: Run, dataset: Dataset, checkpoints: Checkpoints
) -> TrainState:
    state = checkpoints.restore_latest(trainer.abstract_state)
    if state is not None:
        say(f"resumed from step {int(state.step)}")
        with hosts.together():
            if hosts.is_leader():
                run.update_data_root(trainer.config.data.root)
        return state
    given = starting_arrays(trainer)
    with hosts.together():
        if hosts.is_leader():
            identity.record(run, trainer.config, dataset)
    if not all(hosts.gather(run.is_readable())):
        raise UserError(f"Not every host sees {run.path}. Give a --workdir that all hosts share.")
    return first_state(trainer, given)


def _describe(trainer: Trainer, run: Run) -> str:
    config, mesh = trainer.config, trainer.mesh
    parameters = sum(array.size for array in jax.tree.leaves(trainer.abstract_state.params))
    return (
        f"Training {config.model.name} ({parameters:,} parameters) in {run.path}: "
        f"{config.train.steps} steps, batch {config.train.batch_size}, {config.data.size} px.\n"
        f"Devices: {mesh.size} x {mesh.devices.flat[0].device_kind}, {trainer.model.dtype}, "
        f"{config.compute.sharding} sharding, micro-batches: {trainer.micro_batches}, "
        f"rematerialisation: {'on' if trainer.model.remat else 'off'}."
    )
