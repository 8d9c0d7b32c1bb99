"""Predict image files, and write masks, maps and a table to review them by."""

import collections
import dataclasses
import functools
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from hst_jax.console import track
from hst_jax.errors import UserError, unknown_name
from hst_jax.inference import marked_png, review_table
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.segmenter import PathLike, Segmenter, as_list
from hst_jax.io import png_marks
from hst_jax.io.decoding import decode
from hst_jax.io.images import as_picture
from hst_jax.io.names import find_images, image_ids
from hst_jax.io.output_folder import OutputFolder, free_name
from hst_jax.io.overlay import overlay, to_bytes
from hst_jax.io.scans import Scan
from hst_jax.io.writing import is_remote

EXTRAS = ("probabilities", "overlays", "uncertainty")


@dataclasses.dataclass(frozen=True)
class Outcome:
    rows: list[dict[str, Any]]  # of predictions.csv, one for each mask written
    problems: list[str]  # one for each file that could not be read


def predict_files(
    segmenter: Segmenter,
    images: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    extras: Collection[str] = (),
    batch_size: int | None = None,
) -> Outcome:
    """Write out/<id>.png for each image of the files or folders, and any of `EXTRAS` below it."""
    for extra in set(extras) - set(EXTRAS):
        raise unknown_name("output", extra, EXTRAS)
    if is_remote(out):
        raise UserError(f"--out is {out}, but predictions are written to a local folder.")
    folder = Path(out).expanduser()
    shown = _find_inputs(as_list(images), folder)
    paths = list(shown)
    ids = dict(zip(paths, image_ids(paths), strict=True))
    places = _places(extras, segmenter.classes.count)
    prefixes = ["", *(prefix for own in places.values() for prefix in own)]
    _refuse_clashes(ids, folder, prefixes)
    earlier = {f"{row['id']}.png": row for row in review_table.read(folder)}
    outputs = OutputFolder(folder, functools.partial(_looks_ours, folder, earlier))
    outputs.check(f"{prefix}{id_}.png" for id_ in ids.values() for prefix in prefixes)
    unasked = [(kind, prefix) for kind, prefix in _earlier_places(folder) if prefix not in prefixes]

    problems: list[str] = []
    waiting: collections.deque[Path] = collections.deque()

    def readable() -> Iterator[Scan]:
        for path in track(paths, "Predicting images", len(paths)):
            try:
                image = segmenter.decode(path)
            except (UserError, OSError) as error:
                problems.append(str(error))
            else:
                waiting.append(path)
                yield image

    rows, classes = [], segmenter.classes
    with outputs:
        for prediction in segmenter.stream_decoded(readable(), batch_size):
            path = waiting.popleft()
            name = f"{ids[path]}.png"
            outputs.write(name, marked_png.mask_png(prediction.labels, classes, path))
            for prefix, content in _extras(segmenter, path, prediction, places):
                outputs.write(prefix + name, content)
            for kind, prefix in unasked:
                if marked_png.is_outdated(folder / prefix / name, kind, prediction):
                    outputs.remove(prefix + name)
            row = review_table.describe(path, shown[path], prediction, classes.names)
            rows.append({"id": ids[path], **row})
        if rows:
            review_table.write(outputs, rows)
    return Outcome(rows, problems)


def _find_inputs(sources: Sequence[PathLike], out: Path) -> dict[Path, Path]:
    """Each image, with its path for the table, which lacks the folders above an absolute source."""
    found: dict[Path, tuple[Path, Path]] = {}
    for source in (Path(each).expanduser() for each in sources):
        if not source.exists():
            raise UserError(f"{source} does not exist.\nGive an image file or a folder of images.")
        inside = [source]
        if source.is_dir():
            # An earlier prediction into a part of this folder is no input.
            inside = [
                path
                for path in find_images(source)
                if not (path.resolve().is_relative_to(out.resolve()) and marked_png.kind_of(path))
            ]
        if not inside:
            raise UserError(f"{source} holds no images.")
        top = source.parent if source.is_absolute() else Path()
        found |= {path.absolute(): (path, path.relative_to(top)) for path in inside}
    return dict(found.values())


def _places(extras: Collection[str], classes: int) -> dict[str, list[str]]:
    """The subfolders for each kind of extra. Several classes have a probability map each."""
    places = {extra: [f"{extra}/"] for extra in extras}
    if "probabilities" in extras and classes > 2:
        places["probabilities"] = [f"probabilities/{label}/" for label in range(classes)]
    return places


def _earlier_places(out: Path) -> list[tuple[str, str]]:
    """Each subfolder in which an earlier command may have left extras, after their kind."""
    places = [place for kind in EXTRAS for place in (out / kind, *out.glob(f"{kind}/[0-9]*/"))]
    below = [place.relative_to(out) for place in places if place.is_dir()]
    return [(place.parts[0], f"{place}/") for place in below]


def _refuse_clashes(ids: dict[Path, str], out: Path, prefixes: Sequence[str]) -> None:
    """An output may not take the place of an input, or of another image's output."""
    remedy = f"Nothing was written. Use --out={shlex.quote(str(free_name(epath.Path(out))))}"
    inputs = {path.resolve() for path in ids}
    writers: dict[str, Path] = {}
    for path, id_ in ids.items():
        for target in (out / f"{prefix}{id_}.png" for prefix in prefixes):
            # Case is folded because macOS and Windows take A.png and a.png for one file.
            if (other := writers.setdefault(str(target).casefold(), path)) != path:
                raise UserError(f"{other} and {path} would both write {target}.\nRename one.")
            if target.resolve() in inputs:
                raise UserError(f"{target} is an input, and would be overwritten.\n{remedy}")
            if marked_png.is_of_another_image(target, path):
                raise UserError(f"{target} is the mask of another image than {path}.\n{remedy}")


def _looks_ours(out: Path, rows: Mapping[str, review_table.Row], file: epath.Path) -> bool:
    """Files of version 0.1.0 hold no digest, but a corrected mask seldom has the table's area."""
    marks = png_marks.marks_of(file)
    if png_marks.PIXELS in marks:
        return png_marks.is_untouched(file)
    if marks.get(png_marks.KIND) not in png_marks.MASK_KINDS:
        return png_marks.KIND in marks
    row = rows.get(str(Path(file).relative_to(out)), {})
    return row.get("area_px") == str(np.count_nonzero(decode(Path(file)).pixels))


def _extras(
    segmenter: Segmenter, source: Path, prediction: Prediction, places: dict[str, list[str]]
) -> Iterator[tuple[str, bytes]]:
    for kind, prefixes in places.items():
        for plane, prefix in enumerate(prefixes):
            if kind == "overlays":
                pixels = overlay(as_picture(segmenter.decode(source).shown()), prediction.labels)
            elif kind == "uncertainty":
                pixels = to_bytes(prediction.uncertainty)
            else:
                pixels = to_bytes(prediction.probabilities[plane])
            yield prefix, marked_png.extra_png(pixels, kind, prediction)
