"""CSV manifests: a row for each pair, with its group and split if the user knows them."""

import collections
import functools
import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from hst_jax.data.listing import SPLIT_WORDS, Entry, Listing
from hst_jax.data.sources.folder_names import words
from hst_jax.data.sources.scan_files import further_channels
from hst_jax.errors import UserError
from hst_jax.io.names import plain, some, stem
from hst_jax.io.text_tables import MAX_BYTES, Row, as_number, check_encoding, read_text, rows_of
from hst_jax.io.volumes.files import files_of
from hst_jax.io.volumes.series import series_folders

_COLUMNS = {
    "image": ("image", "img", "", "frame", "input"),
    "mask": ("mask", "segmentation", "seg", "groundtruth", "gt", "annotation", "label"),
    "group": ("patient", "subject", "group", "case", "video", "scan", "study"),
    "split": ("split", "set", "subset", "partition", "phase"),
}
_PATH_WORDS = {"path", "file", "filename", "filepath", "name"}
_NO_FILE = "there is no file '{}'. Write paths from the manifest's folder, or in full."


class _RowError(Exception):
    """A message, and the value for its gap. Rows with one message are told together."""


class _Table(NamedTuple):
    records: list[tuple[int, dict[str, str]]]  # by the keys of _COLUMNS, with their line numbers
    remark: str  # which columns those are


def read_manifest(path: Path) -> Listing:
    """One row a pair, with paths from the manifest's folder."""
    table = _table(path, "mask")
    if table is None:
        raise UserError(
            f"{path} has no header row with the columns image and mask. A manifest is a CSV file "
            "with those, and optionally group and split. Save a workbook as CSV first."
        )
    records, finder = table.records, _Finder(path.parent)
    listing = Listing(split_origin=path.name, group_kind=f"the groups of {path.name}")
    seen: dict[Path, dict[str, str]] = {}
    listing.remarks.append(table.remark)
    filled = {key for _, row in records for key in ("group", "split") if row.get(key)}
    faults: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)
    for line, row in records:
        try:
            if not row["image"] and not row["mask"]:
                continue
            image = finder.locate(row["image"], "images")
            if seen.get(image, row) != row:
                raise _RowError("{} is listed before, with other values. Keep one.", row["image"])
            if image in seen:
                continue
            seen[image] = row
            if row["mask"].casefold() in ("", "na", "n/a", "nan", "none", "null", "-"):
                listing.unpaired.append(stem(image))
            else:
                listing.entries.append(_entry(image, row, filled, finder))
        except _RowError as error:
            faults[error.args[0]].append((line, error.args[1]))
    check_encoding(path, faults.get(_NO_FILE, []))
    for message, ((line, value), *others) in faults.items():
        again = f" The same holds for {len(others)} more lines: {some([n for n, _ in others])}."
        listing.problems.append(
            f"{path}, line {line}: {message.format(value)}{again * bool(others)}"
        )
    if not listing.entries and not listing.problems:
        listing.problems.append(f"{path} lists no image with a mask.")
    return listing


def is_manifest(path: Path, or_empty: bool) -> bool:
    """Whether any row of a table names an image file and a mask file; or it is a bare header."""
    table = _table(path, "mask") if path.stat().st_size <= MAX_BYTES else None
    finder = _Finder(path.parent)

    def is_file(name: str, usual: str) -> bool:
        return stem(name) != os.path.basename(name) or bool(finder.find(name, usual))

    if table is not None and not table.records:
        return or_empty
    return table is not None and any(
        is_file(row["mask"], "masks") and is_file(row["image"], "images")
        for _, row in table.records
    )


def read_groups(path: Path, listing: Listing) -> list[tuple[str, str]]:
    """Each image's name and group, if a table has both columns."""
    table = _table(path, "group")
    if table is None:
        return []
    listing.remarks.append(table.remark)
    return [(row["image"], group) for _, row in table.records if (group := _group(row))]


def _table(path: Path, needed: str) -> _Table | None:
    """The rows under a header with `image` and `needed`, by the delimiter that reveals one."""
    text = read_text(path)
    for delimiter in ",;\t|":
        rows = rows_of(text, delimiter)
        for place, (_, header) in enumerate(rows[:20]):
            if {"image", needed} <= _columns(header, []).keys():
                return _under(header, rows[place + 1 :], path)
    return None


