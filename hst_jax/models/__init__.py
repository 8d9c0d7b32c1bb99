"""Plain Linen modules: the papers' models, the U-Net, and their encoders and decoders."""

from hst_jax.config.presets import SWIN_TINY, SWIN_TINY_22K
from hst_jax.models.base import Decoder, EncoderDecoder, Head, SegmentationModel
from hst_jax.models.encoders.base import Encoder
from hst_jax.models.encoders.swin import SwinEncoder
from hst_jax.models.hst_mrf import HSTMRF, HSTEncoder, SCADecoder
from hst_jax.models.mt_unet import MultiTransformerUNet, PatchConcatDecoder
from hst_jax.models.unet import UNet, UNetDecoder, UNetEncoder

__all__ = [
    "HSTMRF",
    "SWIN_TINY",
    "SWIN_TINY_22K",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "HSTEncoder",
    "Head",
    "MultiTransformerUNet",
    "PatchConcatDecoder",
    "SCADecoder",
    "SegmentationModel",
    "SwinEncoder",
    "UNet",
    "UNetDecoder",
    "UNetEncoder",
]
