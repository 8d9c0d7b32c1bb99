"""From each image's row to the figures of a test set."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from hst_jax.evaluation.cases import Row, class_suffixes
from hst_jax.evaluation.protocols import Interval, Scoring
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
    own = suffixes[0] if len(suffixes) == 1 else ""
    scores = np.array([[row[metric + own] for metric in metrics] for row in rows], float)
    table = statistics.with_weights(scores)
    if scoring.protocol != "pooled":
        return table, statistics.weighted_means

    def pooled(means: Float[np.ndarray, "draws columns"]) -> Float[np.ndarray, "draws metrics"]:
        figures = statistics.weighted_means(means[:, : table.shape[1]])
        counts = np.split(means[:, table.shape[1] :], len(Counts._fields), axis=1)
        present = np.sum(counts, axis=0) > 0
        for metric, by_class in overlap_scores(*counts).items():
            sums = np.stack([(by_class * present).sum(axis=1), present.sum(axis=1)], axis=1)
            figures[:, metrics.index(metric)] = statistics.weighted_means(sums)[:, 0]
        return figures

    columns = [count + suffix for count in Counts._fields for suffix in suffixes]
    return np.hstack([table, [[row[column] for column in columns] for row in rows]]), pooled


def units_of(rows: Sequence[Row]) -> list[int]:
    return statistics.resampling_units([row["id"] for row in rows], [row["group"] for row in rows])


def figures(rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str]) -> dict[str, Any]:
    """Each metric's mean, low and high."""
    table, statistic = estimator(rows, scoring, suffixes)
    intervals = statistics.bootstrap(table, units_of(rows), statistic)
    return _by_metric(intervals, scoring)


def _by_metric(intervals: Sequence[dict[str, float]], scoring: Scoring) -> dict[str, Interval]:
    return {
        metric: dict.fromkeys(interval) if math.isnan(interval["mean"]) else dict(interval)
        for metric, interval in zip(scoring.metrics, intervals, strict=True)
    }


def summarise(rows: Sequence[Row], scoring: Scoring, class_names: Sequence[str]) -> dict[str, Any]:
    """The part of metrics.json that follows from the rows."""
    suffixes = class_suffixes(class_names)
    summary = {
        "n": len(rows),
        "n_scored": _scored(rows),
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
        "n_scored": sum(map(_scored, sets)),
        **_by_metric(statistics.bootstrap_average(strata), scoring),
        "empty": _empty_cases([row for rows in sets for row in rows], class_suffixes(class_names)),
        "intervals": "95% bootstrap intervals, resampling each test set on its own",
    }


def describe_intervals(
    rows: Sequence[Row], kind: str = "95% bootstrap intervals, resampling"
) -> str:
    units = units_of(rows)
    count = len(set(units))
    grouped = count < len(rows)
    text = f"{kind} {count} {'groups' if grouped else 'images'}"
    if len(rows) > 1 and all(row["group"] and row["group"] == rows[0]["group"] for row in rows):
        return f"{text} of one group: they say nothing about other groups"
    scored = len({unit for unit, row in zip(units, rows, strict=True) if _scored([row])})
    if scored < count:
        text += f", of which {scored} have a score"
    return f"{text}: too few to trust them" if scored < _FEW_UNITS else text


def _scored(rows: Sequence[Row]) -> int:
    return sum(not math.isnan(row["dice"]) for row in rows)


def _empty_cases(rows: Sequence[Row], suffixes: Sequence[str]) -> dict[str, Any]:
    kinds = []
    for row, suffix in itertools.product(rows, suffixes):
        found, wrong, missed = (row[count + suffix] for count in Counts._fields)
        kinds.append((found + missed > 0, found + wrong > 0))
    kept, alarms = kinds.count((False, False)), kinds.count((False, True))
    return {
        "both_empty": kept,
        "missed": kinds.count((True, False)),
        "false_alarm": alarms,
        "kept_empty": kept / (kept + alarms) if kept + alarms else None,
    }


def _by_size(rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str]) -> dict[str, Any]:
    rows = [row for row in rows if _scored([row])]
    bands = np.searchsorted(list(_LESION_SIZES.values()), [row["truth_share"] for row in rows])
    return {
        name: {"n": len(members), "dice": figures(members, scoring, suffixes)["dice"]}
        for band, name in enumerate(_LESION_SIZES)
        if (members := list(itertools.compress(rows, bands == band)))
    }
