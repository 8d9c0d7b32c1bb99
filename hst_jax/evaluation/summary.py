"""From each image's row to the figures of a test set."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from hst_jax.evaluation.cases import Row, class_suffixes
from hst_jax.evaluation.protocols import Scoring
from hst_jax.metrics import statistics
from hst_jax.metrics.calibration import summarise_calibration
from hst_jax.metrics.overlap import Counts, overlap_scores
from hst_jax.metrics.statistics import Statistic, Table

_FEW_UNITS = 10
# Upper ends, as shares of the image's area.
_LESION_SIZES = {"none": 0, "to 1%": 0.01, "1-5%": 0.05, "5-20%": 0.2, "over 20%": 1}


def estimator(
    rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str]
) -> tuple[Table, Statistic]:
    """The columns and the function that give the protocol's figures, for one class or for all."""
    metrics = scoring.metrics
    columns = [metric + (suffixes[0] if len(suffixes) == 1 else "") for metric in metrics]
    if scoring.protocol == "pooled":
        columns += [count + suffix for count in Counts._fields for suffix in suffixes]

    def statistic(means: Float[np.ndarray, "draws columns"]) -> Float[np.ndarray, "draws metrics"]:
        figures = means[:, : len(metrics)].copy()
        if scoring.protocol == "pooled":
            counts = np.split(means[:, len(metrics) :], len(Counts._fields), axis=1)
            for metric, by_class in overlap_scores(*counts).items():
                figures[:, metrics.index(metric)] = by_class.mean(axis=1)
        return figures

    return np.array([[row[column] for column in columns] for row in rows], float), statistic


def units_of(rows: Sequence[Row]) -> list[int]:
    return statistics.resampling_units([row["id"] for row in rows], [row["group"] for row in rows])


def figures(rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str]) -> dict[str, Any]:
    """Each metric's mean, low and high."""
    table, statistic = estimator(rows, scoring, suffixes)
    intervals = statistics.bootstrap(table, units_of(rows), statistic)
    return dict(zip(scoring.metrics, intervals, strict=True))


def summarise(rows: Sequence[Row], scoring: Scoring, class_names: Sequence[str]) -> dict[str, Any]:
    """The part of metrics.json that follows from the rows."""
    suffixes = class_suffixes(class_names)
    summary = {
        "n": len(rows),
        **figures(rows, scoring, suffixes),
        "empty": _empty_cases(rows, suffixes),
        "intervals": describe_intervals(rows),
        "by_size": _by_size(rows, scoring, suffixes),
    }
    if len(suffixes) > 1:
        summary["classes"] = {
            name: {**figures(rows, scoring, [suffix]), "empty": _empty_cases(rows, [suffix])}
            for name, suffix in zip(class_names[1:], suffixes, strict=True)
        }
    if all("calibration" in row for row in rows):
        bins = np.sum([row["calibration"] for row in rows], axis=0)
        summary["calibration"] = summarise_calibration(bins)
    return summary


def average_of_sets(
    sets: Sequence[Sequence[Row]], scoring: Scoring, class_names: Sequence[str]
) -> dict[str, Any]:
    """The plain average of several test sets' figures, each set resampled on its own."""
    strata = []
    for rows in sets:
        table, statistic = estimator(rows, scoring, class_suffixes(class_names))
        strata.append((table, units_of(rows), statistic))
    return {
        "n": sum(map(len, sets)),
        **dict(zip(scoring.metrics, statistics.bootstrap_average(strata), strict=True)),
        "intervals": "95% bootstrap intervals, resampling each test set on its own",
    }


def describe_intervals(
    rows: Sequence[Row], kind: str = "95% bootstrap intervals, resampling"
) -> str:
    count = len(set(units_of(rows)))
    grouped = count < len(rows)
    text = f"{kind} {count} {'groups' if grouped else 'images'}"
    if len(rows) > 1 and all(row["group"] and row["group"] == rows[0]["group"] for row in rows):
        return f"{text} of one group: they say nothing about other groups"
    return f"{text}: too few to trust them" if count < _FEW_UNITS else text


def _empty_cases(rows: Sequence[Row], suffixes: Sequence[str]) -> dict[str, int]:
    kinds = []
    for row, suffix in itertools.product(rows, suffixes):
        found, wrong, missed = (row[count + suffix] for count in Counts._fields)
        kinds.append((found + missed > 0, found + wrong > 0))
    return {
        "both_empty": kinds.count((False, False)),
        "missed": kinds.count((True, False)),
        "false_alarm": kinds.count((False, True)),
    }


def _by_size(rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str]) -> dict[str, Any]:
    bands = np.searchsorted(list(_LESION_SIZES.values()), [row["truth_share"] for row in rows])
    return {
        name: {"n": len(members), "dice": figures(members, scoring, suffixes)["dice"]}
        for band, name in enumerate(_LESION_SIZES)
        if (members := list(itertools.compress(rows, bands == band)))
    }
