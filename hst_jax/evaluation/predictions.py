"""Evaluate any tool's predictions against true masks."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

from hst_jax.config.data import DataSettings
from hst_jax.data.class_map import ClassMap
from hst_jax.data.groups import assign_groups, link_patients
from hst_jax.data.listing import Entry, Listing
from hst_jax.data.masks import infer_classes
from hst_jax.data.nnunet import with_labels
from hst_jax.data.sources import known
from hst_jax.data.sources.folder_names import place_of
from hst_jax.errors import UserError
from hst_jax.evaluation import pairing, prediction_files
from hst_jax.evaluation.file_cases import Pair, Reading
from hst_jax.evaluation.folders import Metrics
from hst_jax.evaluation.protocols import Scoring
from hst_jax.evaluation.scorer import PredictedSet
from hst_jax.evaluation.scoring import score_and_report
from hst_jax.inference.marked_png import classes_of
from hst_jax.io.images import read_patient
from hst_jax.io.names import image_ids, mask_stem, some
from hst_jax.io.png_marks import untouched_predictions
from hst_jax.io.volumes.files import is_volume

PathLike = str | os.PathLike[str]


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
    found = pairing.list_files(predictions, "--predictions")
    # Annotations name their classes, which must get the numbers of our own predictions.
    stored = next(filter(None, map(classes_of, found.names)), None)
    names = class_names or (stored.names if stored and stored.count > 2 else ())
    truth_files = pairing.list_truths(truth, dataclasses.replace(settings, class_names=names))
    predicted, notes = _predictions_of(truth_files, found, only_predicted)
    if problems := untouched_predictions(map(truth_files.file, predicted)):
        raise UserError(problems[0])
    pictures = _images_of(truth_files, list(predicted), images) if images else {}
    pairs = [
        Pair(e.id, e.group, truth_files.file(e.mask), predicted[e.mask], pictures.get(e.mask))
        for e in _grouped(truth_files, pictures, settings)
        if e.mask in predicted
    ]

    for pair in pairs:
        pair.check_grids()
    scoring.for_axes(len(pairs[0].shape))  # to refuse before the files are read

    files, truths = list(predicted.values()), list(map(truth_files.file, truth_files.names))
    mapping = _mapping(files[0], truths, with_labels(settings, truth_files.labels, bool(stored)))
    scoring.check_classes(mapping.count)
    read_by = mapping if prediction_files.are_in_truths_values(files, mapping) else None
    are_masks = bool(read_by) or prediction_files.are_masks(files, truths, mapping)
    if are_masks and scoring.protocol == "pranet":
        notes.append("The predictions are masks, while this protocol is meant for grey maps.")
    predicted_set = PredictedSet(
        samples=pairs,
        cases=Reading(mapping, read_by, are_masks, resize).cases,
        class_names=mapping.names,
        about={
            "predictions": os.fspath(predictions),
            "read as": "masks" if are_masks else "probability maps",
            "truth": os.fspath(truth),
            **({"resized": "to each mask"} if resize and len(pairs[0].shape) == 2 else {}),
        },
        notes=notes,
    )
    return score_and_report(predicted_set, scoring, epath.Path(out).expanduser())


def _predictions_of(
    truth_files: pairing.Files, found: pairing.Files, only_predicted: bool
) -> tuple[dict[Path, Path], list[str]]:
    """Each true mask's prediction, with notes on the files that go unscored."""
    truths, truth_folder = truth_files.names, truth_files.folder
    files, folder = found.names, found.folder
    partners = pairing.pair(truth_files, found)
    missing = [path.relative_to(truth_folder) for path in truths if path not in partners]
    spare = [path.relative_to(folder) for path in sorted(set(files) - set(partners.values()))]
    if not partners:
        raise UserError(
            f"No file in {folder} ({some(spare, 3)}) has the name of a mask in {truth_folder} "
            f"({some(missing, 3)}).\nName each prediction as its mask, or mark what the "
            "names share: --predictions='DIR/{id}_out.png' --truth='DIR/{id}_gt.png'."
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


def _images_of(truths: pairing.Files, scored: Sequence[Path], images: PathLike) -> dict[Path, Path]:
    partners = pairing.pair(truths, pairing.list_images(images, is_volume(truths.file(scored[0]))))
    if missing := [path.name for path in scored if path not in partners]:
        raise UserError(f"{images} has no image for {some(missing)}.\nAdd them, or drop --images.")
    return {path: partners[path] for path in scored}


def _grouped(
    files: pairing.Files, pictures: dict[Path, Path], settings: DataSettings
) -> list[Entry]:
    """The true masks with their ids, in the groups that training would find."""
    truths, folder = list(files.names), files.folder
    # A mask's own name, without `_mask`, stands in for its image's.
    names = [path.with_name(f"{mask_stem(path)}.png").absolute() for path in truths]
    entries = [
        Entry(name, path, id_, folders=place_of(path.parent.relative_to(folder).parts).folders)
        for name, path, id_ in zip(names, truths, image_ids(names), strict=True)
    ]
    if len(pictures) == len(entries):
        entries = [dataclasses.replace(e, image=pictures[e.mask].absolute()) for e in entries]
    listing = Listing(entries)
    known.apply_known(listing, known.recognise(listing), settings)
    assign_groups(listing, settings)
    if listing.problems:
        raise UserError("\n".join(listing.problems))
    headers = {e.id: pictures.get(e.mask, files.file(e.mask)) for e in entries}
    link_patients(listing, {name: read_patient(path) for name, path in headers.items()})
    return entries


def _mapping(prediction: Path, truths: Sequence[Path], settings: DataSettings) -> ClassMap:
    """Our own label files carry their run's mapping, of which this truth may lack a class."""
    stored = classes_of(prediction)
    mapping = infer_classes(truths, settings, stored)
    if stored and set(mapping.ignore) & {*mapping.values, *mapping.colours}:
        raise UserError(
            f"{prediction} has its run's {stored.count} classes ({stored.describe()}).\n"
            "--ignore must list none of them."
        )
    return mapping
