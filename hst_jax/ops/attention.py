"""The one attention function, behind global, windowed, heterogeneous and deformable attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hst_jax.ops.products import matmul


def attend(
    query: Float[Array, "*b heads q d"],
    key: Float[Array, "*b heads k d"],
    value: Float[Array, "*b heads k d"],
    bias: Float[Array, "*broadcast heads q k"] | None = None,
) -> tuple[Float[Array, "*b heads q d"], Float[Array, "*b heads q k"]]:
    """softmax(Q Kᵀ / sqrt(d) + bias) V, and the float32 weights."""
    query = query * query.shape[-1] ** -0.5
    scores = matmul(query, key.mT, jnp.float32)
    weights = jax.nn.softmax(scores if bias is None else scores + bias)
    return matmul(weights.astype(value.dtype), value, value.dtype), weights
