"""Swin blocks over any number of branches. With one branch they are Swin's own."""

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.layers.basic import SWIN_INIT, FeedForward, layer_norm, linear, rematerialised
from hst_jax.ops.attention import attend
from hst_jax.ops.windows import Windows

Branches = list[Float[Array, "b h w c"]]


class WindowAttention(nn.Module):
    """W-HMSA, or SW-HMSA if shifted (HST-MRF's eq. 2-5).

    Summing the branches' Q Kᵀ is ordinary attention on their heads laid side by side.
    """

    heads: int
    window: int
    shifted: bool
    inner_width: int = 0  # 0: the branches' own width
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, branches: Branches) -> Branches:
        _, height, width, channels = branches[0].shape
        windows = Windows(height, width, self.window, self.shifted)
        tokens = [windows.split(x) for x in branches]

        def project(name: str) -> Float[Array, "b windows heads tokens d"]:
            parts = [
                linear(self.inner_width or channels, self.dtype, f"{name}_{r}")(x)
                for r, x in enumerate(tokens)
            ]
            return einops.rearrange(parts, "r b n t (h d) -> b n h t (r d)", h=self.heads)

        table = self.param("position_bias", SWIN_INIT, ((2 * self.window - 1) ** 2, self.heads))
        bias = einops.rearrange(table[windows.bias_index()], "q k h -> h q k")
        if any(windows.shift):
            bias = bias + windows.seam_mask()[:, None]

        mixed, weights = attend(project("query"), project("key"), project("value"), bias)
        self.sow("intermediates", "windows", (windows, weights))
        mixed = einops.rearrange(mixed, "b n h t (r d) -> r b n t (h d)", r=len(branches))
        return [
            linear(channels, self.dtype, f"output_{r}")(windows.join(mixed[r]))
            for r in range(len(branches))
        ]


class SwinBlock(nn.Module):
    """Branches share the attention weights, and have their own norms, projections and MLPs."""

    heads: int
    window: int
    shifted: bool
    inner_width: int = 0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, branches: Branches) -> Branches:
        attention = WindowAttention(
            self.heads, self.window, self.shifted, self.inner_width, self.dtype, name="attention"
        )
        updates = attention(
            [layer_norm(self.dtype, f"norm_{r}")(x) for r, x in enumerate(branches)]
        )
        return [
            FeedForward(dtype=self.dtype, name=f"mlp_{r}")(x + update)
            for r, (x, update) in enumerate(zip(branches, updates, strict=True))
        ]


class SwinStage(nn.Module):
    """Blocks at one scale, every second one with shifted windows."""

    depth: int
    heads: int
    window: int
    inner_width: int = 0
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, branches: Branches) -> Branches:
        block = rematerialised(SwinBlock, self.remat)
        for i in range(self.depth):
            branches = block(
                self.heads, self.window, i % 2 == 1, self.inner_width, self.dtype, name=f"block_{i}"
            )(branches)
        return branches
