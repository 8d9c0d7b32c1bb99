"""Our evaluations in the layout of a paper's table, beside its figures."""

import dataclasses
from collections.abc import Iterator, Sequence

from etils import epath

from hst_jax.data.known import POLYP_TEST_SETS
from hst_jax.evaluation import folders, summary, wording
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import DISTANCES, format_interval, metric_label
from hst_jax.evaluation.published import AVERAGE, PaperTable
from hst_jax.evaluation.tables import Table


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
            row = {"Model": result.variant, "Protocol": folds[0]["protocol"]}
            row |= {"Test set": part or "test", "Images": metrics["n"]}
            published = paper.figures.get(result.variant, {}).get(
                subset, [None] * len(paper.metrics)
            )
            for index, name in enumerate(paper.metrics):
                label = metric_label(name, folds[0]["unit"])
                row[label] = format_interval(name, metrics[name])
                if paper.figures:
                    row[f"{label}, paper"] = _as_printed(name, published[index], paper.digits)
            rows.append(row)
    lines = [*method, "In brackets: 95% bootstrap intervals.", *notes, *paper.caveats, *caveats]
    return Table(list(rows[0]), [list(row.values()) for row in rows], list(dict.fromkeys(lines)))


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


def _as_printed(metric: str, figure: float | None, digits: int) -> str:
    return "" if figure is None else f"{figure:.{2 if metric in DISTANCES else digits}f}"
