"""What changes from step to step."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: PyTree
    batch_stats: PyTree  # empty unless the model has BatchNorm
    optimizer: optax.OptState
    skipped: Int[Array, ""]  # non-finite steps in a row
    # The steps that the schedule spans. Being no constant of the program, it can be set once that
    # has been timed. It belongs to the config, and is not saved.
    length: Int[Array, ""] | None = None

    @property
    def variables(self) -> dict[str, PyTree]:
        stats = {"batch_stats": self.batch_stats} if self.batch_stats else {}
        return {"params": self.params, **stats}


def new_state(variables: dict[str, PyTree], optimizer: optax.GradientTransformation) -> TrainState:
    params = variables["params"]
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        batch_stats=variables.get("batch_stats", {}),
        optimizer=optimizer.init(params),
        skipped=jnp.zeros((), jnp.int32),
        length=jnp.zeros((), jnp.int32),
    )
