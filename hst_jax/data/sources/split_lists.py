"""Lists such as train.txt and val.txt, which name the images of each split."""

import collections
import re
from collections.abc import Callable
from pathlib import Path

from hst_jax.data.listing import SPLIT_WORDS, SPLITS, Entry, Listing
from hst_jax.data.sources.folder_names import words
from hst_jax.data.sources.manifests import read_groups
from hst_jax.data.sources.matching import Index, Name
from hst_jax.errors import UserError
from hst_jax.io.names import some
from hst_jax.io.text_tables import check_encoding, read_text, rows_of

_LIST_WORDS = {"list", "split", "set", "id", "file", "name", "image", "filename", "case", "path"}

LookUp = Callable[[str], list[Entry]]  # the entries that a written name may mean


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
    return {split: found[split][0] for split in SPLITS if split in found}


def apply_split_lists(listing: Listing, lists: dict[str, Path], again: bool = False) -> None:
    """Give each entry the split that lists it. A list may name more images than are here.

    `again` is for a run that has its split already, which a list can no longer spoil.
    """
    look_up = _look_up(listing)
    listed: dict[str, str] = {}
    for split, path in lists.items():
        absent, unclear, twice = [], [], []
        names, comments = _names(path, look_up)
        for line, name in names:
            entries = look_up(name)
            if not entries:
                absent.append((line, name))
            elif len(entries) > 1:
                ids = some([entry.id for entry in entries])
                unclear.append(f"line {line}: {name} could be {ids}. Write its folder too.")
            elif listed.setdefault(entries[0].id, split) != split:
                other = lists[listed[entries[0].id]].name
                twice.append(f"line {line}: {name} is also in {other}. Keep it in one list.")
        for first, *others in filter(None, (unclear, twice)):
            more = f" The same holds for {len(others)} more lines." if others else ""
            listing.problems.append(f"{path}, {first}{more}")
        if not again:
            check_encoding(path, absent)
            if not names:
                listing.problems.append(
                    f"{path} is empty, so the {split} set is not known. List its images, one a "
                    "line, or remove the file."
                )
        if comments:
            listing.remarks.append(f"Lines of {path.name} taken as comments: {some(comments)}.")
        if absent:
            # A list that is wholly absent changes what the score means.
            told = listing.remarks if split in listed.values() else listing.notes
            where = some([f"{name} (line {line})" for line, name in absent])
            told.append(f"{len(absent)} names in {path.name} are of no pair here: {where}.")
    if listed:
        _assign(listing, listed)
        listing.split_origin = " and ".join(path.name for path in lists.values())
    elif not again and not listing.problems:
        listing.problems.append(
            f"{next(iter(lists.values()))} names none of the images, which are called "
            f"{some([entry.id for entry in listing.entries], 3)}. List those names, one a line."
        )


def apply_list_groups(listing: Listing, lists: dict[str, Path]) -> None:
    """A list such as train.csv may also have a column of patients."""
    groups = {split: read_groups(path, listing) for split, path in lists.items()}
    if not any(groups.values()):
        return
    look_up = _look_up(listing)
    for split, rows in groups.items():
        for name, group in rows:
            for entry in look_up(name):
                if entry.split == split:
                    entry.group, listing.group_kind = group, "the groups of the split lists"


def _look_up(listing: Listing) -> LookUp:
    entries = listing.entries
    images = Index(
        (place, Name.of(path))
        for place, entry in enumerate(entries)
        for own in {entry.image, entry.alias or entry.image}
        for path in (own, "/".join([*entry.folders, own.name]))
    )
    masks = Index((place, Name.of(entry.mask)) for place, entry in enumerate(entries))
    # A volume's folder is its case, as in case_001/imaging.nii.gz.
    cases = Index(
        (place, Name.of("/".join(entry.folders)))
        for place, entry in enumerate(entries)
        if entry.folders and listing.noun == "volume"
    )

    def look_up(written: str) -> list[Entry]:
        name = Name.of(written)
        places = images.find(name) or masks.find(name) or cases.find(name)
        return [entries[place] for place in places[:3]]

    return look_up


def _assign(listing: Listing, listed: dict[str, str]) -> None:
    has_train = "train" in {*listed.values(), *(entry.split for entry in listing.entries)}
    for entry in listing.entries:
        entry.split = listed.get(entry.id, entry.split or ("" if has_train else "train"))
    unlisted = [entry for entry in listing.entries if not entry.split]
    if unlisted and {entry.split for entry in listing.entries} == {"", "train"}:
        listing.notes.append(f"The {len(unlisted)} {listing.noun}s in no list are the test set.")
        for entry in unlisted:
            entry.split = "test"
    elif unlisted:
        names = some([entry.id for entry in unlisted])
        listing.notes.append(
            f"Left out {len(unlisted)} {listing.noun}s that are in no list: {names}."
        )
        listing.entries = [entry for entry in listing.entries if entry.split]


def _names(path: Path, look_up: LookUp) -> tuple[list[tuple[int, str]], list[int]]:
    """The column that names the most images, with its line numbers; and the lines of comments."""
    text, columns = read_text(path), []
    marked: set[int] = set()
    for delimiter in "\x1f,;\t ":  # The first never occurs, and so gives whole lines.
        rows = [row for row in rows_of(text, delimiter) if not row[1][0].startswith("sep=")]
        hashed = {line: cells[0] for line, cells in rows if cells[0].startswith("#")}
        marked.update(hashed)
        # A line that starts with # is a comment, unless the # belongs to an image's name.
        kept = {
            line
            for line, cell in hashed.items()
            if any("#" in str(entry.image) for entry in look_up(cell))
        }
        rows = [(line, cells) for line, cells in rows if line in kept or line not in hashed]
        # A first row that starts with an empty cell is pandas's header, over its row numbers.
        skip = int(len(rows) > 1 and not rows[0][1][0] and bool(rows[1][1][0]))
        for place in range(skip, min(max((len(cells) for _, cells in rows), default=0), 8)):
            cells = [(line, "".join(row[place : place + 1])) for line, row in rows[skip:]]
            columns.append([(line, cell) for line, cell in cells if cell])

    def matched(column: list[tuple[int, str]]) -> int:
        return len({entry.id for _, name in column for entry in look_up(name)[:1]})

    names = max(columns, key=matched, default=[])
    has_heading = names and not matched(names[:1]) and set(words(names[0][1])) <= _LIST_WORDS
    names = names[1:] if has_heading and not re.search(r"\d", names[0][1]) else names
    return names, sorted(marked - {line for line, _ in names})
