"""Swin's changes of scale."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key

from hst_jax.layers.basic import CONV_INIT, SWIN_INIT, layer_norm, linear
from hst_jax.ops.grids import fold_patches, unfold_patches


class PatchEmbedding(nn.Module):
    """A token for each 4x4 patch of an image."""

    width: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w c"]
    ) -> Float[Array, "b (h+3)//4 (w+3)//4 width"]:
        project = linear(self.width, self.dtype, "projection", kernel_init=CONV_INIT)
        return layer_norm(self.dtype, "norm")(project(fold_patches(images, 4)))


class PatchMerging(nn.Module):
    """Half the resolution, twice the width."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b (h+1)//2 (w+1)//2 2*c"]:
        patches = layer_norm(self.dtype, "norm")(fold_patches(x, 2))
        return linear(2 * x.shape[-1], self.dtype, "reduction", use_bias=False)(patches)


class PatchExpanding(nn.Module):
    """`factor` times the resolution. It starts as a projection with nearest-neighbour upsampling.

    From independent weights, a short run is spent on making a patch's pixels agree.
    """

    width: int
    factor: int = 2
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w c"]
    ) -> Float[Array, "b h*{self.factor} w*{self.factor} width"]:
        pixels = self.factor**2

        def repeated(key: Key[Array, ""], shape: tuple[int, int]) -> Float[Array, "c spread"]:
            return jnp.tile(SWIN_INIT(key, (shape[0], self.width)), pixels)

        expand = linear(
            pixels * self.width, self.dtype, "expansion", use_bias=False, kernel_init=repeated
        )
        return layer_norm(self.dtype, "norm")(unfold_patches(expand(x), self.factor))
