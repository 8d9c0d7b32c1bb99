"""Predict files, and write masks, maps and the tables to review them by."""

import collections
import contextlib
import dataclasses
import hashlib
import itertools
import math
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from hst_jax.console import track
from hst_jax.errors import UserError, unknown_name
from hst_jax.inference import extras as extra_files
from hst_jax.inference import guards, marked_png, review_table
from hst_jax.inference.extras import EXTRAS, OVERLAYS, Place
from hst_jax.inference.guards import MASKS, name_of
from hst_jax.inference.inputs import Input, Item, check_spacing, find_inputs, read_items
from hst_jax.inference.prediction import Prediction
from hst_jax.inference.review_table import Row
from hst_jax.inference.segmenter import PathLike, Segmenter, as_list
from hst_jax.inference.views import Case
from hst_jax.io.output_folder import OutputFolder
from hst_jax.io.overlay import Picture, overlay
from hst_jax.io.video import VideoWriter
from hst_jax.io.volumes.files import volume_file
from hst_jax.io.writing import is_remote
from hst_jax.parallel import read_ahead, work_behind


@dataclasses.dataclass(frozen=True)
class Outcome:
    rows: list[Row]  # of predictions.csv, one for each mask written
    lesions: list[Row]  # of lesions.csv
    problems: list[str]  # one for each file that could not be read to its end
    inputs: int


def predict_files(
    segmenter: Segmenter,
    images: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    extras: Collection[str] = (),
    spacing: Sequence[float] = (),
    batch_size: int | None = None,
) -> Outcome:
    """Write a mask for each picture, volume and frame in the files or folders, and any `EXTRAS`.

    Reading, the model and writing run on threads of their own, so that none waits for another.
    """
    for extra in set(extras) - set(EXTRAS):
        raise unknown_name("output", extra, EXTRAS)
    if is_remote(out):
        raise UserError(f"--out is {out}, but predictions are written to a local folder.")
    path = Path(out).expanduser()
    earlier = OutputFolder(path)
    inputs = find_inputs(
        segmenter, as_list(images), lambda file: not guards.is_earlier_output(file, earlier)
    )
    check_spacing(spacing, inputs, segmenter.volumes)
    places = extra_files.asked_places(extras, segmenter.classes.count)
    folder = guards.checked_folder(path, inputs, [MASKS, *places])
    writer = _Writer(segmenter, folder, places)

    outcome = Outcome([], [], [], len(inputs))
    tracked = track(inputs, "Predicting", len(inputs))
    items = read_items(segmenter, tracked, spacing, outcome.problems)
    with (
        folder,
        contextlib.closing(read_ahead(items, lambda pair: math.prod(pair[1].shape))) as read,
        contextlib.closing(
            work_behind(
                lambda pair: writer.write(*pair),
                _predicted(segmenter, read, batch_size),
                lambda pair: math.prod(pair[1].shape),
            )
        ) as written,
    ):
        for _, own in itertools.groupby(written, lambda each: each.item.input.id):
            for each in writer.finish(own):
                outcome.rows.append(each.row)
                outcome.lesions.extend(each.lesions)
        if outcome.rows:
            review_table.write(folder, outcome.rows, outcome.lesions, writer.removed_ids)
    return outcome


def _predicted(
    segmenter: Segmenter, read: Iterable[tuple[Item, Case]], batch_size: int | None
) -> Iterator[tuple[Item, Prediction]]:
    waiting: collections.deque[Item] = collections.deque()

    def cases() -> Iterator[Case]:
        for item, case in read:
            waiting.append(item)
            yield case

    return ((waiting.popleft(), each) for each in segmenter.stream_working(cases(), batch_size))


class _Written(NamedTuple):
    item: Item
    row: Row
    lesions: list[Row]
    answer: str  # a digest of the prediction, by which its extras are known
    overlay: Picture | None = None  # a frame's, which must wait for its turn


