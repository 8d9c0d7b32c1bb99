"""HST-MRF: the heterogeneous Swin Transformer with multiple receptive fields (arXiv 2304.04614)."""

import functools
from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from hst_jax.config.models import HSTMRFOptions
from hst_jax.layers.basic import CONV_INIT, gelu, layer_norm, linear, rematerialised
from hst_jax.layers.convs import Conv3x3, Convs, UpConv
from hst_jax.layers.patches import PatchEmbedding, PatchMerging
from hst_jax.layers.swin import Branches, SwinStage
from hst_jax.models.base import Decoder, DropoutKeys, Head, SegmentationModel, options_of
from hst_jax.models.encoders.base import Encoder, Maps
from hst_jax.models.encoders.swin_weights import SwinSlot, depth_in, load_swin
from hst_jax.models.pretrained import ParamPath, Pretrained
from hst_jax.ops.dropout import dropout
from hst_jax.ops.grids import fold_patches, max_plus_mean, pad_to_multiple
from hst_jax.ops.softpool import softpool, softpool_patches


class AdaptivePatchEmbedding(nn.Module):
    """APE (eq. 1): SoftPool over each 2x2 patch, then a linear layer."""

    width: int
    pool: bool = True  # False: flatten the patch instead
    start_at_zero: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h//2 w//2 width"]:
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
        self, x: Float[Array, "b h w c"], train: bool = False, keys: DropoutKeys = None
    ) -> Float[Array, "b h w c"]:
        width = x.shape[-1]
        pooled = softpool(x, (1, 2)) if self.pooling == "soft" else max_plus_mean(x)
        hidden = gelu(linear(width // 2, self.dtype, "hidden", kernel_init=CONV_INIT)(pooled))
        if train and self.dropout:
            keys = jax.random.split(self.make_rng("dropout"), len(x)) if keys is None else keys
            hidden = dropout(hidden, self.dropout, keys, self.site)
        gate = nn.sigmoid(linear(width, self.dtype, "output", kernel_init=CONV_INIT)(hidden))
        return x * (1 + gate[:, None, None])


class HSTEncoder(Encoder, HSTMRFOptions):
    """HST-MRF's branches through five stages, joined at each.

    It takes `HSTMRFOptions`, of which `dropout` and `channel_attention` are for `SCADecoder`.
    """

    @property
    def strides(self) -> tuple[int, ...]:
        return (1, 2, 4, 8, 16)

    @property
    def widths(self) -> tuple[int, ...]:
        copies = 1 if self.bilinear_pooling else len(self.dilations)
        return tuple(copies * self.width * stride for stride in self.strides)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Maps:
        images = pad_to_multiple(self.normalise(images), 16, 16)
        convs = functools.partial(
            rematerialised(Convs, self.remat), norm=self.norm, training=train, dtype=self.dtype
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
        if self.bilinear_pooling:  # eq. 6's Hadamard product
            return [functools.reduce(jnp.multiply, branches) for branches in stages]
        return [jnp.concatenate(branches, -1) for branches in stages]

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
    def depth(self, path: ParamPath) -> int | None:
        return depth_in(self._slots(), path) if self.swin_stem else None

    @nn.nowrap
    def load(self, params: PyTree, source: str) -> Pretrained:
        if not self.swin_stem:
            return super().load(params, source)
        return load_swin(self._slots(), params, source)

    @nn.nowrap
    def _slots(self) -> Iterator[SwinSlot]:
        branches = len(self.dilations)
        for r in range(branches):
            yield SwinSlot(f"embedding_{r}", "embedding")
            yield SwinSlot(f"merging4_{r}", "merging", 1)
            yield SwinSlot(f"merging5_{r}", "merging", 2)
        for i, blocks in enumerate(self.depths):
            if self.heterogeneous:
                yield SwinSlot(f"stage{i + 3}", "blocks", i, blocks, branches)
            else:
                for r in range(branches):
                    yield SwinSlot(f"stage{i + 3}_{r}", "blocks", i, blocks)


class SCADecoder(Decoder):
    """MBP's convolutions (eq. 6, 7), then SCA, at each stage. Y1, Y3 and the last have heads.

    Attributes:
        norm, channel_attention, dropout: as in `HSTMRFOptions`.
        branches: how many maps lie side by side in each of the encoder's.
    """

    norm: str = HSTMRFOptions.norm
    channel_attention: str = HSTMRFOptions.channel_attention
    dropout: float = HSTMRFOptions.dropout
    branches: int = 1

    @nn.nowrap
    def problems(self) -> Iterator[str]:
        return HSTMRFOptions(norm=self.norm, channel_attention=self.channel_attention).problems()

    @nn.compact
    def __call__(self, maps: Maps, train: bool = False, keys: DropoutKeys = None) -> list[Head]:
        def stage(self: SCADecoder, t: int, x: Array, below: list[Array]) -> Array:
            _, rows, columns, width = x.shape
            width //= self.branches
            parts = [UpConv(width, self.dtype, name=f"up{t}")(y)[:, :rows, :columns] for y in below]
            convs = Convs(width, 1, self.norm, train, self.dtype, name=f"mbp{t}")
            y = convs(jnp.concatenate([x, *parts], -1))
            if self.channel_attention == "none":
                return y
            return ChannelAttention(
                self.channel_attention, self.dropout, t, self.dtype, name=f"sca{t}"
            )(y, train, keys)

        run = nn.remat(stage, static_argnums=(1,)) if self.remat else stage
        ys: list[Array] = []  # Y1, Y2, ..., from the coarsest
        for t, x in enumerate(reversed(maps), 1):
            ys.append(run(self, t, x, ys[-1:]))

        side = functools.partial(
            nn.Conv, self.outputs, (1, 1), kernel_init=CONV_INIT, dtype=self.dtype
        )
        return [
            Head(Conv3x3(self.outputs, dtype=self.dtype, name="head")(ys[-1]), self.stride),
            *(
                Head(side(name=f"head_{t}")(ys[t - 1]), self.stride * 2 ** (len(ys) - t))
                for t in (1, 3)
                if t < len(ys)
            ),
        ]


class HSTMRF(SegmentationModel, HSTMRFOptions):
    """HST-MRF. The defaults are the paper's."""

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        decoder = SCADecoder(
            norm=self.norm,
            channel_attention=self.channel_attention,
            dropout=self.dropout,
            branches=1 if self.bilinear_pooling else len(self.dilations),
            parent=None,
        )
        return HSTEncoder(**options_of(self, HSTMRFOptions), parent=None), decoder
