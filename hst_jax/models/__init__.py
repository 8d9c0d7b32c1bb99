"""Plain Linen modules: the papers' models, the U-Net, the ViT, and their encoders and decoders."""

from hst_jax.config.presets import DINOV2_BASE, DINOV2_SMALL, SWIN_TINY, SWIN_TINY_22K
from hst_jax.models.base import Decoder, EncoderDecoder, Head, SegmentationModel
from hst_jax.models.encoders.base import Encoder
from hst_jax.models.encoders.swin import SwinEncoder
from hst_jax.models.encoders.vit import ViTEncoder
from hst_jax.models.hst_mrf import HSTMRF, HSTEncoder, SCADecoder
from hst_jax.models.mt_unet import MultiTransformerUNet, PatchConcatDecoder
from hst_jax.models.unet import UNet, UNetDecoder, UNetEncoder
from hst_jax.models.vit import LightDecoder, ViTSegmenter

__all__ = [
    "DINOV2_BASE",
    "DINOV2_SMALL",
    "HSTMRF",
    "SWIN_TINY",
    "SWIN_TINY_22K",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "HSTEncoder",
    "Head",
    "LightDecoder",
    "MultiTransformerUNet",
    "PatchConcatDecoder",
    "SCADecoder",
    "SegmentationModel",
    "SwinEncoder",
    "UNet",
    "UNetDecoder",
    "UNetEncoder",
    "ViTEncoder",
    "ViTSegmenter",
]
