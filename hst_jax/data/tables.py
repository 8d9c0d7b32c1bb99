"""CSV manifests and split lists, as editors and spreadsheets save them."""

import collections
import csv
import io
import os
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from hst_jax.data.files import image_stem, mask_stem, some, stem
from hst_jax.data.layouts import words
from hst_jax.data.listing import SPLIT_WORDS, Entry, Listing
from hst_jax.errors import UserError

_MAX_BYTES = 100 * 2**20
_COLUMNS = {
    "image": ("image", "img", "", "frame", "input"),
    "mask": ("mask", "segmentation", "seg", "groundtruth", "gt", "annotation", "label"),
    "group": ("group", "patient", "subject", "case", "video", "scan", "study", "sequence"),
    "split": ("split", "set", "subset", "partition", "phase"),
}
_PATH_WORDS = {"path", "file", "filename", "filepath", "name"}
_LIST_WORDS = {"list", "split", "set", "id", "file", "name", "image", "filename", "case"}

Row = tuple[int, list[str]]  # with its line number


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
    table = _table(path) if path.stat().st_size <= _MAX_BYTES else None
    if table is None or not table[1]:
        return False
    columns, ((_, cells), *_) = table
    named = [cells[columns[key]] for key in ("image", "mask") if columns[key] < len(cells)]
    return len(named) == 2 and all(stem(name) != os.path.basename(name) for name in named)


def find_split_lists(candidates: list[Path]) -> dict[str, Path]:
    """The files named like train.txt, val_list.txt or test.csv, by the split that they list."""
    found = collections.defaultdict(list)
    for path in candidates:
        rest = [word for word in words(path.stem) if word not in _LIST_WORDS]
        if len(rest) == 1 and rest[0] in SPLIT_WORDS and not re.search(r"\d", path.stem):
            found[SPLIT_WORDS[rest[0]]].append(path)
    for paths in found.values():
        if len({path.read_bytes() for path in paths}) > 1:
            raise UserError(f"{some(paths)} list the same split differently. Keep one of them.")
    return {split: paths[0] for split, paths in found.items()}


def apply_split_lists(listing: Listing, lists: dict[str, Path]) -> None:
    """Give each entry the split that lists it. A list may name more images than are here."""
    by_name = collections.defaultdict(list)
    for entry in listing.entries:
        for name in _spellings(entry):
            by_name[name].append(entry)
    listed: dict[str, str] = {}
    for split, path in lists.items():
        absent, count = [], len(listed)
        for line, cells in _list_rows(path):
            entries = next(filter(None, (_look_up(cell, by_name) for cell in cells)), [])
            if not entries:
                absent += cells[:1] if count < len(listed) or not _is_heading(cells) else []
            elif len(entries) > 1:
                listing.problems.append(
                    f"{path}, line {line}: {cells[0]} could be "
                    f"{some([entry.id for entry in entries])}. Write its folder too."
                )
            elif listed.setdefault(entries[0].id, split) != split:
                other = lists[listed[entries[0].id]].name
                listing.problems.append(
                    f"{path}, line {line}: {entries[0].id} is also in {other}. Keep it in one."
                )
        if absent and count == len(listed):
            listing.problems.append(
                f"{path} names none of the images: it has {some(absent, 3)}, and they are called "
                f"{some([entry.id for entry in listing.entries], 3)}. Mend or remove the list."
            )
        elif absent:
            listing.remarks.append(
                f"{len(absent)} names in {path.name} are absent: {some(absent)}."
            )
    for entry in listing.entries:
        entry.split = listed.get(entry.id, entry.split or ("" if "train" in lists else "train"))
    if unlisted := [entry.id for entry in listing.entries if not entry.split]:
        if lists.keys() == {"train"}:
            listing.notes.append(f"The {len(unlisted)} images in no list are the test set.")
            for entry in listing.entries:
                entry.split = entry.split or "test"
        else:
            listing.notes.append(f"Left out {len(unlisted)} images in no list: {some(unlisted)}.")
            listing.entries = [entry for entry in listing.entries if entry.split]
    listing.split_origin = " and ".join(path.name for path in lists.values())


