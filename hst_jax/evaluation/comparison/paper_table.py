"""Our evaluations in the layout of a paper's table, beside its figures."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from etils import epath

from hst_jax.config.presets import MODELS
from hst_jax.data.sources.known import POLYP_TEST_SETS
from hst_jax.evaluation import folders, summary
from hst_jax.evaluation.comparison.published import AVERAGE, Figures, PaperTable
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import DISTANCES, format_interval, metric_label
from hst_jax.evaluation.report import wording
from hst_jax.evaluation.report.tables import Table


@dataclasses.dataclass(frozen=True)
class Result:
    variant: str  # the preset of the model, or of its ablation
    evaluations: Sequence[epath.Path]  # one for each fold, all under one protocol


def paper_table(results: Sequence[Result], paper: PaperTable, notes: Sequence[str]) -> Table:
    rows, method, caveats = [], [], []
    for result in results:
        folds = [folders.read_metrics(folder) for folder in result.evaluations]
        method.append(wording.describe_protocol(folds[0]))
        caveats += [note for fold in folds for note in fold["notes"]]
        for part, subset, metrics in _parts(result.evaluations, folds):
            ours = [format_interval(name, metrics[name]) for name in paper.metrics]
            published = paper.figures.get(result.variant, {}).get(subset)
            start = [result.variant, folds[0]["protocol"], part or "test", metrics["n"]]
            rows.append(start + _beside(ours, published, paper))
    for model in paper.figures:
        if model in MODELS and all(result.variant != model for result in results):
            part, published = list(paper.figures[model].items())[-1]  # the one set, or the average
            ours = ["not run"] * len(paper.metrics)
            rows.append([model, "", part or "test", "", *_beside(ours, published, paper)])

    unit = folders.read_metrics(results[0].evaluations[0])["unit"]
    header = ["Model", "Protocol", "Test set", "Images"]
    for name in paper.metrics:
        header.append(metric_label(name, unit))
        header += [f"{metric_label(name, 'px')}, paper"] if paper.figures else []
    lines = [*method, "In brackets: 95% bootstrap intervals.", *notes, *paper.caveats, *caveats]
    return Table(header, rows, list(dict.fromkeys(lines)))


def _beside(ours: Sequence[str], published: Figures | None, paper: PaperTable) -> list[str]:
    """Each of our cells, followed by the paper's figure with the digits that it prints."""
    if not paper.figures:
        return list(ours)
    cells = []
    for name, cell, figure in itertools.zip_longest(paper.metrics, ours, published or ()):
        digits = 2 if name in DISTANCES else paper.digits
        cells += [cell, "" if figure is None else f"{figure:.{digits}f}"]
    return cells


def _parts(
    evaluations: Sequence[epath.Path], folds: Sequence[Metrics]
) -> Iterator[tuple[str, str, Metrics]]:
    """Each row's title, the name of its test set in the paper, and its figures."""
    if len(folds) > 1:
        for fold, metrics in enumerate(folds):
            yield f"fold {fold}", f"fold {fold}", metrics
        sets = list(map(folders.read_rows, evaluations, folds))
        average = summary.average_of_sets(
            sets, folders.scoring_of(folds[0]), folds[0]["class_names"]
        )
        yield "Average of folds", "", average
    elif subsets := folds[0].get("subsets"):
        for name, metrics in subsets.items():
            yield name, name, metrics
        # The paper's average is of all its sets, and does not stand beside one of fewer.
        yield AVERAGE, AVERAGE if set(subsets) == set(POLYP_TEST_SETS) else "", folds[0]
    else:
        name = folds[0]["about"].get("test set", "")
        yield name, name, folds[0]
