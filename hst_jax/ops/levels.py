"""Images travel to a device as integers, and become floats there."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped


def to_unit_rgb(images: Shaped[Array, "*b channels"]) -> Float[Array, "*b 3"]:
    """Grey or RGB, as unsigned integers over their type's range or as floats in [0, 1]."""
    white = jnp.iinfo(images.dtype).max if images.dtype.kind == "u" else 1
    return jnp.broadcast_to(images.astype(jnp.float32) / white, (*images.shape[:-1], 3))
