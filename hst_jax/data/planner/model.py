"""Which model: the pretrained one where it can hold the masks, and else a small U-Net."""

import math
from typing import Any

import numpy as np

from hst_jax.config.experiment import preset_keys
from hst_jax.config.models import logit_stride
from hst_jax.config.presets import MODELS, Changes
from hst_jax.data.planner.draft import Draft
from hst_jax.data.planner.view import KEPT_WHOLE, SMALLEST_PRETRAINED

_SMALLEST_FOLDED = 96  # px; on a CPU, larger inputs enter the U-Net as patches of 2x2
_COARSEST_MAP = 5  # pixels along the bottleneck's shorter side, at least
_PIXELS_A_STEP = {"cpu": 2**16, "gpu": 2**20}
_BATCH_SIZES = {"cpu": (4, 8), "gpu": (8, 32)}
_UNET_RECIPE: Changes = {
    "model.skips": "add",
    "train.loss": "batch_dice_ce",
    "train.optimizer": "muon",
    "train.learning_rate": 5e-3,
    "train.weight_decay": 0.05,
    "train.schedule": "linear",
    "train.warmup": 0.02,
    "train.beta2": 0.99,
    "checkpoint.every_steps": 2000,
    "log.every_steps": 500,
}
# In place of those of `best`'s keys that suit DINOv2 alone, for a module that the user gives.
_ANY_MODELS_RECIPE: Changes = {
    "data.size": 256,
    "train.half_size": 0.0,
    "train.optimizer": "adamw",
    "train.learning_rate": 1e-3,
    "train.pretrained_rate": 0.1,
    "train.level_rates": (),
}


def choose_model(draft: Draft) -> None:
    settings, earlier = draft.settings, draft.earlier_model
    own = {key: x for key, x in settings.model.items() if f"model.{key}" in draft.fixed}
    named = MODELS.keys() & set(settings.presets)
    # `best` has been other models, whose runs can still be fine-tuned under its name.
    is_free = named <= {"best"} and own.keys() <= {"pretrained"}
    is_given = own.keys() == settings.model.keys()
    keys: Changes = {"model": settings.model}
    if earlier and (is_free or earlier["name"] == settings.model["name"]):
        if is_free:
            keys = preset_keys(_likest_preset(earlier), draft.size)
        keys["model"], reason = earlier, "It is that of the weights to fine-tune."
        draft.fixed |= {f"model.{key}" for key in earlier}
    elif named or is_given:
        reason = "It is the one that the config names."
    else:
        preset, reason = _preset_for(draft, own)
        keys = preset_keys(preset, draft.size) if preset else keys
    if is_given and not (named or (own["name"] == "vit" and own["pretrained"])):
        keys |= _ANY_MODELS_RECIPE
    keys["model"] = keys["model"] | own
    draft.decide("model", {"model.name": keys["model"]["name"]}, reason, keys)


def _likest_preset(model: dict[str, Any]) -> str:
    def likeness(preset: str) -> int:
        return sum(model.get(key) == value for key, value in MODELS[preset]["model"].items())

    namesakes = [preset for preset in MODELS if MODELS[preset]["model"]["name"] == model["name"]]
    return max(namesakes or MODELS, key=likeness)


def _preset_for(draft: Draft, own: dict[str, Any]) -> tuple[str, str]:
    """A preset, or none to keep the config's. `own` has the `model.*` keys that are set."""
    facts, settings = draft.facts, draft.settings
    if own.get("name") in MODELS:
        return own["name"], "It is the one that you name."
    if own.get("pretrained") or own.keys() - MODELS["unet"]["model"].keys():
        return "", "The keys that you set are this model's."
    if own:
        return "unet", "The keys that you set are those of a U-Net without pretrained weights."
    if facts.is_volume:
        return "unet", "A small U-Net sees many more slices in the time than a pretrained model."
    if len(facts.channels) not in (1, 3) or max(facts.shape) < SMALLEST_PRETRAINED:
        return "unet", "These images are unlike those that a pretrained model has seen."
    kept = facts.kept_at(settings.data.size / logit_stride(settings.model))
    on_grid = f"The truth keeps a Dice of {kept:.2f} on the pretrained model's grid"
    if kept < KEPT_WHOLE:
        return "unet", f"{on_grid}, so a small U-Net gives logits for each pixel."
    return "", f"{on_grid}."


def shape_unet(draft: Draft) -> None:
    shape, on_cpu = draft.settings.full_plan.shape, draft.size == "cpu"
    patch = draft.fixed_or("model.patch", 2 if on_cpu and min(shape) >= _SMALLEST_FOLDED else 1)
    width = draft.fixed_or("model.width", 24 if draft.is_hurried and patch == 1 else 32)
    levels = int(np.clip(math.log2(min(shape) / patch / _COARSEST_MAP) + 1, 2, 6))
    batch = np.clip(_PIXELS_A_STEP[draft.size] / math.prod(shape), *_BATCH_SIZES[draft.size])
    keys = {
        "model.width": width,
        "model.levels": draft.fixed_or("model.levels", levels),
        "model.patch": patch,
        "train.batch_size": 2 ** round(math.log2(batch)),
    }
    unshown = _UNET_RECIPE | {
        "model.widest": (4 if on_cpu else 10) * width,
        "model.norm": "group" if draft.settings.compute.micro_batches > 1 else "batch",
    }
    draft.decide("network", keys, "It is as deep as its input allows.", unshown)
