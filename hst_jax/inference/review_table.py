"""predictions.csv, with the doubtful masks first; and lesions.csv, with each of their parts."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hst_jax.errors import UserError
from hst_jax.inference.inputs import Item
from hst_jax.inference.lesions import Lesion
from hst_jax.inference.prediction import Prediction
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.spreadsheet import read_csv, write_csv
from hst_jax.io.volumes.grid import Grid

FILE_NAME, LESIONS = "predictions.csv", "lesions.csv"
LESION_COLUMNS = ("id", "lesion", "class", "confidence")  # the first
Row = dict[str, Any]

# By a case's number of axes: the columns of a size in pixels, as a share, and in mm.
_SIZES = {2: ("area_px", "area_share", "area_mm2"), 3: ("voxels", "volume_share", "volume_mm3")}
_OF_A_CLASS = ("area_px_", "area_mm2_", "voxels_", "volume_mm3_")


def describe(item: Item, prediction: Prediction, names: Sequence[str]) -> tuple[Row, list[Row]]:
    """The item's row, and those of its lesions."""
    shape, spacing, lesions = prediction.shape, prediction.spacing, prediction.lesions()
    count, share, physical = _SIZES[len(shape)]

    def in_mm(pixels: int) -> float | str:
        return round(pixels * math.prod(spacing), 3) if spacing else ""

    total = int(prediction.class_pixels.sum())
    row: Row = {"id": item.id, "confidence": round(prediction.confidence, 6)}
    row |= {count: total, share: round(total / math.prod(shape), 6), physical: in_mm(total)}
    row |= dict(zip(("slices", "height", "width")[-len(shape) :], shape, strict=True))
    row |= {"file": str(item.input.shown)}
    for name, pixels in zip(names[1:], prediction.class_pixels.tolist(), strict=True):
        if len(names) > 2:
            row[f"{count}_{name}"] = pixels
            row |= {f"{physical}_{name}": in_mm(pixels)} if spacing else {}
    row |= {"lesions": len(lesions)}
    if item.frame:
        row |= {"frame": item.frame.number, "seconds": round(item.frame.seconds, 3)}

    rows = []
    for number, lesion in enumerate(lesions, 1):
        first = item.id, number, names[lesion.label], round(lesion.confidence, 6)
        own = dict(zip(LESION_COLUMNS, first, strict=True))
        own |= {count: lesion.pixels, physical: in_mm(lesion.pixels)}
        own |= {"diameter_mm" if spacing else "diameter_px": round(lesion.diameter, 3)}
        rows.append(own | _position(lesion, item.input.grid, spacing))
    return row, rows


def _position(lesion: Lesion, grid: Grid | None, spacing: Sequence[float] | None) -> Row:
    """As a viewer of the file counts; and in mm, in the patient if the file places its voxels."""
    indices, in_patient = grid.locate(lesion.centre) if grid else (lesion.centre, None)
    if in_patient is None and spacing:
        in_patient = np.multiply(indices, spacing)
    return {
        f"{axis}_{unit}": round(float(value), 2)
        for unit, values in (("px", indices), ("mm", in_patient))
        for axis, value in zip("xyz", () if values is None else values[::-1], strict=False)
    }


def read(folder: Path, name: str = FILE_NAME) -> list[Row]:
    """The rows of an earlier command, with any columns that a reviewer has added."""
    path = folder / name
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


def write(
    out: OutputFolder, new: Sequence[Row], lesions: Sequence[Row], removed: Collection[str]
) -> None:
    """The tables are read only now: a reviewer may have added to one while the model ran."""
    outdated = {*removed, *(row["id"] for row in new)}
    kept = [row for row in read(Path(out.path), LESIONS) if row["id"] not in outdated]
    # Lesions are numbered anew, so a reviewer's remarks could not follow them: not `merged`.
    out.write(LESIONS, _table([*kept, *lesions], LESION_COLUMNS))

    by_id = {row["id"]: row for row in read(Path(out.path)) if row["id"] not in removed}
    for row in new:
        earlier = by_id.get(row["id"], {})
        by_id[row["id"]] = {k: v for k, v in earlier.items() if not k.startswith(_OF_A_CLASS)} | row
    rows = sorted(by_id.values(), key=lambda row: row["confidence"])
    out.write(FILE_NAME, _table(rows), merged=True)


def _table(rows: Sequence[Row], first: Sequence[str] = ()) -> str:
    return write_csv(list(dict.fromkeys(name for row in (first, *rows) for name in row)), rows)
