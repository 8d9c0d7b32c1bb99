"""From a config and a folder to a trained run."""

import contextlib
import math
import time
from collections.abc import Collection, Sequence
from typing import Any

import flax.linen as nn
import jax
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
from hst_jax.data.dataset import load_dataset
from hst_jax.data.prepare import prepare
from hst_jax.errors import UserError
from hst_jax.io.writing import is_remote
from hst_jax.losses import Loss
from hst_jax.models.registry import build_model, spec_of
from hst_jax.runs.folder import Run, default_workdir
from hst_jax.runs.lock import exclusive
from hst_jax.runs.weights import FILE_NAME
from hst_jax.training import budget, identity, recipe, resuming
from hst_jax.training.fitting import fit
from hst_jax.training.memory import check_batch_divides, is_out_of_memory
from hst_jax.training.planning import planned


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
        timed = budget.Budget(started + 60 * settings.train.minutes, most, chosen)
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
            fit(trainer, settings, chosen, run, dataset, sources, timed)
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
