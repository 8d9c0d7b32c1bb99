"""Checks of a config's values, made before any data is read or anything compiled."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from hst_jax.config.settings import SHARDINGS, Settings, flatten
from hst_jax.errors import UserError

LOSSES = ("structure", "balanced_structure", "dice_ce", "batch_dice_ce")
OWN_LOSS = "own: "  # how `train.loss` begins in a run that was given a function

_CHOICES = {
    "compute.precision": ("auto", "float32", "bfloat16"),
    "compute.sharding": SHARDINGS,
    "compute.remat": ("auto", "on", "off"),
    "train.loss": LOSSES,
    "train.optimizer": ("adamw", "muon"),
    "train.schedule": ("cosine", "linear"),
}
_POSITIVE = (
    "checkpoint.every_steps",
    "checkpoint.keep",
    "log.every_steps",
    "model.width",
    "model.window",
    "train.batch_size",
    "train.clip_norm",
    "train.learning_rate",
    "train.validation_stride",
    "train.validations",
)
_BELOW = {
    "augment.brightness": 1,
    "augment.contrast": 1,
    "augment.shift": 1,
    "model.dropout": 1,
    "seed": 2**32,
    "train.beta1": 1,
    "train.beta2": 1,
    "train.half_size": 1,
    "train.warmup": 1,
}


def checked_settings(config: Mapping[str, Any]) -> Settings:
    """One error names every wrong value. The data and the model check their own keys."""
    values = flatten(config)
    problems = [
        f"{key} {problem}, not {value!r}."
        for key, value in values.items()
        if not key.startswith("data.")
        for problem in _problems_with(key, value)
    ]
    if not (values["train.steps"] or values["train.epochs"]):
        problems.append("One of train.steps and train.epochs must be above 0.")
    if values.get("model.norm") == "batch" and values["compute.micro_batches"] > 1:
        problems.append(
            "model.norm=batch takes its statistics from the whole batch, so it cannot accumulate. "
            "Use compute.micro_batches=1 or model.norm=group."
        )
    if problems:
        raise UserError("\n".join(problems))
    return Settings.from_dict(config)


def _problems_with(key: str, value: Any) -> Iterator[str]:
    if value is None:
        yield "needs a value"
    elif key in _CHOICES and value not in _CHOICES[key] and not str(value).startswith(OWN_LOSS):
        yield f"must be one of {', '.join(_CHOICES[key])}"
    elif key.startswith("model.") and isinstance(value, tuple | list):
        if not all(isinstance(item, int) and item >= 0 for item in value):
            yield "must be a list of whole numbers"
    elif key == "train.level_rates":
        if not all(isinstance(item, int | float) and 0 <= item < math.inf for item in value):
            yield "must be a list of numbers, each 0 or more"
    elif isinstance(value, int | float):
        if key in _POSITIVE and not 0 < value < math.inf:
            yield "must be above 0"
        elif not 0 <= value < math.inf:
            yield "must be 0 or more"
        elif value >= _BELOW.get(key, math.inf):
            yield f"must be below {_BELOW[key]}"
