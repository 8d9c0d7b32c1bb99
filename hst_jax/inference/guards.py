"""What `predict` may replace in its output folder, and what it must leave alone."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from etils import epath

from hst_jax.errors import UserError
from hst_jax.inference import marked_png, review_table
from hst_jax.inference.extras import OVERLAYS, Place
from hst_jax.inference.inputs import PNG, Input, Item
from hst_jax.io import png_marks
from hst_jax.io.decoding import decode
from hst_jax.io.output_folder import OutputFolder, free_name

MASKS = Place("mask", "")
_FRAME = "[0-9]" * 6 + "*" + PNG


def name_of(item: Item, place: Place) -> str:
    """Of the item's file in that place. A video's frames share an overlay."""
    if place.kind != OVERLAYS:
        return f"{place.prefix}{item.id}{item.input.suffix}"
    return f"{place.prefix}{item.input.id}{'.mp4' if item.input.is_video else PNG}"


def names_at_stake(own: Input, place: Place, out: Path) -> list[str]:
    """A video's length is known only at its end, so all frames that are there count."""
    if not own.is_video or place.kind == OVERLAYS:
        return [name_of(Item(own), place)]
    folder = f"{place.prefix}{own.id}"
    return [f"{folder}/{path.name}" for path in sorted((out / folder).glob(_FRAME))]


def checked_folder(out: Path, inputs: Sequence[Input], places: Sequence[Place]) -> OutputFolder:
    """Stop early if an output would take the place of anything but its own earlier version."""
    earlier = {f"{row['id']}{PNG}": row for row in review_table.read(out)}
    folder = OutputFolder(out, lambda file: _looks_ours(out, earlier, Path(file)))
    remedy = f"Nothing was written. Use --out={shlex.quote(str(free_name(epath.Path(out))))}"
    sources = {path.resolve() for own in inputs for path in own.paths}
    names = list(_claims(out, inputs, places))
    for name, own, place in names:
        if not (target := out / name).exists():
            continue
        if target.resolve() in sources:
            raise UserError(f"{target} is an input, and would be overwritten.\n{remedy}")
        origin = place == MASKS and (marked_png.origin_of(target) or folder.note(name))
        if origin and set(origin.split()).isdisjoint(own.origin.split()):
            raise UserError(f"{target} is the mask of another image than {own.paths[0]}.\n{remedy}")
    folder.check([*(name for name, *_ in names), review_table.LESIONS])
    return folder


def _claims(
    out: Path, inputs: Sequence[Input], places: Sequence[Place]
) -> Iterator[tuple[str, Input, Place]]:
    # Case is folded because macOS and Windows take A.png and a.png for one file.
    writers: dict[str, Input] = {}
    videos = {f"{p.prefix}{x.id}".casefold(): x for x in inputs if x.is_video for p in places}
    for own in inputs:
        for place in places:
            for name in names_at_stake(own, place, out):
                key = name.casefold()
                other = writers.setdefault(key, own)
                if videos and Path(key).match(_FRAME):
                    other = videos.get(key.rpartition("/")[0], other)
                if other is not own:
                    both = f"{other.paths[0]} and {own.paths[0]}"
                    raise UserError(f"{both} would both write {out / name}.\nRename one.")
                yield name, own, place


def is_outdated(folder: OutputFolder, name: str, kind: str, answer: str) -> bool:
    """Whether this is our overlay or map of that kind, but of another prediction."""
    if name.endswith(PNG):
        return marked_png.is_outdated(Path(folder.path, name), kind, answer)
    return folder.note(name) not in ("", answer) and (folder.path / name).exists()


def is_earlier_output(path: Path, out: OutputFolder) -> bool:
    """A prediction into a part of the input folder is no input."""
    file, top = path.resolve(), Path(out.path).resolve()
    if not file.is_relative_to(top):
        return False
    return bool(marked_png.kind_of(path) or out.note(file.relative_to(top).as_posix()))


def _looks_ours(out: Path, rows: Mapping[str, review_table.Row], file: Path) -> bool:
    """Files of version 0.1.0 hold no digest, but a corrected mask seldom has the table's area."""
    if file == out / review_table.LESIONS:
        return file.read_bytes().startswith(",".join(review_table.LESION_COLUMNS).encode())
    marks = png_marks.marks_of(file)
    if png_marks.PIXELS in marks:
        return png_marks.is_untouched(file)
    if marks.get(png_marks.KIND) not in png_marks.MASK_KINDS:
        return png_marks.KIND in marks
    row = rows.get(str(file.relative_to(out)), {})
    return row.get("area_px") == str(np.count_nonzero(decode(file).pixels))
