"""The report's charts, as SVG. They hold no text of the user's."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#8a94a0"
_MOST_POINTS = 100


def learning_curves(history: Sequence[dict[str, Any]]) -> bytes:
    axes = _axes("Step", "Training loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _plot_column(axes, history, "loss", color=_BLUE, linewidth=1.2)
    axes.yaxis.label.set_color(_BLUE)
    if any("validation_dice" in row for row in history):
        right = axes.twinx()
        right.set_ylabel("Validation Dice", color=_ORANGE)
        right.set_ylim(0, 1)
        right.spines["top"].set_visible(False)
        _plot_column(right, history, "validation_dice", color=_ORANGE, marker="o", markersize=3)
    return _svg(axes)


def spread(dice: Sequence[float], kind: str) -> bytes:
    axes = _axes("Dice", kind.capitalize())
    start = min(np.floor(10 * min(dice)) / 10, 0.9)
    axes.hist(dice, bins=20, range=(start, 1), color=_BLUE, edgecolor="white")
    median = float(np.median(dice))
    axes.axvline(median, ymax=0.85, color=_ORANGE, label=f"median {median:.3f}")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.margins(y=0.2)  # room for the legend
    axes.legend(frameon=False, loc="upper left")
    return _svg(axes)


def by_size(bands: dict[str, Any], kind: str) -> bytes:
    axes = _axes(f"The truth's share of the {kind.removesuffix('s')}", "Dice")
    names = [f"{name}\nn = {band['n']}" for name, band in bands.items()]
    mean, low, high = (
        np.array([band["dice"][key] for band in bands.values()]) for key in ("mean", "low", "high")
    )
    axes.bar(names, mean, 0.6, yerr=[mean - low, high - mean], color=_BLUE, capsize=4)
    axes.tick_params(axis="x", labelsize=8)
    axes.set(xlim=(-0.8, len(names) - 0.2), ylim=(0, 1.02))
    return _svg(axes)


def reliability(calibration: dict[str, Any]) -> bytes:
    axes = _axes("Predicted probability", "Share of pixels that are true")
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
    label = f"ECE {calibration['ece']:.4f}"
    axes.plot(calibration["predicted"], calibration["observed"], "o-", color=_BLUE, label=label)
    axes.legend(frameon=False)
    return _svg(axes)


def _plot_column(axes: Axes, history: Sequence[dict[str, Any]], key: str, **style: Any) -> None:
    """Neighbouring rows are averaged: one batch's loss is mostly noise."""
    points = np.array([(row["step"], row[key]) for row in history if row.get(key) is not None])
    if len(points):
        parts = np.array_split(points, min(len(points), _MOST_POINTS))
        axes.plot(*np.transpose([part.mean(axis=0) for part in parts]), **style)


def _axes(x_label: str, y_label: str) -> Axes:
    # A bare Figure needs no display, and leaves a notebook's pyplot alone.
    axes = Figure(figsize=(3.8, 2.9), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    # Without a fixed salt and with a date, equal scores would give unequal reports.
    with matplotlib.rc_context({"svg.hashsalt": "hst-jax"}):
        axes.figure.figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
