"""SoftPool (Stergiou et al., 2021): the mean of activations weighted by their own softmax."""

import functools

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def softpool(x: Float[Array, "..."], axes: tuple[int, ...]) -> Float[Array, "..."]:
    """Pool away `axes`. HST-MRF's eq. 8 when they are the height and the width."""
    values = x.astype(jnp.float32)
    weights = jnp.exp(values - jax.lax.stop_gradient(values.max(axes, keepdims=True)))
    return ((weights * values).sum(axes) / weights.sum(axes)).astype(x.dtype)


def softpool_patches(
    x: Float[Array, "b h w c"], side: int
) -> Float[Array, "b h//{side} w//{side} c"]:
    """HST-MRF's eq. 1. Term by term, since a reduction over so short an axis is slow."""
    patches = einops.rearrange(x, "b (h y) (w x) c -> (y x) b h w c", y=side, x=side)
    values = jnp.unstack(patches.astype(jnp.float32))
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, values))
    weights = [jnp.exp(value - largest) for value in values]
    return jnp.divide(sum(map(jnp.multiply, weights, values)), sum(weights)).astype(x.dtype)
