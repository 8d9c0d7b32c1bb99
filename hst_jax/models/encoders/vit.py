"""A Vision Transformer as an encoder, which can start from DINOv2 (Oquab et al., 2023)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from hst_jax.config.models import ViTEncoderOptions
from hst_jax.layers.basic import layer_norm, linear, rematerialised
from hst_jax.layers.convs import ConvNormRelu
from hst_jax.layers.patches import PatchEmbedding, PatchMerging
from hst_jax.layers.vit import PATCH, TokenEmbedding, ViTBlock, vit_norm
from hst_jax.models.encoders.base import Encoder, LevelBlocks, Maps
from hst_jax.models.encoders.vit_weights import load_dinov2
from hst_jax.models.pretrained import ParamPath, Pretrained
from hst_jax.ops.grids import pad_to_multiple


class ViTEncoder(Encoder, ViTEncoderOptions):
    """Late blocks' tokens, joined, are the coarsest map. A small stem gives the finer two.

    It takes `ViTEncoderOptions`, and `blocks`: what follows each map, if anything.
    """

    blocks: LevelBlocks | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        return (PATCH // 4, PATCH // 2, PATCH)

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.map_width, 2 * self.map_width, 4 * self.map_width)

    @property
    def gains_from_bfloat16(self) -> bool:
        return self.width >= ViTEncoderOptions.width

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Maps:
        images = pad_to_multiple(self.normalise(images), PATCH, PATCH)
        grid = (images.shape[1] // PATCH, images.shape[2] // PATCH)

        x = TokenEmbedding(self.width, self.dtype, name="embedding")(images)
        norm, tapped = vit_norm(self.dtype, "token_norm"), []
        for i in range(self.taps[-1]):
            x = rematerialised(ViTBlock, self.remat)(grid, self.dtype, name=f"block{i}")(x)
            if i + 1 in self.taps:
                tapped.append(norm(x[:, 1:]))
        joined = linear(self.widths[-1], self.dtype, "joining")(jnp.concatenate(tapped, -1))
        joined = layer_norm(self.dtype, "joined_norm")(joined).reshape(-1, *grid, self.widths[-1])

        fine = PatchEmbedding(self.map_width, self.dtype, name="stem_embedding")(images)
        fine = ConvNormRelu(self.map_width, 1, "group", train, self.dtype, name="stem_conv")(fine)
        maps = [fine, PatchMerging(self.dtype, name="stem_merging")(fine), joined]
        return [self.blocks(x, level) if self.blocks else x for level, x in enumerate(maps)]

    @nn.nowrap
    def depth(self, path: ParamPath) -> int | None:
        """Each block is a level. The embedding goes with the first, the norm with the last."""
        depths = {f"block{i}": i for i in range(self.taps[-1])}
        return (depths | {"embedding": 0, "token_norm": self.taps[-1] - 1}).get(path[0])

    @nn.nowrap
    def load(self, params: PyTree, source: str) -> Pretrained:
        channels = params["embedding"]["projection"]["kernel"].shape[0] // PATCH**2
        return load_dinov2(source, self.width, self.taps[-1], channels)
