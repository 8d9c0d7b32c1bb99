"""Compare evaluations of one test set, image by image."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from hst_jax.errors import UserError, unknown_name
from hst_jax.evaluation import folders, summary
from hst_jax.evaluation.cases import Row, class_suffixes
from hst_jax.evaluation.comparison.comparable import Evaluation, read_comparable
from hst_jax.evaluation.protocols import (
    DISTANCES,
    LESION_METRICS,
    format_interval,
    format_score,
    metric_label,
)
from hst_jax.evaluation.report import wording
from hst_jax.evaluation.report.tables import Table
from hst_jax.io.names import some
from hst_jax.io.privacy import short_names
from hst_jax.metrics import statistics

Comparison = dict[str, Any]
_SEED = "{seed}"


@dataclasses.dataclass(frozen=True)
class _Method:
    name: str
    runs: Sequence[Evaluation]  # one for each seed


def compare(
    paths: Sequence[str | os.PathLike[str]],
    metrics: Sequence[str] = (),
    format: str = "markdown",
    seeds: Sequence[str] = (),
) -> str:
    """A table of each later evaluation against the first, for the given metrics or for all.

    With seeds, a path stands for one evaluation for each, put in place of its `{seed}`.
    """
    if len(paths) < 2:
        raise UserError("Give at least two evaluation folders. The first is the baseline.")
    methods = _read_methods([os.fspath(path) for path in paths], seeds)
    first = methods[0].runs[0]
    known = folders.scoring_of(first.metrics).figures
    for name in set(metrics) - set(known):
        raise unknown_name("metric", name, known)

    comparisons = [
        comparison for subset in first.sets for comparison in _compare_set(methods, subset, metrics)
    ]
    if format == "csv":
        return Table(list(comparisons[0]), [list(c.values()) for c in comparisons]).render(format)
    return _readable(comparisons, methods).render(format)


def _read_methods(names: Sequence[str], seeds: Sequence[str]) -> list[_Method]:
    if seeds and len(set(seeds)) < max(len(seeds), 2):
        raise UserError("Give at least two seeds, and each once, as in --seeds=0,1,2.")
    for name in names:
        if seeds and _SEED not in name:
            raise UserError(f"{name} has no {_SEED} for --seeds to fill, as in runs/unet-{_SEED}.")
        if _SEED in name and not seeds:
            raise UserError(f"{name} has a {_SEED} to fill. Add the seeds, as in --seeds=0,1,2.")
    paths = [[name.replace(_SEED, seed) for seed in seeds] or [name] for name in names]
    read = iter(read_comparable([path for own in paths for path in own]))
    methods = [
        _Method(name, [next(read) for _ in own])
        for name, own in zip(short_names(names), paths, strict=True)
    ]
    for method in methods:
        _refuse_repeats(method.runs)
    return methods


def _refuse_repeats(runs: Sequence[Evaluation]) -> None:
    """One run under two seeds would hide their spread. Perfect or empty masks may tie."""
    seen: dict[tuple[float, ...], Evaluation] = {}
    for run in runs:
        dice = [row["dice"] for _, rows in sorted(run.sets.items()) for row in rows]
        scores = tuple(np.nan_to_num(dice, nan=1.0).tolist())
        earlier = seen.setdefault(scores, run)
        if earlier is not run and any(0 < score < 1 for score in scores):
            raise UserError(
                f"{earlier.name} and {run.name} have the same Dice on every image.\n"
                "Train each run with a --config.seed of its own."
            )


def _grouping(methods: Sequence[_Method], subset: str) -> list[Row]:
    """The rows of the evaluation that knows most about which images belong together."""
    candidates = [run.sets[subset] for method in methods for run in method.runs]
    return min(candidates, key=lambda rows: len(set(summary.units_of(rows))))


def _shared_figures(methods: Sequence[_Method], subset: str, asked: Sequence[str]) -> list[str]:
    """Those asked for, or else all that every evaluation has a value of."""
    runs = [run for method in methods for run in method.runs]
    scoring = folders.scoring_of(runs[0].metrics)
    shared = list(dict.fromkeys(asked or scoring.figures))
    for run in runs:
        name, rows = f"{run.name} {subset}".strip(), run.sets[subset]
        if all(np.isnan(row["dice"]) for row in rows):
            raise UserError(
                f"{name} has no score: all its true and predicted masks are empty.\n"
                "Compare on images that hold a foreground."
            )
        stored = run.metrics["subsets"][subset] if subset else run.metrics
        lacking = [m for m in LESION_METRICS if stored.get(m, {}).get("mean") is None]
        if refused := [metric for metric in lacking if metric in asked]:
            again = "" if refused[0] in stored else ", or evaluate again to count lesions"
            raise UserError(f"{name} has no {refused[0]}.\nLeave it out of --metrics{again}.")
        shared = [metric for metric in shared if metric not in lacking]
    return shared


def _compare_set(methods: Sequence[_Method], subset: str, asked: Sequence[str]) -> list[Comparison]:
    baseline, *others = methods
    first = baseline.runs[0]
    scoring, metrics = folders.scoring_of(first.metrics), _shared_figures(methods, subset, asked)
    units = summary.units_of(_grouping(methods, subset))

    def estimator(run: Evaluation) -> tuple[statistics.Table, statistics.Statistic]:
        suffixes = class_suffixes(run.metrics["class_names"])
        return summary.estimator(run.sets[subset], scoring, suffixes, metrics)

    before, (statistic, *_) = zip(*map(estimator, baseline.runs), strict=True)

    def difference_of(other: _Method) -> list[dict[str, float]]:
        after = [estimator(run)[0] for run in other.runs]
        if len(before) > 1:
            return statistics.difference_over_seeds(before, after, units, statistic)
        return statistics.paired_difference(before[0], after[0], units, statistic)

    def figure(method: _Method, metric: str) -> float:
        means = np.array([estimator(run)[0].mean(axis=0) for run in method.runs])
        return float(statistic(means)[:, metrics.index(metric)].mean())

    differences = [difference_of(other) for other in others]
    comparisons = []
    for metric in metrics:
        results = [each[metrics.index(metric)] for each in differences]
        corrected = statistics.holm([result["p"] for result in results])
        comparisons += [
            {
                "protocol": scoring.protocol,
                "test_set": subset,
                "n": len(units),
                "metric": metric,
                "unit": first.metrics["unit"] if metric in DISTANCES else "",
                "baseline": baseline.name,
                "evaluation": other.name,
                "baseline_score": figure(baseline, metric),
                "score": figure(other, metric),
                "difference": result["mean"],
                "low": result["low"],
                "high": result["high"],
                "p": result["p"],
                "p_holm": p_holm,
            }
            for other, result, p_holm in zip(others, results, corrected, strict=True)
        ]
    return comparisons


def _readable(comparisons: Sequence[Comparison], methods: Sequence[_Method]) -> Table:
    rows = []
    for each in comparisons:
        metric = each["metric"]
        difference = {"mean": each["difference"], "low": each["low"], "high": each["high"]}
        rows.append(
            {
                **({"Test set": each["test_set"]} if each["test_set"] else {}),
                f"Metric ({each['protocol']})": metric_label(metric, each["unit"]),
                "Evaluation": each["evaluation"],
                "Baseline": format_score(metric, each["baseline_score"]),
                "Score": format_score(metric, each["score"]),
                "Difference [95% interval]": format_interval(metric, difference, sign="+"),
                "p": f"{each['p']:.4f}",
                **({"p (Holm)": f"{each['p_holm']:.4f}"} if len(methods) > 2 else {}),
            }
        )
    return Table(list(rows[0]), [list(row.values()) for row in rows], _notes(methods))


def _notes(methods: Sequence[_Method]) -> list[str]:
    baseline = methods[0]
    first, seeds = baseline.runs[0], len(baseline.runs)
    notes = [f"Baseline: {baseline.name}.", wording.describe_protocol(first.metrics)]
    kind = folders.kind_of_cases(first.metrics)
    for subset, rows in first.sets.items():
        grouping = _grouping(methods, subset)
        intervals = (
            summary.describe_intervals(grouping, kind, "95% intervals over seeds and")
            if seeds > 1
            else summary.describe_intervals(grouping, kind)
        )
        notes.append(f"{subset} {len(rows)} paired {kind}; {intervals}.".lstrip())
    notes.append(
        f"Scores are means of {seeds} seeds. Intervals and the two-sided p come from Obuchowski "
        "and Rockette's variance, with seeds for readers, and Banerjee's t interval."
        if seeds > 1
        else "p is of a two-sided paired permutation test on the same units."
    )
    runs = [run for method in methods for run in method.runs]
    if former := [
        method.name
        for method in methods
        if any(folders.credits_empty_masks(run.metrics) for run in method.runs)
    ]:
        notes.append(
            f"Rightly empty masks are left out here, but score 1 in the files of {some(former)}."
        )
    return notes + list(dict.fromkeys(note for run in runs for note in run.metrics["notes"]))
