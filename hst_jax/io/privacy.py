"""Keep the folders above a user's files, which may name people, out of what is shared."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_ABSOLUTE = re.compile(r"""(?<![^\s'"(\[=,])(?=/[\w.-][\w .-]*/)""")


def without_folders(value: Any, below: str | os.PathLike[str] | None = None) -> Any:
    """A JSON value in whose text each absolute path is cut to its last name.

    A path in the folder `below` is cut to what follows that folder.
    """
    if isinstance(value, dict):
        return dict(without_folders(list(value.items()), below))
    if isinstance(value, list | tuple):
        return [without_folders(each, below) for each in value]
    if not isinstance(value, str):
        return value
    top = os.path.join(os.path.abspath(below), "") if below else ""
    start = 0
    while found := _ABSOLUTE.search(value, start):
        start, rest = found.start(), value[found.start() :]
        is_below = top and rest.startswith(top)
        value = value[:start] + (rest.removeprefix(top) if is_below else _from_last_name(rest))
    return value


def short_names(paths: Sequence[str]) -> list[str]:
    """Absolute paths by as few of their last names as tell all apart. Others stay as they are."""
    for count in itertools.count(1):
        names = [str(Path(*Path(p).parts[-count:])) if os.path.isabs(p) else p for p in paths]
        if len(set(names)) >= len(set(map(os.path.normpath, paths))):
            break
    return names


def _from_last_name(text: str) -> str:
    """Only the disk can tell a space in a folder's name from the end of the path."""
    parts = re.split("/+", text)
    depth = 1
    while depth + 1 < len(parts) and parts[depth + 1][:1].strip():
        if re.search(r"[\s,]", parts[depth]) and not os.path.isdir("/".join(parts[: depth + 1])):
            break
        depth += 1
    return re.split("/+", text, maxsplit=depth)[-1]
