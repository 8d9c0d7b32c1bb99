"""The multi-transformer U-Net (PeerJ 12:e17005): Swin blocks and deformable attention."""

from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key

from hst_jax.layers.basic import layer_norm, linear, rematerialised
from hst_jax.layers.deformable import DeformableBlock
from hst_jax.layers.patches import PatchEmbedding, PatchExpanding, PatchMerging
from hst_jax.layers.swin import SwinStage
from hst_jax.models.base import Logits, SegmentationModel, SwinSlot
from hst_jax.ops.grids import fold_patches, upsample

Scales = list[Float[Array, "b _ _ _"]]  # from the finest to the coarsest


class PatchConcat(nn.Module):
    """Fuses a decoder map with the encoder's map at its scale and, if asked, those beside it."""

    level: int
    neighbours: bool = True
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], encoded: Scales) -> Float[Array, "b h w c"]:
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


class MultiTransformerUNet(SegmentationModel):
    """Levels of widths C, 2C, ... at strides 4, 8, ...; the last is the bottleneck."""

    width: int = 96
    depths: tuple[int, ...] = (2, 2, 2, 2)
    decoder_depths: tuple[int, ...] = (2, 2, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 7
    deformable_encoder: tuple[int, ...] = (0, 1, 2, 3)  # the levels with a deformable block
    deformable_decoder: tuple[int, ...] = (0, 1, 2)
    offset_groups: tuple[int, ...] = (1, 2, 3, 6)
    offset_kernels: tuple[int, ...] = (9, 7, 5, 3)
    offset_strides: tuple[int, ...] = (8, 4, 2, 1)
    bias_table_size: int = 31
    skips: str = "neighbours"
    final_width: int = 96  # at full resolution; 0: upsample the logits instead

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w 3"], keys: Key[Array, " b"] | None = None
    ) -> Logits:
        _, height, width, _ = images.shape
        x = layer_norm(self.dtype, "final_norm")(self.decode(self.encode(self.normalise(images))))
        if self.final_width:
            x = rematerialised(PatchExpanding, self.remat)(
                self.final_width, 4, self.dtype, name="final_expanding"
            )(x)
        logits = linear(self.outputs, self.dtype, "head")(x).astype(jnp.float32)
        if not self.final_width:
            logits = upsample(logits, 4)
        return Logits(logits[:, :height, :width])

    @nn.nowrap
    def encode(self, images: Float[Array, "b h w 3"]) -> Scales:
        """Each level's output, normalised: a pretrained Swin's stream grows with depth."""
        x = PatchEmbedding(self.width, self.dtype, name="embedding")(images)
        encoded = []
        for level, depth in enumerate(self.depths):
            if level > 0:
                x = PatchMerging(self.dtype, name=f"merging{level}")(x)
            x = self.swin(x, level, depth, f"encoder{level}")
            if level in self.deformable_encoder:
                x = self.deformable(x, level, f"encoder{level}_deformable")
            if self.skips != "none" or level == len(self.depths) - 1:
                encoded.append(layer_norm(self.dtype, f"norm{level}")(x))
            else:
                encoded.append(x)
        return encoded

    @nn.nowrap
    def decode(self, encoded: Scales) -> Float[Array, "b h/4 w/4 c"]:
        x = encoded[-1]
        for level in reversed(range(len(self.decoder_depths))):
            _, height, width, channels = encoded[level].shape
            x = PatchExpanding(channels, 2, self.dtype, name=f"expanding{level}")(x)
            x = x[:, :height, :width]
            if self.skips != "none":
                neighbours = self.skips == "neighbours"
                x = PatchConcat(level, neighbours, self.dtype, name=f"concat{level}")(x, encoded)
            if level in self.deformable_decoder:
                x = self.deformable(x, level, f"decoder{level}_deformable")
            x = self.swin(x, level, self.decoder_depths[level], f"decoder{level}")
        return x

    @nn.nowrap
    def swin(
        self, x: Float[Array, "b h w c"], level: int, depth: int, name: str
    ) -> Float[Array, "b h w c"]:
        stage = SwinStage(
            depth, self.heads[level], self.window, remat=self.remat, dtype=self.dtype, name=name
        )
        return stage([x])[0]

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

    @nn.nowrap
    def swin_slots(self) -> Iterator[SwinSlot]:
        yield SwinSlot(("embedding",), "embedding")
        for level, depth in enumerate(self.depths):
            if level > 0:
                yield SwinSlot((f"merging{level}",), "merging", level)
            yield SwinSlot((f"encoder{level}",), "blocks", level, depth)
        for level, depth in enumerate(self.decoder_depths):
            yield SwinSlot((f"decoder{level}",), "blocks", level, depth, in_encoder=False)

    @nn.nowrap
    def activations_per_pixel(self, size: int) -> float:
        swin = sum(d / 2**i for ds in (self.depths, self.decoder_depths) for i, d in enumerate(ds))
        levels = self.deformable_encoder + self.deformable_decoder
        deformable = sum(2.0**-i for i in levels)
        # Each query has a score for every key, and the keys grow with the image.
        keys = {i: (size / (4 * 2**i * self.offset_strides[i])) ** 2 for i in levels}
        scores = sum(self.heads[i] * keys[i] / (4 * 2**i) ** 2 for i in levels)
        return self.width * (3 + 2 * swin + 2.5 * deformable) + 3 * scores + 5 * self.final_width

    @nn.nowrap
    def problems(self) -> Iterator[str]:
        levels = len(self.depths)
        if self.skips not in ("neighbours", "same", "none"):
            yield "model.skips must be neighbours, same or none."
        if self.final_width == 1:
            yield "model.final_width must be 0, or at least 2."
        if self.bias_table_size < 2:
            yield "model.bias_table_size must be at least 2."
        if len(self.decoder_depths) != levels - 1:
            yield f"model.decoder_depths needs {levels - 1} numbers, one fewer than model.depths."
        for key in ("heads", "offset_groups", "offset_kernels", "offset_strides"):
            if len(getattr(self, key)) < levels or min(getattr(self, key), default=0) < 1:
                yield f"model.{key} needs a positive number for each of the {levels} levels."
                return
        for key, count in (("deformable_encoder", levels), ("deformable_decoder", levels - 1)):
            if not set(getattr(self, key)) <= set(range(count)):
                yield f"model.{key} lists levels, from 0 to {count - 1}."
        for level in range(levels):
            if self.width * 2**level % self.heads[level]:
                yield f"model.heads: {self.heads[level]} does not divide level {level}'s width."
            if self.heads[level] % self.offset_groups[level]:
                yield f"model.offset_groups must divide model.heads at level {level}."
            if self.offset_kernels[level] % 2 == 0:
                yield "model.offset_kernels must be odd."
