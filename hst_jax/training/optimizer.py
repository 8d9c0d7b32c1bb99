"""AdamW with warm-up, cosine decay and gradient clipping."""

import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, Float, Int, PyTree
from ml_collections import ConfigDict

from hst_jax.models.base import SegmentationModel
from hst_jax.models.pretrained import is_pretrained


def warmup_cosine(peak: float, steps: int, warmup_share: float) -> optax.Schedule:
    """Above zero at the first step and at the last, so that even a run of two steps learns."""
    warmup = int(warmup_share * steps)

    def rate(step: Int[Array, ""]) -> Float[Array, ""]:
        decayed = (1 + jnp.cos(jnp.pi * (step - warmup) / (steps - warmup))) / 2
        return peak * jnp.where(step < warmup, (step + 1) / (warmup + 1), decayed)

    return rate  # type: ignore[return-value]


def clip_to_norm(limit: float) -> optax.GradientTransformation:
    """As Optax's, but by one factor: its division of every gradient costs a pass over memory."""

    def clip(gradients: PyTree, _: PyTree) -> PyTree:
        return optax.tree.scale(jnp.minimum(1, limit / optax.tree.norm(gradients)), gradients)

    return optax.stateless(clip)


def make_optimizer(config: ConfigDict, model: SegmentationModel) -> optax.GradientTransformation:
    train = config.train
    pretrained = is_pretrained(model)

    def decayed(params: PyTree) -> PyTree:
        return traverse_util.path_aware_map(lambda path, _: path[-1] == "kernel", params)

    def slowed(params: PyTree) -> PyTree:
        loaded = bool(config.model.pretrained)
        return traverse_util.path_aware_map(lambda path, _: loaded and pretrained(path), params)

    schedule = warmup_cosine(train.learning_rate, train.steps, train.warmup)
    return optax.chain(
        clip_to_norm(train.clip_norm),
        optax.adamw(schedule, weight_decay=train.weight_decay, mask=decayed),
        optax.masked(optax.scale(train.pretrained_rate), slowed),
    )
