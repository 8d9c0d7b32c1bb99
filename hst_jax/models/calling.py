"""Calling a Linen module, ours or a user's, as training and prediction do."""

import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key, PyTree

from hst_jax.errors import UserError
from hst_jax.models.base import AUXILIARY, SegmentationModel

COLLECTIONS = ("params", "batch_stats")  # all that a run keeps
# The names by which Flax modules ask whether they train, with the value that says so.
_FLAGS = {"train": True, "training": True, "is_training": True, "deterministic": False}


class TrainingPass(NamedTuple):
    logits: Float[Array, "b h w k"]
    auxiliary: list[Float[Array, "b h w k"]]
    batch_stats: PyTree


def initial_variables(
    model: nn.Module, key: Key[Array, ""], image_shape: tuple[int, ...] = (32, 32, 3)
) -> dict[str, PyTree]:
    """Random weights. Under `jit` the forward pass, which nothing reads, is never computed."""
    images = jnp.zeros((1, *image_shape))
    variables = nn.meta.unbox(
        model.init({"params": key, "dropout": key}, images, **_mode(model, True))
    )
    if "batch_stats" in variables and not _mode(model, True):
        raise UserError("The model has batch_stats, so its call needs an argument `train`.")
    if others := variables.keys() - {*COLLECTIONS, AUXILIARY}:
        raise UserError(
            f"The model has the collection '{min(others)}'. Only {' and '.join(COLLECTIONS)} "
            "are trained and stored."
        )
    return {name: variables[name] for name in COLLECTIONS if name in variables}


def check_fits(variables: PyTree, wanted: PyTree, what: str, whole: bool = True) -> None:
    """Each array has its place and shape in `wanted`; with `whole`, none is missing either."""
    given, places = (
        {"/".join(path): np.shape(x) for path, x in traverse_util.flatten_dict(tree).items()}
        for tree in (variables, wanted)
    )
    for name in sorted(given.keys() | (places.keys() if whole else set())):
        if given.get(name) != places.get(name):
            raise UserError(
                f"{what} do not fit the model: {name} is {given.get(name, 'missing')} there and "
                f"{places.get(name, 'unknown')} in the model."
            )


def training_pass(
    model: nn.Module, variables: PyTree, images: Float[Array, "b h w c"], keys: Key[Array, " b"]
) -> TrainingPass:
    logits, changed = model.apply(
        variables,
        images,
        rngs={"dropout": keys[0], "params": jax.random.fold_in(keys[0], 1)},  # for other streams
        mutable=["batch_stats", AUXILIARY],
        **_mode(model, True, dropout_keys=keys),
    )
    auxiliary = jax.tree.leaves(changed.get(AUXILIARY, {}))
    return TrainingPass(_checked(logits, images), auxiliary, changed.get("batch_stats", {}))


def class_logits(
    model: nn.Module, variables: PyTree, images: Float[Array, "b h w c"], classes: int
) -> Float[Array, "b h w k"]:
    """Float32: one channel for two classes, else one for each."""
    logits = model.apply(variables, images, **_mode(model, False))
    logits = _checked(logits, images).astype(jnp.float32)
    channels = logits.shape[-1]
    if channels != classes and (channels, classes) != (1, 2):
        raise UserError(
            f"The model gives {channels} logits a pixel, but the data has {classes} classes with "
            f"the background. Give it {'1 output' if classes == 2 else f'{classes} outputs'}."
        )
    return logits[..., 1:] - logits[..., :1] if channels == 2 else logits


def with_rounded_kernels(model: nn.Module, variables: PyTree, dtype: DTypeLike) -> PyTree:
    """The pretrained kernels as each pass would round them, in an eighth of its time on a CPU."""
    if not (isinstance(model, SegmentationModel) and model.gains_from_bfloat16):
        return variables

    def rounded(path: tuple[Any, ...], array: Array) -> Array:
        is_wide = path[-1] == "kernel" and model.pretrained_depth(path[1:]) is not None
        return array.astype(dtype) if is_wide else array

    return traverse_util.path_aware_map(rounded, variables)


def _mode(model: nn.Module, training: bool, **others: Any) -> dict[str, Any]:
    """Those of the flags, and of the other arguments, that the module's call names."""
    arguments = {name: value == training for name, value in _FLAGS.items()} | others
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
