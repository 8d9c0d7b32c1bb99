"""Read evaluations so that their rows pair up, or refuse them."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from hst_jax.data.sources.matching import Name, match
from hst_jax.errors import UserError
from hst_jax.evaluation import folders
from hst_jax.evaluation.cases import Row
from hst_jax.io.names import some


@dataclasses.dataclass(frozen=True)
class Evaluation:
    name: str
    metrics: folders.Metrics
    sets: dict[str, list[Row]]  # under "" where there is one test set


def read_comparable(paths: Sequence[str]) -> list[Evaluation]:
    """Each has the first one's images, with its ids and in its order."""
    first, *others = evaluations = [_read(path) for path in paths]
    for other in others:
        for subset in first.sets.keys() & other.sets.keys():
            _adopt_ids(first.sets[subset], other.sets[subset])
        _refuse_unlike(first, other)
    return evaluations


def _read(path: str) -> Evaluation:
    folder = folders.find_evaluation(path)
    metrics = folders.read_metrics(folder)
    sets = {
        name: folders.read_rows(folders.subset_folder(folder, name), own)
        for name, own in metrics.get("subsets", {"": metrics}).items()
    }
    return Evaluation(path, metrics, sets)


def _adopt_ids(baseline: list[Row], rows: list[Row]) -> None:
    """Give rows the baseline's ids: a run names them after images, and `--truth` after masks."""
    shared = {row["id"] for row in baseline} & {row["id"] for row in rows}
    alike: dict[str, tuple[list[Row], list[Row]]] = collections.defaultdict(lambda: ([], []))
    for place, side in enumerate((baseline, rows)):
        for row in side:
            if row["id"] not in shared:
                alike[row["truth_digest"]][place].append(row)
    for ours, theirs in alike.values():
        free = {row["id"]: Name.of(row["id"]) for row in ours}
        left = dict(enumerate(theirs))
        for place, found in match({p: Name.of(row["id"]) for p, row in left.items()}, free).items():
            if len(found.targets) == 1 and found.targets[0] in free:
                del free[found.targets[0]]
                left.pop(place)["id"] = found.targets[0]
        # A mask alone tells its image, unless it is empty.
        if len(free) == len(left) == 1 and ours[0]["truth_share"]:
            left.popitem()[1]["id"] = free.popitem()[0]
    rows.sort(key=lambda row: row["id"])


def _refuse_unlike(first: Evaluation, second: Evaluation) -> None:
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
