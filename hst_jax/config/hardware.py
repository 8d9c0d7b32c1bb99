"""Keys that follow the hardware or the data. The hardware is asked only when one is read.

So `get_config` does not start JAX, and a program can still join other hosts or choose its devices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, FieldReference

from hst_jax.config.presets import Changes
from hst_jax.config.settings import Recipe


class Deferred(FieldReference):
    """Computed whenever it is read, until it is set."""

    def __init__(self, kind: type, compute: Callable[..., Any], *arguments: Any) -> None:
        super().__init__(None, field_type=kind)
        self._compute = functools.partial(compute, *arguments)

    def get(self) -> Any:
        return self._compute() if self.empty() else super().get()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # the base class would copy only its own attributes


class Open(Deferred):
    """A key that the plan fills in from the data, unless it is set. It reads as a preset's."""


def open_keys(config: ConfigDict, prefix: str = "") -> set[str]:
    keys = set()
    for key, field in config.items(preserve_field_references=True):
        if isinstance(field, ConfigDict):
            keys |= open_keys(field, f"{prefix}{key}.")
        elif isinstance(field, Open) and field.empty():
            keys.add(prefix + key)
    return keys


def left_open(on_cpu: Changes, on_accelerator: Changes) -> Changes:
    """Both have the same keys."""
    return {key: Open(type(x), _choose, x, on_accelerator[key]) for key, x in on_cpu.items()}


def size_of_hardware() -> str:
    return "cpu" if _devices()[0].platform == "cpu" else "gpu"


def pod_changes(train: ConfigDict) -> Changes:
    """At least two images a device. The rate and the epochs follow a batch that is set, too."""
    recipe = Recipe(**train.to_dict())
    return {
        "train.pod_devices": Deferred(int, _device_count),
        "train.batch_size": Deferred(int, _pod_batch, recipe),
        "train.learning_rate": Deferred(float, _scaled, recipe.learning_rate, recipe, train),
        "train.epochs": Deferred(int, _scaled, recipe.epochs, recipe, train),
    }


def _choose(on_cpu: Any, on_accelerator: Any) -> Any:
    return on_cpu if on_cpu == on_accelerator or size_of_hardware() == "cpu" else on_accelerator


def _device_count() -> int:
    return len(_devices())


def _pod_batch(recipe: Recipe) -> int:
    return _device_count() * max(2, math.ceil(recipe.batch_size / _device_count()))


def _scaled(value: float, recipe: Recipe, train: ConfigDict) -> float:
    """A batch k times larger gets sqrt(k) times the rate and epochs, so rate times steps stays."""
    scaled = value * math.sqrt(max(train.batch_size, 1) / recipe.batch_size)
    return round(scaled) if isinstance(value, int) else scaled


def _devices() -> list[Any]:
    from hst_jax.allocator import start_devices

    return start_devices()
