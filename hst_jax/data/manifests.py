"""CSV manifests: a row for each pair, with its group and split if the user knows them."""

import os
import re
import unicodedata
from pathlib import Path, PureWindowsPath

from hst_jax.data.files import stem
from hst_jax.data.layouts import words
from hst_jax.data.listing import SPLIT_WORDS, Entry, Listing
from hst_jax.data.tables import MAX_BYTES, Row, as_number, read_text, rows_of
from hst_jax.errors import UserError

_COLUMNS = {
    "image": ("image", "img", "", "frame", "input"),
    "mask": ("mask", "segmentation", "seg", "groundtruth", "gt", "annotation", "label"),
    "group": ("group", "patient", "subject", "case", "video", "scan", "study", "sequence"),
    "split": ("split", "set", "subset", "partition", "phase"),
}
_PATH_WORDS = {"path", "file", "filename", "filepath", "name"}


def read_manifest(path: Path) -> Listing:
    """One row a pair, with paths from the manifest's folder."""
    table = _table(path)
    if table is None:
        raise UserError(
            f"{path} has no header row with the columns image and mask. A manifest is a CSV file "
            "with those, and optionally group and split. Save a workbook as CSV first."
        )
    columns, rows = table
    listing = Listing(split_origin=path.name, group_kind=f"the groups of {path.name}")
    seen: dict[Path, dict[str, str]] = {}
    records = [
        (line, {key: cells[place] if place < len(cells) else "" for key, place in columns.items()})
        for line, cells in rows
        if _header(cells) != columns and not cells[0].startswith("#")
    ]
    filled = {key for _, row in records for key in ("group", "split") if row.get(key)}
    for line, row in records:
        try:
            if not row["image"] and not row["mask"]:
                continue
            image = _locate(row["image"], path.parent, "images")
            if seen.get(image, row) != row:
                raise UserError(f"{row['image']} is listed before, with other values. Keep one.")
            if image in seen:
                continue
            seen[image] = row
            if row["mask"].casefold() in ("", "na", "n/a", "nan", "none", "null", "-"):
                listing.unpaired.append(stem(image))
            else:
                listing.entries.append(_entry(image, row, filled, path.parent))
        except UserError as error:
            listing.problems.append(f"{path}, line {line}: {error}")
    if not listing.entries and not listing.problems:
        listing.problems.append(f"{path} lists no image with a mask.")
    return listing


def is_manifest(path: Path) -> bool:
    """Whether a table's first row names an image file and a mask file."""
    table = _table(path) if path.stat().st_size <= MAX_BYTES else None
    if table is None or not table[1]:
        return False
    columns, ((_, cells), *_) = table
    named = [cells[columns[key]] for key in ("image", "mask") if columns[key] < len(cells)]
    return len(named) == 2 and all(stem(name) != os.path.basename(name) for name in named)


def _table(path: Path) -> tuple[dict[str, int], list[Row]] | None:
    """The columns and the rows under them. The delimiter is the one that reveals a header."""
    text = read_text(path)
    for delimiter in ",;\t|":
        rows = rows_of(text, delimiter)
        for place, (_, cells) in enumerate(rows[:20]):
            if {"image", "mask"} <= (columns := _header(cells)).keys():
                return columns, rows[place + 1 :]
    return None


def _header(cells: list[str]) -> dict[str, int]:
    titles: dict[str, int] = {}
    # "image_path" outranks "image_id".
    for place, cell in sorted(enumerate(cells), key=lambda item: "id" in words(item[1])):
        found = words(cell) if stem(cell) == cell else []
        rest = [word for word in found if word not in _PATH_WORDS | {"id", "no", "number"}]
        if rest or _PATH_WORDS & set(found):
            titles.setdefault(re.sub(r"(?<=...)(id|path)$", "", "".join(rest)), place)
    columns = {
        key: next((titles[name] for name in names if name in titles), None)
        for key, names in _COLUMNS.items()
    }
    return {key: place for key, place in columns.items() if place is not None}


def _entry(image: Path, row: dict[str, str], filled: set[str], folder: Path) -> Entry:
    for key in sorted(filled):
        if not row[key]:
            raise UserError(f"the {key} is empty, though other rows have one. Fill it in.")
    split = row.get("split", "").casefold()
    if split and split not in SPLIT_WORDS:
        raise UserError(f"the split is '{row['split']}'. Write train, validation or test.")
    mask = _locate(row["mask"], folder, "masks")
    group = as_number(" ".join(row.get("group", "").casefold().split())) or None
    return Entry(image, mask, split=SPLIT_WORDS.get(split, ""), group=group)


def _locate(name: str, folder: Path, usual: str) -> Path:
    written = Path(name.replace("\\", "/")).expanduser()
    if PureWindowsPath(name).drive and not written.exists():
        # The folder was copied from Windows: keep the longest end of the path that is here.
        tails = (Path(*written.parts[start:]) for start in range(1, len(written.parts)))
        written = next((tail for tail in tails if (folder / tail).is_file()), written)
    for base in (folder, folder / usual):
        for path in (base / written, base / unicodedata.normalize("NFD", str(written))):
            if os.path.isfile(path):
                return Path(os.path.normpath(path))
    path = folder  # Windows accepts any letter case, so manifests from there have any.
    for part in written.parts:
        children = os.listdir(path) if os.path.isdir(path) else []
        path /= next((child for child in children if child.casefold() == part.casefold()), part)
    if os.path.isfile(path):
        return path
    raise UserError(f"there is no file '{name}'. Write paths from {folder}, or in full.")
