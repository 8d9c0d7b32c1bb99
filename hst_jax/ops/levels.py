"""Images travel to a device as integers, and become floats there."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped


def to_unit_range(images: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Unsigned integers are divided by their type's largest. Floats are in [0, 1] already."""
    if jnp.issubdtype(images.dtype, jnp.floating):
        return images
    if images.dtype not in (jnp.uint8, jnp.uint16):
        raise ValueError(f"Images must be floats in [0, 1], uint8 or uint16, not {images.dtype}.")
    return images.astype(jnp.float32) / jnp.iinfo(images.dtype).max


def with_channels(images: Shaped[Array, "*b c"], channels: int) -> Float[Array, "*b channels"]:
    """In [0, 1], with a grey image repeated for each channel."""
    return jnp.broadcast_to(to_unit_range(images), (*images.shape[:-1], channels))
