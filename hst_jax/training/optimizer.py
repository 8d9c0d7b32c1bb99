"""AdamW or Muon, with warm-up, decay, gradient clipping and a rate for each pretrained level."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from hst_jax.config.settings import Recipe
from hst_jax.models.pretrained import ParamPath

# From the share of the decay that has passed to the share of the peak rate.
_DECAYS: dict[str, Callable[[Float[Array, ""]], Float[Array, ""]]] = {
    "cosine": lambda passed: (1 + jnp.cos(jnp.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
}
_ADAMS_RMS = 0.2  # of an update. Scaled to it, Muon takes AdamW's rates (Liu et al., 2025).


def rate_schedule(train: Recipe, length: Int[ArrayLike, ""]) -> optax.Schedule:
    """Above zero at the first step and at the last, so that even a run of two steps learns."""
    warmup = jnp.floor(train.warmup * (jnp.asarray(length) + 0.001))  # as in exact arithmetic

    def rate(step: Int[Array, "*steps"]) -> Float[Array, "*steps"]:
        decayed = _DECAYS[train.schedule]((step - warmup) / (length - warmup))
        return train.learning_rate * jnp.where(step < warmup, (step + 1) / (warmup + 1), decayed)

    return rate  # type: ignore[return-value]


def rate_share(train: Recipe, depth: int | None) -> float:
    """A parameter's share of the learning rate, by its depth. Random weights get all of it."""
    if depth is None:
        return 1.0
    return float(train.pretrained_rate * dict(enumerate(train.level_rates)).get(depth, 1))


def clip_to_norm(limit: float) -> optax.GradientTransformation:
    """As Optax's, but by one factor: its division of every gradient costs a pass over memory."""

    def clip(gradients: PyTree, _: PyTree) -> PyTree:
        return optax.tree.scale(jnp.minimum(1, limit / optax.tree.norm(gradients)), gradients)

    return optax.stateless(clip)


def _decayed(params: PyTree) -> PyTree:
    return traverse_util.path_aware_map(lambda path, _: path[-1] == "kernel", params)


def _adamw(train: Recipe, rate: optax.Schedule) -> optax.GradientTransformation:
    return optax.adamw(
        rate, train.beta1, train.beta2, weight_decay=train.weight_decay, mask=_decayed
    )


def _muon(train: Recipe, rate: optax.Schedule) -> optax.GradientTransformation:
    """Jordan et al. (2024): a convolution moves along its orthogonalised momentum."""
    as_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)

    def matrices(params: PyTree) -> PyTree:
        return jax.tree.map(lambda _: as_matrix, params)

    def kinds(params: PyTree) -> PyTree:
        return jax.tree.map(lambda x: "muon" if x.ndim == 4 else "adamw", params)

    muon = optax.contrib.muon(
        rate,
        beta=train.beta1,
        weight_decay=train.weight_decay,
        muon_weight_dimension_numbers=matrices,
        consistent_rms=_ADAMS_RMS,
    )
    return optax.partition({"muon": muon, "adamw": _adamw(train, rate)}, kinds)


def make_optimizer(
    train: Recipe, share: Callable[[ParamPath], float]
) -> optax.GradientTransformation:
    def slow_down(updates: PyTree, _: PyTree) -> PyTree:
        return traverse_util.path_aware_map(
            lambda path, x: x * share(cast(ParamPath, path)), updates
        )

    def chain(length: Int[ArrayLike, ""]) -> optax.GradientTransformation:
        rule = {"adamw": _adamw, "muon": _muon}[train.optimizer]
        return optax.chain(
            clip_to_norm(train.clip_norm),
            rule(train, rate_schedule(train, length)),
            optax.stateless(slow_down),
        )

    def update(*arguments: Any, length: Int[ArrayLike, ""]) -> tuple[PyTree, optax.OptState]:
        return chain(length).update(*arguments)

    return optax.GradientTransformationExtraArgs(chain(1).init, update)  # type: ignore[arg-type]
