"""Path patterns, such as `masks/{id}_mask.png`: reading them, and writing one for given files."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePath

from hst_jax.data.sources.folder_names import place_of
from hst_jax.data.sources.matching import Name
from hst_jax.io.names import plain, stem

_WILDCARDS = {"**/": "(?:.*/)?", "*": "[^/]*", "{id}": "(?P<id>.+?)", "{class}": "(?P<label>[^/]+)"}
_WILDCARDS["{channel}"] = _WILDCARDS["{class}"]
_WILDCARD = re.compile(f"({'|'.join(map(re.escape, _WILDCARDS))})")


class Pattern:
    """A path from the data's folder, in any letter case, with or without its suffix."""

    def __init__(self, text: str) -> None:
        self.text = unicodedata.normalize("NFC", text).replace("\\", "/").removeprefix("./")
        pieces = _WILDCARD.split(self.text)
        regex = [_WILDCARDS.get(piece) or re.escape(piece) for piece in pieces]
        for piece, group in (("{id}", "id"), ("{class}", "label"), ("{channel}", "label")):
            for place in [place for place, each in enumerate(pieces) if each == piece][1:]:
                regex[place] = f"(?P={group})"
        if "{channel}" in pieces:  # It is the last word of case_01_t1.
            regex = [piece.replace(".+?", ".+") for piece in regex]
        self._regex = re.compile("".join(regex), re.IGNORECASE)
        self._fixed = {
            plain(part) for part in self.text.split("/")[:-1] if not place_of((part,)).split
        }
        self.length = len("".join(pieces[::2]))  # Of two patterns that fit, the longer has the say.
        # Whether it asks for several masks of one image as one.
        self.joins = "{class}" in pieces or "*" in stem(self.text).removesuffix(".*")

    def read(self, relative: PurePath, alone: bool = True) -> tuple[Name, str] | None:
        """The name that a file goes by, and its class, if it fits.

        Unless a pattern is `alone`, the folders that it spells out never tell images apart.
        """
        path = unicodedata.normalize("NFC", relative.as_posix())
        if not (found := self._fit(path)):
            return None
        label = found.groupdict().get("label", "")
        kinds = {plain(label), *(() if alone else self._fixed)}
        folders = [folder for folder in Name.of(path).folders if folder not in kinds]
        return Name(tuple(folders), Name.of(found.groupdict().get("id", path)).stem), label

    def channel(self, relative: PurePath) -> tuple[Path, str] | None:
        """The path without its channel, which stands for its case, and that channel's name."""
        path = unicodedata.normalize("NFC", relative.as_posix())
        if not (found := self._fit(path)):
            return None
        short = _without_suffix(path)
        start, end = found.span("label")
        case = short[:start].rstrip(" ._-") + short[end:]
        return Path(case.strip("/")), plain(found["label"])

    def _fit(self, path: str) -> re.Match[str] | None:
        return self._regex.fullmatch(_without_suffix(path)) or self._regex.fullmatch(path)


def _without_suffix(path: str) -> str:
    return path.removesuffix(PurePath(path).name) + stem(path)


def pattern_for(files: Sequence[tuple[PurePath, str | None]], varying: str = "*") -> str:
    """A pattern for these files, each with its id if any. `varying` stands where they differ."""
    rows = [_parts(path, id_) for path, id_ in files]
    depth = min(map(len, rows))
    columns = [{row[place] for row in rows} for place in range(-depth, 0)]
    *folders, names, suffixes = columns
    names = {"*"} if files[0][1] is None and len(names) > 1 else names
    parts = [_general(column, varying) for column in (*folders, names)]
    above = "**/" if depth < max(map(len, rows)) else ""
    return above + "/".join(parts) + (suffixes.pop() if len(suffixes) == 1 else "")


def _parts(path: PurePath, id_: str | None) -> list[str]:
    """A path's folders, stem and suffix, with {id} in the stem, or as the folder if it is empty."""
    name = path.stem if id_ is None else stem(path)
    parts = [unicodedata.normalize("NFC", part) for part in (*path.parts[:-1], name)]
    if id_ == "" and len(parts) > 1:
        parts[-2] = "{id}"
    elif id_ and (found := re.search(re.escape(id_), parts[-1], re.IGNORECASE)):
        # The id 1 is the last number of manual1_1, but the first of 1_manual1.
        alone = re.search(rf"(?<![^\W_]){re.escape(id_)}(?![^\W_])", parts[-1], re.IGNORECASE)
        start, end = (alone or found).span()
        parts[-1] = parts[-1][:start] + "{id}" + parts[-1][end:]
        parts[:-1] = ["{id}" if plain(part) == id_ else part for part in parts[:-1]]
    return [*parts, path.name[len(name) :]]


def _general(texts: set[str], varying: str) -> str:
    if len(texts) == 1:
        return min(texts)
    if all("{id}" in text for text in texts):
        sides = zip(*(text.split("{id}", 1) for text in texts), strict=True)
        return "{id}".join(_general(set(side), varying) for side in sides)
    words = [re.findall(r"\{id\}|[^\W_]+|.", text) for text in texts]
    start = _shared_start(words)
    end = _shared_start([each[len(start) :][::-1] for each in words])[::-1]
    return "".join([*start, varying, *end])


def _shared_start(rows: Sequence[list[str]]) -> list[str]:
    columns = zip(*rows, strict=False)
    return [column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, columns)]
