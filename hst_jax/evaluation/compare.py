"""Compare evaluations of one test set, image by image."""

import collections
import dataclasses
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from hst_jax.data.files import plain, some
from hst_jax.data.layouts import own_folders
from hst_jax.errors import UserError, unknown_name
from hst_jax.evaluation import folders, statistics, summary, wording
from hst_jax.evaluation.cases import Row, class_suffixes
from hst_jax.evaluation.pairing import name_of
from hst_jax.evaluation.protocols import DISTANCES, format_interval, format_score, metric_label
from hst_jax.evaluation.tables import Table

Comparison = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    name: str
    metrics: folders.Metrics
    sets: dict[str, list[Row]]  # under "" where there is one test set


def compare(
    paths: Sequence[str | os.PathLike[str]], metrics: Sequence[str] = (), format: str = "markdown"
) -> str:
    """A table of each later evaluation against the first, for the given metrics or for all."""
    if len(paths) < 2:
        raise UserError("Give at least two evaluation folders. The first is the baseline.")
    baseline, *others = evaluations = [_read(path) for path in paths]
    for other in others:
        for subset in baseline.sets.keys() & other.sets.keys():
            _adopt_ids(baseline.sets[subset], other.sets[subset])
        _refuse_unlike(baseline, other)
    available = folders.scoring_of(baseline.metrics).metrics
    for name in set(metrics) - set(available):
        raise unknown_name("metric", name, available)

    comparisons = [
        comparison
        for subset in baseline.sets
        for comparison in _compare_set(baseline, others, subset, metrics or available)
    ]
    if format == "csv":
        return Table(list(comparisons[0]), [list(c.values()) for c in comparisons]).render(format)
    return _readable(comparisons, evaluations).render(format)


def _read(path: str | os.PathLike[str]) -> _Evaluation:
    folder = folders.find_evaluation(path)
    metrics = folders.read_metrics(folder)
    sets = {
        name: folders.read_rows(folders.subset_folder(folder, name), own)
        for name, own in metrics.get("subsets", {"": metrics}).items()
    }
    return _Evaluation(os.fspath(path), metrics, sets)


def _adopt_ids(baseline: list[Row], rows: list[Row]) -> None:
    """Give rows the baseline's ids: a run names them after images, and `--truth` after masks."""
    sides = baseline, rows
    keys = {row["id"]: _likenesses(row) for side in sides for row in side}
    for level in range(3):
        shared = {row["id"] for row in baseline} & {row["id"] for row in rows}
        alike: dict[Hashable, tuple[list[Row], list[Row]]] = collections.defaultdict(
            lambda: ([], [])
        )
        for place, side in enumerate(sides):
            for row in side:
                if row["id"] not in shared:
                    alike[keys[row["id"]][level]][place].append(row)
        for ours, theirs in alike.values():
            if len(ours) == len(theirs) == 1:
                theirs[0]["id"] = ours[0]["id"]
    rows.sort(key=lambda row: row["id"])


def _likenesses(row: Row) -> tuple[Hashable, Hashable, Hashable]:
    """From the strictest to the loosest. A mask alone tells its image, unless it is empty."""
    path, mask = Path(row["id"]), row["truth_digest"]
    named = mask, name_of(path).removesuffix("_0000")
    return (
        (named, *map(plain, own_folders(path)[-1:])),
        named,
        mask if row["truth_share"] else named,
    )


def _refuse_unlike(first: _Evaluation, second: _Evaluation) -> None:
    def refuse(difference: str, remedy: str) -> UserError:
        return UserError(f"{first.name} and {second.name} differ in {difference}.\n{remedy}")

    def method(metrics: folders.Metrics) -> dict[str, Any]:
        named = {key: metrics[key] for key in ("protocol", "unit")}
        return {**named, **metrics["scoring"], "class count": len(metrics["class_names"])}

    ours, theirs = method(first.metrics), method(second.metrics)
    for key, value in ours.items():
        if value != theirs[key]:
            raise refuse(f"{key}: {value} against {theirs[key]}", "Evaluate both in one way.")
    before, after = (
        {
            f"{subset}/{row['id']}" if subset else row["id"]: row["truth_digest"]
            for subset, rows in evaluation.sets.items()
            for row in rows
        }
        for evaluation in (first, second)
    )
    remedy = "Evaluate both on the same test set."
    if unshared := before.keys() ^ after.keys():
        raise refuse(f"their test sets: only one has {some(sorted(unshared))}", remedy)
    if changed := [id_ for id_ in before if before[id_] != after[id_]]:
        raise refuse(f"their test sets: other true masks for {some(sorted(changed))}", remedy)


def _grouping(evaluations: Sequence[_Evaluation], subset: str) -> list[Row]:
    """The rows of the evaluation that knows most about which images belong together."""
    candidates = [evaluation.sets[subset] for evaluation in evaluations]
    return min(candidates, key=lambda rows: len(set(summary.units_of(rows))))


def _compare_set(
    baseline: _Evaluation, others: Sequence[_Evaluation], subset: str, metrics: Sequence[str]
) -> list[Comparison]:
    scoring = folders.scoring_of(baseline.metrics)
    units = summary.units_of(_grouping([baseline, *others], subset))

    def estimator(evaluation: _Evaluation) -> tuple[statistics.Table, statistics.Statistic]:
        suffixes = class_suffixes(evaluation.metrics["class_names"])
        return summary.estimator(evaluation.sets[subset], scoring, suffixes)

    def figure(evaluation: _Evaluation, metric: str) -> float:
        own = evaluation.metrics["subsets"][subset] if subset else evaluation.metrics
        return own[metric]["mean"]

    table, statistic = estimator(baseline)
    differences = [
        statistics.paired_difference(table, estimator(other)[0], units, statistic)
        for other in others
    ]
    comparisons = []
    for metric in metrics:
        results = [each[scoring.metrics.index(metric)] for each in differences]
        corrected = statistics.holm([result["p"] for result in results])
        comparisons += [
            {
                "protocol": scoring.protocol,
                "test_set": subset,
                "n": len(table),
                "metric": metric,
                "unit": baseline.metrics["unit"] if metric in DISTANCES else "",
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


def _readable(comparisons: Sequence[Comparison], evaluations: Sequence[_Evaluation]) -> Table:
    baseline = evaluations[0]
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
                **({"p (Holm)": f"{each['p_holm']:.4f}"} if len(evaluations) > 2 else {}),
            }
        )
    notes = [f"Baseline: {baseline.name}.", wording.describe_protocol(baseline.metrics)]
    for subset, own_rows in baseline.sets.items():
        intervals = summary.describe_intervals(_grouping(evaluations, subset))
        notes.append(f"{subset} {len(own_rows)} paired images; {intervals}.".lstrip())
    notes.append("p is of a two-sided paired permutation test on the same units.")
    notes += dict.fromkeys(note for each in evaluations for note in each.metrics["notes"])
    return Table(list(rows[0]), [list(row.values()) for row in rows], notes)
