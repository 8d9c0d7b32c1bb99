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
    "lesion_recall": "Lesion recall",
    "lesion_precision": "Lesion precision",
    "false_alarms_per_case": "False alarms a case",
}
# Of a whole set: they follow from its summed counts, under every protocol.
LESION_METRICS = ("lesion_recall", "lesion_precision", "false_alarms_per_case")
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
    spacing: tuple[float, ...] | None = None  # mm between slices, rows and columns, for all cases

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
            len(self.spacing) > 3
            or min(self.spacing, default=0) <= 0
            or not math.isfinite(sum(self.spacing))
        ):
            raise UserError(
                f"The spacing must be one to three positive numbers, the millimetres between "
                f"slices, rows and columns, not {self.spacing}."
            )

    @property
    def metrics(self) -> list[str]:
        """Those that each case has."""
        absent = LESION_METRICS + (() if self.protocol == "pranet" else _MAP_METRICS)
        return [name for name in METRIC_LABELS if name not in absent]

    @property
    def figures(self) -> list[str]:
        """Those that a set has."""
        return [*self.metrics, *LESION_METRICS]

    @property
    def rewards_empty(self) -> bool:
        """Whether two empty masks score as perfect, as the polyp literature has it."""
        return self.protocol == "pranet"

    def shape(self, own: tuple[int, ...]) -> tuple[int, ...]:
        return (self.size, self.size) if self.size else own

    def for_axes(self, axes: int) -> "Scoring":
        """With a spacing for each axis of the cases. What does not suit them is refused."""
        if axes == 3 and self.protocol == "pranet":
            raise UserError(
                "The pranet protocol scores pictures, and these cases are volumes.\n"
                "Use --protocol=standard or --protocol=pooled."
            )
        if axes == 3 and self.size:
            raise UserError("A volume is scored on its own grid, not on a square.\nDrop --size.")
        if self.spacing and len(self.spacing) not in (1, axes):
            kind, form = (
                ("volumes", "SLICE,ROW,COLUMN") if axes == 3 else ("pictures", "ROW,COLUMN")
            )
            raise UserError(
                f"The spacing has {len(self.spacing)} numbers, but these cases are {kind}.\n"
                f"Give the millimetres along each axis: --spacing={form}."
            )
        spacing = self.spacing and tuple(self.spacing) * (axes // len(self.spacing))
        return dataclasses.replace(self, spacing=spacing)

    def check_classes(self, count: int) -> None:
        if self.protocol == "pranet" and count > 2:
            raise UserError(
                f"The pranet protocol scores one foreground class, and these masks have "
                f"{count - 1}.\nUse --protocol=standard or --protocol=pooled."
            )


def metric_label(metric: str, unit: str) -> str:
    return METRIC_LABELS[metric] + (f" ({unit})" if metric in DISTANCES else "")


def counted(count: int, plural: str) -> str:
    return f"{count} {plural.removesuffix('s') if count == 1 else plural}"


def format_score(metric: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.{2 if metric in (*DISTANCES, 'false_alarms_per_case') else 4}f}"


def format_interval(metric: str, score: Interval, sign: str = "") -> str:
    if score["mean"] is None:
        return "no score"
    mean, low, high = (format_score(metric, score[key], sign) for key in ("mean", "low", "high"))
    return f"{mean} [{low}, {high}]"
