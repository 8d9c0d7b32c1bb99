"""From a config and a folder to a trained run."""

import contextlib
import functools
import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from hst_jax import hosts, sharding
from hst_jax.allocator import start_devices
from hst_jax.config.checks import checked_settings
from hst_jax.config.experiment import chosen_keys
from hst_jax.config.hardware import open_keys
from hst_jax.config.overrides import apply_overrides
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.data.dataset import Dataset, load_dataset
from hst_jax.data.pipeline import training_batches
from hst_jax.data.prepare import PreparedSplit, prepare
from hst_jax.data.sampling import Sampler
from hst_jax.errors import UserError
from hst_jax.io.writing import is_remote
from hst_jax.losses import Loss
from hst_jax.models.registry import build_model, spec_of
from hst_jax.runs.folder import Run, default_workdir
from hst_jax.runs.lock import exclusive
from hst_jax.runs.weights import FILE_NAME
from hst_jax.training import budget, identity, recipe, resuming
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.interrupts import Interrupts
from hst_jax.training.journal import Journal
from hst_jax.training.loop import Loop
from hst_jax.training.memory import GIB, check_batch_divides, compile_to_fit, is_out_of_memory
from hst_jax.training.planning import planned
from hst_jax.training.progress import Progress
from hst_jax.training.start import open_state, record
from hst_jax.training.step import Trainer
from hst_jax.training.validation import Validator


def train(
    config: ConfigDict,
    workdir: epath.PathLike | None = None,
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
) -> None:
    """Train to the config's last step, resuming if the folder holds this run already.

    Args:
        config: from `get_config`.
        workdir: the run's folder; by default runs/<config and presets>.
        model: a Linen module in place of the config's, from images in [0, 1] to logits of
            their size. If its call names `train`, that is True while training.
        loss: in place of the config's, from logits (b, h, w, k) and uint8 labels (b, h, w) to
            one number for each image, or one for the batch.
            If it names `ignore`, that gets the label of the pixels that count for nothing.
    """
    start_devices()
    settings = checked_settings(config.to_dict())
    run = Run(workdir or default_workdir(settings))
    still_open = open_keys(config)
    _train(run, settings, chosen_keys(settings, still_open), still_open, model, loss)


def resume(
    workdir: epath.PathLike,
    overrides: Sequence[str] = (),
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
) -> None:
    """Go on with a run, by the settings that it stored.

    Args:
        workdir: the run's folder.
        overrides: as on the command line. `--config.train.steps=N` extends the run.
        model, loss: needed again if the run had its own.
    """
    start_devices()
    run = Run(workdir)
    stored = run.settings()
    config = ConfigDict(stored.to_dict()).lock()
    apply_overrides(config, overrides)
    settings = checked_settings(config.to_dict())
    chosen = resuming.differing_keys(stored, settings)
    if not identity.holds_results(run):  # it starts anew, as the same command
        chosen += run.command().get("chosen", [])
    _train(run, settings, chosen, (), model, loss, from_folder=True)


