"""Size presets: what each model becomes on a given budget. Each fixes a step count."""

from hst_jax.config.presets import MODELS, TUNED, Changes, block_rates

SIZES = ("tiny", "cpu", "gpu", "pod")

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
_GPU |= {"checkpoint.every_steps": 1000}  # a save takes as long as a hundred steps
_DEMO = {"model.pretrained": "", "data.size": 48, "train.steps": 400, "train.half_size": 0.0}

_COMMON: dict[str, Changes] = {"tiny": _TINY, "cpu": _CPU, "gpu": _GPU}
_BY_MODEL: dict[str, dict[str, Changes]] = {
    "tiny": {
        "hst_mrf": _TINY_HST_MRF,
        "hst_mrf_imagenet": _TINY_HST_MRF,
        "mt_unet": _TINY_MT_UNET,
        "swin_unet": _TINY_MT_UNET,
        "swin": _TINY_MT_UNET | {"model.final_width": 0},
        "best": {"model.width": 16, "model.taps": (1, 2), "model.map_width": 8},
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
        "swin": _CPU_PRETRAINED | {"train.steps": 1100},
        "best": {
            "data.size": 320,
            "train.half_size": 0.7,
            "train.batch_size": 4,
            "train.learning_rate": MODELS["best"]["train.learning_rate"],
            "train.level_rates": block_rates(frozen=6),
            "train.steps": 3000,
        },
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
        "swin": {"train.steps": 4000},
        "best": {"data.size": 384, "train.steps": 4000},
        "unet": {"model.width": 32, "train.steps": 3000, "train.learning_rate": 1e-3},
    },
}


def size_changes(size: str, model: str) -> Changes:
    if size == "demo":
        return size_changes("cpu", model) | _DEMO
    return _COMMON[size] | _BY_MODEL[size][model]
