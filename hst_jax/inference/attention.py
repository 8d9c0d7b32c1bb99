"""What a model's attention layers look at, for one place in one image."""

import math
import os
from typing import NamedTuple

import jax
import numpy as np
import PIL.Image
from flax import traverse_util
from jaxtyping import Float

from hst_jax.data.class_map import ClassMap
from hst_jax.data.working import working_levels
from hst_jax.errors import UserError
from hst_jax.io.scans import read_scan, scan_from_array
from hst_jax.models.registry import build_model
from hst_jax.ops.levels import with_channels
from hst_jax.ops.windows import Windows
from hst_jax.runs.weights import load_weights


class Attention(NamedTuple):
    """The keys that one query sees in one layer."""

    kind: str  # "window" or "deformable"
    points: Float[np.ndarray, "n 2"]  # (row, column) in the image's own pixels
    weights: Float[np.ndarray, " n"]  # the mean over heads


def attention_at(
    workdir: str | os.PathLike[str],
    image: str | os.PathLike[str] | np.ndarray | PIL.Image.Image,
    row: int,
    column: int,
) -> dict[str, Attention]:
    """For each attention layer, by name, where the token over this pixel looks."""
    stored = load_weights(workdir)
    read_as = read_scan if isinstance(image, str | os.PathLike) else scan_from_array
    scan, plan = read_as(image, stored.window), stored.plan  # type: ignore[arg-type]
    if scan.is_volume or plan.crops or plan.context:
        raise UserError("Attention is shown for pictures, by a model that sees them whole.")
    shape = np.array(scan.shape)
    if not (0 <= row < shape[0] and 0 <= column < shape[1]):
        raise UserError(f"({row}, {column}) is outside the image of {shape[0]} x {shape[1]}.")

    model = build_model(stored.model, ClassMap.from_json(stored.classes).count)
    forward = jax.jit(lambda *inputs: model.apply(*inputs, mutable="intermediates")[1])
    images = with_channels(jax.numpy.asarray(working_levels(scan, plan)), plan.input_shape[-1])
    sown = jax.device_get(forward(stored.variables, images))

    layers = {}
    for path, ((layout, weights),) in traverse_util.flatten_dict(sown).items():
        rows = layout.height if path[-1] == "windows" else weights.shape[2]
        # Maps are padded, so a token's side is the power of two that covers the image.
        stride = 2 ** math.ceil(math.log2(plan.shape[0] / rows))
        token_side = stride * shape / plan.shape
        query = tuple(((np.array([row, column]) + 0.5) // token_side).astype(int))
        read = _in_window if path[-1] == "windows" else _at_samples
        kind, tokens, shares = read(layout, weights[0], query)
        layers["/".join(path[1:-2])] = Attention(kind, (tokens + 0.5) * token_side - 0.5, shares)
    return layers


def _in_window(
    windows: Windows, weights: Float[np.ndarray, "windows heads q k"], query: tuple[int, ...]
) -> Attention:
    # Counted from 1, so that padding is 0.
    places = np.moveaxis(np.indices((windows.height, windows.width)), 0, -1) + 1
    tokens = np.asarray(windows.split(jax.numpy.asarray(places[None]))[0]) - 1
    window, slot = np.argwhere((tokens == query).all(-1))[0]
    shares = weights[window, :, slot].mean(0)
    seen = (tokens[window, :, 0] >= 0) & (shares > 0)
    return Attention("window", tokens[window, seen], shares[seen])


def _at_samples(
    points: Float[np.ndarray, "1 groups n 2"],
    weights: Float[np.ndarray, "heads h w n"],
    query: tuple[int, ...],
) -> Attention:
    _, groups, count, _ = points.shape
    tokens = (points.reshape(-1, 2) + 1) / 2 * (np.array(weights.shape[1:3]) - 1)
    shares = weights[:, query[0], query[1]].reshape(groups, -1, count).mean(1) / groups
    return Attention("deformable", tokens, shares.ravel())
