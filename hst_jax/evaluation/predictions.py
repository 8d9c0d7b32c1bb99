"""Evaluate any tool's predictions against true masks."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from hst_jax.config.data import DataSettings
from hst_jax.data.files import image_ids, mask_stem, some
from hst_jax.data.images import read_image, read_spacing
from hst_jax.data.masks import ClassMap, infer_classes, read_mask
from hst_jax.errors import UserError
from hst_jax.evaluation import pairing, prediction_files
from hst_jax.evaluation.cases import Case, resize_labels
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import Scoring
from hst_jax.evaluation.scoring import Subject, score_subject
from hst_jax.inference.marked_png import classes_of
from hst_jax.inference.masks import upsample

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class _Pair:
    id: str
    group: str | None
    truth_path: Path
    prediction_path: Path
    image_path: Path | None
    subset: str = ""

    def image(self) -> Float[np.ndarray, "H W 3"]:
        """A dark canvas stands in where the images were not given."""
        return read_image(self.image_path) if self.image_path else np.full((1, 1, 3), 0.15)

    def spacing(self) -> tuple[float, float] | None:
        return read_spacing(self.image_path or self.truth_path)


def evaluate_predictions(
    predictions: PathLike,
    truth: PathLike,
    *,
    out: PathLike,
    images: PathLike | None = None,
    only_predicted: bool = False,
    resize: bool = False,
    group_pattern: str = "",
    classes: tuple[Any, ...] = (),
    class_names: tuple[str, ...] = (),
    ignore: tuple[Any, ...] = (),
    **options: Any,
) -> Metrics:
    """Score a folder of masks or probability maps, and write the evaluation folder.

    `classes`, `class_names`, `ignore` and `group_pattern` are as the `data.*` keys of a config, and
    `options` are the fields of `Scoring`.
    """
    scoring = Scoring(**options)
    settings = DataSettings(
        classes=classes, class_names=class_names, ignore=ignore, group_pattern=group_pattern
    )
    truth_folder = Path(truth).expanduser()
    truths = pairing.list_folder(truth_folder)
    predicted, notes = _predictions_of(truths, truth_folder, predictions, only_predicted)
    pictures = _images_of(list(predicted), truth_folder, images) if images else {}
    ids = image_ids([path.with_name(f"{mask_stem(path)}.png") for path in truths])
    pairs = [
        _Pair(
            id_,
            _group(path, truth_folder, group_pattern),
            path,
            predicted[path],
            pictures.get(path),
        )
        for id_, path in zip(ids, truths, strict=True)
        if path in predicted
    ]

    # Our own label files carry their run's mapping, in which this truth may lack a class.
    mapping = classes_of(pairs[0].prediction_path)
    if mapping is None or classes or class_names or ignore:
        mapping = infer_classes(truths, settings)
    scoring.check_classes(mapping.count)
    are_masks = mapping.count > 2 or prediction_files.are_masks(list(predicted.values()), truths)
    if are_masks and scoring.protocol == "pranet":
        notes.append("The predictions are masks, while this protocol is meant for grey maps.")
    subject = Subject(
        samples=pairs,
        cases=functools.partial(_cases, mapping, scoring, are_masks, resize),
        class_names=mapping.names,
        about={
            "predictions": os.fspath(predictions),
            "read as": "masks" if are_masks else "probability maps",
            "truth": os.fspath(truth),
            **({"resized": "to each mask"} if resize else {}),
        },
        notes=notes,
    )
    return score_subject(subject, scoring, epath.Path(out).expanduser())


def _predictions_of(
    truths: Sequence[Path], truth_folder: Path, predictions: PathLike, only_predicted: bool
) -> tuple[dict[Path, Path], list[str]]:
    """Each true mask's prediction, with notes on the files that go unscored."""
    folder = Path(predictions).expanduser()
    files = pairing.list_folder(folder)
    partners = pairing.pair(truths, truth_folder, files, folder)
    missing = [path.relative_to(truth_folder) for path in truths if path not in partners]
    spare = [path.relative_to(folder) for path in sorted(set(files) - set(partners.values()))]
    if not partners:
        raise UserError(
            f"No file in {folder} ({some(spare, 3)}) has the name of a mask in {truth_folder} "
            f"({some(missing, 3)}).\nName each prediction as its mask."
        )
    absence = f"{len(missing)} of {len(truths)} true masks have no prediction"
    if missing and not only_predicted:
        raise UserError(
            f"{absence} in {folder}: {some(missing)}.\n"
            "Predict them, or score the rest with --only-predicted."
        )
    notes = [f"{absence}, and are left out."] if missing else []
    if spare:
        notes.append(f"Predictions without a true mask are left out: {some(spare)}.")
    return partners, notes


def _images_of(truths: Sequence[Path], truth_folder: Path, images: PathLike) -> dict[Path, Path]:
    folder = Path(images).expanduser()
    partners = pairing.pair(truths, truth_folder, pairing.list_folder(folder), folder)
    if missing := [path.name for path in truths if path not in partners]:
        raise UserError(f"{folder} has no image for {some(missing)}.\nAdd them, or drop --images.")
    return partners


def _group(path: Path, folder: Path, pattern: str) -> str | None:
    """As in training: by the pattern in the name or else the path; without one, the subfolder."""
    relative = path.relative_to(folder)
    if not pattern:
        return relative.parts[0] if len(relative.parts) > 1 else None
    match = re.search(pattern, mask_stem(path)) or re.search(pattern, relative.as_posix())
    if not match:
        raise UserError(f"The group pattern {pattern} does not match {relative}.")
    return match[1 if match.re.groups else 0]


def _cases(
    classes: ClassMap, scoring: Scoring, are_masks: bool, resize: bool, pairs: Sequence[_Pair]
) -> Iterator[Case]:
    for pair in pairs:
        truth, path = read_mask(pair.truth_path, classes), pair.prediction_path
        if are_masks:
            predicted = prediction_files.read_labels(path, classes)
        else:
            predicted = prediction_files.read_probability(path)
        if predicted.shape != truth.shape and not resize:
            ours, theirs = (f"{each.shape[1]}x{each.shape[0]}" for each in (predicted, truth))
            raise UserError(
                f"{path} is {ours} px, but its mask {pair.truth_path} is {theirs}.\n"
                "If it covers the whole image, add --resize."
            )
        shape = scoring.shape(truth.shape)
        if are_masks:
            labels, probabilities = resize_labels(predicted, shape), None
        else:
            probabilities = upsample(predicted[..., None], shape)
            labels = (probabilities[0] > 0.5).astype(np.uint8)
        yield Case(resize_labels(truth, shape), labels, probabilities, truth.shape)