class _Writer:
    def __init__(self, segmenter: Segmenter, folder: OutputFolder, places: list[Place]) -> None:
        self._segmenter, self._folder, self._places = segmenter, folder, places
        self._overlays = next((place for place in places if place.kind == OVERLAYS), None)
        asked = {place.prefix for place in places}
        earlier = extra_files.earlier_places(Path(folder.path))
        self._unasked = [place for place in earlier if place.prefix not in asked]
        self.removed_ids: set[str] = set()

    def write(self, item: Item, prediction: Prediction) -> _Written:
        """An item's files. Threads may call this."""
        # On a copy, so that all but the labels is freed before the extras take their memory.
        written, labels = self._write_mask(item, dataclasses.replace(prediction))
        self._write_maps(item, prediction, written.answer)
        if self._overlays and item.frame:
            return written._replace(overlay=overlay(item.frame.pixels, labels))
        if self._overlays:
            scan = self._segmenter.decode(item.input.paths)
            picture = extra_files.overlay_of(scan, labels, prediction.axis)
            del scan
            content = marked_png.extra_png(picture, OVERLAYS, written.answer)
            self._folder.write(name_of(item, self._overlays), content)
        return written

    def finish(self, written: Iterator[_Written]) -> Iterator[_Written]:
        """One input's items in order: write its video, and remove what has become outdated."""
        first = next(written)
        own, answers, ids = first.item.input, hashlib.sha256(), set()
        with contextlib.ExitStack() as stack:
            video = None
            if first.item.frame and self._overlays:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "overlay.mp4")
                video = VideoWriter(path, first.item.frame)
            for each in itertools.chain([first], written):
                answers.update(each.answer.encode())
                ids.add(each.item.id)
                self._remove_outdated(each.item, each.answer, of_video=False)
                if video and each.overlay is not None:
                    video.add(each.overlay)
                yield each
            if video and self._overlays:
                if not video.close():
                    raise UserError(
                        f"The overlay of {own.paths[0]} could not be made, so nothing was written."
                        f"\nMake room in {tempfile.gettempdir()}, or leave out --overlays."
                    )
                name = name_of(first.item, self._overlays)
                self._folder.write(name, path, note=answers.hexdigest())
        if own.is_video:
            self._remove_outdated(first.item, answers.hexdigest(), of_video=True)
            self._remove_other_frames(own, ids)

    def _write_mask(
        self, item: Item, prediction: Prediction
    ) -> tuple[_Written, UInt8[np.ndarray, "*shape"]]:
        own, labels, classes = item.input, prediction.labels, self._segmenter.classes
        name = name_of(item, MASKS)
        if own.grid:
            note = marked_png.mask_note(classes, own.origin)
            self._folder.write(name, volume_file(labels, own.paths)[1], note=note)
        else:
            self._folder.write(name, marked_png.mask_png(labels, classes, own.origin))
        answer = marked_png.answer_of(prediction) if self._places or self._unasked else ""
        row, lesions = review_table.describe(item, prediction, classes.names)
        return _Written(item, row, lesions, answer), labels

    def _write_maps(self, item: Item, prediction: Prediction, answer: str) -> None:
        for place, values in extra_files.maps(prediction, self._places):
            name = name_of(item, place)
            if item.input.grid:
                self._folder.write(name, volume_file(values, item.input.paths)[1], note=answer)
            else:
                self._folder.write(name, marked_png.extra_png(values, place.kind, answer))

    def _remove_outdated(self, item: Item, answer: str, of_video: bool) -> None:
        for place in self._unasked:
            name, is_video = name_of(item, place), item.input.is_video and place.kind == OVERLAYS
            if is_video == of_video and guards.is_outdated(self._folder, name, place.kind, answer):
                self._folder.remove(name)

    def _remove_other_frames(self, own: Input, ids: set[str]) -> None:
        """Those of a longer video that had this one's place."""
        out = Path(self._folder.path)
        for place in (MASKS, *self._places, *self._unasked):
            for name in guards.names_at_stake(own, place, out) if place.kind != OVERLAYS else ():
                id_ = f"{own.id}/{Path(name).stem}"
                if id_ not in ids and marked_png.kind_of(out / name):
                    self._folder.remove(name)
                    self.removed_ids.add(id_)
