"""A pretrained Vision Transformer under a light decoder, or under one of the papers'."""

import flax.linen as nn
from jaxtyping import Array, Float

from hst_jax.config.models import MultiTransformerUNetOptions, ViTEncoderOptions, ViTOptions
from hst_jax.layers.basic import CONV_INIT, linear, rematerialised
from hst_jax.layers.convs import ConvNormRelu
from hst_jax.layers.deformable import DeformableBlock
from hst_jax.models.base import Decoder, DropoutKeys, Head, SegmentationModel, options_of
from hst_jax.models.encoders.base import Encoder, Maps
from hst_jax.models.encoders.vit import ViTEncoder
from hst_jax.models.hst_mrf import SCADecoder
from hst_jax.models.mt_unet import PatchConcatDecoder
from hst_jax.models.unet import UNetDecoder
from hst_jax.ops.grids import upsample


class LightDecoder(Decoder):
    """One convolution a level, over the sum of the encoder's map and the coarser level's result."""

    @nn.compact
    def __call__(self, maps: Maps, train: bool = False, keys: DropoutKeys = None) -> list[Head]:
        x = maps[-1]
        for level, skip in reversed(list(enumerate(maps))):
            _, rows, columns, width = skip.shape
            if level < len(maps) - 1:
                x = linear(width, self.dtype, f"narrowing{level}", kernel_init=CONV_INIT)(x)
                x = skip + upsample(x, 2)[:, :rows, :columns]
            x = ConvNormRelu(width, 1, "group", train, self.dtype, name=f"decoder{level}")(x)
        logits = linear(self.outputs, self.dtype, "head", kernel_init=CONV_INIT)(x)
        return [Head(logits, self.stride)]


class ViTSegmenter(SegmentationModel, ViTOptions):
    """A Vision Transformer under a decoder. The defaults fit DINOv2-S."""

    @nn.nowrap
    def parts(self) -> tuple[Encoder, Decoder]:
        encoder = ViTEncoder(
            **options_of(self, ViTEncoderOptions),
            blocks=lambda x, level: self.deformed(x, level, "encoder"),
            parent=None,
        )
        if self.decoder == "patch_concat":
            return encoder, PatchConcatDecoder(
                blocks=lambda x, level: self.deformed(x, level, "decoder"), parent=None
            )
        kinds = {"light": LightDecoder, "sca": SCADecoder, "unet": UNetDecoder}
        return encoder, kinds[self.decoder](parent=None)

    @nn.nowrap
    def deformed(
        self, x: Float[Array, "b h w c"], level: int, side: str
    ) -> Float[Array, "b h w c"]:
        """Through a deformable block, if the level has one, with the second paper's offsets."""
        if level not in self.deformable:
            return x
        paper = MultiTransformerUNetOptions
        return rematerialised(DeformableBlock, self.remat)(
            heads=2**level,
            groups=2**level,
            kernel=paper.offset_kernels[level],
            stride=paper.offset_strides[level],
            table_size=paper.bias_table_size,
            dtype=self.dtype,
            name=f"{side}{level}_deformable",
        )(x)
