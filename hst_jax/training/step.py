"""The train step: a pure function of the state and a global batch, sharded over all devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from hst_jax import losses
from hst_jax.config.settings import SHARDINGS
from hst_jax.errors import UserError, unknown_name
from hst_jax.models.calling import check_fits, initial_variables, training_pass
from hst_jax.models.pretrained import ParamPath
from hst_jax.ops.levels import with_channels
from hst_jax.ops.platforms import compiler_options, tuned_for
from hst_jax.sharding import (
    batch_sharding,
    global_mesh,
    host_device,
    replicated,
    state_shardings,
)
from hst_jax.training.state import TrainState, new_state

Batch = dict[str, Array]
Heads = list[Float[Array, "b h w k"]]  # the main one first
Objective = Callable[[Heads, PyTree], Float[Array, ""]]


class StepResult(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]
    applied: Bool[Array, ""]
    skipped: Int[Array, ""]  # the state's count, which outlives the donated state here


Step = Callable[[TrainState, Batch], tuple[TrainState, StepResult]]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """A model, an optimiser and a loss, laid out on the devices.

    Attributes:
        model: a Linen module from images in [0, 1] to logits of their size.
        optimizer: of Optax, needing only gradients and parameters.
        image_shape: (height, width, channels).
        loss: from logits and labels to one number for each image, or one for the batch.
        sharding: "data" keeps a copy of the state on each device, and "fsdp" cuts it among them.
        micro_batches: the parts in which a batch's gradient is accumulated. A loss that spans the
            batch then costs a further forward pass.
        seed: of the first weights and of dropout.
        frozen: says of a parameter's path whether it stays as it is.
        matmul_precision: JAX's name for how far an accelerator may round float32 products.
        bounded_updates: the optimiser's updates are all finite or none, given finite gradients, as
            AdamW's are. One number of each array then stands for it, which spares a pass.
        length: the run's steps, which the state carries and gives to an optimiser that takes it.
        mesh: the devices; by default all of every host.
    """

    model: nn.Module
    optimizer: optax.GradientTransformation
    image_shape: tuple[int, ...]
    loss: losses.Loss = losses.structure
    sharding: str = "data"
    micro_batches: int = 1
    seed: int = 0
    frozen: Callable[[ParamPath], bool] | None = None
    matmul_precision: str | None = None
    bounded_updates: bool = False
    length: int = 0
    mesh: Mesh = dataclasses.field(default_factory=global_mesh)

    def __post_init__(self) -> None:
        if self.sharding not in SHARDINGS:
            raise unknown_name("sharding", self.sharding, SHARDINGS)

    def init(self, variables: Mapping[str, PyTree] | None = None) -> TrainState:
        """The first state. What `variables` does not give is drawn at random."""
        variables = jax.device_get(nn.meta.unbox(dict(variables or {})))
        check_fits(variables, self.abstract_state.variables, "The given variables", whole=False)

        def create(seed: np.uint32, given: PyTree) -> TrainState:
            drawn = initial_variables(self.model, jax.random.key(seed), self.image_shape)
            flat = traverse_util.flatten_dict(drawn) | traverse_util.flatten_dict(given)
            merged = optax.tree.cast_like(traverse_util.unflatten_dict(flat), drawn)
            return new_state(merged, self.optimizer)

        def place(array: jax.Array, sharding: jax.sharding.Sharding) -> jax.Array:
            return jax.make_array_from_callback(array.shape, sharding, np.array(array).__getitem__)

        # It runs once, and a GPU would compile the hundreds of random draws for a minute.
        unoptimised = jax.jit(create, compiler_options={"xla_backend_optimization_level": 0})
        with jax.default_device(host_device()):
            state = unoptimised(np.uint32(self.seed), variables)
        return self.with_length(jax.tree.map(place, state, self.shardings), self.length)

    def with_length(self, state: TrainState, steps: int) -> TrainState:
        length = jax.make_array_from_callback((), replicated(self.mesh), lambda _: np.int32(steps))
        return state._replace(length=length)

    @functools.cached_property
    def step(self) -> Any:
        """(state, batch) -> (state, StepResult). It consumes the state that it is given.

        A batch has "image", as floats in [0, 1] or as uint8 or uint16, and "mask", as the loss
        takes it. A step whose loss, gradient or update is not finite changes no weight.
        """
        return jax.jit(
            self._step,
            in_shardings=(self.shardings, batch_sharding(self.mesh)),
            out_shardings=(self.shardings, replicated(self.mesh)),
            donate_argnums=0,
            compiler_options=compiler_options(self.mesh, getattr(self.model, "remat", False)),
        )

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes, with their shardings."""
        shapes = jax.eval_shape(
            lambda: new_state(
                initial_variables(self.model, jax.random.key(0), self.image_shape), self.optimizer
            )
        )
        return jax.tree.map(
            lambda array, place: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place),
            shapes,
            state_shardings(shapes, self.mesh, self.sharding),
        )

    @functools.cached_property
    def shardings(self) -> TrainState:
        return jax.tree.map(lambda array: array.sharding, self.abstract_state)

    def abstract_batch(
        self, size: int, like: np.ndarray | None = None
    ) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of a batch of images like this one; by default 8-bit ones."""
        shape, dtype = (
            (self.image_shape, np.dtype("u1")) if like is None else (like.shape, like.dtype)
        )
        place = batch_sharding(self.mesh)
        return {
            "image": jax.ShapeDtypeStruct((size, *shape), dtype, sharding=place),
            "mask": jax.ShapeDtypeStruct((size, *shape[:2]), jnp.uint8, sharding=place),
        }

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepResult]:
        step_key = jax.random.fold_in(jax.random.key(self.seed), state.step)
        slots = jnp.arange(len(batch["image"]))
        if len(slots) % (self.mesh.size * self.micro_batches):
            raise UserError(
                f"A batch of {len(slots)} does not divide among {self.mesh.size} devices x "
                f"{self.micro_batches} micro-batches."
            )
        batch = {**batch, "key": jax.vmap(jax.random.fold_in, (None, 0))(step_key, slots)}
        with jax.default_matmul_precision(self.matmul_precision), tuned_for(self.mesh):
            loss, gradients, batch_stats = self._accumulate(state, batch)

        update = optax.with_extra_args_support(self.optimizer).update
        updates, optimizer = update(gradients, state.optimizer, state.params, length=state.length)
        updates = self._where_frozen(jnp.zeros_like, updates)  # weight decay needs no gradient
        updated = state._replace(
            params=optax.apply_updates(state.params, updates),
            batch_stats=batch_stats,
            optimizer=optimizer,
        )
        gradient_norm = optax.tree.norm(gradients)
        checked = updated.params
        if self.bounded_updates:
            checked = jax.tree.map(lambda x: x[(0,) * x.ndim], checked)
        total = optax.tree.sum((checked, batch_stats))  # finite only if all of its terms are
        finite = jnp.isfinite(loss) & jnp.isfinite(gradient_norm) & jnp.isfinite(total)

        def keep(path: tuple[Any, ...], new: Array, old: Array) -> Array:
            """A frozen parameter and its moments are handed on as they are, which costs no pass."""
            names = tuple(key.key for key in path if isinstance(key, jax.tree_util.DictKey))
            if path[0].name != "batch_stats" and names in frozen:
                return old
            return jnp.where(finite, new, old).astype(old.dtype)

        frozen = {
            p for p in traverse_util.flatten_dict(state.params) if self.frozen and self.frozen(p)
        }
        kept = jax.tree.map_with_path(keep, updated, state)
        skipped = jnp.where(finite, 0, state.skipped + 1)
        return (
            kept._replace(step=state.step + 1, skipped=skipped),
            StepResult(loss, gradient_norm, finite, skipped),
        )

    def _where_frozen(self, change: Callable[[Array], Array], tree: PyTree) -> PyTree:
        def apply(path: tuple[Any, ...], array: Array) -> Array:
            return change(array) if self.frozen and self.frozen(path) else array

        return traverse_util.path_aware_map(apply, tree)

    def _accumulate(self, state: TrainState, batch: Batch) -> tuple[Array, PyTree, PyTree]:
        """The batch's mean loss, its gradients, and the new batch statistics."""
        count = self.micro_batches
        if count == 1:
            return self._differentiate(state, batch, self._mean_loss)
        if state.batch_stats:
            raise UserError(
                "BatchNorm takes its statistics from the whole batch, so it cannot accumulate. "
                "Use one micro-batch, or GroupNorm."
            )

        def split(tree: PyTree) -> PyTree:
            """Micro-batch i takes every count-th example, so that each stays on its device."""
            return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), tree)

        def mean_over_parts(objective: Objective, batch: PyTree) -> tuple[Array, PyTree]:
            def add(total: PyTree, part: Batch) -> tuple[PyTree, None]:
                loss, gradients, _ = self._differentiate(state, part, objective)
                return optax.tree.add_scale(total, 1 / count, (loss, gradients)), None

            zeros = (jnp.zeros(()), optax.tree.zeros_like(state.params))
            return jax.lax.scan(add, zeros, split(batch))[0]

        # XLA drops this pass where the loss is one for each image, and only its shape is read.
        parts = jax.lax.map(lambda part: self._heads(state, state.params, part)[0], split(batch))
        heads = [x.swapaxes(0, 1).reshape(-1, *x.shape[2:]) for x in parts]
        if jax.eval_shape(self._loss, heads, batch).ndim:
            return *mean_over_parts(self._mean_loss, batch), state.batch_stats

        # The loss's slopes at the whole batch's logits tell each part its share of the gradient.
        loss, slopes = jax.value_and_grad(self._mean_loss)(heads, batch)
        _, gradients = mean_over_parts(
            lambda own, part: count * optax.tree.vdot(own, part["slopes"]).astype(jnp.float32),
            {**batch, "slopes": slopes},
        )
        return loss, gradients, state.batch_stats

    def _differentiate(
        self, state: TrainState, batch: PyTree, objective: Objective
    ) -> tuple[Array, PyTree, PyTree]:
        def value(params: PyTree) -> tuple[Array, PyTree]:
            heads, batch_stats = self._heads(state, params, batch)
            return objective(heads, batch), batch_stats

        (loss, batch_stats), gradients = jax.value_and_grad(value, has_aux=True)(state.params)
        return loss, jax.lax.with_sharding_constraint(gradients, self.shardings.params), batch_stats

    def _heads(self, state: TrainState, params: PyTree, batch: PyTree) -> tuple[Heads, PyTree]:
        batch = jax.lax.with_sharding_constraint(batch, batch_sharding(self.mesh))
        # Under FSDP this gathers the weights; without it XLA may move activations instead.
        params = jax.lax.with_sharding_constraint(params, replicated(self.mesh))
        logits, auxiliary, batch_stats = training_pass(
            self.model,
            {**state.variables, "params": self._where_frozen(jax.lax.stop_gradient, params)},
            with_channels(batch["image"], self.image_shape[-1]),
            batch["key"],
        )
        return [logits, *auxiliary], batch_stats

    def _loss(self, heads: Heads, batch: PyTree) -> Array:
        logits, *auxiliary = heads
        loss = losses.deeply_supervised(self.loss, logits, auxiliary, batch["mask"])
        if jnp.shape(loss) not in ((), logits.shape[:1]):
            raise UserError(
                f"The loss gave an array of shape {loss.shape}. For logits {logits.shape} and "
                f"labels {batch['mask'].shape} it must give one number, or one for each image."
            )
        return loss

    def _mean_loss(self, heads: Heads, batch: PyTree) -> Float[Array, ""]:
        return self._loss(heads, batch).astype(jnp.float32).mean()
