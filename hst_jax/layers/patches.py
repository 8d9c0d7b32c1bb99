"""Swin's changes of scale."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.layers.basic import CONV_INIT, layer_norm, linear
from hst_jax.ops.grids import fold_patches, unfold_patches


class PatchEmbedding(nn.Module):
    """A token for each 4x4 patch of an image."""

    width: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"]) -> Float[Array, "b h/4 w/4 width"]:
        project = linear(self.width, self.dtype, "projection", kernel_init=CONV_INIT)
        return layer_norm(self.dtype, "norm")(project(fold_patches(images, 4)))


class PatchMerging(nn.Module):
    """Half the resolution, twice the width."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h/2 w/2 2*c"]:
        patches = layer_norm(self.dtype, "norm")(fold_patches(x, 2))
        return linear(2 * x.shape[-1], self.dtype, "reduction", use_bias=False)(patches)


class PatchExpanding(nn.Module):
    """`factor` times the resolution."""

    width: int
    factor: int = 2
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h*factor w*factor width"]:
        x = linear(self.factor**2 * self.width, self.dtype, "expansion", use_bias=False)(x)
        return layer_norm(self.dtype, "norm")(unfold_patches(x, self.factor))
