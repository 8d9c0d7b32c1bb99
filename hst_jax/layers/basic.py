"""Linear layers, norms and the MLP, with Swin's settings where Flax's defaults differ."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.ops.products import project

NORM_EPSILON = 1e-5
SWIN_INIT = nn.initializers.normal(0.02)
# PyTorch's default, under which the papers' learning rates were chosen.
CONV_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Linear(nn.Module):
    width: int
    dtype: DTypeLike
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = SWIN_INIT

    @nn.compact
    def __call__(self, x: Float[Array, "*b c"]) -> Float[Array, "*b width"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,)) if self.use_bias else None
        return project(x.astype(self.dtype), kernel, bias)


def linear(width: int, dtype: DTypeLike, name: str, **options: Any) -> Linear:
    return Linear(width, dtype, name=name, **options)


def layer_norm(dtype: DTypeLike, name: str, **options: Any) -> nn.LayerNorm:
    """Flax normalises in float32 whatever the dtype, which applies to the result alone."""
    return nn.LayerNorm(epsilon=NORM_EPSILON, dtype=dtype, name=name, **options)


def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """The exact GELU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def rematerialised(module: type[nn.Module], enabled: bool) -> Any:
    """The module class, made to recompute its activations in the backward pass if enabled."""
    return nn.remat(module) if enabled else module


class FeedForward(nn.Module):
    """The second half of a pre-norm transformer block: x + MLP(LayerNorm(x))."""

    start_as_identity: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*b c"]) -> Float[Array, "*b c"]:
        width = x.shape[-1]
        output_init = nn.initializers.zeros if self.start_as_identity else SWIN_INIT
        hidden = gelu(linear(4 * width, self.dtype, "hidden")(layer_norm(self.dtype, "norm")(x)))
        return x + linear(width, self.dtype, "output", kernel_init=output_init)(hidden)
