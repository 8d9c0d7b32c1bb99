"""A config as typed, frozen values, with every key's default. Only entry points see a ConfigDict.

A key that is added defaults to how runs behaved without it: stored runs are read that way.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from hst_jax.config.augmentation import Augmentation
from hst_jax.config.data import DataSettings
from hst_jax.config.plan import Plan

SHARDINGS = ("data", "fsdp")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The `train.*` keys."""

    epochs: int = 200
    epoch_size: int = 0  # the examples in an epoch; 0: one from each training case
    steps: int = 0  # overrides epochs
    minutes: float = 0.0  # for the whole command; the steps are then set by timing a few
    patience: float = 0.0  # the share of the run without a gain on validation that ends it
    half_size: float = 0.0  # the share of the steps, from the first, on examples of half the size
    batch_size: int = 16
    learning_rate: float = 1e-4
    pretrained_rate: float = 1.0  # share of the learning rate that pretrained layers get
    level_rates: tuple[float, ...] = ()  # further shares for the encoder's levels; 0 freezes one
    optimizer: str = "adamw"  # or "muon", for convolutions' kernels, with AdamW for the rest
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 1e-2
    warmup: float = 0.05  # share of the run
    schedule: str = "cosine"  # of the decay after the warm-up
    clip_norm: float = 1.0
    loss: str = "structure"
    validations: int = 50  # evenly spaced, the last at the last step
    validation_stride: int = 1  # validation scores every so many of its slices
    cleanup: bool = False  # at the end, choose a threshold and components to drop on validation
    pod_devices: int = 0  # the device count that the `pod` preset scaled the recipe for

    def length(self, training_images: int) -> int:
        examples = self.epochs * (self.epoch_size or training_images)
        return self.steps or -(-examples // self.batch_size)

    @property
    def half_size_steps(self) -> int:
        return int(self.half_size * self.steps)


@dataclasses.dataclass(frozen=True)
class Compute:
    precision: str = "auto"
    sharding: str = "data"
    micro_batches: int = 0  # 0: from the device's memory
    remat: str = "auto"
    memory_gib: float = 0.0  # of one device; 0: ask it


@dataclasses.dataclass(frozen=True)
class Checkpointing:
    every_steps: int = 250
    keep: int = 2


@dataclasses.dataclass(frozen=True)
class Logging:
    every_steps: int = 50


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str = ""
    presets: tuple[str, ...] = ()
    basis: tuple[str, ...] = ()  # the model and size presets that apply, named or not
    reasons: tuple[str, ...] = ()  # for what was planned from the data
    seed: int = 0
    init_from: str = ""  # an earlier run, or its weights
    model: dict[str, Any] = dataclasses.field(default_factory=dict)  # its name and options
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    plan: Plan = dataclasses.field(default_factory=Plan)
    augment: Augmentation = dataclasses.field(default_factory=Augmentation)
    train: Recipe = Recipe()
    # These three say only how a run executes, and may change when it resumes.
    compute: Compute = Compute()
    checkpoint: Checkpointing = Checkpointing()
    log: Logging = Logging()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """From a ConfigDict's `to_dict()`, or from JSON. Keys that it lacks get their defaults."""
        fields = {}
        for field in dataclasses.fields(cls):
            if field.name in values:
                value, kind = with_tuples(values[field.name]), field.type
                is_section = isinstance(kind, type) and dataclasses.is_dataclass(kind)
                fields[field.name] = kind(**value) if is_section else value  # type: ignore[operator]
        return cls(**fields)

    @property
    def full_plan(self) -> Plan:
        """With its shape filled in."""
        return dataclasses.replace(self.plan, shape=self.plan.shape or (self.data.size,) * 2)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def flat(self) -> dict[str, Any]:
        return flatten(self.to_dict())

    def with_keys(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys set."""
        values = self.to_dict()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = copy.copy(value)
        return self.from_dict(values)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: with_tuples(item) for key, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value
