"""The train step: a pure function of the state and a global batch."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree
from ml_collections import ConfigDict

from hst_jax import sharding
from hst_jax.losses import supervised_loss
from hst_jax.models.base import SegmentationModel
from hst_jax.models.registry import initial_variables
from hst_jax.ops.levels import to_unit_rgb
from hst_jax.training.optimizer import hold_frozen, make_optimizer
from hst_jax.training.state import TrainState, new_state

Batch = dict[
    str, Array
]  # "image" (b, s, s, channels), as `to_unit_rgb` takes it, and "mask" (b, s, s)

# By default XLA's CPU backend merges the recomputation into the forward pass, and orders work for
# parallelism. Both undo what rematerialisation saves.
_CPU_REMAT_OPTIONS = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


class StepResult(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    applied: Bool[Array, ""]
    skipped: Int[Array, ""]  # the state's count, which outlives the donated state here


@dataclasses.dataclass(frozen=True)
class Trainer:
    """A model and its recipe, laid out on a mesh."""

    config: ConfigDict
    model: SegmentationModel
    mesh: Mesh
    micro_batches: int = 1

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.config, self.model)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes, with their shardings."""
        shapes = jax.eval_shape(
            lambda: new_state(initial_variables(self.model, jax.random.key(0)), self.optimizer)
        )
        return jax.tree.map(
            lambda array, place: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place),
            shapes,
            sharding.state_shardings(shapes, self.mesh, self.config.compute.sharding),
        )

    @property
    def abstract_batch(self) -> dict[str, jax.ShapeDtypeStruct]:
        shape = (self.config.train.batch_size, self.config.data.size, self.config.data.size)
        place = sharding.batch_sharding(self.mesh)
        return {
            "image": jax.ShapeDtypeStruct((*shape, 3), jnp.uint8, sharding=place),
            "mask": jax.ShapeDtypeStruct(shape, jnp.uint8, sharding=place),
        }

    @functools.cached_property
    def shardings(self) -> TrainState:
        return jax.tree.map(lambda array: array.sharding, self.abstract_state)

    @functools.cached_property
    def step(self) -> Any:
        """(state, batch) -> (state, StepResult), compiled over the mesh. It consumes the state."""
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        return jax.jit(
            self._step,
            in_shardings=(self.shardings, sharding.batch_sharding(self.mesh)),
            out_shardings=(self.shardings, sharding.replicated(self.mesh)),
            donate_argnums=0,
            compiler_options=_CPU_REMAT_OPTIONS if on_cpu and self.model.remat else None,
        )

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepResult]:
        step_key = jax.random.fold_in(jax.random.key(self.config.seed), state.step)
        slots = jnp.arange(len(batch["image"]))
        batch = {**batch, "key": jax.vmap(jax.random.fold_in, (None, 0))(step_key, slots)}
        # Accelerators round float32 products to fewer bits, unless told not to.
        exact = self.config.compute.precision == "float32"
        with jax.default_matmul_precision("highest" if exact else None):
            loss, gradients, batch_stats = self._accumulate(state, batch)

        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.params)
        updated = state._replace(
            params=optax.apply_updates(state.params, updates),
            batch_stats=batch_stats,
            optimizer=optimizer,
        )
        gradient_norm = optax.tree.norm(gradients)
        finite = jnp.isfinite(loss) & jnp.isfinite(gradient_norm)
        kept = optax.tree.where(finite, updated, state)
        skipped = jnp.where(finite, 0, state.skipped + 1)
        return (
            kept._replace(step=state.step + 1, skipped=skipped),
            StepResult(loss, gradient_norm, finite, skipped),
        )

    def _accumulate(self, state: TrainState, batch: Batch) -> tuple[Array, PyTree, PyTree]:
        """The batch's mean loss, its gradients, and the new batch statistics."""
        count = self.micro_batches
        if count == 1:
            return self._differentiate(state, batch)

        def add(total: PyTree, micro_batch: Batch) -> tuple[PyTree, None]:
            loss, gradients, _ = self._differentiate(state, micro_batch)
            return optax.tree.add_scale(total, 1 / count, (loss, gradients)), None

        # Micro-batch i takes every count-th example, so that each stays on its device.
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        zeros = (jnp.zeros(()), optax.tree.zeros_like(state.params))
        (loss, gradients), _ = jax.lax.scan(add, zeros, parts)
        return loss, gradients, state.batch_stats

    def _differentiate(self, state: TrainState, batch: Batch) -> tuple[Array, PyTree, PyTree]:
        batch = jax.lax.with_sharding_constraint(batch, sharding.batch_sharding(self.mesh))

        def mean_loss(params: PyTree) -> tuple[Array, PyTree]:
            # Under FSDP this gathers the weights; without it XLA may move activations instead.
            params = jax.lax.with_sharding_constraint(params, sharding.replicated(self.mesh))
            logits, changed = self.model.apply(
                {**state.variables, "params": hold_frozen(self.config, self.model, params)},
                to_unit_rgb(batch["image"]),
                batch["key"],
                mutable="batch_stats",
            )
            loss = supervised_loss(self.config.train.loss, logits, batch["mask"]).mean()
            return loss, changed.get("batch_stats", {})

        (loss, batch_stats), gradients = jax.value_and_grad(mean_loss, has_aux=True)(state.params)
        return loss, jax.lax.with_sharding_constraint(gradients, self.shardings.params), batch_stats
