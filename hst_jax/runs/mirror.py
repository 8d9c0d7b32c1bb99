"""Keeping a copy of a run in a folder where nothing may be deleted, such as Google Drive.

Drive moves each deleted or replaced file to its bin, where it still counts against the quota. So
the run stays on the local disk, and two zip files are overwritten in turn: one is always whole.
"""

import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from hst_jax.console import say
from hst_jax.errors import UserError
from hst_jax.parallel import repeating

# In the run folder: the number of the copy that it last wrote or came from.
_NUMBER = ".copy-number"


@contextlib.contextmanager
def mirrored(run: str | Path, folder: str | Path | None, minutes: float = 10) -> Iterator[None]:
    """Bring back a lost run from `folder`, then copy it there now and then, and at the end.

    With no folder, this does nothing.
    """
    if folder is None:
        yield
        return
    run, folder = Path(run).expanduser(), Path(folder).expanduser()
    _restore(run, folder)

    def copy() -> None:
        try:
            _copy(run, folder)
        except OSError as error:  # a full Drive must not end the training
            say(f"Could not copy {run} to {folder} ({error}). The copy before is still whole.")

    try:
        with repeating(copy, 60 * minutes):
            yield
    finally:
        copy()


def _restore(run: Path, folder: Path) -> None:
    copies = _copies(folder)
    if (run / "config.json").exists():
        if copies and max(copies) > _number(run):
            raise UserError(
                f"{folder} holds a run that {run} did not come from, and would be overwritten. "
                f"Move {run} away to go on from the copy, or move {folder} away to keep this run."
            )
        return
    for number in sorted(copies, reverse=True):
        with zipfile.ZipFile(copies[number]) as archive:
            if archive.testzip() is None:
                archive.extractall(run)
                (run / _NUMBER).write_text(str(number))
                say(f"Brought back {run} from {copies[number]}.")
                return
        say(f"{copies[number]} is damaged.")
    if copies:
        raise UserError(f"No copy in {folder} can be read. Move that folder away to train anew.")


def _copies(folder: Path) -> dict[int, Path]:
    """The finished copies, by their numbers."""
    copies = {}
    for path in folder.glob("copy-[01].zip"):
        with contextlib.suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(path) as archive:
            copies[int(archive.comment)] = path
    return copies


def _number(run: Path) -> int:
    return int((run / _NUMBER).read_text()) if (run / _NUMBER).exists() else 0


def _copy(run: Path, folder: Path) -> None:
    if not (run / "config.json").exists():
        return
    number = _number(run) + 1
    folder.mkdir(parents=True, exist_ok=True)
    with (
        _snapshot(run) as still,
        zipfile.ZipFile(folder / f"copy-{number % 2}.zip", "w") as archive,
    ):
        for path in sorted(still.rglob("*")):
            archive.write(path, path.relative_to(still))
        archive.comment = str(number).encode()  # last, so that only a whole copy has a number
    (run / _NUMBER).write_text(str(number))


@contextlib.contextmanager
def _snapshot(run: Path) -> Iterator[Path]:
    """Hard links to the run with its newest checkpoint, which outlive what training deletes."""
    with tempfile.TemporaryDirectory(prefix=".snapshot-", dir=run.parent) as temporary:
        still = Path(temporary)
        # The checkpoint goes first: the history and the best weights must reach at least to it.
        if newest := _newest_checkpoint(run):
            shutil.copytree(newest, still / newest.relative_to(run), copy_function=os.link)
            if _newest_checkpoint(run) != newest:  # it may have been half deleted
                raise OSError("a checkpoint was saved meanwhile")
        others = shutil.ignore_patterns(".*", "checkpoints")
        shutil.copytree(run, still, ignore=others, copy_function=os.link, dirs_exist_ok=True)
        yield still


def _newest_checkpoint(run: Path) -> Path | None:
    whole = [path for path in run.glob("checkpoints/*") if path.name.isdecimal()]
    return max(whole, key=lambda path: int(path.name), default=None)
