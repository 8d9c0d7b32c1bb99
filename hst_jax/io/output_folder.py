"""Replace only what we wrote and nobody has changed, and all at once.

A hidden ledger in each output folder holds a digest of every file that we put there, and for
some a note on what they were made from.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from etils import epath

from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.io.writing import replace_file

LEDGER = ".hst-jax-outputs.json"
EARLIER = ".hst-jax-earlier"  # holds files that look like ours, but may have been changed

_NAMES_SHOWN = 4
_NOTE = "\0note"  # after a name, as no file's can be


class OutputFolder:
    """In a `with` block, files are staged. They take their places when it ends without an error.

    Args:
        path: the folder, local or in a bucket.
        looks_ours: recognises our file where the ledger lacks it, as after version 0.1.0.
            Since it may have been edited, it is set aside and not deleted.
        instead: another `--out` to suggest. By default, a free name beside the folder.
    """

    def __init__(
        self,
        path: epath.PathLike,
        looks_ours: Callable[[epath.Path], bool] = lambda path: False,
        instead: str | None = None,
    ) -> None:
        self.path = epath.Path(path).expanduser()
        self._looks_ours = looks_ours
        self._instead = instead
        self._staging = self.path / f".partial-{uuid.uuid4().hex}"
        self._staged: dict[str, str | None] = {}  # a digest, or None for a file to remove
        self._merged: set[str] = set()
        self._notes: dict[str, str] = {}

    def check(self, names: Iterable[str]) -> list[str]:
        """Stop unless all may be replaced. Returns those that only look like ours.

        The block's end checks again; a call before long work only makes the refusal come early.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, but must be a folder.\nGive a folder.")
        recorded, unrecorded, changed, foreign = self._recorded(), [], [], []
        for name in names:
            path, digests = self.path / name, recorded.get(_key(name))
            if not path.exists():
                continue
            if path.is_dir() or not (digests or self._looks_ours(path)):
                foreign.append(name)
            elif not digests:
                unrecorded.append(name)
            elif _file_digest(path) not in digests:
                changed.append(name)
        if changed or foreign:
            raise self._refusal(changed, foreign)
        return unrecorded

    def write(
        self, name: str, content: bytes | str | Path, *, merged: bool = False, note: str = ""
    ) -> None:
        """Stage a file, from any thread. A path's file is moved.

        `merged` content keeps all that the file held, so it may replace edits.
        """
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        slot = self._slot("new", name)
        with self._naming(name):
            if isinstance(data, Path):
                slot.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(data, slot)
            else:
                replace_file(slot, data)
        self._staged[name] = _file_digest(slot) if isinstance(data, Path) else _digest(data)
        if note:
            self._notes[name] = note
        if merged:
            self._merged.add(name)

    def note(self, name: str) -> str:
        """What an earlier command wrote with the file."""
        return "".join(self._earlier.get(_key(name + _NOTE), ())[-1:])

    def is_untouched(self, name: str) -> bool:
        """Whether it is a file with a note, and still as it was written."""
        digests = self._earlier.get(_key(name), ())
        return bool(self.note(name)) and _file_digest(self.path / name) in digests

    def release(self, name: str) -> None:
        """Make the file the user's own."""
        keys = _key(name), _key(name + _NOTE)
        self._record({key: own for key, own in self._recorded().items() if key not in keys})

    def remove(self, name: str) -> None:
        """Stage the removal of an outdated file, unless this block writes it."""
        self._staged.setdefault(name, None)

    def __enter__(self) -> Self:
        self._was_there = self.path.exists()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None and self._staged:
                self._commit()
        finally:
            # Where even putting the old files back has failed, they stay in the staging folder.
            with contextlib.suppress(OSError):
                if (self._staging / "new").exists():
                    (self._staging / "new").rmtree()
            for folder in (self._staging / "old", self._staging):
                _remove_if_empty(folder)
            if not self._was_there:
                _remove_if_empty(self.path)

    def _commit(self) -> None:
        unrecorded = set(self.check(name for name in self._staged if name not in self._merged))
        before, aside = self._recorded(), free_name(self.path / EARLIER / "copy")
        written = {_key(name): [digest] for name, digest in self._staged.items() if digest}
        written |= {_key(name + _NOTE): [note] for name, note in self._notes.items()}
        removed = [name for name, digest in self._staged.items() if not digest]
        # First both versions count as ours, so that a rerun can mend what a kill leaves.
        self._record(before | {key: before.get(key, []) + own for key, own in written.items()})

        # The file that was staged last goes first and comes last: with it, a folder is whole.
        moves = [
            (
                name,
                self.path / name,
                aside / name if name in unrecorded else self._slot("old", name),
            )
            for name in reversed(self._staged)
            if (self.path / name).exists()
        ]
        moves += [
            (name, self._slot("new", name), self.path / name)
            for name, digest in self._staged.items()
            if digest
        ]
        with contextlib.ExitStack() as undo:
            undo.callback(self._record, before)
            for name, source, target in moves:
                with self._naming(name):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    source.replace(target)
                undo.callback(target.replace, source)
            gone = {_key(name + end) for name in removed for end in ("", _NOTE)}
            self._record({key: own for key, own in before.items() if key not in gone} | written)
            undo.pop_all()

        if (self._staging / "old").exists():
            (self._staging / "old").rmtree()
        for name in removed:
            for parent in epath.Path(name).parents[:-1]:
                _remove_if_empty(self.path / parent)
        if unrecorded:
            say(f"Earlier files that may have been edited are kept in {aside}: {len(unrecorded)}")

    def _slot(self, side: str, name: str) -> epath.Path:
        return self._staging / side / _key(name)

    @functools.cached_property
    def _earlier(self) -> dict[str, list[str]]:
        return self._recorded()

    def _recorded(self) -> dict[str, list[str]]:
        """By each file's key, the digests that it may have."""
        try:
            return dict(json.loads((self.path / LEDGER).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return {}

    def _record(self, digests: dict[str, list[str]]) -> None:
        with self._naming(LEDGER):
            replace_file(self.path / LEDGER, json.dumps(digests).encode(), shared=True)

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Could not write {self.path / name}: {error.strerror or error}.\n"
                "Nothing was replaced. Make room or allow writing there, and run the command again."
            ) from error

    def _refusal(self, changed: list[str], foreign: list[str]) -> UserError:
        causes = {"changed since hst-jax wrote it": changed, "not known as hst-jax's": foreign}
        lines = []
        for cause, names in causes.items():
            listed = ", ".join(str(self.path / name) for name in names[:_NAMES_SHOWN])
            more = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
            lines += [f"Would replace what is {cause}: {listed}{more}."] if names else []
        instead = str(free_name(self.path)) if self._instead is None else self._instead
        option = f", or use --out={shlex.quote(instead)}" if instead else ""
        return UserError("\n".join([*lines, f"Nothing was written. Move that away{option}"]))


def free_name(path: epath.Path, suffix: str = "") -> epath.Path:
    """The path with the first number after it that nothing has taken."""
    stem = path.name.removesuffix(suffix) if path.name.strip(".") else "out"
    names = (path.parent / f"{stem}-{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def _key(name: str) -> str:
    """The ledger holds no names: they may be patients', and would outlive their files."""
    return _digest(os.fsencode(name))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _file_digest(path: epath.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _remove_if_empty(folder: epath.Path) -> None:
    with contextlib.suppress(OSError):
        if not any(folder.iterdir()):
            folder.rmdir()