def _text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is above the limit of {_MAX_BYTES >> 20} MB for a list of files.")
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    guess = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1).best()
    return unicodedata.normalize("NFC", str(guess or "")).replace("\ufeff", "").rstrip("\x1a")


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_cell(cell) for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    return [(line, cells) for line, cells in rows if any(cells)]


def _cell(text: str) -> str:
    text = text.replace("\u200b", "").replace("\xa0", " ").strip()
    return re.sub(r'^="(.*)"$', r"\1", text).strip("'\"").strip()


def _table(path: Path) -> tuple[dict[str, int], list[Row]] | None:
    """The columns and the rows under them. The delimiter is the one that reveals a header."""
    text = _text(path)
    for delimiter in ",;\t|":
        rows = _rows(text, delimiter)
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
    # A spreadsheet may turn patient 007 into 7 or 7.0 in only some of the rows.
    group = _as_number(" ".join(row.get("group", "").casefold().split())) or None
    return Entry(image, mask, split=SPLIT_WORDS.get(split, ""), group=group)


def _locate(name: str, folder: Path, usual: str) -> Path:
    written = Path(name.replace("\\", "/")).expanduser()
    for base in (folder, folder / usual):
        for form in ("NFC", "NFD"):
            path = base / unicodedata.normalize(form, str(written))  # type: ignore[arg-type]
            if os.path.isfile(path):
                return Path(os.path.normpath(path))
    path = folder  # Windows accepts any letter case, so manifests from there have any.
    for part in written.parts:
        children = os.listdir(path) if os.path.isdir(path) else []
        path /= next((child for child in children if child.casefold() == part.casefold()), part)
    if os.path.isfile(path):
        return path
    raise UserError(f"there is no file '{name}'. Write paths from {folder}, or in full.")


def _list_rows(path: Path) -> list[Row]:
    """Each line's guesses at a name: the whole line, then its cells."""
    rows = []
    for line, text in enumerate(_text(path).splitlines(), 1):
        cells = [_cell(part) for part in re.split(r"[,;\t|]", text)]
        cells = [cell for cell in cells if cell]
        if cells and not cells[0].startswith("#"):
            # A leading number beside a name is a row index, as pandas writes it.
            cells = cells[1:] if len(cells) > 1 and cells[0] == str(len(rows) - 1) else cells
            rows.append((line, [cells[0], _cell(text), *cells[0].split()[:1], *cells[1:2]]))
    return rows


def _is_heading(cells: list[str]) -> bool:
    return set(words(cells[0])) <= _LIST_WORDS | _PATH_WORDS | {"sep"} and cells[0].isalpha()


def _as_number(name: str) -> str:
    number = re.fullmatch(r"0*(\d+)(?:[.,]0+)?", name)
    return number[1] if number else name


def _spellings(entry: Entry) -> set[str]:
    parts = [*entry.image.parts[:-1], stem(entry.image)]
    names = {"/".join(parts[start:]) for start in range(len(parts))}
    names |= {"/".join([*entry.folders[start:], parts[-1]]) for start in range(len(entry.folders))}
    loose = (parts[-1].removesuffix("_0000"), image_stem(entry.image), mask_stem(entry.mask))
    names |= {f"~{_as_number(name)}" for name in (*loose, stem(entry.mask))}
    return {unicodedata.normalize("NFC", name).casefold() for name in names}


def _look_up(name: str, by_name: dict[str, list[Entry]]) -> list[Entry]:
    """The entries that match the longest tail of a written path."""
    *folders, last = name.replace("\\", "/").casefold().split("/")
    tails = ["/".join([*folders[start:], stem(last)]) for start in range(len(folders) + 1)]
    tails.append(f"~{_as_number(stem(last))}")
    return next((by_name[tail] for tail in tails if tail in by_name), [])
