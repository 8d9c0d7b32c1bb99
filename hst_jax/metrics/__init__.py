"""Scores of a predicted mask against a true one: arrays in, numbers out."""

from hst_jax.metrics.scores import (
    assd,
    dice,
    hd95,
    iou,
    lesion_counts,
    mean_over_cases,
    precision,
    recall,
    surface_dice,
)

__all__ = [
    "assd",
    "dice",
    "hd95",
    "iou",
    "lesion_counts",
    "mean_over_cases",
    "precision",
    "recall",
    "surface_dice",
]
