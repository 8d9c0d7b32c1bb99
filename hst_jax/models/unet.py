"""The U-Net baseline (Ronneberger et al., 2015), with padded convolutions and norms."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hst_jax.config.models import UNetOptions
from hst_jax.layers.basic import CONV_INIT, linear, rematerialised
from hst_jax.layers.convs import Convs, UpConv
from hst_jax.models.base import Decoder, DropoutKeys, Head, SegmentationModel, options_of
from hst_jax.models.encoders.base import Encoder, Maps
from hst_jax.ops.grids import fold_patches, max_pool, pad_to_multiple, unfold_patches


class UNetEncoder(Encoder, UNetOptions):
    """Convolutions at each level, with max pooling between them. It takes `UNetOptions`."""

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.patch * 2**level for level in range(self.levels))

    @property
    def widths(self) -> tuple[int, ...]:
        doubling = (self.width * 2**level for level in range(self.levels))
        return tuple(min(width, self.widest or width) for width in doubling)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Maps:
        convs = rematerialised(Convs, self.remat)
        x = pad_to_multiple(self.normalise(images), self.strides[-1], self.strides[-1])
        x, maps = fold_patches(x, self.patch), []
        for level, width in enumerate(self.widths):
            if level > 0:
                x = max_pool(x)
            x = convs(width, 1, self.norm, train, self.dtype, name=f"encoder{level}")(x)
            maps.append(x)
        return maps


class UNetDecoder(Decoder):
    """Upsampling, the skip and convolutions, at each level. Its fields are `UNetOptions`'."""

    norm: str = UNetOptions.norm
    patch: int = UNetOptions.patch
    skips: str = UNetOptions.skips

    @nn.compact
    def __call__(self, maps: Maps, train: bool = False, keys: DropoutKeys = None) -> list[Head]:
        convs = rematerialised(Convs, self.remat)
        *skips, x = maps
        for level, skip in reversed(list(enumerate(skips))):
            _, rows, columns, width = skip.shape
            x = UpConv(width, self.dtype, name=f"up{level}")(x)[:, :rows, :columns]
            x = skip + x if self.skips == "add" else jnp.concatenate([skip, x], -1)
            x = convs(width, 1, self.norm, train, self.dtype, name=f"decoder{level}")(x)
        logits = linear(self.outputs * self.patch**2, self.dtype, "head", kernel_init=CONV_INIT)(x)
        return [Head(unfold_patches(logits, self.patch), self.stride // self.patch)]


class UNet(SegmentationModel, UNetOptions):
    """A plain U-Net."""

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        encoder = UNetEncoder(**options_of(self, UNetOptions), parent=None)
        return encoder, UNetDecoder(norm=self.norm, patch=self.patch, skips=self.skips, parent=None)
