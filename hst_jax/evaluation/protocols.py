"""The ways to turn masks into one figure, and the options that change what a figure means."""

import dataclasses
import math
from typing import Any

from hst_jax.errors import UserError, unknown_name
from hst_jax.metrics.surface import HD95_RULES

PROTOCOLS = {
    "standard": "threshold 0.5, mean over images",
    "pranet": "min-max for each image, mean over 256 thresholds, then over images",
    "pooled": "threshold 0.5, pixel counts summed over all images",
}

METRIC_LABELS = {
    "dice": "Dice",
    "iou": "IoU",
    "recall": "Recall",
    "precision": "Precision",
    "hd95": "HD95",
    "assd": "ASSD",
    "surface_dice": "Surface Dice",
    "thresholded_jaccard": "Thresholded Jaccard",
    "s_measure": "S-measure",
    "weighted_f": "Weighted F",
    "mean_e_measure": "Mean E-measure",
    "max_e_measure": "Max E-measure",
    "mae": "MAE",
}
DISTANCES = ("hd95", "assd")
_MAP_METRICS = ("s_measure", "weighted_f", "mean_e_measure", "max_e_measure", "mae")

Interval = dict[str, Any]  # mean, low and high; None where no image has a score

MAX_SCORING_SIZE = 8192


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Two evaluations can be compared only if they agree on all of this."""

    protocol: str = "standard"
    hd95_rule: str = "medpy"
    tolerance: float = 2.0  # of surface Dice, in the unit of the distances
    size: int | None = None  # score on a square of this side, and not at each mask's own size
    spacing: tuple[float, float] | None = None  # mm between rows and columns, for all images

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise unknown_name("protocol", self.protocol, PROTOCOLS)
        if self.hd95_rule not in HD95_RULES:
            raise unknown_name("HD95 rule", self.hd95_rule, HD95_RULES)
        if not 0 <= self.tolerance < math.inf:
            raise UserError(f"The tolerance must be a distance from 0 up, not {self.tolerance}.")
        if self.size is not None and not 1 <= self.size <= MAX_SCORING_SIZE:
            raise UserError(f"The scoring size must be 1 to {MAX_SCORING_SIZE}, not {self.size}.")
        if self.spacing is not None and (
            len(self.spacing) != 2 or not all(0 < step < math.inf for step in self.spacing)
        ):
            raise UserError(
                f"The spacing must be two positive numbers, the millimetres between rows and "
                f"between columns, not {self.spacing}."
            )

    @property
    def metrics(self) -> list[str]:
        with_maps = self.protocol == "pranet"
        return [name for name in METRIC_LABELS if with_maps or name not in _MAP_METRICS]

    @property
    def rewards_empty(self) -> bool:
        """Whether two empty masks score as perfect, as the polyp literature has it."""
        return self.protocol == "pranet"

    def shape(self, own: tuple[int, ...]) -> tuple[int, ...]:
        return (self.size, self.size) if self.size else own

    def check_classes(self, count: int) -> None:
        if self.protocol == "pranet" and count > 2:
            raise UserError(
                f"The pranet protocol scores one foreground class, and these masks have "
                f"{count - 1}.\nUse --protocol=standard or --protocol=pooled."
            )


def metric_label(metric: str, unit: str) -> str:
    return METRIC_LABELS[metric] + (f" ({unit})" if metric in DISTANCES else "")


def format_score(metric: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.{2 if metric in DISTANCES else 4}f}"


def format_interval(metric: str, score: Interval, sign: str = "") -> str:
    if score["mean"] is None:
        return "no score"
    mean, low, high = (format_score(metric, score[key], sign) for key in ("mean", "low", "high"))
    return f"{mean} [{low}, {high}]"
