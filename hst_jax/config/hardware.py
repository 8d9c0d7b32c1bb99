"""Keys that follow the hardware. It is asked when one is read, and not when a config is made.

So `get_config` does not start JAX, and a program can still join other hosts or choose its devices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, FieldReference

from hst_jax.config.presets import Changes
from hst_jax.config.settings import Recipe
from hst_jax.console import say


class Deferred(FieldReference):
    """Computed whenever it is read, until it is set."""

    def __init__(self, kind: type, compute: Callable[..., Any], *arguments: Any) -> None:
        super().__init__(None, field_type=kind)
        self._compute = functools.partial(compute, *arguments)

    def get(self) -> Any:
        return self._compute() if self.empty() else super().get()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # the base class would copy only its own attributes


def by_hardware(on_cpu: Changes, on_accelerator: Changes) -> Changes:
    """Both have the same keys."""
    return {
        key: value
        if value == on_accelerator[key]
        else Deferred(type(value), _choose, value, on_accelerator[key])
        for key, value in on_cpu.items()
    }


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
    is_cpu = _devices()[0].platform == "cpu"
    _announce_once("cpu" if is_cpu else "gpu")
    return on_cpu if is_cpu else on_accelerator


@functools.cache
def _announce_once(size: str) -> None:
    say(f"Using the '{size}' size, which suits this hardware. Name another as 'CONFIG:SIZE'.")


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
