"""HST-MRF: the heterogeneous Swin Transformer with multiple receptive fields (arXiv 2304.04614)."""

import functools
import math
from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key

from hst_jax.layers.basic import CONV_INIT, gelu, layer_norm, linear, rematerialised
from hst_jax.layers.convs import Conv3x3, Convs, UpConv
from hst_jax.layers.patches import PatchEmbedding, PatchMerging
from hst_jax.layers.swin import Branches, SwinStage
from hst_jax.models.base import Logits, SegmentationModel, SwinSlot
from hst_jax.ops.dropout import dropout
from hst_jax.ops.grids import fold_patches, max_plus_mean, pad_to_multiple, upsample
from hst_jax.ops.softpool import softpool, softpool_patches


class AdaptivePatchEmbedding(nn.Module):
    """APE (eq. 1): SoftPool over each 2x2 patch, then a linear layer."""

    width: int
    pool: bool = True  # False: flatten the patch instead
    start_at_zero: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h/2 w/2 width"]:
        patches = softpool_patches(x, 2) if self.pool else fold_patches(x, 2)
        init = nn.initializers.zeros if self.start_at_zero else CONV_INIT
        return linear(self.width, self.dtype, "projection", kernel_init=init)(patches)


class ChannelAttention(nn.Module):
    """SCA (eq. 8-10)."""

    pooling: str = "soft"
    dropout: float = 0.5
    site: int = 0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w c"], keys: Key[Array, " b"] | None = None
    ) -> Float[Array, "b h w c"]:
        width = x.shape[-1]
        pooled = softpool(x, (1, 2)) if self.pooling == "soft" else max_plus_mean(x)
        hidden = gelu(linear(width // 2, self.dtype, "hidden", kernel_init=CONV_INIT)(pooled))
        if keys is not None:
            hidden = dropout(hidden, self.dropout, keys, self.site)
        gate = nn.sigmoid(linear(width, self.dtype, "output", kernel_init=CONV_INIT)(hidden))
        return x * (1 + gate[:, None, None])


class HSTMRF(SegmentationModel):
    """Five stages, of widths C to 16C at strides 1 to 16. The defaults are the paper's."""

    width: int = 96
    dilations: tuple[int, ...] = (1, 2)  # one branch each
    depths: tuple[int, ...] = (2, 2, 2)  # of stages 3 to 5, as are the heads
    heads: tuple[int, ...] = (4, 4, 4)
    window: int = 8
    attention_width: int = 96  # 0: each stage's own width
    dropout: float = 0.5
    norm: str = "group"
    swin_stem: bool = False  # add Swin's patch embedding, which pretrained blocks expect
    adaptive_embedding: bool = True
    heterogeneous: bool = True
    bilinear_pooling: bool = True
    channel_attention: str = "soft"

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w 3"], keys: Key[Array, " b"] | None = None
    ) -> Logits:
        _, height, width, _ = images.shape
        stages = self.encode(pad_to_multiple(self.normalise(images), 16, 16), keys is not None)
        y1, _, y3, _, y5 = self.decode(stages, keys)

        side = functools.partial(
            nn.Conv, self.outputs, (1, 1), kernel_init=CONV_INIT, dtype=self.dtype
        )
        main, *auxiliary = (
            upsample(logits.astype(jnp.float32), factor)[:, :height, :width]
            for logits, factor in (
                (Conv3x3(self.outputs, dtype=self.dtype, name="head")(y5), 1),
                (side(name="head_1")(y1), 16),
                (side(name="head_3")(y3), 4),
            )
        )
        return Logits(main, tuple(auxiliary))

    @nn.nowrap
    def encode(self, images: Float[Array, "b h w 3"], training: bool) -> list[Branches]:
        """The branches' maps X at each of the five stages."""
        convs = functools.partial(
            rematerialised(Convs, self.remat), norm=self.norm, training=training, dtype=self.dtype
        )
        first, second, stream = [], [], []
        for r, dilation in enumerate(self.dilations):
            x1 = convs(self.width, dilation, name=f"stage1_{r}")(images)
            # A 2x2 convolution of stride 2.
            x2 = linear(self.width, self.dtype, f"down_{r}", kernel_init=CONV_INIT)(
                fold_patches(x1, 2)
            )
            x2 = convs(2 * self.width, dilation, name=f"stage2_{r}")(x2)
            tokens = rematerialised(AdaptivePatchEmbedding, self.remat)(
                4 * self.width, self.adaptive_embedding, self.swin_stem, self.dtype, name=f"ape_{r}"
            )(x2)
            if self.swin_stem:
                tokens += PatchEmbedding(4 * self.width, self.dtype, name=f"embedding_{r}")(images)
            first.append(x1)
            second.append(x2)
            stream.append(tokens)

        # Pretrained branches start equal, and a bias of 1 lets their product keep its sign.
        norm_bias = nn.initializers.ones if self.swin_stem else nn.initializers.zeros
        stages = [first, second]
        for stage in (3, 4, 5):
            if stage > 3:
                stream = [
                    PatchMerging(self.dtype, name=f"merging{stage}_{r}")(x)
                    for r, x in enumerate(stream)
                ]
            stream = self.transform(stream, stage)
            stages.append(
                [
                    layer_norm(self.dtype, f"norm{stage}_{r}", bias_init=norm_bias)(x)
                    for r, x in enumerate(stream)
                ]
            )
        return stages

    @nn.nowrap
    def transform(self, stream: Branches, stage: int) -> Branches:
        """HST (eq. 2-5), or a Swin stage for each branch alone."""
        blocks = functools.partial(
            SwinStage,
            self.depths[stage - 3],
            self.heads[stage - 3],
            self.window,
            self.attention_width,
            self.remat,
            self.dtype,
        )
        if self.heterogeneous:
            return blocks(name=f"stage{stage}")(stream)
        return [blocks(name=f"stage{stage}_{r}")([x])[0] for r, x in enumerate(stream)]

    @nn.nowrap
    def decode(
        self, stages: list[Branches], keys: Key[Array, " b"] | None
    ) -> list[Float[Array, "b _ _ _"]]:
        """Y1 to Y5, from the coarsest to the finest: MBP (eq. 6, 7), then SCA."""

        def stage(model: HSTMRF, t: int, branches: Branches, below: list[Array]) -> Array:
            width = branches[0].shape[-1]
            parts = [math.prod(branches)] if model.bilinear_pooling else list(branches)
            parts += [UpConv(width, model.dtype, name=f"up{t}")(y) for y in below]
            convs = Convs(width, 1, model.norm, keys is not None, model.dtype, name=f"mbp{t}")
            y = convs(jnp.concatenate(parts, -1))
            if model.channel_attention == "none":
                return y
            return ChannelAttention(
                model.channel_attention, model.dropout, t, model.dtype, name=f"sca{t}"
            )(y, keys)

        run = nn.remat(stage, static_argnums=(1,)) if self.remat else stage
        outputs: list[Array] = []
        for t, branches in enumerate(reversed(stages), 1):
            outputs.append(run(self, t, branches, outputs[-1:]))
        return outputs

    @nn.nowrap
    def swin_slots(self) -> Iterator[SwinSlot]:
        if not self.swin_stem:
            return
        branches = len(self.dilations)
        for r in range(branches):
            yield SwinSlot((f"embedding_{r}",), "embedding")
            yield SwinSlot((f"merging4_{r}",), "merging", 1)
            yield SwinSlot((f"merging5_{r}",), "merging", 2)
        for i, depth in enumerate(self.depths):
            if self.heterogeneous:
                yield SwinSlot((f"stage{i + 3}",), "blocks", i, depth, branches)
            else:
                for r in range(branches):
                    yield SwinSlot((f"stage{i + 3}_{r}",), "blocks", i, depth)

    @nn.nowrap
    def activations_per_pixel(self, size: int) -> float:
        blocks = sum(depth / 2**i for i, depth in enumerate(self.depths))
        return self.width * (25 + len(self.dilations) * (12 + 7 * blocks))

    @nn.nowrap
    def problems(self) -> Iterator[str]:
        if self.width < 2:
            yield "model.width must be at least 2."
        if not self.dilations or min(self.dilations) < 1:
            yield "model.dilations needs one positive number for each branch."
        if self.channel_attention not in ("soft", "max_avg", "none"):
            yield "model.channel_attention must be soft, max_avg or none."
        if len(self.depths) != 3 or len(self.heads) != 3:
            yield "model.depths and model.heads need three numbers each, for stages 3 to 5."
        for i, heads in enumerate(self.heads):
            inner = self.attention_width or 4 * self.width * 2**i
            if heads < 1 or inner % heads:
                yield f"model.heads: {heads} does not divide stage {i + 3}'s width of {inner}."
