"""Size presets: what each model becomes on a given budget. Each fixes a step count."""

import math
from typing import Any

from ml_collections import ConfigDict

from hst_jax.config.presets import TUNED, Changes

SIZES = ("tiny", "cpu", "gpu", "pod")
# The keys that `pod` scales.
POD_KEYS = ("pod_devices", "batch_size", "learning_rate", "epochs")

_TINY = {
    "model.pretrained": "",
    "data.size": 32,
    "data.synthetic_count": 24,
    "train.steps": 4,
    "train.batch_size": 8,
    "train.learning_rate": 2e-3,
    "train.validations": 1,
}
_TINY_HST_MRF = {
    "model.width": 4,
    "model.depths": (2, 0, 0),
    "model.heads": (2, 2, 2),
    "model.window": 4,
    "model.attention_width": 0,
}
_TINY_MT_UNET = {
    "model.width": 8,
    "model.depths": (2, 0, 0, 0),
    "model.decoder_depths": (1, 0, 0),
    "model.heads": (1, 2, 2, 2),
    "model.window": 4,
    "model.offset_groups": (1, 2, 1, 2),
    "model.offset_kernels": (3, 3, 3, 3),
    "model.offset_strides": (4, 2, 1, 1),
    "model.bias_table_size": 7,
    "model.final_width": 8,
}
_CPU = {"train.batch_size": 8, "train.learning_rate": 1e-3, "train.validations": 4}
# The size that Swin-T was trained at is worth more than the steps that it costs.
_CPU_PRETRAINED = {"data.size": 224, "train.batch_size": 4, "train.level_rates": (0, 0, 0.6)}
_TUNED_MT_UNET = TUNED | {"model.final_width": 0}
_CPU_MT_UNET = _TUNED_MT_UNET | {"data.size": 112, "train.steps": 800}
_GPU = {"data.size": 352, "train.batch_size": 16, "train.validations": 20}
_DEMO = {"model.pretrained": "", "data.size": 48, "train.steps": 400}

_COMMON: dict[str, Changes] = {"tiny": _TINY, "cpu": _CPU, "gpu": _GPU}
_BY_MODEL: dict[str, dict[str, Changes]] = {
    "tiny": {
        "hst_mrf": _TINY_HST_MRF,
        "hst_mrf_imagenet": _TINY_HST_MRF,
        "mt_unet": _TINY_MT_UNET,
        "swin_unet": _TINY_MT_UNET,
        "best": _TINY_MT_UNET | {"model.final_width": 0},
        "unet": {"model.width": 4, "model.levels": 3},
    },
    "cpu": {
        "hst_mrf": {
            "model.width": 8,
            "model.attention_width": 0,
            "model.window": 6,
            "data.size": 96,
            "train.steps": 3000,
            "train.learning_rate": 2e-3,
        },
        "hst_mrf_imagenet": _CPU_PRETRAINED | {"train.steps": 300},
        "mt_unet": _CPU_MT_UNET,
        "swin_unet": _CPU_MT_UNET,
        "best": _CPU_PRETRAINED | {"train.steps": 1100},
        "unet": {
            "model.width": 12,
            "data.size": 96,
            "train.steps": 3000,
            "train.learning_rate": 2e-3,
        },
    },
    "gpu": {
        "hst_mrf": {
            "model.width": 24,
            "data.size": 256,
            "train.steps": 4000,
            "train.learning_rate": 1e-3,
        },
        "hst_mrf_imagenet": {"data.size": 224, "train.steps": 3000},
        "mt_unet": _TUNED_MT_UNET | {"train.steps": 3000},
        "swin_unet": _TUNED_MT_UNET | {"train.steps": 3000},
        "best": {"train.steps": 4000},
        "unet": {"model.width": 32, "train.steps": 3000, "train.learning_rate": 1e-3},
    },
}


def size_changes(size: str, model: str, config: ConfigDict) -> Changes:
    if size == "pod":
        return pod_changes(config, len(_devices()))
    if size == "demo":
        return size_changes("cpu", model, config) | _DEMO
    return _COMMON[size] | _BY_MODEL[size][model]


def pod_changes(config: ConfigDict, devices: int) -> Changes:
    """The recipe for at least two images a device."""
    batch_size = devices * max(2, math.ceil(config.train.batch_size / devices))
    return {"train.pod_devices": devices} | scaled_to_batch(config, batch_size)


def scaled_to_batch(config: ConfigDict, batch_size: int) -> Changes:
    """A batch k times larger gets sqrt(k) times the rate and epochs, so rate times steps stays."""
    growth = math.sqrt(batch_size / config.train.batch_size)
    return {
        "train.batch_size": batch_size,
        "train.learning_rate": config.train.learning_rate * growth,
        "train.epochs": round(config.train.epochs * growth),
    }


def size_for_hardware() -> str:
    return "cpu" if _devices()[0].platform == "cpu" else "gpu"


def _devices() -> list[Any]:
    # Imported here, so that reading a config starts JAX only if it must.
    from hst_jax.allocator import start_devices

    return start_devices()
