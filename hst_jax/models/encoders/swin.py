"""The Swin Transformer (Liu et al., 2021) as an encoder."""

from collections.abc import Iterator

import flax.linen as nn
from jaxtyping import Array, Float, PyTree

from hst_jax.layers.basic import layer_norm
from hst_jax.layers.patches import PatchEmbedding, PatchMerging
from hst_jax.layers.swin import SwinStage
from hst_jax.models.encoders.base import Encoder, LevelBlocks, Maps
from hst_jax.models.encoders.swin_weights import SwinSlot, depth_in, load_swin
from hst_jax.models.pretrained import ParamPath, Pretrained


class SwinEncoder(Encoder):
    """The defaults are Swin-T's.

    Attributes:
        width: C. Levels have widths C, 2C, ... at strides 4, 8, ...
        depths, heads: each level's blocks and attention heads.
        window: the side of an attention window.
        normalise_skips: pass every map through a LayerNorm, not only the last. A pretrained
            stream grows with depth.
        blocks: what follows each level's Swin blocks, if anything.
        further_slots: other Swin layers of the model that start from the same weights.
    """

    width: int = 96
    depths: tuple[int, ...] = (2, 2, 6, 2)
    heads: tuple[int, ...] = (3, 6, 12, 24)
    window: int = 7
    normalise_skips: bool = True
    blocks: LevelBlocks | None = None
    further_slots: tuple[SwinSlot, ...] = ()

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(4 * 2**level for level in range(len(self.depths)))

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.width * 2**level for level in range(len(self.depths)))

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Maps:
        x = PatchEmbedding(self.width, self.dtype, name="embedding")(self.normalise(images))
        maps = []
        for level, depth in enumerate(self.depths):
            if level > 0:
                x = PatchMerging(self.dtype, name=f"merging{level}")(x)
            (x,) = SwinStage(
                depth,
                self.heads[level],
                self.window,
                remat=self.remat,
                dtype=self.dtype,
                name=f"encoder{level}",
            )([x])
            if self.blocks:
                x = self.blocks(x, level)
            normalised = self.normalise_skips or level == len(self.depths) - 1
            maps.append(layer_norm(self.dtype, f"norm{level}")(x) if normalised else x)
        return maps

    @nn.nowrap
    def depth(self, path: ParamPath) -> int | None:
        return depth_in(self._slots(), path)

    @nn.nowrap
    def load(self, params: PyTree, source: str) -> Pretrained:
        return load_swin(self._slots(), params, source)

    @nn.nowrap
    def _slots(self) -> Iterator[SwinSlot]:
        yield SwinSlot("embedding", "embedding")
        for level, blocks in enumerate(self.depths):
            if level > 0:
                yield SwinSlot(f"merging{level}", "merging", level)
            yield SwinSlot(f"encoder{level}", "blocks", level, blocks)
        yield from self.further_slots
