"""Calling a Linen module, ours or a user's, as training and prediction do."""

import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key, PyTree

from hst_jax.errors import UserError
from hst_jax.models.base import AUXILIARY

COLLECTIONS = ("params", "batch_stats")  # all that a run keeps


class TrainingPass(NamedTuple):
    logits: Float[Array, "b h w k"]
    auxiliary: list[Float[Array, "b h w k"]]
    batch_stats: PyTree


def initial_variables(
    model: nn.Module, key: Key[Array, ""], image_shape: tuple[int, ...] = (32, 32, 3)
) -> dict[str, PyTree]:
    """Random weights. Under `jit` the forward pass, which nothing reads, is never computed."""
    images = jnp.zeros((1, *image_shape))
    variables = model.init({"params": key, "dropout": key}, images, **_taken(model, train=False))
    if others := variables.keys() - {*COLLECTIONS, AUXILIARY}:
        raise UserError(
            f"The model has the collection '{min(others)}'. Only {' and '.join(COLLECTIONS)} "
            "are trained and stored."
        )
    return {name: variables[name] for name in COLLECTIONS if name in variables}


def training_pass(
    model: nn.Module, variables: PyTree, images: Float[Array, "b h w c"], keys: Key[Array, " b"]
) -> TrainingPass:
    logits, changed = model.apply(
        variables,
        images,
        rngs={"dropout": keys[0]},
        mutable=["batch_stats", AUXILIARY],
        **_taken(model, train=True, dropout_keys=keys),
    )
    auxiliary = jax.tree.leaves(changed.get(AUXILIARY, {}))
    return TrainingPass(_checked(logits, images), auxiliary, changed.get("batch_stats", {}))


def class_logits(
    model: nn.Module, variables: PyTree, images: Float[Array, "b h w c"], classes: int
) -> Float[Array, "b h w k"]:
    """Float32: one channel for two classes, else one for each."""
    logits = model.apply(variables, images, **_taken(model, train=False))
    logits = _checked(logits, images).astype(jnp.float32)
    channels = logits.shape[-1]
    if channels != classes and (channels, classes) != (1, 2):
        raise UserError(
            f"The model gives {channels} logits a pixel, but the data has {classes} classes with "
            f"the background. Give it {'1 output' if classes == 2 else f'{classes} outputs'}."
        )
    return logits[..., 1:] - logits[..., :1] if channels == 2 else logits


def _taken(model: nn.Module, **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that the module's call names."""
    names = inspect.signature(model.__call__).parameters
    return {name: value for name, value in arguments.items() if name in names}


def _checked(logits: Any, images: Float[Array, "b h w c"]) -> Float[Array, "b h w k"]:
    shape = getattr(logits, "shape", None)
    if shape is None or shape[:-1] != images.shape[:-1]:
        raise UserError(
            f"For images of shape {images.shape} the model returned "
            f"{type(logits).__name__ if shape is None else shape}. It must return one array of "
            "logits, (batch, height, width, outputs), at the images' own size."
        )
    return logits
