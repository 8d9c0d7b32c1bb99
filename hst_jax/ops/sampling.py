"""Bilinear sampling, as `grid_sample(align_corners=True, padding_mode="zeros")`.

Points are (y, x), with (-1, -1) the centre of the top-left pixel and (1, 1) of the bottom-right.
"""

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hst_jax.ops.platforms import tuned_platform
from hst_jax.ops.products import matmul

# TPUs and GPUs would otherwise round the interpolation weights to fewer bits.
_EXACT = jax.lax.Precision.HIGHEST


def sample(
    features: Float[Array, "b h w c"], points: Float[Array, "b n 2"]
) -> Float[Array, "b n c"]:
    """Sample in the form that suits the platform: TPUs are slow at gathers."""
    on_tpu = (tuned_platform() or jax.default_backend()) == "tpu"
    return (sample_by_matmul if on_tpu else sample_by_gather)(features, points)


def sample_by_gather(
    features: Float[Array, "b h w c"], points: Float[Array, "b n 2"]
) -> Float[Array, "b n c"]:
    batch, height, width, channels = features.shape
    rows, row_weights = _neighbours(points[..., 0], height)
    columns, column_weights = _neighbours(points[..., 1], width)
    corners = (rows[..., :, None] * width + columns[..., None, :]).reshape(batch, -1, 1)
    weights = (row_weights[..., :, None] * column_weights[..., None, :]).reshape(batch, -1, 4, 1)
    values = jnp.take_along_axis(features.reshape(batch, -1, channels), corners, 1, mode="clip")
    return (values.reshape(batch, -1, 4, channels) * weights).sum(2).astype(features.dtype)


def sample_by_matmul(
    features: Float[Array, "b h w c"], points: Float[Array, "b n 2"]
) -> Float[Array, "b n c"]:
    _, height, width, _ = features.shape
    rows = _interpolation_matrix(points[..., 0], height)
    columns = _interpolation_matrix(points[..., 1], width)
    lines = jnp.einsum("bnh,bhwc->bnwc", rows, features, precision=_EXACT)
    return jnp.einsum("bnw,bnwc->bnc", columns, lines, precision=_EXACT).astype(features.dtype)


def sample_displacements(
    table: Float[Array, "groups heads i j"],
    points: Float[Array, "b groups n 2"],
    height: int,
    width: int,
) -> Float[Array, "b groups heads height width n"]:
    """The table at the displacement of each pixel of a map from each point.

    The table spans displacements of -2 to 2. Pixels lie on a grid, so rows and columns
    are interpolated apart, and nothing is gathered for each pair.
    """
    dy = jnp.linspace(-1, 1, height) - points[..., 0, None]
    dx = jnp.linspace(-1, 1, width) - points[..., 1, None]
    rows = _interpolation_matrix(dy / 2, table.shape[2])
    columns = _interpolation_matrix(dx / 2, table.shape[3])
    lines = jnp.einsum("bgnyi,ghij->bgnhyj", rows, table, precision=_EXACT)
    lines = einops.rearrange(lines, "b g n h y j -> b g n (h y) j")
    sampled = matmul(lines, columns.mT, jnp.float32, _EXACT)
    return einops.rearrange(sampled, "b g n (h y) x -> b g h y x n", y=height)


def _neighbours(
    coordinates: Float[Array, "*n"], size: int
) -> tuple[Int[Array, "*n 2"], Float[Array, "*n 2"]]:
    """The two pixels around each coordinate, and their weights: zero for a pixel outside."""
    position = (coordinates.astype(jnp.float32) + 1) * ((size - 1) / 2)
    before = jnp.floor(position)
    pixels = jnp.stack([before, before + 1], -1)
    weights = jnp.stack([before + 1 - position, position - before], -1)
    inside = (pixels >= 0) & (pixels < size)
    return jnp.clip(pixels, 0, size - 1).astype(jnp.int32), jnp.where(inside, weights, 0)


def _interpolation_matrix(coordinates: Float[Array, "*n"], size: int) -> Float[Array, "*n size"]:
    distance = (coordinates[..., None].astype(jnp.float32) + 1) * ((size - 1) / 2)
    distance = distance - jnp.arange(size, dtype=jnp.float32)
    # Half-open ranges give the same one-sided gradient on a pixel's centre as the gather form.
    tent = jnp.where(distance >= 0, 1 - distance, 1 + distance)
    return jnp.where((distance >= -1) & (distance < 1), tent, 0)