def _under(header: list[str], rows: list[Row], path: Path) -> _Table:
    rows = [
        (line, cells + [""] * (len(header) - len(cells))) for line, cells in rows if cells != header
    ]
    columns = _columns(header, rows)
    finder = _Finder(path.parent)
    # A row that starts with # is a comment, unless its image's name does, or all rows do.
    comments = {
        line
        for line, cells in rows
        if cells[0].startswith("#")
        and not (columns["image"] == 0 and finder.find(cells[0], "images"))
    }
    if len(comments) == len(rows):
        comments = set()
    rows = [(line, cells) for line, cells in rows if line not in comments]
    skipped = f" Lines taken as comments: {some(sorted(comments))}." if comments else ""
    used = ", ".join(f"'{header[place]}' as the {key}" for key, place in columns.items())
    unused = [cell for place, cell in enumerate(header) if cell and place not in columns.values()]
    return _Table(
        [(line, {key: cells[place] for key, place in columns.items()}) for line, cells in rows],
        f"Columns of {path.name}: {used}"
        + (f"; unused: {some(unused)}." if unused else ".")
        + skipped,
    )


def _columns(header: list[str], rows: list[Row]) -> dict[str, int]:
    titles: dict[str, int] = {}
    # "image_path" outranks "image_id".
    for place, cell in sorted(enumerate(header), key=lambda item: "id" in words(item[1])):
        found = words(cell) if stem(cell) == cell else []
        rest = [word for word in found if word not in _PATH_WORDS | {"id", "no", "number"}]
        if rest or _PATH_WORDS & set(found):
            titles.setdefault(re.sub(r"(?<=...)(id|path)$", "", "".join(rest)), place)
    # A phase may be arterial or venous: such a column is the split only if it names one.
    for name in titles.keys() & {"set", "subset", "phase"}:
        if not any(cells[titles[name]].casefold() in SPLIT_WORDS for _, cells in rows):
            del titles[name]
    columns = {
        key: next((titles[name] for name in names if name in titles), None)
        for key, names in _COLUMNS.items()
    }
    return {key: place for key, place in columns.items() if place is not None}


def _entry(image: Path, row: dict[str, str], filled: set[str], finder: "_Finder") -> Entry:
    for key in sorted(filled):
        if not row[key]:
            raise _RowError(f"the {key} is empty, though other rows have one. Fill it in.", "")
    split = row.get("split", "").casefold()
    if split and split not in SPLIT_WORDS:
        raise _RowError("the split is '{}'. Write train, validation or test.", row["split"])
    mask = finder.locate(row["mask"], "masks")
    entry = Entry(image, mask, split=SPLIT_WORDS.get(split, ""), group=_group(row))
    entry.further = further_channels(image, mask)
    return entry


def _group(row: dict[str, str]) -> str | None:
    return as_number(" ".join(row.get("group", "").casefold().split())) or None


class _Finder:
    """Files by the paths that a manifest gives. No folder is listed twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._children = functools.cache(_children)

    def locate(self, name: str, usual: str) -> Path:
        if path := self.find(name, usual):
            return path
        raise _RowError(_NO_FILE, name)

    def find(self, name: str, usual: str) -> Path | None:
        written = Path(os.path.expanduser(name.replace("\\", "/")))
        candidates = [written, usual / written]
        if PureWindowsPath(name).drive:
            # The folder was copied from Windows: keep the longest end of the path that is here.
            candidates += [Path(*written.parts[start:]) for start in range(1, len(written.parts))]
        for spell in (self._folder.joinpath, self._as_on_disk):
            for path in map(spell, candidates):
                if os.path.isfile(path) or (usual == "images" and name and _is_series(path)):
                    return Path(os.path.normpath(path))
        return None

    def _as_on_disk(self, written: Path) -> Path:
        path = self._folder
        for part in written.parts:
            path /= self._children(path).get(plain(part), part)
        return path


def _is_series(path: Path) -> bool:
    return os.path.isdir(path) and bool(series_folders(files_of(path)))


def _children(folder: Path) -> dict[str, str]:
    return {plain(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}
