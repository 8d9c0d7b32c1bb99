"""Predict image files, and write masks, maps and a table to review them by."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from hst_jax.console import track
from hst_jax.errors import UserError, unknown_name
from hst_jax.inference import review_table
from hst_jax.inference.marked_png import is_of_another_image, kind_of, write_mask, write_png
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.segmenter import Image, PathLike, Segmenter, as_list
from hst_jax.io.names import find_images, image_ids
from hst_jax.io.overlay import overlay, to_bytes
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
    paths = _find_inputs(as_list(images), folder)
    ids = dict(zip(paths, image_ids(paths), strict=True))
    places = _places(folder, extras, segmenter.classes.count)
    _refuse_overwriting(ids, [place for each in places.values() for place in each])
    earlier = review_table.read(folder)

    problems: list[str] = []
    waiting: collections.deque[Path] = collections.deque()

    def readable() -> Iterator[Image]:
        for path in track(paths, "Predicting images", len(paths)):
            try:
                image = segmenter.decode(path)
            except (UserError, OSError) as error:
                problems.append(str(error))
            else:
                waiting.append(path)
                yield image

    rows = []
    for prediction in segmenter.stream_decoded(readable(), batch_size):
        path = waiting.popleft()
        _write_outputs(segmenter, path, prediction, places, f"{ids[path]}.png")
        rows.append(
            {"id": ids[path], **review_table.describe(path, prediction, segmenter.classes.names)}
        )
    if rows:
        review_table.write(folder, earlier, rows)
    return Outcome(rows, problems)


def _find_inputs(sources: Sequence[PathLike], out: Path) -> list[Path]:
    found: dict[Path, Path] = {}
    for source in (Path(each).expanduser() for each in sources):
        if not source.exists():
            raise UserError(f"{source} does not exist.\nGive an image file or a folder of images.")
        inside = [source]
        if source.is_dir():
            # An earlier prediction into a part of this folder is no input.
            inside = [
                path
                for path in find_images(source)
                if not (path.resolve().is_relative_to(out.resolve()) and kind_of(path))
            ]
        if not inside:
            raise UserError(f"{source} holds no images.")
        found |= {path.absolute(): path for path in inside}
    return list(found.values())


def _places(out: Path, extras: Collection[str], classes: int) -> dict[str, list[Path]]:
    """The folders for each kind of output. Several classes have a probability map each."""
    places = {"mask": [out], **{extra: [out / extra] for extra in extras}}
    if "probabilities" in extras and classes > 2:
        places["probabilities"] = [out / "probabilities" / str(label) for label in range(classes)]
    return places


def _refuse_overwriting(ids: dict[Path, str], places: Sequence[Path]) -> None:
    """Only an image's own earlier prediction may be replaced: the folder may hold true masks."""
    remedy = "Nothing was written. Choose a new folder for --out."
    inputs = {path.resolve() for path in ids}
    writers: dict[str, Path] = {}
    for path, id_ in ids.items():
        for target in (place / f"{id_}.png" for place in places):
            # Case is folded because macOS and Windows take A.png and a.png for one file.
            if (other := writers.setdefault(str(target).casefold(), path)) != path:
                raise UserError(f"{other} and {path} would both write {target}.\nRename one.")
            if target.resolve() in inputs:
                raise UserError(f"{target} is an input, and would be overwritten.\n{remedy}")
            if target.exists() and not kind_of(target):
                raise UserError(f"{target} exists and is no prediction of hst-jax.\n{remedy}")
            if is_of_another_image(target, path):
                raise UserError(f"{target} is the mask of another image than {path}.\n{remedy}")


def _write_outputs(
    segmenter: Segmenter,
    source: Path,
    prediction: Prediction,
    places: dict[str, list[Path]],
    name: str,
) -> None:
    write_mask(places["mask"][0] / name, prediction.labels, segmenter.classes, source)
    for plane, place in enumerate(places.get("probabilities", ())):
        write_png(place / name, to_bytes(prediction.probabilities[plane]), "probabilities")
    for place in places.get("uncertainty", ()):
        write_png(place / name, to_bytes(prediction.uncertainty), "uncertainty")
    for place in places.get("overlays", ()):
        write_png(place / name, overlay(segmenter.decode(source), prediction.labels), "overlays")
