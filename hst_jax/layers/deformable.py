"""Deformable attention (Xia et al., CVPR 2022), as the multi-transformer U-Net uses it."""

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.layers.basic import CONV_INIT, SWIN_INIT, FeedForward, gelu, layer_norm, linear
from hst_jax.ops.attention import attend
from hst_jax.ops.products import depthwise_conv
from hst_jax.ops.sampling import sample, sample_displacements


class OffsetNet(nn.Module):
    """Where to sample (eq. 7): each cell's centre, moved by at most one cell along each axis."""

    kernel: int
    stride: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, queries: Float[Array, "b h w c"]) -> Float[Array, "b n 2"]:
        width = queries.shape[-1]
        kernel = self.param("kernel", CONV_INIT, (self.kernel, self.kernel, 1, width))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        x = depthwise_conv(queries, kernel[:, :, 0].astype(self.dtype), self.stride) + bias
        x = gelu(layer_norm(jnp.float32, "norm")(x))
        offsets = nn.Dense(
            2, use_bias=False, precision="highest", kernel_init=SWIN_INIT, name="offsets"
        )(x)

        grid = x.shape[1:3]
        cell = (2 / np.array(grid)).astype(np.float32)
        centres = (np.moveaxis(np.indices(grid, np.float32), 0, -1) + 0.5) * cell - 1
        return einops.rearrange(centres + cell * jnp.tanh(offsets), "b h w yx -> b (h w) yx")


class DeformableAttention(nn.Module):
    """Every query attends to keys and values projected from the sampled points (eq. 6, 7)."""

    heads: int
    groups: int
    kernel: int
    stride: int
    table_size: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        _, height, width, channels = x.shape

        def by_group(maps: Float[Array, "b h w c"]) -> Float[Array, "grouped h w share"]:
            return einops.rearrange(maps, "b y x (g c) -> (b g) y x c", g=self.groups)

        def by_head(tokens: Float[Array, "b *t c"]) -> Float[Array, "b heads t d"]:
            return einops.rearrange(tokens, "b ... (h d) -> b h (...) d", h=self.heads)

        query = linear(channels, self.dtype, "query")(x)
        points = OffsetNet(self.kernel, self.stride, self.dtype, name="offset_net")(by_group(query))
        sampled = einops.rearrange(
            sample(by_group(x), points), "(b g) n c -> b n (g c)", g=self.groups
        )
        key = linear(channels, self.dtype, "key")(sampled)
        value = linear(channels, self.dtype, "value")(sampled)

        points = einops.rearrange(points, "(b g) n yx -> b g n yx", g=self.groups)
        table = self.param("position_bias", SWIN_INIT, (self.heads, *(self.table_size,) * 2))
        table = einops.rearrange(table, "(g h) i j -> g h i j", g=self.groups)
        bias = sample_displacements(table, points, height, width)
        bias = einops.rearrange(bias, "b g h y x n -> b (g h) (y x) n")

        mixed, weights = attend(by_head(query), by_head(key), by_head(value), bias)
        by_pixel = einops.rearrange(weights, "b h (y x) n -> b h y x n", y=height)
        self.sow("intermediates", "points", (points, by_pixel))
        mixed = einops.rearrange(mixed, "b h (y x) d -> b y x (h d)", y=height)
        return linear(channels, self.dtype, "output", kernel_init=nn.initializers.zeros)(mixed)


class DeformableBlock(nn.Module):
    """Starts as the identity, so that pretrained blocks after it see the input they know."""

    heads: int
    groups: int
    kernel: int
    stride: int
    table_size: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        attention = DeformableAttention(
            self.heads,
            self.groups,
            self.kernel,
            self.stride,
            self.table_size,
            self.dtype,
            name="attention",
        )
        x = x + attention(layer_norm(self.dtype, "norm")(x))
        return FeedForward(start_as_identity=True, dtype=self.dtype, name="mlp")(x)
