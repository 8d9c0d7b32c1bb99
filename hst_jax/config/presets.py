"""Presets: named changes to a config, by dotted key."""

import dataclasses
from typing import Any

from hst_jax.config.models import OPTIONS

Changes = dict[str, Any]

SWIN_TINY = "microsoft/swin-tiny-patch4-window7-224"
SWIN_TINY_22K = "timm/swin_tiny_patch4_window7_224.ms_in22k_ft_in1k"
DINOV2_SMALL = "facebook/dinov2-small"
DINOV2_BASE = "facebook/dinov2-base"

_HST_MRF, _MT_UNET, _UNET, _VIT = (
    {"name": name, "pretrained": "", **dataclasses.asdict(OPTIONS[name]())}
    for name in ("hst_mrf", "mt_unet", "unet", "vit")
)
_MT_UNET["pretrained"] = SWIN_TINY
_HST_MRF_IMAGENET = _HST_MRF | {
    "pretrained": SWIN_TINY_22K,
    "width": 24,
    "depths": (2, 2, 6),
    "heads": (3, 6, 12),
    "window": 7,
    "attention_width": 0,
    "swin_stem": True,
}
_NOT_DEFORMABLE = {"deformable_encoder": (), "deformable_decoder": ()}
_SWIN = _MT_UNET | _NOT_DEFORMABLE
_SWIN |= {
    "pretrained": SWIN_TINY_22K,
    "depths": (2, 2, 6, 0),
    "decoder_depths": (0, 0, 0),
    "final_width": 0,
}
_FINE_TUNING = {"train.learning_rate": 5e-4, "train.pretrained_rate": 0.2}
_SECOND_PAPER = _FINE_TUNING | {"train.epochs": 300, "train.loss": "dice_ce"}
# What won on Kvasir's validation images, in runs of minutes.
TUNED: Changes = {
    "train.pretrained_rate": 0.5,
    "train.level_rates": (0.22, 0.36, 0.6),
    "train.beta1": 0.8,
    "train.beta2": 0.95,
    "train.schedule": "linear",
}


def block_rates(frozen: int = 0) -> tuple[float, ...]:
    """DINOv2's `train.level_rates`: each block learns at 0.85 times the rate of the next."""
    return tuple(round(0.85 ** (11 - i), 2) * (i >= frozen) for i in range(12))


# Cameras differ between hospitals.
_OTHER_CAMERAS: Changes = {
    "augment.probability": 0.85,
    "augment.brightness": 0.35,
    "augment.contrast": 0.35,
    "augment.saturation": 0.4,
    "augment.hue": 0.05,
    "augment.gamma": 0.4,
    "augment.blur": 1.5,
    "augment.noise": 0.02,
}
_DINOV2 = _OTHER_CAMERAS | {
    "model": _VIT | {"pretrained": DINOV2_SMALL},
    "train.loss": "balanced_structure",
    "train.optimizer": "muon",
    "train.learning_rate": 4e-3,
    "train.pretrained_rate": 0.0125,
    "train.level_rates": block_rates(),
    "train.beta2": 0.95,
    "train.schedule": "linear",
}

MODELS: dict[str, Changes] = {
    "hst_mrf": {"model": _HST_MRF},
    "hst_mrf_imagenet": {"model": _HST_MRF_IMAGENET} | _FINE_TUNING | TUNED,
    "mt_unet": {"model": _MT_UNET} | _SECOND_PAPER,
    "swin_unet": {"model": _MT_UNET | _NOT_DEFORMABLE | {"skips": "same"}} | _SECOND_PAPER,
    "unet": {"model": _UNET, "train.learning_rate": 3e-4},
    "swin": {"model": _SWIN} | _FINE_TUNING | TUNED,
    "best": _DINOV2,
}

_HST_MRF_ABLATIONS: dict[str, Changes] = {
    "no_ape": {"model.adaptive_embedding": False},
    "no_hst": {"model.heterogeneous": False},
    "no_mbp": {"model.bilinear_pooling": False},
    "no_sca": {"model.channel_attention": "none"},
    "max_avg_ca": {"model.channel_attention": "max_avg"},
    "one_rf": {"model.dilations": (1,)},
}
_MT_UNET_ABLATIONS: dict[str, Changes] = {
    "deformable_encoder": {"model.deformable_decoder": ()},
    "deformable_decoder": {"model.deformable_encoder": ()},
    "no_deformable": {"model.deformable_encoder": (), "model.deformable_decoder": ()},
    "same_scale_skips": {"model.skips": "same"},
    "no_skips": {"model.skips": "none"},
}
ABLATIONS = _HST_MRF_ABLATIONS | _MT_UNET_ABLATIONS
ABLATIONS_OF = {
    "hst_mrf": tuple(_HST_MRF_ABLATIONS),
    "hst_mrf_imagenet": tuple(_HST_MRF_ABLATIONS),
    "mt_unet": tuple(_MT_UNET_ABLATIONS),
}

SPLITS: dict[str, Changes] = {"paper_split": {"data.paper_split": True}}
