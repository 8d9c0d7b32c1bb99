"""The U-Net baseline (Ronneberger et al., 2015), with padded convolutions and norms."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hst_jax.config.models import UNetOptions
from hst_jax.layers.basic import CONV_INIT, linear, rematerialised
from hst_jax.layers.convs import Convs, UpConv
from hst_jax.models.base import Decoder, DropoutKeys, Head, SegmentationModel, options_of
from hst_jax.models.encoders.base import Encoder, Maps
from hst_jax.ops.grids import pad_to_multiple


class UNetEncoder(Encoder, UNetOptions):
    """Convolutions at each level, with max pooling between them. It takes `UNetOptions`."""

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(2**level for level in range(self.levels))

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.width * stride for stride in self.strides)

    @nn.compact
    def __call__(self, images: Float[Array, "b h w c"], train: bool = False) -> Maps:
        convs = rematerialised(Convs, self.remat)
        x = pad_to_multiple(self.normalise(images), self.strides[-1], self.strides[-1])
        maps = []
        for level, width in enumerate(self.widths):
            if level > 0:
                x = nn.max_pool(x, window_shape=(2, 2), strides=(2, 2))
            x = convs(width, 1, self.norm, train, self.dtype, name=f"encoder{level}")(x)
            maps.append(x)
        return maps


class UNetDecoder(Decoder):
    """Upsampling, the skip and convolutions, at each level. `norm` is "group" or "batch"."""

    norm: str = UNetOptions.norm

    @nn.compact
    def __call__(self, maps: Maps, train: bool = False, keys: DropoutKeys = None) -> list[Head]:
        convs = rematerialised(Convs, self.remat)
        *skips, x = maps
        for level, skip in reversed(list(enumerate(skips))):
            _, rows, columns, width = skip.shape
            x = UpConv(width, self.dtype, name=f"up{level}")(x)[:, :rows, :columns]
            x = jnp.concatenate([skip, x], -1)
            x = convs(width, 1, self.norm, train, self.dtype, name=f"decoder{level}")(x)
        logits = linear(self.outputs, self.dtype, "head", kernel_init=CONV_INIT)(x)
        return [Head(logits, self.stride)]


class UNet(SegmentationModel, UNetOptions):
    """A plain U-Net."""

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        encoder = UNetEncoder(**options_of(self, UNetOptions), parent=None)
        return encoder, UNetDecoder(norm=self.norm, parent=None)
