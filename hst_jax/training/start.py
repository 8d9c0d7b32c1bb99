"""A new run's first state: random, with Swin's weights, or from an earlier run."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from hst_jax import hosts
from hst_jax.config.overrides import as_arguments
from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.models.pretrained import ParamPath, load_pretrained
from hst_jax.models.registry import initial_variables
from hst_jax.runs.weights import load_weights
from hst_jax.training.state import TrainState, new_state
from hst_jax.training.step import Trainer

Arrays = dict[ParamPath, np.ndarray]


def starting_arrays(trainer: Trainer) -> Arrays:
    """The variables that do not start at random."""
    config = trainer.config
    with hosts.leader_first():
        if config.init_from:
            return _from_run(trainer)
        return _from_swin(trainer) if config.model.pretrained else {}


def first_state(trainer: Trainer, given: Arrays) -> TrainState:
    """Drawn on the host, then sent into its sharding: a GPU compiles the draws for a minute."""

    def create(seed: np.uint32, given: Arrays) -> TrainState:
        variables = initial_variables(trainer.model, jax.random.key(seed))
        variables = traverse_util.unflatten_dict(traverse_util.flatten_dict(variables) | given)
        return new_state(variables, trainer.optimizer)

    def place(array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, np.array(array).__getitem__)

    # It runs once, so optimising hundreds of random draws would cost more than it saves.
    unoptimised = {"xla_backend_optimization_level": 0}
    with jax.default_device(_host_device()):
        state = jax.jit(create, compiler_options=unoptimised)(np.uint32(trainer.config.seed), given)
    return jax.tree.map(place, state, trainer.shardings)


def _host_device() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves out the CPU
        return jax.local_devices()[0]


def _from_swin(trainer: Trainer) -> Arrays:
    source = trainer.config.model.pretrained
    loaded = load_pretrained(trainer.model, trainer.abstract_state.params, source)
    say(f"Loaded {loaded.used} tensors of {source} into {len(loaded.arrays)} parameters.")
    if loaded.unused_blocks:
        say(f"Its blocks that the model has no place for: {', '.join(loaded.unused_blocks)}.")
    return {("params", *path): array for path, array in loaded.arrays.items()}


def _from_run(trainer: Trainer) -> Arrays:
    source = trainer.config.init_from
    stored = load_weights(source)
    theirs = traverse_util.flatten_dict(stored.variables)
    ours = traverse_util.flatten_dict(trainer.abstract_state.variables)
    fitting = {path for path in ours if path in theirs and theirs[path].shape == ours[path].shape}
    heads = {path for path in ours if path[1].startswith("head")}

    if misfits := sorted((ours.keys() | theirs.keys()) - fitting - heads):
        raise UserError(
            f"init_from={source} holds another model: {len(misfits)} arrays do not fit, such as "
            f"{'/'.join(misfits[0])}.\n{_how_to_match(stored.model, trainer.config.model)}"
        )
    fresh = "" if heads <= fitting else " The class count differs, so the heads start at random."
    say(f"Loaded {len(fitting)} tensors of {source}.{fresh}")
    return {path: theirs[path] for path in fitting}


def _how_to_match(theirs: Mapping[str, Any], ours: ConfigDict) -> str:
    if theirs["name"] != ours.name:
        return (
            f"It is {theirs['name']} and not {ours.name}. Use the presets that it was trained with."
        )
    differing = {
        f"model.{key}": theirs[key]
        for key, value in ours.items()
        if key in theirs and key != "pretrained" and not np.array_equal(theirs[key], value)
    }
    return f"For the model that it was trained with, add:\n  {as_arguments(differing)}"
