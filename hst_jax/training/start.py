"""The state that a run starts from: its checkpoint, pretrained weights, an earlier run, or none."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from hst_jax import hosts
from hst_jax.config.overrides import as_arguments
from hst_jax.config.settings import Settings
from hst_jax.console import say
from hst_jax.data.dataset import Dataset
from hst_jax.errors import UserError
from hst_jax.models.calling import check_fits
from hst_jax.models.pretrained import ParamPath
from hst_jax.models.registry import OWN
from hst_jax.runs.folder import Run
from hst_jax.runs.weights import FILE_NAME, load_weights
from hst_jax.training import identity
from hst_jax.training.checkpoints import Checkpoints
from hst_jax.training.state import TrainState
from hst_jax.training.step import Trainer

Arrays = dict[ParamPath, np.ndarray]


def open_state(
    trainer: Trainer,
    settings: Settings,
    run: Run,
    checkpoints: Checkpoints,
) -> TrainState:
    if settings.model["name"] == OWN:  # its code may have changed, which would look like damage
        with hosts.together():
            if hosts.is_leader() and (run.path / FILE_NAME).exists():
                stored = load_weights(run.path).variables
                check_fits(stored, trainer.abstract_state.variables, f"The weights in {run.path}")
    state = checkpoints.restore_latest(trainer.abstract_state)
    if state is not None:
        say(f"resumed from step {int(state.step)}")
        state = trainer.with_length(state, settings.train.steps)
    else:
        with hosts.leader_first():
            given = (_from_run if settings.init_from else _pretrained)(trainer, settings)
        state = trainer.init(traverse_util.unflatten_dict(given))
    return state


def record(run: Run, settings: Settings, chosen: Collection[str], dataset: Dataset) -> None:
    with hosts.together():
        if hosts.is_leader() and identity.holds_results(run):
            run.update(settings)
        elif hosts.is_leader():
            identity.record(run, settings, chosen, dataset)
    if not all(hosts.gather(run.is_readable())):
        raise UserError(f"Not every host sees {run.path}. Give a --workdir that all hosts share.")


def _pretrained(trainer: Trainer, settings: Settings) -> Arrays:
    if not (source := settings.model["pretrained"]):
        return {}
    loaded = trainer.model.pretrained_arrays(trainer.abstract_state.params)
    say(f"Loaded {loaded.used} tensors of {source} into {len(loaded.arrays)} parameters.")
    if loaded.unused_blocks:
        say(f"Its blocks that the model has no place for: {', '.join(loaded.unused_blocks)}.")
    return {("params", *path): array for path, array in loaded.arrays.items()}


def _from_run(trainer: Trainer, settings: Settings) -> Arrays:
    source = settings.init_from
    stored = load_weights(source)
    theirs = traverse_util.flatten_dict(stored.variables)
    ours = traverse_util.flatten_dict(trainer.abstract_state.variables)
    fitting = {path for path in ours if path in theirs and theirs[path].shape == ours[path].shape}
    heads = {path for path in ours if any(name.startswith("head") for name in path[1:3])}

    if misfits := sorted((ours.keys() | theirs.keys()) - fitting - heads):
        raise UserError(
            f"init_from={source} holds another model: {len(misfits)} arrays do not fit, such as "
            f"{'/'.join(misfits[0])}.\n{_how_to_match(stored.model, settings.model)}"
        )
    fresh = "" if heads <= fitting else " The class count differs, so the heads start at random."
    say(f"Loaded {len(fitting)} tensors of {source}.{fresh}")
    return {path: theirs[path] for path in fitting}


def _how_to_match(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    if theirs["name"] != ours["name"] or "module" in ours:
        there, here = (spec.get("module", spec["name"]) for spec in (theirs, ours))
        return f"It is {there} and not {here}. Use the model that it was trained with."
    differing = {
        f"model.{key}": theirs[key]
        for key, value in ours.items()
        if key in theirs and key != "pretrained" and not np.array_equal(theirs[key], value)
    }
    return f"For the model that it was trained with, add:\n  {as_arguments(differing)}"
