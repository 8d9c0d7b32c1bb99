"""predictions.csv: each mask's area and confidence, with the doubtful ones first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.errors import UserError
from hst_jax.inference.prediction import Prediction
from hst_jax.io.images import read_spacing
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.spreadsheet import read_csv, write_csv

FILE_NAME = "predictions.csv"
_CLASS_AREA = "area_px_"
Row = dict[str, Any]


def describe(path: Path, shown: Path, prediction: Prediction, class_names: Sequence[str]) -> Row:
    labels, spacing = prediction.labels, read_spacing(path)
    area = int(np.count_nonzero(labels))
    row = {
        "confidence": round(prediction.confidence, 6),
        "area_px": area,
        "area_share": round(area / labels.size, 6),
        "area_mm2": round(area * spacing[0] * spacing[1], 3) if spacing else "",
        "height": labels.shape[0],
        "width": labels.shape[1],
        "file": str(shown),
    }
    if len(class_names) > 2:
        for label, name in enumerate(class_names[1:], start=1):
            row[_CLASS_AREA + name] = int(np.count_nonzero(labels == label))
    return row


def read(folder: Path) -> list[Row]:
    """The rows of an earlier command, with any columns that a reviewer has added."""
    path = folder / FILE_NAME
    if not path.exists():
        return []
    try:
        rows = read_csv(path.read_bytes().decode("utf-8-sig"))
        return [{**row, "id": row["id"], "confidence": float(row["confidence"])} for row in rows]
    except (KeyError, ValueError) as error:
        raise UserError(
            f"{path} exists, and is not a table of hst-jax's.\n"
            "Nothing was written. Move it away, or choose a new folder for --out."
        ) from error


def write(out: OutputFolder, new: Sequence[Row]) -> None:
    """The table is read only now: a reviewer may have added to it while the model ran."""
    by_id = {row["id"]: row for row in read(Path(out.path))}
    for row in new:
        earlier = by_id.get(row["id"], {})
        by_id[row["id"]] = {k: v for k, v in earlier.items() if not k.startswith(_CLASS_AREA)} | row
    rows = sorted(by_id.values(), key=lambda row: row["confidence"])
    columns = list(dict.fromkeys(column for row in rows for column in row))
    out.write(FILE_NAME, write_csv(columns, rows), merged=True)
