"""Dropout that does not depend on how a batch is divided among devices or micro-batches."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped


def dropout(
    x: Float[Array, "b *rest"], rate: float, keys: Shaped[Array, "b ..."], site: int
) -> Float[Array, "b *rest"]:
    """Each example draws from its own key; `site` tells a model's dropout layers apart."""

    def kept(key: Array) -> Array:
        return jax.random.bernoulli(jax.random.fold_in(key, site), 1 - rate, x.shape[1:])

    return jnp.where(jax.vmap(kept)(keys), x / (1 - rate), 0)
