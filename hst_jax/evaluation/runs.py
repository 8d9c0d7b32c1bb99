"""Evaluate a run: on its test set, its validation set, or other labelled images."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
from etils import epath

from hst_jax import hosts
from hst_jax.config.data import DataSettings
from hst_jax.data.class_map import ClassMap
from hst_jax.data.dataset import Dataset, load_labelled, load_stored, seen_before
from hst_jax.data.patients import known_patients
from hst_jax.data.store import digest_of
from hst_jax.errors import UserError, unknown_name
from hst_jax.evaluation.folders import METRICS_FILE, Metrics, read_metrics
from hst_jax.evaluation.model_cases import model_cases
from hst_jax.evaluation.protocols import PROTOCOLS, Scoring
from hst_jax.evaluation.scorer import PredictedSet
from hst_jax.evaluation.scoring import score_and_report
from hst_jax.inference.segmenter import PathLike, as_list, load
from hst_jax.io.cases import in_channel_order
from hst_jax.io.names import some
from hst_jax.runs.folder import Run

SPLITS = ("test", "validation")
# Runs of version 0.1.0 say this even where they knew no patient.
_UNFOUNDED = "No duplicate, near duplicate or known group", "No exact duplicate or known group"


def evaluate(
    workdir: PathLike | Sequence[PathLike],
    *,
    data: PathLike | None = None,
    data_root: PathLike | None = None,
    split: str = "test",
    group_pattern: str = "",
    image_folder: str = "",
    mask_folder: str = "",
    classes: tuple[Any, ...] = (),
    ignore: tuple[Any, ...] = (),
    image_pattern: str = "",
    mask_pattern: str = "",
    flips: bool = False,
    cleanup: bool = True,
    batch_size: int | None = None,
    out: PathLike | None = None,
    model: nn.Module | None = None,
    **options: Any,
) -> Metrics:
    """Score a run, or several as one ensemble, and write the evaluation folder.

    Args:
        workdir: the run folder, or several.
        data: other labelled images to score, in place of the run's own.
        data_root: where the run's own data lies now, if it has moved.
        split: "test" or "validation", of the run's own data.
        group_pattern: with `data`, the regular expression that finds a group in a file's name.
        image_folder, mask_folder: with `data`, its folders' names, if they are unusual.
        classes: with `data`, its masks' values as in `data.classes`, if they are not the run's.
        ignore: with `data`, values to leave out besides the run's, as in `data.ignore`.
        image_pattern, mask_pattern: as `data.images` and `data.masks`, for the data scored.
        flips: average over the mirror images that the run trained on.
        cleanup: apply the run's threshold and removal of components, under the standard protocol.
        batch_size: images held at once. It never changes a score.
        out: the evaluation folder; by default eval, eval-validation or eval-<data> in the run.
        model: the module of a run that trained one of its own.
        **options: the fields of `Scoring`: protocol, hd95_rule, tolerance, size and spacing.

    Returns:
        What metrics.json holds.
    """
    scoring = Scoring(**options)
    if split not in SPLITS:
        raise unknown_name("split", split, SPLITS)
    if data and (data_root or split != "test"):
        raise UserError(
            "--data scores other images; --data-root and --split are for the run's own."
        )
    if (group_pattern or image_folder or mask_folder or classes or ignore) and not data:
        raise UserError(
            "--classes, --ignore, --group-pattern, --image-folder and --mask-folder need --data."
        )
    paths = as_list(workdir)
    if len(paths) > 1 and not out:
        raise UserError("An ensemble's evaluation belongs to no one run: give --out=DIR.")

    cleanup &= scoring.protocol == "standard"  # The papers' protocols fix their own thresholds.
    segmenter = load(paths, flips=flips, cleanup=cleanup, model=model)
    scoring.check_classes(segmenter.classes.count)
    runs = [Run(path) for path in paths]
    settings = runs[0].settings().data
    if data:
        other = DataSettings(
            root=os.fspath(data),
            window=settings.window,
            cache_dir=settings.cache_dir,
            group_pattern=group_pattern,
            classes=classes,
            ignore=ignore,
            image_folder=image_folder or settings.image_folder,
            mask_folder=mask_folder or settings.mask_folder,
            images=image_pattern,
            masks=mask_pattern,
        )
        dataset, notes = _other_data(runs, other, segmenter.classes)
    else:
        images, masks = image_pattern or settings.images, mask_pattern or settings.masks
        settings = dataclasses.replace(settings, images=images, masks=masks)
        dataset = _own_data(runs, settings, segmenter.classes, data_root)
        # A run's own notes add what it knew at its start, such as a leak through fine-tuning.
        notes = [note for run in runs for note in run.data()["notes"]] + dataset.notes
        notes = [note for note in dict.fromkeys(notes) if not note.startswith(_UNFOUNDED)]
    if not dataset.splits[split]:
        raise UserError(f"{paths[0]} has no {split} images.\nScore others with --data=FOLDER.")
    for sample in dataset.splits[split]:  # Files of the same names are in the same order.
        in_channel_order(sample.source, segmenter.channel_names)
    if split == "validation":
        notes.append("The weights were chosen on these images: this is no test score.")
    notes += [
        f"{run.path} has not finished training: these are its best weights so far."
        for run in runs
        if not run.finished()
    ]

    about = {
        "config": " + ".join(dict.fromkeys(_config_name(run) for run in runs)),
        "run": " + ".join(os.fspath(path) for path in paths),
        "weights of step": " + ".join(map(str, segmenter.steps)),
        **(_named(_located(data)) if data else {"split": split}),
        **({"averaged over": "flips"} if segmenter.flips else {}),
        **({"clean-up": "as chosen on validation"} if segmenter.cleans_up else {}),
    }
    predicted_set = PredictedSet(
        samples=dataset.splits[split],
        cases=functools.partial(model_cases, segmenter, batch_size),
        class_names=segmenter.classes.names,
        about=about,
        notes=notes,
        history=runs[0].history() if len(runs) == 1 else (),
    )
    folder = epath.Path(out).expanduser() if out else _default_folder(runs[0], split, data)
    return score_and_report(predicted_set, scoring, folder)


def _located(data: PathLike) -> Path:
    return Path(data).expanduser().resolve()


def _named(place: Path) -> dict[str, str]:
    """Tells data of one name apart, without showing where it lies."""
    return {"data": place.name, "place": digest_of(str(place))[:6]}


def _default_folder(run: Run, split: str, data: PathLike | None) -> epath.Path:
    """Scores of one set of images never replace those of another."""
    if not data:
        return run.path / ("eval" if split == "test" else f"eval-{split}")
    place = _located(data)
    folder = run.path / f"eval-{place.name}"
    is_reserved = place.name.casefold() in ("validation", *PROTOCOLS)  # as `reproduce` writes
    own = _named(place)
    about = read_metrics(folder)["about"] if (folder / METRICS_FILE).exists() else own
    # Version 0.1.0 stored the whole path.
    if is_reserved or not (about.get("place") == own["place"] or about.get("data") == str(place)):
        return run.path / f"{folder.name}-{own['place']}"
    return folder


def _config_name(run: Run) -> str:
    config = run.config()
    return f"{config['name']}:{','.join(config['presets'])}".removesuffix(":")


def _own_data(
    runs: Sequence[Run], settings: DataSettings, classes: ClassMap, root: PathLike | None
) -> Dataset:
    """The data that the runs trained on, refused if it is no longer the same."""
    if len({run.data()["fingerprint"] for run in runs}) > 1:
        raise UserError(
            "These runs differ in data or split, as folds do, so one's test images may be "
            "another's training images.\nScore their ensemble on other images with --data=FOLDER."
        )
    run = runs[0]
    remedy = "Give the place of the run's data with --data-root, or score other images with --data."
    if root:
        settings = dataclasses.replace(settings, root=os.fspath(root))
    if settings.root and not epath.Path(settings.root).expanduser().exists():
        raise UserError(f"The data of {run.path} is not at {settings.root}.\n{remedy}")
    try:
        with hosts.leader_first():
            return load_stored(settings, classes, run.splits(), run.data()["fingerprint"])
    except UserError as error:
        raise UserError(f"{error}\n{remedy}") from error


def _other_data(
    runs: Sequence[Run], settings: DataSettings, classes: ClassMap
) -> tuple[Dataset, list[str]]:
    """Other images, with notes on those that the runs have seen, or whose patients they have."""
    with hosts.leader_first():
        dataset = load_labelled(settings, classes)
    seen = {id_ for run in runs for id_ in seen_before(dataset, run.data()["signatures"])}
    notes = list(dataset.notes)
    if seen:
        notes.append(
            f"Leak: {len(seen)} of these {len(dataset.splits['test'])} images, or near copies, "
            f"were in the run's training or validation data, which flatters the score: "
            f"{some(sorted(seen))}."
        )
    known = set()
    for run in runs:
        known |= set(known_patients(dataset, run.data(), run.settings().data))
        if "patients" not in run.data() and any(s.patient for s in dataset.splits["test"]):
            notes.append("The run stored no PatientIDs, so it may have seen these patients.")
    if known:
        notes.append(
            f"Leak: {len(known)} of these {len(dataset.splits['test'])} images are of a patient or "
            "video with the same name or PatientID as one in the run's training or validation "
            f"data: {some(sorted(known))}."
        )
    return dataset, list(dict.fromkeys(notes))
