"""The plan: from the data's facts, the budget and the keys that the user set, to all other keys."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from hst_jax.config.augmentation import UPRIGHT
from hst_jax.config.experiment import preset_keys
from hst_jax.config.models import logit_stride
from hst_jax.config.overrides import as_arguments
from hst_jax.config.plan import DEVIATIONS, STANDARD, Plan
from hst_jax.config.presets import MODELS, Changes
from hst_jax.config.settings import Settings
from hst_jax.config.sizes import QUICK_BEST
from hst_jax.data.facts import Channel, Facts

MINUTES = 15.0
_KEPT_WHOLE = 0.85  # the truth's Dice that a whole, shrunk image must keep
_KEPT_IN_A_HURRY = 0.97
_HURRY = 6  # minutes, on a CPU
_SMALLEST_PRETRAINED = 96  # px; smaller images are nothing like what the encoder saw
_SMALLEST_WORKING = 160  # px; a coarse mask does not make the image's texture needless
_SQUARE = 1.25  # up to this ratio of sides, quarter turns are worth more than the ratio
_CONTEXT_REACH = 3  # working pixels on each side
_FEWEST_STEPS = 600


class Setting(NamedTuple):
    """What a plan depends on, beside the data and the keys."""

    size: str  # "cpu" or "gpu"
    devices: int = 1
    earlier_model: dict[str, Any] | None = None  # of the weights to fine-tune
    earlier_plan: Plan | None = None


class _Means(NamedTuple):
    kept: float  # the truth's Dice that the working resolution must keep
    crop_sides: tuple[int, int]
    pixels_a_step: int
    batch_sizes: tuple[int, int]


_MEANS = {
    "cpu": _Means(0.985, (96, 192), 2**16, (4, 8)),
    "gpu": _Means(0.995, (192, 384), 2**20, (8, 32)),
}


class Planner:
    """Each decision sets those of its keys that are still open, and later ones read the result."""

    def __init__(
        self, facts: Facts, settings: Settings, still_open: Collection[str], setting: Setting
    ) -> None:
        self.settings = settings
        self.decisions: dict[str, dict[str, Any]] = {}
        self._facts, self._setting, self._means = facts, setting, _MEANS[setting.size]
        self._set = settings.flat().keys() - set(still_open)
        self._choose_model()
        self._choose_view()
        self._choose_intensity()
        self._choose_context()
        if self.settings.model["name"] == "unet":
            self._shape_unet()
        self._choose_flips()
        self._choose_length()

    def _decide(
        self, topic: str, keys: Changes, reason: str, unshown: Changes | None = None
    ) -> None:
        offered = (unshown or {}) | keys
        taken = {key: value for key, value in offered.items() if key not in self._set}
        self.settings = self.settings.with_keys(taken)
        values = {key: self.settings.flat()[key] for key in keys}
        if overruled := [key for key in keys if values[key] != keys[key]]:
            reason += f" But you set {', '.join(overruled)}."
        self.decisions[topic] = {"keys": values, "reason": reason}
        line = f"{topic.capitalize()}: {reason} {as_arguments(values).replace('--config.', '')}"
        self.settings = self.settings.with_keys({"reasons": (*self.settings.reasons, line)})

    def _is_hurried(self) -> bool:
        return self._setting.size == "cpu" and 0 < self.settings.train.minutes < _HURRY

    def _choose_model(self) -> None:
        own = {k: x for k, x in self.settings.model.items() if f"model.{k}" in self._set}
        preset, reason = self._model_for(own)
        keys = preset_keys(preset, self._setting.size) if preset else {"model": self.settings.model}
        earlier, presets = self._setting.earlier_model, set(self.settings.presets)
        if keys["model"]["name"] == "vit" and not (own or earlier) and self._is_hurried():
            keys |= QUICK_BEST
        is_free = not presets & (MODELS.keys() - {"best"}) and not own.keys() - {"pretrained"}
        if earlier and (is_free or earlier["name"] == keys["model"]["name"]):
            keys = {key: value for key, value in keys.items() if not key.startswith("model.")}
            keys["model"] = earlier | own
            self._set |= {f"model.{key}" for key in earlier}
        keys["model"] = keys["model"] | own
        self._decide("model", {"model.name": keys["model"]["name"]}, reason, keys)

    def _model_for(self, own: dict[str, Any]) -> tuple[str, str]:
        """A preset, or none to keep the config's. `own` has the `model.*` keys that are set."""
        facts, settings = self._facts, self.settings
        default = preset_keys(settings.basis[0], self._setting.size)["model"]
        if set(MODELS) & set(settings.presets) or own.keys() == settings.model.keys():
            return "", "It is the one that the config names."
        if name := own.get("name") or (self._setting.earlier_model or {}).get("name"):
            whose = "you name" if "name" in own else "the weights to fine-tune have"
            return name * (
                name in MODELS and name != default["name"]
            ), f"It is the one that {whose}."
        if own.keys() - default.keys() or own == {"pretrained": ""} or own.keys() == {"width"}:
            return "unet", "The keys that you set are those of a U-Net without pretrained weights."
        if own.keys() - MODELS["unet"]["model"].keys() or own.get("pretrained"):
            return "", "The keys that you set are this model's."
        if facts.is_volume:
            return (
                "unet",
                "A small U-Net sees many more slices in the time than a pretrained model.",
            )
        if len(facts.channels) not in (1, 3) or max(facts.shape) < _SMALLEST_PRETRAINED:
            return "unet", "These images are unlike those that a pretrained model has seen."
        kept = facts.kept_at(settings.data.size / logit_stride(settings.model))
        on_grid = f"The truth keeps a Dice of {kept:.2f} on the pretrained model's grid"
        if kept < _KEPT_WHOLE:
            return "unet", f"{on_grid}, so a small U-Net gives logits for each pixel."
        return "", f"{on_grid}."

    def _choose_view(self) -> None:
        facts, size = self._facts, self.settings.data.size
        stride, is_unet = logit_stride(self.settings.model), self.settings.model["name"] == "unet"
        is_sized = "data.size" in self._set
        crops = self.settings.plan.crops
        if "plan.crops" not in self._set:
            is_held = not is_unet and facts.kept_at(size / stride) >= _KEPT_WHOLE
            is_scaled = bool({"plan.zoom", "plan.spacing"} & self._set)
            crops = facts.is_volume or is_scaled or not (is_sized or is_held)
        extent = np.multiply(facts.shape, facts.spacing or 1)
        if crops:
            longer = self._choose_resolution(stride)
            sides = self._crop_sides(extent * longer / extent.max(), is_unet)
            reason = "Crops, half of them on labelled pixels, are predicted as overlapping windows."
        else:
            is_square = is_sized or extent.max() < _SQUARE * extent.min()
            sides = _rounded(size * extent / np.sqrt(extent.prod()))
            sides = (size, size) if is_square else sides
            kept = facts.kept_at(max(sides) / stride)
            reason = f"Images are resized whole, at which the truth keeps a Dice of {kept:.2f}."
        keys = {"plan.crops": crops, "plan.shape": (size, size) if is_sized else sides}
        keys |= {"plan.foreground": 0.5} if crops or facts.is_volume else {}
        self._decide("view", keys, reason, {"data.size": max(sides)})

    def _choose_resolution(self, stride: int) -> float:
        """Returns the longer side of the median working slice."""
        facts, native = self._facts, max(self._facts.shape)
        wanted = _KEPT_IN_A_HURRY if self._is_hurried() else self._means.kept
        longer = max(facts.cells_for(wanted) * stride, min(_SMALLEST_WORKING, native))
        zoom = min(longer / native, max(stride / 2, 1))  # coarse logits are worth enlarging for
        if "plan.zoom" in self._set:
            zoom = self.settings.plan.zoom
        field = max(np.multiply(facts.shape, facts.spacing or 1))
        if facts.spacing and "plan.spacing" in self._set and self.settings.plan.spacing:
            zoom = field / min(self.settings.plan.spacing) / native
        keys: Changes = {"plan.zoom": round(float(zoom), 3)}
        if facts.spacing:
            keys["plan.spacing"] = (float(f"{field / (zoom * native):.4g}"),) * 2
        kept = facts.kept_at(zoom * native / stride) if zoom < stride else 1
        reason = f"At {zoom:.0%} of the median case's, the truth keeps a Dice of {kept:.2f}."
        self._decide("resolution", keys, reason)
        return zoom * native

    def _crop_sides(self, working: np.ndarray, is_unet: bool) -> tuple[int, ...]:
        """Several times the thickest class. A side can be told only from much of the slice."""
        if not is_unet:
            return _rounded(np.minimum(working + 15, self.settings.data.size))
        wanted = working.max() * (1 if any(self._facts.sided) else 5 * self._facts.thickness)
        side = np.clip(wanted, *self._means.crop_sides)
        multiple = 8 if working.max() < 64 else 16 if side < 160 else 32
        return _rounded(np.minimum(working + multiple / 2 + 1, side), multiple)

    def _choose_intensity(self) -> None:
        facts, earlier = self._facts, self._setting.earlier_plan
        rules, reasons = zip(*map(self._rule, facts.channels), strict=True)
        reason = " ".join(dict.fromkeys(reasons))
        is_picture = not facts.is_volume and len(rules) in (1, 3)
        is_plain = all(rule == (0, 255) for rule in rules)
        is_whole = not self.settings.plan.crops
        if is_picture and earlier and not earlier.intensity:
            rules, reason = (), "As a viewer shows them, as for the weights to fine-tune."
        elif (
            is_picture and is_whole and (is_plain or STANDARD in rules or self.settings.data.window)
        ):
            rules, reason = (), "As a viewer shows them."
        elif len(rules) == 3 and is_picture and len(set(rules)) > 1:  # colours share one rule
            rules, reason = (STANDARD,) * 3, "Each case is standardised."
        if is_picture and earlier and rules and len(earlier.intensity) in (1, 3):
            rules = rules[:1] * len(earlier.intensity)
        keys: Changes = {"plan.intensity": rules}
        pairs = zip(facts.channels, rules, strict=False)
        reach = max((channel.reach for channel, rule in pairs if rule == STANDARD), default=0)
        if reach > DEVIATIONS:
            keys["plan.reach"] = float(math.ceil(reach))
            reason += f" The foreground reaches {reach:.0f} deviations above the mean."
        self._decide("intensity", keys, reason)

    def _rule(self, channel: Channel) -> tuple[Any, str]:
        is_meant = channel.modality == "CT" or all(c.modality != "CT" for c in self._facts.channels)
        if self.settings.data.window and is_meant and not channel.is_8_bit:
            return self.settings.data.window, "data.window holds for every case."
        is_comparable = channel.is_calibrated and not (self._facts.is_volume or channel.modality)
        if channel.is_8_bit and (is_comparable or channel.modality == "CT"):
            return (0, 255), "The 8-bit values agree between cases as they are."
        if channel.modality != "CT" and not is_comparable:
            return STANDARD, "Each case is standardised, as its values are its own."
        low, high = channel.window
        margin = max((high - low) / 4, channel.deviation / 8)
        name = "CT gets" if channel.modality else "Values agree between cases, so they get"
        window = tuple(float(f"{end:.5g}") for end in (low - margin, high + margin))
        return window, f"{name} one window for the set, about the foreground's values."

    def _choose_context(self) -> None:
        facts, plan, earlier = self._facts, self.settings.plan, self._setting.earlier_plan
        if not facts.is_volume:
            return
        distance = facts.slice_distance * (plan.zoom if plan.crops else 1)
        context = int(np.clip(round(_CONTEXT_REACH / distance), 1, _CONTEXT_REACH))
        reason = f"Slices lie {distance:.1f} working pixels apart, and come with their neighbours."
        if earlier:
            context = earlier.input_shape[-1] // (len(plan.intensity) or 3) // 2
            reason = "As many as the weights to fine-tune take."
        keys = {"plan.axis": facts.axis, "plan.context": context}
        if facts.as_acquired:
            keys["plan.as_acquired"] = True
            reason += " The cases' thick slices lie along differing axes, so each keeps its own."
        self._decide("slices", keys, reason)

    def _shape_unet(self) -> None:
        settings, means = self.settings, self._means
        shape, on_cpu = settings.full_plan.shape, self._setting.size == "cpu"
        patch = 2 if on_cpu and min(shape) >= 96 else 1
        width = 24 if self._is_hurried() and patch == 1 else 32
        width = settings.model["width"] if "model.width" in self._set else width
        patch = settings.model["patch"] if "model.patch" in self._set else patch
        batch = int(np.clip(means.pixels_a_step / math.prod(shape), *means.batch_sizes))
        keys = {
            "model.width": width,
            "model.levels": int(np.clip(math.log2(min(shape) / patch / 5) + 1, 2, 6)),
            "model.patch": patch,
            "train.batch_size": 2 ** round(math.log2(batch)),
        }
        recipe = {
            "model.widest": 4 * width if on_cpu else 10 * width,
            "model.skips": "add",
            "model.norm": "group" if settings.compute.micro_batches > 1 else "batch",
            "train.loss": "batch_dice_ce",
            "train.learning_rate": 3e-3,
            "train.weight_decay": 0.05,
            "train.schedule": "linear",
            "train.warmup": 0.02,
            "train.beta2": 0.99,
            "checkpoint.every_steps": 2000,
            "log.every_steps": 500,
        }
        self._decide("network", keys, "It is as deep as its input allows.", recipe)

    def _choose_flips(self) -> None:
        facts, shape = self._facts, self.settings.full_plan.shape
        vertical, horizontal = not (facts.sided[0] or facts.is_upright), not facts.sided[1]
        reasons = {
            "The images have a top and a bottom.": facts.is_upright,
            "A class keeps to the top or the bottom.": facts.sided[0] and not facts.is_upright,
            "A class keeps to the left or the right.": facts.sided[1],
            "Neither images nor classes have a fixed side.": vertical and horizontal,
        }
        is_turnable = self.settings.plan.crops or shape[0] == shape[1]
        keys = {
            "augment.flip_horizontal": horizontal,
            "augment.flip_vertical": vertical,
            "augment.quarter_turns": vertical and horizontal and is_turnable,
        }
        amounts = {} if vertical and horizontal else dict(UPRIGHT)
        if facts.is_volume or len(facts.channels) != 3 or self.settings.plan.intensity:
            amounts |= {"augment.hue": 0.0, "augment.saturation": 0.0}
        self._decide(
            "flips", keys, " ".join(text for text, holds in reasons.items() if holds), amounts
        )

    def _choose_length(self) -> None:
        facts, settings = self._facts, self.settings
        train, plan, unit = settings.train, settings.full_plan, self._setting.devices
        unit *= max(settings.compute.micro_batches, 1)
        unshown: Changes = {"train.batch_size": math.ceil(train.batch_size / unit) * unit}
        unshown["train.cleanup"] = True
        windows = math.prod(facts.shape) * plan.zoom**2 / math.prod(plan.shape) if plan.crops else 1
        unshown["train.epoch_size"] = round(facts.slices * max(windows, 1))
        if {"train.steps", "train.epochs"} & self._set:
            steps = train.steps if "train.steps" in self._set else 0
            self._decide("length", {"train.steps": steps}, "It is as the config sets it.", unshown)
            return
        passes = 100 if settings.model["pretrained"] else 300
        most = passes * unshown["train.epoch_size"] / unshown["train.batch_size"]
        unshown |= {"train.steps": max(round(most), _FEWEST_STEPS), "train.validations": 10}
        keys = {"train.minutes": train.minutes or MINUTES, "train.patience": 0.5}
        reason = f"The steps that fit the time, up to {unshown['train.steps']} for this much data."
        self._decide("length", keys, reason, unshown)


def _rounded(sides: np.ndarray, multiple: int = 32) -> tuple[int, ...]:
    return tuple(max(round(side / multiple), 1) * multiple for side in sides.tolist())
