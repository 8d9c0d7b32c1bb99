"""The U-Net baseline (Ronneberger et al., 2015), with padded convolutions and norms."""

import functools
from collections.abc import Iterator

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from hst_jax.layers.basic import CONV_INIT, linear, rematerialised
from hst_jax.layers.convs import Convs, UpConv
from hst_jax.models.base import Logits, SegmentationModel
from hst_jax.ops.grids import pad_to_multiple


class UNet(SegmentationModel):
    width: int = 64
    levels: int = 5
    norm: str = "group"

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w 3"], keys: Key[Array, " b"] | None = None
    ) -> Logits:
        _, height, width, _ = images.shape
        convs = functools.partial(
            rematerialised(Convs, self.remat),
            norm=self.norm,
            training=keys is not None,
            dtype=self.dtype,
        )
        stride = 2 ** (self.levels - 1)
        x = pad_to_multiple(self.normalise(images), stride, stride)
        skips = []
        for level in range(self.levels):
            if level > 0:
                skips.append(x)
                x = nn.max_pool(x, window_shape=(2, 2), strides=(2, 2))
            x = convs(self.width * 2**level, name=f"encoder{level}")(x)
        for level, skip in reversed(list(enumerate(skips))):
            x = UpConv(skip.shape[-1], self.dtype, name=f"up{level}")(x)
            x = convs(skip.shape[-1], name=f"decoder{level}")(jnp.concatenate([skip, x], -1))
        logits = linear(self.outputs, self.dtype, "head", kernel_init=CONV_INIT)(x)
        return Logits(logits[:, :height, :width].astype(jnp.float32))

    @nn.nowrap
    def activations_per_pixel(self, size: int) -> float:
        return 30 * self.width

    @nn.nowrap
    def problems(self) -> Iterator[str]:
        if self.levels < 1:
            yield "model.levels must be at least 1."
