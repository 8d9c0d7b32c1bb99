"""How a planned run trains: which flips it draws, and for how long."""

import math

from hst_jax.config.augmentation import UPRIGHT
from hst_jax.config.presets import Changes
from hst_jax.data.planner.draft import Draft

_MINUTES = 15.0
_PATIENCE = 0.5  # a shorter one would often end a run before its rate has fallen
_MOST_EPOCHS, _MOST_EPOCHS_PRETRAINED = 300, 100
_FEWEST_STEPS = 600
# They slow the first steps. Volumes made that up within 3,000 steps, and retinas did not.
_FURTHER_CHANGES: Changes = {
    "augment.gamma": 0.4,
    "augment.blur": 0.7,
    "augment.noise": 0.02,
    "augment.elastic": 0.05,
}


def choose_flips(draft: Draft) -> None:
    facts, plan = draft.facts, draft.settings.full_plan
    vertical, horizontal = not (facts.sided[0] or facts.is_upright), not facts.sided[1]
    findings = {
        "The images have a top and a bottom.": facts.is_upright,
        "A class keeps to the top or the bottom.": facts.sided[0] and not facts.is_upright,
        "A class keeps to the left or the right.": facts.sided[1],
        "Neither images nor classes have a fixed side.": vertical and horizontal,
    }
    is_turnable = plan.crops or plan.shape[0] == plan.shape[1]
    keys = {
        "augment.flip_horizontal": horizontal,
        "augment.flip_vertical": vertical,
        "augment.quarter_turns": vertical and horizontal and is_turnable,
    }
    amounts = {} if vertical and horizontal else dict(UPRIGHT)
    if len(facts.channels) != 3 or plan.intensity:
        amounts |= {"augment.hue": 0.0, "augment.saturation": 0.0}
    if facts.is_volume and not draft.is_hurried:
        amounts |= _FURTHER_CHANGES
    reason = " ".join(finding for finding, holds in findings.items() if holds)
    draft.decide("flips", keys, reason, amounts)


def choose_length(draft: Draft) -> None:
    facts, settings, plan = draft.facts, draft.settings, draft.settings.full_plan
    unit = draft.devices * max(settings.compute.micro_batches, 1)
    batch_size = math.ceil(settings.train.batch_size / unit) * unit
    crops = math.prod(facts.shape) * plan.zoom**2 / math.prod(plan.shape) if plan.crops else 1
    epoch_size = round(facts.slices * max(crops, 1))
    unshown: Changes = {
        "train.batch_size": batch_size,
        "train.epoch_size": epoch_size,
        "train.cleanup": True,
    }
    if {"train.steps", "train.epochs"} & draft.fixed:
        keys: Changes = {"train.steps": draft.fixed_or("train.steps", 0)}
        draft.decide("length", keys, "It is as the config sets it.", unshown)
        return
    epochs = _MOST_EPOCHS_PRETRAINED if settings.model["pretrained"] else _MOST_EPOCHS
    most = max(round(epochs * epoch_size / batch_size), _FEWEST_STEPS)
    keys = {"train.minutes": settings.train.minutes or _MINUTES, "train.patience": _PATIENCE}
    reason = f"The steps that fit the time, up to {most} for this much data."
    draft.decide("length", keys, reason, unshown | {"train.steps": most, "train.validations": 10})
