"""The multi-transformer U-Net (PeerJ 12:e17005): Swin blocks and deformable attention."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from hst_jax.config.models import MultiTransformerUNetOptions
from hst_jax.layers.basic import layer_norm, linear, rematerialised
from hst_jax.layers.deformable import DeformableBlock
from hst_jax.layers.patches import PatchExpanding
from hst_jax.layers.swin import SwinStage
from hst_jax.models.base import Decoder, DropoutKeys, Head, SegmentationModel
from hst_jax.models.encoders.base import Encoder, LevelBlocks, Maps
from hst_jax.models.encoders.swin import SwinEncoder
from hst_jax.models.encoders.swin_weights import SwinSlot
from hst_jax.ops.grids import fold_patches, upsample


class PatchConcat(nn.Module):
    """Fuses a decoder map with the encoder's map at its scale and, if asked, those beside it."""

    level: int
    neighbours: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], encoded: Maps) -> Float[Array, "b h w c"]:
        _, height, width, channels = x.shape
        parts = [x, encoded[self.level]]
        if self.neighbours and self.level > 0:
            parts.append(fold_patches(encoded[self.level - 1], 2))
        fused = linear(channels, self.dtype, "fusion")(jnp.concatenate(parts, -1))
        if not self.neighbours:
            return fused
        # The coarser map's share of the layer commutes with upsampling, and is cheaper first.
        coarser = linear(channels, self.dtype, "coarser", use_bias=False)(encoded[self.level + 1])
        return fused + upsample(coarser, 2)[:, :height, :width]


class PatchConcatDecoder(Decoder):
    """Patch expanding, then patch concat, at each level.

    Attributes:
        skips: as in `MultiTransformerUNetOptions`.
        final_width: channels at full resolution; 0 upsamples the logits instead.
        blocks: what follows at each level, if anything.
    """

    skips: str = MultiTransformerUNetOptions.skips
    final_width: int = 0
    blocks: LevelBlocks | None = None

    @nn.nowrap
    def problems(self) -> Iterator[str]:
        return MultiTransformerUNetOptions(
            skips=self.skips, final_width=self.final_width
        ).problems()

    @nn.compact
    def __call__(self, maps: Maps, train: bool = False, keys: DropoutKeys = None) -> list[Head]:
        x = maps[-1]
        for level in reversed(range(len(maps) - 1)):
            _, height, width, channels = maps[level].shape
            x = PatchExpanding(channels, 2, self.dtype, name=f"expanding{level}")(x)
            x = x[:, :height, :width]
            if self.skips != "none":
                neighbours = self.skips == "neighbours"
                x = PatchConcat(level, neighbours, self.dtype, name=f"concat{level}")(x, maps)
            if self.blocks:
                x = self.blocks(x, level)
        x = layer_norm(self.dtype, "final_norm")(x)
        if self.final_width:
            x = rematerialised(PatchExpanding, self.remat)(
                self.final_width, self.stride, self.dtype, name="final_expanding"
            )(x)
        logits = linear(self.outputs, self.dtype, "head")(x)
        return [Head(logits, 1 if self.final_width else self.stride)]


class MultiTransformerUNet(SegmentationModel, MultiTransformerUNetOptions):
    """The multi-transformer U-Net. The defaults are our reading of its paper."""

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        # As in Swin-Unet, the decoder's blocks start from the same weights as the encoder's.
        mirrored = tuple(
            SwinSlot(f"decoder{level}", "blocks", level, blocks, depth=len(self.depths))
            for level, blocks in enumerate(self.decoder_depths)
        )
        encoder = SwinEncoder(
            width=self.width,
            depths=self.depths,
            heads=self.heads,
            window=self.window,
            normalise_skips=self.skips != "none",
            blocks=self.encoder_blocks,
            further_slots=mirrored,
            parent=None,
        )
        decoder = PatchConcatDecoder(
            skips=self.skips, final_width=self.final_width, blocks=self.decoder_blocks, parent=None
        )
        return encoder, decoder

    @nn.nowrap
    def encoder_blocks(self, x: Float[Array, "b h w c"], level: int) -> Float[Array, "b h w c"]:
        """After a level's Swin blocks, a deformable one."""
        if level in self.deformable_encoder:
            x = self.deformable(x, level, f"encoder{level}_deformable")
        return x

    @nn.nowrap
    def decoder_blocks(self, x: Float[Array, "b h w c"], level: int) -> Float[Array, "b h w c"]:
        """A deformable block, then Swin blocks."""
        if level in self.deformable_decoder:
            x = self.deformable(x, level, f"decoder{level}_deformable")
        return SwinStage(
            self.decoder_depths[level],
            self.heads[level],
            self.window,
            remat=self.remat,
            dtype=self.dtype,
            name=f"decoder{level}",
        )([x])[0]

    @nn.nowrap
    def deformable(
        self, x: Float[Array, "b h w c"], level: int, name: str
    ) -> Float[Array, "b h w c"]:
        return rematerialised(DeformableBlock, self.remat)(
            self.heads[level],
            self.offset_groups[level],
            self.offset_kernels[level],
            self.offset_strides[level],
            self.bias_table_size,
            self.dtype,
            name=name,
        )(x)
