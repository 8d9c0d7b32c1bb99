"""The format of an evaluation folder."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from hst_jax.errors import UserError
from hst_jax.evaluation.cases import LESION_COUNTS, Row, with_class_means
from hst_jax.evaluation.protocols import Scoring
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.spreadsheet import read_csv, write_csv

Metrics = dict[str, Any]

METRICS_FILE = "metrics.json"
ROWS_FILE = "per_image.csv"
REPORT_FILE = "report.html"

# What each file holds, in every version.
_SIGNS = {
    ROWS_FILE: b",truth_digest,",
    REPORT_FILE: b"<footer>Written by hst-jax",
    METRICS_FILE: b'"hd95_rule"',
}
_TEXT_COLUMNS = ("id", "group", "truth_digest", "protocol", "unit")


def subset_folder(folder: epath.Path, subset: str) -> epath.Path:
    """Where one of several test sets goes. Characters that would leave the folder are spelt out."""
    return folder / re.sub(r'^\.|[\\/:*?"<>|%]', lambda found: f"%{ord(found[0]):02X}", subset)


def open_output(path: epath.Path, subsets: Sequence[str]) -> OutputFolder:
    """The folder, checked, with all of an earlier evaluation marked to go: its test sets too."""
    out = OutputFolder(path, lambda file: _SIGNS[file.name] in file.read_bytes())
    with contextlib.suppress(UserError, OSError):
        subsets = [*subsets, *read_metrics(path).get("subsets", ())]
    names = [_name(subset, file) for subset in dict.fromkeys([*subsets, ""]) for file in _SIGNS]
    out.check(names)
    for name in names:
        out.remove(name)
    return out


def write_evaluation(
    out: OutputFolder, subset: str, metrics: Metrics, report: str, rows: Sequence[Row] = ()
) -> None:
    """metrics.json goes last, so a folder that has it is whole. A summary of sets has no rows."""
    if rows:
        first = ["id", *scoring_of(metrics).metrics, *LESION_COUNTS]
        rest = [k for k, value in rows[0].items() if k not in first and not isinstance(value, list)]
        method = {key: metrics[key] for key in ("protocol", "unit")}
        table = write_csv([*first, *rest, *method], (row | method for row in rows))
        out.write(_name(subset, ROWS_FILE), table)
    out.write(_name(subset, REPORT_FILE), report)
    out.write(_name(subset, METRICS_FILE), json.dumps(metrics, indent=2, allow_nan=False) + "\n")


def _name(subset: str, file: str) -> str:
    return str(subset_folder(epath.Path(), subset) / file)


def find_evaluation(path: str | os.PathLike[str]) -> epath.Path:
    """An evaluation folder, given itself or the run that it lies in."""
    for folder in (epath.Path(path), epath.Path(path) / "eval"):
        if folder.is_dir() and (folder / METRICS_FILE).exists():
            return folder
    raise UserError(
        f"{path} is not an evaluation: it has no {METRICS_FILE}.\n"
        "Give a folder that `hst-jax eval` wrote."
    )


def read_metrics(folder: epath.Path) -> Metrics:
    try:
        metrics = json.loads((folder / METRICS_FILE).read_bytes())
        scoring_of(metrics)
    except (ValueError, KeyError, TypeError) as error:
        raise _unreadable(folder / METRICS_FILE, error) from error
    return metrics


def read_rows(folder: epath.Path, metrics: Metrics) -> list[Row]:
    """The rows of per_image.csv, sorted by id, and all by today's rule for empty masks."""
    scoring = scoring_of(metrics)
    try:
        rows = [
            {name: cell if name in _TEXT_COLUMNS else float(cell) for name, cell in row.items()}
            for row in read_csv((folder / ROWS_FILE).read_bytes().decode("utf-8-sig"))
        ]
        if len(rows) != metrics["n"]:
            raise ValueError(f"{len(rows)} rows for {metrics['n']} images")
        if missing := {*_TEXT_COLUMNS, *scoring.metrics} - set(rows[0]):
            raise ValueError(f"no column {min(missing)}")
        if not scoring.rewards_empty:
            rows = [with_class_means(row, metrics["class_names"], scoring) for row in rows]
    except (ValueError, KeyError) as error:
        raise _unreadable(folder / ROWS_FILE, error) from error
    return sorted(rows, key=lambda row: row["id"])


def credits_empty_masks(metrics: Metrics) -> bool:
    """Whether these are figures of version 0.1.0 in which rightly empty masks scored 1."""
    sets = metrics.get("subsets", {"": metrics}).values()
    is_former = "n_scored" not in metrics and not scoring_of(metrics).rewards_empty
    return is_former and any(own["empty"]["both_empty"] for own in sets)


def scoring_of(metrics: Metrics) -> Scoring:
    return Scoring(metrics["protocol"], **metrics["scoring"])


def kind_of_cases(metrics: Metrics) -> str:
    """Images or volumes. Earlier versions knew only the first."""
    return metrics.get("cases", "images")


def _unreadable(path: epath.Path, error: Exception) -> UserError:
    return UserError(f"{path} is not as `hst-jax eval` wrote it ({error}).\nEvaluate again.")
