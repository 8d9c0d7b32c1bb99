"""Convolutional blocks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.layers.basic import CONV_INIT, NORM_EPSILON, linear
from hst_jax.ops.grids import unfold_patches
from hst_jax.ops.products import conv3x3


def group_count(width: int) -> int:
    """32, or the most groups that divide the width and keep three channels in each."""
    return max(n for n in range(1, max(1, min(32, width // 3)) + 1) if width % n == 0)


class GroupNorm(nn.Module):
    """As Flax's, but reduces over pixels before channels, which vectorises on narrow groups."""

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        width = x.shape[-1]
        groups = group_count(width)

        def group_mean(values: Float[Array, "b h w c"]) -> Float[Array, "b c"]:
            means = values.mean((1, 2)).reshape(-1, groups, width // groups).mean(-1)
            return jnp.repeat(means, width // groups, -1)

        values = x.astype(jnp.float32)
        mean = group_mean(values)
        variance = jnp.maximum(group_mean(values * values) - mean * mean, 0)
        scale = self.param("scale", nn.initializers.ones, (width,))
        scale = scale * jax.lax.rsqrt(variance + NORM_EPSILON)
        shift = self.param("bias", nn.initializers.zeros, (width,)) - mean * scale
        return (values * scale[:, None, None] + shift[:, None, None]).astype(x.dtype)


class Conv3x3(nn.Module):
    width: int
    dilation: int = 1
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w width"]:
        kernel = self.param("kernel", CONV_INIT, (3, 3, x.shape[-1], self.width))
        x = conv3x3(x.astype(self.dtype), kernel.astype(self.dtype), self.dilation)
        if not self.use_bias:
            return x
        return x + self.param("bias", nn.initializers.zeros, (self.width,)).astype(self.dtype)


class ConvNormRelu(nn.Module):
    width: int
    dilation: int
    norm: str
    training: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w width"]:
        x = Conv3x3(self.width, self.dilation, use_bias=False, dtype=self.dtype, name="conv")(x)
        if self.norm == "group":
            return nn.relu(GroupNorm(name="norm")(x))
        if self.norm != "batch":
            raise ValueError(f"norm must be 'group' or 'batch', not {self.norm!r}.")
        norm = nn.BatchNorm(momentum=0.9, epsilon=NORM_EPSILON, dtype=self.dtype, name="norm")
        return nn.relu(norm(x, use_running_average=not self.training))


class Convs(nn.Module):
    """Twice a 3x3 convolution, a norm and a ReLU."""

    width: int
    dilation: int = 1
    norm: str = "group"
    training: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w width"]:
        for name in ("first", "second"):
            x = ConvNormRelu(
                self.width, self.dilation, self.norm, self.training, self.dtype, name=name
            )(x)
        return x


class UpConv(nn.Module):
    """A 2x2 transposed convolution of stride 2. Its patches do not overlap, so it is a matmul."""

    width: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b 2*h 2*w width"]:
        spread = linear(4 * self.width, self.dtype, "spread", use_bias=False, kernel_init=CONV_INIT)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return unfold_patches(spread(x), 2) + bias.astype(self.dtype)