def _train(
    run: Run,
    settings: Settings,
    chosen: Collection[str],
    still_open: Collection[str],
    model: nn.Module | None,
    loss: Loss | None,
    from_folder: bool = False,
) -> None:
    started = time.monotonic()
    own: dict[str, Any] = {"model": spec_of(model)} if model is not None else {}
    own |= {"train.loss": recipe.name_of_loss(loss)} if loss is not None else {}
    settings = settings.with_keys(own)
    chosen = {*chosen, *(key for key in settings.flat() if key.startswith(tuple(own)))}
    still_open = {key for key in still_open if not key.startswith(tuple(own))}
    is_resumed = identity.holds_results(run)
    if is_resumed:
        settings = resuming.settings_to_resume(run, settings, chosen, still_open, from_folder)
    elif not from_folder:
        budget.check_one_length(settings, chosen)
    is_planned = bool(still_open) and not is_resumed
    if not is_planned:  # so that mistakes show before any data is read
        _check(settings, model, is_resumed)
    can_ignore = recipe.can_ignore(recipe.named_loss(settings.train.loss, loss))
    sharding.enable_compilation_cache()

    with hosts.leader_first():
        dataset = identity.own_data(run, settings) if is_resumed else load_dataset(settings.data)
    if dataset.classes.ignore and not can_ignore:
        raise UserError("The masks have pixels to ignore, so the loss needs an argument `ignore`.")
    if is_planned:
        settings = planned(settings, still_open, dataset).settings
        _check(settings, model, is_resumed)
    resolved: dict[str, Any] = {"train.steps": settings.train.length(len(dataset.splits["train"]))}
    timed = None
    if settings.train.minutes and not (is_resumed or from_folder):
        most = resolved["train.steps"] if "train.steps" in still_open else math.inf
        timed = budget.Budget(started + 60 * settings.train.minutes, most)
    if settings.data.root and not is_remote(settings.data.root):
        # Evaluation finds the data from any working directory.
        resolved["data.root"] = str(epath.Path(settings.data.root).expanduser().resolve())
    settings = settings.with_keys(resolved)

    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_leader():
                stack.enter_context(exclusive(run.path))
            if identity.holds_results(run):  # asked again, now that no other run can write
                resuming.check_same_settings(run, settings, may_extend=is_resumed)
                identity.check_same_inputs(run, settings, dataset)
        if hosts.gather(hosts.is_leader() and _only_weights_are_left(run))[0]:
            if settings.train.steps > run.settings().train.steps:
                raise UserError(
                    f"{run.path} has no checkpoints left, so it cannot be extended. Start from "
                    f"its weights in another --workdir, with --config.init_from={run.path}."
                )
            say(f"{run.path} has finished already.")
            return
        with hosts.leader_first():
            sources = prepare(dataset, settings.data, settings.full_plan)
        classes = dataset.classes.count
        trainer = recipe.make_trainer(settings, classes, sharding.global_mesh(), model, loss)
        try:
            _fit(trainer, settings, chosen, run, dataset, sources, timed)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                "The device ran out of memory. Run again with a higher compute.micro_batches, "
                "with compute.remat=on, or with a compute.memory_gib below the device's."
            ) from error


def _check(settings: Settings, model: nn.Module | None, is_resumed: bool) -> None:
    build_model(settings.model, classes=2, own=model)
    check_batch_divides(settings, jax.device_count(), is_resumed)


def _only_weights_are_left(run: Run) -> bool:
    """A finished run whose checkpoints were deleted to save space must not start again."""
    checkpoints = run.path / "checkpoints"
    has_checkpoints = checkpoints.exists() and any(checkpoints.iterdir())
    return not has_checkpoints and run.finished() and (run.path / FILE_NAME).exists()


def _fit(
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
        trainer, step, *_ = compile_to_fit(trainer, shapes, settings.compute)
        say(_describe_devices(trainer))
    if timed:
        step_seconds = budget.seconds_a_step(step, state, batches_of(range(budget.MOST_TIMED)))
        settings = timed.fitted(settings, step_seconds, validator.seconds(state))
        state, validator.settings = trainer.with_length(state, settings.train.steps), settings
        record(run, settings, chosen, dataset)
    parameters = sum(array.size for array in jax.tree.leaves(trainer.abstract_state.params))
    say(
        f"Training {settings.model.get('module', settings.model['name'])} ({parameters:,} "
        f"parameters) in {run.path}: {settings.train.steps} steps, batch {batch_size}, "
        f"{plan.shape[1]}x{plan.shape[0]} px."
    )

    batches = batches_of(range(start, settings.train.steps))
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
    if memory := jax.local_devices()[0].memory_stats():
        say(f"Peak device memory: {memory['peak_bytes_in_use'] / GIB:.1f} GiB.")
    say(f"Finished. The best weights, of validation Dice {validator.best:.4f}, are in {run.path}.")


def _describe_devices(trainer: Trainer) -> str:
    return (
        f"Devices: {trainer.mesh.size} x {trainer.mesh.devices.flat[0].device_kind}, "
        f"{sharding.dtype_of(trainer.model)}, {trainer.sharding} sharding, "
        f"micro-batches: {trainer.micro_batches}, "
        f"rematerialisation: {'on' if getattr(trainer.model, 'remat', False) else 'off'}."
    )
