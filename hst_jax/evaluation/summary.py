"""From each case's row to the figures of a test set."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from hst_jax.evaluation.cases import LESION_COUNTS, Row, class_suffixes
from hst_jax.evaluation.protocols import LESION_METRICS, Interval, Scoring, counted
from hst_jax.metrics import statistics
from hst_jax.metrics.calibration import summarise_calibration
from hst_jax.metrics.lesions import LesionCounts
from hst_jax.metrics.overlap import Counts, overlap_scores
from hst_jax.metrics.statistics import Statistic, Table

_FEW_UNITS = 10
# Upper ends, as shares of the case.
_LESION_SIZES: dict[str, dict[str, float]] = {
    "images": {"none": 0, "to 1%": 0.01, "1-5%": 0.05, "5-20%": 0.2, "over 20%": 1},
    "volumes": {"none": 0, "to 0.1%": 0.001, "0.1-1%": 0.01, "1-5%": 0.05, "over 5%": 1},
}


def estimator(
    rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str], metrics: Sequence[str]
) -> tuple[Table, Statistic]:
    """The columns and the function that give these figures, for one class or for all."""
    own = suffixes[0] if len(suffixes) == 1 else ""
    ratios = np.array([[_ratio(row, metric, own) for metric in metrics] for row in rows], float)
    table = np.hstack([ratios[..., 0], ratios[..., 1]])
    if scoring.protocol != "pooled":
        return table, statistics.weighted_means

    def pooled(means: Float[np.ndarray, "draws columns"]) -> Float[np.ndarray, "draws metrics"]:
        figures = statistics.weighted_means(means[:, : table.shape[1]])
        counts = np.split(means[:, table.shape[1] :], len(Counts._fields), axis=1)
        present = np.sum(counts, axis=0) > 0
        scores = overlap_scores(*counts)
        for metric in scores.keys() & metrics:
            sums = np.stack([(scores[metric] * present).sum(axis=1), present.sum(axis=1)], axis=1)
            figures[:, metrics.index(metric)] = statistics.weighted_means(sums)[:, 0]
        return figures

    columns = [count + suffix for count in Counts._fields for suffix in suffixes]
    return np.hstack([table, [[row[column] for column in columns] for row in rows]]), pooled


def _ratio(row: Row, metric: str, suffix: str) -> tuple[float, float]:
    """What a case adds above and below the line of a figure."""
    if metric not in LESION_METRICS:
        return (0, 0) if math.isnan(score := row[metric + suffix]) else (score, 1)
    found, missed, alarms = (row[count + suffix] for count in LESION_COUNTS)
    ratios = (found, found + missed), (found, found + alarms), (alarms, 1)
    return ratios[LESION_METRICS.index(metric)]


def units_of(rows: Sequence[Row]) -> list[int]:
    return statistics.resampling_units([row["id"] for row in rows], [row["group"] for row in rows])


def _figures(
    sets: Sequence[Sequence[Row]], scoring: Scoring, suffixes: Sequence[str], metrics: Sequence[str]
) -> dict[str, Interval]:
    """Each metric's mean, low and high: the plain average of sets, each resampled on its own."""
    strata = []
    for rows in sets:
        table, statistic = estimator(rows, scoring, suffixes, metrics)
        strata.append((table, units_of(rows), statistic))
    return {
        metric: dict.fromkeys(interval) if math.isnan(interval["mean"]) else dict(interval)
        for metric, interval in zip(metrics, statistics.bootstrap_average(strata), strict=True)
    }


def _scores(
    sets: Sequence[Sequence[Row]], scoring: Scoring, suffixes: Sequence[str]
) -> dict[str, Any]:
    """Of one class, or of all."""
    rows = list(itertools.chain(*sets))
    own = suffixes[0] if len(suffixes) == 1 else ""
    scores = {
        "n_scored": sum(not math.isnan(row["dice" + own]) for row in rows),
        **_figures(sets, scoring, suffixes, figures_in(rows, scoring)),
        "empty": _empty_cases(rows, suffixes),
    }
    if LESION_METRICS[0] in scores:
        totals = (int(sum(row[count + own] for row in rows)) for count in LESION_COUNTS)
        scores["lesions"] = LesionCounts(*totals)._asdict()
    return scores


def figures_in(rows: Sequence[Row], scoring: Scoring) -> list[str]:
    """Evaluations of earlier versions counted no lesions."""
    return scoring.figures if all(LESION_COUNTS[0] in row for row in rows) else scoring.metrics


def summarise(
    rows: Sequence[Row], scoring: Scoring, class_names: Sequence[str], kind: str
) -> dict[str, Any]:
    """The part of metrics.json that follows from the rows. `kind` is "images" or "volumes"."""
    suffixes = class_suffixes(class_names)
    summary = {
        "n": len(rows),
        **_scores([rows], scoring, suffixes),
        "intervals": describe_intervals(rows, kind),
        "by_size": _by_size(rows, scoring, suffixes, _LESION_SIZES[kind]),
    }
    if len(suffixes) > 1:
        summary["classes"] = {
            name: _scores([rows], scoring, [suffix])
            for name, suffix in zip(class_names[1:], suffixes, strict=True)
        }
    if all("calibration" in row for row in rows):
        bins = np.sum([row["calibration"] for row in rows], axis=0)
        summary["calibration"] = summarise_calibration(bins)
    return summary


def average_of_sets(
    sets: Sequence[Sequence[Row]], scoring: Scoring, class_names: Sequence[str]
) -> dict[str, Any]:
    """The plain average of several test sets' figures."""
    return {
        "n": sum(map(len, sets)),
        **_scores(sets, scoring, class_suffixes(class_names)),
        "intervals": "95% bootstrap intervals, resampling each test set on its own",
    }


def describe_intervals(
    rows: Sequence[Row], kind: str, start: str = "95% bootstrap intervals, resampling"
) -> str:
    units = units_of(rows)
    count = len(set(units))
    grouped = count < len(rows)
    text = f"{start} {counted(count, 'groups' if grouped else kind)}"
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


def _by_size(
    rows: Sequence[Row], scoring: Scoring, suffixes: Sequence[str], sizes: dict[str, float]
) -> dict[str, Any]:
    rows = [row for row in rows if _scored([row])]
    bands = np.searchsorted(list(sizes.values()), [row["truth_share"] for row in rows])
    return {
        name: {"n": len(members), **_figures([members], scoring, suffixes, ["dice"])}
        for band, name in enumerate(sizes)
        if (members := list(itertools.compress(rows, bands == band)))
    }
