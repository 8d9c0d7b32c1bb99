"""A plan in the making."""

import dataclasses
from typing import Any

from hst_jax.config.overrides import as_arguments
from hst_jax.config.plan import Plan
from hst_jax.config.presets import Changes
from hst_jax.config.settings import Settings
from hst_jax.data.facts import Facts

_HURRY = 6  # minutes, on a CPU


@dataclasses.dataclass
class Draft:
    facts: Facts
    settings: Settings
    fixed: set[str]  # the keys that are not the plan's to choose
    size: str = "cpu"  # or "gpu"
    devices: int = 1
    earlier_model: dict[str, Any] | None = None  # of the weights to fine-tune
    earlier_plan: Plan | None = None
    decisions: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    @property
    def is_unet(self) -> bool:
        return self.settings.model["name"] == "unet"

    @property
    def is_hurried(self) -> bool:
        return self.size == "cpu" and 0 < self.settings.train.minutes < _HURRY

    def fixed_or(self, key: str, choice: Any) -> Any:
        return self.settings.flat()[key] if key in self.fixed else choice

    def decide(
        self, topic: str, keys: Changes, reason: str, unshown: Changes | None = None
    ) -> None:
        """Set those keys that are not fixed, and record `keys` as they then are."""
        offered = (unshown or {}) | keys
        taken = {key: value for key, value in offered.items() if key not in self.fixed}
        self.settings = self.settings.with_keys(taken)
        values = {key: self.settings.flat()[key] for key in keys}
        if overruled := [key for key in keys if values[key] != keys[key]]:
            reason += f" But you set {', '.join(overruled)}."
        self.decisions[topic] = {"keys": values, "reason": reason}
        line = f"{topic.capitalize()}: {reason} {as_arguments(values).replace('--config.', '')}"
        self.settings = self.settings.with_keys({"reasons": (*self.settings.reasons, line)})
