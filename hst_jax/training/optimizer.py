"""AdamW with warm-up, decay, gradient clipping and a rate for each pretrained level."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, Float, Int, PyTree
from ml_collections import ConfigDict

from hst_jax.models.base import SegmentationModel
from hst_jax.models.pretrained import slot_of

# From the share of the decay that has passed to the share of the peak rate.
_DECAYS: dict[str, Callable[[Float[Array, ""]], Float[Array, ""]]] = {
    "cosine": lambda passed: (1 + jnp.cos(jnp.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
}


def rate_schedule(train: ConfigDict) -> optax.Schedule:
    """Above zero at the first step and at the last, so that even a run of two steps learns."""
    warmup = int(train.warmup * train.steps)

    def rate(step: Int[Array, ""]) -> Float[Array, ""]:
        decayed = _DECAYS[train.schedule]((step - warmup) / (train.steps - warmup))
        return train.learning_rate * jnp.where(step < warmup, (step + 1) / (warmup + 1), decayed)

    return rate  # type: ignore[return-value]


def rate_shares(config: ConfigDict, model: SegmentationModel, params: PyTree) -> PyTree:
    """Each parameter's share of the learning rate. Random weights get all of it."""
    slots = list(model.swin_slots()) if config.model.pretrained else []
    by_level = dict(enumerate(config.train.level_rates))

    def share(path: tuple[Any, ...], _: Array) -> float:
        slot = slot_of(path, slots)
        if slot is None:
            return 1.0
        level_rate = by_level.get(slot.stage, 1) if slot.in_encoder else 1
        return float(config.train.pretrained_rate * level_rate)

    return traverse_util.path_aware_map(share, params)


def hold_frozen(config: ConfigDict, model: SegmentationModel, params: PyTree) -> PyTree:
    """Parameters with no rate take no gradient, so the backward pass ends above them."""
    return jax.tree.map(
        lambda param, share: param if share else jax.lax.stop_gradient(param),
        params,
        rate_shares(config, model, params),
    )


def clip_to_norm(limit: float) -> optax.GradientTransformation:
    """As Optax's, but by one factor: its division of every gradient costs a pass over memory."""

    def clip(gradients: PyTree, _: PyTree) -> PyTree:
        return optax.tree.scale(jnp.minimum(1, limit / optax.tree.norm(gradients)), gradients)

    return optax.stateless(clip)


def make_optimizer(config: ConfigDict, model: SegmentationModel) -> optax.GradientTransformation:
    train = config.train

    def decayed(params: PyTree) -> PyTree:
        return traverse_util.path_aware_map(lambda path, _: path[-1] == "kernel", params)

    def slow_down(updates: PyTree, _: PyTree) -> PyTree:
        return jax.tree.map(jnp.multiply, updates, rate_shares(config, model, updates))

    schedule = rate_schedule(train)
    return optax.chain(
        clip_to_norm(train.clip_norm),
        optax.adamw(
            schedule, train.beta1, train.beta2, weight_decay=train.weight_decay, mask=decayed
        ),
        optax.stateless(slow_down),
    )
