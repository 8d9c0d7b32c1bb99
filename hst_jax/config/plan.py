"""The `plan.*` keys: how a case becomes the model's input. They are stored with the weights."""

import dataclasses
from typing import Any

from hst_jax.errors import UserError

STANDARD = "standard"  # a channel's rule: by each case's own mean and deviation
DEVIATIONS = 4.0  # below that mean, values are clipped


@dataclasses.dataclass(frozen=True)
class Plan:
    """The defaults are the papers': whole pictures in RGB, as a viewer shows them."""

    intensity: tuple[Any, ...] = ()  # for each channel, STANDARD or a (low, high); none: as shown
    shape: tuple[int, ...] = ()  # of the model's input; none: the square of `data.size`
    crops: bool = False  # False: each slice is resized to `shape`
    spacing: tuple[float, ...] = ()  # with crops, the mm between working rows and between columns
    zoom: float = 1.0  # with crops, the scale of a case whose spacing is unknown or unused
    axis: int = 0  # of a volume, along which it is sliced
    as_acquired: bool = False  # a volume with thick slices is sliced along those instead
    context: int = 0  # the neighbouring slices on each side, as further channels
    foreground: float = 0.0  # the share of training examples that is drawn from labelled pixels
    reach: float = DEVIATIONS  # above a standardised channel's mean, before it is clipped

    def __post_init__(self) -> None:
        whole = all(isinstance(side, int) and side >= 8 for side in self.shape)
        self._require("shape", whole and len(self.shape) in (0, 2), "ROWS,COLUMNS, each 8 or more")
        positive = all(isinstance(mm, int | float) and mm > 0 for mm in self.spacing)
        self._require("spacing", positive and len(self.spacing) in (0, 2), "two lengths in mm")
        self._require("zoom", 0 < self.zoom <= 8, "above 0, and at most 8")
        self._require("reach", self.reach >= 1, "1 or more deviations")
        self._require("axis", self.axis in (0, 1, 2), "0 (axial), 1 (coronal) or 2 (sagittal)")
        self._require("context", 0 <= self.context <= 15, "from 0 to 15")
        self._require("foreground", 0 <= self.foreground <= 1, "from 0 to 1")
        known = all(rule == STANDARD or _is_window(rule) for rule in self.intensity)
        wanted = f"{STANDARD} or (LOW,HIGH) for each channel, as in '[(-100,200),{STANDARD}]'"
        self._require("intensity", known, wanted)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (*self.shape, (len(self.intensity) or 3) * (2 * self.context + 1))

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise UserError(f"plan.{key} is {getattr(self, key)!r}, but must be {wanted}.")


def _is_window(rule: Any) -> bool:
    is_pair = isinstance(rule, tuple | list) and len(rule) == 2
    return is_pair and all(isinstance(end, int | float) for end in rule) and rule[0] < rule[1]
