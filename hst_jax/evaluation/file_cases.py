"""Another tool's predicted files, beside their truths."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from hst_jax.data.class_map import ClassMap
from hst_jax.data.masks import read_mask
from hst_jax.errors import UserError
from hst_jax.evaluation import prediction_files
from hst_jax.evaluation.cases import Case, resize_labels
from hst_jax.evaluation.protocols import Scoring
from hst_jax.io.decoding import decode
from hst_jax.io.images import read_spacing
from hst_jax.io.scans import Scan, read_scan
from hst_jax.io.volumes.files import open_volume
from hst_jax.io.volumes.volume import Volume, require_same_grid
from hst_jax.metrics.calibration import calibration_bins


@dataclasses.dataclass(frozen=True)
class Pair:
    id: str
    group: str | None
    truth_path: Path
    prediction_path: Path
    image_path: Path | None
    subset: str = ""

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The truth's as it is stored, which tells its axes and its size."""
        if volume := open_volume(self.truth_path, is_mask=True):
            return volume.grid.shape[volume.is_picture :]
        return decode(self.truth_path).pixels.shape[:2]

    def check_grids(self) -> None:
        """From the headers alone. Resampling would hide a wrong pairing or a lost origin."""
        truth = _volume(self.truth_path, is_mask=True)
        for path in filter(None, (self.prediction_path, self.image_path)):
            other = _volume(path, is_mask=path == self.prediction_path)
            if truth and other:
                require_same_grid(*((truth, other) if path == self.image_path else (other, truth)))
            elif truth or other:
                raise UserError(
                    f"Of {path} and its mask {self.truth_path}, only one is a volume.\n"
                    "Save both as volumes, on one grid."
                )

    def scan(self) -> Scan | None:
        return read_scan(self.image_path) if self.image_path else None

    def spacing(self) -> tuple[float, ...] | None:
        return (self.image_path and read_spacing(self.image_path)) or read_spacing(self.truth_path)


def _volume(path: Path, is_mask: bool) -> Volume | None:
    volume = open_volume(path, is_mask)
    return None if volume is None or volume.is_picture else volume


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the files of a whole set are."""

    classes: ClassMap  # of the truths
    read_by: ClassMap | None  # of the predictions, unless they are on black
    are_masks: bool  # or else maps of a probability
    resize: bool

    def cases(self, pairs: Sequence[Pair], scoring: Scoring) -> Iterator[Callable[[], Case]]:
        return (functools.partial(self._case, pair, scoring) for pair in pairs)

    def _case(self, pair: Pair, scoring: Scoring) -> Case:
        own, path = read_mask(pair.truth_path, self.classes), pair.prediction_path
        if self.are_masks:
            predicted = prediction_files.read_labels(path, self.read_by)
        else:
            predicted = prediction_files.read_probability(path)
        if predicted.shape != own.shape and not self.resize:
            ours, theirs = (f"{each.shape[1]}x{each.shape[0]}" for each in (predicted, own))
            raise UserError(
                f"{path} is {ours} px, but its mask {pair.truth_path} is {theirs}.\n"
                "If it covers the whole image, add --resize."
            )
        truth = resize_labels(own, scoring.shape(own.shape))
        if self.are_masks:
            return Case(truth, resize_labels(predicted, truth.shape), own.shape)
        if predicted.shape != truth.shape:
            predicted = cv2.resize(predicted, truth.shape[::-1])
        bins = calibration_bins(predicted[None], truth)
        return Case(truth, (predicted > 0.5).view(np.uint8), own.shape, bins, predicted)
