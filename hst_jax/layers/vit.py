"""The Vision Transformer's layers (Dosovitskiy et al., 2021), as DINOv2 has them."""

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.layers.basic import SWIN_INIT, gelu, linear
from hst_jax.ops.attention import attend
from hst_jax.ops.grids import fold_patches
from hst_jax.ops.windows import Windows

PATCH = 16
_HEAD_WIDTH = 64  # in every DINOv2. A file of weights does not tell it.
POSITIONS = 37  # the side of the grid that DINOv2 learned


def vit_norm(dtype: DTypeLike, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-6, dtype=dtype, name=name)


def bicubic(old: int, new: int) -> Float[np.ndarray, "{new} {old}"]:
    """Resampling by PyTorch's cubic (a = -0.75, edges repeated), which JAX's is not."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t = np.abs(centres - taps)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)


class TokenEmbedding(nn.Module):
    """The class token, then a token for each patch, row by row, with their positions."""

    width: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"]) -> Float[Array, "b tokens width"]:
        x = linear(self.width, self.dtype, "projection")(fold_patches(images, PATCH))
        batch, rows, columns, _ = x.shape
        positions = self.param("positions", SWIN_INIT, (POSITIONS, POSITIONS, self.width))
        positions = bicubic(POSITIONS, rows) @ positions.reshape(POSITIONS, -1)
        positions = bicubic(POSITIONS, columns) @ positions.reshape(rows, POSITIONS, -1)
        first = self.param("class_token", SWIN_INIT, (self.width,))
        first = jnp.broadcast_to(first, (batch, 1, self.width))
        return jnp.concatenate(
            [first, (x + positions).reshape(batch, rows * columns, self.width)], 1
        )


class GlobalAttention(nn.Module):
    """Every token attends to all. `grid` is the shape of those after the class token."""

    grid: tuple[int, int]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b t c"]) -> Float[Array, "b t c"]:
        width = x.shape[-1]
        query, key, value = (
            einops.rearrange(part, "b t (h d) -> b h t d", d=min(width, _HEAD_WIDTH))
            for part in jnp.split(linear(3 * width, self.dtype, "qkv")(x), 3, -1)
        )
        mixed, weights = attend(query, key, value)
        among_patches = weights[:, None, :, 1:, 1:]
        among_patches /= among_patches.sum(-1, keepdims=True)
        one_window = Windows(*self.grid, max(self.grid), False)
        self.sow("intermediates", "windows", (one_window, among_patches))
        return linear(width, self.dtype, "output")(einops.rearrange(mixed, "b h t d -> b t (h d)"))


class ViTBlock(nn.Module):
    """Pre-norm attention and MLP, each scaled by channel. The stream between them is float32."""

    grid: tuple[int, int]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b t c"]) -> Float[Array, "b t c"]:
        width = x.shape[-1]
        attention = GlobalAttention(self.grid, self.dtype, name="attention")
        update = attention(vit_norm(self.dtype, "attention_norm")(x))
        x = x + self.param("attention_scale", nn.initializers.ones, (width,)) * update

        hidden = linear(4 * width, self.dtype, "mlp_hidden")(vit_norm(self.dtype, "mlp_norm")(x))
        # In bfloat16 a CPU would round after each of GELU's operations, at twice the cost.
        update = linear(width, self.dtype, "mlp_output")(gelu(hidden.astype(jnp.float32)))
        return x + self.param("mlp_scale", nn.initializers.ones, (width,)) * update
